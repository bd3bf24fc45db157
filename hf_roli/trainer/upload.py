"""`Trainer`'s Hub methods, which upload a finished run and nothing else."""

from huggingface_hub import CommitInfo
from transformers import Trainer

from hf_roli.trainer.hub import open_repository
from hf_roli.trainer.recorder import RunRecorder
from hf_roli.utils.errors import format_truncated_list
from hf_roli.utils.logging import logger


class UploadingTrainer(Trainer):
    """The part of `BaseTrainer` that talks to the Hub."""

    _recorder: RunRecorder

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Check the upload's preconditions. With `push_to_hub`, `Trainer.__init__` calls this."""
        if self.is_world_process_zero():
            self.hub_model_id = open_repository(self.args, self.model, token, private).name

    def push_to_hub(
        self,
        commit_message: str = "Upload the model",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        include_report: bool = False,
        **card_fields: object,
    ) -> CommitInfo | None:
        """Save the run if necessary, and upload its model, processor, metadata, results and card.

        Args:
            commit_message: The message of the commit.
            blocking: Ignored; the upload always blocks.
            token: The Hub token. Default: `hub_token`, or the stored login.
            revision: The branch. Default: `hub_revision`.
            private: `False` makes a new repository public. Default: `hub_private_repo`.
            include_report: Whether to upload the report, which shows some of the user's images.
            **card_fields: Ignored; the card is generated from the run.

        Returns:
            The commit on the main process, and `None` on the others.
        """
        if card_fields or not blocking:
            ignored = format_truncated_list(card_fields or ["blocking"])
            logger.warning(f"push_to_hub generates the card and blocks, so it ignores {ignored}.")
        path = self._recorder.directory.path
        if not self._recorder.is_saved:
            self.save_model(str(path))
        if not self.is_world_process_zero():
            return None
        repository = open_repository(self.args, self.model, token, private, revision, path)
        return repository.push(path, commit_message, include_report=include_report)
