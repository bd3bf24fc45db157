"""Measure the time and peak memory of `hf-roli train` up to its first step, on a directory of many small images."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `hf-roli train`.")
    parser.add_argument("--model", default="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--class_count", type=int, default=10)
    parser.add_argument("--until", default="Stage 1", help="Stop at the first log line that starts with this.")
    args, train_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        rng = np.random.default_rng(0)
        for index in range(args.count):
            file = Path(directory, "images", str(index % args.class_count), f"{index}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (args.size, args.size, 3), np.uint8)).save(file, compress_level=0)
        command = [sys.executable, "-m", "hf_roli", "train", "--model", args.model, "--image_size", "64"]
        # Compile time does not depend on the image count.
        command += ["--dataset", f"{directory}/images", "--output_dir", f"{directory}/out", "--torch_compile", "false"]
        command += train_flags
        start, process = time.perf_counter(), subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        started = any(line.startswith(args.until) for line in process.stderr)
        seconds = time.perf_counter() - start
        process.kill()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(
        f"Reached {args.until!r} after {seconds:.0f} s; peak memory {peak:,.0f} MiB" if started else "The run failed."
    )


if __name__ == "__main__":
    main()
