"""The `training` section of a run's metadata: what is stored, and what a resumed run reads back."""

from pathlib import Path

from transformers import TrainingArguments

from hf_roli.options.training import TrainingOptions
from hf_roli.runs.metadata import read_training_settings
from hf_roli.utils.fields import Role, list_field_names
from hf_roli.utils.files import read_json

_RESTORED_NAMES = list_field_names(TrainingOptions, Role.RESTORED_ON_RESUME)
_CUSTOM_ATTACK = "the user's own attack"
# What earlier releases used, and did not store.
_IMPLIED_VALUES = {"average_weights": False, "embedding_weight": 0.0, "cutmix_probability": 0.0, "eps_factor": 1.0}
_IMPLIED_AUTO_VALUES = {"optim": "adamw_torch_fused", "lr_scheduler_type": "cosine"}


def collect_argument_values(args: TrainingArguments, *, has_custom_attack: bool) -> dict[str, object]:
    """Get the values of `args` that are stored. With `has_custom_attack`, `attack_steps` is a description."""
    names = ("recipe", "objective", *_RESTORED_NAMES, "seed")
    values = {name: value for name, value in args.to_dict().items() if name in names}
    values |= {name: getattr(args, name) for name in ("mixed_precision", "validation_attack")}
    values |= {"sigma": args.sigma} if args.sigma else {}
    return values | ({"attack_steps": _CUSTOM_ATTACK} if has_custom_attack else {})


def read_restored_values(checkpoint: Path) -> dict[str, object]:
    """Read the option values of `checkpoint` that replace the recipe's when the run resumes."""
    stored, state = read_training_settings(checkpoint), read_json(checkpoint / "trainer_state.json")
    stored = _IMPLIED_VALUES | (_IMPLIED_AUTO_VALUES if stored["recipe"] == "auto" else {}) | stored
    return {
        **{name: stored[name] for name in _RESTORED_NAMES if stored.get(name, _CUSTOM_ATTACK) != _CUSTOM_ATTACK},
        "num_train_epochs": state["num_train_epochs"],
        "per_device_train_batch_size": state["train_batch_size"],
    }
