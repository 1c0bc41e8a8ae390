"""One child process, from its launch to its end."""

import logging
import signal
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import trio

from mtlsgw.backends import handshake, output
from mtlsgw.backends.rpc import Call, Channel
from mtlsgw.backends.stdio import LineReader
from mtlsgw.protocol import backend_side
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Process

if TYPE_CHECKING:
    from mtlsgw.backends.slot import Slot

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 0.2  # For the exit code and the rest of the output, once it is going.


class Child:
    def __init__(self, slot: "Slot") -> None:
        self.slot = slot
        self.pool = pool = slot.pool
        offered = backend_side.offered_capabilities(
            shared=pool.settings.shared, allow_roots=pool.settings.allow_roots
        )
        self.chatter = output.OutputLogger(slot.label)
        self.channel = Channel(
            pool.name, offered, pool.limits.request_size, slot.on_news, self.chatter.stdout
        )
        self.subscriptions = handshake.Subscriptions(self.channel)
        self.greeting = handshake.ServerInfo()
        self.plan: LaunchPlan | None = None
        self.pid: int | None = None
        self.settled = trio.Event()  # It is ready, or never will be.
        self.ready = False
        self.ended = False
        self.retired = False
        self.failure: Refused | None = None
        self.born = self.last_used = self._last_heard = time.monotonic()
        self._replies = 0
        self._probe: Call | None = None
        self._probe_due = 0.0
        self._life = trio.CancelScope()

    async def run(self) -> None:
        try:
            with self._life:
                await self._launch()
        except Refused as refusal:
            self.end(refusal.detail or refusal.message, refusal)
        except Exception:
            log.exception("%s: supervision failed", self.slot.label)
            self.fail("the gateway could not supervise it")
        finally:
            self.end("the gateway stopped it")
            self.pool.crew.children.discard(self)

    async def _launch(self) -> None:
        crew = self.pool.crew
        self.plan = await crew.launcher.plan(crew.config, self.pool.name, self.slot.caller)
        await self.pool.starts.acquire_on_behalf_of(self)
        async with crew.launcher.launch(self.plan) as process, trio.open_nursery() as tasks:
            self.pid = process.pid
            tasks.start_soon(self._watch, process)
            try:
                await self._greet()
                await self.slot.keep_listed(self)
            except Refused as refusal:
                if refusal.detail and not self.ended:
                    self.fail(refusal.detail)

    async def _greet(self) -> None:
        seconds = self.pool.limits.backend_start
        self.greeting = await handshake.handshake(
            self.channel, seconds, probe_first=self.pool.probe_first
        )
        self.ready = True
        self.last_used = time.monotonic()
        self._settle()
        era = "2026-07-28" if self.channel.modern else self.greeting.protocol_version
        log.info("%s: started (pid %s, MCP %s)", self.slot.label, self.pid, era)

    async def _watch(self, process: Process) -> None:
        """Pump the pipes until the process, its output or its input goes."""

        def scrubbed(handle: Callable[[bytes], None]) -> Callable[[bytes], None]:
            scrub = process.scrub
            return (lambda line: handle(scrub(line))) if scrub else handle

        going = trio.Event()

        async def then_going(work: Callable[[], Awaitable[object]]) -> None:
            await work()
            going.set()

        channel, limit = self.channel, self.pool.limits.reply_size
        out = LineReader(
            process.stdout, limit, scrubbed(channel.receive), channel.receive_oversized
        )
        errors = LineReader(
            process.stderr,
            output.LINE_LIMIT,
            scrubbed(self.chatter.stderr),
            self.chatter.oversized,
        )
        async with trio.open_nursery() as readers:
            readers.start_soon(errors.run)
            readers.start_soon(then_going, out.run)
            readers.start_soon(then_going, process.wait)
            async with trio.open_nursery() as writer:
                writer.start_soon(then_going, lambda: channel.writer.run(process.stdin))
                await going.wait()
                writer.cancel_scope.cancel()
            readers.cancel_scope.relative_deadline = LAST_WORDS_SECONDS
        why = "it closed its input or output"
        with trio.move_on_after(0.01):
            why = _describe_exit(await process.wait())
        self.fail(why)

    def tend(self, now: float) -> None:
        """Deadlines, liveness and retirement. Called a few times a second."""
        calls, quiet = self.channel.calls, self.pool.limits.liveness
        missed_deadline = self.channel.expire(now)
        if not self.ready or self.ended:
            return None
        if self.channel.replies != self._replies:
            self._replies, self._last_heard = self.channel.replies, now
            if self._probe:
                calls.pop(self._probe.id, None)
                self._probe = None
        if self.busy:
            self.last_used = now
        elif self.retired:
            return self.end("it was replaced")
        if self._probe is None:
            if missed_deadline or now - self._last_heard > quiet:
                self._send_probe(now + quiet / 3)
        # A server that does one thing at a time answers only after the calls before the probe.
        elif next(iter(calls), self._probe.id) < self._probe.id:
            self._probe_due = now + quiet / 3
        elif now > self._probe_due:
            self.fail("it stopped answering")

    def _send_probe(self, due: float) -> None:
        try:
            self._probe, self._probe_due = handshake.ping(self.channel), due
        except Refused:
            if not self.busy:
                self.fail("it stopped reading its input")

    @property
    def busy(self) -> bool:
        return not self.ready or any(call.request for call in self.channel.calls.values())

    def retire(self) -> None:
        """Take no more calls, and end when those in flight have."""
        self.retired = True
        self.slot.let_go(self)
        if not self.ready or not self.busy:
            self.end("it was replaced")

    def fail(self, why: str) -> None:
        message = f"Backend {self.pool.name} is not available: {why}. The call did not run."
        self.end(why, Refused(Reason.BACKEND_UNAVAILABLE, message, detail=why))

    def end(self, why: str, failure: Refused | None = None) -> None:
        if self.ended:
            return
        self.ended, self.failure = True, failure
        self.channel.close(why)
        self._life.cancel()
        self._settle()
        self.slot.let_go(self)
        if failure:
            self.slot.on_failure(self, failure)
        else:
            log.info("%s: stopping: %s", self.slot.label, why)

    def _settle(self) -> None:
        self.settled.set()
        if self in self.pool.starts.statistics().borrowers:
            self.pool.starts.release_on_behalf_of(self)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    return f"it was ended by signal {-code} ({signal.strsignal(-code)})"
