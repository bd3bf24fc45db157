"""Keeps a trainer's run directory consistent with its model, in whichever order it is evaluated and saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from hf_roli.data.dataset import ImageDataset
from hf_roli.evaluation.certification import CertificationOutput
from hf_roli.evaluation.evaluator import EvaluationOutput
from hf_roli.modeling.classifier import Classifier
from hf_roli.runs.checkpoints import is_checkpoint_in
from hf_roli.runs.directory import HISTORY_FILE, RunDirectory
from hf_roli.runs.round_trip import check_round_trip
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.trainer.data import TrainingData
from hf_roli.utils.errors import RoliError
from hf_roli.utils.files import write_json
from hf_roli.utils.resource_errors import DiskFullError, translate_resource_errors


class RunRecorder:
    """Sequences the writes of one trainer. Every process calls it, and only the main process writes.

    Args:
        args: The trainer's arguments.
        base_model: The Hub id or directory of the base model, which must not be overwritten.
        accelerator: Synchronizes the processes.

    Attributes:
        directory: The run directory.
        is_saved: Whether it contains the model's current weights.
    """

    def __init__(self, args: AdversarialTrainingArguments, base_model: str | None, accelerator: Accelerator) -> None:
        self._args, self._base_model, self._accelerator = args, base_model, accelerator
        self.directory = RunDirectory(Path(str(args.output_dir)), overwrite=args.overwrite_output_dir)
        self._is_writer: bool = args.should_save
        self._resume_state = args.resume_state
        self._claimed: set[Path] = set()
        # The latest evaluation and the latest certification, by their type.
        self._outputs: dict[type, tuple[EvaluationOutput | CertificationOutput, ImageDataset]] = {}
        self._best_checkpoint: str | None = None
        self.is_saved = self._has_trained = False

    @property
    def _is_resuming(self) -> bool:
        return self._resume_state is not None and self._resume_state.is_resumable

    def claim(self, path: Path, *, is_new_run: bool = False) -> RunDirectory:
        """Apply the overwrite rule to `path`, once, and return its directory. `is_new_run` includes checkpoints."""
        is_own = path.resolve() == self.directory.path.resolve()
        directory = RunDirectory(path, overwrite=self._args.overwrite_output_dir or (is_own and self._is_resuming))
        if path.resolve() not in self._claimed:
            directory.check_model_writable(self._base_model, is_new_run=is_new_run)
            # No process writes until all have checked.
            self._accelerator.wait_for_everyone()
            self._claimed.add(path.resolve())
        return directory

    def check_round_trip(self, classifier: Classifier) -> None:
        """Raise `RoliError` on every process if `classifier` could not be loaded after training."""
        message = None
        if self._accelerator.is_main_process:
            try:
                with translate_resource_errors("--image_size"):
                    check_round_trip(classifier)
            except RoliError as error:
                message = str(error)
        if message := broadcast_object_list([message])[0]:
            raise RoliError(message)

    @contextmanager
    def record_training(self, checkpoint: Path | None, data: TrainingData) -> Iterator[None]:
        """Claim the directory for a run that resumes from `checkpoint`, if any, and trains on `data`."""
        state, path = self._resume_state, self.directory.path
        if state:
            state.check_images(data.digest)
        is_new_run = not (self._has_trained or is_checkpoint_in(checkpoint, path))
        directory = self.claim(path, is_new_run=is_new_run)
        if is_new_run:
            directory.check_no_checkpoints()
        if state and self._is_writer:
            state.begin(data.digest, checkpoint)
        if self._args.overwrite_output_dir and self._is_writer and not checkpoint:
            self.directory.remove_checkpoints()
        # Results belong to the weights that they were measured on.
        self._has_trained, self._outputs, self.is_saved = True, {}, False
        try:
            yield
        except RoliError as error:
            # The remedy is another setting, and without a checkpoint there is nothing to resume.
            if state and self._is_writer and not state.checkpoint and not isinstance(error, DiskFullError):
                state.remove()
            raise

    def commit_checkpoint(self, name: str, limit: int | None, best_checkpoint: str | None) -> None:
        """Move the staged checkpoint `name` into place, and keep at most `limit`, including `best_checkpoint`."""
        self.directory.commit_checkpoint(name)
        if self._resume_state:
            self._resume_state.update(checkpoint=name)
        self.directory.rotate_checkpoints(limit, keep=[name, best_checkpoint])

    def end_training(self, best_checkpoint: str | None) -> None:
        """Record the selected checkpoint. A command keeps the latest one too, until it has finished."""
        self._best_checkpoint = best_checkpoint
        if not self._resume_state:
            self.finish()

    def finish(self) -> None:
        """Remove what only resuming needs."""
        self._accelerator.wait_for_everyone()
        if self._is_writer and self._resume_state:
            self._resume_state.remove()
        if self._is_writer and self._best_checkpoint and self._args.save_total_limit == 1:
            self.directory.remove_checkpoints(keep=[Path(self._best_checkpoint).name])

    def add_results(self, output: EvaluationOutput | CertificationOutput, test_images: ImageDataset) -> None:
        """Store the evaluation `output` on `test_images`, at the latest when the model is saved."""
        self._outputs[type(output)] = output, test_images
        if self._is_writer:
            if self.is_saved:
                self._write_results_and_pages(self.directory)
            elif not self.directory.has_model:
                output.write(self.directory)
            self.directory.remove_journal()
        if self.is_saved:
            self.finish()

    def save(self, path: Path, write_model: Callable[[Path], None], history: list[dict[str, float]]) -> None:
        """Replace the model in a directory.

        Args:
            path: The directory.
            write_model: Writes the model's files into the staging directory that it is given.
            history: The trainer's log.
        """
        directory, is_own = self.claim(path), path.resolve() == self.directory.path.resolve()
        if self._is_writer:
            with (
                translate_resource_errors("--per_device_train_batch_size"),
                directory.replace_model(keep_card=self.is_saved and is_own) as staging,
            ):
                write_model(staging)
                write_json(staging / HISTORY_FILE, history)
            self._write_results_and_pages(directory)
        self.is_saved = self.is_saved or is_own
        self._accelerator.wait_for_everyone()
        if self.is_saved and self._outputs:
            self.finish()

    def _write_results_and_pages(self, directory: RunDirectory) -> None:
        for output, test_images in self._outputs.values():
            directory.write_test_split(test_images.identities)
            output.write(directory)
        directory.write_pages()
