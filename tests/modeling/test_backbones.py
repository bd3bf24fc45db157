"""Backbones that transformers has no classification class for."""

import pytest
import torch
import transformers as hf

from hf_roli import RoliError, load
from hf_roli.modeling.loading import load_model
from hf_roli.runs.export import export_run
from tests import tiny

_VIT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_VIT |= {"image_size": tiny.SIZE, "patch_size": 8}
_DECODER = {"decoder_hidden_size": 16, "decoder_intermediate_size": 16, "decoder_num_hidden_layers": 1}
BACKBONES = {
    "dinov3_vit": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**_VIT, num_register_tokens=2)),
    "dinov3_convnext": lambda: hf.DINOv3ConvNextModel(
        hf.DINOv3ConvNextConfig(hidden_sizes=[8, 8, 16, 16], depths=[1, 1, 1, 1], layer_scale_init_value=1.0)
    ),
    "vit_mae": lambda: hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**_VIT, **_DECODER)),
}


def compute_features(directory, pixel_values):
    model = hf.AutoModel.from_pretrained(directory)
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
    output = model(pixel_values)
    return output.last_hidden_state[:, 0] if "vit" in model.config.model_type else output.pooler_output


@pytest.mark.parametrize(
    ("family", "method"), [("dinov3_vit", "lora"), ("dinov3_convnext", "full"), ("vit_mae", "lora")]
)
def test_backbone_gets_a_head_trains_and_exports(tmp_path, family, method):
    torch.manual_seed(0)
    BACKBONES[family]().save_pretrained(source := tmp_path / "source")
    hf.ViTImageProcessor(size={"height": tiny.SIZE, "width": tiny.SIZE}).save_pretrained(source)
    with pytest.raises(RoliError, match="no classification head"):
        load(source)
    assert load_model(f"random:{source}", tiny.LABELS)(tiny.make_pixels()).logits.shape == (4, 3)
    trainer, pixels = tiny.make_trainer(source, tmp_path / "run", method, "roli"), tiny.make_pixels(size=16)
    classifier = trainer.classifier.eval()
    pixel_values = classifier.preprocess(pixels)
    torch.testing.assert_close(classifier.forward_features(pixels)[1], compute_features(source, pixel_values))
    trainer.train()
    trainer.save_model()
    export_run(tmp_path / "run", export := tmp_path / "export")
    logits, features = classifier.eval().forward_features(pixels)
    torch.testing.assert_close(load(export)(pixels), logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(compute_features(export, pixel_values), features, atol=1e-4, rtol=0)
    assert ("pipeline(" in (export / "README.md").read_text()) == (family == "vit_mae")


def test_text_model_raises(tmp_path):
    hf.BertModel(hf.BertConfig(**_VIT, vocab_size=8)).save_pretrained(tmp_path)
    with pytest.raises(RoliError, match="whose input is input_ids"):
        load(tmp_path)
