"""`BaseTrainer`: the run loop that fine-tuning and pretraining share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import torch
from accelerate import PartialState
from peft.helpers import disable_input_dtype_casting
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback, default_data_collator
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK, OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_roli.attacks.gradient import AttackFactory
from hf_roli.data.dataset import ImageDataset, PixelDataset
from hf_roli.modeling.heads import list_head_names
from hf_roli.modeling.loading import get_origin
from hf_roli.runs.checkpoints import find_checkpoint, is_checkpoint_in, read_elapsed_seconds
from hf_roli.runs.metadata import read_training_settings
from hf_roli.trainer import checkpoint_selection as selection
from hf_roli.trainer.adversary import Adversary, EpsScheduleState
from hf_roli.trainer.arguments import CONSTRAINED_ACCURACY, AdversarialTrainingArguments
from hf_roli.trainer.batch_norm import broadcast_running_statistics
from hf_roli.trainer.callbacks.progress import ProgressCallback
from hf_roli.trainer.callbacks.standard import RunCallbacks
from hf_roli.trainer.checks import check_finite
from hf_roli.trainer.config import ArgumentResolver
from hf_roli.trainer.context import TrainingContext
from hf_roli.trainer.data import Inputs, TrainingData
from hf_roli.trainer.executors import ComputeEstimate, ModelExecutors
from hf_roli.trainer.loading import TrainingBatches, get_worker_arguments, keep_batch
from hf_roli.trainer.optim.muon import MUON, Muon, list_stored_head_names
from hf_roli.trainer.planning import estimate_compute, log_plan
from hf_roli.trainer.recipes import RecipeInputs
from hf_roli.trainer.recorder import RunRecorder
from hf_roli.trainer.step_graph import StepGraph
from hf_roli.trainer.stored_settings import collect_argument_values
from hf_roli.trainer.unsupported import refuse_arguments
from hf_roli.trainer.upload import UploadingTrainer
from hf_roli.utils.attributes import override_attributes
from hf_roli.utils.devices import fork_seeded_rng, retain_freed_memory
from hf_roli.utils.errors import RoliError, check_choice
from hf_roli.utils.logging import logger
from hf_roli.utils.modes import get_trainable_parameters
from hf_roli.utils.resource_errors import translate_resource_errors

LossOutput = Tensor | tuple[Tensor, dict[str, Tensor]]
Batches = DataLoader[Inputs]


class BaseTrainer(UploadingTrainer, ABC):
    """A `Trainer` with a recipe, an eps warmup, adversarial validation and an atomic run directory.

    Args:
        model: The module to train.
        backbone: The transformers or peft model inside it.
        data: The images.
        args: The user's arguments. `self.args` is a copy that the recipe has filled.
        callbacks: The user's callbacks.
        attack: A custom training attack.
        **kwargs: Other arguments of `Trainer`.
    """

    args: AdversarialTrainingArguments
    _checkpoint: Path | None = None
    optimizer: Optimizer | None

    def __init__(
        self,
        model: nn.Module,
        backbone: PreTrainedModel,
        data: TrainingData,
        args: AdversarialTrainingArguments,
        callbacks: list[TrainerCallback] | None,
        attack: AttackFactory | None = None,
        **kwargs: object,
    ) -> None:
        if not kwargs.get("compute_metrics"):
            metric = args.metric_for_best_model.removeprefix("eval_")
            check_choice("metric_for_best_model", metric, (*selection.ACCURACY_METRICS, "loss", CONSTRAINED_ACCURACY))
        refuse_arguments(kwargs, ("model_init",), "Pass the model itself, and search with hf-roli sweep")
        self.backbone, self.data, self._custom_attack = backbone, data, attack
        self._resolver = ArgumentResolver(args)
        if kwargs.get("eval_dataset") is None:
            self._resolver.args.skip_validation()
        self._resolve_config(callbacks or [])
        self.config.threat.check_image_size(data.spec.attack_size)
        if args.world_size > 1:
            # accelerate would copy the weights to "cpu:0", after the surrogate has shared them.
            PartialState().device = args.device
        super().__init__(model, self._resolver.args, default_data_collator, callbacks=callbacks, **kwargs)
        # The loss is a mean over the batch, so Trainer must divide it by the accumulation steps.
        self.loss_is_scaled_for_ga = self.model_accepts_loss_kwargs = False
        self.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
        self._recorder = RunRecorder(self.args, get_origin(backbone)[0], self.accelerator)
        self._context: TrainingContext | None = None
        self._callbacks: RunCallbacks | None = None
        self._step_graph: StepGraph | None = None
        self._batches: TrainingBatches | None = None
        # Exited after the backward pass of the current step.
        self._step_stack: ExitStack | None = None
        # When the run would have started without interruptions and without the probe cache.
        self._start_time = time.monotonic()

    @abstractmethod
    def _get_recipe_inputs(self, callbacks: Sequence[TrainerCallback]) -> RecipeInputs: ...

    @abstractmethod
    def _check_model(self) -> None: ...

    @abstractmethod
    def _get_attacked_modules(self) -> Iterable[nn.Module]:
        """The modules that take `[0, 1]` pixels, with the main one first."""

    @abstractmethod
    def _wrap_dataset(self, dataset: object) -> ImageDataset: ...

    @abstractmethod
    def _compute_validation_metrics(self, rows: Tensor) -> dict[str, float]:
        """Reduce the per-image rows that `prediction_step` appended to `_validation_rows`."""

    @abstractmethod
    def _write_model(self, directory: Path, *, is_checkpoint: bool) -> None: ...

    @abstractmethod
    def _read_model(self, checkpoint: Path) -> None: ...

    def _create_callbacks(self) -> list[TrainerCallback]:
        return []

    def _create_step_graph(self) -> StepGraph | None:
        return None

    def _estimate_compute(self) -> ComputeEstimate:
        return estimate_compute(self.context)

    def _prepare_execution(self, estimate: ComputeEstimate) -> None:
        """The slow part of the setup, which runs after the directory is claimed and the plan is logged."""
        self.context.executors.compile_for(estimate)

    def _resolve_config(self, callbacks: Sequence[TrainerCallback], checkpoint: Path | None = None) -> None:
        config = self._resolver.resolve(self._get_recipe_inputs(callbacks), checkpoint)
        # A dataset of pixel_values has applied its own augmentation.
        self.config = replace(config, augment="none") if self.data.train.is_normalized else config
        self.adversary = Adversary(self.config, self._custom_attack)

    @property
    def context(self) -> TrainingContext:
        """The collaborators. They last for one `train()` or `evaluate()`, since the user may change the model."""
        if self._context is None:
            with fork_seeded_rng(self.config.seed, self.config.device):
                modules = dict.fromkeys(self._get_attacked_modules())
                executors = {module: ModelExecutors(module, self.data, self.config) for module in modules}
            self._context = TrainingContext(
                self.config, self.model, self.data, self.adversary, executors, self.accelerator
            )
        return self._context

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: object) -> TrainOutput:
        """Run both stages.

        Args:
            resume_from_checkpoint: A checkpoint directory, or `True` for the latest in `output_dir`. Default:
                the argument of the same name.
            **kwargs: Other arguments of `Trainer.train`.

        Returns:
            The step count, the mean loss and the timings.
        """
        path = self._recorder.directory.path
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        checkpoint = find_checkpoint(resume_from_checkpoint, str(path)) if resume_from_checkpoint else None
        self._start_time = time.monotonic() - (read_elapsed_seconds(checkpoint) if checkpoint else 0)
        self._resolve_config(self.callback_handler.callbacks, checkpoint)
        self._context, self._checkpoint = None, checkpoint
        with fork_seeded_rng(self.config.seed, self.config.device):
            self._check_model()
        has_lora = any(isinstance(module, LoraLayer) for module in self.model.modules())
        with (
            self._recorder.record_training(checkpoint, self.data),
            translate_resource_errors("--per_device_train_batch_size (--gradient_accumulation_steps makes up for it)"),
            retain_freed_memory(),
            # Under autocast, peft would convert each LoRA layer's input to fp32 and back.
            disable_input_dtype_casting(self.model, active=has_lora),
            # The recorder deletes checkpoints, because Trainer would also delete those that it did not write.
            override_attributes(self.args, save_total_limit=None),
            ExitStack() as cleanup,
        ):
            cleanup.callback(self._end_run)
            estimate = self._estimate_compute()
            log_plan(self.context, self.backbone, estimate)
            self._batches = TrainingBatches(self.data, self.config)
            self._context = replace(self.context, resident_images=self._batches.move_to_device(self.config))
            self._prepare_execution(estimate)
            self._step_graph = self._create_step_graph()
            resumed_directory = path if is_checkpoint_in(checkpoint, path) else None
            self._callbacks = RunCallbacks(self.context, self._create_callbacks(), resumed_directory)
            # Appended after the user's callbacks, so that they start after stage 1.
            self.remove_callback(ProgressCallback)
            self.add_callback(ProgressCallback(self.config))
            for callback in self._callbacks.ordered:
                self.add_callback(callback)
                cleanup.callback(self.remove_callback, callback)
            output = super().train(checkpoint and str(checkpoint), **kwargs)
        self._recorder.end_training(self.state.best_model_checkpoint)
        return output

    def _end_run(self) -> None:
        self.is_in_train = False
        self._context = self._callbacks = self._step_graph = self._batches = None
        # accelerate leaves its mixed precision wrapper on the user's model.
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Inputs], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], None]:
        """Get the batches of one step; none after the last step, where a resumed `Trainer` would take another."""
        return list(islice(epoch_iterator, num_batches * (self.state.global_step < self.state.max_steps))), None

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: object = None) -> Tensor:
        """Advance the eps warmup, then run `compute_loss` and the backward pass, without waiting for the device."""
        adversary = self.adversary
        adversary.set_threat_model(adversary.get_threat_model(self.state.global_step + 1, self.state.max_steps))
        with ExitStack() as stack, override_attributes(self, _step_stack=stack):
            if self._step_graph:
                settings = adversary.threat.norm, adversary.steps, self.current_gradient_accumulation_steps
                loss = self._step_graph.run(inputs, (*settings, self.context.executors.check_surrogate()))
            else:
                loss = super().training_step(model, inputs, num_items_in_batch)
        if self._callbacks:
            self._callbacks.finite_loss.losses.append(loss)
        if self.config.world_size > 1:
            broadcast_running_statistics(self.model)
        return loss

    def create_optimizer(self, *args: object, **kwargs: object) -> Optimizer:
        """Create Muon if `optim` names it, and otherwise one of `Trainer`'s optimizers."""
        own = self.args
        if own.optim == MUON and self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            adamw = {"lr": own.learning_rate, "betas": (own.adam_beta1, own.adam_beta2), "eps": own.adam_epsilon}
            head, decayed = list_head_names(self.model), self.get_decay_parameter_names(self.model)
            if self._checkpoint:
                head = list_stored_head_names(self.model, head, self._checkpoint / OPTIMIZER_NAME)
            use_cuda_graph = own.device.type == "cuda" and own.fast_attacks
            self.optimizer = Muon(self.model, head, decayed, own.weight_decay or 0, use_cuda_graph, **adamw)
        optimizer: Optimizer = super().create_optimizer(*args, **kwargs)
        return optimizer

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the run's elapsed `seconds` to `logs`, and to a training loss the next step's eps over the run's."""
        extra = {"seconds": round(time.monotonic() - self._start_time, 2)} if self.is_in_train else {}
        if "loss" in logs:
            fraction = self.adversary.get_eps_fraction(self.state.global_step + 1, self.state.max_steps)
            extra["eps_share"] = fraction * self.adversary.eps_factor
        super().log(extra | logs, start_time)

    def floating_point_ops(self, inputs: object) -> int:
        """Return 0: `Trainer`'s estimate is for language models."""
        return 0

    def get_train_dataloader(self) -> Batches:
        """Load training batches, whose images have the margin that a random crop needs."""
        batches = self._batches or TrainingBatches(self.data, self.config)
        workers = {} if batches.is_resident or self.args.dataloader_num_workers else get_worker_arguments(self.config)
        with (
            override_attributes(self, train_dataset=batches, data_collator=keep_batch),
            override_attributes(self.args, **workers),
        ):
            loader: Batches = super().get_train_dataloader()
        return loader

    def get_eval_dataloader(self, eval_dataset: str | Dataset[object] | None = None) -> Batches:
        """Load all of `eval_dataset`, or by default at most `max_validation_samples` of the trainer's own."""
        if eval_dataset is None or eval_dataset is self.eval_dataset:
            if self.data.validation is None:
                raise RoliError("evaluate() requires an eval_dataset.")
            return self.get_test_dataloader(self.data.validation.sample(self.config.max_validation_samples))
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        return self.get_test_dataloader(dataset)

    def get_test_dataloader(self, test_dataset: object) -> Batches:
        """Load every image of `test_dataset` as `[0, 1]` pixels."""
        images = test_dataset if isinstance(test_dataset, ImageDataset) else self._wrap_dataset(test_dataset)
        with override_attributes(self.args, dataloader_drop_last=False):
            loader: Batches = super().get_test_dataloader(PixelDataset(images, self.data.spec))
        return loader

    def evaluation_loop(self, *args: object, metric_key_prefix: str = "eval", **kwargs: object) -> EvalLoopOutput:
        """Add the clean and robust accuracy to `Trainer`'s metrics."""
        self._validation_rows: list[Tensor] = []
        if not self.is_in_train:
            self._context = None
        # Every validation uses the same random starts.
        with self.context.fork_rng():
            executors = self.context.executors_by_module
            self._validation_surrogates = {key: each.get_surrogate(recalibrate=True) for key, each in executors.items()}
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        del self._validation_surrogates
        rows = torch.cat(self._validation_rows)
        metrics = {**self._compute_validation_metrics(rows), "num_samples": len(rows)}
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model with its metadata, card and report in `output_dir`, by default the run directory."""
        path = Path(output_dir) if output_dir else self._recorder.directory.path
        check_finite(get_trainable_parameters(self.model).values(), self.model, self.config, self.state.global_step)
        if not _internal_call:
            self._recorder.save(path, lambda to: self._write_model(to, is_checkpoint=False), self.state.log_history)
            if self.args.push_to_hub and output_dir is None:
                try:
                    self.push_to_hub()
                except RoliError as error:
                    # A network failure must not stop the evaluation that follows.
                    logger.warning(error)
        elif self.args.should_save:
            self._write_model(path, is_checkpoint=True)
            if self._callbacks:
                self._callbacks.averaging.save(path)

    def _get_training_settings(self) -> dict[str, object]:
        """The `training` section of the stored metadata."""
        return {
            **collect_argument_values(self.args, has_custom_attack=self._custom_attack is not None),
            "augment": self.config.augment,
            **asdict(self.adversary.schedule),
            "batch_size": self.config.total_batch_size,
            "steps": self.state.global_step,
            "train_images": len(self.data.train),
            "trained_parameters": self.get_num_trainable_parameters(),
        }

    # The four private methods of `Trainer` that are overridden.

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """`Trainer` writes a checkpoint in place, so a kill would leave a partial one. Stage it and rename it."""
        directory, state, name = self._recorder.directory, self.state, f"checkpoint-{self.state.global_step}"
        staging = directory.checkpoint_staging
        # Each process adds its own random state.
        (staging / name).mkdir(parents=True, exist_ok=True)
        try:
            with override_attributes(self.args, output_dir=str(staging), push_to_hub=False):
                super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            if state.best_model_checkpoint == str(staging / name):
                state.best_model_checkpoint = str(directory.path / name)
            if self.args.should_save:
                state.save_to_json(staging / name / TRAINER_STATE_NAME)
                self._recorder.commit_checkpoint(name, self.config.save_total_limit, state.best_model_checkpoint)
        finally:
            if self.args.should_save:
                directory.discard_checkpoint_staging()
        self.accelerator.wait_for_everyone()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """`Trainer` only warns about missing weights, and knows neither the weight average nor the eps schedule."""
        checkpoint = Path(resume_from_checkpoint)
        self._read_model(checkpoint)
        self.adversary.schedule = EpsScheduleState.from_settings(read_training_settings(checkpoint))
        if self._callbacks:
            self._callbacks.averaging.restore(checkpoint)

    def _load_best_model(self) -> None:
        """`Trainer` cannot read pretraining checkpoints, and only warns about missing weights."""
        selection.log_selection(self.args, self.state)
        self.accelerator.wait_for_everyone()
        self._read_model(Path(self.state.best_model_checkpoint))

    def _determine_best_metric(self, metrics: dict[str, float], trial: object) -> bool:
        """`Trainer` has no hook for excluding the eps warmup or for breaking ties."""
        state, best = self.state, self.state.best_metric
        is_constrained = self.config.min_clean_accuracy is not None
        if not is_constrained and selection.is_in_eps_warmup(self.context, state.global_step, state.max_steps):
            return False
        if tolerance := selection.get_tie_tolerance(self.context, state, metrics):
            state.best_metric -= tolerance
        is_best: bool = super()._determine_best_metric(metrics, trial)
        if tolerance:
            state.best_metric = max(best, state.best_metric)
        return is_best
