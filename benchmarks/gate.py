"""Measure the gate's false alarms and its power, on a small CNN that is trained here.

python benchmarks/gate.py --dataset CIFAR
"""

import argparse
import copy
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchvision.transforms.v2.functional import pil_to_tensor

from hf_roli import evaluate_robustness
from hf_roli.data.loading import read_source

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dataset", required=True, help="32 px images of ten classes, with a test split.")
parser.add_argument("--level", default="strong")
parser.add_argument("--rerun_count", type=int, default=20)
options = parser.parse_args()

EPS = 2 / 255
data = read_source(options.dataset)
images = torch.stack([pil_to_tensor(image) for image in data["train"]["image"]]) / 255
labels = torch.tensor(list(data["train"]["label"]))
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 32, 4, stride=4),
    nn.GELU(),
    nn.Conv2d(32, 64, 2, stride=2),
    nn.GELU(),
    nn.Flatten(),
    nn.Linear(1024, 10),
)
optimizer, snapshots = torch.optim.AdamW(model.parameters(), 2e-3), []
for _ in range(8):
    for rows in torch.randperm(len(images)).split(128):
        batch = images[rows].requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(batch), labels[rows]), batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch.detach() + EPS * gradient.sign()), labels[rows]).backward()
        optimizer.step()
    snapshots.append(copy.deepcopy(model))


def evaluate_model(model, level=options.level, **settings):
    return evaluate_robustness(model, data, eps=EPS, level=level, max_samples=1000, disable_tqdm=True, **settings)


with TemporaryDirectory() as directory:
    baseline = evaluate_model(model, output_dir=directory)["robust_accuracy"]
    gates = [evaluate_model(model, baseline=directory, seed=seed)["gate"] for seed in range(options.rerun_count)]
    print(f"{sum(gate['passed'] for gate in gates)} of {len(gates)} reruns passed:")
    print(*sorted({gate["reason"] for gate in gates}), sep="\n")
    print("First epoch:", evaluate_model(snapshots[0], baseline=directory)["gate"])
    # Bisect between the weights of the first and the last epoch, for a model that is five points worse.
    target, low, high = evaluate_model(model, "pgd")["robust_accuracy"] - 0.05, 0.0, 1.0
    first, last = (parameters_to_vector(each.parameters()).detach() for each in (snapshots[0], model))
    for _ in range(7):
        vector_to_parameters(first.lerp(last, middle := (low + high) / 2), model.parameters())
        low, high = (middle, high) if evaluate_model(model, "pgd")["robust_accuracy"] < target else (low, middle)
    print("Five points worse:", evaluate_model(model, baseline=directory)["gate"])
