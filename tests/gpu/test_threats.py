"""L1, patches and unions on a GPU."""

import pytest
import torch

from hf_roli import evaluate_robustness
from hf_roli.acceleration.fallbacks import is_fallback
from tests import tiny
from tests.evaluation.models import Linear

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EPS = {"l1": 2.5, "patch": 6 / 64}


def test_steps_of_every_norm_are_replayed_as_graphs(backbone, tmp_path, log):
    settings = {"use_cpu": False, "bf16": None, "max_steps": 15, "norm": ["linf", "l1", "patch"]}
    tiny.make_trainer(backbone(), tmp_path, "lora", "roli", **settings).train()
    assert not [record.message for record in log.records if is_fallback(record)]


@pytest.mark.parametrize("level", ["strong", "blackbox"])
def test_union_on_linear_model(level):
    model = Linear()
    rows = model.sample()
    exact_counts = [model.is_robust(rows, norm, eps).sum().item() for norm, eps in EPS.items()]
    options = {"level": level, "max_queries": 200 if level == "blackbox" else None, "bf16": False}
    results = evaluate_robustness(model.cuda(), rows, norm=list(EPS), eps=list(EPS.values()), **options)
    for member, exact_count in zip(results["per_norm"], exact_counts, strict=True):
        assert exact_count <= member["num_robust"] < results["num_correct"]
        assert level == "blackbox" or member["num_robust"] == exact_count
