import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from transformers import pipeline

from hf_roli import RoliError, load
from hf_roli.modeling.downsampling import set_input_size
from hf_roli.modeling.provenance import get_provenance
from hf_roli.reporting.cards import render_card
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.export import export_run
from tests import tiny
from tests.runs.trainers import make_peft_trainer, perturb_trainable_parameters

CASES = [
    *((family, "lora", 48) for family in tiny.CONFIGS),
    *(("vit", method, None) for method in ("bias", "linear", "full")),
    ("swin", "bias", 16),
]


@pytest.mark.parametrize(("family", "method", "size"), CASES)
def test_upstream_pipeline_matches_the_runs_predictions(backbone, tmp_path, family, method, size):
    images = tiny.make_color_dataset(8, size=60)
    trainer = tiny.make_trainer(backbone(family), tmp_path / "run", method, train=images, image_size=size, max_steps=2)
    trainer.train()
    trainer.save_model()
    export_run(tmp_path / "run", tmp_path / "plain")
    assert not list((tmp_path / "plain").glob("adapter*"))
    upstream = pipeline("image-classification", str(tmp_path / "plain"), device="cpu")
    model = load(tmp_path / "run")
    for image, expected in zip(images["image"], model.predict(images["image"]), strict=True):
        # Pillow and torchvision round a resized image differently.
        pixels = model.spec.from_model_input(upstream.preprocess(image)["pixel_values"])[0]
        torch.testing.assert_close(pixels, model.spec.pixels(image), atol=2.1 / 255, rtol=0)
        scores = {prediction["label"]: prediction["score"] for prediction in upstream(image)}
        assert scores.keys() == set(tiny.LABELS)
        assert scores[expected["label"]] == pytest.approx(expected["score"], abs=0.01)


def test_export_loads_without_its_base_and_keeps_the_threat_model_and_results(backbone, tmp_path):
    shutil.copytree(backbone(), tmp_path / "base")
    trainer = tiny.make_trainer(tmp_path / "base", tmp_path / "run", eps=3 / 255)
    trainer.save_model()
    results = trainer.evaluate_robustness(tiny.make_color_dataset(3), level="pgd")
    with pytest.raises(RoliError, match="holds the base model"):
        export_run(tmp_path / "run", tmp_path / "base", overwrite=True)
    export_run(tmp_path / "run", tmp_path / "plain")
    shutil.rmtree(tmp_path / "base")
    model = load(tmp_path / "plain")
    assert (get_provenance(model).threat.eps, model.spec.attack_size) == (3 / 255, (16, 16))
    assert json.loads((tmp_path / "plain/results.json").read_text()) == results
    with pytest.raises(RoliError, match="already holds"):
        export_run(tmp_path / "plain", tmp_path / "run")


@pytest.mark.parametrize("method", ["adapter", "vpt"])
def test_unmergeable_methods_are_rejected(backbone, tmp_path, method):
    tiny.make_trainer(backbone(), tmp_path / "run", method).save_model()
    with pytest.raises(
        RoliError, match=f"method='{method}' cannot be exported.* Load it with hf_roli.load, or pass --format onnx"
    ):
        export_run(tmp_path / "run", tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["k_proj", "v_proj"], feedforward_modules=[], modules_to_save=["classifier"]),
        peft.VeraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["classifier"]),
    ],
    ids=["ia3", "vera"],
)
def test_other_peft_methods_are_merged(backbone, tmp_path, config):
    trainer = make_peft_trainer(backbone(), tmp_path / "run", config)
    perturb_trainable_parameters(trainer.model)
    trainer.save_model()
    export_run(tmp_path / "run", tmp_path / "plain")
    expected = trainer.classifier.eval()(tiny.make_pixels())
    torch.testing.assert_close(load(tmp_path / "plain")(tiny.make_pixels()), expected, atol=1e-5, rtol=0)
    assert f"| method | {config.peft_type.value.lower()} |" in (tmp_path / "plain/README.md").read_text()


def test_downsampling_behind_the_attack_is_folded_into_the_export(backbone, tmp_path):
    trainer = tiny.make_trainer(backbone(), tmp_path / "run", image_size=16)
    spec = replace(trainer.classifier.spec, attack_size=(32, 32))
    trainer.classifier.spec = set_input_size(trainer.model, spec, 16)
    trainer.save_model()
    export_run(tmp_path / "run", tmp_path / "plain")
    image = tiny.make_color_dataset(1, size=32)[0]["image"]
    (expected,), actual = (
        load(tmp_path / "run").predict(image),
        pipeline("image-classification", str(tmp_path / "plain"))(image)[0],
    )
    assert actual == {"label": expected["label"], "score": pytest.approx(expected["score"], abs=1e-5)}


def test_card_names_the_evaluated_model_and_dataset():
    run = RunDirectory(tiny.ROOT / "tests/runs/format_2/run").read_run()
    assert "Evaluated" not in render_card(run, None)
    run.results.update(model="me/[pets]", model_revision="abc123", dataset_name="photos")
    assert r"Evaluated: model me/\[pets\], revision abc123, dataset photos." in render_card(run, None)
