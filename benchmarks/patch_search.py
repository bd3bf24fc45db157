"""Attack every position of a patch on images that an evaluation left robust, to see what its search missed."""

import argparse
import json
from pathlib import Path

import torch

import hf_roli
from hf_roli.acceleration.precision import select_surrogate_dtypes
from hf_roli.acceleration.surrogate import SurrogateModel
from hf_roli.attacks.norms import PatchNorm
from hf_roli.attacks.task import compute_margins, is_correct
from hf_roli.data.splits import subsample_evenly
from hf_roli.evaluation.selection import select_evaluation_images

BATCH_SIZE = 64


def is_broken(model, surrogate, image, label, side, steps):
    height, width = image.shape[-2:]
    corners = torch.cartesian_prod(torch.arange(height - side + 1), torch.arange(width - side + 1))
    for batch in corners.split(BATCH_SIZE):
        masks, labels = torch.zeros(len(batch), 1, height, width), torch.full((len(batch),), label)
        for mask, (top, left) in zip(masks, batch.tolist(), strict=True):
            mask[:, top : top + side, left : left + side] = 1
        patched = image.repeat(len(batch), 1, 1, 1)
        for step in range(steps + 1):
            with torch.set_grad_enabled(step < steps):
                margins = compute_margins(surrogate(patched.requires_grad_(step < steps)), labels)[0]
            if (margins < 0).any() and not is_correct(model(patched.detach()), labels).all():
                return True
            if step < steps:
                (gradient,) = torch.autograd.grad(margins.sum(), patched)
                patched = (patched.detach() - 0.6 * (1 - step / steps) * gradient.sign() * masks).clamp(0, 1)
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", required=True, help="With a test split.")
    parser.add_argument("--evaluation", required=True, type=Path, help="The output of evaluate --norm patch.")
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    results = json.loads((options.evaluation / "results.json").read_text())
    model = hf_roli.load(options.model).cpu().eval().requires_grad_(False)
    images = select_evaluation_images(options.dataset, set(), set())[0].match_classes(model.labels)
    indices = subsample_evenly(results["per_image"]["robust"], options.count)
    pixels = torch.stack(images.load_batch(indices, model.spec))
    surrogate = SurrogateModel(model, pixels, BATCH_SIZE, select_surrogate_dtypes(None, pixels.device))
    side, broken_count = int(PatchNorm.compute_side(results["eps"], pixels.shape)), 0
    for number, (index, image) in enumerate(zip(indices, pixels, strict=True), start=1):
        broken_count += is_broken(model, surrogate, image, images.labels[index], side, options.steps)
        print(f"Broke {broken_count} of {number} robust images.", flush=True)


if __name__ == "__main__":
    main()
