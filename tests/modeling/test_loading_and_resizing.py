import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_roli import RoliError
from hf_roli.modeling.families import resize_model
from hf_roli.modeling.loading import load_model
from tests import tiny


@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("size", [16, 48])
def test_resized_model_reloads_with_equal_logits(backbone, tmp_path, family, size):
    model = load_model(backbone(family))
    # A pass at the old size leaves state behind in Swin.
    model(tiny.make_pixels())
    resize_model(model, size)
    model.save_pretrained(tmp_path)
    images = tiny.make_pixels(size=size)
    torch.testing.assert_close(load_model(tmp_path)(images).logits, model(images).logits)


@pytest.mark.parametrize("family", ["vit", "deit", "clip", "dinov2"])
def test_resizing_matches_upstream_position_interpolation(backbone, family):
    model, images = load_model(backbone(family)), tiny.make_pixels(size=48)
    expected = model(images, **({} if family == "dinov2" else {"interpolate_pos_encoding": True})).logits
    resize_model(model, 48)
    torch.testing.assert_close(model(images).logits, expected)


def test_smaller_swin_window_preserves_relative_position_bias(backbone):
    model = load_model(backbone("swin"))
    bias = model.swin.encoder.layers[0].blocks[0].attention.relative_position_bias
    corner = bias().view(4, 4, 4, 4)[:2, :2, :2, :2]
    resize_model(model, 16)
    assert torch.equal(bias().view(2, 2, 2, 2), corner)


@pytest.mark.parametrize(("family", "size"), [("vit", 4), ("swin", 8), ("timm_vit", 4), ("timm_swin", 8)])
def test_image_size_below_minimum_raises(backbone, family, size):
    with pytest.raises(RoliError, match=f"image_size {size}"):
        resize_model(load_model(backbone(family)), size)


def test_head_with_matching_shape_is_reinitialized(backbone):
    old, new = load_model(backbone()), load_model(backbone(), ["a", "b"])
    assert old.classifier.weight.shape == new.classifier.weight.shape
    assert not torch.equal(old.classifier.weight, new.classifier.weight)


def test_missing_backbone_weight_raises(tmp_path):
    tiny.save_backbone(tiny.CONFIGS["vit"](), tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    save_file({k: v.clone() for k, v in state.items() if "cls_token" not in k}, tmp_path / "model.safetensors")
    with pytest.raises(RoliError, match=r"lacks the weights .*cls_token"):
        load_model(tmp_path, tiny.LABELS)


def test_headless_backbone_loads_only_with_labels(tmp_path):
    transformers.Dinov2Model(tiny.CONFIGS["dinov2"]()).save_pretrained(tmp_path)
    assert load_model(tmp_path, tiny.LABELS).classifier.out_features == 3
    with pytest.raises(RoliError, match="no classification head"):
        load_model(tmp_path)
