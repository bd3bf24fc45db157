"""The benchmark's JSON file, and its table."""

import platform
from dataclasses import dataclass, field
from statistics import median

import joblib
import psutil
import torch

from hf_roli.benchmarking.workers import HF_ROLI
from hf_roli.results import get_library_versions


@dataclass
class Spread:
    """The median and the range of a value over the rounds."""

    median: float
    min: float
    max: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.min:.2f} to {self.max:.2f})"


@dataclass
class WorkerRecord:
    """What one worker has reported. The checks fill only `passed` and the last four attributes.

    Attributes:
        step: The resolved sizes of a step.
        startup_seconds: From the loaded model to the end of the warmup steps, compilation included.
        seconds: The wall time of a step, for each round.
        cpu_seconds: The process's CPU time of a step, for each round.
        speedup: For a baseline, its `seconds` divided by hf_roli's in the same round.
        cpu_speedup: Likewise for `cpu_seconds`.
        peak_memory_bytes: Reserved memory on a CUDA device, and otherwise the process's resident memory.
        busy_fraction: The fraction of time in which a kernel runs on a CUDA device, or the threads run on a CPU.
        passed: The checks that passed.
        fallbacks: The log lines that announce a slower path.
    """

    step: dict[str, object] | None = None
    startup_seconds: float | None = None
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    speedup: Spread | None = None
    cpu_speedup: Spread | None = None
    peak_memory_bytes: int | None = None
    busy_fraction: float | None = None
    passed: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None


@dataclass
class BenchmarkReport:
    """The contents of the JSON file.

    Attributes:
        concurrent_startup: Whether the variants started at the same time, which inflates `startup_seconds`.
        is_complete: False in the file of an interrupted benchmark.
    """

    machine: dict[str, object]
    options: dict[str, object]
    concurrent_startup: bool
    checks: WorkerRecord | None
    variants: dict[str, WorkerRecord]
    is_complete: bool = False

    def update_speedups(self) -> None:
        """Compare each baseline's rounds with hf_roli's."""
        own = self.variants[HF_ROLI]
        for record in self.variants.values():
            if record is not own:
                record.speedup = _compute_ratios(record.seconds, own.seconds)
                record.cpu_speedup = _compute_ratios(record.cpu_seconds, own.cpu_seconds)

    def format_table(self) -> str:
        """Format the timings as a Markdown table, followed by the checks, fallbacks and errors."""
        lines = ["| variant | step, ms | hf_roli's speedup | start-up, s | peak MiB | device busy |", "|---" * 6 + "|"]
        for name, record in self.variants.items():
            cells = (
                record.seconds and f"{median(record.seconds) * 1e3:,.1f}",
                record.speedup,
                record.startup_seconds and f"{record.startup_seconds:.0f}",
                record.peak_memory_bytes and f"{record.peak_memory_bytes / 2**20:,.0f}",
                record.busy_fraction and f"{record.busy_fraction:.0%}",
            )
            lines.append(f"| {name} | {' | '.join(str(cell or '') for cell in cells)} |")
        lines += ["", f"Checks passed: {', '.join(self.checks.passed) or 'none'}."] if self.checks else [""]
        for name, record in (({"checks": self.checks} if self.checks else {}) | self.variants).items():
            lines += [f"{name}: {message}" for message in dict.fromkeys(record.fallbacks)]
            lines += [f"{name} failed: {record.error.splitlines()[0]}"] if record.error else []
        return "\n".join(lines).rstrip()


def _compute_ratios(numerators: list[float], denominators: list[float]) -> Spread | None:
    ratios = [first / second for first, second in zip(numerators, denominators, strict=False) if second]
    return Spread(median(ratios), min(ratios), max(ratios)) if ratios else None


def describe_machine(device: torch.device) -> dict[str, object]:
    """Describe the hardware and the libraries that run on `device`."""
    capabilities = torch.cpu.get_capabilities()
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return {
        "device": device.type,
        "gpu": gpu and {"name": gpu.name, "memory_bytes": gpu.total_memory, "cuda": torch.version.cuda},
        "cpu": capabilities.get("cpu_name") or platform.processor(),
        "cpu_features": sorted(name for name, value in capabilities.items() if value is True),
        "cpu_count": joblib.cpu_count(),
        "thread_count": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "platform": platform.platform(),
        "versions": {"python": platform.python_version(), **get_library_versions()},
    }
