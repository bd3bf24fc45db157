"""Models that only give scores, for the blackbox level: functions, and ONNX files and sessions."""

import hashlib
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hf_roli.attacks.task import convert_to_logits
from hf_roli.attacks.threat_models import ThreatModel
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.provenance import TrainingProvenance, set_provenance
from hf_roli.runs.onnx_export import ONNX_FILE
from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.files import compute_digest

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# Maps `[0, 1]` pixels of shape `(batch, channels, height, width)` to logits or probabilities `(batch, classes)`.
type ScoreFunction = Callable[[Tensor], Tensor | ArrayLike]


class OpaqueModel(nn.Module):
    """Calls `function` on CPU tensors that require no gradient.

    Attributes:
        display_name: The model's name in results.
        revision: What identifies its weights in results.
        labels: The class names, if they are known.
    """

    def __init__(self, function: ScoreFunction, display_name: str, revision: str = "unknown") -> None:
        super().__init__()
        self._function, self.display_name, self.revision = function, display_name, revision
        self.labels: list[str] | None = getattr(function, "labels", None)
        # Keeps the evaluation on the CPU, where the queries are answered.
        self.register_buffer("device_marker", torch.zeros((), device="cpu"))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of `images`."""
        # Copies, since the function may write to its input or reuse its output.
        scores = self._function(images.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))
        try:
            scores = scores.detach() if isinstance(scores, Tensor) else torch.from_numpy(np.array(scores, np.float32))
        except (TypeError, ValueError) as error:
            raise RoliError(
                f"{self.display_name} must return an array of scores; got {type(scores).__name__}."
            ) from error
        scores = scores.to(images.device, torch.float32, copy=True)
        if scores.numel() == len(images):
            raise RoliError(
                f"{self.display_name} returned one score per image, which may be a logit or a probability. Pass a "
                "function that returns a column per class: (0, logit), or (1 - p, p)."
            )
        # An ensemble averages the softmax of its members.
        return convert_to_logits(scores) if scores.ndim == 2 else scores


def wrap_opaque_models(model: object, level: str) -> list[str | Path | nn.Module]:
    """Convert the functions and ONNX models in the `model` argument of `evaluate_robustness` to modules.

    Args:
        model: One model, or a list of ensemble members.
        level: The evaluation's level, which must be `blackbox` if there is such a model.

    Returns:
        The members. Other kinds of model are unchanged.
    """
    sources: Sequence[object] = model if isinstance(model, list | tuple) else [model]
    return [cast(str | Path | nn.Module, _wrap_source(source, level)) for source in sources]


def _find_onnx_file(source: object) -> Path | None:
    if not isinstance(source, str | Path):
        return None
    if (path := Path(source).expanduser()).suffix == ".onnx" and not path.is_dir():
        return path
    has_weights = any(path.glob("*.safetensors")) or any(path.glob("*.bin"))
    return path / ONNX_FILE if (path / ONNX_FILE).is_file() and not has_weights else None


def _wrap_source(source: object, level: str) -> object:
    file, is_session = _find_onnx_file(source), hasattr(source, "get_modelmeta")
    if isinstance(source, nn.Module) or not (file or is_session or callable(source)):
        return source
    name = str(source) if file else getattr(source, "__name__", type(source).__name__)
    if level != "blackbox":
        raise RoliError(
            f"level={level!r} requires gradients, but model={name!r} only gives scores. Use --level blackbox, or pass "
            "the torch model."
        )
    if file:
        return _load_onnx_file(file)
    return (
        _wrap_session(source, "ONNX model", "unknown") if is_session else OpaqueModel(cast(ScoreFunction, source), name)
    )


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load_onnx_file(file: Path) -> OpaqueModel:
    if find_spec("onnxruntime") is None:
        raise RoliError(f"model={str(file)!r} requires onnxruntime. Run pip install 'hf_roli[onnx]'.")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no class.
        raise RoliError(f"onnxruntime cannot load model={str(file)!r}: {format_first_line(error)}") from error
    # Large weights are in a second file, whose name starts with that of the graph.
    parts = sorted(each for each in file.parent.iterdir() if each.name.startswith(file.name) and each.is_file())
    name = f"{file.resolve().parent.name}/{file.name}" if file.name == ONNX_FILE else file.name
    return _wrap_session(session, name, f"sha256:{compute_digest(*map(_hash_file, parts))}")


def _wrap_session(session: "InferenceSession", name: str, revision: str) -> OpaqueModel:
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type != "tensor(float)":
        actual = ", ".join(f"{each.type} {each.shape}" for each in inputs)
        raise RoliError(
            f"{name} must have one fp32 input of [0, 1] pixels, (batch, channels, height, width); got {actual}. "
            "In Python, pass a function that converts the pixels and runs it."
        )
    input_name, (batch_size, *image_shape) = inputs[0].name, inputs[0].shape

    def compute_scores(images: Tensor) -> Tensor:
        # A graph with a fixed batch size gets full batches, which repeat the last image.
        size = batch_size if isinstance(batch_size, int) else len(images)
        padded = images[torch.arange(len(images) + -len(images) % size).clamp(max=len(images) - 1)]
        try:
            outputs = [session.run(None, {input_name: batch.numpy()})[0] for batch in padded.split(size)]
        except Exception as error:
            raise RoliError(" ".join(str(error).split())) from error
        return torch.from_numpy(np.concatenate(outputs))[: len(images)]

    model, stored = OpaqueModel(compute_scores, name, revision), session.get_modelmeta().custom_metadata_map
    if {"labels", "preprocessing", "threat_model"} <= stored.keys():
        # These are written by `export`.
        model.labels, threat = json.loads(stored["labels"]), json.loads(stored["threat_model"])
        spec = PixelSpec.from_dict(json.loads(stored["preprocessing"]))
        set_provenance(model, TrainingProvenance(threat=threat and ThreatModel.parse(**threat), spec=spec))
    elif all(isinstance(length, int) for length in image_shape) and image_shape[0] in (1, 3):
        channels, size = image_shape[0], (image_shape[1], image_shape[2])
        set_provenance(model, TrainingProvenance(spec=PixelSpec(size, size, (0.0,) * channels, (1.0,) * channels)))
    return model
