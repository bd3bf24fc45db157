"""Directory layouts, metadata files and container formats."""

import io
import json
import shutil
import tarfile

import pandas as pd
import pytest
from PIL import Image

from hf_roli import RoliError, load_images, load_unlabelled
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.loading import read_source
from tests import tiny

CLASSES = ["cat", "dog"]


@pytest.fixture(autouse=True)
def isolate_extraction_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("datasets.config.EXTRACTED_DATASETS_PATH", tmp_path_factory.mktemp("extracted"))


def encode_image(number):
    """The red level identifies the image, and its parity is the class."""
    Image.new("RGB", (4, 4), (number, 0, 0)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def write_images(root, pattern, numbers=range(12)):
    rows = []
    for number in numbers:
        label = CLASSES[number % 2]
        name = pattern.format(n=number, label=label, batch=number // 6)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode_image(number))
        rows.append({"file_name": name, "label": label})
    return pd.DataFrame(rows)


def read_numbers(source, **options):
    """Return the images of each split, after checking that each has its own label."""
    numbers = {}
    for name, split in read_source(source, **options).items():
        rows = [(row["image"].getpixel((0, 0))[0], split.features["label"].names[row["label"]]) for row in split]
        assert [label for _, label in rows] == [CLASSES[number % 2] for number, _ in rows]
        numbers[name] = sorted(number for number, _ in rows)
    return numbers


ONE_SPLIT = {"train": [*range(12)]}
TWO_SPLITS = {"train": [*range(12)], "test": [*range(12, 16)]}
TABLE_WRITERS = {
    "csv": lambda table, file: table.to_csv(file, index=False),
    "jsonl": lambda table, file: table.to_json(file, orient="records", lines=True),
    "parquet": lambda table, file: table.to_parquet(file),
    "json": lambda table, file: table.to_json(file, orient="records", indent=1),
    "xlsx": lambda table, file: table.to_excel(file, index=False, startrow=2),
}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("column", ["file_name", "image_file_name"])
def test_metadata_file_gives_the_labels(tmp_path, suffix, column):
    table = write_images(tmp_path, "batch_{batch}/test_{n}.png").rename(columns={"file_name": column})
    TABLE_WRITERS[suffix](table, tmp_path / f"metadata.{suffix}")
    assert read_numbers(tmp_path) == ONE_SPLIT


@pytest.mark.parametrize("directories", [("train", "test"), ("data/TrainData/a", "data/TestData/b")])
def test_root_metadata_paths_give_the_split(tmp_path, directories):
    tables = [write_images(tmp_path, d + "/{n}.png", n) for d, n in zip(directories, TWO_SPLITS.values(), strict=True)]
    pd.concat(tables).to_csv(tmp_path / "metadata.csv", index=False)
    assert read_numbers(tmp_path) == read_numbers(tmp_path / "metadata.csv") == TWO_SPLITS


def test_metadata_per_split_with_unlisted_image_and_unlabelled_test_split(tmp_path, log):
    for split, numbers in TWO_SPLITS.items():
        (table := write_images(tmp_path / split, "{n}.png", numbers)).to_csv(tmp_path / split / "metadata.csv")
    write_images(tmp_path, "train/unlisted.png", [99])
    assert read_numbers(tmp_path) == TWO_SPLITS and "Skipped 1 images that no metadata.csv lists" in log.text
    table[["file_name"]].to_csv(tmp_path / "test/metadata.csv")
    assert read_numbers(tmp_path) == ONE_SPLIT


def test_metadata_without_label_column_names_both_readings(tmp_path):
    table = write_images(tmp_path, "{label}/{n}.png").rename(columns={"label": "species"})
    table.to_csv(tmp_path / "metadata.csv", index=False)
    with pytest.raises(RoliError, match=r"among file_name, species.*directories as classes.*level_1"):
        load_images(tmp_path)
    assert read_numbers(tmp_path, label_column="species") == read_numbers(tmp_path, label_column="level_1") == ONE_SPLIT


def test_manifest_that_contradicts_directories_names_both_readings(tmp_path):
    write_images(tmp_path / "a", "batch_{batch}/{n}.png").to_csv(tmp_path / "a/labels.csv")
    with pytest.raises(RoliError, match=r"cat, dog \(pass .*labels\.csv.* or batch_0, batch_1"):
        load_images(tmp_path / "a")
    with pytest.raises(RoliError, match=r"label_column='species' needs a manifest.*labels\.csv"):
        load_images(tmp_path / "a", label_column="species")
    write_images(tmp_path / "b", "{label}/{n}.png").to_csv(tmp_path / "b/labels.csv")
    assert read_numbers(tmp_path / "b") == ONE_SPLIT


@pytest.mark.parametrize(
    "pattern", ["color/{label}", "TrainData/{label}", "a/b/{label}", "{label}/images", "{label}/{label}"]
)
def test_level_that_does_not_branch_is_not_the_classes(tmp_path, pattern):
    write_images(tmp_path, pattern + "/{n}.png")
    assert read_numbers(tmp_path) == ONE_SPLIT


@pytest.mark.parametrize(
    ("pattern", "level", "message"),
    [
        ("site{batch}/{label}", 2, r"site0, site1 \(--label_column level_1\) or cat, dog \(--label_column level_2\)"),
        ("{label}/{label}{batch}", 1, r"cat, dog \(.*\) or cat0, cat1, dog0, dog1"),
    ],
)
def test_two_plausible_class_levels_are_both_named(tmp_path, pattern, level, message):
    write_images(tmp_path, pattern + "/{n}.png")
    with pytest.raises(RoliError, match=message):
        load_images(tmp_path)
    assert read_numbers(tmp_path, label_column=f"level_{level}") == ONE_SPLIT
    assert sum(map(len, load_unlabelled(tmp_path).values())) == 12


def test_split_directories_inside_class_directories(tmp_path):
    for split, numbers in TWO_SPLITS.items():
        write_images(tmp_path, "{label}/" + split + "/{n}.png", numbers)
    assert read_numbers(tmp_path) == TWO_SPLITS


def test_tiny_imagenet_layout(tmp_path):
    write_images(tmp_path, "train/{label}/images/{n}.JPEG")
    write_images(tmp_path, "test/images/{n}.JPEG", range(20, 24))
    table = write_images(tmp_path / "val/images", "{n}.JPEG", range(12, 16)).assign(box=0)
    table.to_csv(tmp_path / "val/val_annotations.txt", sep="\t", header=False, index=False)
    assert read_numbers(tmp_path) == {"train": TWO_SPLITS["train"], "validation": TWO_SPLITS["test"]}


@pytest.mark.parametrize("suffix", ["json", "xlsx", "parquet"])
def test_manifest_formats(tmp_path, suffix):
    TABLE_WRITERS[suffix](write_images(tmp_path, "{n}.png"), tmp_path / f"list.{suffix}")
    assert read_numbers(tmp_path / f"list.{suffix}") == ONE_SPLIT


def test_is_valid_column_is_a_split(tmp_path):
    table = write_images(tmp_path, "{n}.png", range(16))
    table.assign(is_valid=table.index >= 12).to_csv(tmp_path / "list.csv")
    assert read_numbers(tmp_path / "list.csv") == {"train": TWO_SPLITS["train"], "validation": TWO_SPLITS["test"]}


def test_ids_without_extension_or_directory(tmp_path):
    table = write_images(tmp_path, "train_images/{n}.png")
    write_images(tmp_path, "test_images/{batch}.png", [1, 7])
    pd.DataFrame({"ImageId": range(12), "Class": table["label"]}).to_csv(tmp_path / "train.csv", index=False)
    assert read_numbers(tmp_path / "train.csv") == ONE_SPLIT
    write_images(tmp_path, "train_images/3.jpg", [3])
    with pytest.raises(RoliError, match=r"may be train_images/3\.jpg or train_images/3\.png"):
        load_images(tmp_path / "train.csv")


def test_one_hot_columns(tmp_path):
    for split, numbers in TWO_SPLITS.items():
        rows = write_images(tmp_path / split, "{n}.png", numbers).values
        lines = [f"{name}, {int(label == 'cat')}, {int(label == 'dog')}" for name, label in rows]
        (tmp_path / split / "_classes.csv").write_text("\n".join(["filename, cat, dog", *lines]))
    assert read_numbers(tmp_path) == TWO_SPLITS
    (tmp_path / "test/_classes.csv").write_text("filename, Cat, dog\n12.png, 1, 1")
    with pytest.raises(RoliError, match=r"Line 2 .* several labels \(Cat, dog\)"):
        load_images(tmp_path)
    (tmp_path / "train/_classes.csv").write_text("filename, cat, dog\n0.png, 1, 0\n1.png, ?, 1")
    with pytest.raises(RoliError, match="on line 3, cat is not 0 or 1"):
        load_images(tmp_path / "train")


@pytest.mark.parametrize("label", ["blue|sky", "dolphin,outdoor", "cat;dog", "cat, dog", "['cat', 'sky']"])
def test_multi_label_value_raises(tmp_path, label):
    table = write_images(tmp_path, "{n}.png")
    table.loc[3, "label"] = label
    table.to_csv(tmp_path / "list.csv")
    with pytest.raises(RoliError, match=r"Line 5 .* Multi-label"):
        load_images(tmp_path / "list.csv")
    table.assign(image=[*map(encode_image, range(12))]).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(RoliError, match="Multi-label"):
        load_images(tmp_path / "rows.parquet")


@pytest.mark.parametrize("label", ["tench, Tinca tinca", "cat dog"])
def test_label_that_may_be_a_list_is_logged(tmp_path, label, log):
    table = write_images(tmp_path, "{n}.png")
    table.loc[3, "label"] = label
    table.to_csv(tmp_path / "list.csv")
    assert label in load_images(tmp_path / "list.csv")["train"].features["label"].names
    assert f"not as a list: {label!r}" in log.text


@pytest.mark.parametrize("column", ["label", "note"])
@pytest.mark.parametrize("quoted_rows", [[4], [4, 8], [11]])
def test_unclosed_quote_error_has_line_number(tmp_path, column, quoted_rows):
    table = write_images(tmp_path, "{n}.png").assign(note="none")
    table.loc[quoted_rows, column] = '"cat'
    (tmp_path / "list.csv").write_text("\n".join(map(",".join, [table.columns, *table.values])))
    with pytest.raises(RoliError, match=f"line {quoted_rows[0] + 2} opens a quote"):
        load_images(tmp_path / "list.csv")


def test_quoted_line_break_in_another_column_is_read(tmp_path):
    write_images(tmp_path, "{n}.png").assign(note="two,\nlines, really").to_csv(tmp_path / "list.csv")
    assert read_numbers(tmp_path / "list.csv") == ONE_SPLIT


def test_saved_dataset_is_read_and_not_modified(tmp_path):
    saved = tiny.make_color_dataset(40).train_test_split(10, seed=0)
    saved.save_to_disk(tmp_path)
    files = sorted(tmp_path.rglob("*"))
    data = load_images(tmp_path)
    assert ImageDataset(data["test"]).digests == ImageDataset(saved["test"]).digests
    assert sum(map(len, load_images(tmp_path / "train").values())) == 30 and sorted(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_is_read_and_extracted_again_when_changed(tmp_path, archive_format):
    write_images(tmp_path / "files", "photos/train/{label}/{n}.png")
    assert read_numbers(shutil.make_archive(tmp_path / "data", archive_format, tmp_path / "files")) == ONE_SPLIT
    write_images(tmp_path / "files", "photos/test/{label}/{n}.png", range(12, 16))
    assert read_numbers(shutil.make_archive(tmp_path / "data", archive_format, tmp_path / "files")) == TWO_SPLITS


def test_directory_of_one_archive_per_split(tmp_path):
    for split, numbers in TWO_SPLITS.items():
        write_images(tmp_path / split, "{label}/{n}.png", numbers)
        shutil.make_archive(tmp_path / "archives" / split, "zip", tmp_path / split)
    assert read_numbers(tmp_path / "archives") == TWO_SPLITS


@pytest.mark.parametrize("suffix", ["cls", "json"])
def test_webdataset_shards(tmp_path, suffix):
    for split, numbers in TWO_SPLITS.items():
        with tarfile.open(tmp_path / f"{split}-0000.tar", "w") as archive:
            for number in numbers:
                label = json.dumps(number % 2 if suffix == "cls" else {"label": number % 2}).encode()
                for name, content in ((f"{number}.png", encode_image(number)), (f"{number}.{suffix}", label)):
                    (member := tarfile.TarInfo(name)).size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    test_rows = [(row["image"].getpixel((0, 0))[0], row["label"]) for row in load_images(tmp_path)["test"]]
    assert test_rows == [(number, number % 2) for number in TWO_SPLITS["test"]]


def test_parquet_beside_images(tmp_path):
    rows = {"image": [*map(encode_image, range(12))], "label": CLASSES * 6}
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    write_images(tmp_path, "logo.png", [50])
    assert read_numbers(tmp_path) == ONE_SPLIT
    write_images(tmp_path, "{label}/{n}.png")
    with pytest.raises(RoliError, match=r"two readings: the rows of rows\.parquet, or image files"):
        load_images(tmp_path)


def test_damaged_test_image_is_found_when_loading(tmp_path):
    for split, numbers in TWO_SPLITS.items():
        write_images(tmp_path, split + "/{label}/{n}.png", numbers)
    # The header and the end marker stay valid.
    content = encode_image(12)
    start = content.index(b"IDAT") + 4
    (tmp_path / "test/cat/12.png").write_bytes(content[:start] + bytes(8) + content[start + 8 :])
    with pytest.raises(RoliError, match=r"Cannot read 1 of the images.*test/cat/12\.png"):
        load_images(tmp_path)
