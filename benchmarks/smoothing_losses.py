"""Train for randomized smoothing with one of three losses, and print its validation metrics.

python benchmarks/smoothing_losses.py LOSS --model MODEL --dataset DATASET [flags of hf-roli train]

LOSS is `consistency` (that of `--objective smoothing`), `gaussian` (Cohen et al., 2019) or `smoothadv` (Salman et al.,
2019, with one noise draw, at the L2 eps of `--eps`).
"""

import sys
import time
from dataclasses import replace

import torch
from torch.nn import functional as F

import hf_roli
from hf_roli.cli.commands import command_line, parse_train_flags
from hf_roli.trainer.objectives import OBJECTIVES
from hf_roli.utils.modes import freeze_model


class SmoothAdvTrainer(hf_roli.AdversarialTrainer):
    """Runs L2 PGD under one noise draw, and trains on the result under the same draw."""

    def compute_loss(self, model, inputs, **_):
        context, threat, steps = self.context, self.config.threat, self.config.attack_steps
        batch, surrogate = context.prepare_batch(inputs), context.executors.get_surrogate()
        noise, images = context.add_noise(torch.zeros_like(batch.images)), batch.images
        with freeze_model(surrogate):
            for _ in range(steps):
                noisy = (images + noise).requires_grad_()
                (gradient,) = torch.autograd.grad(F.cross_entropy(surrogate(noisy), batch.labels), noisy)
                images = threat.ascend(images, batch.images, gradient, 2 / steps)
        with context.executors.activate_training():
            logits = model(pixel_values=self.classifier.preprocess(images + noise)).logits
        return F.cross_entropy(logits, batch.labels)


def main(loss, *flags):
    hf_roli.register_objective("gaussian", replace(OBJECTIVES["clean"], adds_noise=True))
    objective = "smoothing" if loss == "consistency" else "gaussian"
    config, args = parse_train_flags(
        [*flags, "--objective", objective, "--eval_strategy", "no", "--save_strategy", "no"]
    )
    data = config.load_data(args)
    model, processor = hf_roli.prepare_model(config.model, data["train"].features["label"].names, config.method, args)
    trainer_class = SmoothAdvTrainer if loss == "smoothadv" else hf_roli.AdversarialTrainer
    callbacks = [hf_roli.RoLICallback(config.head_init)]
    trainer = trainer_class(model, args, None, data["train"], data["validation"], processor, callbacks=callbacks)
    start = time.process_time()
    trainer.train()
    seconds, metrics = time.process_time() - start, trainer.evaluate()
    print(
        f"{loss}: {metrics['eval_clean_accuracy']:.1%} accuracy and an estimated {metrics['eval_robust_accuracy']:.1%} "
        f"certified, on {metrics['eval_num_samples']} validation images, after {seconds:.0f} s of CPU time"
    )


if __name__ == "__main__":
    with command_line():
        main(*sys.argv[1:])
