import pickle

import pytest
import torch

from hf_roli.data import cache
from hf_roli.data.dataset import ImageDataset, PixelDataset
from hf_roli.data.preprocessing import PixelSpec
from tests import tiny

SPEC = PixelSpec((8, 8), (8, 8), (0.5,) * 3, (0.5,) * 3, shortest_edge=10)


@pytest.mark.parametrize(("max_bytes", "decode_count"), [(1 << 20, 3), (2 * 192, 4), (0, 6)])
def test_file_is_decoded_once_while_cache_has_capacity(monkeypatch, max_bytes, decode_count):
    images = ImageDataset(tiny.make_color_dataset(6))
    expected = [images.load_pixels(index, SPEC) for index in (4, 1, 5)]
    calls, resize_and_crop = [], PixelSpec.resize_and_crop
    monkeypatch.setattr(
        PixelSpec, "resize_and_crop", lambda *args, **kwargs: calls.append(1) or resize_and_crop(*args, **kwargs)
    )
    monkeypatch.setattr(cache, "_MAX_BYTES", max_bytes)
    for batch in (images.load_batch([4, 1, 5], SPEC), images.select([5, 4, 1]).load_batch([1, 2, 0], SPEC)):
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    assert len(calls) == decode_count
    assert images.load_batch([4], SPEC, uncropped=True)[0].shape == (3, 10, 10)


def test_random_transform_is_not_cached():
    dataset = tiny.make_color_dataset(3).with_transform(
        lambda rows: {**rows, "image": torch.rand(len(rows["label"]), 3, 12, 12)}
    )
    images = ImageDataset(dataset)
    assert not torch.equal(images.load_batch([0], SPEC)[0], images.load_batch([0], SPEC)[0])


def test_dataloader_workers_return_same_pixels():
    dataset = PixelDataset(ImageDataset(tiny.make_color_dataset(12)), SPEC)
    expected = list(torch.utils.data.DataLoader(dataset, 2))
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        # Forked workers share the cache's file. Others get a pickle.
        loader = torch.utils.data.DataLoader(each, 2, num_workers=2, multiprocessing_context="fork")
        torch.testing.assert_close(list(loader), expected)
