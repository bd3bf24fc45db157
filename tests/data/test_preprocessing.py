import struct

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from hf_roli import RoliError
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.decoding import convert_to_rgb, get_image_size
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.data.transforms import augment_batch

PHOTO_SPEC = PixelSpec((32, 32), (32, 32), (0.5,) * 3, (0.25,) * 3).for_photos((32, 32))


def make_smooth_image(height, width):
    coarse = np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@pytest.mark.parametrize(
    ("sizes", "attack_size"),
    [([(16, 16)] * 3, (16, 16)), ([(16, 24)] * 2, (16, 24)), ([(16, 16), (20, 20)], (32, 32)), ([(40, 16)], (32, 32))],
)
def test_attack_size_is_native_only_for_small_uniform_images(sizes, attack_size):
    images = ImageDataset([(make_smooth_image(*size), 0) for size in sizes])
    spec = images.resolve_pixel_spec(PHOTO_SPEC)
    assert images.load_pixels(0, spec).shape == (3, *attack_size)
    assert spec.to_model_input(images.load_pixels(0, spec)[None]).shape == (1, 3, 32, 32)


@pytest.mark.parametrize(
    "processor",
    [
        hf.ViTImageProcessor(size={"height": 32, "width": 32}),
        hf.BitImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32}),
        hf.ConvNextImageProcessor(size={"shortest_edge": 28}, crop_pct=0.875),
        hf.TimmWrapperImageProcessor({"input_size": [3, 32, 32], "crop_pct": 0.8, "mean": [0.1] * 3, "std": [0.3] * 3}),
        PHOTO_SPEC.to_processor(),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_preprocessing_matches_image_processor(processor):
    spec, image = PixelSpec.from_processor(processor), make_smooth_image(60, 90)
    expected = processor(image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(spec.to_model_input(spec.pixels(image)[None]), expected, atol=0.04, rtol=0)


def test_alpha_palette_exif_and_16_bit_files_decode_to_equal_pixels(tmp_path):
    grey = make_smooth_image(40, 56).convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.convert("RGBA").save(tmp_path / "alpha.png")
    grey.convert("P").save(tmp_path / "palette.png")
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for file in tmp_path.iterdir():
        assert torch.equal(PHOTO_SPEC.pixels(file), PHOTO_SPEC.pixels(grey.convert("RGB"))), file.name


@pytest.mark.parametrize("transposed", [False, True])
def test_extreme_aspect_ratio_is_cropped_before_resizing(transposed, monkeypatch):
    strip = np.zeros((1, 20_000, 3), np.uint8)
    strip[:, 9_990:10_010] = 255
    resize, requested_sizes = Image.Image.resize, []
    monkeypatch.setattr(
        Image.Image, "resize", lambda image, size, **kw: requested_sizes.append(size) or resize(image, size, **kw)
    )
    assert (PHOTO_SPEC.pixels(Image.fromarray(strip.swapaxes(0, 1) if transposed else strip)) == 1).all()
    assert max(requested_sizes[0]) < 1000


def test_unreadable_file_error_includes_path(tmp_path):
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(RoliError, match=r"empty\.jpg"):
        PHOTO_SPEC.pixels(tmp_path / "empty.jpg")


@given(st.sampled_from(["crop", "crop_flip"]), st.integers(0, 100))
def test_augment_batch_crops_and_flips_only_for_crop_flip(kind, seed):
    torch.manual_seed(seed)
    grid = torch.arange(12 * 12.0).view(12, 12).expand(32, 3, 12, 12)
    windows = augment_batch(grid, (8, 8), kind)
    assert windows.shape == (32, 3, 8, 8) and windows.is_contiguous()
    assert (windows.diff(dim=2) == 12).all()
    assert set(windows.diff(dim=3).unique().tolist()) == ({1} if kind == "crop" else {-1, 1})
    assert len(windows[:, 0, 0, 0].unique()) > 4


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    exif, file = Image.Exif(), tmp_path / f"image.{suffix}"
    exif[0x0112] = orientation
    make_smooth_image(8, 12).save(file, exif=exif)
    with Image.open(file) as image:
        expected = ImageOps.exif_transpose(image)
    assert convert_to_rgb(file).tobytes() == expected.tobytes() and get_image_size(file) == expected.size[::-1]


def test_orientation_is_applied_despite_malformed_exif_tag(tmp_path):
    # Orientation 6, and a resolution that is stored as text.
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    make_smooth_image(8, 12).save(
        tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    )
    assert convert_to_rgb(tmp_path / "a.jpg").size == (8, 12)
