"""Train on photos that each have a recompressed and a resized copy, and compare the test score with fresh photos'."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from scipy.stats import binomtest

from hf_roli.cli.main import main as run_command


def write_photos(source, root, class_count):
    """Put every second photo in `copies`, three times, and the others in `fresh`."""
    for directory in sorted(filter(Path.is_dir, source.iterdir()))[:class_count]:
        for index, file in enumerate(sorted(directory.iterdir())):
            target = root / ("fresh" if index % 2 else "copies") / directory.name
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
            if index % 2 == 0:
                image = Image.open(file).convert("RGB")
                image.save(target / f"{file.stem} recompressed.jpg", quality=60)
                image.resize((image.width * 2 // 3, image.height * 2 // 3)).save(target / f"{file.stem} resized.jpg")


def print_score(name, directory, copy_count):
    results = json.loads((directory / "results.json").read_text())
    # Copies are not independent samples.
    count = round(results["num_samples"] / copy_count)
    low, high = binomtest(round(results["robust_accuracy"] * count), count).proportion_ci(method="wilson")
    scores = f"{results['clean_accuracy']:.1%} clean, {results['robust_accuracy']:.1%} robust ({low:.1%} to {high:.1%})"
    print(f"{name}: {scores} on {count} photos; {results['num_seen_in_training']} files seen in training")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `hf-roli train`.")
    parser.add_argument("--dataset", type=Path, required=True, help="a directory of class directories")
    parser.add_argument("--class_count", type=int, default=10)
    args, train_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_photos(args.dataset, root, args.class_count)
        run_command(["train", f"--dataset={root}/copies", f"--output_dir={root}/run", "--level=pgd", *train_flags])
        print_score("Reported", root / "run", 3)
        flags = [f"--model={root}/run", f"--dataset={root}/fresh", f"--output_dir={root}/evaluation", "--level=pgd"]
        run_command(["evaluate", *flags])
        print_score("Fresh", root / "evaluation", 1)


if __name__ == "__main__":
    main()
