"""The jobs that import, export and upload models."""

from hf_roli.modeling.conversion.convert import import_checkpoint
from hf_roli.options.models import ExportOptions, ImportOptions, PushOptions
from hf_roli.runs.directory import MODEL_FILES, RunDirectory
from hf_roli.runs.export import export_run
from hf_roli.runs.hub import Repository, UploadSettings, get_required_base
from hf_roli.runs.loading import find_run_directory
from hf_roli.runs.metadata import read_training_settings
from hf_roli.runs.onnx_export import export_onnx
from hf_roli.utils.logging import logger


def run_import(options: ImportOptions) -> None:
    """Convert a published checkpoint, and save it as a model directory.

    Args:
        options: The job's options.
    """
    directory = RunDirectory(options.output_dir, overwrite=options.overwrite_output_dir)
    directory.check_model_writable(names=MODEL_FILES)
    model = import_checkpoint(
        options.checkpoint,
        options.source,
        architecture=options.architecture,
        activation=options.activation,
        statistics=(tuple(options.mean), tuple(options.std)) if options.mean and options.std else None,
    )
    with directory.replace_model() as staging_directory:
        model.save_pretrained(staging_directory)
    logger.info(f"Wrote the model to {options.output_dir}. Pass that directory as --model.")


def run_export(options: ExportOptions) -> None:
    """Export a run as a transformers model or an ONNX model.

    Args:
        options: The job's options.
    """
    name, output_dir, overwrite = options.model, options.output_dir, options.overwrite_output_dir
    if options.format == "onnx":
        export_onnx(
            name, output_dir, overwrite=overwrite, labels=options.labels, prompt_template=options.prompt_template
        )
    else:
        export_run(name, output_dir, overwrite=overwrite)
    if (run := find_run_directory(name)) and "sigma" in read_training_settings(run):
        logger.warning("Other libraries run the export without noise, which is not certified. Serve hf_roli.load.")
    logger.info(f"Wrote the {options.format} model to {options.output_dir}.")


def run_upload(options: PushOptions) -> None:
    """Upload a directory's public files to the Hub.

    Args:
        options: The job's options.
    """
    settings = UploadSettings(
        options.hub_model_id, options.hub_private_repo, options.hub_revision, options.overwrite_hub_repo
    )
    repository = Repository(settings, options.model, get_required_base(options.model), options.hub_token)
    repository.push(options.model, "Upload the model", include_report=options.include_report)
