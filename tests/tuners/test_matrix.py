"""Every family with every method."""

from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from torch import nn
from torchvision.transforms.functional import pil_to_tensor

from hf_roli import RoliError, load
from hf_roli.modeling.families import FAMILIES, get_family
from hf_roli.modeling.heads import list_head_names
from hf_roli.modeling.loading import load_model
from hf_roli.runs.export import export_run
from hf_roli.runs.metadata import RunMetadata
from hf_roli.tuners.methods import METHODS, apply_method, get_method
from tests import tiny

ALL = [(family, method) for family in tiny.CONFIGS for method in METHODS]
SUPPORTED = [case for case in ALL if not tiny.is_unsupported(*case)]
# The paper's recipe uses other LoRA targets, and trains no norms.
RUNS = [(*case, "auto") for case in SUPPORTED] + [(family, "lora", "paper") for family in tiny.CONFIGS]
PEFT_RUNS = [(*case, "auto") for case in tiny.PEFT_CASES]


def test_every_family_has_a_tiny_model(backbone):
    families = {get_family(load_model(backbone(family))) for family in tiny.CONFIGS}
    # tests/modeling/test_architectures.py trains and resizes these two.
    assert {family.name for family in set(FAMILIES) - families} == {"SigLIP", "EVA"}


@pytest.mark.parametrize(("family", "method"), [case for case in ALL if tiny.is_unsupported(*case)])
def test_unsupported_method_raises(backbone, family, method):
    with pytest.raises(RoliError, match=rf"{method} method .* (ResNet|ConvNeXt)\. Use lora"):
        apply_method(load_model(backbone(family), tiny.LABELS), method)


@pytest.mark.parametrize(("family", "method", "recipe"), RUNS)
@torch.no_grad()
def test_only_vpt_changes_initial_output(backbone, family, method, recipe):
    base = load_model(backbone(family), tiny.LABELS)
    before = base(tiny.make_pixels()).logits
    model = apply_method(base, method, all_layers=recipe == "auto").eval()
    assert get_method(model) == method
    assert torch.equal(model(tiny.make_pixels()).logits, before) == (method != "vpt")


@pytest.fixture(scope="module")
def trained(backbone, tmp_path_factory):
    """Each run's directory, its weights before training, and its trainer."""
    runs = {}

    def run(family, method, recipe):
        if (family, method, recipe) not in runs:
            directory = tmp_path_factory.mktemp(f"{family}-{method}-{recipe}")
            # Weight decay would update tensors that get no gradient. `image_size` differs from the backbone's.
            settings = {"recipe": recipe, "weight_decay": 0.0, "attack_steps": 1, "image_size": 24, "probe_steps": 1}
            trainer = tiny.make_trainer(backbone(family), directory, method, "roli", **settings)
            before = tiny.clone_state_dict(trainer.model)
            # The search for the max tolerated eps would take most of the time.
            with patch("hf_roli.trainer.head_init.roli.find_max_tolerated_eps", return_value=0.25):
                trainer.train()
            trainer.save_model()
            runs[family, method, recipe] = directory, before, trainer
        return runs[family, method, recipe]

    return run


@pytest.mark.parametrize(("family", "method", "recipe"), RUNS + PEFT_RUNS)
def test_training_updates_only_trainable_tensors(trained, family, method, recipe):
    _, before, trainer = trained(family, method, recipe)
    trainable = {name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad}
    updated = {name for name, tensor in trainer.model.state_dict().items() if not torch.equal(tensor, before[name])}
    # Softmax ignores a bias that is added to every key.
    key_biases = {name for name in trainable if "k_proj.bias" in name or "key.bias" in name}
    # A BatchNorm layer that is trained, and so saved, updates its statistics too.
    statistics = {name for name in updated if f"{name.rpartition('.')[0]}.weight" in trainable}
    assert trainable - key_biases <= updated <= trainable | statistics
    assert list_head_names(trainer.model) & set(trainable)
    assert (set(trainable) <= list_head_names(trainer.model)) == (method == "linear")


@pytest.mark.parametrize(
    ("family", "method"), [case for case in SUPPORTED if case[1] in ("lora", "adapter", "bias", "vpt")]
)
def test_auto_recipe_trains_the_stem_and_the_norms(trained, family, method):
    trainer = trained(family, method, "auto")[2]
    modules = [module for name, module in trainer.model.named_modules() if ".original_module" not in name]
    norms = [module for module in modules if isinstance(module, nn.LayerNorm | nn.BatchNorm2d)]
    stem = next(module for module in modules if isinstance(module, nn.Conv2d))
    # CLIP's classifier does not use the last norm.
    assert sum(not module.weight.requires_grad for module in (stem, *norms)) == (family == "clip")


@pytest.mark.parametrize(
    ("family", "method", "recipe"), [*PEFT_RUNS, ("vit", "bias", "auto"), ("resnet", "bias", "auto")]
)
def test_method_has_its_name_and_is_merged_on_export(trained, tmp_path, family, method, recipe):
    directory, _, trainer = trained(family, method, recipe)
    export_run(directory, tmp_path)
    exported, pixels = load(tmp_path), tiny.make_pixels(size=16)
    assert RunMetadata.read(tmp_path).method == method and not isinstance(exported.model, PeftModel)
    torch.testing.assert_close(exported(pixels), trainer.classifier.eval()(pixels), atol=1e-4, rtol=1e-3)


def test_new_process_reloads_equal_logits(trained, tmp_path):
    runs = [trained(*case) for case in RUNS]
    script = (
        "import sys, torch, hf_roli; from tests import tiny\n"
        "torch.save([hf_roli.load(directory)(tiny.make_pixels(size=16)) for directory in sys.argv[2:]], sys.argv[1])"
    )
    tiny.run_python("-c", script, tmp_path / "logits.pt", *(directory for directory, _, _ in runs))
    for case, (_, _, trainer), logits in zip(RUNS, runs, torch.load(tmp_path / "logits.pt"), strict=True):
        expected = trainer.classifier.eval()(tiny.make_pixels(size=16))
        torch.testing.assert_close(logits, expected, msg=lambda text, case=case: f"{case}: {text}")


def test_lora_and_linear_load_in_upstream_peft(backbone, tmp_path):
    directories = []
    for family, method in (
        ("vit", "lora"),
        ("swin", "lora"),
        ("timm_vit", "lora"),
        ("resnet", "lora"),
        ("vit", "linear"),
    ):
        directories.append(tmp_path / f"{family}-{method}")
        trainer = tiny.make_trainer(backbone(family), directories[-1], method)
        trainer.train()
        trainer.save_model()
    images = [row["image"] for row in tiny.make_color_dataset(4, size=tiny.SIZE)]
    script = """
import sys, torch
sys.modules["hf_roli"] = None
from peft import PeftConfig, PeftModel
from transformers import AutoImageProcessor, AutoModelForImageClassification
images, logits = torch.load(sys.argv[1], weights_only=False), []
for directory in sys.argv[2:]:
    name = PeftConfig.from_pretrained(directory).base_model_name_or_path
    base = AutoModelForImageClassification.from_pretrained(name, num_labels=3, ignore_mismatched_sizes=True)
    inputs = AutoImageProcessor.from_pretrained(directory)(images, return_tensors="pt")
    logits.append(PeftModel.from_pretrained(base, directory)(**inputs).logits)
torch.save(logits, sys.argv[1])
"""
    torch.save(images, tmp_path / "exchange.pt")
    tiny.run_python("-c", script, tmp_path / "exchange.pt", *directories)
    for directory, logits in zip(directories, torch.load(tmp_path / "exchange.pt"), strict=True):
        model = load(directory)
        batch = torch.stack([pil_to_tensor(image) / 255 for image in images])
        torch.testing.assert_close(logits, model(batch))
