import csv
import json
import multiprocessing
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import yaml

from hf_roli import RoliError
from hf_roli.cli.main import main
from hf_roli.pipelines import training
from hf_roli.pipelines.parsing import read_yaml
from hf_roli.runs.directory import RunDirectory
from hf_roli.sweeps.plan import build_plan, validate_plan
from hf_roli.sweeps.worker import SweepWorker
from hf_roli.trainer.callbacks.collapse import CollapseGuardCallback
from hf_roli.trainer.head_init import roli
from tests import tiny


def make_plan(overrides=None, **document):
    return build_plan(yaml.load(yaml.safe_dump(document, sort_keys=False), yaml.BaseLoader), overrides or {})


def read_trials(directory):
    with (directory / "trials.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@dataclass
class FakeJob:
    """Replaces training: a run's score is its seed. The process is killed in run number `kill_at`."""

    log: Path
    kill_at: int | None = None

    def __call__(self, flags, callbacks, *, finalize):
        if finalize:
            shutil.copytree(tiny.ROOT / "tests/runs/format_2/run", flags["output_dir"])
            Path(flags["output_dir"], "report.html").touch()
            return
        with self.log.open("a") as log:
            print(flags["seed"], file=log)
        if len(self.log.read_text().split()) == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        args = SimpleNamespace(metric_for_best_model="score", greater_is_better=True, load_best_model_at_end=False)
        metrics = {"eval_score": flags["seed"], "eval_num_samples": 1, "step": 2}
        for event, step in (("on_evaluate", 1), ("on_train_end", 2)):
            state = SimpleNamespace(global_step=step, max_steps=2, log_history=[metrics])
            for callback in callbacks:
                getattr(callback, event)(args, state, None, metrics=metrics)


@pytest.fixture
def run_with_job(tmp_path, monkeypatch):
    def run(plan, job, **options):
        monkeypatch.setattr(training, "configure_job", lambda command, values: [values])
        monkeypatch.setattr(training, "run_training", job)
        SweepWorker(plan, tmp_path).run(**options)

    return run


@pytest.fixture
def run_sweep(backbone, photos, tmp_path):
    def run(*arguments, **document):
        flags = {"model": str(backbone()), "dataset": str(photos), "max_steps": 2, "level": "pgd", "bf16": False}
        flags |= {"attack_steps": 1, "max_eval_samples": 3}
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"flags": flags, **document}, sort_keys=False))
        main(["sweep", "--config", str(tmp_path / "sweep.yaml"), "--output_dir", str(tmp_path / "out"), *arguments])
        return read_trials(tmp_path / "out")

    return run


def test_cells_share_probe_cache_continue_after_failure_and_test_only_best_trial(run_sweep, tmp_path, monkeypatch):
    fits, fit_logistic_regression = [], roli.fit_logistic_regression
    monkeypatch.setattr(roli, "fit_logistic_regression", lambda *args: fits.append(fit_logistic_regression(*args)))
    document = {"compare": {"method": ["lora", "bias"]}, "search": {"learning_rate": ["1e30", "1e-3", "2e-3"]}}
    rows = run_sweep("--metric_for_best_model", "loss", "--warmup_steps=0", **document)
    assert [row["state"] for row in rows] == ["fail", "complete", "complete"] * 2
    assert "Lower --learning_rate" in rows[0]["error"] and len(fits) == 1
    for cell in ("lora", "bias"):
        (tested,) = (tmp_path / "out" / cell).glob("*/results.json")
        best = max(
            (row for row in rows if row["cell"] == cell and row["validation"]), key=lambda r: float(r["validation"])
        )
        assert tested.parent.name.startswith(f"learning_rate={best['learning_rate']}")
    assert "| bias |" in (tmp_path / "out/table.md").read_text()

    monkeypatch.delattr(training, "run_training")
    assert run_sweep("--metric_for_best_model", "loss", "--warmup_steps=0", **document) == rows
    with pytest.raises(SystemExit):
        run_sweep("--eps", "1/255", **document)


def test_best_trial_is_tested_without_a_second_setup(run_sweep, tmp_path, monkeypatch):
    calls, prepare_model = [], training.prepare_model
    monkeypatch.setattr(
        training, "prepare_model", lambda *args, **kwargs: calls.append(1) or prepare_model(*args, **kwargs)
    )
    rows = run_sweep("--metric_for_best_model", "loss", search={"learning_rate": ["1e-2", "1e-9"]})
    (tested,) = (tmp_path / "out/search").glob("*/results.json")
    assert float(rows[0]["validation"]) > float(rows[1]["validation"]) and "=1e-2" in tested.parent.name
    assert len(calls) == 2 and RunDirectory(tested.parent).has_finished


def test_backbone_is_pretrained_once_and_probe_cache_preserves_weights(run_sweep, backbone, photos, tmp_path):
    pretrained = {"model": {"model": str(backbone()), "task": "rotation", "max_steps": 1}}
    run_sweep(compare={"start": {"rotation": pretrained}, "method": ["lora", "full"]})
    (pretrained_directory,) = (tmp_path / "out/backbones").iterdir()
    flags = f"--model {pretrained_directory} --dataset {photos} --max_steps 2 --level pgd --bf16 false --method full"
    flags += " --attack_steps 1 --max_eval_samples 3"
    main(f"train {flags} --output_dir {tmp_path}/alone".split())
    assert len(list((tmp_path / "out/probes").glob("*.pt"))) == 1
    shared, alone = (tmp_path / name / "model.safetensors" for name in ("out/rotation_full", "alone"))
    assert shared.read_bytes() == alone.read_bytes()


def test_pretraining_can_be_searched(backbone, photos, tmp_path):
    flags = {"model": str(backbone()), "dataset": [str(photos)], "max_steps": 1, "task": "rotation"}
    SweepWorker(make_plan(command="pretrain", flags=flags, search={"attack_steps": [1, 2]}), tmp_path).run()
    assert len(list(tmp_path.glob("search/*/model.safetensors"))) == 1
    assert "PGD-10 on the rotation task" in (tmp_path / "table.csv").read_text()


@pytest.mark.parametrize(
    "search", [{"search": {"seed": list(range(8))}}, {"trials": 8, "search": {"seed": {"low": 0, "high": 10**6}}}]
)
def test_killed_and_parallel_workers_repeat_no_finished_trial(run_with_job, tmp_path, search):
    def create_worker(kill_at=None):
        job = FakeJob(tmp_path / "log", kill_at)
        return multiprocessing.get_context("fork").Process(
            target=lambda: run_with_job(make_plan(**search, prune=False), job)
        )

    (killed := create_worker(kill_at=4)).start()
    killed.join()
    workers = [create_worker(), create_worker()]
    for step in ("start", "join"):
        for worker in workers:
            getattr(worker, step)()
    started = (tmp_path / "log").read_text().split()
    assert (killed.exitcode, [worker.exitcode for worker in workers]) == (-9, [0, 0])
    assert len(started) == 9 and [seed for seed in set(started) if started.count(seed) > 1] == [started[3]]
    assert [row["state"] for row in read_trials(tmp_path)] == ["complete"] * 8


def test_low_scoring_trial_is_pruned(run_with_job, tmp_path):
    run_with_job(make_plan(search={"seed": [5, 6, 7, 1, 8]}), FakeJob(tmp_path / "log"))
    assert [row["state"] for row in read_trials(tmp_path)] == ["complete"] * 3 + ["pruned", "complete"]


def test_retry_failed_reruns_failed_trials_once(run_with_job, tmp_path):
    def raise_error(*_, **__):
        raise OSError("no network")

    with pytest.raises(RoliError, match="2 of 2 trials failed"):
        run_with_job(make_plan(search={"seed": [1, 2]}), raise_error)
    for _ in range(2):
        corrected = make_plan({"model": "another"}, search={"seed": [1, 2]})
        run_with_job(corrected, FakeJob(tmp_path / "log"), retry_failed=True)
    assert [row["state"] for row in read_trials(tmp_path)] == ["complete", "complete"]


def test_trial_that_failed_after_checkpoint_is_retried_with_other_flags(run_sweep, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(CollapseGuardCallback, "on_train_end", lambda *_, **__: 1 / 0)
        run_sweep()
    assert [row["state"] for row in run_sweep("--max_steps", "3", "--retry_failed")] == ["complete"]


def test_compared_option_is_not_searched_and_range_has_option_type():
    (cell,) = make_plan(compare={"learning_rate": [0.1]}, search="paper").cells
    assert cell.options["recipe"] == "paper" and list(cell.search_space) == ["weight_decay"]
    (cell,) = make_plan(trials=1, search={name: {"low": 0, "high": 1} for name in ("eps_ramp", "seed")}).cells
    assert [type(values.low) for values in cell.search_space.values()] == [float, int]
    with pytest.raises(RoliError, match="conflicts with a named group"):
        make_plan({"model": "mine"}, compare={"start": {"robust": {"model": "theirs"}}})


def test_directory_names_and_stored_settings_match_the_released_format(run_with_job, tmp_path):
    flags = {"model": "vit", "level": "pgd", "hub_strategy": "end", "log_on_each_node": False, "run_name": "first"}
    run_with_job(make_plan(flags=flags, search={"seed": [1]}), FakeJob(tmp_path / "log"))
    assert (tmp_path / "search/seed=1-13ce5d2e/report.html").exists()
    study = optuna.load_study(study_name="search", storage=f"sqlite:///{tmp_path}/sweep.db")
    assert study.user_attrs == {"settings": {"command": "train", "model": "vit", "level": "pgd", "seed": ["1"]}}
    assert study.trials[0].user_attrs == {"choice": {"seed": "1"}, "validation": 1}


def test_paper_grid_values():
    cells = make_plan(compare={"method": ["lora", "linear"], "head_init": ["ranli", "roli"]}, search="paper").cells
    assert [len(cell.list_grid_points()) for cell in cells] == [16, 24, 16, 16]
    assert cells[0].search_space == {
        "learning_rate": ["0.0125", "0.0025", "0.00125", "0.00025"],
        "weight_decay": ["0.01", "0.001", "0.0001", "0"],
    }


@pytest.mark.parametrize("file", sorted((tiny.ROOT / "examples/sweeps").glob("*.yaml")), ids=lambda file: file.stem)
def test_example_sweeps_are_valid(file):
    plan = build_plan(read_yaml(file), {})
    validate_plan(plan)
    assert len({json.dumps(cell.options) for cell in plan.cells}) == len(plan.cells) > 1


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"serch": {}}, "Did you mean search"),
        ({"compare": {"metod": ["lora"]}}, "Did you mean method"),
        ({"compare": {"method": ["lora", "lorax"]}}, "In the sweep's cell lorax: --method must be"),
        ({"compare": {"method": "lora"}}, "must be a list"),
        ({"search": {"eps": ["1/255", "8/255"]}}, "Put it under compare"),
        ({"search": {"learning_rate": {"low": 0.1, "high": 1}}}, "Set trials"),
        ({"search": {"image_size": [16, 32]}}, "Put it under compare"),
        ({"search": {"objective": ["madry", "smoothing"]}}, "Put it under compare"),
        ({"search": {"level": ["pgd", "strong"]}}, "Put it under compare"),
        ({"command": "pretrain", "flags": {}, "search": {"task": ["rotation", "jigsaw"]}}, "Put it under compare"),
        ({"compare": {"probe_cache": ["a", "b"]}}, "sets probe_cache itself"),
        ({"compare": {"seed": ["one"]}}, "--seed has the invalid value 'one'"),
        ({"trials": 2, "search": {"learning_rate": {"min": 0.1}}}, "must be a list, or a range"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_trial(run_sweep, tmp_path, capsys, document, message):
    with pytest.raises(SystemExit):
        run_sweep(**document)
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
