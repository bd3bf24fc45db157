"""Training for smoothing, the stored certificate, and serving."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import hf_roli
from hf_roli import AdversarialTrainingArguments, RoliError, SmoothedClassifier
from hf_roli.cli.main import main
from hf_roli.modeling.zero_shot import get_prompt_template
from hf_roli.reporting.comparison import render_comparison
from hf_roli.reporting.terminal import format_summary
from hf_roli.runs.directory import RunDirectory
from tests import tiny
from tests.modeling.test_zero_shot import save_zero_shot_model


def run_command(*arguments):
    main([str(argument) for argument in arguments])


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


@pytest.fixture(scope="module")
def run(backbone, photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("smoothing") / "run"
    flags = ["--objective", "smoothing", "--sigma", 0.12, "--eps", 0.06, "--max_steps", 4, "--max_eval_samples", 6]
    run_command("train", "--model", backbone(), "--dataset", photos, "--output_dir", directory, *flags)
    return directory


def test_training_ends_with_certificate_in_results_report_and_card(run):
    results = read_results(run)
    assert (results["sigma"], results["radius"], results["precision"]) == (0.12, 0.06, "fp32")
    assert results["num_certified"] == 6 * results["certified_accuracy"] > 3
    assert "robust_accuracy" not in results and results["num_seen_in_training"] == 0
    for name in ("README.md", "report.html"):
        page = (run / name).read_text()
        assert f"Certified accuracy {results['certified_accuracy']:.1%} at L2 radius 0.06 on 16 x 16 px" in page
        assert "Only the smoothed classifier is certified" in page and "at most 0.001" in page
        assert "not been measured" not in page


def test_each_training_copy_has_its_own_noise_of_sigma(backbone, tmp_path):
    images = [(torch.full((3, 32, 32), 0.5), index % 3) for index in range(8)]
    trainer = tiny.make_trainer(backbone(), tmp_path, train=images, objective="smoothing", sigma=0.4)
    batch, inputs = next(iter(trainer.get_train_dataloader())), []
    trainer.model.register_forward_pre_hook(lambda _, args, kwargs: inputs.append(kwargs), with_kwargs=True)
    trainer.compute_loss(trainer.model, batch)
    red = inputs[-1]["pixel_values"][:, 0] * trainer.classifier.spec.std[0]
    assert len(red) == 16 and red.std(dim=0).mean().item() == pytest.approx(0.4, rel=0.05)
    assert (red[:8] - red[8:]).std().item() == pytest.approx(0.4 * 2**0.5, rel=0.05)


def test_load_and_predict_serve_smoothed_classifier(run, photos, capsys):
    model = hf_roli.load(run)
    assert (type(model), model.sigma, model.precision) == (SmoothedClassifier, 0.12, "fp32")
    assert hf_roli.load(run, smoothed=False)(tiny.make_pixels(2, 16).requires_grad_()).requires_grad
    image = next((photos / "red").iterdir())
    run_command("predict", "--model", run, "--radius", 0.15, "--seed", 0, image)
    prediction = json.loads(capsys.readouterr().out)
    assert prediction["label"] == "red" and prediction["radius"] > 0.15
    run_command("predict", "--model", run, "--smoothed", "false", image)
    assert "radius" not in json.loads(capsys.readouterr().out)


def test_certificate_sets_served_precision_and_rejects_other_network(run, backbone, photos, tmp_path, capsys):
    flags = ["--sigma", 0.2, "--bf16", "--max_passes", 100, "--radius", 0.1, "--max_eval_samples", 3]
    run_command("certify", "--model", run, "--dataset", photos, "--output_dir", tmp_path, *flags)
    assert "network in bf16" in capsys.readouterr().out
    model, dtypes = hf_roli.load(run, certificate=tmp_path), set()
    model.network.model.register_forward_hook(lambda module, args, output: dtypes.add(output.logits.dtype))
    model(tiny.make_pixels(1, 16))
    assert (model.sigma, dtypes) == (0.2, {torch.bfloat16})
    with pytest.raises(RoliError, match="computed for another network"):
        hf_roli.load(backbone(), certificate=tmp_path)
    with pytest.raises(RoliError, match="smoothed=True requires a sigma"):
        hf_roli.load(backbone(), smoothed=True)
    with pytest.raises(RoliError, match="has no certificate"):
        hf_roli.load(run, certificate=photos)


def test_zero_shot_certificate_is_served_with_its_classes_and_prompt(photos, tmp_path):
    clip, output = save_zero_shot_model("clip", tmp_path / "clip"), tmp_path / "certificate"
    flags = ["--sigma", 0.1, "--radius", 0, "--max_passes", 50, "--max_eval_samples", 3, "--prompt_template", "my {}"]
    run_command("certify", "--model", clip, "--dataset", photos, "--output_dir", output, *flags)
    model = hf_roli.load(clip, certificate=output)
    assert (model.labels, model.spec.attack_size) == (tiny.LABELS, (16, 16))
    with pytest.raises(RoliError, match="computed for another network or other classes"):
        hf_roli.load(clip, labels=tiny.LABELS, certificate=output)


def test_zero_shot_run_is_served_with_prompt_of_certificate(photos, tmp_path):
    clip, run, output = save_zero_shot_model("clip", tmp_path / "clip"), tmp_path / "run", tmp_path / "certificate"
    flags = ["--prompt_template", "a {}", "--objective", "smoothing", "--eps", 0, "--max_eval_samples", 3]
    run_command("train", "--model", clip, "--dataset", photos, "--output_dir", run, "--max_steps", 1, *flags)
    hf_roli.certify(run, photos, max_passes=50, max_samples=3, prompt_template="my own {}", output_dir=output)
    assert get_prompt_template(hf_roli.load(run, certificate=output)) == "my own {}"
    assert get_prompt_template(hf_roli.load(run)) == "a {}"


def test_comparison_keeps_warnings_and_separates_estimates_from_attacks(run):
    first = RunDirectory(run).read_run()
    files, plots = render_comparison({"first": first}, [], None)
    assert "These runs differ" not in files["report.html"] and "failure probability 0.001" in files["table.md"]
    assert list(plots) == ["certified-validation"]
    rows = [row | {"num_correct": int(index == 0)} for index, row in enumerate(first.certificate["per_class"])]
    second = replace(
        first, certificate=first.certificate | {"radius": 0.1, "num_seen_in_training": 2, "per_class": rows}
    )
    files, _ = render_comparison({"first": first, "second": second}, [], None)
    assert "These runs differ" in files["report.html"]
    for name in ("table.md", "table.csv"):
        assert "seen in training" in files[name] and "correct on one class only" in files[name]


def test_run_keeps_evaluation_and_certificate_side_by_side(run, photos, tmp_path):
    copy, certificate = shutil.copytree(run, tmp_path / "copy"), read_results(run)
    options = {"output_dir": copy, "max_samples": 3}
    evaluation = hf_roli.evaluate_robustness(hf_roli.load(copy), photos, level="pgd", min_clean_accuracy=0, **options)
    assert evaluation["without_smoothing"] and "--smoothed false" in evaluation["gate"]["reason"]
    assert "--smoothed false" in format_summary(evaluation)
    assert read_results(copy)["certificate"] == certificate and (copy / "certificates.csv").exists()
    with pytest.raises(RoliError, match="already holds results"):
        hf_roli.certify(copy, photos, **options)
    certificate = hf_roli.certify(copy, photos, radius=0.01, overwrite_output_dir=True, **options)
    headline = {key: certificate[key] for key in ("num_certified", "certified_accuracy")}
    assert read_results(copy) == {**evaluation, **headline, "certificate": certificate}
    card = (copy / "README.md").read_text()
    assert "type: robust_accuracy" in card and "type: certified_accuracy" in card and "--smoothed false" in card
    run_command("report", run, copy, "--output_dir", tmp_path / "report")
    assert "L2 radius 0.06 on 16 x 16 px, sigma 0.12" in (tmp_path / "report" / "table.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0.25}, "no effect with objective='madry'"),
        ({"objective": "smoothing", "norm": "linf"}, "certifies only l2"),
        ({"objective": "smoothing", "sigma": -1.0}, "sigma must be"),
        ({"objective": "smoothing", "eps": 2}, "eps=2 cannot be certified"),
    ],
)
def test_invalid_training_option_is_refused(options, message):
    with pytest.raises(RoliError, match=message):
        AdversarialTrainingArguments(**options)
