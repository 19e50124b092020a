"""A run's events, one JSON object a line. Of the records, they hold only noised values."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from typing import Any

from veilfed.agreement.run_folder import RunFolder

EVENTS_FILE = "events.jsonl"
MAX_FILE_BYTES = 16 * 2**20
OLD_FILES = 4
# Named one by one, because the loggers of data and models may speak of records.
SOURCES = ("protocol", "veilfed.deployment", "veilfed.federation")

_STANDARD = vars(logging.makeLogRecord({})).keys() | {"message", "asctime"}


def fields_of(record: logging.LogRecord) -> dict[str, Any]:
    return {key: value for key, value in vars(record).items() if key not in _STANDARD}


@contextmanager
def events_to(handler: logging.Handler, shows: bool = False) -> Iterator[None]:
    """If the handler `shows` them, warnings go no further, where they would be shown again."""
    loggers = [logging.getLogger(source) for source in SOURCES]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate &= not shows
    try:
        yield
    finally:
        for logger, (level, propagates) in zip(loggers, before, strict=True):
            logger.propagate = propagates
            logger.removeHandler(handler)
            logger.setLevel(level)
        with suppress(OSError):
            handler.close()


class EventFile(RotatingFileHandler):
    def __init__(self, folder: RunFolder) -> None:
        path = folder.path / EVENTS_FILE
        super().__init__(path, "a", MAX_FILE_BYTES, OLD_FILES, "utf-8", delay=True)

    def format(self, record: logging.LogRecord) -> str:
        event = {
            "version": 1,
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="seconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        return json.dumps(event | fields_of(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the ledger, which stops the run; a traceback adds nothing."""
