"""`PretrainingArguments`."""

from collections.abc import Mapping
from dataclasses import dataclass

from hf_roli.modeling.zero_shot import find_zero_shot_model
from hf_roli.options.training import PretrainingOptions
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.trainer.pretext.tasks import TASKS
from hf_roli.trainer.pretext.zero_shot import get_tower_recipe_values
from hf_roli.trainer.recipes import RecipeInputs, RecipeValues
from hf_roli.utils.errors import RoliError, check_choice

_NOT_FOR_PRETRAINING = ("probe_steps", "probe_learning_rate", "probe_weight_decay", "probe_cache", "awp_gamma")
_NEEDS_LABELS = ("label_smoothing_factor", "min_clean_accuracy", "embedding_weight", "cutmix_probability")
# Chen et al. attack with ten steps at the full eps. Their optimizer is not reproduced.
_PAPER = {"attack_steps": 10, "learning_rate": 1e-3, "warmup_steps": 0.1}


@dataclass
class PretrainingArguments(PretrainingOptions, AdversarialTrainingArguments):
    """`AdversarialTrainingArguments` with a pretext task. Its fields are the flags of `hf-roli pretrain`."""

    def __post_init__(self) -> None:
        check_choice("task", self.task, TASKS)
        check_choice("objective", self.objective, ("madry", "clean"))
        if self.task == "embedding" and self.objective == "clean":
            raise RoliError("task='embedding' has nothing to learn with objective='clean'. Leave --objective unset.")
        if not self.diversity_weight >= 0:
            raise RoliError(f"diversity_weight must be zero or more; got {self.diversity_weight}.")
        for name in (*_NOT_FOR_PRETRAINING, *_NEEDS_LABELS):
            if getattr(self, name):
                raise RoliError(f"{name} applies to fine-tuning only. Leave it unset.")
        default_metric = "clean_accuracy" if self.objective == "clean" else "robust_accuracy"
        self.metric_for_best_model = self.metric_for_best_model or default_metric
        super().__post_init__()

    @property
    def validation_attack(self) -> str:
        """The display name of the validation attack."""
        return "PGD-10"

    def get_recipe_values(self, inputs: RecipeInputs) -> RecipeValues:
        """Get the values of fine-tuning for `inputs`, with the attack of Chen et al. under the paper recipe."""
        overrides: Mapping[str, object] = _PAPER if self.recipe == "paper" else {}
        if self.recipe == "auto" and find_zero_shot_model(inputs.model) is not None:
            overrides = get_tower_recipe_values(inputs.image_count)
        return {name: overrides.get(name, value) for name, value in super().get_recipe_values(inputs).items()}
