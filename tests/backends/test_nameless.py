"""Errors with no id, from a simulated server that answers in any order."""

import random

import pytest

from mtlsgw.protocol.backend_side import NamelessErrors

KINDS = {"answered": 6, "failed": 2, "ignored": 0.1, "notification": 1, "failed notification": 1}


def simulate(chance):
    """Yields the kind of each message that is blamed for an error."""
    nameless, kinds, due, now = NamelessErrors(), {}, {}, 0.0
    nameless.grace = 1
    for number in range(1, 40):
        [kind] = chance.choices(list(KINDS), list(KINDS.values()))
        kinds[number], is_request = kind, "notification" not in kind
        nameless.sent(number, None if is_request else now)
        if kind not in ("ignored", "notification"):
            due[number] = now + chance.random() * (chance.choice([0.1, 5]) if is_request else 1)
        end = now + chance.expovariate(1)
        for each in sorted((each for each in due if due[each] <= end), key=due.get):
            blamed = nameless.settle(each if kinds[each] == "answered" else None, due.pop(each))
            assert blamed.isdisjoint(due)
            yield from (kinds[each] for each in blamed)
        now = end


def test_an_error_is_never_given_to_another_message():
    blamed = [kind for seed in range(1000) for kind in simulate(random.Random(seed))]
    assert set(blamed) == {"failed", "failed notification"} and len(blamed) > 1000


@pytest.mark.parametrize(("when", "blamed"), [(0.5, set()), (2, {3})])
def test_a_notification_is_a_cause_only_for_a_while(when, blamed):
    nameless = NamelessErrors()
    nameless.grace = 1
    nameless.sent(1, 0)
    nameless.sent(2)
    nameless.settle(2, 0)
    nameless.sent(3)
    assert nameless.settle(None, when) == blamed


def test_nothing_is_blamed_once_too_much_is_unanswered():
    nameless, last = NamelessErrors(), NamelessErrors.MOST_UNANSWERED + 2
    for number in range(1, last + 1):
        nameless.sent(number)
    for number in range(2, last):
        nameless.settle(number, 0)
    assert nameless.settle(None, 0) == set()
