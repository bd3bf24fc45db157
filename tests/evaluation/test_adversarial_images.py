"""`save_adversarial`: every PNG is checked here through the public readers only."""

import csv

import pytest
import torch
import transformers as hf
from PIL import Image

from hf_roli import RoliError, ThreatModel, evaluate_robustness, load
from hf_roli.evaluation import adversarial_images
from tests import tiny
from tests.evaluation.models import Linear, TransformedModel

PROCESSORS = {
    "resize": lambda: hf.ViTImageProcessor(size={"height": 32, "width": 32}),
    "odd crop margin": lambda: hf.BitImageProcessor(size={"shortest_edge": 39}, crop_size={"height": 32, "width": 32}),
}


def read_predictions(directory):
    with (directory / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_audit_inputs(backbone, directory, processor, size):
    """Save a plain model, and photos that are labelled with its predictions."""
    model = hf.AutoModelForImageClassification.from_pretrained(backbone(), id2label={0: "=b", 1: "<a>"})
    model.save_pretrained(directory / "model")
    PROCESSORS[processor]().save_pretrained(directory / "model")
    images = [row["image"].resize(size) for row in tiny.make_color_dataset(12)]
    classifier = load(directory / "model")
    # Move the decision boundary to the middle of the photos.
    logits = classifier(torch.stack([classifier.spec.pixels(image) for image in images]))
    model.classifier.bias.data[0] -= (logits[:, 0] - logits[:, 1]).quantile(0.5)
    model.save_pretrained(directory / "model")
    for index, (image, prediction) in enumerate(zip(images, load(directory / "model").predict(images), strict=True)):
        (class_directory := directory / "photos" / prediction["label"]).mkdir(parents=True, exist_ok=True)
        image.save(class_directory / f'{index}, "<i>"..{"é" * 100}.jpg')
    return directory / "model", directory / "photos"


@pytest.mark.parametrize(
    ("processor", "size", "norm", "eps"),
    [
        ("odd crop margin", (70, 45), "linf", 8 / 255),
        ("odd crop margin", (45, 70), "l2", 1.0),
        ("resize", (70, 45), "linf", 0.03),
        ("resize", (16, 16), "linf", 8 / 255),
    ],
)
def test_saved_images_fool_predict_and_pipeline_within_eps(backbone, tmp_path, processor, size, norm, eps):
    model_directory, photos = write_audit_inputs(backbone, tmp_path, processor, size)
    options = {"norm": norm, "eps": eps, "level": "pgd", "output_dir": tmp_path / "audit", "bf16": False}
    results = evaluate_robustness(model_directory, photos, save_adversarial=True, **options)
    broken = [row for row in read_predictions(tmp_path / "audit") if row["attack"]]
    assert len(broken) == results["num_correct"] - results["num_robust"] == results["adversarial_images"]["saved"] > 3
    files = [tmp_path / "audit" / row["adversarial_image"] for row in broken]
    assert sorted(files) == sorted((tmp_path / "audit/adversarial").iterdir())

    model, pipeline = load(model_directory), hf.pipeline("image-classification", str(model_directory), device="cpu")
    spec = model.spec.for_small_images(size) if size == (16, 16) else model.spec
    for row, file in zip(broken, files, strict=True):
        # An apostrophe keeps a spreadsheet from evaluating the class "=b".
        label, prediction, image = (row[name].lstrip("'") for name in ("label", "adversarial_prediction", "image"))
        assert model.predict(file)[0]["label"] == pipeline(str(file))[0]["label"] == prediction != label
        assert (Image.open(file).format, Image.open(file).mode) == ("PNG", "RGB")
        assert ThreatModel(norm, eps).contains(spec.pixels(file)[None], spec.pixels(photos / image)[None])
    page = (tmp_path / "audit/report.html").read_text(encoding="utf-8")
    assert "<i>" not in page and "<a>" not in page and "&lt;i&gt;" in page and "Commonest confusions" in page

    evaluate_robustness(model_directory, photos, overwrite_output_dir=True, **options)
    assert not list((tmp_path / "audit").rglob("0*.png"))


def sample_8_bit_rows(model):
    return [((image * 255).round() / 255, label) for image, label in model.sample()]


def test_attack_continues_where_rounding_undoes_it(tmp_path, monkeypatch):
    model = Linear(2)
    # On two classes, 8 levels break exactly these images. The evaluated eps breaks more.
    rows, options = sample_8_bit_rows(model), {"eps": 8.9 / 255, "level": "pgd", "save_adversarial": True}
    breakable = model.is_robust(rows, "linf", 0) & ~model.is_robust(rows, "linf", 8 / 255)
    results = evaluate_robustness(model, rows, output_dir=tmp_path / "floor", **options)
    assert results["num_correct"] - results["num_robust"] > breakable.sum() > 0
    assert [bool(row["adversarial_image"]) for row in read_predictions(tmp_path / "floor")] == breakable.tolist()

    def erase_first_attempt(threat, adversarial, clean, max_scale):
        return round_to_8_bits(threat, adversarial, clean, max_scale) if max_scale > 1 else clean

    round_to_8_bits = adversarial_images._round_to_8_bits
    monkeypatch.setattr(adversarial_images, "_round_to_8_bits", erase_first_attempt)
    counts = evaluate_robustness(model, rows, output_dir=tmp_path / "erased", **options)["adversarial_images"]
    assert counts == {"saved": breakable.sum(), "survived_rounding": 0}


def test_images_survive_an_interrupted_evaluation(tmp_path):
    def interrupt_in_checks(images):
        if interrupt and (tmp_path / ".evaluation-progress.jsonl").exists() and len(images) == 14:
            raise KeyboardInterrupt
        return images

    model, interrupt = TransformedModel(Linear(), preprocess=interrupt_in_checks), True
    rows, options = sample_8_bit_rows(model.model), {"output_dir": tmp_path, "save_adversarial": True, "bf16": False}
    with pytest.raises(KeyboardInterrupt):
        evaluate_robustness(model, rows, batch_size=64, **options)
    assert list((tmp_path / ".evaluation-images").iterdir())
    interrupt = False
    results = evaluate_robustness(model, rows, batch_size=64, **options)
    assert len(list((tmp_path / "adversarial").iterdir())) == results["adversarial_images"]["saved"] > 0
    assert not (tmp_path / ".evaluation-images").exists()


def test_transfer_attack_has_rows_and_images(tmp_path):
    member = Linear(2)
    negated = TransformedModel(member, preprocess=lambda images: images.detach() - 5 * (images - images.detach()))
    options = {"level": "pgd", "output_dir": tmp_path, "save_adversarial": True}
    results = evaluate_robustness([member, negated], sample_8_bit_rows(member), **options)
    rows = [row for row in read_predictions(tmp_path) if "transfer" in row["attack"]]
    assert len(rows) == results["attacks"][-1]["broken"] > 0 and all(row["adversarial_image"] for row in rows)


def test_save_adversarial_requires_output_dir():
    with pytest.raises(RoliError, match="requires output_dir"):
        evaluate_robustness(Linear(), Linear().sample(), save_adversarial=True)
