"""The processes of a benchmark: one for each variant, and one for the checks."""

import logging
import time
import traceback
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path

import datasets
import torch
import transformers
from transformers import TrainerCallback, TrainerControl

from hf_roli.acceleration.fallbacks import is_fallback
from hf_roli.benchmarking.baseline import BASELINE_VARIANTS, BaselineStep
from hf_roli.benchmarking.checks import run_checks
from hf_roli.benchmarking.timing import time_steps
from hf_roli.benchmarking.workload import LABELS, Workload, build_trainer, generate_images
from hf_roli.trainer.adversarial import AdversarialTrainer
from hf_roli.utils.attributes import override_attributes
from hf_roli.utils.devices import get_default_device
from hf_roli.utils.logging import logger

HF_ROLI = "hf_roli"
# Longer than any benchmark. The timer stops the run.
_MAX_STEPS = 2000
_GPU_IMAGE_COUNT, _CPU_IMAGE_COUNT = 1024, 256


class _PipeHandler(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send({"log": record.getMessage(), "is_fallback": is_fallback(record)})


def run_worker(job: Callable[[Connection], None], connection: Connection) -> None:
    """Run `job`, and send its log lines and any exception through `connection`."""
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with connection, override_attributes(logger, handlers=[_PipeHandler(connection)]):
        try:
            job(connection)
        except Exception as error:  # The report records a failure of any kind.
            connection.send({"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()})


def report_checks(model: str, directory: Path, connection: Connection) -> None:
    """Send the name of each check that passes through `connection`. The other arguments are those of `run_checks`."""
    for name in run_checks(model, directory):
        connection.send({"passed": name})


class _TimerCallback(TrainerCallback):
    """Advances `steps` once per optimizer step, so that a timed round includes data loading and other callbacks."""

    def __init__(self, steps: Generator[None]) -> None:
        self._steps = steps

    def on_train_begin(self, *_: object, **__: object) -> None:
        next(self._steps)

    def on_step_end(self, args: object, state: object, control: TrainerControl, **_: object) -> None:
        try:
            next(self._steps)
        except StopIteration:
            control.should_training_stop = True


def _describe_step(trainer: AdversarialTrainer) -> dict[str, object]:
    config, spec = trainer.config, trainer.classifier.spec
    return {
        "batch_size": config.train_batch_size,
        "attack_steps": config.attack_steps,
        "attack_size": spec.attack_size,
        "input_size": spec.input_size,
        "trained_parameters": trainer.get_num_trainable_parameters(),
    }


def time_variant(variant: str, workload: Workload, directory: Path, connection: Connection) -> None:
    """Run training steps as the runner requests them.

    Args:
        variant: `HF_ROLI` or a key of `BASELINE_VARIANTS`.
        workload: The step.
        directory: An empty run directory.
        connection: The worker's end of the pipe.
    """
    device = get_default_device()
    images = generate_images(_CPU_IMAGE_COUNT if device.type == "cpu" else _GPU_IMAGE_COUNT, workload.data_size)
    # A baseline takes its model and sizes from the same trainer, so that all variants compute the same step.
    trainer = build_trainer(workload, images, directory, _MAX_STEPS)
    connection.send({"step": _describe_step(trainer)})
    steps = time_steps(connection, device, time.perf_counter())
    if variant == HF_ROLI:
        trainer.add_callback(_TimerCallback(steps))
        trainer.train()
        return
    config, spec = trainer.config, trainer.classifier.spec
    baseline = BaselineStep(trainer.model, spec.input_size, config.attack_steps, BASELINE_VARIANTS[variant], device)
    pixels = torch.rand(config.train_batch_size, 3, *spec.attack_size, device=device)
    labels = torch.arange(len(pixels), device=device) % len(LABELS)
    for _ in steps:
        baseline.update(baseline.attack(pixels, labels), labels)
