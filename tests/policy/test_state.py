"""Rates and flows, on a real store with a clock that the tests move."""

import random
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import trio

from mtlsgw.controls import flows, rates
from mtlsgw.controls.records import lock_of
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.rules import Flow
from mtlsgw.settings.units import Duration
from mtlsgw.store.store import Store
from tests.policy.parts import caller, make_catalog

ALICE, BOB = caller(), caller(name="bob")
DENY = Flow(after="sensitive", then="external", within=Duration(3600))
HOLD = Flow(after="sensitive", then="external", within=Duration(7200), action="hold")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1_000_000.0)
    monkeypatch.setattr(time, "time", lambda: clock.now)
    return clock


@pytest.fixture
def store(tmp_path):
    with closing(Store.open(tmp_path)) as store:
        yield store


def limited(*rates, name="t"):
    tools = {"*" * (n + 1): {"rate": rate} for n, rate in enumerate(rates)}
    return make_catalog(b={"offers": [name], "tools": tools}).view(ALICE).tool(name)


def spend(store, caller, tool):
    return store.transact(lambda t: rates.count(t, caller, tool), lock=lock_of(caller.name))


def foresee(store, caller, tool):
    return store.transact(lambda t: rates.check(t, caller, tool))


def follow(store, *call):
    """Whether the call is held. If not, it counts as made."""
    return store.transact(lambda t: flows.check(t, *call) or bool(flows.mark(t, *call)), lock="x")


def renew(store, *call):
    return store.transact(lambda t: flows.mark(t, *call))


def foresee_flow(store, *call):
    return store.transact(lambda t: flows.check(t, *call))


async def wait_for(attempt):
    """0 if it passes, else the seconds that the refusal says to wait."""
    try:
        await attempt
    except Refused as refusal:
        return refusal.data["retryAfter"]
    return 0


async def test_a_rate_is_per_name_and_tool(store, clock):
    tool = limited("2/min")
    assert [await wait_for(spend(store, ALICE, tool)) for _ in range(3)] == [0, 0, 60]
    assert await wait_for(spend(store, caller(attributes={"a": "b"}), tool)) == 60
    assert await wait_for(spend(store, BOB, tool)) == 0
    assert await wait_for(spend(store, ALICE, limited("2/min", name="u"))) == 0
    clock.now += 59
    assert await wait_for(spend(store, ALICE, tool)) == 1
    clock.now += 1
    assert await wait_for(spend(store, ALICE, tool)) == 0


async def test_no_window_ever_holds_more_than_the_rate(store, clock):
    tool, made, chance = limited("3/s", "20/min"), [], random.Random(1)
    for _ in range(600):
        clock.now += chance.expovariate(2)
        if not await wait_for(spend(store, ALICE, tool)):
            made.append(clock.now)
    for count, seconds in ((3, 1), (20, 60)):
        assert min(b - a for a, b in zip(made, made[count:], strict=False)) >= seconds
    assert len(made) >= 20 * (made[-1] - made[0]) // 62


async def test_a_rate_holds_for_calls_at_once_and_over_a_restart(store, clock, tmp_path):
    tool, waits = limited("5/h"), []

    async def attempt():
        waits.append(await wait_for(spend(store, ALICE, tool)))

    async with trio.open_nursery() as tasks:
        for _ in range(30):
            tasks.start_soon(attempt)
    assert waits.count(0) == 5
    with closing(Store.open(tmp_path)) as again:
        assert await wait_for(foresee(again, ALICE, tool)) == 3600
        assert await wait_for(spend(again, ALICE, limited("6/h"))) == 0


async def test_an_identity_at_its_limit_leaves_the_store_alone(store, clock):
    tool, cache = limited("1/h"), rates.RefusalCache()

    async def attempt():
        with cache.remembering(ALICE, tool):
            await spend(store, ALICE, tool)

    assert [await wait_for(attempt()) for _ in range(2)] == [0, 3600]
    store.close()
    assert await wait_for(attempt()) == 3600


async def test_a_flow_follows_the_name_for_its_time(store, clock):
    assert await follow(store, [DENY], ALICE, {"external"}) is False
    await follow(store, [DENY], ALICE, {"sensitive"})
    clock.now += 600
    renewed = caller(attributes={"a": "b"})
    assert await wait_for(follow(store, [DENY], renewed, {"external"})) == 3000
    assert await follow(store, [DENY], BOB, {"external"}) is False
    clock.now += 3000
    assert await follow(store, [DENY], ALICE, {"external"}) is False


async def test_deny_beats_hold(store, clock):
    await follow(store, [HOLD, DENY], ALICE, {"sensitive"})
    assert await wait_for(follow(store, [HOLD, DENY], ALICE, {"external"})) == 3600
    clock.now += 3600
    assert await follow(store, [HOLD, DENY], ALICE, {"external"}) is True


async def test_a_slow_result_renews_the_flow(store, clock):
    await follow(store, [DENY], ALICE, {"sensitive"})
    clock.now += 4000
    await renew(store, [DENY], ALICE, {"sensitive"})
    assert await wait_for(foresee_flow(store, [DENY], ALICE, {"external"})) == 3600


async def test_calls_at_once_are_judged_one_after_the_other(store, clock):
    waits = []

    async def attempt():
        waits.append(await wait_for(follow(store, [DENY], ALICE, {"sensitive", "external"})))

    async with trio.open_nursery() as tasks:
        for _ in range(30):
            tasks.start_soon(attempt)
    assert waits.count(0) == 1
