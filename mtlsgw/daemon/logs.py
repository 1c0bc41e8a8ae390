"""Logging to stderr: one line a record, with the journal's priorities when it is listening."""

import logging
import os
import sys

PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class OneLine(logging.Formatter):
    """Escapes line breaks, so that a caller's or a backend's text cannot forge a record."""

    def __init__(self, journal: bool) -> None:
        super().__init__("%(message)s" if journal else "%(asctime)s %(levelname)s %(message)s")
        self._journal = journal

    def formatMessage(self, record: logging.LogRecord) -> str:
        return _escaped(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """Only a traceback has more lines. They are indented, and share the record's priority."""
        first, *rest = super().format(record).split("\n")
        priority = f"<{PRIORITIES.get(record.levelno, 2)}>" if self._journal else ""
        return "\n".join([priority + first, *(f"{priority}  {_escaped(line)}" for line in rest)])


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def start_logging(level: int = logging.INFO) -> None:
    stderr = os.fstat(sys.stderr.fileno())
    journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    handler = logging.StreamHandler()
    handler.setFormatter(OneLine(journal))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("mtlsgw", "pki"):
        logging.getLogger(package).setLevel(level)
