from functools import partial

import pytest
import torch
import torchattacks
import transformers as hf
from peft import LoraConfig, get_peft_model

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, RoliError, ThreatModel, ZeroLoRAConfig, load
from hf_roli.evaluation.evaluator import run_evaluation
from hf_roli.modeling.loading import load_model, load_processor
from hf_roli.trainer import planning
from hf_roli.trainer.callbacks.epoch_interval import get_epoch_interval
from hf_roli.trainer.recipes import RecipeInputs
from hf_roli.utils.devices import get_native_half_precision
from tests import tiny


def run_training(*args, **kwargs):
    trainer = tiny.make_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def record_training_inputs(trainer):
    """Train, and return the pixels that the backbone's training passes were given."""
    seen = []

    def record(module, args, kwargs):
        if module.training:
            seen.append(kwargs["pixel_values"].detach())

    trainer.model.get_base_model().register_forward_pre_hook(record, with_kwargs=True)
    trainer.train()
    return torch.cat(seen) * torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1) + torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)


def convert_to_pixels(dataset):
    return torch.stack([row["image"] for row in dataset.with_format("torch")]) / 255


def build_tutorial_dataset(dataset, processor, form):
    def process(batch):
        return {"pixel_values": processor(batch["image"], return_tensors="pt")["pixel_values"], "label": batch["label"]}

    def collate(rows):
        batch = process({name: [row[name] for row in rows] for name in rows[0]})
        return {"pixel_values": batch["pixel_values"], "labels": torch.tensor(batch["label"])}

    if form == "collator":
        return dataset, collate
    if form == "mapped":
        return dataset.map(process, batched=True), None
    return (dataset.with_transform(process) if form == "transform" else dataset), None


SEQUENTIAL = {"train_sampling_strategy": "sequential", "augment": "none"}


@pytest.mark.parametrize("form", ["images", "transform", "mapped", "collator"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("l2", 0.5)])
def test_every_pgd_batch_is_within_eps_in_pixel_space(backbone, tmp_path, form, norm, eps):
    images = tiny.make_color_dataset(size=tiny.SIZE)
    dataset, collator = build_tutorial_dataset(images, load_processor(backbone()), form)
    options = {"recipe": "paper", "norm": norm, "eps": eps, "trainer": {"data_collator": collator}, **SEQUENTIAL}
    trainer = tiny.make_trainer(backbone(), tmp_path, train=dataset, validation=dataset, **options)
    distance = ThreatModel(norm, eps).compute_distance(record_training_inputs(trainer), convert_to_pixels(images))
    assert (distance <= eps + 1e-5).all() and (distance > 0.9 * eps).all()


@pytest.mark.parametrize("settings", [{"eps": 0}, {"eps": 0, "norm": "l2"}, {"objective": "clean"}])
def test_eps_zero_returns_the_input(backbone, tmp_path, settings):
    images = tiny.make_color_dataset(size=tiny.SIZE)
    trainer = tiny.make_trainer(backbone(), tmp_path, train=images, validation=images, **settings, **SEQUENTIAL)
    torch.testing.assert_close(record_training_inputs(trainer), convert_to_pixels(images))


def test_eps_warmup_spans_three_quarters_of_the_run(backbone, tmp_path):
    images = tiny.make_color_dataset(64, size=tiny.SIZE)
    trainer = tiny.make_trainer(backbone(), tmp_path, train=images, max_steps=8, eps=6 / 255, **SEQUENTIAL)
    reached = (record_training_inputs(trainer) - convert_to_pixels(images)).abs().view(8, -1).amax(dim=1) * 255
    assert reached.tolist() == pytest.approx([1, 2, 3, 4, 5, 6, 6, 6], abs=1e-3)


def test_custom_attack_replaces_the_recipe_attack(backbone, tmp_path):
    images, attack = tiny.make_color_dataset(size=tiny.SIZE), partial(torchattacks.FGSM, eps=3 / 255)
    trainer = tiny.make_trainer(
        backbone(), tmp_path, "lora", "roli", train=images, trainer={"attack": attack}, **SEQUENTIAL
    )
    distances = (record_training_inputs(trainer) - convert_to_pixels(images)).abs() * 255
    assert distances.max() == pytest.approx(3, abs=1e-3) and distances.median() == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("scale", [1 / 255, 1.0])
def test_unnormalized_pixel_values_are_rejected(backbone, tmp_path, scale):
    images = convert_to_pixels(tiny.make_color_dataset(size=tiny.SIZE))
    rows = [{"pixel_values": image * 255 * scale, "labels": number % 3} for number, image in enumerate(images)]
    with pytest.raises(RoliError, match="eps would not mean pixels"):
        run_training(backbone(), tmp_path, train=rows)


@pytest.mark.parametrize("head_init", [None, "roli"])
def test_batch_8_equals_4_times_2_under_sgd(backbone, tmp_path, head_init):
    def run(batch_size, accumulation):
        settings = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        settings |= {"recipe": "paper", "optim": "sgd", "learning_rate": 0.5, "probe_learning_rate": 0.1, **SEQUENTIAL}
        no_noise = {"attack": partial(torchattacks.PGD, steps=2, random_start=False)}
        return run_training(
            backbone(), tmp_path / str(batch_size), "bias", head_init, trainer=no_noise, **settings
        ).model

    whole, untrained = run(8, 1), tiny.make_trainer(backbone(), tmp_path, "bias", recipe="paper").model
    torch.testing.assert_close(run(4, 2).state_dict(), whole.state_dict(), atol=1e-5, rtol=0)
    assert (whole.classifier.weight - untrained.classifier.weight).abs().max() > 0.01


def test_two_processes_end_with_equal_weights(backbone, tmp_path, log):
    def run():
        for directory, choices in zip(
            directories, (("lora", "roli"), ("full", "regli"), ("bias", "stdli")), strict=True
        ):
            data = {"train": tiny.make_color_dataset(50), "validation": tiny.make_color_dataset(19)}
            output = tmp_path / directory.name
            trainer = tiny.make_trainer(directory, output, *choices, **data, load_best_model_at_end=False, bf16=None)
            assert trainer.args.world_size == 2
            before = tiny.clone_state_dict(trainer.model)
            trainer.train()
            trainer.save_model()
            assert trainer.evaluate()["eval_num_samples"] == 19
            torch.save((before, trainer.model.state_dict()), output / f"rank{trainer.args.process_index}.pt")
        assert trainer.args.process_index or ("Training" in log.text and "weights were replaced" not in log.text)

    directories = [backbone(family) for family in ("vit", "dinov2", "clip")]
    tiny.run_in_two_processes(run)
    for directory in directories:
        (before, first), (_, second) = (torch.load(tmp_path / directory.name / f"rank{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
        assert sum(not torch.equal(before[name], first[name]) for name in first) > 10


def test_an_averaged_run_ends_with_the_weighted_mean_of_its_steps(backbone, tmp_path):
    class RecordHead(hf.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            heads.append(model.classifier.weight.detach().clone())

    heads = []
    trainer = run_training(backbone(), tmp_path, max_steps=7, average_weights=True, trainer={"callbacks": [RecordHead]})
    torch.testing.assert_close(trainer.model.classifier.weight, (heads[4] + 5 * heads[5] + 15 * heads[6]) / 21)


@pytest.mark.parametrize(("scale", "rate"), [(1, 2e-3), (4, 8e-3), (0.25, 5e-4)])
def test_learning_rate_scales_with_weight_std(backbone, tmp_path, scale, rate):
    model = load_model(backbone())
    for parameter in model.parameters():
        parameter.data *= scale
    values = AdversarialTrainingArguments(str(tmp_path)).get_recipe_values(RecipeInputs("lora", "roli", model, 9))
    assert values["learning_rate"] == rate


@pytest.mark.parametrize(("family", "images", "steps"), [("resnet", 1999, 7), ("resnet", 2000, 2), ("vit", 24, 2)])
def test_a_resnet_on_few_images_gets_a_longer_attack(backbone, tmp_path, family, images, steps):
    args = AdversarialTrainingArguments(str(tmp_path))
    assert (
        args.get_recipe_values(RecipeInputs("lora", "roli", load_model(backbone(family)), images))["attack_steps"]
        == steps
    )


@pytest.mark.parametrize("robust", [2, 3])
def test_large_gap_between_pgd_and_final_accuracy_logs_a_warning(backbone, tmp_path, monkeypatch, log, robust):
    def evaluate_with_gap(*args):
        output = run_evaluation(*args)
        output.results["attacks"][0]["remaining"], output.results["num_robust"] = 6, robust
        return output

    monkeypatch.setattr("hf_roli.trainer.adversarial.run_evaluation", evaluate_with_gap)
    tiny.make_trainer(backbone(), tmp_path).evaluate_robustness(tiny.make_color_dataset(9), level="pgd")
    assert ("more --attack_steps than 2" in log.text) == (robust == 2)


def test_training_is_deterministic_for_a_seed(backbone, tmp_path):
    a, b, c = (
        run_training(backbone(), tmp_path / str(n), "lora", "roli", seed=s).model for n, s in enumerate((1, 1, 2))
    )
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)
    assert not torch.equal(a.classifier.weight, c.classifier.weight)


@pytest.mark.parametrize("method", ["lora", "vpt", "full"])
@pytest.mark.parametrize("step", [2, 3])
def test_resuming_skips_the_probe_and_ends_with_the_same_weights(backbone, tmp_path, log, method, step):
    settings = {"max_steps": 9, "eps_ramp": 1.0, "save_steps": step, "save_total_limit": None, "average_weights": True}
    uninterrupted = run_training(backbone(), tmp_path / "a", method, "roli", **settings)
    log.clear()
    resumed = tiny.make_trainer(backbone(), tmp_path / "b", method, "roli", **settings)
    resumed.train(str(tmp_path / f"a/checkpoint-{step}"))
    assert "Stage 1" not in log.text
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "settings", "loss", "best"),
    [
        ("adapter", {"recipe": "paper"}, 2.0, 6),
        ("full", {"metric_for_best_model": "clean_accuracy"}, 3.0, 9),
        # One standard error of six images is 0.2.
        ("lora", {}, 2.6, 9),
        ("lora", {}, 2.7, 6),
    ],
)
def test_best_checkpoint_after_eps_warmup_is_selected(backbone, tmp_path, monkeypatch, method, settings, loss, best):
    scores = iter([(1.0, 0.9, 1.0), (0.6, 0.5, 2.0), (0.8, 0.35, loss), (0.5, 0.25, 2.0)])
    names = ("clean_accuracy", "robust_accuracy", "robust_loss")
    monkeypatch.setattr(
        AdversarialTrainer, "_compute_validation_metrics", lambda *_: dict(zip(names, next(scores), strict=True))
    )
    settings = {"max_steps": 12, "save_total_limit": None, "eps_ramp": 0.5, **settings}
    trainer = run_training(backbone(), tmp_path, method, validation=tiny.make_color_dataset(6), **settings)
    images = tiny.make_pixels(size=16)
    selected = trainer.classifier.eval()(images)
    assert [step for step in (3, 6, 9, 12) if torch.equal(load(tmp_path / f"checkpoint-{step}")(images), selected)] == [
        best
    ]


def test_clean_objective_ignores_adversarial_loss_in_checkpoint_selection(backbone, tmp_path, monkeypatch, log):
    losses = iter([1.0, 2.0, 4.0])
    scores = {"clean_accuracy": 0.9, "robust_accuracy": 0.2}
    monkeypatch.setattr(
        AdversarialTrainer, "_compute_validation_metrics", lambda *_: scores | {"robust_loss": next(losses)}
    )
    run_training(backbone(), tmp_path, "linear", validation=tiny.make_color_dataset(6), objective="clean", max_steps=9)
    assert "Keeping step 9" in log.text


def test_validation_attacks_and_calls_compute_metrics(backbone, tmp_path):
    def compute_metrics(prediction):
        return {"accuracy": (prediction.predictions.argmax(axis=1) == prediction.label_ids).mean()}

    options = {"validation": tiny.make_color_dataset(21, seed=1), "trainer": {"compute_metrics": compute_metrics}}
    metrics = run_training(backbone(), tmp_path, "linear", "regli", eps=0.5, objective="clean", **options).evaluate()
    assert metrics["eval_accuracy"] == metrics["eval_clean_accuracy"] == 1
    assert metrics["eval_robust_accuracy"] == 0


def test_mixed_precision_is_the_default_where_native_and_is_removed_after_training(backbone, tmp_path):
    native = get_native_half_precision(torch.device("cpu")) == torch.bfloat16
    assert AdversarialTrainingArguments(str(tmp_path), use_cpu=True).bf16 == native
    trainer = tiny.make_trainer(backbone(), tmp_path, "lora", "roli", bf16=True)
    types = []
    trainer.model.classifier.register_forward_hook(lambda module, _, out: types.append((module.training, out.dtype)))
    trainer.train()
    assert {dtype for training, dtype in types if training} == {torch.bfloat16}
    trainer.model(tiny.make_pixels())
    assert types[-1][1] == torch.float32


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("family", "method"), [("vit", "lora"), ("timm_vit", "adapter"), ("swin", "vpt")])
def test_gradient_checkpointing_changes_nothing(backbone, tmp_path, family, method):
    settings = {"recipe": "paper", "attack_steps": 1, "optim": "sgd", "learning_rate": 1.0}
    plain, saving = (
        run_training(backbone(family), tmp_path / str(on), method, gradient_checkpointing=on, **settings)
        for on in (False, True)
    )
    torch.testing.assert_close(saving.model.state_dict(), plain.model.state_dict())


def test_checkpointing_is_rejected_where_cpu_bf16_gradients_are_wrong(backbone, tmp_path):
    settings = {"gradient_checkpointing": True, "bf16": True, "max_steps": 1}
    with pytest.raises(RoliError, match="--bf16 false"):
        run_training(backbone("timm_resnet"), tmp_path, "full", image_size=16, **settings)
    assert run_training(backbone("timm_resnet"), tmp_path, "full", **settings).state.global_step == 1


def test_a_last_batch_of_one_passes_batch_norm(backbone, tmp_path):
    assert (
        run_training(backbone("timm_resnet"), tmp_path, "full", train=tiny.make_color_dataset(17)).state.global_step
        == 3
    )


def train_one_step(model, directory):
    args = AdversarialTrainingArguments(str(directory), max_steps=1)
    AdversarialTrainer(model, args, train_dataset=tiny.make_color_dataset()).train()


def test_models_that_would_train_incorrectly_are_rejected(backbone, tmp_path):
    with pytest.raises(RoliError, match="3 classes, but the model's head has 2"):
        train_one_step(load_model(backbone()), tmp_path)
    with pytest.raises(RoliError, match="no trainable linear head"):
        train_one_step(
            get_peft_model(load_model(backbone(), tiny.LABELS), LoraConfig(target_modules=["q_proj"])), tmp_path
        )
    model = tiny.make_trainer(backbone(), tmp_path).model
    model.vit.embeddings.cls_token.requires_grad_(True)
    with pytest.raises(RoliError, match="cls_token would be trained but not saved"):
        train_one_step(model, tmp_path)


def test_a_method_whose_parameters_get_no_gradient_is_refused(tmp_path):
    # timm's BEiT reads the weight of its qkv layer without calling the layer.
    config = tiny.CONFIGS["timm_vit"]()
    config.architecture = "beit_base_patch16_224"
    tiny.save_backbone(config, tmp_path / "beit")
    model = get_peft_model(load_model(tmp_path / "beit", tiny.LABELS), ZeroLoRAConfig())
    with pytest.raises(RoliError, match=r"no gradient reaches .*qkv"):
        train_one_step(model, tmp_path / "out")


def test_duration_estimate_is_logged_before_the_first_step(backbone, tmp_path, log, monkeypatch):
    class Stop(hf.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            raise InterruptedError

    monkeypatch.setattr(planning, "_measure_seconds_per_pass", lambda context: 0.36)
    with pytest.raises(InterruptedError):
        run_training(backbone(), tmp_path, max_steps=1000, trainer={"callbacks": [Stop]})
    assert "roughly 3.2 hours" in log.text


@pytest.mark.parametrize(
    ("fixed_seconds", "image_seconds", "expected_sizes"),
    [(0.001, 0.001, [1, 4, 16, 32]), (1.2, 0.05, [1, 4, 16, 32]), (0.5, 0.1, [1, 4, 16]), (1.0, 2.0, [1, 4])],
)
def test_duration_estimate_counts_the_fixed_cost_once_per_batch(fixed_seconds, image_seconds, expected_sizes):
    sizes = []

    def measure_seconds(size):
        sizes.append(size)
        return fixed_seconds + image_seconds * size

    assert planning.extrapolate_batch_seconds(measure_seconds, 32) == pytest.approx(fixed_seconds + image_seconds * 32)
    assert sizes == expected_sizes


def test_a_model_trained_on_pixel_values_keeps_the_processors_resizing(backbone, tmp_path):
    processor, images = load_processor(backbone()), tiny.make_color_dataset(size=50)
    tiny.make_trainer(
        backbone(), tmp_path, train=build_tutorial_dataset(images, processor, "transform")[0]
    ).save_model()
    spec, image = load(tmp_path).spec, images[0]["image"]
    expected = processor(image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(spec.to_model_input(spec.pixels(image)[None]), expected, atol=0.03, rtol=0)


def test_inherited_training_arguments_work(backbone, tmp_path):
    settings = {"dataloader_drop_last": True, "lr_scheduler_type": "reduce_lr_on_plateau", "save_steps": 500}
    trainer = run_training(backbone(), tmp_path, "lora", "roli", validation=tiny.make_color_dataset(5), **settings)
    assert trainer.evaluate()["eval_num_samples"] == 5 and trainer.args.save_strategy == "steps"


@pytest.mark.parametrize(("settings", "count"), [({}, 11), ({"eval_strategy": "epoch"}, 22)])
def test_run_of_many_epochs_skips_validations_by_default(backbone, tmp_path, settings, count):
    data = {"train": tiny.make_color_dataset(3), "validation": tiny.make_color_dataset(3, seed=1)}
    trainer = run_training(backbone(), tmp_path, "linear", max_steps=22, eps=0, **data, **settings)
    steps = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert len(steps) == count and steps[-1] == 22


@pytest.mark.parametrize(("steps", "epochs", "expected"), [(12, 4, 1), (180, 60, 3), (230, 10, 3), (2817, 9, 1)])
def test_epoch_interval_is_at_least_64_steps_except_in_a_short_run(steps, epochs, expected):
    assert get_epoch_interval(steps, epochs) == expected


@pytest.mark.parametrize(
    ("image_count", "is_on_cpu", "epochs"), [(714, True, 10), (714, False, 39), (9000, True, 5), (100, True, 60)]
)
def test_photo_recipe_fits_its_length_to_the_data_and_the_device(backbone, tmp_path, image_count, is_on_cpu, epochs):
    model = load_model(backbone())
    inputs = RecipeInputs("bias", "roli", model, image_count, is_downsampled=True, is_on_cpu=is_on_cpu)
    values = AdversarialTrainingArguments(str(tmp_path)).get_recipe_values(inputs)
    assert (values["num_train_epochs"], values["eps_ramp"], values["average_weights"]) == (epochs, 0.3, True)


def test_photo_recipe_trains_longer_on_a_coarse_grid(backbone, tmp_path):
    model = load_model(backbone())
    inputs = RecipeInputs("bias", "roli", model, 714, is_downsampled=True, has_coarse_grid=True, is_on_cpu=True)
    assert AdversarialTrainingArguments(str(tmp_path)).get_recipe_values(inputs)["num_train_epochs"] == 28


def test_test_metrics_reach_logging_integrations(backbone, tmp_path):
    class RecordLogs(hf.TrainerCallback):
        def on_log(self, *_, logs, **__):
            entries.append(logs)

    entries, images = [], tiny.make_color_dataset(6, seed=1)
    trainer = run_training(backbone(), tmp_path, "linear", "regli", trainer={"callbacks": [RecordLogs]})
    results = trainer.evaluate_robustness(images, level="pgd")
    assert entries[-1] == {f"test_{name}": results[name] for name in ("clean_accuracy", "robust_accuracy")}
