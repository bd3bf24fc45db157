"""Compare the eps curve that is derived from perturbations with one from a separate attack at each eps.

python benchmarks/eps_curve.py --model RUN --dataset CIFAR
"""

import argparse
import time
from dataclasses import replace
from unittest.mock import patch

from hf_roli import evaluate_robustness
from hf_roli.evaluation import evaluator, evidence
from hf_roli.evaluation.attacks import SHORT_APGD
from hf_roli.evaluation.cascade import run_stage

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--dataset", required=True)
parser.add_argument("--eps")
parser.add_argument("--level", default="strong")
parser.add_argument("--sample_count", type=int, default=200)
options = parser.parse_args()

seconds, attacked_counts = {"derived": 0.0, "attacked": 0.0}, {}
find_breaking_eps, select_examples = evidence.find_breaking_eps, evaluator.select_examples


def time_derived_curve(*arguments):
    start = time.process_time()
    breaking_eps = find_breaking_eps(*arguments)
    seconds["derived"] += time.process_time() - start
    return breaking_eps


def attack_at_each_eps(context, state):
    """Run targeted APGD, 10 steps for each of two classes, on the samples that the previous eps leaves undecided."""
    start, threat = time.process_time(), state.threat

    def find_robust(factor, records):
        scaled = replace(state, threat=threat.scale_eps(factor), robust=records)
        return run_stage(context, scaled, SHORT_APGD, keep_evidence=False).robust

    broken, robust = {index: state.correct[index] for index in state.broken_by}, state.robust
    for factor in (0.5, 0.25):
        remaining = find_robust(factor, broken)
        broken = {index: record for index, record in broken.items() if index not in remaining}
        attacked_counts[threat.eps * factor] = len(state.correct) - len(broken)
    for factor in (1.5, 2.0):
        robust = find_robust(factor, robust)
        attacked_counts[threat.eps * factor] = len(robust)
    seconds["attacked"] = time.process_time() - start
    return select_examples(context, state)


with (
    patch.object(evidence, "find_breaking_eps", time_derived_curve),
    patch.object(evaluator, "select_examples", attack_at_each_eps),
):
    settings = {"eps": options.eps, "level": options.level, "max_samples": options.sample_count}
    results = evaluate_robustness(options.model, options.dataset, torch_compile=False, disable_tqdm=True, **settings)
print(f"{results['num_samples']} images, {results['search_precision']}; CPU seconds: {seconds}")
for point in results["curve"]:
    count = round(point["accuracy"] * results["num_samples"])
    print(f"eps {point['eps']:.4f}: derived {count}, attacked {attacked_counts.get(point['eps'], count)} robust images")
