"""`RunDirectory`: the names of a run's files, the rule for overwriting them, and every write and deletion."""

import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from safetensors.torch import save

from hf_roli.certificates import CERTIFICATES_FILE, Certificate, join_stored_results, split_stored_results
from hf_roli.modeling.provenance import Splits
from hf_roli.reporting import cards
from hf_roli.reporting import images as image_io
from hf_roli.reporting.report import PLOT_NAMES, render_report
from hf_roli.reporting.runs import Run
from hf_roli.results import PREDICTIONS_FILE, RESULTS_FILE, SAMPLES_FILE, Results
from hf_roli.runs.checkpoints import is_own_checkpoint, list_checkpoints
from hf_roli.runs.file_record import FileRecord, rename_to_backup
from hf_roli.runs.metadata import CONFIG_FILE, PRETRAINING_FILE, PretrainingMetadata, RunMetadata
from hf_roli.utils.errors import RoliError
from hf_roli.utils.files import read_json, write_json
from hf_roli.utils.logging import logger

ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MODEL_CONFIG_FILE, MODEL_WEIGHTS_FILE = "config.json", "model.safetensors"
PROCESSOR_FILE = "preprocessor_config.json"
SPLIT_FILE = "split.json"
HISTORY_FILE = "history.json"
CARD_FILE = "README.md"
REPORT_FILE = "report.html"
ADVERSARIAL_DIRECTORY = "adversarial"
TRIALS_FILE = "trials.csv"
# Of CLIP and SigLIP.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "spiece.model")
# What loaders read. A directory must not mix these files from two models.
MODEL_FILES = (
    *(CONFIG_FILE, PRETRAINING_FILE, ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE),
    *(MODEL_CONFIG_FILE, MODEL_WEIGHTS_FILE, PROCESSOR_FILE, *_TOKENIZER_FILES),
)
# The files that are uploaded to the Hub. The others contain the user's images or local paths.
PUBLIC_FILES = (*MODEL_FILES, RESULTS_FILE, CARD_FILE)
EXPORTED_RESULT_FILES = (RESULTS_FILE, PREDICTIONS_FILE, SAMPLES_FILE, CERTIFICATES_FILE)
_RESULT_FILES = (*EXPORTED_RESULT_FILES, image_io.EXAMPLES_FILE)
_PLOT_FILES = tuple(f"plots/{name}.png" for name in PLOT_NAMES)
RUN_FILES = (*MODEL_FILES, *_RESULT_FILES, CARD_FILE, SPLIT_FILE, HISTORY_FILE, REPORT_FILE, image_io.GRADIENTS_FILE)
# Readers take each of these as proof that its companions exist, so it is deleted first and written last.
_MARKER_FILES = (CONFIG_FILE, PRETRAINING_FILE, RESULTS_FILE, REPORT_FILE)

_STAGING_NAME = ".saving"
_CHOOSE_ANOTHER = "Choose another --output_dir"


def _format_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def _format_names(names: Iterable[str]) -> str:
    """Join all `names`, with a count in place of the adversarial images."""
    prefix = f"{ADVERSARIAL_DIRECTORY}/"
    counts = Counter(prefix if name.startswith(prefix) else name for name in names)
    return ", ".join(f"{name} ({count} files)" if name == prefix else name for name, count in counts.items())


class RunDirectory:
    """The output directory of a command. Constructing it does not touch the file system.

    The `check_*` methods raise `RoliError` and belong before any long computation; the methods that write do not
    check again, but never destroy a file that is not in the `FileRecord`. Only the main process may write.

    Args:
        path: The directory, which need not exist.
        overwrite: The value of `--overwrite_output_dir`.

    Attributes:
        checkpoint_staging: Where every process writes `checkpoint-N/` before `commit_checkpoint`.
        journal_path: The journal from which an interrupted evaluation resumes.
        image_staging: Where every process writes adversarial images before `write_results`.
        resume_state_path: The `ResumeState` of an unfinished run.
    """

    def __init__(self, path: str | Path, *, overwrite: bool = False) -> None:
        self.path, self.overwrite = Path(path), overwrite
        self.checkpoint_staging = self.path / _STAGING_NAME
        self.journal_path = self.path / ".evaluation-progress.jsonl"
        self.image_staging = self.path / ".evaluation-images"
        self.resume_state_path = self.path / ".unfinished" / "run.json"

    def list_existing(self, *names: str) -> list[str]:
        """Return those of the file `names` that exist in the directory."""
        return [name for name in names if (self.path / name).exists()]

    @property
    def has_model(self) -> bool:
        """Whether it contains a classifier saved by this package."""
        return (self.path / CONFIG_FILE).exists()

    @property
    def has_adapter(self) -> bool:
        """Whether it contains a peft adapter."""
        return (self.path / ADAPTER_CONFIG_FILE).exists()

    @property
    def has_finished(self) -> bool:
        """Whether a command has run to completion in it."""
        return (self.path / REPORT_FILE).exists() and not self.resume_state_path.exists()

    def read_splits(self) -> Splits:
        """Return the image digests by split, or an empty dictionary if none are stored."""
        return read_json(self.path / SPLIT_FILE) if self.list_existing(SPLIT_FILE) else {}

    def read_results(self) -> tuple[Results | None, Certificate | None]:
        """Return the evaluation and the certificate in `results.json`."""
        stored = read_json(self.path / RESULTS_FILE) if self.list_existing(RESULTS_FILE) else {}
        evaluation, certificate = split_stored_results(stored)
        return cast(Results | None, evaluation), certificate

    def read_run(self) -> Run:
        """Return the stored metadata, results, history and sample images."""
        kinds = (kind for kind in (RunMetadata, PretrainingMetadata) if self.list_existing(kind.FILE))
        metadata = next((kind.read(self.path) for kind in kinds), None)
        stored = {name: read_json(self.path / name) for name in self.list_existing(SAMPLES_FILE, HISTORY_FILE)}
        results, certificate = self.read_results()
        return Run(
            metadata,
            results,
            stored.get(HISTORY_FILE, []) if metadata else [],
            image_io.read_image_tensors(self.path / image_io.EXAMPLES_FILE),
            image_io.read_image_tensors(self.path / image_io.GRADIENTS_FILE),
            self.has_adapter,
            stored.get(SAMPLES_FILE, ()),
            certificate=certificate,
        )

    @property
    def has_edited_card(self) -> bool:
        """Whether it contains a model card that this package did not write, or that was edited since."""
        return (self.path / CARD_FILE).is_file() and not FileRecord(self.path).is_unchanged(CARD_FILE)

    def _list_adversarial_files(self) -> list[str]:
        if (directory := self.path / ADVERSARIAL_DIRECTORY).is_file():
            return [ADVERSARIAL_DIRECTORY]
        files = (file for file in directory.rglob("*.png") if ".backup-" not in file.name)
        return [file.relative_to(self.path).as_posix() for file in files]

    def _check_no_foreign_files(self, foreign: Collection[str]) -> None:
        if foreign:
            raise RoliError(
                f"{self.path} has {_format_names(foreign)} of its own, which this command would replace; "
                f"--overwrite_output_dir applies only to what hf_roli wrote. {_CHOOSE_ANOTHER}."
            )

    def _check_overwrite(self, contents: str, removed: Collection[str]) -> None:
        if removed and not self.overwrite:
            raise RoliError(
                f"{self.path} already holds {contents}. {_CHOOSE_ANOTHER}, or pass --overwrite_output_dir to remove "
                f"{_format_names(removed)}."
            )

    def _list_checkpoint_names(self, *, own: bool) -> list[str]:
        return [each.name for each in list_checkpoints(self.path) if is_own_checkpoint(each) == own]

    def format_own_contents(self) -> str:
        """List everything that training with `overwrite` would remove."""
        return _format_names([*FileRecord(self.path).list_recorded(), *self._list_checkpoint_names(own=True)])

    def check_model_writable(
        self, base_model: str | None = None, *, names: Iterable[str] | None = None, is_new_run: bool = False
    ) -> None:
        """Raise if saving a model would replace its base model, a foreign file or, without `overwrite`, any file.

        Args:
            base_model: The Hub id or absolute path of the base model.
            names: The files that will be written. Default: those of an evaluated run.
            is_new_run: Whether training starts here from step 0, and thus replaces the checkpoints too.
        """
        if str(self.path.resolve()) == base_model:
            raise RoliError(f"{self.path} holds the base model, which would be replaced. {_CHOOSE_ANOTHER}.")
        record = FileRecord(self.path)
        if foreign := record.list_foreign((*RUN_FILES, *_PLOT_FILES) if names is None else names):
            self._check_no_foreign_files([*(self._list_checkpoint_names(own=False) if is_new_run else ()), *foreign])
        if recorded := record.list_recorded():
            checkpoints = self._list_checkpoint_names(own=True) if is_new_run else []
            self._check_overwrite("a finished run, a model or results", [*recorded, *checkpoints])
        if is_new_run:
            self.check_no_checkpoints()

    def check_no_checkpoints(self) -> None:
        """Raise if there is a foreign checkpoint or, without `overwrite`, one of this package."""
        if foreign := self._list_checkpoint_names(own=False):
            raise RoliError(
                f"{self.path} holds {', '.join(foreign)} from an earlier run that hf_roli did not write, and a new "
                f"checkpoint could need the same name. {_CHOOSE_ANOTHER}."
            )
        contents = "checkpoints from an earlier run, which resume_from_checkpoint continues"
        self._check_overwrite(contents, self._list_checkpoint_names(own=True))

    def check_results_writable(self, model_directory: Path | None, *, is_certificate: bool = False) -> None:
        """Raise if the directory has another model, a foreign file in the way or, without `overwrite`, results.

        Args:
            model_directory: The resolved run directory that the evaluated model was loaded from, if any.
            is_certificate: Whether a certificate will be written. A run keeps one beside an evaluation.
        """
        if self.list_existing(CONFIG_FILE, PRETRAINING_FILE) and self.path.resolve() != model_directory:
            raise RoliError(
                f"{self.path} holds another model's run (or one with other zero-shot classes or prompts), whose model "
                f"card would show these results. {_CHOOSE_ANOTHER}."
            )
        record = FileRecord(self.path)
        names = [*_RESULT_FILES, *self._list_adversarial_files(), REPORT_FILE, *_PLOT_FILES]
        self._check_no_foreign_files(record.list_foreign(names))
        existing = self.list_existing(*names)
        # A saved model has a report before it has results.
        if not self.has_model or self.read_results()[is_certificate] or not all(map(record.is_unchanged, existing)):
            self._check_overwrite("results", existing)
        self.path.mkdir(parents=True, exist_ok=True)

    def check_comparison_writable(self, names: Collection[str]) -> None:
        """Raise if writing the files `names` of a comparison would replace a run's report or a user's file."""
        record = FileRecord(self.path)
        recorded = record.list_recorded()
        if existing := [name for name in recorded if name in RUN_FILES and name != REPORT_FILE]:
            raise RoliError(
                f"{self.path} holds a run ({existing[0]}), whose own report would be replaced. {_CHOOSE_ANOTHER}."
            )
        edited = [name for name in recorded if name in names and not record.is_unchanged(name)]
        self._check_no_foreign_files([*record.list_foreign(names), *edited])

    @contextmanager
    def stage_files(self, *, replaces: Iterable[str] = ()) -> Iterator[Path]:
        """Yield a staging directory, whose files are recorded and moved into this directory if the block succeeds.

        Args:
            replaces: The names of files to delete just before the move, if this package wrote them.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        for abandoned in self.path.glob(f"{_STAGING_NAME}-{'?' * 8}/"):
            shutil.rmtree(abandoned)
        with TemporaryDirectory(dir=self.path, prefix=f"{_STAGING_NAME}-") as temporary:
            yield (staging := Path(temporary))
            files = sorted(
                (file for file in staging.rglob("*") if file.is_file()), key=lambda f: f.name in _MARKER_FILES
            )
            staged = {file.relative_to(staging).as_posix(): file for file in files}
            FileRecord(self.path).commit(staged, sorted(replaces, key=lambda name: name not in _MARKER_FILES))

    @contextmanager
    def replace_model(self, *, keep_card: bool = False) -> Iterator[Path]:
        """Yield a staging directory, whose files replace all of this package's files if the block succeeds.

        Args:
            keep_card: Keep the model card, because the weights are the same.
        """
        recorded = FileRecord(self.path).list_recorded()
        with self.stage_files(replaces=[name for name in recorded if not (keep_card and name == CARD_FILE)]) as staging:
            yield staging

    def write_files(self, files: Mapping[str, str | bytes | Path], *, replaces: Iterable[str] = ()) -> None:
        """Write and record files, each atomically.

        Args:
            files: Bytes, text to encode as UTF-8, or a file to copy, by relative POSIX path.
            replaces: The names of stale files to delete, if this package wrote them.
        """
        with self.stage_files(replaces=replaces) as staging:
            for name, content in files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                data = content.read_bytes() if isinstance(content, Path) else content
                (staging / name).write_bytes(data.encode() if isinstance(data, str) else data)

    def commit_checkpoint(self, name: str) -> Path:
        """Atomically move a checkpoint out of `checkpoint_staging`, replacing one of the same name.

        Args:
            name: The checkpoint's directory name, `checkpoint-N`.

        Returns:
            Its new path.
        """
        if is_own_checkpoint(target := self.path / name):
            self._discard_checkpoint(target)
        elif target.exists():
            rename_to_backup(target)
        return (self.checkpoint_staging / name).rename(target)

    def _discard_checkpoint(self, checkpoint: Path) -> None:
        # Deleting is not atomic, and a partly deleted checkpoint would look foreign.
        self.checkpoint_staging.mkdir(exist_ok=True)
        checkpoint.rename(self.checkpoint_staging / f"replaced-{checkpoint.lstat().st_ino}")

    def discard_checkpoint_staging(self) -> None:
        """Delete `checkpoint_staging`, with any incomplete or replaced checkpoint in it."""
        shutil.rmtree(self.checkpoint_staging, ignore_errors=True)

    def rotate_checkpoints(self, limit: int | None, keep: Iterable[str | None]) -> None:
        """Delete this package's earliest checkpoints.

        Args:
            limit: The number of checkpoints to leave, if `keep` allows it. `None` or 0 leaves all.
            keep: The names or paths of checkpoints that are never deleted.
        """
        if limit and limit > 0:
            kept, own = {Path(each).name for each in keep if each}, self._list_checkpoint_names(own=True)
            others = sorted((name for name in own if name not in kept), key=lambda n: (self.path / n).stat().st_mtime)
            self.remove_checkpoints(keep=[*kept, *others[max(0, len(own) - limit) :]])

    def remove_checkpoints(self, keep: Collection[str] = ()) -> None:
        """Delete this package's checkpoints, except those whose names are in `keep`."""
        for name in self._list_checkpoint_names(own=True):
            if name not in keep:
                self._discard_checkpoint(self.path / name)
        self.discard_checkpoint_staging()

    def write_results(
        self, results: Results, examples: image_io.ImageTensors, files: Mapping[str, str | bytes | Path] | None = None
    ) -> None:
        """Replace an earlier evaluation's output.

        Args:
            results: The contents of `results.json`.
            examples: The adversarial examples that the report shows. May be empty.
            files: The per-image results and the images in `ADVERSARIAL_DIRECTORY`, as `write_files` takes them.
        """
        tensors = {image_io.EXAMPLES_FILE: save(examples)} if examples else {}
        certificate = self.read_results()[1] if self.has_model else None
        stale = [name for name in _RESULT_FILES if not (certificate and name == CERTIFICATES_FILE)]
        self.write_files(
            {**(files or {}), **tensors, RESULTS_FILE: _format_json(join_stored_results(results, certificate))},
            replaces=[*stale, *self._list_adversarial_files()],
        )

    def write_certificate(self, certificate: Certificate, files: Mapping[str, str]) -> None:
        """Write `certificate` and its `files`. Only a run keeps its evaluation, which is of the same model."""
        results = self.read_results()[0] if self.has_model else None
        self.write_files(
            {**files, RESULTS_FILE: _format_json(join_stored_results(results, certificate))},
            replaces=() if results else [*_RESULT_FILES, *self._list_adversarial_files()],
        )

    def write_test_split(self, identities: list[str] | None) -> None:
        """Record the test images in `split.json`.

        Args:
            identities: The identity of each image, or `None` for images that are computed on access.
        """
        self.write_files({SPLIT_FILE: _format_json({**self.read_splits(), "test": identities})})

    def write_comparison(self, files: Mapping[str, str | bytes]) -> None:
        """Replace an earlier comparison with `files`, by relative POSIX path."""
        record = FileRecord(self.path)
        stale = [name for name in record.list_recorded() if name != TRIALS_FILE and record.is_unchanged(name)]
        self.write_files(files, replaces=stale)

    def write_pages(self) -> None:
        """Render the report, its plots and, if there is a model, the model card from the stored files."""
        run = self.read_run()
        page, plots = render_report(run)
        files: dict[str, str | bytes] = {REPORT_FILE: page, **{f"plots/{name}.png": png for name, png in plots.items()}}
        if run.metadata is not None and self.has_edited_card:
            logger.warning(f"Kept your {self.path / CARD_FILE}. Check its metrics, or delete it to get a new card.")
        elif run.metadata is not None:
            files[CARD_FILE] = self.render_card(run)
        self.write_files(files, replaces=_PLOT_FILES)

    def render_card(self, run: Run) -> str:
        """Return the local model card of `run`, which was read from this directory."""
        config = None if run.is_adapter else read_json(self.path / MODEL_CONFIG_FILE)
        return cards.render_card(run, config and cards.get_full_model_loading(config))

    def remove_journal(self) -> None:
        """Delete the evaluation journal, and then the images that it refers to."""
        self.journal_path.unlink(missing_ok=True)
        shutil.rmtree(self.image_staging, ignore_errors=True)

    def write_resume_state(self, state: Mapping[str, object]) -> None:
        """Write `state`, the stored fields of a `ResumeState`."""
        write_json(self.resume_state_path, state)

    def remove_resume_state(self) -> None:
        """Delete the resume state, and any file that was cached beside it."""
        self.resume_state_path.unlink(missing_ok=True)
        shutil.rmtree(self.resume_state_path.parent, ignore_errors=True)
