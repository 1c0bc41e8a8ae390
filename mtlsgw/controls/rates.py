"""Rates per identity and tool. They are counted in the store, so they outlive a restart."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import quoted
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.units import Rate
from mtlsgw.store.records import Transaction
from pki.durations import describe_duration

KIND = "rate"
# Calls that lie this close, as a share of the period, are counted together at the later time.
# That bounds a record's size, and errs only towards refusing.
SLICES = 64

Window = list[tuple[float, int]]  # When calls were made and how many, oldest first.


class RateExceeded(Refused):
    """A refusal that holds until a known time."""

    def __init__(self, tool: Tool, until: float) -> None:
        wait = max(1, math.ceil(until - time.time()))
        message = f"You have called {quoted(tool.name)} too often. Wait {describe_duration(wait)}."
        detail = ", ".join(f"{source}.rate" for source, rule in tool.entries.items() if rule.rate)
        super().__init__(Reason.RATE_LIMITED, message, detail=detail, data={"retryAfter": wait})
        self.until = until


class RefusalCache:
    """Repeats refusals from memory, so that a flood of calls past a rate spares the store."""

    def __init__(self) -> None:
        self._until: dict[tuple[str, tuple[Rate, ...]], float] = {}

    @contextmanager
    def remembering(self, caller: Caller, tool: Tool) -> Iterator[None]:
        """Refuse at once while an earlier refusal from within this block still holds."""
        key, now = (_key(caller, tool), tool.rates), time.time()
        if (until := self._until.get(key, 0)) > now:
            raise RateExceeded(tool, until)
        try:
            yield
        except RateExceeded as refusal:
            self._until = {k: end for k, end in self._until.items() if end > now}
            self._until[key] = refusal.until
            raise


def check(records: Transaction, caller: Caller, tool: Tool) -> dict[Rate, Window]:
    """Refuse unless each of the tool's rates has room for one more call. Returns their windows."""
    windows = _windows(records, _key(caller, tool), tool.rates) if tool.rates else {}
    if until := _free_at(windows):
        raise RateExceeded(tool, until - records.now + time.time())  # By this node's clock.
    return windows


def count(records: Transaction, caller: Caller, tool: Tool) -> None:
    """`check`, then count one call. The transaction must hold the caller's lock."""
    if windows := check(records, caller, tool):
        now = records.now
        record = {float(r.seconds): _with_call(window, now, r) for r, window in windows.items()}
        records.put(KIND, _key(caller, tool), record, expires=now + max(record))


def _key(caller: Caller, tool: Tool) -> str:
    return ascii((caller.name, tool.backend, tool.own_name))


def _windows(records: Transaction, key: str, rates: tuple[Rate, ...]) -> dict[Rate, Window]:
    record = records.get(KIND, key) or {}
    return {
        rate: [(t, n) for t, n in record.get(rate.seconds, []) if t + rate.seconds > records.now]
        for rate in rates
    }


def _free_at(windows: dict[Rate, Window]) -> float:
    """When every rate has room for a call; 0 if all have now."""
    until = 0.0
    for rate, window in windows.items():
        used = 0
        for made, calls in reversed(window):
            used += calls
            if used >= rate.count:
                until = max(until, made + rate.seconds)
                break
    return until


def _with_call(window: Window, now: float, rate: Rate) -> Window:
    width = rate.seconds / SLICES
    if window and now // width <= window[-1][0] // width:
        return [*window[:-1], (max(now, window[-1][0]), window[-1][1] + 1)]
    return [*window, (now, 1)]
