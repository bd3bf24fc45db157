"""Export a classifier to ONNX, from `[0, 1]` pixels to logits."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import torch
from peft import PeftModel
from torch import Tensor

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.loading import get_origin
from hf_roli.modeling.provenance import get_provenance
from hf_roli.runs.directory import MODEL_FILES, RunDirectory
from hf_roli.runs.export import check_not_source
from hf_roli.runs.loading import load
from hf_roli.runs.metadata import FULL_PRECISION_TOLERANCE
from hf_roli.tuners.methods import is_mergeable
from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.files import write_json
from hf_roli.utils.logging import logger

ONNX_FILE, LABELS_FILE = "model.onnx", "labels.json"
INPUT_NAME, OUTPUT_NAME = "pixels", "logits"
# The weights of a model over 2 GB.
_EXTERNAL_DATA_FILE = "model.onnx.data"
# The graph is traced with one batch size and checked with others. torch would specialize on a size of 1.
_TRACED_BATCH_SIZE, _CHECKED_BATCH_SIZES = 2, (1, 3)


def _build_probe_images(spec: PixelSpec, count: int) -> Tensor:
    """Noise around a different color in each image."""
    generator = torch.Generator().manual_seed(count)
    colors = torch.rand(count, spec.attack_shape[0], 1, 1, generator=generator)
    return (colors + torch.rand(count, *spec.attack_shape, generator=generator)) / 2


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter logs warnings about its own optimizations, which a user cannot act on."""
    with ExitStack() as stack:
        for library_logger in map(logging.getLogger, ("onnxscript", "torch.onnx")):
            stack.callback(library_logger.setLevel, library_logger.level)
            library_logger.setLevel(logging.ERROR)
        yield


@_silence_exporter()
def _write_graph(classifier: Classifier, file: Path) -> None:
    try:
        program = torch.onnx.export(
            classifier,
            (_build_probe_images(classifier.spec, _TRACED_BATCH_SIZE),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise RoliError(
            f"torch cannot export this model to ONNX ({format_first_line(error.__cause__ or error)}). "
            "Use --format transformers, or hf_roli.load."
        ) from error
    assert program is not None
    # The nodes carry stack traces, with local paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    threat = get_provenance(classifier).threat
    properties = {
        "labels": classifier.labels,
        "preprocessing": asdict(classifier.spec),
        "threat_model": threat and asdict(threat),
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in properties.items()})
    program.save(file)


def _check_graph(file: Path, cases: list[tuple[Tensor, Tensor]]) -> None:
    import onnxruntime

    remedy = "It was not kept. Use --format transformers, or hf_roli.load."
    try:
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        outputs = [torch.from_numpy(session.run(None, {INPUT_NAME: images.numpy()})[0]) for images, _ in cases]
    except Exception as error:  # onnxruntime's errors share no class.
        raise RoliError(f"onnxruntime cannot run the export ({format_first_line(error)}). {remedy}") from error
    for actual, (_, expected) in zip(outputs, cases, strict=True):
        tolerance = FULL_PRECISION_TOLERANCE * expected.abs().max() + 1e-4
        if actual.shape != expected.shape or not (actual - expected).abs().max() <= tolerance:
            raise RoliError(f"Under onnxruntime, the export does not reproduce the model's logits. {remedy}")


def write_input_processor(spec: PixelSpec, directory: Path) -> None:
    """Save an image processor that gives `spec.pixels`. The graph has every later step.

    Args:
        spec: The model's preprocessing.
        directory: Where to write `preprocessor_config.json`.
    """
    if (pixel_spec := spec.for_pixel_input()).resize_mode == "contain":
        size = "{} x {} px".format(*spec.attack_size)
        logger.warning(f"No processor pads without normalizing. Fit images into {size}, and pad with {spec.mean}.")
    else:
        pixel_spec.to_processor().save_pretrained(directory)


def export_onnx(
    name: str | Path,
    output_dir: Path,
    *,
    overwrite: bool = False,
    labels: Sequence[str] | None = None,
    prompt_template: str | None = None,
) -> None:
    """Write `model.onnx` with its labels and preprocessing, if it reproduces the model under onnxruntime.

    Args:
        name: Anything that `load` accepts.
        output_dir: Where to write.
        overwrite: Replace a model in `output_dir`.
        labels: The class names of a zero-shot model.
        prompt_template: The text of a zero-shot model's class.
    """
    if missing := [package for package in ("onnx", "onnxscript", "onnxruntime") if find_spec(package) is None]:
        raise RoliError(f"--format onnx requires {', '.join(missing)}. Run pip install 'hf_roli[onnx]'.")
    check_not_source(Path(name), output_dir)
    classifier = cast(Classifier, load(name, labels=labels, prompt_template=prompt_template, smoothed=False))
    output = RunDirectory(output_dir, overwrite=overwrite)
    names = (*MODEL_FILES, ONNX_FILE, _EXTERNAL_DATA_FILE, LABELS_FILE)
    output.check_model_writable(get_origin(classifier.model)[0], names=names)
    spec = classifier.spec
    cases = [(images, classifier(images)) for images in (_build_probe_images(spec, n) for n in _CHECKED_BATCH_SIZES)]
    if isinstance(classifier.model, PeftModel) and is_mergeable(classifier.model):
        classifier.model = classifier.model.merge_and_unload(safe_merge=True)
    with output.replace_model() as staging:
        _write_graph(classifier.eval(), staging / ONNX_FILE)
        _check_graph(staging / ONNX_FILE, cases)
        write_json(staging / LABELS_FILE, classifier.labels)
        write_input_processor(spec, staging)
