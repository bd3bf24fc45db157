"""`TrainingConfig`: the arguments after the recipe and any checkpoint have filled them."""

import copy
from dataclasses import dataclass, fields
from pathlib import Path

import torch

from hf_roli.attacks.threat_models import Threat
from hf_roli.runs.directory import RunDirectory
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.trainer.objectives import Objective, get_objective
from hf_roli.trainer.optim.muon import MUON
from hf_roli.trainer.recipes import RECIPES, Recipe, RecipeInputs, RecipeValues
from hf_roli.trainer.stored_settings import read_restored_values
from hf_roli.utils.errors import RoliError
from hf_roli.utils.fields import Role, list_field_names
from hf_roli.utils.files import compute_digest


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The resolved settings of one run. The undocumented attributes equal the arguments of the same name.

    Attributes:
        method: The fine-tuning method that the model is set up for.
        head_init: The head initialization of stage 1.
        validates: Whether the run validates during training.
        skips_epochs: Whether a run of short epochs validates and saves only after some of them.
        total_batch_size: Images per optimizer step, over all processes.
        probe_cache_key: A digest of the arguments that stage 1 depends on.
        requested_bf16: `bf16` as the user gave it; `None` if the hardware decided.
        validation_attack: The display name of the validation attack.
        probe_directory: Where stage 1 stores its progress, if anywhere.
    """

    recipe: Recipe
    objective: Objective
    method: str
    head_init: str
    validates: bool
    skips_epochs: bool
    total_batch_size: int
    probe_cache_key: str
    probe_directory: Path | None

    threat: Threat
    sigma: float | None
    attack_steps: int
    eps_ramp: float
    eps_factor: float
    objective_beta: float
    awp_gamma: float
    embedding_weight: float
    label_smoothing_factor: float
    augment: str
    cutmix_probability: float
    average_weights: bool
    learning_rate: float
    warmup_steps: float
    num_train_epochs: float
    max_steps: int
    train_batch_size: int
    gradient_accumulation_steps: int
    probe_steps: int | None
    probe_learning_rate: float
    probe_weight_decay: float
    max_validation_samples: int | None
    metric_for_best_model: str
    min_clean_accuracy: float | None
    save_total_limit: int | None
    seed: int
    device: torch.device
    world_size: int
    process_index: int
    bf16: bool
    requested_bf16: bool | None
    mixed_precision: str
    fast_attacks: bool
    torch_compile: bool | None
    gradient_checkpointing: bool
    disable_tqdm: bool
    validation_attack: str


class ArgumentResolver:
    """Fills a copy of the user's arguments from the recipe.

    Args:
        given: The user's arguments, which stay unchanged.

    Attributes:
        args: The copy, which becomes `trainer.args`.
    """

    def __init__(self, given: AdversarialTrainingArguments) -> None:
        self.given, self.args = given, copy.copy(given)
        self._filled: RecipeValues = {}

    def resolve(self, inputs: RecipeInputs, checkpoint: Path | None = None) -> TrainingConfig:
        """Fill `args` and freeze it.

        `Trainer.__init__` needs a first result, and `train()` the final one: a `RoLICallback` can be added in between,
        and only `train()` knows the checkpoint. A field that the user assigned in between keeps its value.

        Args:
            inputs: The method, model and data that the recipe depends on.
            checkpoint: The checkpoint to resume from, whose stored values replace the recipe's.

        Returns:
            The frozen config.
        """
        args, values = self.args, self.given.get_recipe_values(inputs)
        if checkpoint:
            values |= {name: value for name, value in read_restored_values(checkpoint).items() if name in values}
        for name, value in values.items():
            if getattr(args, name) == self._filled.get(name, getattr(self.given, name)):
                setattr(args, name, value)
        self._filled = values
        if args.optim == MUON and (args.optim_args or args.optim_target_modules):
            raise RoliError("optim_args and optim_target_modules do not apply to optim='muon'. Pass another --optim.")

        probe_values = [getattr(args, name) for name in list_field_names(type(args), Role.PROBE_CACHE_KEY)]
        # Appended only if set, which keeps the keys of stored probes valid.
        probe_values += [args.sigma] if args.sigma else []
        probe_directory = args.probe_cache or (
            args.resume_state and RunDirectory(str(args.output_dir)).resume_state_path.parent
        )
        derived = {
            "recipe": RECIPES[args.recipe],
            "objective": get_objective(args.objective),
            "method": inputs.method,
            "head_init": inputs.head_init,
            "validates": args.eval_strategy != "no",
            "skips_epochs": args.has_default_intervals and RECIPES[args.recipe].is_adaptive,
            "total_batch_size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            "probe_cache_key": compute_digest(probe_values, args.world_size),
            "probe_directory": Path(probe_directory) if probe_directory else None,
        }
        copied = {each.name: getattr(args, each.name) for each in fields(TrainingConfig) if each.name not in derived}
        return TrainingConfig(**copied | derived)
