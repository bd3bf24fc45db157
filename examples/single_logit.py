"""Train every weight of a binary classifier with one logit, on an `ImageFolder` of two classes.

python examples/single_logit.py two_classes/ out
"""

import sys

import torch
from safetensors.torch import load_model
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, transforms

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, evaluate_robustness


def build_module() -> nn.Module:
    """Build a network from `[0, 1]` pixels to one logit, which is positive for the second class."""
    blocks = [nn.Conv2d(3, 16, 3, stride=2), nn.GELU(), nn.Conv2d(16, 32, 3, stride=2), nn.GELU()]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1))


photos, output_dir = sys.argv[1:]
torch.manual_seed(0)
images = datasets.ImageFolder(photos, transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()]))
train, validation, test = (DataLoader(split) for split in random_split(images, [0.7, 0.1, 0.2]))

args = AdversarialTrainingArguments(output_dir, eps=4 / 255, learning_rate=1e-2)
trainer = AdversarialTrainer(build_module(), args, train_dataset=train, eval_dataset=validation)
trainer.train()
trainer.save_model()

# The weights load without this package.
load_model(module := build_module(), f"{output_dir}/model.safetensors")
results = evaluate_robustness(module, test, eps=4 / 255)
print(f"clean {results['clean_accuracy']:.0%}, robust {results['robust_accuracy']:.0%}")
