"""The fields that `AdversarialTrainingArguments` and `PretrainingArguments` add to or change in `TrainingArguments`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hf_roli.utils.fields import Role, optional_field, tristate_field

THREAT_MODEL, TRAINING, SPEED, OUTPUT = "threat model", "training", "speed", "output"

_FREE, _RESTORED, _PROBE = Role.WEIGHT_INDEPENDENT, Role.RESTORED_ON_RESUME, Role.PROBE_CACHE_KEY
_SWEEP, _FIXED = Role.SET_BY_SWEEP, Role.NOT_SEARCHABLE
_PROTOCOL = Role.NOT_SEARCHABLE | Role.SHARED_WITH_PRETRAINING


def _recipe_field(help_text: str, roles: Role = Role.NONE, group: str | None = None) -> Any:
    return optional_field(None, f"{help_text} Default: set by the recipe.", roles, group)


@dataclass
class TrainingOptions:
    """Options of adversarial fine-tuning. The trainer fills fields that are `None` from the recipe."""

    # `HfArgumentParser` takes a flag's type from the second member of its union.
    eps: float | str | Sequence[float | str] | None = optional_field(
        None, "One per norm. Default: 8/255, 0.5, 12, 0.02 of the area.", _PROBE | _PROTOCOL, THREAT_MODEL, nargs="+"
    )
    norm: Sequence[str] | str | None = optional_field(
        None, "linf (default), l2, l1 or patch. Several form a union.", _PROBE | _PROTOCOL, THREAT_MODEL, nargs="+"
    )
    sigma: float | None = optional_field(
        None, "Noise level of --objective smoothing, and its default eps. Default: 0.25.", _FIXED, THREAT_MODEL
    )
    image_size: int | None = optional_field(
        None,
        "Backbone input size in pixels, at which photos are attacked. Default: the recipe's.",
        _PROTOCOL,
        THREAT_MODEL,
    )

    recipe: str = optional_field("auto", "auto (default), or paper for the protocol of Hua et al.", _PROBE, TRAINING)
    objective: str = optional_field(
        "madry", "madry (default), trades, mart, smoothing, clean, or a registered name.", group=TRAINING
    )
    min_clean_accuracy: float | None = optional_field(
        None, "Keep the most robust model with this clean validation accuracy.", _FIXED, TRAINING
    )
    objective_beta: float = optional_field(6.0, "Weight of the KL term of trades, mart and smoothing.")
    awp_gamma: float = optional_field(0.0, "Adversarial weight perturbation per tensor norm, e.g. 0.005.")
    embedding_weight: float | None = _recipe_field("Weight of the distance to the teacher's embedding.", _RESTORED)
    attack_steps: int | None = _recipe_field("Steps of the training attack.", _PROBE | _RESTORED, TRAINING)
    eps_ramp: float | None = _recipe_field("Fraction of stage 2 used for the eps warmup.", _RESTORED)
    eps_factor: float | None = _recipe_field("The eps of stage 2 as a multiple of --eps.", _RESTORED)
    average_weights: bool | None = tristate_field("End with averaged weights. Default: set by the recipe.", _RESTORED)
    augment: str | None = _recipe_field("none, crop, crop_flip, resized_crop or photo.", _PROBE | _RESTORED, TRAINING)
    cutmix_probability: float | None = _recipe_field("Fraction of the images that CutMix changes.", _RESTORED)
    probe_steps: int | None = _recipe_field("Steps of linear probing in stage 1.")
    probe_learning_rate: float | None = _recipe_field("Peak learning rate of stage 1.", _PROBE)
    probe_weight_decay: float | None = _recipe_field("Weight decay of stage 1.", _PROBE)
    probe_cache: str | None = optional_field(None, "Directory in which runs share stage 1.", _FREE | _SWEEP)
    max_validation_samples: int | None = _recipe_field("Maximum validation images.", _PROBE | _FIXED)
    fast_attacks: bool = optional_field(True, "Compute attacks on a faster surrogate of the model.", _PROBE)
    overwrite_output_dir: bool = optional_field(False, "Replace a finished run.", _FREE | _SWEEP, OUTPUT)

    # Fields of `TrainingArguments` whose default differs.
    num_train_epochs: float | None = _recipe_field("Epochs of stage 2.", group=TRAINING)
    learning_rate: float | None = _recipe_field("Peak learning rate of stage 2.", _RESTORED, TRAINING)
    per_device_train_batch_size: int | None = _recipe_field("Batch size per device.", _PROBE, TRAINING)
    per_device_eval_batch_size: int | None = optional_field(None, "Default: that of training.", _FREE | _PROBE)
    weight_decay: float | None = _recipe_field("Weight decay of stage 2.", _RESTORED)
    warmup_steps: float | None = _recipe_field("Learning rate warmup steps or, below 1, a fraction of the run.", _PROBE)
    max_grad_norm: float | None = _recipe_field("Gradient clipping norm; 0 disables clipping.")
    optim: str | None = _recipe_field("Optimizer of stage 2: muon, or one of Trainer's.", _RESTORED)
    lr_scheduler_type: str | None = _recipe_field("Learning rate schedule of stage 2.", _RESTORED)
    bf16: bool | None = tristate_field("Mixed precision. Default: on where it is native.", _PROBE, SPEED)
    torch_compile: bool | None = tristate_field("Compile the model's blocks. Default: in long runs.", group=SPEED)
    eval_strategy: str | None = optional_field(None, "no, steps or epoch (default, with validation data).", _PROBE)
    save_strategy: str | None = optional_field(None, "no, steps, epoch or best. Default: at each validation.")
    save_steps: float | None = optional_field(None, "Save and validate at this step interval instead of every epoch.")
    save_total_limit: int | None = optional_field(1, "Checkpoints to keep; the best one is always kept.", _FREE)
    load_best_model_at_end: bool | None = tristate_field("End with the best checkpoint. Default: on, with validation.")
    metric_for_best_model: str = optional_field("robust_accuracy", "robust_accuracy or clean_accuracy.", _FIXED)
    logging_strategy: str | None = optional_field(None, "no, steps or epoch. Default: epoch, or every logging_steps.")
    logging_steps: float | None = optional_field(None, "Log the training loss at this step interval.")
    logging_nan_inf_filter: bool = optional_field(False, "Not supported.", _FREE)
    remove_unused_columns: bool = optional_field(False, "The trainer reads only the image and label columns.")

    # Fields of `TrainingArguments` that keep their default and are declared again for their metadata.
    output_dir: str | None = optional_field(None, "Run directory. Default: under runs/.", _FREE | _SWEEP, OUTPUT)
    resume_from_checkpoint: str | None = optional_field(None, "A checkpoint, or true for the latest.", _SWEEP, OUTPUT)
    push_to_hub: bool = optional_field(False, "Upload the trained model to the Hub.", _FREE, OUTPUT)
    hub_model_id: str | None = optional_field(None, "Hub repository. Default: the name of output_dir.", _FREE, OUTPUT)
    hub_private_repo: bool | None = tristate_field("false makes a new repository public.", _FREE)
    overwrite_hub_repo: bool = optional_field(False, "Replace another model in the Hub repository.", _FREE)
    hub_revision: str | None = optional_field(None, "Branch to upload to.", _FREE)
    hub_token: str | None = optional_field(None, "Hub token. Default: the stored login.", _FREE)
    # `HfArgumentParser` takes the flag's type from the second member of the union.
    report_to: None | str | list[str] = optional_field("none", "Logging integrations.", _FREE)  # noqa: RUF036
    run_name: str | None = optional_field(None, "Name of the run in those integrations.", _FREE)
    log_level: str = optional_field("passive", "Log level of transformers on the main process.", _FREE)
    disable_tqdm: bool | None = tristate_field("Hide progress bars.", _FREE)
    max_steps: int = optional_field(-1, "Steps of stage 2; overrides num_train_epochs if positive.")
    seed: int = optional_field(42, "Seed of initialization, batch order and attacks.", _PROBE, TRAINING)
    data_seed: int | None = optional_field(None, "Seed of the data split and the batch order.", _PROBE | _PROTOCOL)
    fp16: bool = optional_field(False, "Train in fp16 mixed precision.", _PROBE)
    gradient_accumulation_steps: int = optional_field(1, "Batches per optimizer step.", _PROBE)
    greater_is_better: bool | None = tristate_field("Whether metric_for_best_model is maximized.", _FIXED)
    train_sampling_strategy: str = optional_field("random", "random or sequential.", _PROBE)
    dataloader_drop_last: bool = optional_field(False, "Drop the last incomplete training batch.", _PROBE)
    dataloader_num_workers: int = optional_field(0, "Data loading subprocesses.", _FREE)
    hub_strategy: str = optional_field("every_save", "Only the finished model is uploaded.", _FREE)
    hub_always_push: bool = optional_field(False, "Not supported.", _FREE)
    log_level_replica: str = optional_field("warning", "Log level of transformers on the other processes.", _FREE)
    log_on_each_node: bool = optional_field(True, "Log on every node of a multi-node run.", _FREE)
    local_rank: int = optional_field(-1, "Set by the launcher.", _FREE)


@dataclass
class PretrainingOptions(TrainingOptions):
    """Options of self-supervised adversarial pretraining."""

    task: str = optional_field(
        "embedding", "embedding (default), rotation, jigsaw, selfie or ensemble.", _FIXED, TRAINING
    )
    objective: str = optional_field("madry", "madry (default), or clean for no attack.", group=TRAINING)
    sigma: float | None = optional_field(None, "Applies to fine-tuning only.")
    diversity_weight: float = optional_field(0.1, "Weight of the ensemble's diversity term.")
    metric_for_best_model: str = optional_field(
        None, "robust_accuracy or clean_accuracy. Default: the objective's.", _FIXED
    )
