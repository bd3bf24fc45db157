"""`evaluate_robustness`, the public entry point of evaluation."""

from collections.abc import Sequence
from pathlib import Path

from transformers import BaseImageProcessor

from hf_roli.attacks.threat_models import EpsInput, NormInput
from hf_roli.evaluation.custom_attacks import CustomAttack
from hf_roli.evaluation.evaluator import EvaluationConfig, run_evaluation
from hf_roli.evaluation.gate import Gate
from hf_roli.evaluation.opaque_models import ScoreFunction, wrap_opaque_models
from hf_roli.evaluation.selection import DatasetSource, get_recorded_splits, select_evaluation_images
from hf_roli.evaluation.target import ModelSource, build_target, load_models, resolve_threat_model
from hf_roli.modeling.classifier import get_device
from hf_roli.modeling.provenance import get_provenance
from hf_roli.results import Results, list_failed_checks
from hf_roli.runs.directory import RunDirectory
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import is_main_process, logger


def evaluate_robustness(
    model: ModelSource | ScoreFunction | Sequence[ModelSource | ScoreFunction],
    dataset: DatasetSource,
    *,
    eps: EpsInput = None,
    norm: NormInput | None = None,
    level: str = "strong",
    max_queries: int | None = None,
    attacks: Sequence[CustomAttack] | None = None,
    max_samples: int | None = None,
    corruptions: bool | str | Path | None = None,
    output_dir: str | Path | None = None,
    overwrite_output_dir: bool = False,
    save_adversarial: bool = False,
    min_robust_accuracy: float | None = None,
    min_clean_accuracy: float | None = None,
    baseline: str | Path | None = None,
    prompt_template: str | None = None,
    processor: BaseImageProcessor | None = None,
    batch_size: int | None = None,
    seed: int = 42,
    bf16: bool | None = None,
    torch_compile: bool | None = None,
    disable_tqdm: bool = False,
) -> Results:
    """Measure a model's robust accuracy.

    Args:
        model: A run directory, a Hub id, the result of `load`, a transformers or peft classifier, or any module from
            `[0, 1]` pixels to logits. A list of these is an ensemble. With `level="blackbox"`, also an ONNX file, an
            onnxruntime session, or a function from a CPU tensor of pixels to scores.
        dataset: A source that `load_images` accepts, a `DatasetDict`, or one split. Labels are matched by name.
        eps: A number or a fraction such as `"8/255"`, or a list with one per norm. Defaults to the training eps, or
            else to the norm's default.
        norm: `linf`, `l2`, `l1`, `patch`, or a list of these for their union. Defaults to the training norm, or else
            to `linf`.
        level: `pgd`, `strong`, `autoattack`, or `blackbox` for score-based attacks only.
        max_queries: The queries per image and norm of `blackbox`. Defaults to 5,000.
        attacks: Further attacks on the images that the level leaves robust. Each is a torchattacks attack, or a
            function that takes the fp32 model of `[0, 1]` pixels and returns one.
        max_samples: The size of a stratified sample. Defaults to all images on an accelerator, and on a CPU to a cap
            derived from the model's FLOPs.
        corruptions: `True` to corrupt the test images, or the directory of CIFAR-10-C or CIFAR-100-C.
        output_dir: The directory of `results.json`, `predictions.csv` and `report.html`. An interrupted evaluation
            resumes from it.
        overwrite_output_dir: Replace existing results in `output_dir`.
        save_adversarial: Write a verified 8-bit PNG of each broken image to `output_dir`.
        min_robust_accuracy: Gate: the lowest robust accuracy that passes, as a fraction.
        min_clean_accuracy: Gate: the lowest clean accuracy that passes, as a fraction.
        baseline: Gate: the directory of an evaluation or a run. A robust accuracy that is significantly lower on the
            same images fails.
        prompt_template: The text of a class for CLIP and SigLIP, with `{}` for the dataset's class name. Defaults to
            that of fine-tuning, or else to `"a photo of a {}."`.
        processor: The image processor of a transformers or peft model. Defaults to the one saved with the model.
        batch_size: The batch size of the attacks. The default is derived from the model's FLOPs.
        seed: The seed of the attacks. The sample does not depend on it.
        bf16: Whether attacks search on a bf16 surrogate model; candidates are always verified in fp32. Defaults to the
            fastest precision of the device. `False` searches on the model itself.
        torch_compile: Compile the surrogate model. Defaults to whether the evaluation is long enough to amortize it.
        disable_tqdm: Hide the progress bars.

    Returns:
        The contents of `results.json`. With a gate, `gate` has `passed` and `reason`; a failure raises nothing.
    """
    path = None if output_dir is None else Path(output_dir).expanduser()
    if save_adversarial and path is None:
        raise RoliError("save_adversarial=True requires output_dir, to which the images are written.")
    gate = Gate.build(min_robust_accuracy, min_clean_accuracy, baseline, path)
    options = level, max_samples, corruptions, batch_size, seed, bf16, torch_compile, disable_tqdm, save_adversarial
    config = EvaluationConfig(*options, gate, max_queries, attacks or ())
    sources = wrap_opaque_models(model, level)
    models = load_models(sources, processor)
    threat, first_model = resolve_threat_model(models, norm, eps), next(iter(models.values()))
    if directory := path and RunDirectory(path, overwrite=overwrite_output_dir):
        directory.check_results_writable(get_provenance(first_model).directory if len(models) == 1 else None)

    with fork_seeded_rng(seed, get_device(first_model)):
        seen, tested = get_recorded_splits(models.values())
        images, find_priority = select_evaluation_images(dataset, seen, tested)
        target = build_target(models, images, sources, prompt_template)
        if directory and prompt_template is not None and directory.has_model:
            directory.check_results_writable(get_provenance(target.module).directory)
        output = run_evaluation(target, images, threat, config, seen, path, find_priority)

    if directory and is_main_process():
        output.write(directory)
        directory.write_pages()
        directory.remove_journal()
    for failure in list_failed_checks(output.results):
        logger.warning(failure)
    return output.results
