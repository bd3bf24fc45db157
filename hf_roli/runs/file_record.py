"""`FileRecord`: which files of a directory this package wrote, and the only code that replaces or deletes them."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from hf_roli.runs.unrecorded import list_unrecorded_files
from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.files import read_json, write_json
from hf_roli.utils.logging import logger

RECORD_FILE = ".hf_roli_files.json"


def compute_file_digest(file: Path) -> str:
    """Return a digest of the contents of `file`."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def rename_to_backup(path: Path) -> None:
    """Rename `path` to an unused name beside it, and log that."""
    candidates = (path.with_name(f"{path.stem}.backup-{number}{path.suffix}") for number in count(1))
    backup = path.rename(next(each for each in candidates if not each.exists(follow_symlinks=False)))
    logger.warning(f"Renamed {path} to {backup.name}, because hf_roli did not write its current contents.")


class FileRecord:
    """The digest of each file that this package wrote in a directory, by relative POSIX path.

    A file is *recorded* if this package wrote it, *edited* if it has changed since, and otherwise *foreign*.

    Args:
        directory: The directory, which need not exist. Its record is read once, here.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._file = directory, directory / RECORD_FILE
        self._digests = self._read()

    def _read(self) -> dict[str, list[str]]:
        if not self._file.exists():
            files = list_unrecorded_files(self._directory).items()
            return {name: [] if edited else [compute_file_digest(self._directory / name)] for name, edited in files}
        try:
            stored = {name: list(digests) for name, digests in read_json(self._file)["files"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RoliError(f"{self._file} is corrupt ({format_first_line(error)}). Delete it.") from error
        # A directory may come from someone else, so its record must not reach outside it.
        root = self._directory.resolve()
        return {
            name: digests for name, digests in stored.items() if (root / name).parent.resolve().is_relative_to(root)
        }

    def _write(self) -> None:
        write_json(self._file, {"format_version": 1, "files": self._digests})

    def list_recorded(self) -> list[str]:
        """Return the recorded files that exist, whether edited or not."""
        return sorted(name for name in self._digests if (self._directory / name).is_file())

    def is_unchanged(self, name: str) -> bool:
        """Return whether the file `name` exists with the contents that this package wrote."""
        file = self._directory / name
        return name in self._digests and file.is_file() and compute_file_digest(file) in self._digests[name]

    def list_foreign(self, names: Iterable[str]) -> list[str]:
        """Return the foreign paths that writing the files `names` would replace, including their parents."""
        recorded, foreign = set(self.list_recorded()), set()
        for name in names:
            if name not in recorded and (self._directory / name).exists(follow_symlinks=False):
                foreign.add(name)
            parents = map(str, PurePosixPath(name).parents[:-1])
            foreign.update(each for each in parents if self._is_file_or_link(self._directory / each))
        return sorted(foreign)

    @staticmethod
    def _is_file_or_link(path: Path) -> bool:
        return path.is_file() or path.is_symlink()

    def commit(self, staged: Mapping[str, Path], removed: Iterable[str] = ()) -> None:
        """Delete recorded files, and then move new ones into the directory.

        Nothing else is lost: an edited or foreign file in the way is renamed to a backup. The record is written
        first and accepts both versions of a file, so it is true wherever the process is killed.

        Args:
            staged: The new files by name, in the order to move them. They are on the directory's file system.
            removed: The names to delete, in order. Those that are not recorded are ignored.
        """
        removed = [name for name in dict.fromkeys(removed) if name in self._digests]
        unchanged = {name for name in {*removed, *staged} if self.is_unchanged(name)}
        for name in self.list_foreign(staged):
            rename_to_backup(self._directory / name)
        for name in dict.fromkeys([*removed, *staged]):
            if name not in unchanged and (self._directory / name).is_file():
                rename_to_backup(self._directory / name)
        digests = {name: compute_file_digest(file) for name, file in staged.items()}
        self._digests |= {name: [*self._digests.get(name, ()), digest] for name, digest in digests.items()}
        self._write()
        for name in removed:
            if name in unchanged:
                (self._directory / name).unlink()
        for name, file in staged.items():
            (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(self._directory / name)
        for subdirectory in {PurePosixPath(name).parent for name in removed} - {PurePosixPath()}:
            with suppress(OSError):  # It is not empty.
                (self._directory / subdirectory).rmdir()
        for name in removed:
            del self._digests[name]
        self._digests |= {name: [digest] for name, digest in digests.items()}
        self._write()
