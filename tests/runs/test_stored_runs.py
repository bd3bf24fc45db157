import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_roli import load
from hf_roli.cli import parse_train_flags
from hf_roli.cli.main import main
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.export import export_run
from hf_roli.runs.metadata import RunMetadata
from tests import tiny

# Relative to the expected change. CPU instruction sets differ by about 0.002, and a reset `ramp_start` gives 0.09.
RESUME_TOLERANCE = 0.02


@pytest.fixture(params=["format_1", "format_2"])
def stored(request, tmp_path):
    """A tiny base model and a run with a mid-training checkpoint, written by the release with that format."""
    directory = shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored")
    shutil.copytree(Path(__file__).with_name("format_1") / "base", directory / "base", dirs_exist_ok=True)
    for file in directory.rglob("*_config.json"):
        file.write_text(file.read_text().replace('"BASE"', json.dumps(str(directory / "base"))))
    return directory


def test_stored_run_loads_exports_and_reports(stored, tmp_path):
    export_run(stored / "run", tmp_path / "plain")
    expected = torch.tensor(json.loads((stored / "logits.json").read_text()))
    for directory in (stored / "run", tmp_path / "plain"):
        torch.testing.assert_close(load(directory)(tiny.make_pixels(size=16)), expected, atol=1e-4, rtol=0)
    assert "Robust accuracy 100.0%" in (tmp_path / "plain/README.md").read_text()
    main(["report", str(stored / "run"), "--output_dir", str(tmp_path / "report")])
    assert "| run | 100.0 " in (tmp_path / "report/table.md").read_text()


def test_stored_checkpoint_resumes_with_its_own_rank_and_optimizer(stored, tmp_path):
    checkpoint, method = str(stored / "run/checkpoint-3"), RunMetadata.read(stored / "run").method
    trainer = tiny.make_trainer(
        stored / "base", tmp_path / "resumed", method, "roli", max_steps=6, resume_from_checkpoint=checkpoint
    )
    trainer.train(checkpoint)
    expected = torch.tensor(json.loads((stored / "logits.json").read_text()))
    start, end = load(checkpoint)(tiny.make_pixels(size=16)), trainer.classifier.eval()(tiny.make_pixels(size=16))
    assert (end - expected).norm() < 0.5 * (start - expected).norm()


def resume_unfinished_run(directory, **schedule_state):
    """Resume `unfinished/run`, and return the error of its weights relative to their expected change.

    The release with format 2 was killed in step 5 of this command, during the eps warmup from `ramp_start=0.25`.
    `expected.safetensors` has the weights that the same release reached, both when resumed and when uninterrupted.
    """
    shutil.copytree(Path(__file__).with_name("unfinished"), directory)
    shutil.copytree(Path(__file__).with_name("format_1") / "base", directory / "base")
    for file in (directory / "run").rglob("*.json"):
        text = file.read_text().replace('"BASE"', json.dumps(str(directory / "base")))
        file.write_text(text.replace('"IMAGES"', json.dumps(str(directory / "images"))))
    checkpoint = directory / "run/checkpoint-3"
    if schedule_state:
        metadata = RunMetadata.read(checkpoint)
        metadata.training.update(schedule_state)
        metadata.write(checkpoint)
    initial = flatten_weights(checkpoint / "adapter_model.safetensors")
    main(
        f"train --model {directory}/base --dataset {directory}/images --output_dir {directory}/run --method bias "
        "--eps 0.3 --max_steps 10 --eps_ramp 0.75 --save_strategy steps --save_steps 3 --eval_strategy no "
        "--per_device_train_batch_size 8 --level pgd --bf16 false --disable_tqdm true --use_cpu true".split()
    )
    assert RunDirectory(directory / "run").has_finished
    expected = flatten_weights(directory / "expected.safetensors")
    actual = flatten_weights(directory / "run/adapter_model.safetensors")
    return (actual - expected).norm() / (initial - expected).norm()


def flatten_weights(file):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def test_unfinished_run_resumes_to_the_released_weights(tmp_path):
    assert resume_unfinished_run(tmp_path / "stored") < RESUME_TOLERANCE


def test_resume_tolerance_detects_a_reset_eps_schedule(tmp_path):
    # Also fails if the run restarts from step 0, which would reach the expected weights without the checkpoint.
    assert resume_unfinished_run(tmp_path / "stored", ramp_start=0.0) > 3 * RESUME_TOLERANCE


def test_stored_backbone_is_reported_and_fine_tuned(tmp_path):
    directory = Path(__file__).with_name("pretraining_1")
    trainer = tiny.make_trainer(directory, tmp_path / "run")
    features = trainer.model.eval().vit(tiny.make_pixels(2)).last_hidden_state[:, 0, :4]
    expected = torch.tensor(json.loads((directory / "features.json").read_text()))
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)
    assert trainer.evaluate_robustness(tiny.make_color_dataset(), level="pgd")["num_samples"] == 24
    main(["report", str(directory), "--output_dir", str(tmp_path / "report")])
    assert "PGD-10 on the rotation task" in (tmp_path / "report/table.md").read_text()


@pytest.mark.parametrize("method", ["lora", "vpt"])
def test_training_continues_from_a_saved_adapter(backbone, tmp_path, method):
    first = tiny.make_trainer(backbone(), tmp_path / "first", method, "roli", image_size=48, norm="l2", eps=0.3)
    first.train()
    first.save_model()
    settings = {"train": tiny.make_color_dataset(size=20, seed=1), "learning_rate": 1e-5}
    second = tiny.make_trainer(tmp_path / "first", tmp_path / "second", "lora", "roli", **settings)
    second.train()
    second.save_model()
    before, after = (load(tmp_path / name)(tiny.make_pixels(size=16)) for name in ("first", "second"))
    assert second.config.method == method and 0 < (after - before).abs().max() < 0.01
    assert len(json.loads((tmp_path / "second/split.json").read_text())["train"]) == 48
    assert load(tmp_path / "second").spec == load(tmp_path / "first").spec
    assert (
        parse_train_flags(f"--model {tmp_path}/first --output_dir {tmp_path}/x".split())[1].threat == first.args.threat
    )
    with pytest.raises(SystemExit):
        main(f"train --model {tmp_path}/first --output_dir {tmp_path}/digits".split())


def test_run_from_export_inherits_its_training_split(backbone, tmp_path):
    tiny.make_trainer(backbone(), tmp_path / "first").save_model()
    export_run(tmp_path / "first", tmp_path / "plain")
    second = tiny.make_trainer(tmp_path / "plain", tmp_path / "second", train=tiny.make_color_dataset(seed=1))
    assert second.evaluate_robustness(tiny.make_color_dataset(), level="pgd")["num_seen_in_training"] == 24
