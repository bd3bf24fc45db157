"""Check a run's test result: repeat the validation attack on its images, and run pyautoattack on its robust ones.

    python benchmarks/cross_check.py --model RUN --dataset my_photos/

pyautoattack's APGD-CE and APGD-T take 1,000 fp32 gradient steps per image. `--images 0` omits them.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel
from pyautoattack import AutoAttack

from hf_roli import ThreatModel, load, load_images
from hf_roli.acceleration.precision import select_surrogate_dtypes
from hf_roli.acceleration.surrogate import SurrogateModel
from hf_roli.attacks.gradient import run_attack
from hf_roli.attacks.margin import TargetedMarginAttack
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.splits import SPLIT_SEED, subsample_evenly
from hf_roli.tuners.methods import is_mergeable
from hf_roli.utils.devices import get_default_device, retain_freed_memory
from hf_roli.utils.files import read_json

BATCH_SIZE = 25


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, type=Path)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--data_seed", type=int, default=SPLIT_SEED, help="That of the run.")
    parser.add_argument("--images", type=int, default=100, help="Robust images for pyautoattack.")
    args = parser.parse_args()

    device, results = get_default_device(), read_json(args.model / "results.json")
    model, threat = load(args.model).to(device).eval(), ThreatModel(results["norm"], results["eps"])
    if isinstance(model.model, PeftModel) and is_mergeable(model.model):
        model.model = model.model.merge_and_unload()
    model.requires_grad_(False)
    test = ImageDataset(load_images(args.dataset, seed=args.data_seed)["test"]).match_classes(model.labels)

    def load_batches(rows):
        for start in range(0, len(rows), BATCH_SIZE):
            batch = rows[start : start + BATCH_SIZE]
            labels = torch.tensor([test.labels[row] for row in batch], device=device)
            yield torch.stack(test.load_batch(batch, model.spec)).to(device), labels

    def count_correct(images, labels):
        return int((model(images).argmax(dim=1) == labels).sum())

    robust, total = results["per_image"]["robust"], sum(map(len, results["per_image"].values()))
    batches = list(load_batches([*robust, *results["per_image"]["broken"]]))
    if any(count_correct(*batch) < len(batch[1]) for batch in batches):
        parser.error("These are not the run's test images. Pass its --dataset and --data_seed.")
    surrogate = SurrogateModel(model, batches[0][0][:8], BATCH_SIZE, select_surrogate_dtypes(None, device))
    attack = partial(TargetedMarginAttack, threat=threat)
    count = sum(count_correct(run_attack(surrogate, attack, images, labels), labels) for images, labels in batches)
    print(f"Robust of {total}: {len(robust)} at the {results['level']} level, {count} in validation", flush=True)

    norm = threat.geometry.pyautoattack_name
    suite = AutoAttack(model, norm=norm, eps=threat.eps, seed=0, device=device)
    suite.attacks_to_run = ["apgd-ce", "apgd-t"]
    attacked_count = broken_count = 0
    for images, labels in load_batches(subsample_evenly(robust, args.images) if args.images else []):
        _, predictions = suite.run_standard_evaluation(images, labels, batch_size=BATCH_SIZE)
        attacked_count, broken_count = attacked_count + len(labels), broken_count + int((predictions != labels).sum())
        print(f"APGD-CE and APGD-T broke {broken_count} of {attacked_count} robust images", flush=True)


if __name__ == "__main__":
    with retain_freed_memory():
        main()
