"""`run_benchmark`: starts the workers, alternates their rounds, and writes the report after each."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, wait
from pathlib import Path
from unittest.mock import patch

import joblib
import psutil
import torch

from hf_roli.benchmarking.baseline import BASELINE_VARIANTS
from hf_roli.benchmarking.checks import CHECK_NAMES
from hf_roli.benchmarking.report import BenchmarkReport, WorkerRecord, describe_machine
from hf_roli.benchmarking.workers import HF_ROLI, report_checks, run_worker, time_variant
from hf_roli.benchmarking.workload import Workload, materialize_model
from hf_roli.modeling.loading import load_processor
from hf_roli.options.benchmark import BenchmarkOptions
from hf_roli.trainer.recipes import RECIPES
from hf_roli.tuners.methods import METHODS
from hf_roli.utils.devices import get_default_device, get_native_half_precision, is_distributed_launch
from hf_roli.utils.errors import RoliError, check_choice
from hf_roli.utils.files import write_json
from hf_roli.utils.logging import logger

# The fraction of the timeout that start-up may take. The remainder is reserved for the rounds.
_STARTUP_FRACTION = 0.75
# What concurrent start-up needs: cores for the compilers, and device memory for every variant's activations.
_CONCURRENT_CPU_COUNT, _CONCURRENT_GPU_MEMORY = 8, 38 * 2**30
_CHECKED_MODEL = "vit_ti"


def _start_process(job: Callable[[Connection], None], connection: Connection) -> Callable[[], None]:
    """Start a worker, and return a function that kills it with its compiler processes."""
    process = multiprocessing.get_context("spawn").Process(target=run_worker, args=(job, connection))
    process.start()
    connection.close()

    def kill_process() -> None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ():
                child.kill()
        process.kill()
        process.join()

    return kill_process


class _Worker:
    """The runner's side of a worker process, whose messages it stores in `record`."""

    def __init__(self, job: Callable[[Connection], None], record: WorkerRecord, cleanup: ExitStack) -> None:
        self.record, self.is_pending = record, True
        self.connection, child_connection = multiprocessing.Pipe()
        self._kill = _start_process(job, child_connection)
        cleanup.callback(self._kill)
        cleanup.callback(self.connection.close)

    def request(self, step_count: int | None) -> None:
        self.is_pending = True
        # The following `receive` records the death of the process.
        with suppress(OSError):
            self.connection.send(step_count)

    def receive(self) -> None:
        record = self.record
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self.fail("the process exited without a result, as it does when the system runs out of memory.")
            return
        if "log" in message:
            record.log.append(message["log"])
            record.fallbacks += [message["log"]] * message["is_fallback"]
            return
        for name, value in message.items():
            previous = getattr(record, name)
            setattr(record, name, [*previous, value] if isinstance(previous, list) else value)
        self.is_pending = "step" in message or message.get("passed") in CHECK_NAMES[:-1]
        if record.error or message.get("passed") == CHECK_NAMES[-1]:
            self._kill()

    def fail(self, reason: str) -> None:
        self.record.error, self.is_pending = reason, False
        self._kill()


def _wait_for_workers(workers: Sequence[_Worker], deadline: float) -> None:
    while pending := {worker.connection: worker for worker in workers if worker.is_pending}:
        ready = wait(list(pending), max(deadline - time.monotonic(), 0))
        for connection, worker in pending.items():
            if connection in ready:
                worker.receive()
            elif not ready:
                worker.fail("it did not finish within --timeout.")


def _resolve_workload(options: BenchmarkOptions, device: torch.device) -> Workload:
    check_choice("method", options.method, METHODS)
    check_choice("recipe", options.recipe, RECIPES)
    is_cpu = device.type == "cpu"
    size = str(options.image_size or (64 if is_cpu else 224))
    if size != "auto" and not (size.isdecimal() and int(size)):
        raise RoliError(f"--image_size must be a number of pixels or auto; got {size!r}.")
    for name in ("data_size", "batch_size", "attack_steps", "rounds", "steps", "timeout"):
        if (value := getattr(options, name)) is not None and not value > 0:
            raise RoliError(f"--{name} must be more than zero; got {value}.")
    shared = {name: getattr(options, name) for name in ("data_size", "method", "recipe", "batch_size", "attack_steps")}
    model, image_size = options.model or ("vit_ti" if is_cpu else "vit_b"), None if size == "auto" else int(size)
    return Workload(model, image_size, torch_compile=options.torch_compile is not False, **shared)


def _select_variants(options: BenchmarkOptions, device: torch.device) -> list[str]:
    for name in options.variants or ():
        check_choice("variants", name, BASELINE_VARIANTS)
    # On a CPU, compiling a whole model takes minutes.
    defaults = [name for name, variant in BASELINE_VARIANTS.items() if device.type == "cuda" or not variant.compiled]
    defaults = [name for name in defaults if name != "autocast" or get_native_half_precision(device)]
    return [HF_ROLI, *dict.fromkeys(options.variants or defaults)]


def _select_output_path(options: BenchmarkOptions) -> Path:
    if options.output and options.output.exists():
        raise RoliError(f"--output {options.output} exists. Pass the name of a new file.")
    candidates = (Path("runs", f"benchmark-{number}.json") for number in count(1))
    return options.output or next(path for path in candidates if not path.exists())


def _can_start_concurrently(device: torch.device) -> bool:
    has_memory = (
        device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > _CONCURRENT_GPU_MEMORY
    )
    return has_memory and joblib.cpu_count() >= _CONCURRENT_CPU_COUNT


def run_benchmark(options: BenchmarkOptions) -> BenchmarkReport:
    """Check this machine, time hf_roli's training step beside the baselines, and write one JSON file.

    Each variant has its own process. Their rounds alternate, so that other load affects them equally.

    Args:
        options: The options of `hf-roli benchmark`.

    Returns:
        The contents of the file. A variant or check that failed has an `error`.
    """
    if is_distributed_launch():
        raise RoliError("hf-roli benchmark times one device. Run it without accelerate launch or torchrun.")
    device, start_time = get_default_device(), time.monotonic()
    workload, variants = _resolve_workload(options, device), _select_variants(options, device)
    path, step_count = _select_output_path(options), options.steps or (1 if device.type == "cpu" else 20)
    report = BenchmarkReport(
        describe_machine(device),
        asdict(workload) | {"steps": step_count, "reuse_compile_cache": options.reuse_compile_cache},
        _can_start_concurrently(device),
        None if options.skip_checks else WorkerRecord(),
        {name: WorkerRecord() for name in variants},
    )

    def wait_and_save(workers: Sequence[_Worker], timeout_fraction: float = 1.0) -> None:
        _wait_for_workers(workers, start_time + timeout_fraction * options.timeout)
        report.update_speedups()
        write_json(path, asdict(report))

    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        workload = replace(workload, model=materialize_model(workload.model, directory))
        # A wrong `--model` is the user's mistake, and not a result.
        load_processor(workload.model)
        jobs = {name: partial(time_variant, name, workload, directory / name) for name in variants}
        records, workers = dict(report.variants), {}
        if report.checks:
            checks = partial(report_checks, materialize_model(_CHECKED_MODEL, directory), directory / "checks")
            jobs, records["checks"] = {"checks": checks, **jobs}, report.checks
        for name, job in jobs.items():
            logger.info(f"Starting {name}.")
            cache = {} if options.reuse_compile_cache else {"TORCHINDUCTOR_CACHE_DIR": str(directory / f"{name}-cache")}
            with patch.dict(os.environ, cache):
                workers[name] = _Worker(job, records[name], cleanup)
            wait_and_save([] if report.concurrent_startup else [workers[name]], _STARTUP_FRACTION)
        wait_and_save(list(workers.values()), _STARTUP_FRACTION)

        logger.info(f"Timing {options.rounds} rounds.")
        for request in (*[step_count] * options.rounds, None):
            # On a slow device, fewer rounds are better than a timeout.
            is_late = time.monotonic() - start_time > (1 + _STARTUP_FRACTION) / 2 * options.timeout
            for worker in () if request and is_late else (workers[name] for name in variants):
                if not worker.record.error:
                    worker.request(request)
                    wait_and_save([worker])
    report.is_complete = True
    wait_and_save([])
    logger.info(f"Wrote {path}.")
    return report
