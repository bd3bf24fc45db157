import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoImageProcessor

from hf_roli import RoliError, load
from hf_roli.cli.main import main
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.runs import onnx_export
from tests import tiny
from tests.runs.trainers import perturb_trainable_parameters

onnxruntime = pytest.importorskip("onnxruntime")


def save_run(base, directory, method, image_side):
    trainer = tiny.make_trainer(base, directory, method, train=tiny.make_color_dataset(6, size=image_side))
    perturb_trainable_parameters(trainer.model)
    # The class ids are not in alphabetical order.
    trainer.classifier.labels.reverse()
    trainer.save_model()


# The other methods are merged into the plain architecture, as lora is. 16 px images are upsampled in the graph.
@pytest.mark.parametrize(
    ("family", "method", "image_side"), [("vit", "adapter", 16), ("vit", "vpt", 60), ("resnet", "lora", 60)]
)
def test_onnx_model_reproduces_the_run_from_its_own_files(backbone, tmp_path, family, method, image_side):
    save_run(backbone(family), tmp_path / "run", method, image_side)
    main(f"export --model {tmp_path}/run --format onnx --output_dir {tmp_path}/onnx".split())
    model, images = load(tmp_path / "run"), list(tiny.make_color_dataset(5, size=image_side)["image"])
    expected_pixels = torch.stack([model.spec.pixels(image) for image in images])
    pixels = AutoImageProcessor.from_pretrained(tmp_path / "onnx")(images, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(pixels, expected_pixels, atol=2.1 / 255, rtol=0)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    (logits,) = session.run(["logits"], {"pixels": pixels.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(pixels), atol=1e-4, rtol=0)
    assert json.loads((tmp_path / "onnx/labels.json").read_text()) == model.labels == tiny.LABELS[::-1]
    assert str(tiny.ROOT).encode() not in (tmp_path / "onnx/model.onnx").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"shortest_edge": 37, "is_bgr": True},
        {"shortest_edge": 37, "rounds_crop_to_even": True},
        {"resize_size": (40, 40)},
        {"input_size": (64, 64), "shortest_edge": 73, "resample": 3, "upsamples_like_processor": True},
        {"input_size": (16, 16), "shortest_edge": 37, "block_count": 2},
    ],
    ids=str,
)
def test_saved_processor_gives_the_attacked_pixels(tmp_path, options):
    spec = replace(PixelSpec((32, 32), (32, 32), (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)), **options)
    onnx_export.write_input_processor(spec, tmp_path)
    image = tiny.make_color_dataset(1, size=60)[0]["image"].crop((0, 0, 60, 47))
    pixels = AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(pixels, spec.pixels(image), atol=2.1 / 255, rtol=0)


def test_export_with_other_logits_is_not_kept(backbone, tmp_path, monkeypatch):
    save_run(backbone("resnet"), tmp_path / "run", "linear", 16)
    write_graph = onnx_export._write_graph

    def write_wrong_graph(classifier, file):
        next(classifier.parameters()).mul_(2)
        write_graph(classifier, file)

    monkeypatch.setattr(onnx_export, "_write_graph", write_wrong_graph)
    with pytest.raises(RoliError, match="does not reproduce"):
        onnx_export.export_onnx(tmp_path / "run", tmp_path / "onnx")
    assert not list((tmp_path / "onnx").iterdir())


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "find_spec", lambda package: None if package == "onnxruntime" else package)
    with pytest.raises(RoliError, match=r"requires onnxruntime\. Run pip install 'hf_roli\[onnx\]'"):
        onnx_export.export_onnx(tmp_path / "run", tmp_path / "onnx")
