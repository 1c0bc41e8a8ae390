"""Each connection and each reload makes new callers, so nothing may keep the old ones."""

import weakref

from mtlsgw.policy.grants import may_reach
from mtlsgw.settings.backend import Backend
from tests.policy.parts import caller


def test_judging_a_caller_does_not_keep_it():
    alice = caller()
    assert may_reach(alice, "b", Backend(command=("b",)))
    left = weakref.ref(alice)
    del alice
    assert left() is None
