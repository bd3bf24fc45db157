"""Build every image classification architecture tiny, and compare its preprocessing with its processor's.

    python benchmarks/architectures.py [--train] [--method lora] [--image_size 48] [NAME ...]

Nothing is downloaded. `--train` also trains a method for two steps, and compares the reloaded run and its export with
the trained model.
The exit status is 1 if an input differs by more than one 8-bit level, or if an error is not a `RoliError`.
"""

import argparse
import logging
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers as hf
from peft import PeftModel
from PIL import Image
from tokenizers import Tokenizer, models
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

import hf_roli
from hf_roli.acceleration.surrogate import SurrogateModel
from hf_roli.modeling.heads import list_head_names
from hf_roli.runs.export import export_run

SIDE = 64
SQUARE, LARGER = {"height": SIDE, "width": SIDE}, {"height": 73, "width": 73}
# (height, width). The margins of the crops are odd and even, and one image is smaller than the input.
IMAGE_SIZES = ((100, 150), (131, 97), (90, 117), (121, 121), (83, 200), (40, 51))

_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_PATCHES = {**_VIT, "image_size": SIDE, "patch_size": 16}
_TOWERS = {"vision_config": _PATCHES, "text_config": _VIT}
_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_SWIN = {"image_size": SIDE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2]}
_SHIFTED = {**_SWIN, "window_size": 4}
_MOBILE = {"depth_multiplier": 0.25}
_PYRAMID = {**_STAGES, "image_size": SIDE, "num_attention_heads": [1, 1, 2, 2]}
MODEL_OPTIONS = {
    **dict.fromkeys(
        ("beit", "data2vec-vision", "deit", "dinov2", "dinov2_with_registers", "ijepa", "vit", "vit_msn"), _PATCHES
    ),
    **dict.fromkeys(("clip", "metaclip_2", "siglip", "siglip2"), _TOWERS),
    **dict.fromkeys(("convnext", "convnextv2", "poolformer", "resnet"), _STAGES),
    **dict.fromkeys(("donut-swin", "swin", "swinv2"), _SHIFTED),
    **dict.fromkeys(("pvt", "pvt_v2", "segformer"), _PYRAMID),
    **dict.fromkeys(("mobilenet_v1", "mobilenet_v2"), _MOBILE),
    "bit": {**_STAGES, "hidden_sizes": [32] * 4, "embedding_size": 8, "num_groups": 2},
    "cvt": {"embed_dim": [8, 8, 16], "num_heads": [1, 1, 2], "depth": [1, 2, 3]},
    "dinat": _SWIN,
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "focalnet": {**_STAGES, "embed_dim": 8, "hidden_sizes": [16, 32, 64, 64], "image_size": SIDE},
    "hgnet_v2": {"stage_num_blocks": [1] * 4, "stage_mid_channels": [8] * 4, "stage_numb_of_layers": [1] * 4},
    "hiera": {"embed_dim": 8, "depths": [1] * 4, "image_size": [SIDE, SIDE]},
    "imagegpt": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "levit": {"image_size": SIDE, "hidden_sizes": [16, 32, 48], "num_attention_heads": [1, 2, 3], "depths": [1] * 3},
    "mobilevit": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2},
    "mobilevitv2": {"width_multiplier": 0.25, "n_attn_blocks": [1] * 3},
    "perceiver": {
        **{"num_latents": 4, "d_latents": 16, "d_model": 512, "num_blocks": 1, "num_self_attends_per_block": 1},
        **{"num_cross_attention_heads": 1, "image_size": SIDE},
    },
    "pp_lcnet": {"scale": 0.25},
    "regnet": {**_STAGES, "groups_width": 8},
    "shieldgemma2": {
        "vision_config": _PATCHES,
        "text_config": {**_VIT, "vocab_size": 64, "num_key_value_heads": 1, "head_dim": 8},
    },
    "swiftformer": {"embed_dims": [8, 8, 16, 16], "depths": [1] * 4},
}
# The architectures that register no processor, with those of their published checkpoints.
UNREGISTERED_PROCESSORS = {"dinov2_with_registers": "BitImageProcessor", "hgnet_v2": "RTDetrImageProcessor"}

# By name: the architecture, its `pretrained_cfg`, and its arguments.
_RESNET = {"layers": [1] * 4, "channels": [8] * 4}
_TIMM_VIT = {"img_size": SIDE, "embed_dim": 16, "depth": 1, "num_heads": 2}
_TIMM_SWIN = {"img_size": SIDE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
_WIDE = {"input_size": [3, 48, 80]}
TIMM_CONFIGS = {
    "resnet": ("resnet18", {"crop_pct": 0.875, "interpolation": "bilinear"}, _RESNET),
    "resnet-squash": ("resnet18", {"crop_pct": 1.0, "crop_mode": "squash"}, _RESNET),
    "resnet-grayscale": (
        "resnet18",
        {"input_size": [1, SIDE, SIDE], "mean": [0.4], "std": [0.2]},
        {**_RESNET, "in_chans": 1},
    ),
    "resnet-wide": ("resnet18", {**_WIDE, "crop_pct": 0.9}, _RESNET),
    "resnetv2-padded": ("resnetv2_50", {"crop_pct": 1.15}, {"layers": [1] * 4, "channels": [32] * 4}),
    "vit": ("vit_tiny_patch16_224", {"crop_pct": 0.9, "mean": [0.5] * 3, "std": [0.5] * 3}, _TIMM_VIT),
    "vit-wide-squash": ("vit_tiny_patch16_224", {**_WIDE, "crop_mode": "squash"}, {**_TIMM_VIT, "img_size": [48, 80]}),
    "siglip-squash": ("vit_base_patch16_siglip_224", {"crop_pct": 0.9, "crop_mode": "squash"}, _TIMM_VIT),
    "deit-distilled": ("deit_tiny_distilled_patch16_224", {"crop_pct": 0.9}, _TIMM_VIT),
    "beit": ("beit_base_patch16_224", {"crop_pct": 0.95}, _TIMM_VIT),
    "eva02": ("eva02_tiny_patch14_224", {"crop_pct": 1.0}, {**_TIMM_VIT, "patch_size": 16}),
    "swin": ("swin_tiny_patch4_window7_224", {"crop_pct": 0.9}, _TIMM_SWIN),
    "swinv2": ("swinv2_tiny_window8_256", {"crop_pct": 0.9, "interpolation": "lanczos"}, _TIMM_SWIN),
    "convnext-border": (
        "convnext_atto",
        {"crop_pct": 1.0, "crop_mode": "border"},
        {"depths": [1] * 4, "dims": [8] * 4},
    ),
    "efficientnet": ("test_efficientnet", {"crop_pct": 0.882}, {}),
    "mobilenetv3": ("mobilenetv3_small_050", {"interpolation": "nearest"}, {}),
    "mobilevit-unnormalized": ("mobilevit_xxs", {"crop_pct": 0.9, "mean": [0.0] * 3, "std": [1.0] * 3}, {}),
    "regnet-wide-border": ("regnetx_002", {**_WIDE, "crop_pct": 0.9, "crop_mode": "border"}, {}),
    "densenet": ("densenet121", {"crop_pct": 0.875}, {"growth_rate": 8, "block_config": [1] * 4}),
    "mixer": ("mixer_s16_224", {"crop_pct": 0.875}, {"img_size": SIDE}),
    "bit": ("resnetv2_50x1_bit", {}, {"channels": [128] * 4}),
    "nfnet": ("test_nfnet", {}, {}),
    "tf-efficientnet": ("tf_efficientnet_lite0", {}, {}),
    "vit-hybrid": ("vit_tiny_r_s16_p8_224", {}, {**_TIMM_VIT, "patch_size": 2}),
    "byobnet": ("test_byobnet", {}, {}),
    "cait": ("cait_xxs24_224", {}, _TIMM_VIT),
    "crossvit": ("crossvit_tiny_240", {}, {"img_size": SIDE, "embed_dim": [12, 24], "depth": [[1, 1, 0]]}),
    "davit": ("davit_tiny", {}, {"depths": [1] * 4, "embed_dims": [8] * 4, "num_heads": [1] * 4}),
    "dla": ("dla46_c", {}, {}),
    "starnet": ("starnet_s050", {}, {}),
    "edgenext": ("edgenext_xx_small", {}, {"depths": [1, 2, 2, 2]}),
    "efficientvit": ("efficientvit_b0", {}, {"head_widths": [16, 16]}),
    "fastvit": ("fastvit_t8", {}, {"layers": [1] * 4, "embed_dims": [16] * 4}),
    "ghostnet": ("ghostnet_050", {}, {}),
    "inception-next": ("inception_next_atto", {}, {"depths": [1] * 4, "dims": [16] * 4}),
    "levit": ("levit_128s", {}, {"img_size": SIDE, "depth": [1] * 3}),
    "mambaout": ("test_mambaout", {}, {}),
    "maxvit": ("maxvit_pico_rw_256", {}, {"img_size": SIDE, "depths": (1,) * 4, "embed_dim": (32,) * 4}),
    "pit": ("pit_ti_224", {}, {"img_size": SIDE, "depth": [1] * 3, "base_dims": [8] * 3}),
    "pvt-v2": ("pvt_v2_b0", {}, {"depths": [1] * 4, "embed_dims": [8, 8, 10, 16]}),
    "repvit": ("repvit_m0_9", {}, {"depth": [1] * 4, "embed_dim": [16, 16, 32, 32]}),
    "volo": ("volo_d1_224", {}, {"img_size": SIDE}),
    "xcit": ("xcit_nano_12_p16_224", {}, {"depth": 1, "embed_dim": 32}),
}
MODEL_TYPES = {
    class_name: model_type
    for model_type, classes in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.items()
    for class_name in ([classes] if isinstance(classes, str) else classes)
    if model_type != "timm_wrapper"
}
# By name: the class and the config of a checkpoint that has no classification head.
BACKBONES = {
    "dinov3": (hf.DINOv3ViTModel, {**_PATCHES, "num_register_tokens": 2}),
    "dinov3-convnext": (hf.DINOv3ConvNextModel, _STAGES),
    "vit-mae": (hf.ViTMAEForPreTraining, {**_PATCHES, "decoder_num_hidden_layers": 1, "decoder_hidden_size": 16}),
    "vit-grayscale-wide": (hf.ViTModel, {**_PATCHES, "image_size": [48, 80], "num_channels": 1}),
}
ZERO_SHOT_MODELS = {"clip": hf.CLIPModel, "siglip": hf.SiglipModel}
TORCH_MODULES = {
    "resnet": partial(torchvision.models.ResNet, torchvision.models.resnet.BasicBlock, [1] * 4),
    "mobilenet": partial(torchvision.models.mobilenet_v2, width_mult=0.25),
    "vit": partial(torchvision.models.VisionTransformer, SIDE, 16, 1, 2, 16, 32),
}
_GROUPS = {"timm": TIMM_CONFIGS, "backbone": BACKBONES, "zero-shot": ZERO_SHOT_MODELS, "torch": TORCH_MODULES}
NAMES = [*MODEL_TYPES, *(f"{group}/{name}" for group, names in _GROUPS.items() for name in names)]
LABELS = ["a", "b"]


def build_processor(name):
    """Build the architecture's processor with its default operations, at a reduced size."""
    class_name = UNREGISTERED_PROCESSORS.get(name) or IMAGE_PROCESSOR_MAPPING_NAMES[name]["torchvision"]
    processor_class = getattr(hf, class_name)
    size, crops = dict(getattr(processor_class, "size", None) or {}), getattr(processor_class, "do_center_crop", False)
    if name == "perceiver":
        return processor_class(size=SQUARE, crop_size=LARGER)
    if not size:
        return processor_class()
    size = {"shortest_edge": 73 if crops else SIDE} if "shortest_edge" in size else LARGER if crops else SQUARE
    return processor_class(size=size, crop_size=SQUARE)


def build_backbone(name, directory):
    model_class, options = BACKBONES[name]
    height, width = np.broadcast_to(options.get("image_size", SIDE), 2).tolist()
    statistics = [0.4] * options.get("num_channels", 3)
    size = {"height": height, "width": width}
    hf.ViTImageProcessor(size=size, image_mean=statistics, image_std=statistics).save_pretrained(directory)
    return model_class(model_class.config_class(**options))


def build_zero_shot_model(name, directory):
    tokenizer = Tokenizer(models.BPE({"<pad>": 0, "a": 1, "b": 2}, []))
    hf.TokenizersBackend(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)
    build_processor(name).save_pretrained(directory)
    text = {**_VIT, "vocab_size": 3, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 2}
    return ZERO_SHOT_MODELS[name](ZERO_SHOT_MODELS[name].config_class(vision_config=_PATCHES, text_config=text))


def build_classifier(name, directory):
    if name.startswith("timm/"):
        architecture, settings, model_args = TIMM_CONFIGS[name.removeprefix("timm/")]
        settings = {"input_size": [3, SIDE, SIDE], **settings}
        config = hf.TimmWrapperConfig(architecture=architecture, pretrained_cfg=settings, model_args=model_args)
    else:
        config = hf.AutoConfig.for_model(
            MODEL_TYPES[name], architectures=[name], **MODEL_OPTIONS.get(MODEL_TYPES[name], {})
        )
        build_processor(MODEL_TYPES[name]).save_pretrained(directory)
    config.num_labels = 3
    return hf.AutoModelForImageClassification.from_config(config)


def save_model(name, directory):
    """Save a tiny random model with its processor, and return its options for `train_method`."""
    torch.manual_seed(0)
    group, _, key = name.partition("/")
    if group == "torch":
        model = TORCH_MODULES[key](num_classes=len(LABELS))
    elif builder := {"backbone": build_backbone, "zero-shot": build_zero_shot_model}.get(group):
        model = builder(key, directory)
    else:
        model = build_classifier(name, directory)
    with torch.no_grad():
        # With the initial zeros and tiny gains, the logits of some models do not depend on their layers.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
        if norms and group in MODEL_TYPES:
            # With transformers' initial statistics, the activations of a deep network vanish.
            for norm in norms:
                norm.momentum = 1.0
            model.train()(pixel_values=torch.randn(8, 3, SIDE, SIDE))
    if group == "torch":
        return {"module": model, "image_size": SIDE}
    model.save_pretrained(directory)
    return {"prompt_template": "{}"} if group == "zero-shot" else {}


def make_images(channel_count):
    """Make noise images, on which any difference in resizing shows."""
    generator = np.random.default_rng(0)
    arrays = [generator.integers(0, 256, (*size, 3), dtype=np.uint8) for size in IMAGE_SIZES]
    return [Image.fromarray(array).convert("L" if channel_count == 1 else "RGB") for array in arrays]


def measure_difference(spec, processor, images):
    """Return the largest difference between the two inputs, in 8-bit levels."""
    actual = spec.to_model_input(torch.stack([spec.pixels(image) for image in images]))
    expected = torch.cat([processor(image, return_tensors="pt")["pixel_values"] for image in images])
    std = torch.tensor(spec.std)[:, None, None]
    return round(((actual - expected) * std * 255).abs().max().item(), 2)


def compare_inputs(directory, **_):
    """Compare with the model's processor, and with the processor that a run of it would ship."""
    classifier = hf_roli.load(directory)
    spec, images = classifier.spec, make_images(len(classifier.spec.mean))
    classifier.predict(images[:1])
    (directory / "shipped").mkdir()
    spec.to_processor().save_pretrained(directory / "shipped")
    processors = [hf.AutoImageProcessor.from_pretrained(path) for path in (directory, directory / "shipped")]
    difference = max(measure_difference(spec, processor, images) for processor in processors)
    return "equal" if difference <= 1 else "different", f"{difference:g} levels"


def train_method(directory, method="lora", image_size=None, module=None, prompt_template=None):
    """Train for two steps, then reload the run and its export."""
    args = hf_roli.AdversarialTrainingArguments(
        str(directory / "run"),
        image_size=image_size,
        max_steps=2,
        attack_steps=1,
        warmup_steps=0,
        probe_steps=0,
        eps_ramp=0.0,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        torch_compile=False,
    )
    model, processor = hf_roli.prepare_model(module or directory, LABELS, method, args, prompt_template=prompt_template)
    images = make_images(3)[:4]
    rows = [(image, index % 2) for index, image in enumerate(images)]
    options = {"processing_class": processor, "callbacks": [hf_roli.RoLICallback("regli")]}
    trainer = hf_roli.AdversarialTrainer(model, args, train_dataset=rows, **options)
    head = list_head_names(model)
    before = {name: p.clone() for name, p in model.named_parameters() if p.requires_grad and name not in head}
    trainer.train()
    trainer.save_model()
    if before and all(torch.equal(value, model.get_parameter(name)) for name, value in before.items()):
        return "failed", "no weight of the backbone was updated"
    paths = [directory / "run"]
    if module is None and method not in ("adapter", "vpt"):
        export_run(directory / "run", directory / "export")
        paths.append(directory / "export")
    pixels = torch.stack([trainer.classifier.spec.pixels(image) for image in images])
    with torch.no_grad():
        expected = trainer.classifier.eval()(pixels)
        error = max((hf_roli.load(path, module=module)(pixels) - expected).norm() / expected.norm() for path in paths)
    peft_type = model.active_peft_config.peft_type.value if isinstance(model, PeftModel) else ""
    surrogate = SurrogateModel(trainer.classifier, pixels, len(pixels), [torch.float32])
    details = f"{peft_type}, relative error {error:.0e}, {'surrogate' if surrogate.is_accelerated else 'no surrogate'}"
    return "trained" if error < 1e-3 else "different", details


def check_architecture(name, checks):
    """Return the outcome and its details for each check."""
    outcomes = []
    with tempfile.TemporaryDirectory() as directory:
        try:
            options = save_model(name, Path(directory))
        except Exception as error:
            outcome = "unavailable" if isinstance(error, ImportError) else "failed"
            return [(outcome, " ".join(str(error).split())[:250])] * len(checks)
        for check in checks:
            try:
                outcomes.append(check(Path(directory), **options))
            except Exception as error:
                outcomes.append(("refused" if isinstance(error, hf_roli.RoliError) else "failed", repr(error)[:250]))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--method", default="lora")
    parser.add_argument("--image_size", type=int)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    training, counts = partial(train_method, method=options.method, image_size=options.image_size), Counter()
    for name in options.names:
        group = name.partition("/")[0] if "/" in name else "transformers"
        # The other groups have no head, no class names or no processor.
        checks = {"input": compare_inputs} if group in ("transformers", "timm") else {}
        checks |= {"training": training} if options.train else {}
        for check, (outcome, details) in zip(checks, check_architecture(name, checks.values()), strict=True):
            print(f"{name:46} {outcome:12} {details}", flush=True)
            counts[check, group, outcome] += 1
    for key, count in sorted(counts.items()):
        print(*key, count)
    return int(any(outcome in ("different", "failed") for *_, outcome in counts))


if __name__ == "__main__":
    raise SystemExit(main())
