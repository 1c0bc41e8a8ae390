"""How the calls to one backend have ended, and what that says about the backend.

The calls since the last success count however old they are, so a quiet backend does not turn ready
by itself. They show it failing only if one caller cannot be the cause: its arguments, its login or
its slow request.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal

# How a call ended. `error` is a protocol error, `unsent` means that no child took the call, and
# `lost` that its child ended or broke the protocol.
Ending = Literal["ok", "tool_error", "error", "timeout", "unsent", "lost"]
UNANSWERED: tuple[Ending, ...] = ("timeout", "unsent", "lost")
# What is not the caller's doing, by whether the backend is shared. A shared one has nobody's login.
OWN_FAULT: dict[bool, tuple[Ending, ...]] = {False: ("lost",), True: ("lost", "unsent", "error")}

RECENT_MINUTES = 15
# A backend is failing after so many calls in a row with no answer, or with any error. The second
# number is larger, since an error in an answer is often the caller's mistake.
UNANSWERED_IN_A_ROW, ERRORS_IN_A_ROW = 3, 10
MORE_THAN_CHANCE = 2  # Errors in a row.
FEWEST_ERRORS = 3  # Fewer recent errors than this never count as many.


@dataclass(slots=True)
class _Minute:
    number: int
    calls: int = 0
    errors: int = 0
    served: set[str] = field(default_factory=set)  # The identities whose calls succeeded.


class CallHealth:
    """Counts one backend's tool calls. Each `now` is in seconds, on a monotonic clock."""

    def __init__(self) -> None:
        self.calls = self.errors = 0  # Since the gateway started.
        self.last_error: str | None = None
        self._minutes: deque[_Minute] = deque(maxlen=RECENT_MINUTES)
        # The calls since the last success, by their ending and by their identity.
        self._endings: Counter[Ending] = Counter()
        self._identities: Counter[str] = Counter()
        self._failing = False

    @property
    def in_a_row(self) -> int:
        """How many of the newest calls have failed."""
        return self._endings.total()

    def count(self, now: float, identity: str, ending: Ending, what: str, shared: bool) -> None:
        """Count a call. `what` describes it, in case it has failed."""
        if not self._minutes or self._minutes[-1].number != now // 60:
            self._minutes.append(_Minute(int(now // 60)))
        minute = self._minutes[-1]
        self.calls += 1
        minute.calls += 1
        if ending == "ok":
            minute.served.add(identity)
            return self._end_streak()
        self.errors += 1
        minute.errors += 1
        self.last_error = what
        self._endings[ending] += 1
        self._identities[identity] += 1
        self._failing = self._failing or self._shows_failing(now, identity, shared)
        return None

    def reset(self) -> None:
        """Judge by later calls only, since the backend has been replaced."""
        self._end_streak()
        self._minutes.clear()

    def recent(self, now: float) -> tuple[int, int]:
        """The numbers of calls and of errors in the last RECENT_MINUTES."""
        minutes = self._recent(now)
        return sum(each.calls for each in minutes), sum(each.errors for each in minutes)

    def state(self, now: float) -> Literal["ready", "degraded", "failing"]:
        if self._failing:
            return "failing"
        calls, errors = self.recent(now)
        goes_wrong = self.in_a_row >= MORE_THAN_CHANCE or any(map(self._endings.get, UNANSWERED))
        return "degraded" if goes_wrong or errors >= max(FEWEST_ERRORS, calls / 2) else "ready"

    def _shows_failing(self, now: float, identity: str, shared: bool) -> bool:
        if self.in_a_row - max(self._identities.values()) >= MORE_THAN_CHANCE:  # Several callers.
            return _is_long(self._endings)
        others_served = any(not each.served <= {identity} for each in self._recent(now))
        own = Counter({ending: self._endings[ending] for ending in OWN_FAULT[shared]})
        return _is_long(own) and not others_served

    def _end_streak(self) -> None:
        self._endings.clear()
        self._identities.clear()
        self._failing = False

    def _recent(self, now: float) -> list[_Minute]:
        return [each for each in self._minutes if each.number > now // 60 - RECENT_MINUTES]


def _is_long(endings: Counter[Ending]) -> bool:
    unanswered = sum(endings[each] for each in UNANSWERED)
    return unanswered >= UNANSWERED_IN_A_ROW or endings.total() >= ERRORS_IN_A_ROW
