"""Traced families and peft configs on a GPU."""

import pytest
import torch

from benchmarks import architectures
from hf_roli.acceleration.fallbacks import is_fallback
from tests import tiny
from tests.test_gpu import assert_trains_and_opens_on_a_cpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("method", tiny.PEFT_CONFIGS)
def test_peft_config_trains_without_a_fallback(backbone, tmp_path, log, method):
    assert_trains_and_opens_on_a_cpu(backbone(), tmp_path, method, "roli")
    assert not [record.message for record in log.records if is_fallback(record)]


@pytest.mark.parametrize("name", ["BitForImageClassification", "timm/resnetv2-padded", "timm/eva02"])
def test_traced_family_trains(tmp_path, name):
    architectures.save_model(name, tmp_path / "base")
    assert_trains_and_opens_on_a_cpu(tmp_path / "base", tmp_path / "run", "lora", "roli", probe_steps=1)
