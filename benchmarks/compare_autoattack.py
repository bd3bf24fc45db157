"""Compare the evaluation levels with pyautoattack's standard suite in fp32: per-image results and run time.

    python benchmarks/compare_autoattack.py --model RUN --dataset cifar10/ --reference reference.json

The suite takes seconds per robust sample, so its results are cached in `--reference`.
"""

import argparse
import time
from pathlib import Path

import torch
from peft import PeftModel
from pyautoattack import AutoAttack

from hf_roli import evaluate_robustness, load, load_images
from hf_roli.data.dataset import ImageDataset
from hf_roli.evaluation.target import build_target, resolve_threat_model
from hf_roli.tuners.methods import is_mergeable
from hf_roli.utils.devices import get_default_device
from hf_roli.utils.files import read_json, write_json


def run_reference_suite(model, images, threat, batch_size):
    spec, device = build_target({"model": model}, images).spec, get_default_device()
    pixels = torch.stack([images.load_pixels(index, spec) for index in range(len(images))]).to(device)
    labels = torch.tensor(images.labels, device=device)
    suite = AutoAttack(model, norm=threat.geometry.pyautoattack_name, eps=threat.eps, seed=0, device=device)
    start = time.perf_counter()
    _, predictions = suite.run_standard_evaluation(pixels, labels, batch_size=batch_size)
    seconds = time.perf_counter() - start
    indices = (predictions == labels).nonzero().flatten().tolist()
    return {"robust": [images.row_indices[index] for index in indices], "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--reference", required=True, type=Path)
    parser.add_argument("--eps")
    parser.add_argument("--norm")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--batch_size", type=int, default=100, help="Batch size of pyautoattack.")
    parser.add_argument("--levels", nargs="*", default=["pgd", "strong", "autoattack"])
    args = parser.parse_args()

    model, test = load(args.model).to(get_default_device()), load_images(args.dataset)["test"]
    if isinstance(model.model, PeftModel) and is_mergeable(model.model):
        # The surrogate folds adapters into the weights, so merge them for the reference suite too.
        model.model = model.model.merge_and_unload()
    threat = resolve_threat_model({"model": model}, args.norm, args.eps)
    task = f"{args.model} on {args.images} images of {args.dataset} at {threat}"
    if not args.reference.exists():
        images = ImageDataset(test).match_classes(model.labels).sample(args.images)
        write_json(args.reference, {"task": task, **run_reference_suite(model, images, threat, args.batch_size)})
    cached = read_json(args.reference)
    if cached["task"] != task:
        parser.error(f"{args.reference} caches the results for {cached['task']}. Pass another --reference.")

    expected = set(cached["robust"])
    print(f"{task}\nreference: {len(expected)} robust in {cached['seconds']:.1f} s", flush=True)
    for level in args.levels:
        start = time.perf_counter()
        results = evaluate_robustness(
            model, test, eps=threat.eps, norm=threat.norm, level=level, max_samples=args.images
        )
        seconds, robust = time.perf_counter() - start, set(results["per_image"]["robust"])
        print(
            f"{level}: {len(robust)} robust of {results['num_correct']} correct "
            f"({len(robust - expected)} robust only here, {len(expected - robust)} only in the reference) "
            f"in {seconds:.1f} s, {cached['seconds'] / seconds:.1f}x as fast; reliable: {results['reliable']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
