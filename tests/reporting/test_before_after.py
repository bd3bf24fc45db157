import csv
import json
import shutil

import pytest

from hf_roli import evaluate_robustness
from hf_roli.cli.main import main
from tests import tiny
from tests.evaluation.models import Linear

ROWS = Linear(3).sample(60)


def build_model(noise):
    model = Linear(3)
    model.weight.data += noise * Linear(3, seed=1).weight.data
    model.labels = ["<b>x</b>", "=1+1", "$a_$"]
    return model


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluations")
    for name, noise, rows in (("audit", 0, ROWS), ("<after>", 0.7, ROWS[:9:-1])):
        evaluate_robustness(build_model(noise), rows, output_dir=directory / name, bf16=False)
    return directory


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_two_evaluations_are_paired_on_their_common_images(directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["report", str(directory / "audit"), str(directory / "<after>")])
    output, rows = tmp_path / "runs/<after>-comparison-1", ROWS[:9:-1]
    before, after = (build_model(noise).is_robust(rows, "linf", 8 / 255) for noise in (0, 0.7))
    was_correct, is_correct = (build_model(noise).is_robust(rows, "linf", 0) for noise in (0, 0.7))
    headline = f"Robust accuracy went from {before.double().mean():.1%} to {after.double().mean():.1%}"
    assert capsys.readouterr().out.startswith(headline)
    worse = ((before & ~after) | (was_correct & ~is_correct)).nonzero().flatten().tolist()
    assert [row["image"] for row in read_csv(output / "regressions.csv")] == [f"row {index}" for index in worse] != []
    changes = {row["label"]: row for row in read_csv(output / "class_changes.csv")}
    in_class = [label == 1 for _, label in rows]
    assert float(changes["'=1+1"]["robust_before"]) == before[in_class].double().mean()
    assert float(changes["'=1+1"]["robust_after"]) == after[in_class].double().mean()
    page = (output / "report.html").read_text(encoding="utf-8")
    assert headline in page and "McNemar" in page and "50 of its 60 images are paired" in page
    assert "<b>" not in page and "<after>" not in page and str(directory) not in page
    assert [file.name for file in (output / "plots").iterdir()] == ["budget.png"]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("results.json", lambda results: results | {"eps": 0.1}, "threat models differ"),
        ("results.json", lambda results: results | {"attack_size": [4, 4]}, "attacked size"),
        ("samples.json", lambda samples: [samples[0] | {"digest": "other"}, *samples[1:]], "images differ"),
    ],
)
def test_other_conditions_are_not_paired(directory, tmp_path, capsys, file, change, message):
    other = shutil.copytree(directory / "<after>", tmp_path / "other")
    (other / file).write_text(json.dumps(change(json.loads((other / file).read_text()))))
    argv = ["report", str(directory / "audit"), str(other), "--output_dir", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
    main([*argv, "--paired", "false"])
    assert "McNemar" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_results_of_format_1_are_listed_without_pairing(directory, tmp_path, log):
    stored = tiny.ROOT / "tests/runs/format_1/run"
    main(["report", str(directory / "audit"), str(stored), "--output_dir", str(tmp_path)])
    assert "has no per-image results" in log.text and len(read_csv(tmp_path / "table.csv")) == 2
