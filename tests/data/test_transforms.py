"""The resized crop and the color jitter."""

import pytest
import torch

from hf_roli.data.transforms import augment_batch


@pytest.mark.parametrize("seed", range(3))
def test_resized_crops_are_unmirrored_windows_of_at_least_half_the_area(seed):
    torch.manual_seed(seed)
    # The first two channels hold each pixel's x and y coordinate.
    ramp = (torch.arange(64) + 0.5) / 64
    images = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64), torch.ones(64, 64)]).expand(
        200, -1, -1, -1
    )
    crops = augment_batch(images, (32, 48), "resized_crop")
    widths, heights = crops[:, 0, 0].diff(dim=1) * 48, crops[:, 1, :, 0].diff(dim=1) * 32
    assert crops.shape == (200, 3, 32, 48) and crops.max() == 1
    # A constant step shows that no window leaves the image.
    assert widths.std(dim=1).max() < 1e-3 and heights.std(dim=1).max() < 1e-3
    areas, aspects = widths[:, 0] * heights[:, 0], widths[:, 0] / heights[:, 0]
    assert 0.499 < areas.min() < 0.55 and 0.9 < areas.max() < 1.001
    assert 0.749 < aspects.min() < 0.85 and 1.2 < aspects.max() < 1.334


def test_resized_crops_of_uint8_equal_those_of_floats():
    images, crops = torch.randint(256, (4, 3, 20, 20), dtype=torch.uint8), []
    for pixels in images, images / 255:
        torch.manual_seed(0)
        crops.append(augment_batch(pixels, (16, 16), "resized_crop"))
    assert torch.equal(*crops)


def test_photo_augmentation_varies_brightness_and_saturation_but_not_hue():
    torch.manual_seed(0)
    images = torch.tensor([0.5, 0.4, 0.2]).view(1, 3, 1, 1).expand(300, 3, 8, 8)
    red, green, blue = augment_batch(images, (4, 4), "photo")[:, :, 0, 0].T
    torch.testing.assert_close((green - blue) / (red - blue), torch.full((300,), 2 / 3))
    brightness = (red + green + blue) / 1.1
    assert 0.599 < brightness.min() < 0.65 and 1.35 < brightness.max() < 1.401
    assert ((red - blue) / brightness).std() > 0.05
