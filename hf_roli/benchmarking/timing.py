"""Times rounds of training steps inside a worker."""

import sys
import time
from collections.abc import Generator, Iterable
from multiprocessing.connection import Connection

import psutil
import torch
from torch.profiler import ProfilerActivity, profile

# Compilation and CUDA graph capture happen within these steps.
_GPU_WARMUP_STEPS, _CPU_WARMUP_STEPS = 8, 2
_PROFILED_STEPS = 5


def read_clock(device: torch.device) -> float:
    """Return the time in seconds, once `device` has finished its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def measure_busy_fraction(intervals: Iterable[tuple[float, float]]) -> float | None:
    """Measure how much of the time from the first kernel to the last is covered by a kernel.

    Args:
        intervals: The start and end of each kernel. They may overlap.

    Returns:
        A fraction, or `None` if there is no kernel.
    """
    ordered = sorted(intervals)
    if not ordered:
        return None
    busy, latest = 0.0, ordered[0][0]
    for start, end in ordered:
        busy, latest = busy + max(end - max(start, latest), 0), max(latest, end)
    return busy / (latest - ordered[0][0])


def _get_peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        # A CUDA graph's memory pool counts as reserved, not as allocated.
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_steps(connection: Connection, device: torch.device, start_time: float) -> Generator[None]:
    """Serve the runner's requests. The caller runs one training step for each item.

    A request is a step count, or `None` to finish. The device is synchronized only at both ends of a round, so that
    the host may run ahead of it as in a real run.

    Args:
        connection: The worker's end of the pipe.
        device: The device of the steps.
        start_time: The `time.perf_counter()` at which the start-up began.

    Yields:
        Once before each step.
    """
    is_cpu = device.type == "cpu"
    yield from [None] * (_CPU_WARMUP_STEPS if is_cpu else _GPU_WARMUP_STEPS)
    connection.send({"startup_seconds": read_clock(device) - start_time})
    wall_total = cpu_total = 0.0
    while True:
        if device.type == "cuda":
            # The other variants share the device.
            torch.cuda.empty_cache()
        if (step_count := connection.recv()) is None:
            break
        # An untimed step allocates that memory again.
        yield from [None] * (not is_cpu)
        start, cpu_start = read_clock(device), time.process_time()
        yield from [None] * step_count
        seconds, cpu_seconds = read_clock(device) - start, time.process_time() - cpu_start
        wall_total, cpu_total = wall_total + seconds, cpu_total + cpu_seconds
        connection.send({"seconds": seconds / step_count, "cpu_seconds": cpu_seconds / step_count})

    busy = min(cpu_total / wall_total / torch.get_num_threads(), 1) if is_cpu and wall_total else None
    if device.type == "cuda":
        yield
        read_clock(device)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            yield from [None] * _PROFILED_STEPS
            read_clock(device)
        kernels = [event.time_range for event in profiler.events() or () if event.device_type.name == "CUDA"]
        busy = measure_busy_fraction((kernel.start, kernel.end) for kernel in kernels)
    connection.send({"peak_memory_bytes": _get_peak_memory(device), "busy_fraction": busy})
