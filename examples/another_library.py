"""A loaded model maps [0, 1] pixels to logits, so any attack library accepts it unchanged.

python examples/another_library.py out my_photos/
"""

import sys

import torch
import torchattacks

from hf_roli import load, load_images

run_directory, dataset = sys.argv[1:]
model = load(run_directory)
test = load_images(dataset)["test"]
rows = test.shuffle(seed=0)[:32]
# Resized to the attack size of the model's threat model.
images = torch.stack([model.spec.pixels(image) for image in rows["image"]])
labels = torch.tensor([model.labels.index(test.features["label"].int2str(label)) for label in rows["label"]])

adversarial_images = torchattacks.MIFGSM(model, eps=4 / 255, alpha=1 / 255, steps=10)(images, labels)
is_robust = (model(images).argmax(dim=1) == labels) & (model(adversarial_images).argmax(dim=1) == labels)
print(f"{is_robust.sum()} of {len(labels)} images are robust to MI-FGSM at 4/255.")
