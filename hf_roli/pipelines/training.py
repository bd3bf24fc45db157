"""The fine-tuning and pretraining jobs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

from datasets import Dataset, DatasetDict, concatenate_datasets
from filelock import BaseFileLock
from peft import PeftConfig
from transformers import TrainerCallback

from hf_roli.attacks.threat_models import NormInput, ThreatModel
from hf_roli.data.columns import read_raw_column
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.duplicates import find_copies
from hf_roli.data.loading import DIGITS, load_images
from hf_roli.data.splits import SPLIT_SEED, subsample_dataset
from hf_roli.data.unlabelled import load_unlabelled
from hf_roli.evaluation.attacks import LEVELS, check_level
from hf_roli.modeling.provenance import Splits
from hf_roli.modeling.zero_shot import check_prompt_template
from hf_roli.options.jobs import PretrainJobOptions, TrainJobOptions
from hf_roli.options.training import TrainingOptions
from hf_roli.pipelines.output_directory import assign_output_directory
from hf_roli.pipelines.parsing import build_options
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.loading import find_run_directory
from hf_roli.runs.metadata import RunMetadata
from hf_roli.trainer.adversarial import AdversarialTrainer
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.trainer.head_init.roli import RoLICallback
from hf_roli.trainer.objectives import get_objective
from hf_roli.trainer.preparation import is_zero_shot_pretraining, prepare_model
from hf_roli.trainer.pretext.arguments import PretrainingArguments
from hf_roli.trainer.pretext.joint import JOINT_TASKS, JointTrainer
from hf_roli.trainer.pretext.trainer import PretextTrainer
from hf_roli.trainer.recipes import HEAD_INITS
from hf_roli.tuners.config_file import read_peft_config
from hf_roli.tuners.methods import METHODS, get_config_name
from hf_roli.utils.errors import RoliError, check_choice
from hf_roli.utils.logging import logger

PRETRAINING_METHODS = ("full", "partial", "lora", "bias")
# Sized for ViT-B on two CPU cores.
_DEMO = {"image_size": 48, "num_train_epochs": 2, "augment": "none", "max_validation_samples": 32}
_DEMO |= {"per_device_train_batch_size": 16, "probe_steps": 8, "torch_compile": False}
_DEMO_TRAIN_SAMPLES, _DEMO_TEST_SAMPLES = 512, 64


def _get_split_seed(args: AdversarialTrainingArguments) -> int:
    # Runs that differ only in `seed` must share their test split.
    return SPLIT_SEED if args.data_seed is None else args.data_seed


def _read_checkpoint_splits(args: AdversarialTrainingArguments) -> Splits:
    return RunDirectory(args.resume_from_checkpoint).read_splits() if args.resume_from_checkpoint else {}


def _read_known_splits(model: str, args: AdversarialTrainingArguments) -> Splits:
    """Images keep the split that they had in the run of `model`, and in the checkpoint that is resumed."""
    directory = RunDirectory(find_run_directory(model) or model)
    splits = directory.read_splits()
    if splits and not directory.has_model:
        # A pretrained backbone has seen no labels, so its images may be validated on, but not tested on.
        splits = {"pretraining": [*(splits.get("train") or ()), *(splits.get("validation") or ())]}
    return splits | _read_checkpoint_splits(args)


def _load_unlabelled_pool(sources: Sequence[str], seed: int, held_out: Sequence[Dataset]) -> Dataset:
    """Pool the `sources`, without copies of `held_out` images."""
    pool = concatenate_datasets(list(load_unlabelled(*sources, seed=seed, warn_without_labels=False).values()))
    excluded = [identity for split in held_out for identity in ImageDataset(split).identities or ()]
    is_copy = find_copies(ImageDataset(pool, labelled=False).identities or [], excluded)
    if all(is_copy):
        raise RoliError("Every image of --unlabelled_dataset is a validation or test image. Pass other images.")
    if any(is_copy):
        logger.info(f"Left out {sum(is_copy)} unlabelled images that are copies of validation or test images.")
    return pool.select([index for index, copied in enumerate(is_copy) if not copied])


def _resolve_method(options: TrainJobOptions | PretrainJobOptions) -> str | PeftConfig:
    if options.peft_config is None:
        return options.method
    if options.method not in ("lora", type(options).method):
        raise RoliError(f"--peft_config {options.peft_config} replaces --method {options.method}. Pass only one.")
    return read_peft_config(options.peft_config)


class TrainConfig(TrainJobOptions):
    """Validated options of a fine-tuning job."""

    output_lock: BaseFileLock | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("--method", self.method, METHODS)
        check_choice("--head_init", self.head_init, HEAD_INITS)
        check_choice("--level", self.level, LEVELS)
        check_choice("--pretext", self.pretext or JOINT_TASKS[0], JOINT_TASKS)
        if self.prompt_template is not None:
            check_prompt_template(self.prompt_template)

    @property
    def trainer_class(self) -> Callable[..., AdversarialTrainer]:
        """`AdversarialTrainer`, or a `JointTrainer` bound to `pretext`."""
        if self.pretext is None:
            return AdversarialTrainer
        return partial(JointTrainer, pretext=self.pretext, pretext_weight=self.pretext_weight)

    def load_data(self, args: AdversarialTrainingArguments) -> DatasetDict:
        """Load the dataset, and subsample it to `max_train_samples` and `max_eval_samples`.

        Args:
            args: The source of the split seed.

        Returns:
            The `train`, `validation` and `test` splits. `test` is not subsampled. `unlabelled` is added if requested.
        """
        seed, known_splits = _get_split_seed(args), _read_known_splits(self.model, args)
        with args.main_process_first(desc="loading the dataset"):
            data = load_images(
                self.dataset or DIGITS, seed=seed, known_splits=known_splits, **self.get_source_options()
            )
        held_out = [data["validation"], data["test"]]
        class_count = len(set(read_raw_column(data["train"], "label")))
        data["train"] = subsample_dataset(data["train"], self.max_train_samples, seed)
        data["validation"] = subsample_dataset(data["validation"], self.max_eval_samples, seed)
        if empty_count := class_count - len(set(read_raw_column(data["train"], "label"))):
            logger.warning(f"--max_train_samples leaves {empty_count} of {class_count} classes with no training image.")
        if self.unlabelled_dataset:
            with args.main_process_first(desc="loading the unlabelled images"):
                data["unlabelled"] = _load_unlabelled_pool(self.unlabelled_dataset, seed, held_out)
        return data


class PretrainConfig(PretrainJobOptions):
    """Validated options of a pretraining job."""

    output_lock: BaseFileLock | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("--method", self.method, PRETRAINING_METHODS)
        _resolve_method(self)

    def load_data(self, args: AdversarialTrainingArguments) -> DatasetDict:
        """Pool the sources, and subsample them to `max_train_samples` and `max_eval_samples`.

        Args:
            args: The source of the split seed.

        Returns:
            The `train` and `validation` splits.
        """
        seed, known_splits = _get_split_seed(args), _read_checkpoint_splits(args)
        with args.main_process_first(desc="loading the dataset"):
            data = load_unlabelled(*self.dataset, seed=seed, known_splits=known_splits, **self.get_source_options())
        data["train"] = subsample_dataset(data["train"], self.max_train_samples, seed)
        data["validation"] = subsample_dataset(data["validation"], self.max_eval_samples, seed)
        return data


# The dataclasses whose fields are each job's options.
JOB_CLASSES: Mapping[str, Sequence[type]] = {
    "train": (TrainConfig, AdversarialTrainingArguments),
    "pretrain": (PretrainConfig, PretrainingArguments),
}


def configure_fine_tuning(values: Mapping[str, object]) -> tuple[TrainConfig, AdversarialTrainingArguments]:
    """Validate a fine-tuning job's options and select its output directory, before anything is loaded.

    Args:
        values: Typed values by option name. Unset options are absent.

    Returns:
        The arguments of `run_training`.
    """
    config = build_options(TrainConfig, values)
    if config.dataset is None:
        logger.info("No --dataset was given, so this is a demo on scikit-learn's digits.")
        config.max_eval_samples = config.max_eval_samples or _DEMO_TEST_SAMPLES
        config.max_train_samples = config.max_train_samples or _DEMO_TRAIN_SAMPLES
        values = {**_DEMO, **values}
    if "eps" not in values and (directory := find_run_directory(config.model)) and RunDirectory(directory).has_adapter:
        run = RunMetadata.read(directory)
        threat = run.threat
        if get_objective(str(values.get("objective", TrainingOptions.objective))).adds_noise:
            values = {"sigma": run.training.get("sigma"), **values}
        elif ThreatModel.parse(cast(NormInput, values.get("norm") or threat.norm), None).norm == threat.norm:
            values = {**values, "norm": threat.norm, "eps": threat.eps}
    args = build_options(AdversarialTrainingArguments, values)
    check_level(config.level, args.threat)
    job_name = method if isinstance(method := _resolve_method(config), str) else get_config_name(method)
    config.output_lock = assign_output_directory(config, args, values.get("output_dir"), job_name)
    return config, args


def configure_job(
    command: str, values: Mapping[str, object]
) -> tuple[TrainConfig | PretrainConfig, AdversarialTrainingArguments]:
    """Validate a job's options and select its output directory, before anything is loaded.

    Args:
        command: `train` or `pretrain`.
        values: Typed values by option name. Unset options are absent.

    Returns:
        The arguments of `run_training`.
    """
    if command == "train":
        return configure_fine_tuning(values)
    config, args = build_options(PretrainConfig, values), build_options(PretrainingArguments, values)
    config.output_lock = assign_output_directory(config, args, values.get("output_dir"), args.task)
    # After the directory is assigned, since an unfinished run in it decides this.
    if "method" not in values and is_zero_shot_pretraining(config.model, args):
        config.method = "lora"
    return config, args


def build_trainer(
    config: TrainConfig | PretrainConfig,
    args: AdversarialTrainingArguments,
    data: DatasetDict,
    callbacks: Sequence[TrainerCallback] = (),
) -> AdversarialTrainer | PretextTrainer:
    """Load a job's model, and build its trainer.

    Args:
        config: The job's options, from `configure_job`.
        args: The training arguments, from `configure_job`.
        data: The splits, from `config.load_data`.
        callbacks: Additional trainer callbacks.
    """
    labels, prompt_template = None, None
    if isinstance(config, TrainConfig):
        labels, prompt_template = data["train"].features["label"].names, config.prompt_template
    model, processor = prepare_model(
        config.model, labels, _resolve_method(config), args, prompt_template=prompt_template
    )
    inputs = {"train_dataset": data["train"], "eval_dataset": data["validation"], "processing_class": processor}
    if isinstance(config, PretrainConfig):
        return PretextTrainer(model, args, **inputs, callbacks=list(callbacks))
    inputs["unlabelled_dataset"] = data.get("unlabelled")
    return config.trainer_class(model, args, **inputs, callbacks=[RoLICallback(config.head_init), *callbacks])


def run_training(
    config: TrainConfig | PretrainConfig,
    args: AdversarialTrainingArguments,
    callbacks: Sequence[TrainerCallback] = (),
    *,
    finalize: bool = True,
) -> Callable[[], None] | None:
    """Train a model and save it. A fine-tuned model is then evaluated on the test split.

    Args:
        config: The job's options, from `configure_job`.
        args: The training arguments, from `configure_job`.
        callbacks: Additional trainer callbacks.
        finalize: If false, stop after training and leave the run resumable.

    Returns:
        Without `finalize`, a function that saves and evaluates the trained model.
    """
    data = config.load_data(args)
    trainer = build_trainer(config, args, data, callbacks)

    def finalize_run() -> None:
        trainer.model.to(args.device)
        trainer.save_model()
        if isinstance(config, TrainConfig) and args.sigma:
            trainer.certify(data["test"], max_samples=config.max_eval_samples)
        elif isinstance(config, TrainConfig):
            trainer.evaluate_robustness(data["test"], level=config.level, max_samples=config.max_eval_samples)

    assert args.resume_state is not None
    with args.resume_state.release_on_exit():
        trainer.train(args.resume_from_checkpoint)
        if finalize:
            finalize_run()
            return None
    # A sweep keeps its best trial while it trains the others.
    if trainer.optimizer is not None:
        trainer.optimizer.state.clear()
    trainer.model.cpu()
    return finalize_run
