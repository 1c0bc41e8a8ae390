"""Logging what a backend prints outside the protocol, at a limited rate."""

import logging
from collections import deque

from mtlsgw.ratelimit import FixedWindow

log = logging.getLogger("mtlsgw.backend")

SHOWN = 1000  # Characters of a line.
BURST, WINDOW_SECONDS = 100, 10
TAIL_LINES = 10


class OutputLogger:
    """Logs one session's lines, and keeps the last of its standard error for `mtlsgw status`."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._tail: deque[bytes] = deque(maxlen=TAIL_LINES)
        self._limit = FixedWindow(BURST, WINDOW_SECONDS)
        self._skipping = False

    def stderr(self, line: bytes) -> None:
        self._tail.append(line[:SHOWN])
        self.log("stderr", line)

    def log(self, source: str, line: bytes) -> None:
        if allowed := self._limit.allow():
            log.info("%s: %s: %s", self._label, source, _as_text(line))
        elif not self._skipping:
            log.info("%s: too much output; skipping it for up to %d s", self._label, WINDOW_SECONDS)
        self._skipping = not allowed

    def tail(self) -> list[str]:
        return [_as_text(line) for line in self._tail]


def _as_text(line: bytes) -> str:
    return line[:SHOWN].decode(errors="replace").rstrip()
