"""Time one Rotation step with PGD-10, half clean and half adversarial, in hf_roli and in an fp32 baseline.

The steps are interleaved, so that machine load affects both equally.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import torch
import transformers

from hf_roli import PretextTrainer, PretrainingArguments, prepare_model
from hf_roli.benchmarking.baseline import BASELINE_VARIANTS, BaselineStep
from hf_roli.benchmarking.timing import read_clock
from hf_roli.benchmarking.workload import materialize_model
from hf_roli.modeling.families import resize_model
from hf_roli.modeling.loading import load_model
from hf_roli.utils.devices import get_default_device

WARMUP_STEPS, ATTACK_STEPS = 2, 10
DEVICE = get_default_device()


class StepTimer(transformers.TrainerCallback):
    def __init__(self, name, images):
        model, size = load_model(name, ["0", "90", "180", "270"]), tuple(images.shape[2:])
        resize_model(model, size)
        self.baseline = BaselineStep(model.to(DEVICE), size, ATTACK_STEPS, BASELINE_VARIANTS["fp32"], DEVICE)
        self.images, self.times = images.to(DEVICE), []

    def run_baseline_step(self):
        labels = torch.randint(4, (len(self.images),), device=DEVICE)
        rotated = torch.stack([image.rot90(int(k), (1, 2)) for image, k in zip(self.images, labels, strict=True)])
        self.baseline.update(torch.cat([self.baseline.attack(rotated, labels), rotated]), labels.repeat(2))

    def on_step_begin(self, *_, **__):
        self.start_time = read_clock(DEVICE)

    def on_step_end(self, *_, **__):
        end_time = read_clock(DEVICE)
        self.run_baseline_step()
        self.times.append((end_time - self.start_time, read_clock(DEVICE) - end_time))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vit_ti")
    parser.add_argument("--image_size", type=int, default=64)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no_compile", action="store_true", help="Run eagerly, as a short run does.")
    args = parser.parse_args()
    images = torch.rand(args.batch_size, 3, args.image_size, args.image_size)
    with tempfile.TemporaryDirectory() as directory:
        name = materialize_model(args.model, Path(directory))
        config = PretrainingArguments(
            str(Path(directory, "run")),
            task="rotation",
            recipe="paper",
            image_size=args.image_size,
            per_device_train_batch_size=args.batch_size,
            learning_rate=1e-5,
            max_steps=WARMUP_STEPS + args.rounds,
            torch_compile=not args.no_compile,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        (model, processor), timer = prepare_model(name, None, "full", config), StepTimer(name, images)
        PretextTrainer(model, config, list(images), None, processor, callbacks=[timer]).train()
    own, baseline = (median(column) / args.batch_size * 1e3 for column in zip(*timer.times[WARMUP_STEPS:], strict=True))
    ratios = [times[1] / times[0] for times in timer.times[WARMUP_STEPS:]]
    print(f"ms per image: baseline {baseline:.1f}, hf_roli {own:.1f}; ", end="")
    print(f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
