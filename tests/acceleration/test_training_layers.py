"""The training pass's replaced layers against peft's."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hf_roli import ZeroLoRAConfig
from hf_roli.acceleration.executor import ModelExecutor
from hf_roli.acceleration.surrogate import SurrogateModel
from hf_roli.acceleration.training_layers import build_training_forwards
from tests import tiny
from tests.acceleration.test_surrogate import build_classifier, measure_error, perturb_weights


def build_executor(model, dtype=torch.float32):
    executor = ModelExecutor(model, torch.device("cpu"), dtype)
    token_counts = SurrogateModel(model, tiny.make_pixels(), 4, [torch.float32]).token_counts
    executor.layer_forwards = build_training_forwards(model, token_counts)
    return executor


def compute_weight_gradients(model):
    torch.manual_seed(0)
    with FlopCounterMode(display=False) as counter:
        loss = model(tiny.make_pixels()).logsumexp(dim=1).sum()
        gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return torch.cat([each.flatten() for each in gradients if each is not None]), counter.get_total_flops()


@pytest.mark.parametrize("family", ["vit", "timm_vit", "deit_distilled", "swin"])
@pytest.mark.parametrize("rank", [1, 16])
def test_weight_gradients_are_exact(backbone, family, rank):
    model = build_classifier(backbone(family), config=ZeroLoRAConfig.all_layers(r=rank, lora_alpha=3 * rank))
    perturb_weights(model)
    (actual, flops), (expected, reference_flops) = map(compute_weight_gradients, (build_executor(model.train()), model))
    assert measure_error(actual, expected) < 1e-5
    assert flops < reference_flops or (family, rank) == ("swin", 1)
    assert not any("forward" in vars(module) for module in model.modules())


def test_weight_gradients_under_autocast(backbone):
    model = build_classifier(backbone(), config=ZeroLoRAConfig.all_layers(r=4, lora_alpha=8))
    perturb_weights(model)
    actual, expected = (compute_weight_gradients(each)[0] for each in (build_executor(model, torch.bfloat16), model))
    assert 0 < measure_error(actual, expected) < 0.05


@pytest.mark.parametrize("options", [{"lora_dropout": 0.5}, {"use_dora": True}, {"lora_bias": True}])
def test_other_lora_variants_keep_their_forward(backbone, options):
    model = build_classifier(backbone(), config=ZeroLoRAConfig(init_lora_weights=True, **options))
    assert not build_training_forwards(model, {})


def test_no_token_is_skipped_if_hidden_states_are_returned(backbone):
    model = build_classifier(backbone(), "full")
    assert build_executor(model).layer_forwards
    model.model.config.output_hidden_states = True
    assert not build_executor(model).layer_forwards
