"""A command replaces and deletes only the files that it wrote."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from transformers import TimmWrapperConfig

from hf_roli import RoliError, load
from hf_roli.cli.main import main
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.file_record import RECORD_FILE, FileRecord
from tests import tiny

SHORT = "--max_steps 1 --attack_steps 1 --max_eval_samples 3 --bf16 false --disable_tqdm true"
RELEASED_PLOTS = (
    "budget",
    "accuracy",
    "loss",
    "examples",
    "gradients",
    "time",
    "parameters",
    "validation",
    "validation-time",
)


@pytest.fixture(scope="module")
def run(backbone, photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    main(f"train --model {backbone()} --dataset {photos} --output_dir {directory} --level pgd {SHORT}".split())
    return directory


@pytest.fixture
def commands(backbone, photos, run, tmp_path):
    (tmp_path / "sweep.yaml").write_text(f"flags: {{model: {backbone()}, dataset: {photos}}}")
    return {
        "train": f"train --model {backbone()} --dataset {photos} --level pgd {SHORT}",
        "pretrain": f"pretrain --model {backbone()} --dataset {photos} {SHORT}",
        "evaluate": f"evaluate --model {run} --dataset {photos} --level pgd --max_eval_samples 3",
        "export": f"export --model {run}",
        "import-checkpoint": f"import-checkpoint {tmp_path}/absent.pth --source ares",
        "report": f"report {run}",
        "sweep": f"sweep --config {tmp_path}/sweep.yaml",
    }


def read_tree(directory):
    files = (file for file in directory.rglob("*") if file.is_file() and ".locks" not in file.parts)
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def write_user_file(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine")


def get_error(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, "plots/loss.png") for command in ("train", "pretrain", "evaluate", "export", "report", "sweep")),
        *((command, "config.json") for command in ("train", "export", "import-checkpoint")),
        *(("report", "table.csv"), ("sweep", "trials.csv"), ("sweep", "sweep.db"), ("train", "plots")),
        *(("evaluate", "results.json"), ("evaluate", "predictions.csv"), ("evaluate", "adversarial/0.png")),
        ("train", "checkpoint-500/trainer_state.json"),
    ],
)
def test_foreign_file_is_refused_before_any_work(commands, tmp_path, capsys, command, name):
    write_user_file(tmp_path / "out" / name)
    for flag in ("",) if command in ("report", "sweep") else ("", "--overwrite_output_dir"):
        assert name.partition("/")[0] in get_error(f"{commands[command]} --output_dir {tmp_path}/out {flag}", capsys)
        assert read_tree(tmp_path / "out") == {name: b"mine"}


def test_refusal_lists_everything_that_overwrite_removes(commands, run, tmp_path, capsys):
    directory = shutil.copytree(run, tmp_path / "out")
    own = {name.partition("/")[0] if name.startswith("checkpoint") else name for name in read_tree(directory)}
    assert "checkpoint-1" in own
    for name in ("notes.txt", "plots/confusion.png", "table.csv"):
        write_user_file(directory / name)
    command = f"{commands['train']} --method full --output_dir {directory}"
    listed = get_error(command, capsys).partition("to remove ")[2].removesuffix(".").split(", ")
    assert set(listed) == own - {RECORD_FILE}
    main([*command.split(), "--overwrite_output_dir"])
    files = read_tree(directory)
    assert {name for name in files if files[name] == b"mine"} == {"notes.txt", "plots/confusion.png", "table.csv"}
    assert "adapter_config.json" not in files and not any("backup" in name for name in files)


def test_edited_files_survive_evaluation_and_overwriting(commands, run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "out")
    for name in ("README.md", "plots/loss.png"):
        write_user_file(directory / name)
    evaluate = commands["evaluate"].replace(str(run), str(directory))
    main(f"{evaluate} --output_dir {directory} --overwrite_output_dir".split())
    assert {name for name, data in read_tree(directory).items() if data == b"mine"} == {
        *("README.md", "plots/loss.backup-1.png")
    }
    # The edited card describes other weights.
    main(f"{commands['train']} --output_dir {directory} --overwrite_output_dir".split())
    assert (directory / "README.backup-1.md").read_text() == "mine" != (directory / "README.md").read_text()


def test_file_that_appears_during_training_does_not_prevent_saving(backbone, tmp_path):
    trainer = tiny.make_trainer(backbone(), tmp_path, max_steps=1)
    trainer.train()
    write_user_file(tmp_path / "preprocessor_config.json")
    trainer.save_model()
    assert load(tmp_path).labels == tiny.LABELS
    assert (tmp_path / "preprocessor_config.backup-1.json").read_text() == "mine"
    write_user_file(tmp_path / "README.md")
    trainer.save_model()
    assert (tmp_path / "README.md").read_text() == "mine"


def test_new_results_delete_only_the_recorded_adversarial_images(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.write_results({}, {}, {"adversarial/0.png": b"0", "adversarial/1.png": b"1", "predictions.csv": ""})
    with pytest.raises(RoliError, match=r"remove results.json, predictions.csv, adversarial/ \(2 files\)"):
        directory.check_results_writable(None)
    write_user_file(tmp_path / "adversarial/2.png")
    directory.write_results({}, {}, {"adversarial/1.png": b"1"})
    assert read_tree(tmp_path).keys() == {RECORD_FILE, "results.json", "adversarial/1.png", "adversarial/2.png"}


def test_record_is_true_after_a_kill_at_every_file_operation(tmp_path, monkeypatch):
    for fatal_call in count(1):
        directory, calls = RunDirectory(tmp_path / str(fatal_call), overwrite=True), count(1)
        directory.write_files({"roli_config.json": "old", "adapter_config.json": "old", "plots/loss.png": "old"})

        def fail_on_call(original, calls=calls, fatal_call=fatal_call):
            def call(*args, **kwargs):
                if next(calls) >= fatal_call:
                    raise KeyboardInterrupt
                return original(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, fail_on_call(getattr(Path, name)))
            try:
                with directory.replace_model() as staging:
                    for name in ("roli_config.json", "config.json", "model.safetensors"):
                        (staging / name).write_text("new")
            except KeyboardInterrupt:
                pass
            else:
                break
        files = {name: data for name, data in read_tree(directory.path).items() if not name.startswith(".")}
        assert all(map(FileRecord(directory.path).is_unchanged, files))
        assert not directory.has_model or (len(files), len(set(files.values()))) == (3, 1)
    assert fatal_call > 8


def test_record_cannot_name_a_file_outside_its_directory(tmp_path):
    RunDirectory(tmp_path).write_files({"outside.txt": "mine"})
    digests = json.loads((tmp_path / RECORD_FILE).read_text())["files"]["outside.txt"]
    (tmp_path / "run").mkdir()
    record = {"files": {"../outside.txt": digests, str(tmp_path / "outside.txt"): digests}}
    (tmp_path / "run" / RECORD_FILE).write_text(json.dumps(record))
    with RunDirectory(tmp_path / "run").replace_model():
        pass
    assert (tmp_path / "outside.txt").read_text() == "mine"


@pytest.mark.parametrize("command", ["train", "evaluate", "export", "report"])
def test_directory_without_a_record_is_overwritten(commands, run, tmp_path, command):
    directory = tmp_path / "out"
    argv = f"{commands[command]} --output_dir {directory}".split()
    shutil.copytree(run, directory) if command == "train" else main(argv)
    # Releases without a record wrote none of these.
    for name in FileRecord(directory).list_recorded():
        if name in ("predictions.csv", "samples.json") or (
            name.startswith("plots/") and Path(name).stem not in RELEASED_PLOTS
        ):
            (directory / name).unlink()
    (directory / RECORD_FILE).unlink()
    write_user_file(directory / "plots/confusion.png")
    main(argv + ["--overwrite_output_dir"] * (command != "report"))
    assert set(FileRecord(directory).list_recorded()) == {
        name for name in read_tree(directory) if not name.startswith((".", "checkpoint-", "plots/confusion.png"))
    }


def test_card_without_a_record_is_edited_if_newer_than_the_report(run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "out")
    (directory / RECORD_FILE).unlink()
    assert not RunDirectory(directory).has_edited_card
    os.utime(directory / "README.md", (0, (directory / "report.html").stat().st_mtime + 60))
    assert RunDirectory(directory).has_edited_card


def test_imported_checkpoint_without_a_record_is_recognized(tmp_path):
    preprocessing = dict.fromkeys(("input_size", "interpolation", "crop_pct", "mean", "std"), 1)
    TimmWrapperConfig(pretrained_cfg=preprocessing).save_pretrained(tmp_path)
    assert FileRecord(tmp_path).list_recorded() == ["config.json"]
    TimmWrapperConfig(pretrained_cfg=preprocessing | {"classifier": "fc"}).save_pretrained(tmp_path)
    assert FileRecord(tmp_path).list_recorded() == []
