"""What a child says outside the protocol goes to the log, but cannot flood it."""

import logging
import time
from collections import deque

log = logging.getLogger("mtlsgw.backend")

LINE_LIMIT = 2**16
SHOWN = 1000  # Characters of a line.
BURST, WINDOW_SECONDS = 100, 10
TAIL_LINES = 10


class OutputLogger:
    def __init__(self, label: str) -> None:
        self._label = label
        self._tail: deque[bytes] = deque(maxlen=TAIL_LINES)
        self._window_end = 0.0
        self._count = 0

    def stderr(self, line: bytes) -> None:
        self._tail.append(line[:SHOWN])
        self._log("stderr", line)

    def oversized(self, _: bytes) -> None:
        self.stderr(b"(a very long line)")  # Its ends could hold part of a secret.

    def stdout(self, line: bytes) -> None:
        self._log("not MCP, on stdout", line)

    def message(self, line: bytes) -> None:
        self._log("log", line)

    def tail(self) -> list[str]:
        return [_as_text(line) for line in self._tail]

    def _log(self, source: str, line: bytes) -> None:
        if (now := time.monotonic()) > self._window_end:
            self._window_end, self._count = now + WINDOW_SECONDS, 0
        self._count += 1
        if self._count <= BURST:
            log.info("%s: %s: %s", self._label, source, _as_text(line))
        elif self._count == BURST + 1:
            log.info("%s: too much output; skipping it for up to %d s", self._label, WINDOW_SECONDS)


def _as_text(line: bytes) -> str:
    return line[:SHOWN].decode(errors="replace").rstrip()
