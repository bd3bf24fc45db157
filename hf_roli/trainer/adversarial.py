"""`AdversarialTrainer`."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import BaseImageProcessor, PreTrainedModel, TrainerCallback
from transformers.modeling_outputs import ImageClassifierOutput

from hf_roli.attacks.gradient import AttackFactory, run_attack
from hf_roli.attacks.task import compute_losses
from hf_roli.attacks.threat_models import EpsInput, NormInput
from hf_roli.certificates import Certificate, format_certificate_summary
from hf_roli.data.dataset import ImageDataset
from hf_roli.evaluation.certification import CertificationConfig, resolve_noise, run_certification
from hf_roli.evaluation.evaluator import EvaluationConfig, run_evaluation
from hf_roli.evaluation.selection import get_recorded_splits
from hf_roli.evaluation.target import build_target, resolve_threat_model
from hf_roli.modeling.classifier import capture_head_inputs
from hf_roli.modeling.loading import get_logits, read_pixel_spec
from hf_roli.modeling.provenance import get_provenance, set_provenance
from hf_roli.reporting.terminal import format_summary
from hf_roli.results import Results, is_overestimated_by_pgd
from hf_roli.runs.saving import save_classifier
from hf_roli.runs.weights import restore_weights
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.trainer.base import BaseTrainer, LossOutput
from hf_roli.trainer.batch_norm import freeze_batch_norm
from hf_roli.trainer.callbacks.collapse import CollapseGuardCallback
from hf_roli.trainer.callbacks.gradient_images import GradientImagesCallback
from hf_roli.trainer.checkpoint_selection import add_constrained_accuracy, get_validation_metrics
from hf_roli.trainer.checks import check_trainable
from hf_roli.trainer.cutmix import apply_cutmix
from hf_roli.trainer.data import Inputs, TrainingData
from hf_roli.trainer.executors import ComputeEstimate
from hf_roli.trainer.head_init.probe import ProbeInputs
from hf_roli.trainer.head_init.roli import RoLICallback, count_head_init_passes, initialize_head
from hf_roli.trainer.metric import RobustAccuracy
from hf_roli.trainer.objectives import OBJECTIVES, LossInputs
from hf_roli.trainer.optim.awp import perturb_weights
from hf_roli.trainer.plain_modules import adapt_plain_module
from hf_roli.trainer.preparation import build_classifier, check_checkpoint_matches
from hf_roli.trainer.recipes import RECIPES, RecipeInputs, choose_input_size, is_coarse_grid
from hf_roli.trainer.smoothing import validate_smoothed
from hf_roli.trainer.step_graph import StepGraph
from hf_roli.trainer.teacher import Teacher, build_teacher, choose_teacher_size, copy_sharing_weights
from hf_roli.tuners.methods import get_method, get_method_name
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger
from hf_roli.utils.modes import PrecisionWrapper, freeze_model


class AdversarialTrainer(BaseTrainer):
    """A `Trainer` that trains on adversarial examples, and validates with and without an attack.

    Args:
        model: A transformers image classifier or a torch module from `[0, 1]` pixels to logits, or a peft model
            around either.
        args: The threat model and the training options.
        data_collator: Turns a list of rows into a mapping with `pixel_values` and `labels`, or an
            `(images, labels)` pair. It may mix images, and return class probabilities as labels.
        train_dataset: Rows with a label and either an image or the processor's normalized `pixel_values`; or a
            `DataLoader` of such rows.
        eval_dataset: The validation data, in the same form.
        processing_class: The model's image processor. Default: loaded by the model's name.
        callbacks: `Trainer` callbacks. A `RoLICallback` among them adds stage 1.
        attack: Replaces the recipe's training attack. It takes a model of `[0, 1]` pixels and returns a torchattacks
            attack on that model.
        compute_loss_func: Replaces the cross-entropy of stage 2. It takes the outputs for the adversarial batch (with
            `logits`), the labels and `num_items_in_batch`, which is the batch's size, and returns the mean loss.
        unlabelled_dataset: More images to train on, which the model as it was before training labels.
        **kwargs: Other arguments of `Trainer`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        args: AdversarialTrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Mapping[str, Any]] | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: BaseImageProcessor | None = None,
        *,
        callbacks: list[TrainerCallback] | None = None,
        attack: AttackFactory | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        unlabelled_dataset: object = None,
        **kwargs: object,
    ) -> None:
        args = args or AdversarialTrainingArguments()
        if not isinstance(args, AdversarialTrainingArguments):
            raise RoliError(f"args must be AdversarialTrainingArguments; got {type(args).__name__}.")
        if train_dataset is None:
            raise RoliError("AdversarialTrainer requires a train_dataset.")
        if compute_loss_func and (OBJECTIVES[args.objective].needs_clean_logits or args.label_smoothing_factor):
            raise RoliError("compute_loss_func replaces the loss, so leave objective and label_smoothing_factor unset.")
        self._custom_loss = compute_loss_func
        images = ImageDataset(train_dataset, data_collator)
        model = adapt_plain_module(model, images, args.image_size)
        self._row_collator, self._method = data_collator, get_method(model)
        self._teacher_model: PreTrainedModel | None = copy_sharing_weights(model)
        self._teacher: Teacher | None = None
        native_side = read_pixel_spec(model, processing_class, compare=False).input_size[0]
        chooser = (
            partial(choose_input_size, model, native_side, args.device) if RECIPES[args.recipe].is_adaptive else None
        )
        self.classifier = build_classifier(model, processing_class, images, args.image_size, chooser)
        self._teacher_size = choose_teacher_size(model, self.classifier.spec, native_side)
        unlabelled = None if unlabelled_dataset is None else ImageDataset(unlabelled_dataset, labelled=False)
        validation = (
            None if eval_dataset is None or isinstance(eval_dataset, dict) else self._wrap_dataset(eval_dataset)
        )
        data = TrainingData(images.match_classes(self.classifier.labels), validation, self.classifier.spec, unlabelled)
        kwargs |= {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "processing_class": processing_class}
        super().__init__(model, model, data, args, callbacks, attack, **kwargs)
        self._gradient_images: GradientImagesCallback | None = None
        self._update_provenance()

    def compute_loss(self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: object) -> LossOutput:
        """Attack a batch and compute the objective's loss.

        Args:
            model: The model, inside any distributed wrapper.
            inputs: A batch from the data loader.
            return_outputs: Whether to return the adversarial logits too.

        Returns:
            The loss or, with `return_outputs`, the loss and `{"logits": logits}`.
        """
        context, config, objective = self.context, self.config, self.config.objective
        batch = context.prepare_batch(inputs)
        if config.cutmix_probability:
            batch = apply_cutmix(batch, config.cutmix_probability, len(self.classifier.labels))
        images, batch_size = batch.images, len(batch.labels)
        if objective.is_adversarial:
            maximize_divergence = objective.maximizes_divergence
            images = context.generate_adversarial_examples(batch, maximize_divergence=maximize_divergence)
        if objective.needs_clean_logits:
            # One pass for both, since DistributedDataParallel expects one forward pass per backward pass.
            images = torch.cat([images, batch.images])
        images = context.add_noise(images)

        def compute_objective(logits: Tensor) -> Tensor:
            if self._custom_loss:
                return self._custom_loss(
                    ImageClassifierOutput(logits=logits), batch.given_targets, num_items_in_batch=batch_size
                )
            weights = config.label_smoothing_factor, config.objective_beta
            return objective.compute_loss(LossInputs(logits[:batch_size], logits[-batch_size:], batch, *weights))

        if config.awp_gamma and self._step_stack is not None:
            reference = context.executors.reference
            perturb_weights(reference, lambda: compute_objective(reference(images)), config.awp_gamma, self._step_stack)
        freeze_batch_norm(self.model, len(images))
        capture = capture_head_inputs(self.model) if context.teacher else nullcontext(list[Tensor]())
        with context.executors.activate_training(), capture as head_inputs:
            logits = get_logits(model(pixel_values=self.classifier.preprocess(images))).float()
        loss = compute_objective(logits)
        if batch.teacher_embeddings is not None:
            features = torch.cat(head_inputs, dim=1)[:batch_size].float()
            loss = loss + config.embedding_weight * (1 - F.cosine_similarity(features, batch.teacher_embeddings).mean())
        return (loss, {"logits": logits[:batch_size]}) if return_outputs else loss

    def _initialize_head(self) -> None:
        """Run stage 1, and apply its result to the eps schedule, the log and the clock."""
        validate = self._validate_probe if self.config.validates and self.data.validation else None
        inputs = ProbeInputs(self.context, self.get_train_dataloader, self.get_test_dataloader, validate)
        start_seconds = time.monotonic() - self._start_time
        result = initialize_head(self.classifier, inputs, self.state.max_steps)
        self.adversary.schedule.ramp_start, self.adversary.schedule.ramp_end = result.eps_warmup_range
        self._start_time -= result.cached_seconds
        for entry in result.logs:
            self.log(entry | {"seconds": round(start_seconds + entry["seconds"], 2)})

    def _validate_probe(self) -> dict[str, float]:
        return dict(self.evaluation_loop(self.get_eval_dataloader(), "Probe", metric_key_prefix="probe").metrics)

    def prediction_step(
        self, model: nn.Module, inputs: Inputs, prediction_loss_only: bool, ignore_keys: object = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Classify a batch with and without an attack. `compute_metrics` receives the clean logits."""
        images, labels, threat = inputs["images"], inputs["labels"], self.config.threat
        reference = PrecisionWrapper(self.classifier, bf16=False)
        with freeze_model(reference), torch.no_grad():
            if self.config.sigma:
                radius = threat.members[0].eps
                logits, worst, losses = validate_smoothed(reference, images, labels, self.config.sigma, radius)
            else:
                logits, candidates = reference(images), images
                if threat.eps:
                    surrogate = self._validation_surrogates[self.classifier]
                    candidates = run_attack(surrogate, self.adversary.build_validation_attack(threat), images, labels)
                adversarial_logits = reference(threat.sanitize(candidates, images))
                worst, losses = adversarial_logits.argmax(1), compute_losses(adversarial_logits, labels)
        columns = logits.argmax(1), worst, labels, losses
        rows = torch.stack([column.float() for column in columns], dim=1)
        self._validation_rows.append(self.accelerator.gather_for_metrics(rows))
        loss = compute_losses(logits, labels).mean()
        return (loss, None, None) if prediction_loss_only else (loss, logits, labels)

    def _compute_validation_metrics(self, rows: Tensor) -> dict[str, float]:
        clean, adversarial, labels = rows.T[:3].long().tolist()
        metric = RobustAccuracy(keep_in_memory=True)
        accuracies = metric.compute(predictions=clean, adversarial_predictions=adversarial, references=labels)
        return add_constrained_accuracy({**accuracies, "robust_loss": rows[:, 3].mean().item()}, self.config)

    def evaluate_robustness(
        self, dataset: object, *, eps: EpsInput = None, norm: NormInput | None = None, **options: Any
    ) -> Results:
        """Evaluate on a test split, and store the result in `results.json`, the model card and the report.

        Args:
            dataset: The test split.
            eps: The perturbation bound. Default: that of training.
            norm: The norm. Default: that of training.
            **options: The attack options of `hf_roli.evaluate_robustness`, such as `level` and `max_samples`.

        Returns:
            The contents of `results.json`.
        """
        config, path, models = self.config, self._recorder.directory.path, {"model": self.classifier}
        defaults = {name: getattr(config, name) for name in ("seed", "torch_compile", "disable_tqdm")}
        defaults["bf16"] = config.requested_bf16 if config.fast_attacks else False
        defaults["batch_size"] = self._resolver.given.per_device_eval_batch_size
        evaluation_config = EvaluationConfig(**defaults | options)
        self._recorder.claim(path)
        with fork_seeded_rng(config.seed, config.device):
            images, threat = self._wrap_dataset(dataset), resolve_threat_model(models, norm, eps)
            seen, _ = get_recorded_splits(models.values())
            output = run_evaluation(build_target(models, images, path), images, threat, evaluation_config, seen, path)
        self._recorder.add_results(output, images)
        logger.info(format_summary(output.results))
        metrics = {"test_clean_accuracy": output.results["clean_accuracy"]}
        metrics["test_robust_accuracy"] = output.results["robust_accuracy"]
        if config.objective.is_adversarial and not self._custom_attack and is_overestimated_by_pgd(output.results):
            logger.warning(
                "The model is far more robust to short attacks than to long ones, so validation overestimated it. "
                f"Train with more --attack_steps than {self.adversary.steps}, or on more images."
            )
        self._publish_test_metrics(metrics)
        return output.results

    def certify(self, dataset: object, **options: Any) -> Certificate:
        """Certify the smoothed classifier on a test split, and store the result as `evaluate_robustness` does.

        Args:
            dataset: The test split.
            **options: The options of `hf_roli.certify`, such as `radius` and `max_samples`.

        Returns:
            The certificate.
        """
        config, path, models = self.config, self._recorder.directory.path, {"model": self.classifier}
        options = {"seed": config.seed, "disable_tqdm": config.disable_tqdm} | options
        noise = resolve_noise(models.values(), options.pop("sigma", None), options.pop("radius", None))
        certification_config = CertificationConfig(*noise, **options)
        self._recorder.claim(path)
        with fork_seeded_rng(config.seed, config.device):
            images, (seen, _) = self._wrap_dataset(dataset), get_recorded_splits(models.values())
            output = run_certification(build_target(models, images, path), images, certification_config, seen, path)
        self._recorder.add_results(output, images)
        logger.info(format_certificate_summary(output.certificate))
        self._publish_test_metrics({"test_certified_accuracy": output.certificate["certified_accuracy"]})
        return output.certificate

    def _publish_test_metrics(self, metrics: dict[str, float]) -> None:
        # For `report_to`. The trainer's own log stays as it was saved.
        self.callback_handler.on_log(self.args, self.state, self.control, metrics)
        if self.args.push_to_hub and self._recorder.is_saved:
            self.push_to_hub("Add the evaluation")

    def _wrap_dataset(self, dataset: object) -> ImageDataset:
        return ImageDataset(dataset, self._row_collator).match_classes(self.classifier.labels)

    def _get_recipe_inputs(self, callbacks: Sequence[TrainerCallback]) -> RecipeInputs:
        head_init = next((each.head_init for each in callbacks if isinstance(each, RoLICallback)), "ranli")
        images, spec = self.data.train, self.data.spec
        return RecipeInputs(
            self._method,
            head_init,
            self.backbone,
            len(images),
            self._resolver.given.world_size,
            images.preset,
            images.hub_id,
            is_downsampled=spec.input_size < spec.attack_size,
            has_coarse_grid=is_coarse_grid(self.backbone, spec.input_size),
            has_larger_teacher=spec.input_size < self._teacher_size,
            has_trained_head=get_provenance(self.backbone).has_trained_head,
            has_unlabelled=self.data.unlabelled is not None,
            has_custom_loss=self._custom_loss is not None,
            is_on_cpu=self._resolver.given.device.type == "cpu",
        )

    def _update_provenance(self) -> None:
        previous = get_provenance(self.model)
        splits = previous.merge_splits(self.data.image_digests)
        current = {"threat": self.config.threat, "spec": self.data.spec, "dataset": self.data.train.hub_id}
        set_provenance(self.model, replace(previous, splits=splits, directory=None, sigma=self.config.sigma, **current))  # type: ignore[arg-type]

    def _check_model(self) -> None:
        self._update_provenance()
        check_trainable(self.classifier, self.config)
        self._recorder.check_round_trip(self.classifier)

    def _create_callbacks(self) -> list[TrainerCallback]:
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, RoLICallback):
                callback.run_stage_1 = self._initialize_head
        self._gradient_images = GradientImagesCallback(self.classifier, self.data, self.config)
        return [CollapseGuardCallback(self.context), self._gradient_images]

    def _create_step_graph(self) -> StepGraph | None:
        """A graph does not repeat Python code, so it is only used for steps that contain none of the user's."""
        config, args = self.config, self.args
        is_customized = self._custom_attack or self._custom_loss or type(self) is not AdversarialTrainer
        # These run in `Trainer.training_step`, in the backward pass's hooks, or with a changing Python float.
        needs_trainer = args.fp16 or args.torch_empty_cache_steps or config.gradient_checkpointing or config.awp_gamma
        has_float_eps = not config.recipe.is_adaptive and config.eps_ramp
        if config.device.type != "cuda" or config.world_size > 1 or not config.fast_attacks:
            return None
        if not config.objective.supports_cuda_graph:
            return None
        if is_customized or needs_trainer or has_float_eps or "schedule_free" in str(args.optim):
            return None

        def compute_scaled_loss(inputs: Inputs) -> Tensor:
            loss, _ = self.compute_loss(self.model, inputs, return_outputs=True)
            return cast(Tensor, loss / self.current_gradient_accumulation_steps)

        return StepGraph(self.model, compute_scaled_loss)

    def _get_attacked_modules(self) -> Iterable[nn.Module]:
        return [self.classifier]

    def _prepare_execution(self, estimate: ComputeEstimate) -> None:
        if self._teacher_model is not None and (self.config.embedding_weight or self.data.unlabelled):
            self._teacher = build_teacher(self._teacher_model, self._teacher_size, self.data, self.config)
        # Training is about to change the weights that the copy shares.
        self._teacher_model, self._context = None, replace(self.context, teacher=self._teacher)
        super()._prepare_execution(estimate)

    def _estimate_compute(self) -> ComputeEstimate:
        estimate = super()._estimate_compute()
        return replace(estimate, attack_passes=estimate.attack_passes + count_head_init_passes(self.context))

    def _write_model(self, directory: Path, *, is_checkpoint: bool) -> None:
        save_classifier(directory, self.classifier, get_method_name(self.model), self._get_training_settings())
        if self._gradient_images:
            self._gradient_images.save(directory)

    def _read_model(self, checkpoint: Path) -> None:
        check_checkpoint_matches(self.classifier, checkpoint)
        restore_weights(self.model, checkpoint)
        if self._gradient_images:
            self._gradient_images.restore(checkpoint)

    def _get_training_settings(self) -> dict[str, object]:
        own = {
            name: getattr(self.config, name)
            for name in ("head_init", "objective_beta", "awp_gamma", "min_clean_accuracy")
        }
        selected = get_validation_metrics(self.args, self.state, ended=not self.is_in_train).get("step")
        counts = {"selected_step": selected, "unlabelled_images": len(self.data.unlabelled or ())}
        return super()._get_training_settings() | own | counts
