"""Uploading from a trainer. `Trainer`'s own upload would send pickles and replace the card."""

from pathlib import Path

from peft import PeftModel
from torch import nn

from hf_roli.modeling.loading import get_origin
from hf_roli.modeling.torch_module import ModuleClassifier, unwrap_peft_model
from hf_roli.runs.hub import Repository, UploadSettings, require_hub_base
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger


def open_repository(
    args: AdversarialTrainingArguments,
    model: nn.Module,
    token: str | None,
    private: bool | None,
    revision: str | None = None,
    saved_directory: Path | None = None,
) -> Repository:
    """Create the run's repository if necessary, and check write access.

    Args:
        args: The defaults for the repository's name and for the next three arguments.
        model: The trained model. The base of a peft model must be on the Hub, unless it is a plain torch module.
        token: The Hub token.
        private: `False` makes a new repository public.
        revision: The branch.
        saved_directory: Where the run is saved. An error then includes the command that repeats the upload.

    Returns:
        The repository.
    """
    needs_base = isinstance(model, PeftModel) and not isinstance(unwrap_peft_model(model), ModuleClassifier)
    base = require_hub_base(get_origin(model)[0]) if needs_base else None
    directory = Path(str(args.output_dir))
    settings = UploadSettings(
        args.hub_model_id or directory.resolve().name,
        args.hub_private_repo if private is None else private,
        revision or args.hub_revision,
        args.overwrite_hub_repo,
    )
    try:
        repository = Repository(settings, directory, base, token or args.hub_token)
    except RoliError as error:
        if saved_directory is None:
            raise
        raise RoliError(f"{error} {settings.format_retry_command(saved_directory)}") from error
    if saved_directory is None:
        logger.info(f"The model will be uploaded to {repository.name}, which is {repository.visibility}.")
    return repository
