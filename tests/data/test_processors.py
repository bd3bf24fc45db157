import json
from dataclasses import asdict

import pytest
import torch
import transformers as hf
from PIL import Image
from torchvision.transforms.v2 import functional as transforms

from benchmarks.architectures import LARGER, SQUARE, make_images, measure_difference
from hf_roli import RoliError
from hf_roli.data.preprocessing import PixelSpec


def make_timm_processor(**settings):
    return hf.TimmWrapperImageProcessor({"input_size": [3, 64, 64], "crop_pct": 0.9, **settings})


PROCESSORS = {
    "channel_order": lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=SQUARE),
    "padding": lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 57}, crop_size=SQUARE),
    "no_rescale": lambda: hf.ViTImageProcessor(size=SQUARE, do_rescale=False),
    "rescale_factor": lambda: hf.ViTImageProcessor(size=SQUARE, rescale_factor=1 / 127.5, do_normalize=False),
    "rescale_offset": lambda: hf.EfficientNetImageProcessor(size=SQUARE, rescale_offset=True),
    "deit": lambda: hf.DeiTImageProcessor(size=LARGER, crop_size=SQUARE),
    "levit": lambda: hf.LevitImageProcessor(size={"shortest_edge": 64}, crop_size=SQUARE),
    "poolformer": lambda: hf.PoolFormerImageProcessor(size={"shortest_edge": 64}, crop_size=SQUARE),
    "perceiver": lambda: hf.PerceiverImageProcessor(size=SQUARE, crop_size=LARGER),
    "non_square": lambda: hf.ViTImageProcessor(size={"height": 48, "width": 80}, resample=3),
    "timm_center": make_timm_processor,
    "timm_squash": lambda: make_timm_processor(crop_mode="squash"),
    "timm_border": lambda: make_timm_processor(crop_mode="border", interpolation="lanczos"),
    "timm_non_square": lambda: make_timm_processor(input_size=[3, 48, 80]),
    "timm_one_channel": lambda: make_timm_processor(input_size=[1, 64, 64], mean=[0.4], std=[0.2]),
    "one_channel": lambda: hf.ViTImageProcessor(size=SQUARE, image_mean=0.5, image_std=0.5, resample=3),
}


@pytest.fixture(params=PROCESSORS)
def reproduced(request):
    processor, channel_count = PROCESSORS[request.param](), 1 if "one_channel" in request.param else 3
    return processor, PixelSpec.from_processor(processor, channel_count), make_images(channel_count)


def test_stored_spec_and_shipped_processor_equal_the_processor(reproduced, tmp_path):
    processor, spec, images = reproduced
    spec = PixelSpec.from_dict(json.loads(json.dumps(asdict(spec))))
    spec.to_processor().save_pretrained(tmp_path)
    for each in (processor, hf.AutoImageProcessor.from_pretrained(tmp_path)):
        assert measure_difference(spec, each, images) < 0.1
    pixels = spec.pixels(images[0])[None]
    torch.testing.assert_close(spec.from_model_input(spec.to_model_input(pixels)), pixels)


def test_small_images_are_resized_like_the_processor_behind_the_attack(reproduced):
    processor, spec, images = reproduced
    spec, image = spec.for_small_images((24, 30)), images[0].crop((0, 0, 30, 24))
    assert torch.equal(spec.pixels(image), transforms.pil_to_tensor(image) / 255)
    # The processor rounds after each of its two passes.
    assert measure_difference(spec, processor, [image]) < 1.5


# A processor that pads every image shrinks each one again.
@pytest.mark.parametrize("reproduced", [name for name in PROCESSORS if name != "padding"], indirect=True)
def test_uncropped_image_is_only_cropped_again(reproduced):
    _, spec, images = reproduced
    uncropped = spec.resize_and_crop(images[0], uncropped=True)
    top, left = spec.get_crop_offset(uncropped.size[::-1], spec.attack_size)
    expected = uncropped.crop((left, top, left + spec.attack_size[1], top + spec.attack_size[0]))
    assert spec.resize_and_crop(uncropped).tobytes() == expected.tobytes()


@pytest.mark.parametrize("reproduced", ["channel_order", "timm_center"], indirect=True)
def test_processor_for_pixel_input_gives_the_attacked_pixels(reproduced):
    _, spec, images = reproduced
    for each in (spec, spec.for_small_images((24, 30))):
        actual = each.for_pixel_input().to_processor()(images[0], return_tensors="pt")["pixel_values"][0]
        torch.testing.assert_close(actual, each.pixels(images[0]), atol=1.01 / 255, rtol=0)


class MirroringProcessor(hf.ViTImageProcessor):
    def resize(self, image, **options):
        return super().resize(image, **options).flip(-1)


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (MirroringProcessor(size=SQUARE), "pixels differ"),
        (hf.ViTImageProcessor(size=SQUARE, do_resize=False), "makes a 114 x 81 px image 114 x 81"),
        (hf.PPLCNetImageProcessor(), "normalizes and reverses"),
        (hf.Siglip2ImageProcessor(), "no fixed `size`"),
    ],
)
def test_processor_that_cannot_be_reproduced_is_refused_by_name(processor, cause):
    with pytest.raises(RoliError, match=f"{type(processor).__name__}.*{cause}"):
        PixelSpec.from_processor(processor)


@pytest.mark.parametrize("size", [(90, 117), (131, 97), (7, 200)])
def test_spec_of_formats_1_and_2_keeps_its_pixels(size):
    stored = {"attack_size": [32, 32], "input_size": [32, 32], "mean": [0] * 3, "std": [1] * 3, "resample": 3}
    spec, image = PixelSpec.from_dict(stored | {"shortest_edge": 37}), make_images(3)[0].resize(size[::-1])
    expected = transforms.resize(transforms.center_crop(image, [min(side, 16 * min(size)) for side in size]), [37], 3)
    top, left = (expected.height - 32) // 2, (expected.width - 32) // 2
    assert spec.resize_and_crop(image).tobytes() == expected.crop((left, top, left + 32, top + 32)).tobytes()


def test_large_jpeg_is_decoded_at_a_reduced_scale_for_new_runs_only(tmp_path):
    make_images(3)[0].resize((1000, 600)).save(file := tmp_path / "large.jpg")
    stored = PixelSpec((16, 16), (16, 16), (0.0,) * 3, (1.0,) * 3, shortest_edge=18)
    with Image.open(file) as image:
        expected = stored.pixels(image.convert("RGB"))
    assert torch.equal(stored.pixels(file), expected)
    assert 0 < (stored.for_photos((16, 16)).pixels(file) - expected).abs().max() < 3 / 255
