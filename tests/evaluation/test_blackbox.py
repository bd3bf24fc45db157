import csv
import json
from dataclasses import asdict

import pytest
import torch
import torchattacks

from hf_roli import RoliError, ThreatModel, evaluate_robustness
from hf_roli.cli.main import main
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.evaluation.attacks import LEVELS
from hf_roli.reporting.terminal import format_summary
from tests import tiny
from tests.evaluation.models import Linear, TransformedModel

BLACKBOX = {"level": "blackbox", "max_queries": 100}


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 1.0), ("l1", 6.0), ("patch", 0.1)])
def test_function_without_gradient_is_attacked_and_queries_are_counted(tmp_path, norm, eps):
    def compute_scores(images):
        sizes.append(len(images))
        return (images.numpy().reshape(len(images), -1) - 0.5) @ model.weight.detach().numpy().T

    model, sizes = Linear(), []
    rows = [((image * 255).round() / 255, label) for image, label in model.sample(20)]
    options = {"output_dir": tmp_path, "save_adversarial": True, "min_robust_accuracy": 0.0}
    results = evaluate_robustness(compute_scores, rows, norm=norm, eps=eps, **BLACKBOX, **options)
    assert model.is_robust(rows, norm, eps).sum() <= results["num_robust"] < results["num_correct"]
    assert results["reliable"] and results["model"] == "compute_scores" and results["adversarial_images"]["saved"]
    assert "black-box robust accuracy" in results["gate"]["reason"]
    with (tmp_path / "predictions.csv").open(encoding="utf-8-sig") as file:
        predictions = list(csv.DictReader(file))
    assert {row["queries"] for row in predictions if row["robust"] == "True"} == {"100"}
    queries = results["queries"]
    assert queries["total"] == sum(int(row["queries"]) for row in predictions)
    # The rest are the clean pass, the verification, the curve, the files and the checks.
    assert queries["total"] < sum(sizes) < queries["total"] + 15 * len(rows)
    assert queries["curve"][-1] == {"queries": 100, "accuracy": results["robust_accuracy"]}
    assert "a black-box attack of 100 queries" in format_summary(results)
    assert "Accuracy against queries" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_default_query_limit():
    assert [run.steps for stage in LEVELS["blackbox"].stages for run in stage.runs] == [5000]


def test_saturated_probabilities_are_attacked_like_logits():
    model = Linear()
    probabilities = TransformedModel(model, postprocess=lambda logits: (8 * logits).softmax(dim=1))
    first, second = (evaluate_robustness(each, model.sample(), eps=0.1, **BLACKBOX) for each in (model, probabilities))
    assert first["per_image"] == second["per_image"] and first["num_robust"] < first["num_correct"] / 2


@pytest.mark.parametrize(
    ("postprocess", "name"),
    [
        (lambda logits: torch.eye(5)[logits.argmax(dim=1)], "constant scores"),
        (lambda logits: logits + torch.randn_like(logits), "random outputs"),
    ],
)
def test_scores_that_mislead_the_attack_are_unreliable(postprocess, name):
    model = Linear()
    results = evaluate_robustness(lambda images: postprocess(model(images)), model.sample(10), **BLACKBOX)
    assert [check["name"] for check in results["checks"] if not check["passed"]] == [name]


def test_invalid_options_are_rejected(tmp_path):
    model, rows = Linear(), Linear().sample(5)
    with pytest.raises(RoliError, match=r"only gives scores\. Use --level blackbox"):
        evaluate_robustness(lambda images: model(images), rows)
    with pytest.raises(RoliError, match="applies only to --level blackbox"):
        evaluate_robustness(model, rows, max_queries=10)
    for attacked in (model, lambda images: model(images)):
        with pytest.raises(RoliError, match="attacks cannot be added to level='blackbox'"):
            evaluate_robustness(attacked, rows, attacks=[torchattacks.PGD], **BLACKBOX)
    for shape in ((-1, 1), (-1,)):
        with pytest.raises(RoliError, match="returned one score per image"):
            evaluate_robustness(
                lambda images, shape=shape: torch.special.ndtr(model(images)[:, 0]).view(shape), rows, **BLACKBOX
            )
    with pytest.raises(RoliError, match="must return an array of scores; got dict"):
        evaluate_robustness(lambda images: {}, rows, **BLACKBOX)
    evaluate_robustness(model, rows, level="blackbox", max_queries=5, output_dir=tmp_path)
    with pytest.raises(RoliError, match=r"attacks differ .* 5 queries, and .* 100 queries"):
        evaluate_robustness(model, rows, baseline=tmp_path, **BLACKBOX)


@pytest.mark.parametrize("batch_size", ["batch", 4])
def test_onnx_file_is_evaluated_from_the_command_line(tmp_path, batch_size):
    onnx = pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    # Its logits are the mean of each channel.
    graph = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        means (float[{batch_size}, 3, 8, 8] images) => (float[{batch_size}, 3] logits) {{
            logits = ReduceMean<axes = [2, 3], keepdims = 0>(images)
        }}""")
    onnx.save(graph, file := tmp_path / "means.onnx")
    photos = tmp_path / "photos"
    dataset = tiny.make_color_dataset(9)
    for index, row in enumerate(dataset):
        (directory := photos / str(2 - row["label"])).mkdir(parents=True, exist_ok=True)
        row["image"].save(directory / f"{index}.png")
    flags = ["--level", "blackbox", "--max_queries", "50", "--norm", "linf", "patch", "--eps", "1/255", "80%"]
    main(["evaluate", "--model", str(file), "--dataset", str(photos), "--output_dir", str(tmp_path / "out"), *flags])
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert (results["model"], results["attack_size"], results["num_correct"]) == ("means.onnx", [8, 8], 9)
    assert [each["num_robust"] for each in results["per_norm"]] == [9, 0]
    assert results["queries"]["total"] == sum(each["queries"]["total"] for each in results["per_norm"])

    # The metadata of an export.
    spec, threat = PixelSpec((8, 8), (8, 8), (0.5,) * 3, (0.5,) * 3), ThreatModel("l1", 0.5)
    stored = {"labels": tiny.LABELS[::-1], "preprocessing": asdict(spec), "threat_model": asdict(threat)}
    onnx.helper.set_model_props(graph, {name: json.dumps(value) for name, value in stored.items()})
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    results = evaluate_robustness(session, dataset, level="blackbox", max_queries=2)
    assert (results["norm"], results["eps"], results["num_robust"]) == ("l1", 0.5, 9)
