"""What the store promises, on either database."""

import threading
import time

import pytest
import trio
import trio.testing
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

KEYS = st.text(st.sampled_from("aAb/_ %?'\\é\uffff\U0001f600"), max_size=4)


def increment(records):
    records.put("counter", "", (records.get("counter", "") or 0) + 1)


async def test_values_come_back_as_they_were_after_reopening(opener):
    value = {"bytes": b"\0\xff", "big": 2**70, "list": [1.5, None, "\0"]}
    await opener().transact(lambda records: records.put("kind", "key", value))
    assert await opener().transact(lambda records: records.get("kind", "key")) == value


def test_a_scan_finds_exactly_the_keys_with_that_prefix_in_order(opener):
    store = opener()

    @settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.sets(KEYS, max_size=12), KEYS)
    def check(keys, prefix):
        def work(records):
            for key in keys:
                records.put("kind", key, 1)
                records.put("kind2", key, 2)
            found = records.scan("kind", prefix[:2])
            for key in keys:
                records.delete("kind", key)
            return list(found.items())

        expected = [(key, 1) for key in sorted(keys) if key.startswith(prefix[:2])]
        assert store.transact_here(work) == expected

    check()


async def test_what_has_expired_is_absent_and_then_purged(opener):
    def work(records):
        records.put("kind", "old", 1, time.time() - 1000)
        records.put("kind", "new", 2, time.time() + 1000)
        return records.get("kind", "old"), records.scan("kind")

    store = opener()
    assert await store.transact(work) == (None, {"new": 2})
    await store.transact(lambda records: records.purge())
    assert await store.transact(lambda r: r.execute("SELECT key FROM records")) == [("new",)]


async def test_work_that_fails_leaves_nothing_and_announces_nothing(opener):
    def work(records):
        increment(records)
        raise LookupError

    store = opener()
    changed = store.next_change("counter")
    with pytest.raises(LookupError):
        await store.transact(work, lock="counter")
    assert not changed.is_set()
    assert await store.transact(lambda r: r.get("counter", ""), lock="counter") is None
    await store.transact(increment)
    assert changed.is_set()


async def test_a_lock_holds_across_processes(opener):
    stores = [opener() for _ in range(3)]
    async with trio.open_nursery() as tasks:
        for store in stores * 20:
            tasks.start_soon(store.transact, increment, "counter")
    assert await stores[0].transact(lambda records: records.get("counter", "")) == 60


async def test_no_update_is_lost_even_without_a_lock(opener):
    def slowly(records):
        seen = records.get("counter", "") or 0
        time.sleep(0.05)
        records.put("counter", "", seen + 1)

    stores = [opener() for _ in range(4)]
    async with trio.open_nursery() as tasks:
        for store in stores:
            tasks.start_soon(store.transact, slowly)
    assert await stores[0].transact(lambda records: records.get("counter", "")) == 4


async def test_many_transactions_under_one_lock_leave_threads_for_others(opener):
    store, counted = opener(), threading.Event()
    async with trio.open_nursery() as tasks:
        for _ in range(50):
            tasks.start_soon(store.transact, lambda _: counted.wait(60), "one name")
        await trio.testing.wait_all_tasks_blocked()
        free = store._free_threads.value
        counted.set()
    assert free == store.threads - 1
