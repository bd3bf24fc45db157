"""Fine-tune a non-robust classifier with plain transformers, as the model that the audit workflow starts from.

python benchmarks/train_production_model.py --dataset CALTECH --output_dir production
"""

import argparse
import random
from tempfile import TemporaryDirectory

import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments, set_seed

from hf_roli import load_images

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", help="A timm ViT.")
parser.add_argument("--dataset", required=True)
parser.add_argument("--output_dir", required=True)
parser.add_argument("--image_size", type=int, default=96)
parser.add_argument("--epochs", type=int, default=4)
options = parser.parse_args()

set_seed(0)
data = load_images(options.dataset)
names = data["train"].features["label"].names
# A model's class order is rarely the alphabetical one of a dataset's directories.
labels = random.sample(names, len(names))
model = AutoModelForImageClassification.from_pretrained(
    options.model,
    num_labels=len(labels),
    id2label=dict(enumerate(labels)),
    label2id={name: index for index, name in enumerate(labels)},
    ignore_mismatched_sizes=True,
)
model.timm_model.set_input_size(img_size=options.image_size)
model.config.model_args = {"img_size": options.image_size}
model.config.pretrained_cfg |= {"input_size": [3, options.image_size, options.image_size], "crop_pct": 0.875}
with TemporaryDirectory() as directory:
    model.config.save_pretrained(directory)
    processor = AutoImageProcessor.from_pretrained(directory)


def preprocess_split(split):
    return [
        {
            "pixel_values": processor(row["image"].convert("RGB"), return_tensors="pt")["pixel_values"][0],
            "labels": labels.index(names[row["label"]]),
        }
        for row in split
    ]


arguments = TrainingArguments(
    output_dir=options.output_dir,
    num_train_epochs=options.epochs,
    per_device_train_batch_size=32,
    learning_rate=3e-4,
    warmup_steps=10,
    save_strategy="no",
    disable_tqdm=True,
    dataloader_pin_memory=torch.cuda.is_available(),
)
trainer = Trainer(model, arguments, train_dataset=preprocess_split(data["train"]))
trainer.train()
model.save_pretrained(options.output_dir)
processor.save_pretrained(options.output_dir)
for name in ("validation", "test"):
    output = trainer.predict(preprocess_split(data[name]))
    print(f"{name}: {(output.predictions.argmax(1) == output.label_ids).mean():.1%} of {len(data[name])} images")
