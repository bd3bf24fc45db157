"""Log lines that announce a slower path, marked so that `hf-roli benchmark` can list them."""

import logging

from hf_roli.utils.logging import logger


def log_fallback(message: str) -> None:
    """Log `message`, which says what runs in place of an optimization, and why."""
    logger.info(message, extra={"is_fallback": True})


def is_fallback(record: logging.LogRecord) -> bool:
    """Return whether `record` comes from `log_fallback`."""
    return hasattr(record, "is_fallback")
