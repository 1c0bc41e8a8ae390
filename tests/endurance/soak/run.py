"""Rounds of calls and faults, a rest after each, and at the end crashes under load."""

import asyncio
import itertools
import random
import signal
import subprocess
import time

import psutil

from mtlsgw.daemon.serve import TRIM_SECONDS
from tests.endurance.soak import evidence
from tests.endurance.soak.callers import PATIENCE, Caller
from tests.endurance.soak.effects import make_effects
from tests.endurance.soak.faults import FAULTS
from tests.endurance.soak.harness import VERSIONS, Site
from tests.endurance.soak.ledger import Check, Ledger
from tests.gateway.helpers import gone
from tests.support.gateway import BIN

STREAMS = 3  # Calls in flight on an HTTP/2 connection.
MEMORY_SLACK = 16 * 2**20  # The allocator keeps some of what large replies took.


async def _until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)


class Run:
    def __init__(self, folder, identities, faults=FAULTS, calls_per_fault=1000, settling=PATIENCE):
        self.site, self.ledger = Site(folder), Ledger()
        self.calls_per_fault = calls_per_fault
        self.settling = settling  # Seconds in which the gateway must let go of things.
        self.people = [
            self.site.person(f"person-{i}", f"own-{VERSIONS[i // 4 % 2]}")
            for i in range(identities)
        ]
        self.writers = [self.site.person(f"writer-{i}") for i in range(4)]  # See `effects`.
        self.rests = []  # The gateway's usage before the first round, and after each.
        self.crl_lock, self.config_lock = asyncio.Lock(), asyncio.Lock()
        self._faults = itertools.cycle(faults)

    def soak(self, calls, rounds, seconds, environment=None, on_rest=lambda: None, kills=1):
        """Raises TimeoutError if the calls take longer than `seconds`."""
        site, self.kills, self._environment = self.site, kills, environment
        try:
            site.start(environment)
            driving = self._drive(calls, rounds, on_rest)
            crashed_at = asyncio.run(asyncio.wait_for(driving, seconds))
            if code := site.stop():
                self.ledger.fail(Check.CRASHED, f"the gateway stopped with code {code}")
        finally:
            if site.process:
                site.stop(signal.SIGKILL)
        self.ran, self.records = evidence.compare(site, self.ledger, crashed_at)
        self._judge()

    async def _drive(self, calls, rounds, on_rest):
        await self._rest()
        start = len(self.ledger)
        for done in range(1, rounds + 1):
            await self._round(start + calls * done // rounds)
            await self._rest()
            on_rest()
        crashed_at = len(self.ledger)
        over = False
        effects = asyncio.create_task(make_effects(self, lambda: not over))
        for _ in range(self.kills):
            await self._crash()
            await asyncio.to_thread(self.site.start, self._environment)
        over = True
        await effects
        return crashed_at

    async def _connect(self):
        """Each person changes its MCP and HTTP versions from one round to the next."""
        kinds = enumerate(self.people, len(self.rests))
        callers = (Caller(self, person, bool(i & 1), bool(i & 2)) for i, person in kinds)
        return await asyncio.gather(*(caller.connect() for caller in callers))

    def _load(self, callers, going):
        lanes = [caller for caller in callers for _ in range(STREAMS if caller.http2 else 1)]
        return asyncio.gather(*(caller.keep_calling(going) for caller in lanes))

    async def _round(self, until):
        callers, self.round_over = await self._connect(), asyncio.Event()
        load = self._load(callers, lambda: len(self.ledger) < until)
        async with asyncio.TaskGroup() as faults:
            faults.create_task(make_effects(self, lambda: not load.done()))
            schedule = range(len(self.ledger), until, self.calls_per_fault)
            for due, fault in zip(schedule, self._faults, strict=False):
                while len(self.ledger) < due and not load.done():
                    await asyncio.sleep(0.01)
                self.ledger.faults[fault.__name__.replace("_", " ")] += 1
                faults.create_task(fault(self))
            await load
            self.round_over.set()
        for caller in callers:
            caller.vanish()

    async def _rest(self):
        """With every child running and no client, the gateway must hold what it held at first."""
        callers = await self._connect()
        await asyncio.gather(*(caller.roll_call() for caller in callers))
        for caller in callers:
            caller.vanish()
        if not self.rests:
            await _until(lambda: self.site.log.count("its catalog is read") >= len(VERSIONS))
            await _until(lambda: len(self.site.children(shared=False)) == len(self.people))
            await asyncio.sleep(1)
            return self.rests.append(self.site.usage())
        await self._settled_usage()
        await asyncio.sleep(TRIM_SECONDS)
        self.rests.append(await self._settled_usage())

    async def _settled_usage(self):
        """A background task may have a file open for a moment. One that is leaked stays open."""
        deadline = time.monotonic() + self.settling
        while any((usage := self.site.usage()).beyond(self.rests[0])):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.1)
        return usage

    async def _crash(self):
        """A record that was still in the gateway's memory when its call left would now be lost."""
        callers = await self._connect()
        until, killed = len(self.ledger) + 20 * len(callers), False
        load = self._load(callers, lambda: not killed)
        await _until(lambda: len(self.ledger) > until)
        await asyncio.sleep(random.uniform(0.3, 1))
        killed, family = True, self.site.descendants()
        self.site.stop(signal.SIGKILL)
        await load
        for caller in callers:
            caller.vanish()
        await _until(lambda: all(gone(process.pid) for process in family), self.settling)
        for process in filter(psutil.Process.is_running, family):
            if not gone(process.pid):
                self.ledger.fail(Check.PROCESSES, f"{process.cmdline()} outlived the gateway")
                process.kill()

    @property
    def warm(self):
        """The usage a third of the way in, when caches have filled."""
        return self.rests[max(1, len(self.rests) // 3)]

    def _judge(self):
        fail, site, first = self.ledger.fail, self.site, self.rests[0]
        for usage in self.rests:
            descriptors, processes = usage.beyond(first)
            if descriptors:
                fail(Check.DESCRIPTORS, f"{first.descriptors}, then {usage.descriptors}")
            if processes:
                fail(Check.PROCESSES, f"{first.processes}, then {usage.processes}")
        if self.rests[-1].memory > self.warm.memory + MEMORY_SLACK:
            fail(Check.MEMORY, f"{self.warm.memory:,} bytes, then {self.rests[-1].memory:,}")
        for trace in site.log.split("Traceback")[1:]:
            fail(Check.CRASHED, trace)
        command = [BIN / "mtlsgw", "audit", "verify", "--config", site.config]
        if (verified := subprocess.run(command, capture_output=True, text=True)).returncode:
            fail(Check.CHAIN, verified.stdout + verified.stderr)
