"""Real worker processes: their limits hold, and none outlives its use."""

import os
import re
import signal
import time
from functools import partial

import pytest
import trio
import trio.testing

from mtlsgw import workers
from mtlsgw.workers import ORDINARY_SLOTS, Job, JobTooCostly, WorkerFailed, WorkerPool
from tests.gateway.helpers import gone

MIB = 2**20


def run(pool, *job, seconds=10, owner="alice"):
    return pool.run(owner, Job(partial(*job), seconds, 100 * MIB), None)


async def test_a_worker_is_used_again_also_after_an_error():
    pool = WorkerPool()
    pid = await run(pool, os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        await run(pool, int, "x")
    assert await run(pool, os.getpid) == pid != os.getpid()


@pytest.mark.parametrize(
    ("job", "why"),
    [((re.match, "(a+)+b", "a" * 60), "CPU time"), ((bytearray, 200 * MIB), "memory")],
)
async def test_a_job_past_its_limits_fails_alone(job, why):
    pool = WorkerPool()
    with pytest.raises(JobTooCostly, match=why):
        await run(pool, *job, seconds=0.2)
    assert await run(pool, abs, -1) == 1


async def test_cancelling_ends_the_job():
    pool = WorkerPool()
    pid = await run(pool, os.getpid)
    with trio.move_on_after(0.1):
        await run(pool, time.sleep, 600)
    assert gone(pid)


async def test_an_idle_worker_ends_and_a_dead_one_is_replaced(monkeypatch):
    pool = WorkerPool()
    os.kill(pid := await run(pool, os.getpid), signal.SIGKILL)
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.01)
    for _ in range(2):
        while not gone(pid):
            await trio.sleep(0.01)
        pid = await run(pool, os.getpid)


async def test_a_worker_that_cannot_start_fails_only_its_job(monkeypatch):
    monkeypatch.setattr("sys.executable", "/nonexistent")
    with pytest.raises(WorkerFailed, match="no worker could be started"):
        await run(WorkerPool(), os.getpid)


@pytest.mark.parametrize("owner", [0, "another"])
async def test_a_short_job_does_not_wait_for_long_ones_and_a_long_one_gets_its_turn(owner):
    async def needs_much_memory():
        results.append(await run(pool, eval, f"len(bytearray({130 * MIB}))", owner=owner))

    pool, results = WorkerPool(), []
    async with trio.open_nursery() as waiting, trio.open_nursery() as long:
        for number in range(ORDINARY_SLOTS):
            long.start_soon(partial(run, pool, time.sleep, 600, owner=number))
        await trio.testing.wait_all_tasks_blocked()
        waiting.start_soon(needs_much_memory)
        await trio.testing.wait_all_tasks_blocked()
        assert await run(pool, abs, -1, owner=owner) == 1 and not results
        long.cancel_scope.cancel()
    assert results == [130 * MIB]


async def test_a_job_is_tried_once_more_if_its_worker_fails(tmp_path, caplog):
    pool, tries = WorkerPool(), tmp_path / "tries"
    dies = f"open({str(tries)!r}, 'a').write('x') and __import__('os').kill(0, 9)"
    with pytest.raises(WorkerFailed, match="a worker process was ended by signal 9"):
        await run(pool, eval, dies)
    assert tries.read_text() == "xx" and "signal 9" in caplog.text


async def test_a_worker_gets_no_secret_from_the_environment(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    assert await run(WorkerPool(), os.getenv, "API_TOKEN") is None
