"""Train and evaluate with peft and the Trainer API directly.

python examples/plain_api.py timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k uoft-cs/cifar10 out
"""

import sys

from peft import get_peft_model
from transformers import AutoImageProcessor, AutoModelForImageClassification

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, RoLICallback, ZeroLoRAConfig, load_images

name, dataset, output_dir = sys.argv[1:]
data = load_images(dataset)
labels = data["train"].features["label"].names
backbone = AutoModelForImageClassification.from_pretrained(
    name, num_labels=len(labels), id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True
)

trainer = AdversarialTrainer(
    model=get_peft_model(backbone, ZeroLoRAConfig.all_layers()),
    args=AdversarialTrainingArguments(output_dir, eps=8 / 255),
    train_dataset=data["train"],
    eval_dataset=data["validation"],
    processing_class=AutoImageProcessor.from_pretrained(name),
    callbacks=[RoLICallback()],
)
trainer.train()
trainer.save_model()
trainer.evaluate_robustness(data["test"])
