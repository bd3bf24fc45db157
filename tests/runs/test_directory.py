import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_roli import RoliError, load, load_images
from hf_roli.data.duplicates import get_file_digest
from hf_roli.runs.checkpoints import find_checkpoint
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.export import export_run
from tests import tiny


def train_and_save(backbone, directory, method="lora", **settings):
    trainer = tiny.make_trainer(backbone, directory, method, **settings)
    trainer.train()
    trainer.save_model()
    return trainer


def modify_weights(path, change):
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(state)
    save_file(state, path, metadata={"format": "pt"})


@pytest.mark.parametrize("order", [("evaluate", "save"), ("save", "evaluate")])
def test_directory_is_complete_after_saving_and_evaluating_in_either_order(backbone, photos, tmp_path, order):
    data = load_images(photos)
    trainer = tiny.make_trainer(backbone(), tmp_path, train=data["train"], validation=data["validation"])
    trainer.train()
    for action in order:
        trainer.save_model() if action == "save" else trainer.evaluate_robustness(data["test"])
    assert {file.name for file in tmp_path.iterdir() if file.is_file()} == {
        *("adapter_config.json", "adapter_model.safetensors", "preprocessor_config.json", "roli_config.json"),
        *("split.json", "history.json", "results.json", "README.md", "report.html"),
        *("examples.safetensors", "gradients.safetensors", ".hf_roli_files.json"),
        *("predictions.csv", "samples.json"),
    }
    assert len({file.stat().st_mode for file in tmp_path.iterdir() if file.is_file()}) == 1
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["num_samples"], results["norm"], results["eps"]) == (9, "linf", 8 / 255)
    for page in ("README.md", "report.html"):
        text = (tmp_path / page).read_text()
        assert f"Robust accuracy {results['robust_accuracy']:.1%}" in text and "8/255 on 16 x 16 px" in text
        assert str(backbone().parent) not in text
    split = json.loads((tmp_path / "split.json").read_text())
    assert [len(split[name]) for name in ("train", "validation", "test")] == [33, 3, 9]
    files = {hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in photos.rglob("*.png")}
    assert {digest for entries in split.values() for digest in map(get_file_digest, entries)} == files


def test_saving_new_weights_deletes_stale_results(backbone, tmp_path):
    trainer = train_and_save(backbone(), tmp_path)
    trainer.evaluate_robustness(tiny.make_color_dataset(3))
    trainer.train()
    trainer.save_model()
    assert not (tmp_path / "results.json").exists()
    assert "has not been measured" in (tmp_path / "README.md").read_text()


def test_finished_run_is_replaced_only_with_overwrite(backbone, tmp_path):
    train_and_save(backbone(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    saved = (tmp_path / "adapter_model.safetensors").read_bytes()
    other = tiny.make_trainer(backbone(), tmp_path, "full")
    for action in (other.train, other.save_model, lambda: other.evaluate_robustness(tiny.make_color_dataset(3))):
        with pytest.raises(RoliError, match="--overwrite_output_dir"):
            action()
    # Even with overwrite_output_dir, the old model is kept until a new one is saved.
    overwriting = tiny.make_trainer(backbone(), tmp_path, "full", overwrite_output_dir=True)
    overwriting.train()
    overwriting.evaluate_robustness(tiny.make_color_dataset(3), level="pgd")
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == saved
    assert not (tmp_path / "results.json").exists()

    train_and_save(backbone(), tmp_path, "full", overwrite_output_dir=True)
    assert not (tmp_path / "adapter_config.json").exists() and (tmp_path / "notes.txt").exists()
    with pytest.raises(RoliError, match="holds the base model"):
        train_and_save(tmp_path, tmp_path, overwrite_output_dir=True)
    assert load(tmp_path).labels == tiny.LABELS


@pytest.mark.parametrize("method", ["lora", "adapter", "bias", "vpt", "linear"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda state: state.pop(max(state)),
        lambda state: state.pop("base_model.model.classifier.bias"),
        lambda state: state.update({"base_model.model.extra.weight": torch.ones(1)}),
    ],
    ids=["last", "head", "unexpected"],
)
def test_missing_or_unexpected_weights_are_errors(backbone, tmp_path, method, corrupt):
    tiny.make_trainer(backbone(), tmp_path, method).save_model()
    load(tmp_path)
    modify_weights(tmp_path / "adapter_model.safetensors", corrupt)
    with pytest.raises(RoliError, match="Cannot load"):
        load(tmp_path)


def test_changed_base_weights_are_an_error(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(backbone(), "base")
    train_and_save("base", tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    load(".")
    modify_weights(tmp_path / "base/model.safetensors", lambda state: state["vit.embeddings.cls_token"].mul_(1.1))
    with pytest.raises(RoliError, match="have changed"):
        load(".")


@pytest.mark.parametrize(("base", "run"), [("base", "out"), ("models/base", "runs/first/out")])
def test_renamed_project_directory_loads(backbone, tmp_path, base, run):
    shutil.copytree(backbone(), tmp_path / "project" / base)
    train_and_save(tmp_path / "project" / base, tmp_path / "project" / run, max_steps=1)
    expected = load(tmp_path / "project" / run)(tiny.make_pixels())
    renamed = (tmp_path / "project").rename(tmp_path / "renamed")
    assert torch.equal(load(renamed / run)(tiny.make_pixels()), expected)
    with pytest.raises(RoliError, match="holds the base model"):
        export_run(renamed / run, renamed / base, overwrite=True)
    # Another model takes the old path.
    shutil.copytree(backbone(), tmp_path / "project" / base)
    weights = tmp_path / "project" / base / "model.safetensors"
    modify_weights(weights, lambda state: state["vit.embeddings.cls_token"].mul_(2))
    assert torch.equal(load(renamed / run)(tiny.make_pixels()), expected)
    for project in ("project", "renamed"):
        shutil.rmtree(tmp_path / project / base)
    with pytest.raises(RoliError, match=r"is no longer in .* or set base_model in"):
        load(renamed / run)


def test_half_precision_base_passes_the_reference_logit_check(backbone, tmp_path):
    trainer = tiny.make_trainer(backbone(), tmp_path)
    trainer.model.bfloat16().float()
    trainer.save_model()
    assert load(tmp_path).labels == tiny.LABELS


def test_newer_format_version_is_rejected(backbone, tmp_path):
    (tmp_path / "roli_config.json").write_text('{"format_version": 99}')
    with pytest.raises(RoliError, match="Upgrade hf_roli"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["vit", "timm_resnet"])
def test_load_accepts_a_plain_classifier(backbone, family):
    model = load(backbone(family))
    assert not any(module.training for module in model.modules())
    images = tiny.make_pixels().requires_grad_()
    assert torch.autograd.grad(model(images)[:, 0].sum(), images)[0].any()
    scores, classes = model(tiny.make_pixels()).softmax(dim=1).max(dim=1)
    predictions = model.predict(list(tiny.make_pixels()), batch_size=3)
    assert [p["label"] for p in predictions] == [model.labels[index] for index in classes]
    assert [p["score"] for p in predictions] == pytest.approx(scores.tolist(), abs=0.01)


def test_failed_save_keeps_the_old_model_and_leaves_no_staging_directory(tmp_path):
    (tmp_path / "model.safetensors").write_text("old")
    with pytest.raises(OSError, match="disk"), RunDirectory(tmp_path).replace_model() as staging:
        (staging / "model.safetensors").write_text("new")
        raise OSError("disk")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"model.safetensors": "old"}


def test_checkpoints_are_committed_rotated_and_removed(tmp_path):
    def list_names():
        return sorted(path.name for path in tmp_path.iterdir())

    run = RunDirectory(tmp_path)
    for index, step in enumerate((1, 2, 3, 3)):
        (staged := run.checkpoint_staging / f"checkpoint-{step}").mkdir(parents=True)
        for name in ("roli_config.json", "trainer_state.json"):
            (staged / name).write_text(str(index))
        assert (run.commit_checkpoint(staged.name) / "roli_config.json").read_text() == str(index)
        run.discard_checkpoint_staging()
    with pytest.raises(RoliError, match=r"from an earlier run.* remove checkpoint-1, checkpoint-2, checkpoint-3\.$"):
        run.check_no_checkpoints()
    RunDirectory(tmp_path, overwrite=True).check_no_checkpoints()
    for name in ("checkpoint-0", "checkpoint-500"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "trainer_state.json").touch()
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-mine")
    foreign = ["checkpoint-0", "checkpoint-500", "checkpoint-mine"]
    run.rotate_checkpoints(2, keep=["checkpoint-3", str(tmp_path / "checkpoint-1")])
    assert list_names() == sorted(["checkpoint-1", "checkpoint-3", *foreign])
    assert find_checkpoint(True, str(tmp_path)).name == "checkpoint-3"
    run.remove_checkpoints(keep=["checkpoint-1"])
    assert list_names() == sorted(["checkpoint-1", *foreign])
