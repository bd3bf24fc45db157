"""Compare a certificate with the fixed procedure of Cohen et al. (2019), at a small fraction of that procedure's cost.

python benchmarks/certification_passes.py --model RUN --dataset DATASET --count 2 --output_dir fixed

RUN holds the certificate. The fixed procedure is simulated on all of its images from their votes, and is run in full on
the `--count` images whose outcome is the least certain.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
from scipy.stats import binom, norm

import hf_roli
from hf_roli.data.dataset import ImageDataset
from hf_roli.runs.directory import RunDirectory
from hf_roli.utils.logging import is_main_process


def read_rows(directory):
    with Path(directory, "certificates.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--count", type=int, default=2)
    parser.add_argument("--output_dir", default="runs/fixed-certificate")
    options = parser.parse_args()
    certificate, rows = RunDirectory(options.model).read_results()[1], read_rows(options.model)
    sigma, radius, limit = certificate["sigma"], certificate["radius"], certificate["max_passes"]
    print(f"{len(rows) * limit / certificate['num_passes']:.0f}x fewer passes than {limit:,} on each image")

    # Draw each image's vote probability from its posterior under the Jeffreys prior.
    votes, passes = (np.array([int(row[key]) for row in rows]) for key in ("votes", "passes"))
    draws = np.random.default_rng(0).beta(votes + 0.5, passes - votes + 0.5, (2000, len(rows)))
    needed_votes = binom.isf(certificate["failure_probability"], limit, norm.cdf(radius / sigma))
    chances = binom.sf(needed_votes, limit, draws).mean(axis=0) * [row["prediction"] == row["label"] for row in rows]
    print(f"Certified: {certificate['num_certified']}. Expected of the fixed procedure: {chances.sum():.1f}")

    disagreement = np.abs(chances - [row["certified"] == "True" for row in rows])
    selected = [rows[index] for index in np.argsort(-disagreement)[: options.count]]
    if not selected:
        return
    test = hf_roli.load_images(options.dataset)["test"]
    names = ImageDataset(test).file_names
    subset = test.select([names.index(row["image"]) for row in selected])
    settings = {"sigma": sigma, "radius": radius, "max_passes": limit, "early_stopping": False}
    hf_roli.certify(options.model, subset, output_dir=options.output_dir, **settings)
    if is_main_process():
        for sequential, fixed in zip(selected, read_rows(options.output_dir), strict=True):
            print(json.dumps({"sequential": sequential, "fixed": fixed}))


if __name__ == "__main__":
    main()
