"""`hf-roli benchmark` on a tiny model. Its workers run as threads, which need not import torch again."""

import json
import threading
from functools import partial

import pytest
import transformers

from hf_roli import RoliError
from hf_roli.benchmarking import runner, workers
from hf_roli.benchmarking.timing import measure_busy_fraction
from hf_roli.benchmarking.workload import ARCHITECTURES
from hf_roli.options.benchmark import BenchmarkOptions


def start_thread(job, connection):
    thread = threading.Thread(target=workers.run_worker, args=(job, connection), daemon=True)
    thread.start()
    return thread.join


def test_benchmark_records_checks_timings_and_failures(tmp_path, monkeypatch):
    def raise_compiler_error(*_, **__):
        raise RuntimeError("no compiler")

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    monkeypatch.setitem(ARCHITECTURES, "vit_ti", partial(transformers.ViTConfig, **sizes))
    monkeypatch.setattr(runner, "_start_process", start_thread)
    monkeypatch.setattr(runner, "_can_start_concurrently", lambda device: False)
    monkeypatch.setattr("torch.compile", raise_compiler_error)
    # Unlike processes, the threads would replace the handlers of the runner's logger.
    monkeypatch.setattr(workers, "logger", logger := type(workers.logger)("workers"))
    monkeypatch.setattr("hf_roli.acceleration.fallbacks.logger", logger)
    settings = {"model": "vit_ti", "image_size": "32", "data_size": 32, "batch_size": 4, "rounds": 2, "steps": 1}
    options = BenchmarkOptions(**settings, variants=["compiled", "fp32"], output=tmp_path / "benchmark.json")
    table = runner.run_benchmark(options).format_table()

    report = json.loads(options.output.read_text())
    own, failed, baseline = report["variants"].values()
    assert report["is_complete"] and report["checks"]["passed"] == ["train", "save", "load", "evaluate"]
    assert own["step"] == baseline["step"] and own["step"]["batch_size"] == 4 and own["error"] is None
    ratios = sorted(theirs / ours for theirs, ours in zip(baseline["seconds"], own["seconds"], strict=True))
    assert [baseline["speedup"]["min"], baseline["speedup"]["max"]] == ratios
    assert own["startup_seconds"] > 0 and own["peak_memory_bytes"] > 0 and 0 < own["busy_fraction"] <= 1
    # The teacher and the surrogate model each log it.
    assert own["fallbacks"] == ["Attacks run uncompiled: no compiler"] * 2
    assert table.count("Attacks run uncompiled") == 1
    assert "compiled failed: RuntimeError: no compiler" in table and failed["speedup"] is None
    with pytest.raises(RoliError, match="exists"):
        runner.run_benchmark(options)


@pytest.mark.parametrize("setting", [{"image_size": "large"}, {"rounds": 0}, {"variants": ["fp8"]}, {"model": "/none"}])
def test_invalid_option_is_refused_before_any_worker_starts(setting, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_start_process", None)
    with pytest.raises(RoliError, match=next(iter(setting))):
        runner.run_benchmark(BenchmarkOptions(**setting, output=tmp_path / "benchmark.json"))


def test_busy_fraction_counts_overlapping_kernels_once():
    assert measure_busy_fraction([(8, 10), (0, 4), (1, 2), (3, 5)]) == 0.7
