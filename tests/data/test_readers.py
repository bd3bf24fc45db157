"""Image file formats, corrupt files and manifests."""

import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from hf_roli import RoliError, load_images
from hf_roli.cli.main import main
from hf_roli.data.class_names import match_class_ids
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.data.readers.files import list_image_files
from hf_roli.data.signatures import check_images_readable
from tests import tiny

SPEC = PixelSpec((8, 8), (8, 8), (0.5,) * 3, (0.5,) * 3).for_photos((8, 8))


def save_with_exif_rotation(image, file):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)


FORMAT_WRITERS = {
    "grey.png": lambda image, file: image.convert("L").save(file),
    "palette.png": lambda image, file: image.convert("L").convert("P").save(file),
    "alpha.png": lambda image, file: image.convert("RGBA").save(file),
    "grey alpha.png": lambda image, file: image.convert("LA").save(file),
    "cmyk.tif": lambda image, file: image.convert("CMYK").save(file),
    "16 bits.png": lambda image, file: Image.fromarray(np.array(image)[..., 0].astype("u2") * 257).save(file),
    "16 bits.tiff": lambda image, file: Image.fromarray(
        (np.array(image)[..., 0].astype("u2") * 257).astype(">u2")
    ).save(file),
    "floats.tif": lambda image, file: Image.fromarray(np.array(image)[..., 0].astype("f4") / 255).save(file),
    "turned.png": save_with_exif_rotation,
    "turned.tif": save_with_exif_rotation,
    "broken exif.png": lambda image, file: image.save(file, exif=b"Exif\0\0II*\0\xff\xff\xff\xff"),
    "lossless.webp": lambda image, file: image.save(file, lossless=True),
    "windows.bmp": lambda image, file: image.save(file),
    "LOUD.PNG": lambda image, file: image.save(file),
    "really a png.jpg": lambda image, file: image.save(file, "png"),
    "no extension": lambda image, file: image.save(file, "png"),
    "café – 写真.png": lambda image, file: image.save(file),  # noqa: RUF001
}


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """The same grey images of mixed sizes, once as RGB PNG files and once in every format."""
    root, rng = tmp_path_factory.mktemp("forms"), np.random.default_rng(0)
    for number, (name, save) in enumerate(FORMAT_WRITERS.items()):
        size = (1, 2) if number == 0 else (9 + number, 30 - number)
        image = Image.fromarray(rng.integers(0, 256, size, dtype=np.uint8)).convert("RGB")
        reference, varied = (root / kind / ("été chaud", "hiver")[number % 2] for kind in ("clean", "kept"))
        for directory in (reference, varied):
            directory.mkdir(parents=True, exist_ok=True)
        image.save(reference / f"{number:02}.png")
        save(image, varied / f"{number:02} {name}")
    for ignored_name in (
        ".DS_Store",
        "hiver/._01.png",
        "hiver/Thumbs.db",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/b.png",
    ):
        (root / "kept" / ignored_name).parent.mkdir(exist_ok=True)
        (root / "kept" / ignored_name).write_bytes(b"\0")
    return root / "clean", root / "kept"


def load_split_contents(source, **options):
    splits = {name: ImageDataset(split) for name, split in load_images(source, **options).items()}
    return {n: (s.names, s.labels, torch.stack(s.load_batch(range(len(s)), SPEC)).tolist()) for n, s in splits.items()}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_lossless_formats_train_evaluate_and_predict_like_rgb_png(directories, backbone, tmp_path, capsys, log):
    results = []
    for directory in directories:
        out, flags = tmp_path / directory.name, ["--dataset", str(directory), "--level", "pgd"]
        main(["train", "--model", str(backbone()), *flags, "--max_steps", "2", "--output_dir", str(out)])
        main(["evaluate", "--model", str(out), *flags, "--output_dir", str(out / "again")])
        capsys.readouterr()
        main(["predict", "--model", str(out), str(directory)])
        scores = [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()]
        examples = (out / "again/examples.safetensors").read_bytes()
        results.append(
            ((out / "adapter_model.safetensors").read_bytes(), examples, scores, load_split_contents(directory))
        )
    assert results[0] == results[1] and len(scores) == len(FORMAT_WRITERS) and "Skipped" not in log.text


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("cmyk.jpg", "CMYK", {}),
        ("progressive.jpg", "RGB", {"progressive": True}),
        ("phone.jpg", "RGB", {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (4, 4))]}),
        ("web.avif", "RGB", {}),
    ],
)
def test_lossy_formats_decode_within_tolerance(tmp_path, name, mode, options):
    image = Image.merge("RGB", [Image.linear_gradient("L").rotate(angle) for angle in (0, 90, 180)])
    image.convert(mode).save(tmp_path / name, quality=95, **options)
    check_images_readable(list_image_files(tmp_path))
    torch.testing.assert_close(SPEC.pixels(*list_image_files(tmp_path)), SPEC.pixels(image), atol=0.02, rtol=0)


def test_12_bit_dataset_raises_unless_one_image_uses_16_bits(tmp_path):
    for number in range(8):
        (file := tmp_path / str(number % 2) / f"{number}.png").parent.mkdir(exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(0, 4096, (4, 4), "u2")).save(file)
    with pytest.raises(RoliError, match="at most 14 of their bits"):
        load_images(tmp_path)
    Image.fromarray(np.full((4, 4), 60_000, "u2")).save(file)
    assert sum(map(len, load_images(tmp_path).values())) == 8


def test_run_plots_directory_is_not_a_class(tmp_path):
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(9))
    shutil.copytree(tmp_path / "red", tmp_path / "runs/first/plots")
    (tmp_path / "runs/first/report.html").touch()
    assert load_images(tmp_path)["train"].features["label"].names == tiny.LABELS


def test_unreadable_directory_or_unknown_format_raises(tmp_path, monkeypatch, log):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/IMG_1.PSD").write_text("?")
    with pytest.raises(RoliError, match="no images in a known format"):
        load_images(tmp_path)
    assert "1 .psd" in log.text

    def scandir(path, original_scandir=os.scandir):
        if str(path).endswith("cat"):
            raise PermissionError(13, "Permission denied", str(path))
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(RoliError, match=r"Cannot list the directory .*cat: Permission denied"):
        load_images(tmp_path)


def test_error_lists_every_corrupt_file(tmp_path):
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(9))
    names = [f"cut.{suffix}" for suffix in ("bmp", "gif", "jpg", "png", "tif", "webp")]
    for name in names:
        tiny.make_color_dataset(1, size=64)[0]["image"].save(file := tmp_path / "red" / name)
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    for number in range(30):
        (tmp_path / f"blue/empty {number}.jpg").touch()
    tiny.make_color_dataset(1)[0]["image"].save(intact := tmp_path / "red/with a trailer.jpg")
    (tmp_path / "red/page.png").write_text("<html>")
    intact.write_bytes(intact.read_bytes() + b"a phone's video")
    with pytest.raises(RoliError, match="Cannot read 37 of the images") as error:
        load_images(tmp_path)
    assert all(
        name in str(error.value)
        for name in [*names, "page.png (not an image)", *(f"empty {n}.jpg (empty)" for n in range(30))]
    )


def test_image_over_pixel_limit_is_rejected_from_header(tmp_path):
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(9))
    (tmp_path / "red/huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(RoliError, match=r"huge\.pgm \(over the limit of 178,956,970 pixels"):
        load_images(tmp_path)


def test_skipped_files_and_rows_are_counted_in_log(tmp_path, log):
    tiny.write_image_directory(tmp_path / "train", tiny.make_color_dataset(30))
    shutil.copytree(tmp_path / "train/red", tmp_path / "test")
    for name in ("a.psd", "b.PSD", "notes.txt"):
        (tmp_path / "train/red" / name).write_text("?")
    tiny.make_color_dataset(1)[0]["image"].save(tmp_path / "train/red/2.NEF", "tiff")
    (tmp_path / "train/red/loop").symlink_to(tmp_path)
    assert sum(map(len, load_images(tmp_path).values())) == 30
    assert "Skipped 4 files" in log.text and "2 .psd, 1 .nef, 1 .txt" in log.text
    assert "Skipped 10 of 10 rows of the test split: no label" in log.text


def test_classes_missing_from_a_split_are_logged(tmp_path, log):
    for split in ("train", "test"):
        tiny.write_image_directory(tmp_path / split, tiny.make_color_dataset(9))
    (tmp_path / "test/red").rename(tmp_path / "test/pink")
    for split, form in (("train", "NFC"), ("test", "NFD")):
        (tmp_path / split / "blue").rename(tmp_path / split / unicodedata.normalize(form, "bleuté"))
    assert load_images(tmp_path)["test"].features["label"].names == ["bleuté", "green", "pink", "red"]
    assert "No training image has the class pink," in log.text and "No test image has the class red," in log.text
    (tmp_path / "train/lone").mkdir()
    shutil.move(tmp_path / "test/pink/2.png", tmp_path / "train/lone")
    assert list(load_images(tmp_path / "train")["train"]["label"]).count(2) == 1
    assert "No test image has the class lone," in log.text


def test_class_imbalance_and_train_test_overlap_are_reported(backbone, tmp_path, log):
    tiny.write_image_directory(tmp_path / "data/train", tiny.make_color_dataset(12))
    tiny.write_image_directory(
        tmp_path / "data/test", tiny.make_color_dataset(60, seed=1).select([0, 1, *range(2, 60, 3)])
    )
    shutil.copy(tmp_path / "data/train/red/2.png", tmp_path / "data/test/red/copy.png")
    flags = f"--dataset {tmp_path}/data --output_dir {tmp_path}/out --max_steps 1 --level pgd"
    main(f"train --model {backbone()} {flags}".split())
    for text in (log.text, (tmp_path / "out/README.md").read_text(), (tmp_path / "out/report.html").read_text()):
        assert "1 of these images were also used in training" in text and "One class has 91% of these images" in text


MANIFESTS = {
    "plain.csv": lambda rows: "path,label\n" + "".join(f"{path},{label}\n" for path, label in rows),
    "excel.CSV": lambda rows: (
        "\ufeffsep=;\r\nMy photos;;\r\nLabel;File Name;Note\r\n;;\r\n"
        + "".join(f'{label} ;"{path.replace("/", chr(92))}";a, b\r\n\r\n' for path, label in reversed(rows))
    ),
    "mac.tsv": lambda rows: "IMAGE\tClass\r" + "".join(f"{unicodedata.normalize('NFD', p)}\t{c}\r" for p, c in rows),
    "lines.jsonl": lambda rows: (
        "\ufeff" + "".join(json.dumps({"Label": c, "file_name": p}) + "\r\n\n" for p, c in rows)
    ),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifest_and_directory_load_equal_splits(directories, name):
    root = directories[0].parent
    rows = [(file.relative_to(root).as_posix(), file.parent.name) for file in sorted(directories[0].rglob("*.png"))]
    (root / name).write_bytes(MANIFESTS[name](rows).encode())
    assert load_split_contents(root / name) == load_split_contents(directories[0])


@pytest.mark.parametrize("column", ["Split", "Subset"])
def test_manifest_with_custom_columns_splits_and_missing_labels(photos, tmp_path, log, column):
    files = sorted(photos.rglob("*.png"))
    lines = [f"{file},{file.parent.name if n else ''},{'Val' if n % 5 else 'train'}" for n, file in enumerate(files)]
    (tmp_path / "all.csv").write_text("\n".join([f"Photo,Kind,{column}", *lines, lines[-1]]))
    data = load_images(tmp_path / "all.csv", image_column="photo", label_column="Kind")
    assert [len(split) for split in data.values()] == [5, 3, 36]
    assert "1 of 9 rows of the train split: no label" in log.text and "1 duplicate rows" in log.text


@pytest.mark.parametrize("missing", ["", "NA", "nan", "#N/A", "-1.0"])
def test_manifest_parses_float_class_ids_and_missing_value_markers(photos, tmp_path, log, missing):
    rows = [(file, tiny.LABELS.index(file.parent.name)) for file in sorted(photos.rglob("*.png"))]
    (tmp_path / "clean.csv").write_text("path,label\n" + "".join(f"{file},{n}\n" for file, n in rows[1:]))
    saved = f"path,label\n{rows[0][0]},{missing}\n" + "".join(f"{file},{n}.0\n" for file, n in rows[1:])
    (tmp_path / "saved.csv").write_text(saved)
    assert (
        load_split_contents(tmp_path / "saved.csv") == load_split_contents(tmp_path / "clean.csv")
        and "1 of 45 rows" in log.text
    )


def test_integer_class_names_match_float_formatted_model_labels():
    classes = sorted(f"{number}.0" for number in range(12))
    names = [str(number) for number in range(12)]
    assert [classes[found] for found in match_class_ids(names, [2, 10], classes).values()] == ["2.0", "10.0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a.png,cat", "no header names a column path"),
        (b"path,kind\na.png,cat", "label column among path, kind"),
        (b"path,label\nC:\\photos\\a.png,cat", r"do not exist: .*C:.photos.a\.png"),
        (b"path,label\na.png,cat\na.png,dog", "Line 3 .* another label"),
        (b"path,label\na.png,cat, tabby", "line 2 has more cells"),
        (b"path,label\na.png,cat\nb.png,NA", "Line 3 .* NA, which may be a class or a missing value"),
        (b"path,label,set,fold\na.png,cat,train,test", "columns set, fold all name splits"),
        (b"path,label,set\na.png,cat,train\nb.png,cat,test\nc.png,cat,", "Line 4 .* the split ''"),
        (b"path,label\n,cat", "Line 2 .* has no path"),
        (b"path,label,split\na.png,cat,holdout", "the split 'holdout'"),
        (b"path,label\na.png,caf\xe9", "not UTF-8"),
    ],
)
def test_invalid_manifest_error_states_cause(tmp_path, text, message):
    (tmp_path / "list.csv").write_bytes(text)
    with pytest.raises(RoliError, match=message):
        load_images(tmp_path / "list.csv")
