import csv
import json
import re
import shutil

import pytest
import torch
from datasets import ClassLabel
from PIL import Image

from hf_roli import RoliError, evaluate_robustness, load, load_images
from hf_roli.cli.main import main
from hf_roli.data.columns import read_raw_column
from hf_roli.evaluation import selection
from hf_roli.modeling.loading import load_model
from tests import tiny


@pytest.fixture(scope="module")
def run(backbone, photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    flags = f"--model {backbone()} --dataset {photos} --output_dir {directory} --method full --eps 4/255"
    main(["train", *flags.split(), "--num_train_epochs", "4", "--per_device_train_batch_size", "8"])
    return directory


def run_evaluate(directory, *flags):
    main(["evaluate", "--output_dir", str(directory), *map(str, flags)])
    return json.loads((directory / "results.json").read_text())


def test_new_source_excludes_images_seen_in_training(run, photos, tmp_path):
    new = tiny.write_image_directory(
        tmp_path / "new", tiny.make_color_dataset(30, seed=5).filter(lambda row: row["label"] < 2)
    )
    for name, split in load_images(photos).items():
        shutil.copy(read_raw_column(split, "image")[0]["path"], new / f"blue/{name}.png")
    assert run_evaluate(tmp_path / "out", "--model", run, "--dataset", new, "--level", "pgd")["num_samples"] == 21
    assert "1 of the model&#39;s 3 classes have no evaluated image" in (tmp_path / "out/report.html").read_text()


def test_run_is_evaluated_on_its_test_split_with_its_threat_model(run, photos, tmp_path, capsys):
    moved = shutil.copytree(photos, tmp_path / "moved")
    tiny.make_color_dataset(3, seed=5)[2]["image"].save(moved / "red/added_later.png")
    results, stored = (
        run_evaluate(tmp_path / "out", "--model", run, "--dataset", moved),
        json.loads((run / "results.json").read_text()),
    )
    assert (stored["level"], stored["num_samples"], stored["eps"]) == ("strong", 9, 4 / 255)
    differing = {"attacks": 0, "per_image": 0, "dataset_name": 0, "model": 0}
    assert results | differing == stored | differing
    assert (results["model"], results["dataset_name"], stored["dataset_name"]) == (run.name, "moved", photos.name)
    assert results["model_revision"].startswith("sha256:") and results["num_seen_in_training"] == 0
    for name in ("results.json", "report.html"):
        text = (tmp_path / "out" / name).read_text()
        assert results["model_revision"] in text and str(run.parent) not in text
    assert (tmp_path / "out/predictions.csv").read_text() == (run / "predictions.csv").read_text()
    with (run / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 9 and all((photos / row.pop("image")).parent.name == row["label"] for row in rows)
    assert rows[0] == {
        **dict.fromkeys(("label", "clean_prediction", "adversarial_prediction"), "blue"),
        **{"attack": "", "robust": "True", "adversarial_image": ""},
    }
    assert capsys.readouterr().out.startswith(
        "Robust accuracy 100.0% under the strong cascade at L-inf 4/255 on 16 x 16"
    )
    assert {file.name for file in (tmp_path / "out").glob("[!.]*")} == {
        "predictions.csv",
        "samples.json",
        "results.json",
        "report.html",
        "plots",
        "examples.safetensors",
    }


def test_source_with_missing_class_is_evaluated_at_stored_size(run, tmp_path):
    photos = tiny.write_image_directory(tmp_path / "photos", tiny.make_color_dataset(12, size=24, seed=3))
    shutil.rmtree(photos / "blue")
    results = run_evaluate(tmp_path / "out", "--model", run, "--dataset", photos, "--level", "pgd")
    assert (results["num_samples"], results["clean_accuracy"], results["attack_size"]) == (8, 1, [16, 16])
    assert [row["label"] for row in results["per_class"]] == ["green", "red"]


def test_classes_are_matched_by_name(run):
    images = tiny.make_color_dataset(9, seed=3).map(lambda row: {"label": 2 - row["label"]})
    images = images.cast_column("label", ClassLabel(names=tiny.LABELS[::-1]))
    assert evaluate_robustness(load(run), images, level="pgd")["clean_accuracy"] == 1


def test_copies_of_training_images_in_a_test_split_are_counted_and_left_out(run, photos, tmp_path, capsys):
    data = load_images(photos)
    copies = [row["image"] for row in data["train"].select(range(4))]
    # Encoded again, and labelled incorrectly so that the two scores differ.
    labels = [(label + 1) % 3 for label in data["train"]["label"][:4]]
    tiny.write_image_directory(tmp_path / "own/train", data["train"])
    tiny.write_image_directory(tmp_path / "own/test", data["test"])
    for index, (image, label) in enumerate(zip(copies, labels, strict=True)):
        image.save(tmp_path / f"own/test/{tiny.LABELS[label]}/copy{index}.bmp")
    flags = ["--model", run, "--dataset", tmp_path / "own", "--level", "pgd", "--min_clean_accuracy", 1]
    results = run_evaluate(tmp_path / "out", *flags)
    assert (results["num_samples"], results["num_seen_in_training"], results["num_correct"]) == (13, 4, 9)
    assert results["without_training_images"]["num_samples"] == 9
    assert "Without them, robust accuracy is 100.0% and clean accuracy is 100.0%" in capsys.readouterr().out


def test_training_source_is_recognized_after_it_is_saved_again(run, photos, tmp_path):
    for file in photos.rglob("*.png"):
        (tmp_path / file.parent.name).mkdir(exist_ok=True)
        Image.open(file).save(tmp_path / file.parent.name / f"{file.stem}.bmp")
    assert evaluate_robustness(run, tmp_path, level="pgd")["num_samples"] == 9


@pytest.mark.parametrize("sample_count", [6, 20, 45])
def test_audit_of_a_directory_pairs_with_a_later_run(run, photos, tmp_path, capsys, sample_count):
    plain = shutil.copytree(run, tmp_path / "plain", ignore=shutil.ignore_patterns("roli_config.json"))
    flags = ["--dataset", photos, "--eps", "4/255", "--max_eval_samples", sample_count]
    results = run_evaluate(tmp_path / "audit", "--model", plain, *flags)
    assert (results["num_samples"], results["num_seen_in_training"]) == (sample_count, None)
    assert "overlap of these images with the model's training data is unknown" in capsys.readouterr().out
    main(["report", str(tmp_path / "audit"), str(run), "--output_dir", str(tmp_path / "comparison")])
    assert f"on the same {min(sample_count, 9)} images" in capsys.readouterr().out


def test_gate_sets_exit_status_and_prints_one_line(run, photos, tmp_path, capsys):
    flags = ["--model", run, "--dataset", photos, "--min_robust_accuracy", 0.5]
    run_evaluate(tmp_path / "passed", *flags, "--baseline", run)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Gate passed: ")
    with pytest.raises(SystemExit, match="1"):
        run_evaluate(tmp_path / "failed", *flags, "--eps", 0.5)
    line = "Gate failed: robust accuracy 0.0% on 9 images is below --min_robust_accuracy 0.5."
    assert capsys.readouterr().err.splitlines()[-1] == line and line in (tmp_path / "failed/report.html").read_text()


def test_plain_model_is_evaluated_on_whole_source_by_path_or_object(run, photos, tmp_path):
    plain = shutil.copytree(run, tmp_path / "plain", ignore=shutil.ignore_patterns("roli_config.json"))
    results = run_evaluate(tmp_path / "out", "--model", plain, "--dataset", photos, "--eps", "0.15", "--level", "pgd")
    assert (results["num_samples"], results["attack_size"]) == (45, [16, 16])
    assert evaluate_robustness(load_model(plain), photos, eps=0.15, level="pgd")["per_class"] == results["per_class"]
    half = load_model(plain).to(torch.bfloat16)
    assert evaluate_robustness(half, photos, level="pgd")["clean_accuracy"] == 1 and half.dtype == torch.bfloat16


def test_several_models_form_an_ensemble(run, photos, tmp_path, capsys):
    results = run_evaluate(tmp_path, "--model", run, run, "--dataset", photos, "--max_eval_samples", 6)
    assert len(results["transfer"]["accuracy"]) == 3 and results["num_samples"] == 6 and results["reliable"]
    assert "source model" in capsys.readouterr().out and "source model" in (tmp_path / "report.html").read_text()


def test_capped_sample_count_is_reported(run, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_CPU_FLOPS", 1)
    images = tiny.make_color_dataset(120, seed=3)
    capped = evaluate_robustness(run, images, level="pgd", output_dir=tmp_path)
    assert (capped["num_samples"], capped["num_available"], capped["capped"]) == (100, 120, True)
    assert "capped at 100 of the 120 images" in (tmp_path / "report.html").read_text()
    assert evaluate_robustness(run, images, level="pgd", max_samples=999)["num_samples"] == 120


def test_existing_results_require_overwrite_output_dir(run, photos, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    with pytest.raises(RoliError, match="already holds results"):
        evaluate_robustness(copy, photos, output_dir=copy)
    with pytest.raises(RoliError, match="another model's run"):
        evaluate_robustness(run, photos, output_dir=copy, overwrite_output_dir=True)
    run_evaluate(copy, "--model", copy, "--dataset", photos, "--level", "pgd", "--overwrite_output_dir")
    assert "under PGD-10 at" in (copy / "README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--level best", "--level must be one of pgd, strong, autoattack"),
        ("--eps 8", "Did you mean 8/255"),
        ("--dataset sklearn:digits", "no class '0'"),
        ("--corruptions {tmp}", r"lacks labels\.npy"),
        ("--corruptions", "32 px or more"),
    ],
)
def test_user_error_prints_one_line(run, photos, tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit):
        run_evaluate(tmp_path, "--model", run, "--dataset", photos, *flags.format(tmp=tmp_path).split())
    assert re.match(f"Error: .*{message}", capsys.readouterr().err.splitlines()[-1])


def test_training_images_are_excluded_for_model_object_and_checkpoint(backbone, tmp_path):
    source = tmp_path / "val.parquet"
    tiny.make_color_dataset(30, size=24).to_parquet(source)
    data = load_images(source)
    options = {"train": data["train"], "validation": data["validation"], "image_size": 16, "eps": 2 / 255}
    trainer = tiny.make_trainer(backbone(), tmp_path / "run", **options)
    trainer.train()
    for model in (trainer.model, tmp_path / "run/checkpoint-3"):
        results = evaluate_robustness(model, source, level="pgd")
        assert (results["num_samples"], results["attack_size"], results["eps"]) == (
            len(data["test"]),
            [16, 16],
            2 / 255,
        )


def test_model_flag_replaces_config_file_list(run, photos, tmp_path):
    (tmp_path / "run.yaml").write_text(f"model: [absent, absent]\ndataset: {photos}\nlevel: pgd")
    assert run_evaluate(tmp_path, "--config", tmp_path / "run.yaml", "--model", run)["transfer"] is None
