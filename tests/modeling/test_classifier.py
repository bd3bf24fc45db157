import copy
from pathlib import Path

import pytest
import torch
from peft import get_peft_model

from hf_roli import ThreatModel, ZeroLoRAConfig, load
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.classifier import Classifier, capture_head_inputs
from hf_roli.modeling.heads import get_head_layers
from hf_roli.modeling.loading import load_model
from hf_roli.modeling.provenance import TrainingProvenance, get_provenance, set_provenance
from hf_roli.tuners.methods import apply_method
from tests import tiny

SPEC = PixelSpec((16, 16), (32, 32), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_head_maps_forward_features_to_logits(backbone, family):
    model = apply_method(load_model(backbone(family), tiny.LABELS), "lora").eval()
    classifier, images = Classifier(model, SPEC, tiny.LABELS), tiny.make_pixels(size=16)
    logits, features = classifier.forward_features(images)
    layers = get_head_layers(model)
    outputs = [layer(part) for layer, part in zip(layers, features.chunk(len(layers), dim=1), strict=True)]
    torch.testing.assert_close(torch.stack(outputs).mean(dim=0), logits)
    assert torch.equal(logits, classifier(images)) and features.requires_grad


def test_capture_head_inputs_records_each_layer_through_wrapper_until_exit(backbone):
    model = apply_method(load_model(backbone("deit_distilled"), tiny.LABELS), "lora")
    wrapper = torch.nn.Sequential(Classifier(model, SPEC, tiny.LABELS))
    with capture_head_inputs(wrapper) as head_inputs:
        wrapper(tiny.make_pixels())
    wrapper(tiny.make_pixels())
    assert [tensor.shape for tensor in head_inputs] == [(4, 16), (4, 16)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_preprocess_normalizes_exactly_in_input_dtype(dtype):
    images = tiny.make_pixels().to(dtype)
    mean, std = (torch.tensor(values, dtype=dtype)[:, None, None] for values in (SPEC.mean, SPEC.std))
    pixel_values = Classifier(torch.nn.Identity(), SPEC, []).preprocess(images)
    torch.testing.assert_close(pixel_values, (images - mean) / std, rtol=0, atol=0)


def test_export_before_first_forward_pass_changes_neither_predictions_nor_provenance(backbone):
    classifier, images = load(backbone()), tiny.make_pixels()
    # No other test uses these statistics, so a process-wide cache would first be filled during the export.
    classifier.spec = PixelSpec((32, 32), (32, 32), (0.11, 0.22, 0.33), (0.44, 0.55, 0.66))
    set_provenance(classifier.model, provenance := TrainingProvenance({"train": ["digest"]}))
    exported = torch.export.export(classifier, (images,))
    logits = classifier(images)
    assert type(logits) is torch.Tensor
    torch.testing.assert_close(logits, exported.module()(images))
    assert get_provenance(classifier) == provenance


def test_provenance_survives_deepcopy_and_peft_wrapping(backbone):
    model = load_model(backbone())
    assert get_provenance(model) == TrainingProvenance()
    provenance = TrainingProvenance({"train": ["digest"]}, ThreatModel.parse("linf", 0.1), SPEC, Path("run"), "a/b")
    set_provenance(model, provenance)
    wrapped = get_peft_model(copy.deepcopy(model), ZeroLoRAConfig())
    for derived in (copy.deepcopy(model), wrapped, copy.deepcopy(wrapped), Classifier(wrapped, SPEC, [])):
        assert get_provenance(derived) == provenance
    set_provenance(wrapped, updated := TrainingProvenance(dataset="c/d"))
    assert get_provenance(wrapped.merge_and_unload()) == updated and get_provenance(model) == provenance
