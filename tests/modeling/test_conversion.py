"""Each layout is written from a random model, as its publisher's loader expects it."""

import argparse
import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import dill
import pytest
import timm
import torch
import torchvision
import transformers as hf
from safetensors.torch import save_file
from timm.models import register_model
from torch import nn
from torch.nn import functional as F

from hf_roli import RoliError, load
from hf_roli.cli.main import main
from hf_roli.modeling.conversion import sources as checkpoint_sources
from hf_roli.modeling.conversion.checkpoint_file import read_weights
from hf_roli.modeling.conversion.convert import import_checkpoint
from hf_roli.modeling.loading import load_model
from hf_roli.runs.export import export_run
from tests import tiny

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
CUSTOM_STATISTICS = (0.4, 0.5, 0.6), (0.3, 0.2, 0.1)


def register_tiny_variant(name, base_name, **sizes):
    """Register a published architecture with reduced width and depth."""

    def build(pretrained=False, **options):
        return timm.models.model_entrypoint(base_name)(pretrained, **sizes | options)

    build.__name__ = name
    register_model(build)


register_tiny_variant("vit_test", "vit_base_patch16_224", embed_dim=16, depth=2, num_heads=2)
register_tiny_variant("vit_clip_test", "vit_large_patch14_clip_224", embed_dim=16, depth=2, num_heads=2)
register_tiny_variant(
    "swin_test", "swin_base_patch4_window7_224", embed_dim=8, depths=(2, 2, 2, 1), num_heads=(1, 1, 2, 2)
)
register_tiny_variant("convnext_test", "convnext_base", depths=(1, 1, 2, 1), dims=(8, 8, 16, 16), ls_init_value=1.0)


def randomize_weights(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and "running_var" not in name:
            tensor.add_(torch.randn_like(tensor) * (0.01 if tensor.ndim == 4 else 0.1))
    return model.eval()


def rename_keys(model, *rules):
    def rename(key):
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): tensor for key, tensor in model.state_dict().items()}


def build_statistics(*keys):
    return {key: torch.tensor(values).view(3, 1, 1) for key, values in zip(keys, CUSTOM_STATISTICS, strict=True)}


def build_timm_checkpoint(name, *rules):
    model = randomize_weights(timm.create_model(name))
    return model, rename_keys(model, *rules)


def build_old_swin_checkpoint():
    earlier = (r"layers\.(\d)\.downsample", lambda found: f"layers.{int(found[1]) - 1}.downsample")
    model, weights = build_timm_checkpoint("swin_test", earlier, ("head.fc", "head"))
    buffers = ("layers.0.blocks.1.attn_mask", "layers.0.blocks.0.attn.relative_position_index")
    return model, weights | dict.fromkeys(buffers, torch.zeros(49, 49))


def build_facebook_convnext_checkpoint():
    rules = [(r"stem\.", "downsample_layers.0."), (r"stages\.(\d)\.downsample", r"downsample_layers.\1")]
    rules += [
        (r"\.blocks", ""),
        ("conv_dw", "dwconv"),
        ("mlp.fc", "pwconv"),
        ("head.norm", "norm"),
        ("head.fc", "head"),
    ]
    return build_timm_checkpoint("convnext_test", *rules)


def build_resnet_checkpoint(name="resnet18", activation=nn.ReLU):
    model = randomize_weights(torchvision.models.get_model(name))
    for module in list(model.modules()):
        if hasattr(module, "relu"):
            module.relu = activation()
    return model, model.state_dict()


def build_madry_checkpoint():
    model, weights = build_resnet_checkpoint()
    stored = {f"{prefix}model.{key}": value for prefix in ("", "attacker.") for key, value in weights.items()}
    for prefix in ("normalizer", "attacker.normalize"):
        stored |= build_statistics(f"{prefix}.new_mean", f"{prefix}.new_std")
    optimizer = torch.optim.SGD(model.parameters()).state_dict()
    return model, {
        "model": {f"module.{key}": value for key, value in stored.items()},
        "optimizer": optimizer,
        "epoch": 9,
    }


def build_robustbench_checkpoint():
    model, weights = build_resnet_checkpoint(activation=nn.SiLU)
    stored = {f"module.model.{key}": value for key, value in weights.items()}
    return model, {"state_dict": stored | build_statistics("module.normalize.mean", "module.normalize.std")}


def build_torchvision_vit_checkpoint(*rules):
    model = randomize_weights(torchvision.models.VisionTransformer(224, 16, 2, 2, 16, 64))
    return model, rename_keys(model, *rules)


def build_microsoft_checkpoint():
    model, weights = build_old_swin_checkpoint()
    return model, {"model": weights, "args": argparse.Namespace(lr=0.1)}


LAYOUTS = {
    "ares vit": ("--source ares --architecture vit_test", partial(build_timm_checkpoint, "vit_test"), IMAGENET),
    "ARES_ViT_base_patch16_224_Normal": (
        "--source ares --architecture vit_test",
        partial(build_timm_checkpoint, "vit_test"),
        ((0.5,) * 3, (0.5,) * 3),
    ),
    "base_model prefix": (
        "--source ares --architecture vit_test",
        partial(build_timm_checkpoint, "vit_test", ("^", "module.base_model.model.")),
        IMAGENET,
    ),
    "ares swin": ("--source ares --architecture swin_test", build_old_swin_checkpoint, IMAGENET),
    "ares convnext": (
        "--source ares --architecture convnext_test",
        partial(build_timm_checkpoint, "convnext_test"),
        IMAGENET,
    ),
    "ares old convnext": ("--source ares --architecture convnext_test", build_facebook_convnext_checkpoint, IMAGENET),
    "ares wide resnet": ("--source ares", partial(build_resnet_checkpoint, "wide_resnet50_2", nn.GELU), IMAGENET),
    "madry": ("--source madry", build_madry_checkpoint, CUSTOM_STATISTICS),
    "robustbench": (
        "--source robustbench --architecture resnet18 --activation silu",
        build_robustbench_checkpoint,
        CUSTOM_STATISTICS,
    ),
    "Salman2020Do_R18": ("--source robustbench", build_resnet_checkpoint, IMAGENET),
    "torchvision": ("--source torchvision --architecture vit_test", build_torchvision_vit_checkpoint, IMAGENET),
    "torchvision as published": (
        "--source torchvision --architecture vit_test",
        partial(build_torchvision_vit_checkpoint, ("mlp.0", "mlp.linear_1"), ("mlp.3", "mlp.linear_2")),
        IMAGENET,
    ),
    "microsoft": ("--source microsoft --architecture swin_test", build_microsoft_checkpoint, IMAGENET),
}


def normalize_pixels(pixels, mean, std):
    return torchvision.transforms.functional.normalize(pixels, mean, std)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_converted_checkpoint_has_equal_logits(tmp_path, layout):
    flags, build, known = LAYOUTS[layout]
    original, stored = build()
    torch.save(stored, file := tmp_path / f"{layout}.pt")
    main(["import-checkpoint", str(file), "--output_dir", str(tmp_path / "model"), *flags.split()])
    model, pixels = load(tmp_path / "model"), tiny.make_pixels(1, 224)
    with torch.no_grad():
        expected = original(normalize_pixels(pixels, *known))
    assert expected.std() > 0.01 and model.labels[1].startswith("goldfish")
    torch.testing.assert_close(model(pixels), expected, atol=1e-4, rtol=1e-5)


def convert_to_open_clip_keys(model):
    rules = [("vision_model.", ""), ("embeddings.patch_embedding", "conv1"), ("embeddings.class_", "class_")]
    rules += [("embeddings.position_embedding.weight", "positional_embedding"), ("pre_layrnorm", "ln_pre")]
    rules += [("post_layernorm", "ln_post"), ("encoder.layers", "transformer.resblocks"), ("layer_norm", "ln_")]
    weights = rename_keys(model, *rules, ("self_attn", "attn"), ("fc1", "c_fc"), ("fc2", "c_proj"))
    for key in [key for key in weights if "q_proj" in key]:
        parts = [weights.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    return weights | {"proj": torch.zeros(16, 8)}


@pytest.mark.parametrize(("source", "has_text_tower"), [("fare", False), ("tecoa", True)])
def test_converted_clip_tower_outputs_class_token_and_trains(tmp_path, monkeypatch, source, has_text_tower):
    known = {"architectures": ("vit_clip_test",), "activations": {"vit_clip_test": "quick_gelu"}}
    monkeypatch.setitem(checkpoint_sources.SOURCES, source, replace(checkpoint_sources.SOURCES[source], **known))
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    original = randomize_weights(
        hf.CLIPVisionModel(hf.CLIPVisionConfig(patch_size=14, hidden_act="quick_gelu", **sizes))
    )
    weights = convert_to_open_clip_keys(original)
    if has_text_tower:
        text = ("positional_embedding", "transformer.resblocks.0.ln_1.weight", "text_projection", "logit_scale")
        weights = {f"visual.{key}": value for key, value in weights.items()} | dict.fromkeys(text, torch.ones(3))
        weights = {"state_dict": {}, "vision_encoder_state_dict": weights}
    torch.save(weights, tmp_path / "tower.pt")
    main(f"import-checkpoint {tmp_path}/tower.pt --source {source} --output_dir {tmp_path}/model".split())
    pixels, backbone = tiny.make_pixels(1, 224), load_model(tmp_path / "model", tiny.LABELS).eval().timm_model
    features = backbone.forward_head(backbone.forward_features(pixels), pre_logits=True)
    torch.testing.assert_close(features, original(pixels).pooler_output, atol=1e-4, rtol=0)

    trainer = tiny.make_trainer(tmp_path / "model", tmp_path / "run", "lora", "roli", image_size=28, max_steps=1)
    trainer.train()
    trainer.save_model()
    spec = load(tmp_path / "run").spec
    assert (spec.mean, spec.std) == CLIP
    with pytest.raises(RoliError, match="no classification head"):
        load(tmp_path / "model")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda weights: weights.pop("blocks.1.norm2.bias"), "lacks blocks.1.norm2.bias"),
        (lambda weights: weights.update({"pre_logits.fc.bias": torch.ones(1)}), "unexpected keys pre_logits.fc.bias"),
        (lambda weights: weights.update(pos_embed=torch.ones(1, 50, 16)), "shape mismatch in pos_embed"),
        (lambda weights: weights.update(epoch=3), "contains epoch"),
    ],
)
def test_mismatched_key_error_includes_key(tmp_path, corrupt, message):
    corrupt(weights := build_timm_checkpoint("vit_test")[1])
    torch.save(weights, tmp_path / "file.pt")
    with pytest.raises(RoliError, match=message):
        import_checkpoint(tmp_path / "file.pt", "ares", architecture="vit_test")


def test_pickled_callable_is_rejected_without_execution(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for extra, name in ((F.relu, "torch.nn.functional.relu"), (Marker(), "")):
        torch.save({"model": {"w": torch.ones(1)}, "extra": extra}, tmp_path / "file.pt")
        with pytest.raises(RoliError, match=f"needs {name}.* save its weights alone"):
            import_checkpoint(tmp_path / "file.pt", "madry")
    assert not (tmp_path / "ran").exists()


def test_unknown_statistics_or_activation_raises(tmp_path):
    torch.save(build_resnet_checkpoint()[1], file := tmp_path / "Unknown2030.pt")
    with pytest.raises(RoliError, match="pass --mean and --std"):
        import_checkpoint(file, "robustbench")
    with pytest.raises(RoliError, match="pass --activation"):
        import_checkpoint(file, "robustbench", architecture="resnet18", statistics=CUSTOM_STATISTICS)


@pytest.mark.parametrize("key", ["model", "state_dict", None])
def test_remedy_for_a_pre_1_6_file_works(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    weights = {"w": torch.ones(1)}
    # Versions of torch that still read this format refuse it too, because of dill's pickle of a tensor's storage.
    torch.save({key: weights} if key else weights, "old.pt", dill, 4, _use_new_zipfile_serialization=False)
    with pytest.raises(RoliError, match=r"before 1\.6") as error:
        read_weights(Path("old.pt"))
    exec(str(error.value).rpartition(": ")[2], {"torch": torch, "FILE": "old.pt"})
    assert read_weights(Path("weights.pt")) == weights


def write_open_clip_repository(directory, vision_config, weights):
    directory.mkdir()
    preprocessing = dict(zip(("mean", "std"), CUSTOM_STATISTICS, strict=True))
    config = {"model_cfg": {"quick_gelu": True, "vision_cfg": vision_config}, "preprocess_cfg": preprocessing}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    text = {"positional_embedding": torch.ones(3), "transformer.resblocks.0.ln_1.weight": torch.ones(3)}
    save_file(
        {f"visual.{key}": value for key, value in weights.items()} | text, directory / "open_clip_model.safetensors"
    )
    return directory


def test_open_clip_repository_trains_reloads_and_exports(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    original = randomize_weights(hf.CLIPVisionModel(hf.CLIPVisionConfig(image_size=32, patch_size=8, **sizes)))
    vision = {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8}
    source = write_open_clip_repository(tmp_path / "clip", vision, convert_to_open_clip_keys(original))
    trainer, pixels = tiny.make_trainer(source, tmp_path / "run", max_steps=1), tiny.make_pixels()
    expected = original(normalize_pixels(pixels, *CUSTOM_STATISTICS)).pooler_output
    torch.testing.assert_close(trainer.classifier.eval().forward_features(pixels)[1], expected, atol=1e-4, rtol=0)
    trainer.save_model()
    export_run(tmp_path / "run", tmp_path / "export")
    torch.testing.assert_close(load(tmp_path / "export")(pixels), trainer.classifier(pixels))
    with pytest.raises(RoliError, match="no classification head"):
        load(source)


def test_open_clip_tower_from_timm_loads_and_unknown_option_is_refused(tmp_path):
    original = randomize_weights(timm.create_model("convnext_test", num_classes=0))
    weights, vision = rename_keys(original, ("^", "trunk.")), {"timm_model_name": "convnext_test", "timm_pool": ""}
    tower = load_model(write_open_clip_repository(tmp_path / "convnext", vision, weights), tiny.LABELS).timm_model
    pixels = tiny.make_pixels()
    torch.testing.assert_close(tower.forward_head(tower.forward_features(pixels), pre_logits=True), original(pixels))
    with pytest.raises(RoliError, match="attentional_pool=True"):
        load_model(write_open_clip_repository(tmp_path / "coca", {"attentional_pool": True}, weights), tiny.LABELS)
