"""Rates per identity and tool. They are counted in the store, so they outlive a restart."""

import math
import time
from weakref import WeakKeyDictionary

from mtlsgw.gateway.vault import lock_of
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import quoted
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.units import Rate
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.durations import describe_duration

KIND = "rate"
# Calls that lie this close, as a share of the period, are counted together at the later time.
# That bounds a record's size, and errs only towards refusing.
SLICES = 64

Window = list[tuple[float, int]]  # When calls were made and how many, oldest first.

# Who must wait until when. Their further calls never reach the store, which everyone shares.
_waiting: WeakKeyDictionary[Store, dict[tuple[str, tuple[Rate, ...]], float]] = WeakKeyDictionary()


async def spend(store: Store, caller: Caller, tool: Tool) -> None:
    """Count one call against each of the tool's rates, or refuse it and count nothing."""
    if not tool.rates:
        return
    key, rates = _key(caller, tool), tool.rates
    until = _waiting.setdefault(store, {}).get((key, rates), 0)
    if until <= time.time():
        until = await store.transact(lambda t: _spend(t, key, rates), lock=lock_of(caller.name))
        if not until:
            return
        still = {k: end for k, end in _waiting[store].items() if end > time.time()}
        _waiting[store] = {**still, (key, rates): until}
    raise _limited(tool, until)


async def foresee(store: Store, caller: Caller, tool: Tool) -> None:
    """Refuse as `spend` would, but count nothing."""
    await store.transact(lambda transaction: require_room(transaction, caller, tool))


def require_room(transaction: Transaction, caller: Caller, tool: Tool) -> None:
    if tool.rates and (until := _free_at(_windows(transaction, _key(caller, tool), tool.rates))):
        raise _limited(tool, until)


def count(transaction: Transaction, caller: Caller, tool: Tool) -> None:
    """`spend`, as a part of a transaction that holds the caller's lock."""
    if tool.rates and (until := _spend(transaction, _key(caller, tool), tool.rates)):
        raise _limited(tool, until)


def _key(caller: Caller, tool: Tool) -> str:
    return ascii((caller.name, tool.backend, tool.own_name))


def _spend(transaction: Transaction, key: str, rates: tuple[Rate, ...]) -> float:
    windows, now = _windows(transaction, key, rates), transaction.now
    if until := _free_at(windows):
        return until
    record = {float(r.seconds): _with_call(window, now, r) for r, window in windows.items()}
    transaction.put(KIND, key, record, expires=now + max(record))
    return 0


def _windows(transaction: Transaction, key: str, rates: tuple[Rate, ...]) -> dict[Rate, Window]:
    record = transaction.get(KIND, key) or {}
    return {
        rate: [
            (t, n) for t, n in record.get(rate.seconds, []) if t + rate.seconds > transaction.now
        ]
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


def _limited(tool: Tool, until: float) -> Refused:
    wait = max(1, math.ceil(until - time.time()))
    message = f"You have called {quoted(tool.name)} too often. Wait {describe_duration(wait)}."
    detail = ", ".join(f"{source}.rate" for source, rule in tool.entries.items() if rule.rate)
    return Refused(Reason.RATE_LIMITED, message, detail=detail, data={"retryAfter": wait})
