"""Real worker processes: their limits hold, and none outlives its use."""

import os
import re
import signal
import time
from functools import partial

import pytest
import trio

from mtlsgw import workers
from mtlsgw.workers import WorkerFailed, WorkerPool
from tests.gateway.helpers import gone

MIB = 2**20


def run(pool, *job, seconds=10):
    return pool.run(partial(*job), seconds, 16 * MIB, None)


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
    with pytest.raises(WorkerFailed, match=why):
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
