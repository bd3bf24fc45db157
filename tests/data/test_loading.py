import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from hf_roli import RoliError, load_images
from hf_roli.data import loading
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.splits import sample_stratified
from tests import tiny


def get_sizes(data):
    return {name: len(split) for name, split in data.items()}


def get_digests(data):
    return {name: ImageDataset(split).digests for name, split in data.items()}


def test_missing_splits_are_stratified_disjoint_and_seeded(photos):
    data = load_images(photos)
    assert data["train"].column_names == ["image", "label"]
    assert data["test"].features["label"].names == tiny.LABELS
    assert [Counter(split["label"]) for split in data.values()] == [dict.fromkeys(range(3), n) for n in (11, 1, 3)]
    assert len({digest for split in get_digests(data).values() for digest in split}) == 45
    assert get_digests(load_images(photos)) == get_digests(data) != get_digests(load_images(photos, seed=1))


def test_split_directories_share_class_ids(tmp_path):
    tiny.write_image_directory(tmp_path / "Train", tiny.make_color_dataset(12))
    tiny.write_image_directory(tmp_path / "val", tiny.make_color_dataset(6))
    tiny.write_image_directory(tmp_path / "test", tiny.make_color_dataset(9).filter(lambda row: row["label"] == 2))
    data = load_images(tmp_path)
    assert get_sizes(data) == {"train": 12, "validation": 6, "test": 3}
    assert list(data["test"]["label"]) == [2, 2, 2]


def test_validation_split_replaces_missing_test_split(tmp_path):
    tiny.write_image_directory(tmp_path / "train", tiny.make_color_dataset(12))
    tiny.write_image_directory(tmp_path / "val", tiny.make_color_dataset(6))
    assert get_sizes(load_images(tmp_path)) == {"train": 9, "validation": 3, "test": 6}


def test_split_names_in_class_or_file_names_and_hidden_files_are_ignored(tmp_path):
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(12))
    (tmp_path / "red").rename(tmp_path / "train")
    (tmp_path / "blue/0.png").rename(tmp_path / "blue/test_1.PNG")
    (tmp_path / "blue/._3.png").write_bytes(b"not an image")
    tiny.write_image_directory(tmp_path / ".ipynb_checkpoints", tiny.make_color_dataset(3))
    data = load_images(tmp_path)
    assert data["train"].features["label"].names == ["blue", "green", "train"]
    assert sum(get_sizes(data).values()) == 12


def test_parquet_with_hub_schema(tmp_path):
    for split, count in (("train", 30), ("test", 9)):
        tiny.make_color_dataset(count).rename_column("image", "img").to_parquet(
            tmp_path / f"{split}-00000-of-00001.parquet"
        )
    assert get_sizes(load_images(tmp_path)) == {"train": 24, "validation": 6, "test": 9}
    assert sum(get_sizes(load_images(tmp_path / "train-00000-of-00001.parquet")).values()) == 30


def test_plain_parquet_with_text_labels_and_unlabelled_rows(photos, tmp_path, log):
    files = sorted(photos.rglob("*.png"))
    kinds = [None, None] + [file.parent.name for file in files[2:]]
    pq.write_table(pa.table({"photo": [f.read_bytes() for f in files], "kind": kinds}), tmp_path / "all.parquet")
    with pytest.raises(RoliError, match=r"among photo, kind\. Set --image_column"):
        load_images(tmp_path)
    data = load_images(tmp_path, image_column="photo", label_column="kind")
    assert sum(get_sizes(data).values()) == 43 and "Skipped 2 of 45" in log.text
    assert data["train"].features["label"].names == tiny.LABELS
    assert data["train"][0]["image"].size == (16, 16)


def test_hub_dataset_with_two_label_columns_and_unlabelled_test_split(monkeypatch):
    def split(labels):
        images = tiny.make_color_dataset(len(labels)).rename_columns({"image": "img", "label": "coarse_label"})
        return images.add_column("fine_label", labels, feature=ClassLabel(names=["x", "y"]))

    hub = DatasetDict(train=split([0, 1] * 10), validation=split([0, 1] * 3), test=split([-1] * 9))
    monkeypatch.setattr(loading, "load_dataset", lambda name, config: {("someone/photos", None): hub}[name, config])
    data = load_images("someone/photos")
    assert get_sizes(data) == {"train": 18, "validation": 2, "test": 6}
    assert data["train"].features["label"].names == ["x", "y"]


def test_image_outside_class_directories_raises(tmp_path):
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(9))
    (tmp_path / "blue/0.png").rename(tmp_path / "loose.png")
    with pytest.raises(RoliError, match=r"loose\.png"):
        load_images(tmp_path)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=80), st.integers(1, 80))
def test_samples_are_proportional_and_nested(labels, count):
    sample = sample_stratified(labels, count)
    assert len(set(sample)) == min(count, len(labels))
    assert set(sample) <= set(sample_stratified(labels, count + 1))
    sampled_counts = Counter(labels[index] for index in sample)
    for label, class_size in Counter(labels).items():
        fraction = class_size / len(labels)
        assert abs(sampled_counts[label] - fraction * len(sample)) <= 1 + 5 * fraction


@pytest.mark.parametrize(
    "directories",
    [
        ("TRAIN", "valid"),
        ("training_set", "test_set"),
        ("train/train", "test"),
        ("TrainData", "TestData"),
        ("trainset", "testset"),
        ("download/train/images", "download/test/images"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_split_directory_aliases_are_recognized(tmp_path, directories):
    for directory, count in zip(directories, (12, 6), strict=True):
        tiny.write_image_directory(tmp_path / directory, tiny.make_color_dataset(count))
    data = load_images(tmp_path)
    assert get_sizes(data) == {"train": 9, "validation": 3, "test": 6}
    assert data["test"].features["label"].names == tiny.LABELS


def test_second_directory_for_one_split_raises(tmp_path):
    for name in ("train", "test", "test_blurred"):
        tiny.write_image_directory(tmp_path / name, tiny.make_color_dataset(6))
    with pytest.raises(RoliError, match="test_blurred is in none of them"):
        load_images(tmp_path)


@pytest.mark.parametrize(("train", "test"), [("training_set", "test_set"), ("train/train", "test/test")])
def test_unlabelled_test_directory_is_not_a_class(tmp_path, train, test):
    shutil.copytree(tiny.write_image_directory(tmp_path / train, tiny.make_color_dataset(12)) / "red", tmp_path / test)
    data = load_images(tmp_path)
    assert data["test"].features["label"].names == tiny.LABELS and sum(get_sizes(data).values()) == 12


def test_class_name_containing_split_name_is_a_class(tmp_path):
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(6, seed=1))
    (tmp_path / "red").rename(tmp_path / "steam train")
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(9))
    (tmp_path / "red").rename(tmp_path / "test tube")
    assert load_images(tmp_path)["train"].features["label"].names == ["blue", "green", "steam train", "test tube"]


def test_disjoint_train_and_test_classes_raise(tmp_path):
    tiny.write_image_directory(tmp_path / "train", tiny.make_color_dataset(9))
    shutil.copytree(tmp_path / "train/red", tmp_path / "test/unknown")
    with pytest.raises(
        RoliError, match=r"classes \(unknown\) are disjoint from the training split's \(blue, green, red\)"
    ):
        load_images(tmp_path)
