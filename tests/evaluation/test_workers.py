"""Distributed and resumed evaluation."""

import json
import os
import time
from datetime import timedelta

import pytest
import torch
from torch.distributed import distributed_c10d

from hf_roli import evaluate_robustness
from hf_roli.evaluation.workers import get_distributed_state
from hf_roli.runs.directory import RunDirectory
from tests import tiny
from tests.evaluation.models import Linear, TransformedModel


def strip_durations(results):
    return {**results, "attacks": [{**attack, "seconds": 0} for attack in results["attacks"]]}


class CountingModel(TransformedModel):
    def __init__(self, model, interrupt_at=None):
        super().__init__(model)
        self.pass_count, self.interrupt_at = 0, interrupt_at

    def forward(self, images):
        self.pass_count += 1
        if self.pass_count == self.interrupt_at:
            raise KeyboardInterrupt
        return super().forward(images)


def test_two_processes_reproduce_single_process_results(backbone, tmp_path):
    trainer = tiny.make_trainer(backbone(), tmp_path / "run", "linear", "regli")
    trainer.train()
    trainer.save_model()
    photos = tiny.write_image_directory(tmp_path / "photos", tiny.make_color_dataset(23, seed=2))
    flags = ["--model", tmp_path / "run", "--dataset", photos, "--eps", 0.08, "--per_device_eval_batch_size", 5]
    flags.append("--save_adversarial")
    process = tiny.run_python(
        "-m", "hf_roli", "evaluate", *flags, "--output_dir", tmp_path / "distributed", processes=2
    )
    distributed = json.loads((tmp_path / "distributed/results.json").read_text())
    single_process = evaluate_robustness(
        tmp_path / "run", photos, eps=0.08, batch_size=5, output_dir=tmp_path / "single", save_adversarial=True
    )
    assert len({(tmp_path / name / "predictions.csv").read_text() for name in ("single", "distributed")}) == 1
    assert strip_durations(distributed) == strip_durations(single_process)
    assert [row["num_samples"] for row in distributed["per_class"]] == [8, 8, 7]
    assert 0 < distributed["num_robust"] < distributed["num_correct"]
    assert process.stdout.count("Robust accuracy") == 1


def test_batches_are_distributed_and_may_outlast_the_collective_timeout(tmp_path):
    def count_images(images):
        sizes.append(len(images))
        if os.environ["RANK"] == "1" and len(images) == 6:
            time.sleep(4)
        return images

    def run():
        get_distributed_state().wait_for_everyone()
        distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        model = TransformedModel(Linear(), preprocess=count_images)
        results = evaluate_robustness(model, model.model.sample(41), eps=0, level="pgd", batch_size=8, bf16=False)
        # The checks of the model's output take one or two images.
        (tmp_path / os.environ["RANK"]).write_text(
            f"{sum(size for size in sizes if size > 2)} {results['num_samples']}"
        )

    sizes = []
    tiny.run_in_two_processes(run)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["21 41", "20 41"]


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
def test_interrupted_evaluation_resumes(tmp_path, log, fraction):
    uninterrupted = CountingModel(Linear())
    rows, options = uninterrupted.model.sample(), {"batch_size": 8, "output_dir": tmp_path, "bf16": False}
    expected = evaluate_robustness(uninterrupted, rows, batch_size=8, bf16=False)
    interrupt_at = int(fraction * uninterrupted.pass_count)
    with pytest.raises(KeyboardInterrupt):
        evaluate_robustness(CountingModel(Linear(), interrupt_at), rows, **options)
    with RunDirectory(tmp_path).journal_path.open("a") as journal:
        journal.write('["half a li')

    resumed = CountingModel(Linear())
    assert strip_durations(evaluate_robustness(resumed, rows, **options)) == strip_durations(expected)
    # At most the interrupted batch is recomputed.
    assert resumed.pass_count <= uninterrupted.pass_count - interrupt_at + 160
    assert resumed.pass_count < uninterrupted.pass_count - interrupt_at / 4
    assert "Resuming" in log.text and not RunDirectory(tmp_path).journal_path.exists()


@pytest.mark.parametrize("change", ["model", "images", "eps"])
def test_journal_is_ignored_after_inputs_change(tmp_path, change):
    model, rows, eps = Linear(), Linear().sample(), 8 / 255
    with pytest.raises(KeyboardInterrupt):
        evaluate_robustness(CountingModel(model, 150), rows, output_dir=tmp_path, bf16=False)
    if change == "model":
        model.weight.data[0] *= 0.3
    elif change == "images":
        rows = [(torch.lerp(image, torch.tensor(0.5), 0.4), label) for image, label in rows]
    else:
        eps = 4 / 255
    expected = evaluate_robustness(CountingModel(model), rows, eps=eps, bf16=False)
    results = evaluate_robustness(CountingModel(model), rows, eps=eps, output_dir=tmp_path, bf16=False)
    assert strip_durations(results) == strip_durations(expected)
