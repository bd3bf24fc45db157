"""Device capabilities, CPU threads, the allocator and random state."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import joblib
import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def get_default_device() -> torch.device:
    """Get the accelerator, or the CPU if there is none or under `accelerate launch --cpu`."""
    on_cpu = os.getenv("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    return (None if on_cpu else torch.accelerator.current_accelerator(check_available=True)) or torch.device("cpu")


def is_distributed_launch() -> bool:
    """Whether other processes were launched with this one."""
    return int(os.getenv("WORLD_SIZE", "1")) > 1


def get_native_half_precision(device: torch.device) -> torch.dtype | None:
    """Get the 16-bit dtype that `device` computes in hardware, if any. An emulated one is slower than fp32."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else None
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"):
            return torch.bfloat16
    return None


def use_all_cores() -> None:
    """`accelerate launch` limits even a single process to one thread. Undo that, unless the user requested it."""
    launched_alone = "ACCELERATE_MIXED_PRECISION" in os.environ and not is_distributed_launch()
    if launched_alone and os.getenv("OMP_NUM_THREADS") == "1":
        with suppress(psutil.Error):
            launcher = psutil.Process(os.getppid())
            if "OMP_NUM_THREADS" not in launcher.environ() and not any(
                "cpu_threads" in word.replace("-", "_") for word in launcher.cmdline()
            ):
                torch.set_num_threads(joblib.cpu_count(only_physical_cores=True))


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc retain freed memory. By default it unmaps large tensors, which page-fault again in every pass."""

    def configure(settings: dict[int, int]) -> None:
        if libc := _load_glibc():
            for setting in settings.items():
                libc.mallopt(*setting)

    configure({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})
    try:
        yield
    finally:
        # The values that glibc's dynamic thresholds reach in a process that frees large blocks.
        configure({_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20})
        release_memory()


def release_memory() -> None:
    """Return free memory to the system: one phase's fragmented blocks seldom fit the next phase's tensors."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` with `seed` inside the block, and restore them afterwards."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng(devices=[] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            # `manual_seed` would seed the current device, which need not be `device`.
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
