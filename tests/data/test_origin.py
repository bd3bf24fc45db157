import copy
import pickle

import pytest
from datasets import concatenate_datasets

from hf_roli import load_images
from hf_roli.data import loading
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.origin import DatasetOrigin, get_dataset_origin
from hf_roli.data.presets import PRESETS
from tests import tiny

OPERATIONS = {
    "select": lambda split: split.select([3, 1]),
    "shuffle": lambda split: split.shuffle(seed=0).flatten_indices(),
    "filter": lambda split: split.filter(lambda row: row["label"] > 0),
    "map": lambda split: split.map(
        lambda row: {"img": row["image"], "labels": row["label"]}, remove_columns=split.column_names
    ),
    "with_transform": lambda split: split.with_transform(lambda rows: rows),
    "rename_column": lambda split: split.rename_column("label", "labels"),
    "train_test_split": lambda split: split.train_test_split(0.5)["test"],
    "concatenate": lambda split: concatenate_datasets([split, split.select([0])]),
    "deepcopy": copy.deepcopy,
    "pickle": lambda split: pickle.loads(pickle.dumps(split)),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_origin_survives_dataset_operation(monkeypatch, operation):
    monkeypatch.setattr(loading, "load_dataset", lambda name, config: {"train": tiny.make_color_dataset()})
    images = ImageDataset(OPERATIONS[operation](load_images("cifar10")["train"]))
    assert (images.hub_id, images.preset) == ("uoft-cs/cifar10", PRESETS["cifar10"])


def test_local_source_has_no_hub_id(photos):
    assert get_dataset_origin(load_images(photos)["test"]) == DatasetOrigin()
    assert get_dataset_origin(load_images(f"cifar10:{photos}")["test"]) == DatasetOrigin(preset=PRESETS["cifar10"])


def test_dataset_with_origin_saves_to_disk(photos, tmp_path):
    split = load_images(f"cifar10:{photos}")["test"]
    split.save_to_disk(tmp_path)
    assert ImageDataset(split.load_from_disk(tmp_path)).digests == ImageDataset(split).digests
