"""Presets, on generated directories with the layouts and file counts of the archives."""

import os

import numpy as np
import pytest
from datasets import Dataset
from PIL import Image
from scipy.io import savemat
from timm.data import ImageNetInfo

from hf_roli import AdversarialTrainingArguments, RoliError, load_images, load_unlabelled
from hf_roli.data import loading
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.origin import DatasetOrigin, get_dataset_origin
from hf_roli.data.presets import PRESETS
from hf_roli.data.signatures import ImageSignature
from hf_roli.trainer.recipes import RECIPES, RecipeInputs
from tests import tiny


@pytest.fixture
def distinct_images(monkeypatch):
    """Treat every file as another image, since decoding an archive's worth of files would take a minute."""

    def scan_images(images, count, cache):
        return [ImageSignature(f"{n:016x}:{n:016x}:{0:064x}:000000", (4, 4)) for n in range(count)]

    monkeypatch.setattr("hf_roli.data.dataset.scan_images", scan_images)


def create_image_files(root, names):
    Image.new("RGB", (4, 4)).save(model := root.with_name(f".{root.name}.jpg"))
    for directory in {name.rpartition("/")[0] for name in names}:
        (root / directory).mkdir(parents=True)
    for name in names:
        os.link(model, root / name)


def distribute_file_names(directories, count):
    return sorted(f"{directories[n % len(directories)]}/{n:05}_0001.jpg" for n in range(count))


def get_sizes(data):
    return data["train"].features["label"].num_classes, *map(len, data.values())


@pytest.mark.usefixtures("distinct_images")
def test_caltech256_includes_clutter_class_and_skips_other_files(tmp_path):
    names = distribute_file_names([*(f"{n:03}.thing" for n in range(1, 257)), "257.clutter"], 30_607)
    create_image_files(tmp_path / "256_ObjectCategories", [*names, "198.thing/RENAME2"])
    create_image_files(tmp_path / "256_ObjectCategories/056.thing", ["greg/vision309.jpg"])
    assert get_sizes(load_images(f"caltech256:{tmp_path}")) == (257, 14_649, 771, 15_187)


@pytest.mark.usefixtures("distinct_images")
def test_cub200_uses_official_split(tmp_path):
    root = tmp_path / "CUB_200_2011"
    root.mkdir()
    create_image_files(root / "images", names := distribute_file_names([f"{n:03}.Bird" for n in range(1, 201)], 11_788))
    is_train = np.random.default_rng(0).permutation(11_788) < 5_994
    for table, column in (("images.txt", names), ("train_test_split.txt", is_train.astype(int))):
        (root / table).write_text("".join(f"{n} {value}\n" for n, value in enumerate(column, start=1)))
    data = load_images(f"cub200:{root}")
    assert get_sizes(data) == (200, 5_394, 600, 5_794)
    assert data["test"].data["image"][0]["path"].as_py() == str(root / "images" / names[is_train.argmin()])


@pytest.mark.usefixtures("distinct_images")
def test_dogs_uses_official_split(tmp_path):
    create_image_files(
        tmp_path / "Images", names := distribute_file_names([f"n02{n:06}-Breed" for n in range(120)], 20_580)
    )
    for split, is_train in (("train", True), ("test", False)):
        chosen = [name for name in names if (int(name[-14:-9]) < 12_000) == is_train]
        savemat(tmp_path / f"{split}_list.mat", {"file_list": np.array(chosen, dtype=object)[:, None]})
    assert get_sizes(load_images(f"dogs:{tmp_path}")) == (120, 10_800, 1_200, 8_580)


@pytest.mark.usefixtures("distinct_images")
def test_restricted_imagenet_has_190_classes_in_ten_groups(tmp_path):
    synsets = ImageNetInfo().label_names()
    create_image_files(
        tmp_path / "imagenet", [f"{split}/{synset}/a.JPEG" for split in ("train", "val") for synset in synsets]
    )
    data = load_images(f"restricted_imagenet:{tmp_path}/imagenet")
    assert get_sizes(data)[::3] == (10, 190) and list(data["test"]["label"]).count(4) == 118
    ships = data["test"].select(np.flatnonzero(np.array(data["test"]["label"]) == 8))
    descriptions = [
        ImageNetInfo().label_name_to_description(name.split("/")[-2]) for name in ImageDataset(ships).file_names
    ]
    assert [text.partition(",")[0] for text in descriptions] == ["container ship", "fireboat", "liner"]


@pytest.mark.parametrize(("name", "column", "classes"), [("cifar10", "label", 10), ("cifar100", "fine_label", 100)])
@pytest.mark.usefixtures("distinct_images")
def test_cifar_presets_load_from_hub(monkeypatch, name, column, classes):
    def split(count):
        images = Dataset.from_dict({"img": [b"never decoded"] * count, "coarse_label": [0] * count})
        return images.add_column(column, np.arange(count) % classes)

    hub = {f"uoft-cs/{name}": {"train": split(50_000), "test": split(10_000)}}
    monkeypatch.setattr(loading, "load_dataset", lambda name, config: hub[name])
    data = load_images(name)
    assert get_sizes(data) == (classes, 45_000, 5_000, 10_000)
    assert get_dataset_origin(data["train"]) == DatasetOrigin(f"uoft-cs/{name}", PRESETS[name])


@pytest.mark.parametrize(
    ("name", "method", "head_init", "expected"),
    [
        ("cub200", "lora", "roli", (60, 5e-3, 1e-4, 1.0, 1 / 6)),
        ("dogs", "full", "roli", (40, 5e-5, 1e-3, 1.0, 1 / 4)),
        ("caltech256", "bias", "ranli", (40, 1e-3, 1e-2, 0.5, 1 / 4)),
        ("cifar100", "vpt", "roli", (20, 0.5, 1e-2, 0.1, 1 / 2)),
    ],
)
def test_paper_recipe_uses_published_hyperparameters(tmp_path, name, method, head_init, expected):
    args = AdversarialTrainingArguments(str(tmp_path), recipe="paper", per_device_train_batch_size=256)
    values = RECIPES["paper"].get_values(args, RecipeInputs(method, head_init, None, 1000, preset=PRESETS[name]))
    names = ("num_train_epochs", "learning_rate", "weight_decay", "probe_learning_rate", "warmup_steps")
    assert tuple(values[name] for name in names) == expected


def test_trainer_uses_preset_of_local_copy(backbone, photos, tmp_path):
    images = load_images(f"cifar100:{photos}")["train"].select(range(0, 33, 2))
    trainer = tiny.make_trainer(backbone(), tmp_path, "lora", train=images, recipe="paper")
    assert (trainer.args.learning_rate, trainer.args.weight_decay) == (0.05 * 8 / 256, 0)
    assert sum(map(len, load_unlabelled(f"cifar100:{photos}").values())) == 36


def test_missing_or_invalid_preset_directory_raises(photos):
    with pytest.raises(RoliError, match="Pass dogs:DIRECTORY"):
        load_images("dogs")
    with pytest.raises(RoliError, match=r"has no train_test_split\.txt"):
        load_images(f"cub200:{photos}")
