"""Groups of copies, and splits by content."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hf_roli import RoliError, load_images, load_unlabelled
from hf_roli.data import signatures
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.duplicates import find_copies, group_copies
from hf_roli.data.holdout import restore_positional_splits
from hf_roli.data.loading import read_source
from tests import tiny

UNFINISHED_RUN = tiny.ROOT / "tests/runs/unfinished"


def make_photo(seed, size=(96, 64)):
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_photos(root, numbers, classes=("cat", "dog")):
    for number in numbers:
        (file := root / classes[number % len(classes)] / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        make_photo(number).save(file, compress_level=0)
    return root


def get_identities(images):
    return ImageDataset(list(images), labelled=False).identities


def get_split_by_file(data):
    return {file: name for name, split in data.items() for file in ImageDataset(split).file_names}


def get_record(data, field="identities"):
    return {name: getattr(ImageDataset(split), field) for name, split in data.items()}


COPY_WRITERS = {
    "identical.png": shutil.copy,
    "lossless.bmp": lambda source, target: Image.open(source).save(target),
    "recompressed.jpg": lambda source, target: Image.open(source).save(target, quality=60),
    "resized.jpg": lambda source, target: Image.open(source).resize((60, 40)).save(target),
}


@pytest.mark.parametrize("kind", COPY_WRITERS)
def test_copies_stay_in_the_split_of_their_original(tmp_path, kind, log):
    for file in list(write_photos(tmp_path, range(30)).rglob("*.png")):
        # Some copies are filed under another class.
        directory = tmp_path / "cat" if file.stem.endswith("1") else file.parent
        COPY_WRITERS[kind](file, directory / f"{file.stem}.{kind}")
    pairs = {(Path(file).name.split(".")[0], name) for file, name in get_split_by_file(load_images(tmp_path)).items()}
    assert len(pairs) == 30 and "30 images are copies" in log.text


def test_split_does_not_depend_on_other_files_or_names(tmp_path):
    before = get_split_by_file(load_images(write_photos(tmp_path, range(100))))
    (tmp_path / "cat/0.png").rename(tmp_path / "cat/renamed.png")
    (tmp_path / "dog/1.png").unlink()
    after = get_split_by_file(load_images(write_photos(tmp_path, range(100, 121))))
    assert after["cat/renamed.png"] == before.pop("cat/0.png")
    del before["dog/1.png"]
    assert before.items() <= after.items()


def test_every_class_of_three_images_has_all_splits(tmp_path):
    data = load_images(write_photos(tmp_path, range(60), classes=[f"class {number}" for number in range(20)]))
    assert all(Counter(split["label"]) == dict.fromkeys(range(20), 1) for split in data.values())


def test_too_few_distinct_images_raises(tmp_path):
    for file in list(write_photos(tmp_path, range(2)).rglob("*.png")):
        for number in range(5):
            shutil.copy(file, file.with_name(f"copy {number}.png"))
    with pytest.raises(RoliError, match="not copies of each other"):
        load_images(tmp_path)


def test_chain_of_similar_images_is_not_one_group():
    start, end = make_photo(0), make_photo(1)
    identities = get_identities(Image.blend(start, end, step / 24) for step in range(25))
    assert all(group_copies(identities[index : index + 2]).max() == 0 for index in range(24))
    assert np.bincount(group_copies(identities)).max() <= 12


def test_fixed_camera_images_are_not_one_group():
    template, rng = np.asarray(make_photo(0)), np.random.default_rng(0)
    images = [
        Image.fromarray((template + rng.normal(0, 12, template.shape)).clip(0, 255).astype("u1")) for _ in range(80)
    ]
    identities = get_identities([*images, images[0].copy()])
    groups = group_copies(identities)
    assert group_copies(identities[:2]).max() == 0
    assert np.bincount(groups).max() <= 32 and groups[0] == groups[-1]


def test_flat_and_recolored_images_are_not_copies():
    flat = [Image.new("RGB", (16, 16), (level, 0, 0)) for level in range(100, 104)]
    black = Image.new("L", (96, 64))
    grey = make_photo(0).convert("L")
    recolored = [Image.merge("RGB", bands) for bands in ((grey, black, black), (black, grey, black))]
    assert len(set(group_copies(get_identities([*flat, *recolored])))) == 6


def test_under_one_percent_of_digits_are_grouped():
    groups = group_copies(ImageDataset(read_source("sklearn:digits")["train"]).identities)
    assert np.mean(np.bincount(groups)[groups] > 1) < 0.01


def test_close_hashes_are_found_among_many_in_any_order():
    rng = np.random.default_rng(0)
    bits = rng.permuted(np.tile(np.arange(256) < 128, (20_000, 1)), axis=1)
    bits[10_000:] = bits[:10_000] ^ rng.permuted(np.tile(np.arange(256) < 20, (10_000, 1)), axis=1)
    identities = [f"{n:016x}:{n:016x}:{row.tobytes().hex()}:808080" for n, row in enumerate(np.packbits(bits, axis=1))]
    groups = group_copies(identities)
    assert (groups[:10_000] == groups[10_000:]).all() and groups.max() == 9_999
    assert (group_copies(identities[::-1])[::-1] == groups).all()


def test_find_copies_matches_content_and_released_digests(tmp_path):
    files = sorted(write_photos(tmp_path, range(3), classes=["cat"]).rglob("*.png"))
    originals = ImageDataset(files, labelled=False)
    Image.open(files[0]).save(tmp_path / "saved again.png", compress_level=9)
    others = get_identities([tmp_path / "saved again.png", files[1], files[2], make_photo(1, (48, 32))])
    assert find_copies(others, originals.identities[:2]) == [True, True, False, True]
    assert find_copies(others, originals.digests[:2]) == [False, True, False, True]


@pytest.mark.parametrize("field", ["identities", "digests"])
def test_known_splits_are_kept_after_adding_photos_and_changing_seed(tmp_path, field):
    first = load_images(write_photos(tmp_path, range(40)), seed=1)
    record, before = get_record(first, field), get_split_by_file(first)
    trained_file = next(file for file, split in before.items() if split == "train")
    Image.open(tmp_path / trained_file).save(tmp_path / "cat/copy.jpg")
    after = get_split_by_file(load_images(write_photos(tmp_path, range(40, 50)), known_splits=record))
    assert before.items() <= after.items() and after["cat/copy.jpg"] == "train"


def test_checkpoint_record_of_subsampled_run_reproduces_its_splits(tmp_path):
    data = load_images(write_photos(tmp_path, range(36), classes="abcdef"))
    record = get_record(data)
    partial = {"train": record["train"][::2], "validation": record["validation"][::2]}
    assert get_record(load_images(tmp_path, known_splits=partial)) == record


def test_unfinished_released_run_keeps_its_splits_and_order():
    record = json.loads((UNFINISHED_RUN / "run/checkpoint-3/split.json").read_text())
    digests = get_record(load_images(UNFINISHED_RUN / "images", known_splits=record), "digests")
    assert (digests["train"], digests["validation"], len(digests["test"])) == (record["train"], record["validation"], 6)
    assert get_record(load_images(UNFINISHED_RUN / "images"), "digests") != digests


def test_released_run_keeps_text_order_of_numeric_classes(tmp_path):
    shutil.copytree(UNFINISHED_RUN / "images", tmp_path, dirs_exist_ok=True)
    for name, number in (("blue", "1"), ("green", "10"), ("red", "2")):
        (tmp_path / name).rename(tmp_path / number)
    record = json.loads((UNFINISHED_RUN / "run/checkpoint-3/split.json").read_text())
    assert load_images(tmp_path, known_splits=record)["train"].features["label"].names == ["1", "10", "2"]
    assert load_images(tmp_path)["train"].features["label"].names == ["1", "2", "10"]
    assert restore_positional_splits(read_source(tmp_path), 0, record) is None


def test_pretraining_images_are_not_tested_but_are_validated_on(tmp_path, log):
    identities = ImageDataset(read_source(write_photos(tmp_path, range(40)))["train"]).identities
    pretrained = identities[3:20] + identities[23:]
    record = get_record(load_images(tmp_path, known_splits={"pretraining": pretrained}))
    assert set(record["test"]).isdisjoint(pretrained) and not set(record["validation"]).isdisjoint(pretrained)
    assert len(load_images(tmp_path, known_splits={"train": identities})["test"]) and "trained on all" in log.text


def test_pretraining_excludes_copies_of_test_images_and_resumes_its_record(tmp_path):
    test_identities = get_record(load_images(write_photos(tmp_path / "labelled", range(30))))["test"]
    (tmp_path / "extra").mkdir()
    for number in range(40):
        make_photo(number).save(tmp_path / f"extra/{number}.jpg")
    sources = tmp_path / "labelled", tmp_path / "extra"

    def load_identities(**options):
        return {n: ImageDataset(s, labelled=False).identities for n, s in load_unlabelled(*sources, **options).items()}

    record = load_identities()
    assert sum(map(len, record.values())) == 70 - 2 * len(test_identities)
    assert not any(find_copies(record["train"], [*test_identities, *record["validation"]]))
    assert load_identities(seed=1, known_splits=record) == record != load_identities(seed=1)


def test_each_file_is_decoded_once_and_a_changed_file_again(tmp_path, monkeypatch):
    decoded, compute_signature = [], signatures._compute_signature
    monkeypatch.setattr(signatures, "_compute_signature", lambda *args: decoded.append(0) or compute_signature(*args))
    data = load_images(write_photos(tmp_path, range(12)))
    images = ImageDataset(data["train"].shuffle(seed=0))
    assert images.identities and images.get_common_size() == (64, 96) and len(decoded) == 12
    make_photo(99).save(tmp_path / images.file_names[0])
    assert set(ImageDataset(data["train"]).identities) != set(images.identities) and len(decoded) == 13
    assert images.source_name == tmp_path.name
