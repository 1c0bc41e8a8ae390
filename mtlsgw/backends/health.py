"""How the recent calls to one backend have ended, and whether that means that it is failing.

A backend is failing if its newest calls have all gone wrong. One identity's calls alone do not show
that while another identity's have lately succeeded: its own login or home may be what is broken.
"""

from collections import deque
from dataclasses import dataclass, field

from mtlsgw.protocol.refusals import Reason, Refused

UNANSWERED = (Reason.BACKEND_UNAVAILABLE, Reason.OUTCOME_UNKNOWN)
RECENT_MINUTES = 15
# A backend is failing after so many calls in a row with no answer, or with any error. The second
# number is larger, since an error in an answer is often the caller's mistake.
UNANSWERED_IN_A_ROW, ERRORS_IN_A_ROW = 3, 10
FEWEST_ERRORS = 3  # Fewer recent errors than this never count as many.


@dataclass(slots=True)
class _Minute:
    number: int
    calls: int = 0
    errors: int = 0
    served: set[str] = field(default_factory=set)  # The identities whose calls succeeded.


@dataclass(slots=True)
class _Streak:
    """The calls since the last success."""

    errors: int = 0
    unanswered: int = 0
    identities: set[str] = field(default_factory=set)


class CallHealth:
    """Counts one backend's tool calls. Each `now` is in seconds, on a monotonic clock."""

    def __init__(self) -> None:
        self.calls = self.errors = 0  # Since the gateway started.
        self.last_error: str | None = None
        self._minutes: deque[_Minute] = deque(maxlen=RECENT_MINUTES)
        self._streak: _Streak | None = None

    def count(self, now: float, identity: str, tool: str, end: str | Refused) -> None:
        """Count a call by its outcome or refusal, if that says anything about the backend.

        An answer's own text is part of a result, which administrators never see.
        """
        if end == "ok":
            self._count(now).served.add(identity)
            self._streak = None
        elif end in ("error", "tool_error"):
            self._failed(now, identity, f"{tool}: it answered with an error", answered=True)
        elif isinstance(end, Refused) and end.reason in UNANSWERED:
            self._failed(now, identity, f"{tool}: {end.detail or end.message}", answered=False)

    def _failed(self, now: float, identity: str, what: str, *, answered: bool) -> None:
        streak = self._streak = (self._streak if self._recent(now) else None) or _Streak()
        streak.errors += 1
        streak.unanswered += not answered
        if len(streak.identities) < 2:
            streak.identities.add(identity)
        self._count(now).errors += 1
        self.errors += 1
        self.last_error = what

    def recent(self, now: float) -> tuple[int, int]:
        """The numbers of calls and of errors in the last RECENT_MINUTES."""
        minutes = self._recent(now)
        return sum(each.calls for each in minutes), sum(each.errors for each in minutes)

    def has_many_errors(self, now: float) -> bool:
        calls, errors = self.recent(now)
        return errors >= max(FEWEST_ERRORS, calls / 2)

    def is_failing(self, now: float) -> bool:
        streak, minutes = self._streak, self._recent(now)
        if not (streak and minutes):
            return False
        is_long = streak.unanswered >= UNANSWERED_IN_A_ROW or streak.errors >= ERRORS_IN_A_ROW
        others_served = any(not each.served <= streak.identities for each in minutes)
        return is_long and (len(streak.identities) > 1 or not others_served)

    def _count(self, now: float) -> _Minute:
        self.calls += 1
        if not self._minutes or self._minutes[-1].number != now // 60:
            self._minutes.append(_Minute(int(now // 60)))
        minute = self._minutes[-1]
        minute.calls += 1
        return minute

    def _recent(self, now: float) -> list[_Minute]:
        return [each for each in self._minutes if each.number > now // 60 - RECENT_MINUTES]
