"""`PretextTrainer`."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import BaseImageProcessor, PreTrainedModel, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from hf_roli.attacks.gradient import build_pgd, run_attack
from hf_roli.data.dataset import ImageDataset
from hf_roli.evaluation.attacks import PGD_STEPS
from hf_roli.modeling.downsampling import fold_downsampling
from hf_roli.modeling.encoders import Encoder
from hf_roli.modeling.loading import get_origin, is_random_init, load_processor, read_pixel_spec
from hf_roli.modeling.provenance import get_provenance
from hf_roli.modeling.zero_shot import find_zero_shot_model
from hf_roli.runs.directory import SPLIT_FILE
from hf_roli.runs.metadata import PretrainingMetadata
from hf_roli.runs.weights import save_weights
from hf_roli.trainer.base import BaseTrainer, LossOutput
from hf_roli.trainer.batch_norm import freeze_batch_norm
from hf_roli.trainer.checkpoint_selection import ACCURACY_METRICS, get_validation_metrics
from hf_roli.trainer.checks import find_unused_parameters
from hf_roli.trainer.data import Inputs, TrainingData
from hf_roli.trainer.executors import ComputeEstimate
from hf_roli.trainer.preparation import fit_to_images
from hf_roli.trainer.pretext.arguments import PretrainingArguments
from hf_roli.trainer.pretext.checkpoint import CHECKPOINT_FILE
from hf_roli.trainer.pretext.embeddings import compute_embeddings
from hf_roli.trainer.pretext.model import EnsembleAttackLoss, PretextModel, TaskClassifier
from hf_roli.trainer.pretext.tasks import TASKS, Embedding
from hf_roli.trainer.pretext.tasks.base import PretextBatch
from hf_roli.trainer.pretext.zero_shot import ZeroShotEmbedding, choose_tower_input_size
from hf_roli.trainer.recipes import RECIPES, RecipeInputs
from hf_roli.trainer.unsupported import refuse_arguments
from hf_roli.tuners.methods import get_method, get_method_name, is_mergeable
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.files import write_json
from hf_roli.utils.logging import logger
from hf_roli.utils.modes import PrecisionWrapper, freeze_model

_SUPERVISED_ARGUMENTS = ("compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics")


class PretextTrainer(BaseTrainer):
    """Pretrains the backbone of an image classifier on unlabelled images, and saves it as a transformers model.

    Args:
        model: An image classifier, whose head is neither used nor saved. LoRA and bias adapters are merged on saving.
        args: The pretext task, the threat model and the training options.
        train_dataset: The images.
        eval_dataset: The validation images.
        processing_class: The model's image processor. Default: loaded by the model's name.
        callbacks: `Trainer` callbacks.
        **kwargs: Other arguments of `Trainer`.
    """

    args: PretrainingArguments

    def __init__(
        self,
        model: PreTrainedModel,
        args: PretrainingArguments,
        train_dataset: object,
        eval_dataset: object = None,
        processing_class: BaseImageProcessor | None = None,
        *,
        callbacks: list[TrainerCallback] | None = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(args, PretrainingArguments):
            raise RoliError(f"args must be PretrainingArguments; got {type(args).__name__}.")
        refuse_arguments(kwargs, _SUPERVISED_ARGUMENTS, "A pretext task has its own loss and metrics")
        self._method, name = get_method(model), model.config.name_or_path
        if self._method == "linear" or (isinstance(model, PeftModel) and not is_mergeable(model)):
            raise RoliError(
                f"method={get_method_name(model)!r} cannot be merged into the backbone. Pretrain with full or lora."
            )
        if args.task == "embedding" and is_random_init(name):
            raise RoliError(
                f"task='embedding' requires pretrained weights; got model={name!r}. Use a checkpoint or another --task."
            )
        train = ImageDataset(train_dataset, labelled=False)
        validation = None if eval_dataset is None else ImageDataset(eval_dataset, labelled=False)
        if validation:
            validation.labels = [len(train) + image_id for image_id in validation.labels]
        processor = processing_class or load_processor(name)

        # Copied before resizing: the embeddings are better at the model's own input size.
        original = copy.deepcopy(model).float() if args.task == "embedding" else None
        self._is_zero_shot = is_zero_shot = find_zero_shot_model(model) is not None
        self._processor_spec = processor_spec = read_pixel_spec(model, processor, compare=is_zero_shot)
        chooser = None
        if is_zero_shot and RECIPES[args.recipe].is_adaptive:
            chooser = partial(choose_tower_input_size, model, processor_spec.input_size[0], len(train))
        spec = fit_to_images(model, processor, train, args.image_size, chooser)
        original_spec = replace(spec, input_size=processor_spec.input_size)
        self._original_encoder = None if original is None else Encoder(original, original_spec)
        task_classes = (ZeroShotEmbedding,) if is_zero_shot and args.task == "embedding" else TASKS[args.task]
        with fork_seeded_rng(args.seed, torch.device("cpu")):
            self.pretext = PretextModel(model, spec, task_classes)
        kwargs |= {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "processing_class": processor}
        super().__init__(self.pretext, model, TrainingData(train, validation, spec), args, callbacks, None, **kwargs)

    @property
    def _diversity_weight(self) -> float:
        is_ensemble = len(self.pretext.pairs) > 1 and self.config.objective.is_adversarial
        return self.args.diversity_weight if is_ensemble else 0.0

    def compute_loss(self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: object) -> LossOutput:
        """Transform and attack a batch for each task, and compute the tasks' mean loss."""
        images = self.context.prepare_batch(inputs).images
        batches = [task.build_batch(images, inputs["labels"]) for task, _ in self.pretext.pairs]
        is_adversarial = self.config.objective.is_adversarial and self.config.threat.eps
        adversarial = self._generate_adversarial_examples(batches) if is_adversarial else None
        freeze_batch_norm(self.model, len(images))
        if self._diversity_weight and self._step_stack is not None:
            # Gradient checkpointing repeats the forward pass during the backward pass, with the same kernels.
            self._step_stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        with ExitStack() as stack:
            for executors in self.context.executors_by_module.values():
                stack.enter_context(executors.activate_training())
            loss: Tensor = model(batches, adversarial, self._diversity_weight)
        return (loss, {}) if return_outputs else loss

    def _generate_adversarial_examples(self, batches: list[PretextBatch]) -> list[Tensor]:
        """Each task has its own perturbation."""
        if weight := self._diversity_weight:
            # The surrogate has no second derivatives.
            ensemble = PrecisionWrapper(EnsembleAttackLoss(self.pretext, batches, weight), bf16=self.config.bf16)
            attack = self.adversary.build_attack(loss=lambda losses, _: losses)
            assert attack is not None
            images = torch.cat([batch.images for batch in batches])
            return list(run_attack(ensemble, attack, images, images.new_zeros(len(images))).chunk(len(batches)))
        examples = []
        for (task, encoder), (images, labels, head_input) in zip(self.pretext.pairs, batches, strict=True):
            attack = self.adversary.build_attack(loss=task.attack_loss)
            assert attack is not None
            surrogate = self.context.executors_by_module[encoder].get_surrogate()
            examples.append(run_attack(TaskClassifier(surrogate, task, head_input), attack, images, labels))
        return examples

    def prediction_step(self, model: nn.Module, inputs: Inputs, *_: object, **__: object) -> tuple[Tensor, None, None]:
        """Score each task on a batch, with and without an attack."""
        threat, columns = self.config.threat, []
        with freeze_model(self.pretext), torch.no_grad():
            for task, encoder in self.pretext.pairs:
                images, labels, head_input = task.build_batch(inputs["images"], inputs["labels"])
                reference, candidates = PrecisionWrapper(TaskClassifier(encoder, task, head_input), bf16=False), images
                if threat.eps:
                    surrogate = TaskClassifier(self._validation_surrogates[encoder], task, head_input)
                    candidates = run_attack(surrogate, build_pgd(threat, PGD_STEPS, task.attack_loss), images, labels)
                clean, adversarial = reference(images), reference(threat.sanitize(candidates, images))
                correct = task.is_correct(clean, labels)
                accuracies = (
                    mask.float().mean(dim=1) for mask in (correct, correct & task.is_correct(adversarial, labels))
                )
                losses = (task.compute_losses(logits, labels) for logits in (clean, adversarial))
                columns.append(torch.stack([*accuracies, *losses], dim=1))
        rows = torch.stack(columns, dim=1)
        self._validation_rows.append(self.accelerator.gather_for_metrics(rows))
        return rows[..., 2].mean(), None, None

    def evaluation_loop(self, *args: object, metric_key_prefix: str = "eval", **kwargs: object) -> EvalLoopOutput:
        """Validate every task."""
        self._set_embedding_targets()
        return super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)

    def _compute_validation_metrics(self, rows: Tensor) -> dict[str, float]:
        means = rows.mean(dim=0)
        by_task = {f"{task.name}_": row for (task, _), row in zip(self.pretext.pairs, means, strict=True)}
        columns = {"clean_accuracy": 0, "robust_accuracy": 1, "robust_loss": 3}
        by_prefix = {"": means.mean(dim=0)} | by_task
        return {f"{prefix}{name}": row[i].item() for prefix, row in by_prefix.items() for name, i in columns.items()}

    def _wrap_dataset(self, dataset: object) -> ImageDataset:
        if self.args.task == "embedding":
            raise RoliError("task='embedding' can only evaluate the trainer's own eval_dataset.")
        return ImageDataset(dataset, labelled=False)

    def _get_recipe_inputs(self, callbacks: Sequence[TrainerCallback]) -> RecipeInputs:
        return RecipeInputs(self._method, "ranli", self.backbone, len(self.data.train), self._resolver.given.world_size)

    def _check_model(self) -> None:
        def encode(images: Tensor) -> Tensor:
            return torch.cat([encoder(images) for encoder in self.pretext.encoders], dim=1)

        # The classification head is one of them.
        unused = find_unused_parameters(self.pretext.encoders, self.backbone, encode, self.data.spec, self.config)
        for parameter in unused.values():
            parameter.requires_grad_(False)

    def _get_attacked_modules(self) -> Iterable[nn.Module]:
        return self.pretext.encoders

    def _estimate_compute(self) -> ComputeEstimate:
        # Second derivatives take about three times as long.
        factor = len(self.pretext.pairs) * (3 if self._diversity_weight else 1)
        has_two_halves = self.config.objective.is_adversarial and self.pretext.pairs[0][0].trains_on_clean
        return super()._estimate_compute().scale(factor, factor * (1 + has_two_halves))

    def _prepare_execution(self, estimate: ComputeEstimate) -> None:
        self._set_embedding_targets()
        # A compiled block has no second derivatives, and serves one encoder.
        if len(self.pretext.pairs) == 1:
            super()._prepare_execution(estimate)

    def _set_embedding_targets(self) -> None:
        if self._original_encoder is not None and isinstance(task := self.pretext.tasks[0], Embedding):
            splits = list(self.data.splits.values())
            task.set_targets(compute_embeddings(self._original_encoder, splits, self.data.spec, self.config))
            self._original_encoder = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the backbone without its head in `output_dir`, by default the run directory."""
        super().save_model(output_dir, _internal_call)
        if not _internal_call and self._recorder.is_saved:
            self._recorder.finish()

    def _write_model(self, directory: Path, *, is_checkpoint: bool) -> None:
        model, metrics = self.backbone, get_validation_metrics(self.args, self.state, ended=not is_checkpoint)
        if is_checkpoint:
            save_file(
                {name: each.contiguous() for name, each in self._get_tensors().items()}, directory / CHECKPOINT_FILE
            )
        else:
            self._write_merged_backbone(directory)
            write_json(directory / SPLIT_FILE, get_provenance(model).merge_splits(self.data.image_digests))
        base, revision = get_origin(model)
        PretrainingMetadata(
            pixels=self.data.spec,
            threat=self.config.threat,
            method=self._method,
            base_model="random weights" if base is None else base if revision else Path(base).name,
            hub_base=base if revision else None,
            training={
                "task": self.args.task,
                **self._get_training_settings(),
                "diversity_weight": self._diversity_weight,
            },
            tasks={
                task.name: {
                    "chance": task.chance,
                    **{name: metrics[f"eval_{task.name}_{name}"] for name in ACCURACY_METRICS},
                }
                for task, _ in (self.pretext.pairs if metrics else ())
            },
            num_samples=int(metrics.get("eval_num_samples", 0)),
            is_zero_shot=self._is_zero_shot,
        ).write(directory)
        if not is_checkpoint:
            kind, command = ("zero-shot model", "evaluate") if self._is_zero_shot else ("backbone", "train")
            logger.info(f"Saved the {kind}. Continue with hf-roli {command} --model {self._recorder.directory.path}.")

    def _write_merged_backbone(self, directory: Path) -> None:
        model, spec = self.backbone, self.data.spec
        if isinstance(model, PeftModel):
            model = copy.deepcopy(model).merge_and_unload(safe_merge=True)
        elif spec.block_count > 1:
            model = copy.deepcopy(model)
        spec = fold_downsampling(model, spec)
        # A zero-shot model is used as it is saved, so it keeps its own resizing and crop.
        if self._is_zero_shot and spec.input_size == self._processor_spec.input_size:
            spec = self._processor_spec
        save_weights(model, directory, headless=True)
        spec.to_processor().save_pretrained(directory)

    def _read_model(self, checkpoint: Path) -> None:
        stored, tensors = load_file(checkpoint / CHECKPOINT_FILE), self._get_tensors()
        if different := sorted(stored.keys() ^ tensors.keys()):
            names = format_truncated_list(different, 2)
            raise RoliError(f"{checkpoint} is of another model, method or task: it differs in {names}.")
        for name, tensor in tensors.items():
            tensor.copy_(stored[name])

    def _get_tensors(self) -> dict[str, Tensor]:
        """Each tensor once, although the encoders share them."""
        return {name: each.detach() for name, each in (*self.pretext.named_parameters(), *self.pretext.named_buffers())}
