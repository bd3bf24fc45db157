"""Compare PGD-10 on the surrogate, in each precision, with PGD-10 on the fp32 model, from the same random starts.

python benchmarks/attack_strength.py --model RUN --dataset cifar10 --precisions fp32 fp32+int8 bf16 fp16
"""

import argparse

import torch

from hf_roli import ThreatModel, load, load_images
from hf_roli.acceleration.surrogate import SurrogateModel, select_calibration_images
from hf_roli.attacks.gradient import build_pgd, run_attack
from hf_roli.data.dataset import ImageDataset
from hf_roli.utils.devices import get_default_device, retain_freed_memory
from hf_roli.utils.modes import PrecisionWrapper

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
BATCH_SIZE = 50


def find_robust_images(attacked, reference, pixels, labels, threat):
    torch.manual_seed(0)
    masks = []
    for batch, targets in zip(pixels.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True):
        adversarial = run_attack(attacked, build_pgd(threat, 10), batch, targets)
        with torch.no_grad():
            masks.append(reference(adversarial).argmax(dim=1) == targets)
    return torch.cat(masks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--eps", default="8/255")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp32+int8"])
    parser.add_argument("--compile", action="store_true", help="Compile, which also quantizes narrower layers.")
    args = parser.parse_args()
    device, threat = get_default_device(), ThreatModel.parse("linf", args.eps)
    model = load(args.model).to(device)
    reference = PrecisionWrapper(model, bf16=False)
    images = ImageDataset(load_images(args.dataset)["test"]).match_classes(model.labels).sample(args.images)
    pixels = torch.stack(images.load_batch(range(len(images)), model.spec)).to(device)
    labels = torch.tensor(images.labels, device=device)
    with torch.no_grad():
        is_correct = torch.cat([reference(batch) for batch in pixels.split(BATCH_SIZE)]).argmax(dim=1) == labels
    correct = pixels[is_correct], labels[is_correct], threat
    expected = find_robust_images(reference, reference, *correct)
    print(f"{len(images)} images: {int(is_correct.sum())} correct, {int(expected.sum())} robust in fp32", flush=True)
    for precision in args.precisions:
        dtypes = [DTYPES[name] for name in precision.split("+")]
        surrogate = SurrogateModel(model, select_calibration_images(images, model.spec).to(device), BATCH_SIZE, dtypes)
        if args.compile:
            surrogate.compile()
        actual = find_robust_images(surrogate, reference, *correct)
        print(
            f"{surrogate.precision}: {int(actual.sum())} robust; {int((actual != expected).sum())} differ", flush=True
        )


if __name__ == "__main__":
    with retain_freed_memory():
        main()
