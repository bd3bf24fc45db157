"""Checks that a short run works on this device, from training to evaluation."""

from collections.abc import Iterator
from pathlib import Path

import torch

from hf_roli.benchmarking.workload import Workload, build_trainer, generate_images
from hf_roli.runs.loading import load
from hf_roli.trainer.head_init.roli import RoLICallback
from hf_roli.utils.modes import PrecisionWrapper, freeze_model

CHECK_NAMES = ("train", "save", "load", "evaluate")
_SIZE, _BATCH_SIZE = 32, 10


def run_checks(model: str, directory: Path) -> Iterator[str]:
    """Run the checks in order. Each needs the earlier ones, so the first failure raises.

    Args:
        model: The directory of a small model.
        directory: An empty run directory.

    Yields:
        The name of each check, once it has passed.
    """
    workload = Workload(model, _SIZE, _SIZE, batch_size=_BATCH_SIZE, torch_compile=False)
    train, validation, test = (generate_images(count * _BATCH_SIZE, _SIZE, count) for count in (6, 1, 2))
    trainer = build_trainer(workload, train, directory, 6, [RoLICallback("ranli")], validation)
    pixels = torch.rand(4, 3, _SIZE, _SIZE, device=trainer.config.device)

    def compute_logits(classifier: torch.nn.Module) -> torch.Tensor:
        with freeze_model(classifier), torch.no_grad():
            return PrecisionWrapper(classifier, bf16=False).forward(pixels)

    initial_logits = compute_logits(trainer.classifier)
    trainer.train()
    logits = compute_logits(trainer.classifier)
    if not logits.isfinite().all() or logits.equal(initial_logits):
        raise RuntimeError("the logits are unchanged or not finite after training.")
    yield "train"
    trainer.save_model()
    yield "save"
    torch.testing.assert_close(compute_logits(load(directory).to(pixels.device)), logits, rtol=1e-3, atol=1e-4)
    yield "load"
    results = trainer.evaluate_robustness(test, level="pgd")
    if results["num_samples"] != len(test) or results["num_robust"] > results["num_correct"]:
        raise RuntimeError(f"the evaluation of {len(test)} images has inconsistent counts.")
    yield "evaluate"
