"""Log lines and progress bars: on standard error, and from the main process only."""

import logging
import os
import sys

from tqdm.auto import tqdm


def is_main_process() -> bool:
    """Whether this process has rank 0."""
    return os.environ.get("RANK", "0") == "0"


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + self.format(record), file=sys.stderr)


logger = logging.getLogger("hf_roli")
logger.addHandler(_TqdmHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def create_progress_bar(description: str, total: int, *, disable: bool = False, **options: object) -> tqdm:
    """Create a bar of `total` units on the main process. `options` go to `tqdm`."""
    return tqdm(
        desc=description,
        total=total,
        disable=disable or not is_main_process(),
        dynamic_ncols=True,
        # A log file keeps every redraw.
        mininterval=0.1 if sys.stderr.isatty() else 15,
        **options,
    )


def format_duration(seconds: float) -> str:
    """Format `seconds` in hours, minutes or seconds."""
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 90 else f"{seconds:.0f} seconds"
