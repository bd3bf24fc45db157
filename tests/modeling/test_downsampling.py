import pytest
import torch
from torch.nn import functional as F
from transformers import pipeline

from hf_roli import AdversarialTrainingArguments, prepare_model
from hf_roli.attacks.threat_models import ThreatModel
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.downsampling import fold_downsampling, set_input_size
from hf_roli.modeling.loading import load_model
from hf_roli.modeling.provenance import TrainingProvenance, set_provenance
from hf_roli.runs.export import export_run
from hf_roli.runs.saving import save_classifier
from hf_roli.runs.weights import save_weights
from hf_roli.trainer.preparation import build_classifier
from tests import tiny

SPEC = PixelSpec((56, 56), (56, 56), (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))


@pytest.mark.parametrize("size", [(16, 16), (13, 40)])
def test_downsampling_equals_antialiased_bilinear_interpolation_under_autocast(size):
    spec, pixels = PixelSpec((32, 32), size, (0.0,) * 3, (1.0,) * 3), tiny.make_pixels()
    with torch.autocast("cpu"):
        actual = spec.to_model_input(pixels)
    torch.testing.assert_close(actual, F.interpolate(pixels, size, mode="bilinear", antialias=True))


def test_downsampling_traces_with_a_dynamic_batch_size(backbone):
    model = load_model(backbone())
    classifier = Classifier(model, set_input_size(model, SPEC, 32), ["a", "b"])
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(classifier, (tiny.make_pixels(2, 56),), dynamic_shapes=dynamic_shapes)
    torch.testing.assert_close(program.module()(tiny.make_pixels(3, 56)), classifier(tiny.make_pixels(3, 56)))


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_folded_downsampling_gives_the_same_logits(backbone, tmp_path, family):
    model, pixels = load_model(backbone(family), tiny.LABELS), tiny.make_pixels(size=56)
    spec = set_input_size(model, SPEC, 32)
    expected = Classifier(model, spec, tiny.LABELS)(pixels)
    folded_spec = fold_downsampling(model, spec)
    save_weights(model, tmp_path)
    assert folded_spec == (spec if "resnet" in family else SPEC)
    torch.testing.assert_close(Classifier(load_model(tmp_path), folded_spec, tiny.LABELS)(pixels), expected)


def test_export_of_a_downsampling_model_is_exact_in_the_pipeline(backbone, tmp_path):
    model, processor = prepare_model(backbone(), tiny.LABELS, "lora", AdversarialTrainingArguments(str(tmp_path)))
    classifier = build_classifier(model, processor, ImageDataset(tiny.make_color_dataset(6, 48)), None, lambda _: 16)
    set_provenance(model, TrainingProvenance(threat=ThreatModel(), spec=classifier.spec))
    (tmp_path / "run").mkdir()
    save_classifier(tmp_path / "run", classifier, "lora", {})
    export_run(tmp_path / "run", tmp_path / "export")
    # Its shorter side needs no resizing, in which Pillow and torchvision would round differently.
    image = tiny.make_color_dataset(1, 50)[0]["image"].crop((0, 0, 50, classifier.spec.shortest_edge))
    (expected,), (actual, *_) = (
        classifier.eval().predict(image),
        pipeline("image-classification", str(tmp_path / "export"))(image),
    )
    assert actual == {"label": expected["label"], "score": pytest.approx(expected["score"], abs=1e-6)}
