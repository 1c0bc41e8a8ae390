"""Step 1: what each identity is using, counted against `limits`."""

import math
import time
from collections.abc import Callable

import trio

from mtlsgw.backends.rpc import Call
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Limits

LONGEST_REST = 1  # Seconds between two turns.


class Account:
    """One name's usage. More certificates or connections do not raise its limits."""

    def __init__(self, accounts: "Accounts") -> None:
        self._all = accounts
        self.connections = 0
        self.in_flight = 0
        self.buffered = 0
        self.parked: dict[str, tuple[Caller, Call]] = {}  # They wait for their client's answer.
        self._full_at = 0.0  # When the rate's bucket will be full again.
        self._turn = trio.Lock()
        self._turn_began = -math.inf

    def count_request(self, resumes: bool = False) -> None:
        """Count one request, or refuse. One that `resumes` a parked call takes its place."""
        limits, now = self._all.limits, time.monotonic()
        if self.in_flight + len(self.parked) - resumes > limits.in_flight:
            message = f"You have {limits.in_flight} requests open already; wait for one to end."
            raise Refused(Reason.OVERLOADED, message)
        rate = limits.rate
        full_at = max(self._full_at, now) + rate.seconds / rate.count
        if (wait := full_at - now - rate.seconds) > 1e-6:
            message = f"Too many requests; try again in {wait:.2f} seconds."
            raise Refused(Reason.RATE_LIMITED, message, data={"retryAfter": round(wait, 3)})
        self._full_at = full_at

    async def take_turn(self) -> None:
        """Wait before long work on the event loop, so that one identity cannot keep it busy.

        Between two of an identity's turns, others get as long as the first one took.
        """
        queued = self._turn.locked()
        async with self._turn:
            if queued:
                await trio.sleep(min(trio.current_time() - self._turn_began, LONGEST_REST))
            self._turn_began = trio.current_time()

    def try_reserve(self, size: int) -> bool:
        """Count bytes as buffered, unless that would pass a limit."""
        everyone, limits = self._all, self._all.limits
        if (
            self.buffered + size > limits.buffered
            or everyone.buffered + size > limits.total_buffered
        ):
            return False
        self.buffered += size
        everyone.buffered += size
        return True

    def release(self, size: int) -> None:
        self.buffered -= size
        self._all.buffered -= size

    def clean_up(self, now: float, is_valid: Callable[[Caller], bool]) -> bool:
        """Cancel parked calls that are late or not valid. Return whether it is still in use."""
        for key, (caller, call) in list(self.parked.items()):
            if call.deadline < now or not is_valid(caller):
                del self.parked[key]
                call.cancel()
        return bool(self.connections or self.in_flight or self.parked or self._full_at > now)


class Accounts:
    """Every identity's account, and the memory that they hold together."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.buffered = 0
        self._by_name: dict[str, Account] = {}

    def of(self, name: str) -> Account:
        if (account := self._by_name.get(name)) is None:
            account = self._by_name[name] = Account(self)
        return account

    def clean_up(self, is_valid: Callable[[Caller], bool]) -> None:
        now = time.monotonic()
        self._by_name = {
            name: each for name, each in self._by_name.items() if each.clean_up(now, is_valid)
        }
