"""`ImageDataset` on Python datasets."""

import pytest
import torch
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    random_split,
)
from torchvision.datasets import ImageFolder

from hf_roli import RoliError, load_images
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from tests import tiny


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


WRAPPERS = {
    "subset": lambda dataset: Subset(Subset(dataset, range(len(dataset))), [20, 0, 40]),
    "random_split": lambda dataset: random_split(dataset, [0.5, 0.5])[0],
    "concatenated": lambda dataset: ConcatDataset([dataset, Subset(dataset, [1])]),
    "custom": lambda dataset: Wrapper(Subset(dataset, [20, 0, 40])),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("library", ["torchvision", "datasets"])
def test_torch_wrapper_keeps_class_names(photos, wrapper, library):
    wrapped = WRAPPERS[wrapper](ImageFolder(photos) if library == "torchvision" else tiny.make_color_dataset(45))
    labels = [wrapped[index][1 if library == "torchvision" else "label"] for index in range(len(wrapped))]
    assert ImageDataset(wrapped).match_classes(tiny.LABELS[::-1]).labels == [2 - label for label in labels]


def test_concatenation_of_different_classes_raises():
    first = tiny.make_color_dataset(3)
    second = first.align_labels_with_mapping({"red": 0, "green": 1, "blue": 2}, "label")
    with pytest.raises(RoliError, match="different classes"):
        ImageDataset(ConcatDataset([first, second]))


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"shuffle": True, "batch_size": 4, "drop_last": True}, range(45)),
        ({"sampler": WeightedRandomSampler([1.0] * 45, 5)}, range(45)),
        ({"sampler": SubsetRandomSampler([40, 3, 20]), "batch_size": 2, "drop_last": True}, [3, 20, 40]),
        ({"batch_sampler": [[40, 3], [20]]}, [3, 20, 40]),
    ],
)
def test_data_loader_gives_the_rows_that_its_sampler_selects(photos, options, rows):
    dataset = ImageFolder(photos)
    images = ImageDataset(DataLoader(dataset, **options))
    assert (images.names, images.labels) == (tiny.LABELS, [dataset[row][1] for row in rows])
    assert images.file_names == ImageDataset(Subset(dataset, rows)).file_names


def test_data_loader_applies_its_collate_function():
    def collate_inverted(rows):
        return 1 - torch.stack([image for image, _ in rows]), torch.tensor([1.0 - label for _, label in rows])

    pixels = tiny.make_pixels(2)
    images = ImageDataset(DataLoader([(pixels[0], 0), (pixels[1], 1)], collate_fn=collate_inverted))
    assert images.labels == [1, 0]
    assert images.get_image(1).equal(1 - pixels[1])


@pytest.mark.parametrize(("label", "message"), [([1, 0, 1], "Multi-label data"), (0.5, "integer"), ("cat", "integer")])
def test_label_that_is_not_one_class_id_raises(label, message):
    with pytest.raises(RoliError, match=message):
        _ = ImageDataset([(tiny.make_pixels(1)[0], label)]).labels


def test_file_names_and_identities_of_python_datasets(photos):
    subset = ImageDataset(Subset(ImageFolder(photos), [15]))
    assert subset.file_names == ["green/1.png"]
    assert subset.identities == ImageDataset([(photos / "green/1.png", 1)]).identities
    computed = ImageDataset(Wrapper([(Image.new("RGB", (4, 4)), 0)]))
    assert (computed.file_names, computed.identities) == (["row 0"], None)


def test_numeric_labels_are_in_numeric_order(photos, tmp_path):
    lines = [f"{file},{index % 12}" for index, file in enumerate(photos.rglob("*.png"))]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *lines]))
    assert load_images(tmp_path / "list.csv")["train"].features["label"].names == [*map(str, range(12))]


@pytest.mark.parametrize(
    ("classes", "labels", "expected"),
    [
        (sorted(map(str, range(12))), [1, 2, 10], [1, 4, 2]),
        (["1", "2", "3"], [0, 2], [0, 2]),
        (["1", "2", "3"], [1, 3], [0, 2]),
        (["b", "a"], [0, 1], [0, 1]),
    ],
)
def test_integer_labels_match_numeric_class_names(classes, labels, expected):
    assert (
        ImageDataset([(Image.new("RGB", (4, 4)), label) for label in labels]).match_classes(classes).labels == expected
    )


@pytest.mark.parametrize("name", ["blue/0.png", "red/8.png"])
def test_one_image_of_another_size_is_logged_with_the_consequence(tmp_path, log, name):
    tiny.write_image_directory(tmp_path, tiny.make_color_dataset(9))
    Image.new("RGB", (17, 16)).save(tmp_path / name)
    spec = PixelSpec((32, 32), (32, 32), (0.5,) * 3, (0.5,) * 3)
    assert ImageDataset(ImageFolder(tmp_path)).resolve_pixel_spec(spec).attack_size == (32, 32)
    assert f"16x16 px, but not {name}" in log.text and "attacked at 32x32 px" in log.text
