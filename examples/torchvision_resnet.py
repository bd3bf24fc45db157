"""Train a torchvision ResNet-18 with LoRA on an `ImageFolder`, and load the adapter back onto the module.

python examples/torchvision_resnet.py my_photos/ out
"""

import argparse

import torch
from torch import nn
from torch.utils.data import random_split
from torchvision import datasets, models, transforms

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, RoLICallback, load, prepare_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("output_dir")
parser.add_argument("--weights", default="DEFAULT", help="torchvision's weights, or an empty string for random ones")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--epochs", type=int)
parser.add_argument("--level", default="strong")
options = parser.parse_args()

# The images stay in [0, 1], so that eps is in pixel units. The module normalizes them.
transform = transforms.Compose(
    [transforms.Resize(options.size), transforms.CenterCrop(options.size), transforms.ToTensor()]
)
images = datasets.ImageFolder(options.photos, transform)
train, validation, test = random_split(images, [0.7, 0.1, 0.2], torch.Generator().manual_seed(0))

resnet = models.resnet18(weights=options.weights or None)
resnet.fc = nn.Linear(resnet.fc.in_features, len(images.classes))
module = nn.Sequential(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), resnet)

args = AdversarialTrainingArguments(options.output_dir, eps=4 / 255, num_train_epochs=options.epochs)
model, _ = prepare_model(module, images.classes, "lora", args)  # a copy: `module` keeps its weights
trainer = AdversarialTrainer(model, args, train_dataset=train, eval_dataset=validation, callbacks=[RoLICallback()])
trainer.train()
trainer.save_model()
trainer.evaluate_robustness(test, level=options.level)

print(load(options.output_dir, module=module).predict([test[0][0]]))
