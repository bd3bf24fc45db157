"""The switches and generators that a pass borrows."""

from contextlib import nullcontext, suppress
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.modes import disable_tf32

BACKENDS = torch.backends
READERS = (
    lambda: BACKENDS.cudnn.allow_tf32,
    lambda: BACKENDS.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
)


def read_tf32_switches():
    values = [each.fp32_precision for each in (BACKENDS.cudnn.conv, BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul)]
    for read in READERS:
        with suppress(RuntimeError):
            values.append(read())
    return values


@pytest.mark.parametrize(
    "configure",
    [
        lambda: None,
        partial(torch.set_float32_matmul_precision, "high"),
        partial(setattr, BACKENDS.cuda.matmul, "allow_tf32", True),
        partial(setattr, BACKENDS.cudnn, "allow_tf32", False),
        partial(setattr, BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_tf32_switches_are_readable_while_disabled_and_then_restored(configure):
    initial = read_tf32_switches()
    # The outer context undoes `configure`.
    with disable_tf32():
        BACKENDS.cudnn.allow_tf32 = True
        configure()
        expected = read_tf32_switches()
        with disable_tf32():
            assert read_tf32_switches() == ["ieee", "ieee", "ieee", False, False, "highest"]
        assert read_tf32_switches() == expected
    assert read_tf32_switches() == initial


def test_seed_reaches_the_given_device_and_not_the_current_one(monkeypatch):
    module, device, expected = Mock(), torch.device("cuda:1"), torch.Generator().manual_seed(7).get_state()
    build_generator = torch.Generator
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch, "Generator", lambda _: build_generator())
    monkeypatch.setattr(torch.random, "fork_rng", lambda **_: nullcontext())
    with fork_seeded_rng(7, device):
        state, seeded_device = module.set_rng_state.call_args.args
    assert seeded_device == device and state.equal(expected) and not module.manual_seed.called
