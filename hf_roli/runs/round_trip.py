"""Save and reload a model before it is trained, so that a run that could not be loaded again never starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import PeftModel
from torch import nn

from hf_roli.modeling.classifier import Classifier, get_device
from hf_roli.modeling.loading import get_origin
from hf_roli.modeling.torch_module import ModuleClassifier, unwrap_peft_model
from hf_roli.runs.loading import build_saved_classifier, matches_reference_logits
from hf_roli.runs.metadata import RunMetadata
from hf_roli.runs.saving import save_classifier
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.modes import get_trainable_parameters

# Untrained values are often zero or equal to the base model's, and would reload even if they were not saved.
_NOISE_STD = 0.01


@contextmanager
def _perturb_trainable_parameters(model: nn.Module) -> Iterator[None]:
    originals = [(parameter, parameter.data) for parameter in get_trainable_parameters(model).values()]
    try:
        for parameter, original in originals:
            parameter.data = torch.randn_like(original).mul_(_NOISE_STD).add_(original)
        yield
    finally:
        for parameter, original in originals:
            parameter.data = original


def _list_changed_parameters(model: nn.Module, reloaded: nn.Module, tolerance: float) -> list[str]:
    # peft keeps the replaced head, which is unused and randomly initialized.
    actual = {name: value for name, value in reloaded.named_parameters() if ".original_module." not in name}
    return [
        name
        for name, value in model.named_parameters()
        if name in actual
        and (value.shape != actual[name].shape or value.cpu().dist(actual[name]) > tolerance * value.norm().item())
    ]


def check_round_trip(classifier: Classifier) -> None:
    """Raise `RoliError` unless `load` would rebuild the classifier once it is trained.

    Args:
        classifier: The model, whose provenance has a threat model. It and the random state are left unchanged.
    """
    model = classifier.model
    if isinstance(unwrap_peft_model(model), ModuleClassifier):
        return  # Only the user can build the module again.
    remedy = "Load the model with from_pretrained, and do not change its modules."
    if isinstance(model, PeftModel):
        remedy = "Do not change the base model's weights, as a randomized init_lora_weights does, or save them first."
        if get_origin(model)[0] is None:
            raise RoliError(
                "The base model was never saved, so the adapter could not be loaded again. Save it with "
                "save_pretrained and load it with from_pretrained, or train all of its weights."
            )
    with (
        fork_seeded_rng(0, get_device(classifier)),
        _perturb_trainable_parameters(model),
        TemporaryDirectory(prefix="hf_roli-") as temporary,
    ):
        save_classifier(directory := Path(temporary), classifier, "round trip", {})
        metadata = RunMetadata.read(directory)
        if not torch.tensor(metadata.reference_logits).isfinite().all():
            return  # The first training step names the cause.
        try:
            reloaded = build_saved_classifier(directory, metadata, metadata.base_model)
        except RoliError as error:
            reason = str(error).replace(f" {directory}", "").rstrip(".")
            raise RoliError(f"This model could not be loaded after training. {reason}. {remedy}") from error
        with torch.no_grad():
            changed = _list_changed_parameters(model, reloaded.model, metadata.logit_tolerance)
        if changed or not matches_reference_logits(reloaded, metadata):
            difference = f"values of {format_truncated_list(changed, 2)}" if changed else "logits"
            raise RoliError(
                f"This model could not be loaded after training: it reloads with other {difference}. {remedy}"
            )
