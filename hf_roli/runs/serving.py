"""Rebuild the smoothed classifier of a run or of a certificate."""

from pathlib import Path

import torch

from hf_roli.certificates import Certificate
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.classifier import Classifier, with_zero_shot_classes
from hf_roli.modeling.provenance import get_provenance
from hf_roli.modeling.zero_shot import find_zero_shot_model
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.metadata import FULL_PRECISION_TOLERANCE
from hf_roli.runs.saving import compute_reference_logits
from hf_roli.smoothing.classifier import SmoothedClassifier
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger


def _is_certified_network(network: Classifier, certificate: Certificate) -> bool:
    expected, actual = (
        torch.tensor(certificate["reference_logits"] or []),
        torch.tensor(compute_reference_logits(network)),
    )
    if network.labels != certificate["labels"] or expected.shape != actual.shape:
        return False
    return bool((actual - expected).abs().max() <= FULL_PRECISION_TOLERANCE * expected.abs().max() + 1e-4)


def select_served_classifier(
    network: Classifier, smoothed: bool | None, certificate: str | Path | None, *, keep_classes: bool
) -> Classifier | SmoothedClassifier:
    """Wrap a loaded network in its smoothed classifier, if the arguments of `load` ask for that.

    Args:
        network: The loaded network.
        smoothed: See `load`.
        certificate: See `load`.
        keep_classes: Whether the user chose a zero-shot model's classes or prompt. Otherwise the certificate's apply.

    Returns:
        The network itself, or its smoothed classifier with the certificate's sigma, precision and preprocessing.
    """
    provenance = get_provenance(network)
    if smoothed is False and certificate is not None:
        raise RoliError(
            f"certificate={str(certificate)!r} holds only for the smoothed classifier. Omit smoothed=False."
        )
    if not (smoothed or certificate or (smoothed is None and provenance.sigma)):
        return network
    directory = Path(certificate).expanduser() if certificate else provenance.directory
    stored = RunDirectory(directory).read_results()[1] if directory else None
    if stored and stored["prompt_template"] and not keep_classes and find_zero_shot_model(network) is not None:
        network = with_zero_shot_classes(network, stored["labels"], stored["prompt_template"])
    if stored and _is_certified_network(network, stored):
        spec = PixelSpec.from_dict(stored["pixels"])
        return SmoothedClassifier(network, stored["sigma"], bf16=stored["precision"] == "bf16", spec=spec)
    if certificate and stored:
        raise RoliError(
            f"certificate={str(certificate)!r} was computed for another network or other classes ({stored['model']}). "
            "Load that model, or certify this one."
        )
    if certificate:
        raise RoliError(f"certificate={str(certificate)!r} has no certificate. Pass the output_dir of certify.")
    if provenance.sigma is None:
        raise RoliError(
            "smoothed=True requires a sigma, but this classifier was neither trained for smoothing nor certified in "
            "its own directory. Run certify, and pass its output_dir as certificate."
        )
    if stored:
        logger.warning(f"The certificate in {directory} is of other classes or weights, and does not apply.")
    return SmoothedClassifier(network, provenance.sigma)
