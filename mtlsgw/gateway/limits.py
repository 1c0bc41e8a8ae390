"""Step 1: what each identity is using, counted against `limits`."""

import time
from collections.abc import Callable

from mtlsgw.backends.rpc import Call
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Limits
from mtlsgw.shares import Shares, loop_shares


class Account:
    """One name's usage. More certificates or connections do not raise its limits."""

    def __init__(self, shares: Shares, name: str) -> None:
        self.share = shares.of(name)
        # A share of their own, so that its connections are not read only after all its work.
        self.connection_share = shares.of(("connections", name))
        self.connections = 0
        self.in_flight = 0
        self.parked: dict[str, tuple[Caller, Call]] = {}  # They wait for their client's answer.
        self._full_at = 0.0  # When the rate's bucket will be full again.

    def count_request(self, resumes: bool = False) -> None:
        """Count one request, or refuse. One that `resumes` a parked call takes its place."""
        limits, now = self.share.all.limits, time.monotonic()
        if self.in_flight + len(self.parked) - resumes > limits.in_flight:
            message = f"You have {limits.in_flight} requests open already; wait for one to end."
            raise Refused(Reason.OVERLOADED, message)
        rate = limits.rate
        full_at = max(self._full_at, now) + rate.seconds / rate.count
        if (wait := full_at - now - rate.seconds) > 1e-6:
            message = f"Too many requests; try again in {wait:.2f} seconds."
            raise Refused(Reason.RATE_LIMITED, message, data={"retryAfter": round(wait, 3)})
        self._full_at = full_at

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
        self.shares = loop_shares()
        self.limits = limits
        self._by_name: dict[str, Account] = {}

    @property
    def limits(self) -> Limits:
        return self.shares.limits

    @limits.setter
    def limits(self, limits: Limits) -> None:
        self.shares.limits = limits

    @property
    def buffered(self) -> int:
        return self.shares.buffered

    def of(self, name: str) -> Account:
        if (account := self._by_name.get(name)) is None:
            account = self._by_name[name] = Account(self.shares, name)
        return account

    def clean_up(self, is_valid: Callable[[Caller], bool]) -> None:
        now = time.monotonic()
        self._by_name = {
            name: each for name, each in self._by_name.items() if each.clean_up(now, is_valid)
        }
