"""Interrupted runs, exhausted resources and non-finite losses."""

import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import time
import uuid

import pytest
import torch
from torch.multiprocessing.spawn import ProcessException
from transformers import Trainer

from hf_roli import AdversarialTrainer, RoliError, load
from hf_roli.cli import parse_train_flags
from hf_roli.cli.main import main
from hf_roli.evaluation import evaluator
from hf_roli.runs import saving
from hf_roli.runs.directory import RunDirectory
from hf_roli.trainer.context import TrainingContext
from hf_roli.trainer.head_init import probe, roli
from tests import tiny

SHORT = "--attack_steps 1 --max_steps 7 --per_device_train_batch_size 12 --level pgd --bf16 false"


@pytest.fixture(scope="module")
def command(backbone, photos):
    return f"train --model {backbone()} --dataset {photos} {SHORT} --recipe paper --disable_tqdm true".split()


@pytest.fixture(scope="module")
def uninterrupted(command, tmp_path_factory):
    main([*command, "--output_dir", str(directory := tmp_path_factory.mktemp("uninterrupted"))])
    return directory


def interrupt_command(monkeypatch, argv, owner, name, call):
    """Stop the command at the start of that call."""
    original, calls = getattr(owner, name), []

    def raise_on_call(*args, **kwargs):
        calls.append(name)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(owner, name, raise_on_call)
        main(argv)


def read_outcome(directory):
    results = json.loads((directory / "results.json").read_text())
    files = sorted(path.name for path in directory.iterdir())
    return next(directory.glob("*model.safetensors")).read_bytes(), results["per_image"], files


@pytest.mark.parametrize(
    ("owner", "name", "call", "repeated"),
    [
        (probe, "_set_head_gradients", 5, 4 + 7),
        (AdversarialTrainer, "compute_loss", 1, 7),
        (AdversarialTrainer, "compute_loss", 5, 4),
        (Trainer, "_save_rng_state", 2, 4),
        (RunDirectory, "rotate_checkpoints", 3, 0),
        (saving, "compute_reference_logits", 5, 0),
        (RunDirectory, "write_pages", 1, 0),
        (evaluator, "compute_accuracy_curve", 1, 0),
    ],
)
def test_repeating_a_command_resumes_it(command, uninterrupted, tmp_path, monkeypatch, owner, name, call, repeated):
    argv, steps = [*command, "--output_dir", str(tmp_path)], []
    interrupt_command(monkeypatch, argv, owner, name, call)
    prepare = TrainingContext.prepare_batch
    monkeypatch.setattr(TrainingContext, "prepare_batch", lambda *args: steps.append(1) or prepare(*args))
    main(argv)
    assert read_outcome(tmp_path) == read_outcome(uninterrupted) and len(steps) == repeated


def test_twenty_kills_at_random_moments_lose_nothing(command, tmp_path):
    def run(directory, seconds=None):
        """Whether it was killed."""
        argv = [*command, "--recipe", "auto", "--probe_steps", "7", "--output_dir", str(directory)]
        (process := multiprocessing.get_context("fork").Process(target=main, args=(argv,))).start()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode != 0

    start = time.monotonic()
    run(uninterrupted := tmp_path / "uninterrupted")
    duration, rng, kills = time.monotonic() - start, random.Random(0), 0
    while kills < 20:
        directory = tmp_path / str(uuid.uuid4())
        while not RunDirectory(directory).has_finished:
            kills += run(directory, rng.uniform(0, duration) if kills < 20 else None)
        assert read_outcome(directory)[:2] == read_outcome(uninterrupted)[:2]


def test_an_unfinished_directory_is_resumed_only_with_the_same_inputs(command, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    argv = [*command, "--dataset", str(shutil.copytree(photos, tmp_path / "photos"))]
    interrupt_command(monkeypatch, argv, AdversarialTrainer, "compute_loss", 5)

    def get_error(*more):
        with pytest.raises(SystemExit):
            main([*argv, "--output_dir", "runs/vit-lora-1", *more])
        return capsys.readouterr().err.splitlines()[-1]

    assert re.search("--seed was 42 and is now 1, --eps was 0.0313", get_error("--eps", "4/255", "--seed", "1"))
    (tmp_path / "photos/red/2.png").rename(tmp_path / "2.png")
    assert "images or labels of --dataset have changed" in get_error()
    (tmp_path / "2.png").rename(tmp_path / "photos/red/2.png")
    with monkeypatch.context() as patch:
        patch.setattr("hf_roli.runs.resume_state.ResumeState.is_running", True)
        assert "Another process" in get_error()
    monkeypatch.delattr(roli, "train_linear_probe")
    main(argv)
    assert [path.name for path in (tmp_path / "runs").glob("[!.]*")] == ["vit-lora-1"]


def test_commands_that_start_together_get_directories_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context = multiprocessing.get_context("fork")
    (tmp_path / "vit").mkdir()
    chosen, both = context.SimpleQueue(), context.Barrier(2)

    def start():
        _flags, args = parse_train_flags(["--model", "vit"])
        chosen.put(args.output_dir)
        both.wait(60)

    processes = [context.Process(target=start) for _ in range(2)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert [process.exitcode for process in processes] == [0, 0] and chosen.get() != chosen.get()


def test_an_earlier_runs_checkpoints_and_a_users_own_files_are_kept(backbone, tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    with pytest.raises(RoliError, match="holds checkpoint-500 from an earlier run"):
        tiny.make_trainer(backbone(), tmp_path).train()
    assert (tmp_path / "checkpoint-500").exists()
    (tmp_path / "README.md").touch()
    with pytest.raises(RoliError, match=r"README\.md of its own, .* Choose another --output_dir\.$"):
        tiny.make_trainer(backbone(), tmp_path).train()


def test_one_class_to_train_on_is_get_error(backbone, tmp_path):
    with pytest.raises(RoliError, match="one class, green"):
        tiny.make_trainer(backbone(), tmp_path, train=tiny.make_color_dataset().filter(lambda row: row["label"] == 1))


def test_two_processes_continue_after_a_kill(command, backbone, tmp_path):
    command = [*command, "--model", backbone("resnet"), "--method", "full"]
    save = Trainer._save_rng_state

    def save_or_kill(trainer, *args):
        if trainer.state.global_step == 4 and trainer.args.process_index == 1:
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        save(trainer, *args)

    def run():
        if not (tmp_path / "a").exists():
            main([*map(str, command), "--output_dir", f"{tmp_path}/a"])
            Trainer._save_rng_state = save_or_kill
        main([*map(str, command), "--output_dir", f"{tmp_path}/b"])

    # The other process may be the first to be reported, with its lost connection.
    with pytest.raises(ProcessException, match=r"SIGKILL|Connection"):
        tiny.run_in_two_processes(run)
    assert (tmp_path / "killed").exists()
    assert [path.name for path in (tmp_path / "b").glob("checkpoint-*")] == ["checkpoint-2"]
    tiny.run_in_two_processes(run)
    assert read_outcome(tmp_path / "b") == read_outcome(tmp_path / "a")


@pytest.mark.parametrize("size_limit", [2_000, 25_000])
def test_a_full_disk_leaves_the_last_good_checkpoint(command, uninterrupted, tmp_path, monkeypatch, capsys, size_limit):
    argv = [*command, "--output_dir", str(tmp_path)]
    save, limits = Trainer._save_checkpoint, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_with_size_limit(trainer, *args):
        """The system refuses to let a file grow, as on a full disk."""
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (size_limit if trainer.state.global_step > 3 else limits[0], limits[1])
        )
        try:
            save(trainer, *args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "_save_checkpoint", save_with_size_limit)
        main(argv)
    assert "the disk is full" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == [".unfinished", "checkpoint-3"]
    assert load(tmp_path / "checkpoint-3").labels == tiny.LABELS
    main(argv)
    assert read_outcome(tmp_path) == read_outcome(uninterrupted)


@pytest.mark.parametrize(
    ("owner", "name", "flag"),
    [(AdversarialTrainer, "compute_loss", "train_batch_size"), (evaluator, "classify_clean_images", "eval_batch_size")],
)
def test_running_out_of_memory_names_the_flag(command, tmp_path, monkeypatch, capsys, owner, name, flag):
    argv = [*command, "--output_dir", str(tmp_path)]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(owner, name, lambda *_, **__: torch.empty(2**50))
        main(argv)
    assert f"out of memory. Lower --per_device_{flag}" in capsys.readouterr().err
    main([*argv, f"--per_device_{flag}", "6"])
    assert (tmp_path / "results.json").exists()


def test_a_loss_that_is_not_finite_stops_the_run_with_its_cause(backbone, tmp_path):
    with pytest.raises(RoliError, match=r"not finite after step \d.*Lower --learning_rate from 1e\+30"):
        tiny.make_trainer(backbone(), tmp_path, "full", learning_rate=1e30, warmup_steps=0).train()
    for head_init in (None, "roli"):
        trainer = tiny.make_trainer(backbone(), tmp_path, "linear", head_init)
        trainer.model.vit.embeddings.cls_token.data[0, 0, 0] = torch.nan
        with pytest.raises(RoliError, match=r"frozen weight .*cls_token contains NaN"):
            trainer.train()
    assert not list(tmp_path.rglob("*.safetensors"))
