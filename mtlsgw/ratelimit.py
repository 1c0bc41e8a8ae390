"""A fixed-window rate limiter, for floods of log lines, audit records and handshakes."""

import math
import time
from collections import Counter
from collections.abc import Hashable


class FixedWindow:
    """Allows `count` events for each key in a window, which starts at the first event."""

    def __init__(self, count: int, seconds: float) -> None:
        self._count, self._seconds = count, seconds
        self._seen: Counter[Hashable] = Counter()
        self._until = -math.inf

    def has_room(self, key: Hashable = None) -> bool:
        """Whether one more event would be within the limit. It counts none."""
        return time.monotonic() >= self._until or self._seen[key] < self._count

    def allow(self, key: Hashable = None) -> bool:
        """Count one event, and say whether it is within the limit."""
        if (now := time.monotonic()) >= self._until:
            self._seen.clear()
            self._until = now + self._seconds
        self._seen[key] += 1
        return self._seen[key] <= self._count
