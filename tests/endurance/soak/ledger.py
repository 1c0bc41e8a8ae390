"""What the clients know of every call, and every promise found broken."""

import enum
from collections import Counter, defaultdict

EXAMPLES = 5


class Check(enum.StrEnum):
    """Each is named for what must never happen."""

    MISDELIVERED = "replies to the wrong caller"
    MISROUTED = "calls run as another identity, or in another's child"
    REFUSED_RAN = "refused or forbidden calls that reached a backend"
    UNRECORDED = "forwarded calls with no audit record"
    UNFINISHED = "allowed calls with no record of their result"
    RAN_TWICE = "calls that ran twice"
    BLOCKED_RAN = "calls that were sent after their caller was blocked"
    UNANSWERED = "calls that never ended, or failed for no good reason"
    CHAIN = "faults in the audit chain"
    CRASHED = "tracebacks and unclean stops"
    MEMORY = "growth in memory"
    DESCRIPTORS = "descriptors left open"
    PROCESSES = "processes left behind"


class Ledger:
    """Calls are numbered from 0. The number travels in the arguments, and so into each record."""

    def __init__(self):
        self.callers = []
        self.must_not_run = set()
        self.after_block = set()
        self.outcomes = Counter()
        self.faults = Counter()
        self.broken = Counter()
        self.examples = defaultdict(list)

    def __len__(self):
        return len(self.callers)

    def number(self, name):
        self.callers.append(name)
        return len(self.callers) - 1

    def fail(self, check, example):
        self.broken[check] += 1
        if len(self.examples[check]) < EXAMPLES:
            self.examples[check].append(example[:400])
