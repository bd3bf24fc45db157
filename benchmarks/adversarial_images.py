"""Check the PNG files of `--save_adversarial` with a plain transformers pipeline and the model's own processor.

python benchmarks/adversarial_images.py --model production --dataset CALTECH --audit audit
"""

import argparse
import csv
import json
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import pipeline

from hf_roli import load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help="A plain or exported model.")
parser.add_argument("--dataset", type=Path, required=True, help="An image directory.")
parser.add_argument("--audit", type=Path, required=True, help="The output_dir of an L-inf evaluation.")
options = parser.parse_args()

results = json.loads((options.audit / "results.json").read_bytes())
with (options.audit / "predictions.csv").open(encoding="utf-8", newline="") as file:
    broken = [row for row in csv.DictReader(file) if row["attack"]]
rows = [row for row in broken if row["adversarial_image"]]
files = [str(options.audit / row["adversarial_image"]) for row in rows]
model, classify = load(options.model), pipeline("image-classification", options.model, device="cpu")


def preprocess_file(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    values = classify.image_processor(image, return_tensors="pt")["pixel_values"][0]
    return values * torch.tensor(model.spec.std)[:, None, None] * 255


print(f"eps {results['eps'] * 255:g}/255: {len(broken)} broken images, {results['adversarial_images']}")
for name, predictions in (
    ("predict", model.predict(files)),
    ("pipeline", [top[0] for top in classify(files, batch_size=32)]),
):
    pairs = zip(rows, predictions, strict=True)
    count = sum(row["label"] != prediction["label"] == row["adversarial_prediction"] for row, prediction in pairs)
    print(f"{name} misclassifies {count} of {len(files)} files as predictions.csv says")
pairs = zip(rows, files, strict=True)
distance = max(
    (preprocess_file(file) - preprocess_file(options.dataset / row["image"])).abs().max() for row, file in pairs
)
print(f"largest distance from the original, after the model's processor: {distance:.3f}/255")
