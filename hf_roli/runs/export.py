"""Merge an adapter into its base model, and save the result as a plain transformers model."""

import shutil
from dataclasses import replace
from pathlib import Path

from peft import PeftModel

from hf_roli.modeling.downsampling import fold_downsampling
from hf_roli.modeling.loading import get_origin
from hf_roli.runs.directory import EXPORTED_RESULT_FILES, MODEL_FILES, PROCESSOR_FILE, SPLIT_FILE, RunDirectory
from hf_roli.runs.loading import find_run_directory, load_run
from hf_roli.runs.metadata import CONFIG_FILE, PRETRAINING_FILE, RunMetadata
from hf_roli.runs.weights import save_weights
from hf_roli.tuners.methods import is_mergeable
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger


def check_not_source(source: Path, output_dir: Path) -> None:
    """Raise `RoliError` if exporting the directory `source` to `output_dir` would replace it."""
    if output_dir.resolve() == source.resolve():
        raise RoliError(f"{output_dir} holds the run that is being exported. Choose another --output_dir.")


def _copy_pretrained_model(source: RunDirectory, output: RunDirectory) -> None:
    """`pretrain` has already merged its adapter."""
    check_not_source(source.path, output.path)
    output.check_model_writable()
    with output.replace_model() as staging:
        for file_name in source.list_existing(*MODEL_FILES, SPLIT_FILE):
            shutil.copyfile(source.path / file_name, staging / file_name)
    output.write_pages()


def export_run(name: str | Path, output_dir: Path, *, overwrite: bool = False) -> None:
    """Export a run as a model that transformers loads without peft or this package.

    Args:
        name: A run directory or Hub id, or the directory of a pretrained model.
        output_dir: Where to write the model, with the run's results, report and model card.
        overwrite: Replace a model in `output_dir`.
    """
    source = find_run_directory(name)
    if source is None and RunDirectory(name).list_existing(PRETRAINING_FILE):
        _copy_pretrained_model(RunDirectory(name), RunDirectory(output_dir, overwrite=overwrite))
        return
    if source is None:
        raise RoliError(f"{name} is not a run of hf_roli: it has no {CONFIG_FILE}. Check the path.")
    metadata, output = RunMetadata.read(source), RunDirectory(output_dir, overwrite=overwrite)
    check_not_source(source, output_dir)
    model = load_run(source).model
    output.check_model_writable(get_origin(model)[0] if isinstance(model, PeftModel) else metadata.base_model)
    if isinstance(model, PeftModel):
        if not is_mergeable(model):
            raise RoliError(
                f"method={metadata.method!r} cannot be exported as a transformers model: it adds computation that "
                "cannot be merged into the base model's weights. Load it with hf_roli.load, or pass --format onnx."
            )
        model = model.merge_and_unload(safe_merge=True)
    pixels = fold_downsampling(model, metadata.pixels)
    with output.replace_model() as staging:
        save_weights(model, staging)
        replace(metadata, base_model=metadata.hub_base, pixels=pixels).write(staging)
        for file_name in RunDirectory(source).list_existing(PROCESSOR_FILE, SPLIT_FILE, *EXPORTED_RESULT_FILES):
            shutil.copyfile(source / file_name, staging / file_name)
        if pixels != metadata.pixels:
            pixels.to_processor().save_pretrained(staging)
        # The results were measured on the adapter, so verify that the export reproduces its reference logits.
        load_run(staging)
    output.write_pages()
    if pixels.attack_size > pixels.input_size:
        logger.warning(
            "The model resizes twice and a transformers processor once, so pipeline only approximates it. "
            "hf_roli.load and --format onnx are exact."
        )
