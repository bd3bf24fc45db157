"""Bit depths, channels, frames and reduced-scale decoding."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from hf_roli import RoliError, load_images
from hf_roli.data.decoding import convert_to_rgb
from hf_roli.data.signatures import check_images_readable
from tests import tiny

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 4), dtype=np.uint8)


def write_16_bit_rgb_png(file, values):
    """Pillow cannot write one."""

    def build_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + struct.pack(">2I5B", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(build_chunk, chunks)))


def write_16_bit_rgb_tiff(file, values):
    tags = {256: 16, 257: 16, 258: 16, 262: 2, 273: 98, 277: 3, 279: values.size * 2}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    file.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + values.astype("<u2").tobytes())


def write_16_bit_grey(file, values):
    Image.fromarray(values[..., 0].astype("u2")).save(file)


@pytest.mark.parametrize(
    ("name", "write", "bits"),
    [
        ("rgb.png", write_16_bit_rgb_png, 12),
        ("rgb.tif", write_16_bit_rgb_tiff, 12),
        ("grey.png", write_16_bit_grey, 14),
    ],
)
def test_partly_used_bit_depth_raises_beside_8_bit_files(tmp_path, name, write, bits):
    file = tiny.write_image_directory(tmp_path, tiny.make_color_dataset(9)) / "red" / name
    write(file, PIXELS[..., :3].astype(int) << (bits - 8))
    # `predict` calls `check_images_readable`.
    for read in (lambda: load_images(tmp_path), lambda: check_images_readable([file])):
        with pytest.raises(RoliError, match=f"{name}.* at most 14 of their bits"):
            read()
    write(file, PIXELS[..., :3].astype(int) * 257)
    check_images_readable([file])
    assert (np.asarray(convert_to_rgb(file))[..., 0] == PIXELS[..., 0]).all()


def test_tiff_with_a_fourth_data_band_raises(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "infrared.tif")
    with pytest.raises(RoliError, match=r"infrared\.tif .*last channel looks like data"):
        convert_to_rgb(tmp_path / "infrared.tif")
    Image.fromarray(PIXELS[..., :3]).convert("RGBA").save(tmp_path / "opaque.tif")
    assert (np.asarray(convert_to_rgb(tmp_path / "opaque.tif")) == PIXELS[..., :3]).all()


@pytest.mark.parametrize(("ink", "background"), [(255, 0), (0, 255)])
def test_drawing_on_transparency_is_visible(ink, background):
    pixels = np.full((4, 4, 4), (ink, ink, ink, 0), np.uint8)
    pixels[0, :, 3] = 255
    assert np.asarray(convert_to_rgb(Image.fromarray(pixels)))[:2, 0, 0].tolist() == [ink, background]


def test_color_profiles_and_extra_frames_are_counted(tmp_path, log):
    image, profile = Image.fromarray(PIXELS[..., :3]), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    image.save(tmp_path / "profile.png", icc_profile=profile.tobytes() + bytes(2 << 20))
    image.save(tmp_path / "pages.tif", save_all=True, append_images=[image.rotate(90)])
    check_images_readable(files := sorted(tmp_path.iterdir()))
    assert all(convert_to_rgb(file).tobytes() == image.tobytes() for file in files)
    assert "ICC profile of 1 images" in log.text and "first frame or page is read of 1 images" in log.text


def test_heic_photos_are_read_upright(tmp_path):
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(9))
    (tmp_path / "phone").mkdir()
    image, exif = Image.linear_gradient("L").resize((32, 64)).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(
        file := tmp_path / "phone/IMG_1.HEIC", exif=exif.tobytes(), quality=95
    )
    assert "phone" in load_images(tmp_path)["train"].features["label"].names
    np.testing.assert_allclose(np.asarray(convert_to_rgb(file), int), np.asarray(image, int), atol=6)


def test_large_jpeg_is_decoded_at_reduced_scale_with_the_same_pixels(tmp_path):
    Image.fromarray(PIXELS[..., :3]).resize((1040, 1040), Image.Resampling.BICUBIC).save(file := tmp_path / "a.jpg")
    reduced, full = convert_to_rgb(file, target_side=64), convert_to_rgb(file)
    assert (reduced.size, full.size) == ((260, 260), (1040, 1040))
    np.testing.assert_allclose(*(np.asarray(image.resize((64, 64)), int) for image in (reduced, full)), atol=2)
    assert convert_to_rgb(Image.open(file), target_side=64).size == full.size
    full.crop((0, 0, 1039, 1040)).save(file)
    assert convert_to_rgb(file, target_side=64).size == (1039, 1040)
