"""Upload a model to the Hub, without the files that contain the user's images or local paths."""

import hashlib
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token

from hf_roli.reporting.cards import HubLocation
from hf_roli.runs.directory import (
    ADAPTER_WEIGHTS_FILE,
    CARD_FILE,
    MODEL_CONFIG_FILE,
    MODEL_WEIGHTS_FILE,
    PUBLIC_FILES,
    REPORT_FILE,
    RunDirectory,
)
from hf_roli.runs.hub_files import write_public_files
from hf_roli.runs.metadata import RunMetadata, is_local
from hf_roli.utils.errors import RoliError, format_first_line, format_truncated_list
from hf_roli.utils.files import read_json, write_json
from hf_roli.utils.logging import logger

# In a model directory: the digests of the weights that were uploaded from it, which a later upload may replace.
_UPLOADS_FILE = ".hf_roli_uploads.json"
_WEIGHT_SUFFIXES = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".onnx",
    ".h5",
    ".keras",
    ".msgpack",
    ".gguf",
    ".pkl",
)


@dataclass(frozen=True)
class UploadSettings:
    """Where a model is uploaded.

    Attributes:
        name: The repository id.
        private: A new repository is public only if this is `False`. `True` also refuses an existing public one.
        revision: The branch, which is created if necessary.
        overwrite: Whether to replace another model in the repository.
    """

    name: str
    private: bool | None = None
    revision: str | None = None
    overwrite: bool = False

    def format_retry_command(self, directory: Path) -> str:
        """Return the remedy for a failed upload of `directory`, which ends with the equivalent `hf-roli push`."""
        argv = ["hf-roli", "push", "--model", str(directory), "--hub_model_id", self.name]
        argv += [] if self.private is None else ["--hub_private_repo", str(self.private).lower()]
        argv += ["--hub_revision", self.revision] if self.revision else []
        argv += ["--overwrite_hub_repo"] if self.overwrite else []
        return f"The model is saved in {directory}. Retry with: {shlex.join(argv)}"


def require_hub_base(base: str | None) -> str:
    """Return `base`, an adapter's base model, or raise `RoliError` if it is not a Hub id."""
    if base is None or is_local(base):
        raise RoliError(
            f"The adapter's base model ({base or 'never saved'}) is not on the Hub, so nobody else could load it. "
            "Push the output of hf-roli export, or push the base model and train from its Hub id."
        )
    return base


def get_required_base(directory: Path) -> str | None:
    """Check that a model could be loaded from the Hub.

    Args:
        directory: A run, an export or a transformers model.

    Returns:
        The Hub id of an adapter's base model, or `None` for a full model or the adapter of a plain torch module.
    """
    source = RunDirectory(directory)
    if source.has_model and source.has_adapter:
        metadata = RunMetadata.read(directory)
        return None if metadata.module_class else require_hub_base(metadata.base_model)
    if len(source.list_existing(MODEL_CONFIG_FILE, MODEL_WEIGHTS_FILE)) < 2:
        raise RoliError(f"{directory} holds no run and no model in safetensors. Check the path.")
    return None


@contextmanager
def _translate_hub_errors(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub client propagates the errors of its HTTP library.
        reason = getattr(error, "server_message", None) or format_first_line(error)
        raise RoliError(f"{failure}: {reason.rstrip('.')}. {remedy}") from error


def _get_remote_weights(info: ModelInfo) -> dict[str, str]:
    """Return the Hub's digest of each weights file, by name."""
    files = (file for file in info.siblings or () if file.rfilename.endswith(_WEIGHT_SUFFIXES))
    return {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in files}


def _compute_weight_digests(directory: Path) -> set[str]:
    """Hash the weights as the Hub does: with SHA-256 for LFS, and otherwise as a git blob."""
    digests = set()
    for name in RunDirectory(directory).list_existing(MODEL_WEIGHTS_FILE, ADAPTER_WEIGHTS_FILE):
        header = f"blob {(directory / name).stat().st_size}\0".encode()
        hashers = hashlib.sha256(), hashlib.sha1(header, usedforsecurity=False)
        with (directory / name).open("rb") as file:
            while chunk := file.read(2**20):
                for hasher in hashers:
                    hasher.update(chunk)
        digests |= {hasher.hexdigest() for hasher in hashers}
    return digests


def _read_uploaded_digests(directory: Path) -> set[str]:
    return set(read_json(directory / _UPLOADS_FILE)) if (directory / _UPLOADS_FILE).exists() else set()


class Repository:
    """A model repository. Constructing it creates the repository, and checks that a model may be uploaded to it.

    Args:
        settings: The repository and its visibility.
        directory: The model directory, which need not exist yet. Only its own uploads are replaced unasked.
        base: The Hub id of the base model, if an adapter is to be uploaded.
        token: A Hub token. `None` uses the stored one.
    """

    def __init__(self, settings: UploadSettings, directory: Path, base: str | None, token: str | None) -> None:
        if not (token or get_token()):
            raise RoliError("Uploading needs a Hub token with write access. Run hf auth login, or set HF_TOKEN.")
        self._api, self._settings, revision = HfApi(token=token), settings, settings.revision
        remedy = "Check --hub_model_id and the token's permissions."
        with _translate_hub_errors(f"Cannot write to {settings.name} on the Hub", remedy):
            # `private` applies only to a new repository.
            url = self._api.create_repo(settings.name, private=settings.private is not False, exist_ok=True)
            self.name: str = url.repo_id
            main = branch = self._api.model_info(self.name, files_metadata=True)
            if revision and revision != "main":
                self._api.create_branch(self.name, branch=revision, exist_ok=True)
                branch = self._api.model_info(self.name, revision=revision, files_metadata=True)
            # create_repo accepts a read-only repository. The preupload call needs write access, and writes nothing.
            self._api.preupload_lfs_files(self.name, [CommitOperationAdd(CARD_FILE, b" ")], revision=revision)
        self.visibility = "private" if main.private else "public"
        self._remote_names = {file.rfilename for file in branch.siblings or ()}
        if base and self.name.lower() == base.lower():
            raise RoliError(
                f"{self.name} is the adapter's base model, which it would replace. Choose another --hub_model_id."
            )
        if settings.private and not main.private:
            raise RoliError(
                f"{self.name} is already public. Make it private on the Hub, or choose another --hub_model_id."
            )
        self._digests = _compute_weight_digests(directory) | _read_uploaded_digests(directory)
        # A branch starts as a copy of main, whose model stays there.
        replaceable = self._digests if branch is main else self._digests.union(_get_remote_weights(main).values())
        weights = _get_remote_weights(branch)
        if weights and not settings.overwrite and replaceable.isdisjoint(weights.values()):
            raise RoliError(
                f"{self.name} holds another model ({format_truncated_list(weights)}), whose weights and card would be "
                "replaced. Choose another --hub_model_id, or pass --overwrite_hub_repo."
            )

    def push(self, directory: Path, message: str, *, include_report: bool = False) -> CommitInfo:
        """Upload a model in one commit, which also deletes the stale files of an earlier model.

        Args:
            directory: The model directory.
            message: The commit message.
            include_report: Also upload `report.html`, which shows some of the user's images.

        Returns:
            The commit.
        """
        source, all_names = RunDirectory(directory), (*PUBLIC_FILES, REPORT_FILE)
        remedy = self._settings.format_retry_command(directory)
        revision = self._settings.revision
        files = {
            name: directory / name for name in source.list_existing(*all_names if include_report else PUBLIC_FILES)
        }
        with TemporaryDirectory() as temporary:
            if source.has_model:
                write_public_files(source, Path(temporary), HubLocation(self.name, revision))
                files |= {file.name: file for file in Path(temporary).iterdir()}
            stale = self._remote_names.intersection(all_names) - files.keys()
            # Written first, so that it is true after a kill. The directory may be read-only.
            with suppress(OSError):
                write_json(directory / _UPLOADS_FILE, sorted(self._digests))
            with _translate_hub_errors("The upload failed", remedy):
                operations = [
                    *(CommitOperationDelete(name) for name in sorted(stale)),
                    *(CommitOperationAdd(name, path) for name, path in files.items()),
                ]
                commit = self._api.create_commit(self.name, operations, commit_message=message, revision=revision)
        logger.info(f"Uploaded to {self._api.endpoint}/{self.name}, which is {self.visibility}.")
        return commit
