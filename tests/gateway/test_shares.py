"""The event loop is shared by the time that each identity uses. The clock here is virtual."""

import pytest
import trio

from mtlsgw import shares
from mtlsgw.settings.model import Limits
from mtlsgw.shares import loop_shares

MIB = 2**20


@pytest.fixture
def work(autojump_clock, monkeypatch):
    """`work(name, seconds)` holds the loop for that long in its turn, and logs when it began."""
    monkeypatch.setattr(shares, "perf_counter", lambda: 1 + trio.current_time())
    kept = []

    async def work(name, seconds, expected=0):
        async def step():
            await share.turn(expected)
            work.log.append((name, trio.current_time()))
            autojump_clock.jump(seconds)

        kept.append(share := loop_shares().of(name))
        await share.charged(step())

    work.log = []
    return work


async def longest_stall(start_work):
    async with trio.open_nursery() as tasks:
        start_work(tasks)
        longest = 0
        while tasks.child_tasks:
            before = trio.current_time()
            await trio.sleep(0.001)
            longest = max(longest, trio.current_time() - before)
    return longest


@pytest.mark.parametrize(
    ("identities", "seconds", "expected"), [(1, 0.0003, 0), (1, 0.02, 0), (50, 0.02, 0.02)]
)
async def test_work_that_arrives_together_does_not_run_together(
    autojump_clock, work, identities, seconds, expected
):
    def start(tasks):
        for number in range(500):
            tasks.start_soon(work, number % identities, seconds, expected)

    assert await longest_stall(start) < 0.03
    assert len(work.log) == 500


async def test_ordinary_use_never_waits_beside_a_flood(autojump_clock, work):
    async with trio.open_nursery() as tasks:
        for _ in range(200):
            tasks.start_soon(work, "mallory", 0.02, 0.02)
        for _ in range(200):
            await trio.sleep(0.01)
            asked = trio.current_time()
            await work("alice", 0.0003)
            assert work.log[-1] == ("alice", asked)


async def test_busy_identities_get_equal_time_whatever_the_size_of_their_work(autojump_clock, work):
    async with trio.open_nursery() as tasks:
        for name, seconds, count in (("large", 0.02, 100), ("small", 0.001, 2000)):
            for _ in range(count):
                tasks.start_soon(work, name, seconds, seconds)
    early = [name for name, _ in work.log[:1000]]
    assert early.count("large") * 0.02 == pytest.approx(early.count("small") * 0.001, rel=0.2)


async def test_a_busy_identity_gets_all_the_time_that_others_leave(autojump_clock, work):
    async with trio.open_nursery() as tasks:
        for _ in range(1000):
            tasks.start_soon(work, "alice", 0.001)
    assert trio.current_time() == pytest.approx(1)


async def test_cancelled_work_leaves_the_queue(autojump_clock, work):
    with trio.move_on_after(0.1):
        async with trio.open_nursery() as tasks:
            for _ in range(100):
                tasks.start_soon(work, "alice", 0.02, 0.02)
    assert len(work.log) < 10 and not loop_shares().of("alice").queue
    await work("alice", 0.02, 0.02)


async def test_a_few_identities_cannot_take_all_the_memory():
    holders = [loop_shares().of(number) for number in range(10)]
    for holder in holders:
        while holder.try_reserve(MIB):
            pass
    assert [holder.buffered // MIB for holder in holders] == [256] * 3 + [16] * 7
    assert loop_shares().of("alice").try_reserve(2 * Limits().request_size)
