"""Compare learning rates of peft methods by their loss under PGD-3 on validation images, after a short run.

python benchmarks/peft_learning_rates.py --model ROBUST --dataset cifar10 ia3=0.01,0.04 vera=0.02,0.08
"""

import argparse
import logging
import tempfile

import peft
import torch
from torch.nn import functional as F

import hf_roli
from hf_roli.attacks.gradient import build_pgd, run_attack
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.splits import subsample_dataset

CONFIGS = {
    "lora": peft.LoraConfig,
    "dora": lambda: peft.LoraConfig(use_dora=True),
    "ia3": peft.IA3Config,
    "oft": peft.OFTConfig,
    "vera": peft.VeraConfig,
    "lokr": peft.LoKrConfig,
}
BATCH_SIZE, VALIDATION_IMAGE_COUNT = 16, 256


def measure_validation_loss(options, data, method, rate, output_directory):
    args = hf_roli.AdversarialTrainingArguments(
        output_directory,
        learning_rate=rate,
        max_steps=options.steps,
        per_device_train_batch_size=BATCH_SIZE,
        attack_steps=1,
        eps_ramp=0.0,
        image_size=64,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    train = subsample_dataset(data["train"], options.steps * BATCH_SIZE, 0)
    model, processor = hf_roli.prepare_model(options.model, train.features["label"].names, CONFIGS[method](), args)
    callbacks = [hf_roli.RoLICallback("regli")]
    trainer = hf_roli.AdversarialTrainer(model, args, None, train, None, processor, callbacks=callbacks)
    trainer.train()
    classifier, images = trainer.classifier.eval(), ImageDataset(data["validation"]).sample(VALIDATION_IMAGE_COUNT)
    model.merge_adapter()
    pixels = torch.stack(images.load_batch(range(len(images)), classifier.spec)).to(args.device)
    labels, attack = torch.tensor(images.labels, device=args.device), build_pgd(args.threat, 3)
    torch.manual_seed(0)
    adversarial = [
        run_attack(classifier, attack, *batch) for batch in zip(pixels.split(32), labels.split(32), strict=True)
    ]
    with torch.no_grad():
        logits = torch.cat([classifier(batch) for batch in adversarial])
    return F.cross_entropy(logits, labels).item(), (logits.argmax(dim=1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grids", nargs="+", metavar="METHOD=RATE,RATE")
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    data = hf_roli.load_images(options.dataset)
    for method, rates in (grid.split("=") for grid in options.grids):
        for rate in map(float, rates.split(",")):
            with tempfile.TemporaryDirectory() as directory:
                loss, accuracy = measure_validation_loss(options, data, method, rate, directory)
            print(f"{method} {rate:g}: loss {loss:.3f}, accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
