"""`AdversarialTrainingArguments`."""

import os
from dataclasses import dataclass
from typing import cast

import torch
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.trainer_utils import IntervalStrategy

from hf_roli.attacks.threat_models import Threat, ThreatModel, split_norms
from hf_roli.data.transforms import AUGMENTATIONS
from hf_roli.options.training import TrainingOptions
from hf_roli.runs.resume_state import ResumeState
from hf_roli.smoothing.sequential import SequentialTest, check_sigma
from hf_roli.trainer.objectives import get_objective
from hf_roli.trainer.optim.muon import MUON
from hf_roli.trainer.recipes import RECIPES, RecipeInputs, RecipeValues
from hf_roli.trainer.smoothing import VALIDATION_DRAWS
from hf_roli.trainer.unsupported import check_supported
from hf_roli.utils.devices import get_default_device, get_native_half_precision
from hf_roli.utils.errors import RoliError, check_choice, format_truncated_list
from hf_roli.utils.logging import logger

# `TrainingArguments.__post_init__` requires these before the recipe can be resolved.
_PLACEHOLDERS = {"optim": "adamw_torch_fused", "lr_scheduler_type": "cosine", "warmup_steps": 0}
_DEFAULT_SIGMA = 0.25

# The robust accuracy if the clean accuracy reaches `min_clean_accuracy`, and otherwise minus the shortfall.
CONSTRAINED_ACCURACY = "constrained_robust_accuracy"


@dataclass
class AdversarialTrainingArguments(TrainingOptions, TrainingArguments):
    """`TrainingArguments` with a threat model. Its fields are the flags of `hf-roli train`.

    The trainer fills the fields that are `None` from the recipe.
    """

    # Not a field. Commands set it, so that repeating a command resumes its run.
    resume_state = cast(ResumeState | None, None)

    def __post_init__(self) -> None:
        self._resolve_smoothing()
        self._validate()
        threat = self.threat
        # A list, because resuming compares these values with stored JSON.
        self.norm, self.eps = threat.norm, list(threat.eps) if isinstance(threat.eps, tuple) else threat.eps
        self._resolve_precision()
        self._resolve_intervals()
        if self.min_clean_accuracy is not None:
            self._require_constrained_selection()
        self.remove_unused_columns = False
        self._placeholder_names = [name for name in _PLACEHOLDERS if getattr(self, name) is None]
        for name in self._placeholder_names:
            setattr(self, name, _PLACEHOLDERS[name])
        # The parent class rejects Muon, and would compile the whole model where we compile its blocks.
        optim, torch_compile = self.optim, self.torch_compile
        self.optim, self.torch_compile = "adamw_torch" if optim == MUON else optim, False
        super().__post_init__()
        self.optim, self.torch_compile = MUON if optim == MUON else self.optim, self.torch_compile or torch_compile
        if self.report_to and (missing := set(self.report_to) - set(get_available_reporting_integrations())):
            raise RoliError(f"report_to={format_truncated_list(sorted(missing))} is unknown or not installed.")
        if self.device.type == "cuda" and self.dataloader_pin_memory:
            # A blocking copy of the next batch would wait for the current step.
            self.accelerator_config.non_blocking = True
        if self.n_gpu > 1:
            # Trainer would use DataParallel, which leaves every attack on the first GPU.
            logger.warning(f"Using one of {self.n_gpu} GPUs. Start with accelerate launch to use them all.")
            self._n_gpu = 1

    @property
    def device(self) -> torch.device:
        """The device of this process."""
        # In a distributed run the CPU is cpu:0, onto which transformers 5.17 cannot load a checkpoint.
        device: torch.device = super().device
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def threat(self) -> Threat:
        """The threat model that `norm` and `eps` describe."""
        return ThreatModel.parse(self.norm or "linf", self.eps)

    @property
    def validation_attack(self) -> str:
        """The display name of the validation attack."""
        if self.sigma:
            return f"a vote of {VALIDATION_DRAWS} noisy copies"
        return "targeted margin attack" if RECIPES[self.recipe].is_adaptive else "PGD-10"

    def get_recipe_values(self, inputs: RecipeInputs) -> RecipeValues:
        """Get the recipe's values for the fields that were left unset.

        Args:
            inputs: The method, model and data that the values depend on.

        Returns:
            The values by field name.
        """
        values = RECIPES[self.recipe].get_values(self, inputs)
        if inputs.preset and inputs.preset.epochs:
            values |= {"num_train_epochs": inputs.preset.epochs, "augment": "crop_flip"}
        values["per_device_eval_batch_size"] = values["per_device_train_batch_size"]
        if "optim" not in self._placeholder_names:
            values.pop("optim_args", None)
        return {name: v for name, v in values.items() if getattr(self, name) is None or name in self._placeholder_names}

    def skip_validation(self) -> None:
        """Disable validation, unless it was requested explicitly: `Trainer` then reports the missing dataset."""
        if not self._validation_requested:
            self.eval_strategy, self.load_best_model_at_end = IntervalStrategy.NO, False

    def _resolve_smoothing(self) -> None:
        """The threat model of a smoothing run is the L2 ball that it is validated and certified for."""
        if not get_objective(self.objective).adds_noise:
            if self.sigma is not None:
                raise RoliError(
                    f"sigma={self.sigma} has no effect with objective={self.objective!r}. Pass --objective smoothing."
                )
            return
        self.sigma = _DEFAULT_SIGMA if self.sigma is None else self.sigma
        self.norm, self.eps = self.norm or "l2", self.sigma if self.eps is None else self.eps
        if split_norms(self.norm) != ["l2"]:
            raise RoliError(f"objective={self.objective!r} certifies only l2; got norm={self.norm!r}. Leave it unset.")
        check_sigma(self.sigma)
        SequentialTest(self.sigma).check_radius("eps", self.threat.members[0].eps)

    def _validate(self) -> None:
        check_choice("recipe", self.recipe, RECIPES)
        check_choice("augment", self.augment or "none", AUGMENTATIONS)
        positive = ("attack_steps", "eps_factor", "image_size", "max_validation_samples", "num_train_epochs")
        for name in (*positive, "per_device_train_batch_size", "per_device_eval_batch_size"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise RoliError(f"{name} must be more than zero; got {value}.")
        for name in ("objective_beta", "awp_gamma", "embedding_weight"):
            if not (getattr(self, name) or 0) >= 0:
                raise RoliError(f"{name} must be zero or more; got {getattr(self, name)}.")
        for name in ("eps_ramp", "min_clean_accuracy", "cutmix_probability"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise RoliError(f"{name} must be a fraction, from 0 to 1; got {getattr(self, name)}.")
        check_supported(self)

    def _require_constrained_selection(self) -> None:
        if not self.load_best_model_at_end or self.metric_for_best_model not in (
            "robust_accuracy",
            CONSTRAINED_ACCURACY,
        ):
            raise RoliError(
                f"min_clean_accuracy={self.min_clean_accuracy} selects among validated checkpoints. Leave "
                "eval_strategy, save_strategy, load_best_model_at_end and metric_for_best_model unset."
            )
        self.metric_for_best_model, self._validation_requested = CONSTRAINED_ACCURACY, True

    def _resolve_precision(self) -> None:
        device = torch.device("cpu") if self.use_cpu else get_default_device()
        self.use_cpu: bool = device.type == "cpu"
        self.requested_bf16 = self.bf16
        if self.bf16 is None and not self.fp16:
            launched = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(os.getenv("ACCELERATE_MIXED_PRECISION", ""))
            dtype = launched or get_native_half_precision(device)
            self.bf16, self.fp16 = dtype == torch.bfloat16, dtype == torch.float16
        self.bf16 = bool(self.bf16)

    def _resolve_intervals(self) -> None:
        self._validation_requested = self.eval_strategy not in (None, "no")
        strategies = self.eval_strategy, self.eval_steps, self.save_strategy, self.save_steps
        self.has_default_intervals = not any(strategies)
        self.eval_strategy = self.eval_strategy or ("steps" if self.eval_steps else "epoch")
        self.logging_strategy = self.logging_strategy or ("steps" if self.logging_steps else "epoch")
        self.logging_steps = self.logging_steps or 500
        if self.save_strategy is None and self.save_steps:
            self.save_strategy = "steps"
            if self.eval_strategy == "epoch" and not self._validation_requested:
                self.eval_strategy = "steps"
                self.eval_steps: float | None = self.save_steps
        elif self.save_strategy is None:
            self.save_strategy = "steps" if self.eval_strategy == "steps" else "epoch"
        self.save_steps = self.save_steps or self.eval_steps or self.logging_steps
        if self.load_best_model_at_end is None:
            saves_validated_steps = self.save_strategy in (self.eval_strategy, "best")
            self.load_best_model_at_end = self.eval_strategy != "no" and saves_validated_steps
