"""Train a robust model on a directory with one subdirectory per class, and predict with it.

python examples/own_photos.py microsoft/swin-tiny-patch4-window7-224 my_photos/ out
"""

import sys

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, RoLICallback, load, load_images, prepare_model

name, photos, output_dir = sys.argv[1:]
data = load_images(photos)  # adds stratified validation and test splits
labels = data["train"].features["label"].names
args = AdversarialTrainingArguments(output_dir, eps=4 / 255)  # the standard eps at ImageNet resolution
model, processor = prepare_model(name, labels, "lora", args)

trainer = AdversarialTrainer(
    model, args, None, data["train"], data["validation"], processor, callbacks=[RoLICallback()]
)
trainer.train()
trainer.save_model()
trainer.evaluate_robustness(data["test"])

test_samples = data["test"].shuffle(seed=0)[:5]
for label, prediction in zip(test_samples["label"], load(output_dir).predict(test_samples["image"]), strict=True):
    print(f"{labels[label]}: predicted {prediction['label']} ({prediction['score']:.0%})")
