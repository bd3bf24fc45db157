import csv
import json
import re
import shutil
from dataclasses import replace

import pytest
from datasets import ClassLabel
from PIL import Image

from hf_roli.cli.main import main
from hf_roli.reporting import comparison_plots, report
from hf_roli.reporting.figures import create_eps_axes
from hf_roli.reporting.groups import group_by_seed
from hf_roli.reporting.transfer import compute_transfer_points
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.pages import write_comparison
from tests import tiny

NAMES = ["<b>x</b>", "=1+1", "$a_$"]


@pytest.fixture(scope="module")
def run(backbone, tmp_path_factory):
    images = tiny.make_color_dataset().cast_column("label", ClassLabel(names=NAMES))
    directory = tmp_path_factory.mktemp("run")
    trainer = tiny.make_trainer(backbone(), directory, "linear", "roli", train=images, validation=images, max_steps=6)
    trainer.train()
    trainer.save_model()
    trainer.evaluate_robustness(images, eps=0.2)
    return directory


def copy_run(run, directory, clean, robust, method="linear", **settings):
    shutil.copytree(run, directory)
    results, config = (json.loads((directory / name).read_text()) for name in ("results.json", "roli_config.json"))
    (directory / "results.json").write_text(json.dumps(results | {"clean_accuracy": clean, "robust_accuracy": robust}))
    changed = config | {"method": method, "training": config["training"] | settings}
    (directory / "roli_config.json").write_text(json.dumps(changed))
    return directory


def test_report_is_self_contained_and_has_every_section_in_order(run):
    page = (run / "report.html").read_text(encoding="utf-8")
    sections = [
        "Robust accuracy",
        "against eps<",
        ">Training<",
        "per class",
        "Adversarial examples",
        "Input gradients",
        "Gradient masking checks",
        "Settings",
    ]
    assert sorted(sections, key=page.index) == sections
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"} and str(run.parent) not in page
    assert "<b>" not in page and "<figcaption>&lt;b&gt;x&lt;/b&gt;" in page
    plots = {file.stem: Image.open(file).format for file in (run / "plots").iterdir()}
    assert plots == dict.fromkeys(("budget", "accuracy", "loss", "examples", "gradients"), "PNG")
    stored = RunDirectory(run).read_run()
    assert [step for step, _ in stored.get_training_loss_curve()] == [0, 3, 6]
    assert not stored.gradients["before"].equal(stored.gradients["after"])
    assert (stored.examples["attacked"].int() - stored.examples["images"]).abs().max() == 51


def test_report_plots_candidates_and_names_the_validation_attack(run, tmp_path, monkeypatch):
    settings = {"min_clean_accuracy": 0.75, "selected_step": 6, "validation_attack": "<attack>"}
    stored, plots = RunDirectory(copy_run(run, tmp_path / "floor", 0.8, 0.4, **settings)).read_run(), []
    stored = replace(stored, results=None)
    monkeypatch.setattr(report, "render_plot", lambda axes: plots.append(axes) or b"png")
    page, files = report.render_report(stored)
    assert "candidates" in files and "Robust accuracy is under &lt;attack&gt;" in page
    candidates, floor, selected = (line.get_xydata().tolist() for line in plots[-1].lines)
    entries = [entry for entry in stored.history if "eval_robust_accuracy" in entry]
    assert candidates == [[entry["eval_clean_accuracy"], entry["eval_robust_accuracy"]] for entry in entries]
    assert floor[0][0] == 0.75 and selected == candidates[-1:]


def test_comparison_averages_seeds_and_escapes_run_names(run, tmp_path):
    directories = [
        copy_run(run, tmp_path / f"_$a_$-seed{n}", 0.8, value, seed=n) for n, value in enumerate((0.2, 0.3, 0.7))
    ]
    main(
        [
            "report",
            *map(str, [*directories, copy_run(run, tmp_path / "=<i>", 0.5, 0.1)]),
            "--output_dir",
            f"{tmp_path}/all",
        ]
    )
    table, page = ((tmp_path / "all" / name).read_text() for name in ("table.md", "report.html"))
    assert "| 40.0 (20.0 to 70.0) (seen in training) |" in table and r"| =\<i\> | 10.0 " in table
    assert "<i>" not in page and "not all accuracies" not in page
    for name, column, cell in (("table.csv", "run", "'=<i>"), ("per_class.csv", "label", "'=1+1")):
        with (tmp_path / "all" / name).open(encoding="utf-8-sig") as file:
            assert cell in [row[column] for row in csv.DictReader(file)]
    assert len(list((tmp_path / "all/plots").iterdir())) == 5


def test_constant_classifier_and_weak_attack_are_flagged(run, tmp_path):
    results = json.loads((copy_run(run, tmp_path / "constant", 1 / 3, 1 / 3) / "results.json").read_text())
    for row, correct in zip(results["per_class"], (8, 0, 0), strict=True):
        row["num_correct"] = correct
    (tmp_path / "constant/results.json").write_text(json.dumps(results | {"level": "pgd"}))
    main(["report", str(tmp_path / "constant"), "--output_dir", str(tmp_path / "all")])
    page = (tmp_path / "all/report.html").read_text()
    assert "correct on one class only" in page and "PGD alone overstates" in page


def test_transfer_pairs_every_probe_with_every_full_setting(run, tmp_path):
    runs = {}
    for method, rate, clean, robust in (("full", 1, 0.8, 0.4), ("linear", 1, 0.6, 0.1), ("linear", 2, 0.4, 0.2)):
        for objective, accuracies in (("clean", (clean, 0.01)), ("madry", (0.02, robust))):
            name = f"{method}{rate}{objective}"
            runs[name] = RunDirectory(
                copy_run(run, tmp_path / name, *accuracies, method, objective=objective, learning_rate=rate)
            ).read_run()
    (points,) = compute_transfer_points(group_by_seed(runs)).values()
    assert points == [pytest.approx((-0.25, -0.75)), pytest.approx((-0.5, -0.5))]


def test_comparison_rejects_a_run_as_output_and_an_empty_input(run, tmp_path, capsys):
    for argv, message in (
        ([run, "--output_dir", run], "holds a run"),
        ([tmp_path, "--output_dir", tmp_path], "no saved run"),
    ):
        with pytest.raises(SystemExit):
            main(["report", *map(str, argv)])
        assert message in capsys.readouterr().err


def test_runs_under_different_norms_are_labelled_in_every_table_and_plot(run, tmp_path, monkeypatch):
    directories = {}
    for norm in ("l1", "patch"):
        directories[norm] = directory = copy_run(run, tmp_path / norm, 0.9, 0.5)
        results, config = (json.loads((directory / name).read_text()) for name in ("results.json", "roli_config.json"))
        (directory / "results.json").write_text(json.dumps(results | {"norm": norm}))
        (directory / "roli_config.json").write_text(json.dumps(config | {"threat": {"norm": norm, "eps": 0.1}}))
    legends = {}

    def record_legend(axes, columns, entries):
        legends[axes.get_ylabel()] = [label for _, label in entries]
        return b"undrawn"

    monkeypatch.setattr(comparison_plots, "render_plot", record_legend)
    assert write_comparison(directories, tmp_path / "out", paired=None) is None
    assert legends["robust accuracy"] == ["l1 at L1 0.2", "patch at patch 20%"]
    assert legends["robust validation accuracy"] == ["l1 at L1 0.1", "patch at patch 10%"]
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "not all accuracies are comparable" in page and "patch 20% (7 x 7 px) at 16 x 16 px" in page
    assert "L-inf" not in page
    labels = [create_eps_axes(RunDirectory(path).read_run().results).get_xlabel() for path in directories.values()]
    assert labels == ["L1 eps", "patch area (% of the image)"]
