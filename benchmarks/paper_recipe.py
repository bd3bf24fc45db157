"""Estimate the run time of the paper's recipe on transformers + peft + torchattacks from 20 timed steps per stage.

Validation, start-up and data loading are excluded, which favors the baseline.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from hf_roli.benchmarking.baseline import BASELINE_VARIANTS, BaselineStep
from hf_roli.benchmarking.timing import read_clock
from hf_roli.benchmarking.workload import LABELS, Workload, build_trainer, generate_images, materialize_model

STEPS, BATCH_SIZE = 20, 64


def time_image_step(args, method, variant):
    with tempfile.TemporaryDirectory() as directory:
        model = materialize_model(args.model, Path(directory))
        workload = Workload(model, args.image_size, method=method, recipe="paper")
        trainer = build_trainer(workload, generate_images(BATCH_SIZE, args.image_size), Path(directory, "run"), STEPS)
    config, size = trainer.config, trainer.classifier.spec.input_size
    step = BaselineStep(trainer.model, size, config.attack_steps, BASELINE_VARIANTS[variant], config.device)
    images = torch.rand(BATCH_SIZE, 3, *size, device=config.device)
    labels, times = torch.arange(BATCH_SIZE, device=config.device) % len(LABELS), []
    for _ in range(STEPS + 1):
        step.update(step.attack(images, labels), labels)
        times.append(read_clock(config.device))
    return (times[-1] - times[0]) / STEPS / BATCH_SIZE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vit_ti")
    parser.add_argument("--image_size", type=int, default=64)
    parser.add_argument("--images", type=int, default=50_000, help="Training images times epochs, in each stage.")
    args = parser.parse_args()
    for variant in ("fp32", "autocast"):
        stages = [time_image_step(args, method, variant) for method in ("linear", "lora")]
        times = " + ".join(f"{seconds * args.images:,.0f}" for seconds in stages)
        print(f"{variant}: {times} = {sum(stages) * args.images:,.0f} s", flush=True)


if __name__ == "__main__":
    main()
