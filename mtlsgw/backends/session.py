"""A session with a backend, from its start to its end, and the caps on how many run at once.

A session is starting, then `ready`, then `ended`. A `retired` one takes no new calls, and ends when
its open ones have. For a stdio backend, a session is one child process.
"""

import logging
import time
from collections.abc import Iterator
from typing import Protocol

import trio

from mtlsgw.backends.handshake import ResourceWatcher, ServerInfo, handshake, ping
from mtlsgw.backends.output import OutputLogger
from mtlsgw.backends.rpc import Call, RpcClient
from mtlsgw.backends.state import BackendState
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.backend_side import offered_capabilities
from mtlsgw.protocol.messages import MODERN, Json
from mtlsgw.protocol.refusals import Reason, Refused

log = logging.getLogger(__name__)


class SessionOwner(Protocol):
    """What a session needs of its slot."""

    caller: Caller | None
    label: str

    async def keep_listed(self, session: "BackendSession") -> None: ...
    def on_notification(self, method: str, params: Json, size: int) -> None: ...
    def on_failure(self, session: "BackendSession", failure: Refused) -> None: ...
    def detach(self, session: "BackendSession") -> None: ...
    def is_spare(self, session: "BackendSession") -> bool: ...


class BackendSession:
    """Opens one connection, makes the handshake, and watches that the backend stays alive."""

    def __init__(self, backend: BackendState, owner: SessionOwner) -> None:
        self.backend, self.owner = backend, owner
        self.connection = backend.services.connect(backend.name, owner.caller)
        self.output = OutputLogger(owner.label)
        settings = backend.settings
        self.rpc = RpcClient(
            backend.name,
            self.connection,
            offered_capabilities(shared=settings.shared, allow_roots=settings.allow_roots),
            backend.limits.request_size,
            self.output,
            owner.on_notification,
            self.fail,
        )
        self.watcher = ResourceWatcher(self.rpc)
        self.info = ServerInfo()
        self.settled = trio.Event()  # It is ready, or never will be.
        self.gone = trio.Event()  # It has ended, and its connection is closed.
        self.ready = self.ended = self.retired = False
        self.failure: Refused | None = None
        self.started = self.last_used = self._last_heard = time.monotonic()
        self.last_caller: Caller | None = None  # Its credential may be newer than its owner's.
        self._replies = 0
        self._probe: Call | None = None
        self._probe_due = 0.0
        self._scope = trio.CancelScope()

    @property
    def takes_calls(self) -> bool:
        return self.ready and not (self.ended or self.retired)

    @property
    def busy(self) -> bool:
        return not self.ready or any(call.request for call in self.rpc.calls.values())

    async def run(self) -> None:
        """The session's whole life. Never raises an error: `failure` holds it."""
        try:
            with self._scope:
                await self._serve()
        except Refused as refusal:
            self.end(refusal.detail or refusal.message, refusal)
        except Exception:
            log.exception("%s: supervision failed", self.owner.label)
            self.fail("the gateway could not supervise it")
        finally:
            self.end("the gateway stopped it")
            self.gone.set()

    async def _serve(self) -> None:
        await self.connection.prepare()
        await self.backend.starts.acquire_on_behalf_of(self)
        async with self.rpc.open():
            try:
                await self._handshake()
                await self.owner.keep_listed(self)
            except Refused as refusal:
                if refusal.detail:
                    self.fail(refusal.detail)
            await trio.sleep_forever()  # Until `end`. A retired session still has calls open.

    async def _handshake(self) -> None:
        seconds = self.backend.limits.backend_start
        self.info = await handshake(self.rpc, seconds, probe_first=self.backend.probe_first)
        self.ready, self.last_used = True, time.monotonic()
        self._settle()
        version = MODERN if self.rpc.modern else self.info.protocol_version
        log.info("%s: started (%s, MCP %s)", self.owner.label, self.connection.address, version)

    def tick(self, now: float) -> None:
        """Enforce deadlines, probe a quiet backend, and end a retired session that is idle."""
        calls, quiet = self.rpc.calls, self.backend.limits.liveness
        missed_deadline = self.rpc.expire(now)
        if not self.ready or self.ended:
            return None
        if self.rpc.replies != self._replies or self.connection.is_behind:
            self._replies, self._last_heard = self.rpc.replies, now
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
            self._probe, self._probe_due = ping(self.rpc), due
        except Refused:
            if not self.busy:
                self.fail("it stopped reading its input")

    def retire(self) -> None:
        """Take no more calls, and end when those in flight have."""
        self.retired = True
        self.owner.detach(self)
        if not self.ready or not self.busy:
            self.end("it was replaced")

    def fail(self, why: str) -> None:
        message = f"Backend {self.backend.name} is not available: {why}. The call did not run."
        self.end(why, Refused(Reason.BACKEND_UNAVAILABLE, message, detail=why))

    def end(self, why: str, failure: Refused | None = None) -> None:
        """End now, with every open call. Only the first end counts."""
        if self.ended:
            return
        self.ended, self.failure = True, failure
        self.rpc.close(why)
        self._scope.cancel()
        self._settle()
        self.owner.detach(self)
        if failure:
            self.owner.on_failure(self, failure)
        else:
            log.info("%s: stopping: %s", self.owner.label, why)

    def _settle(self) -> None:
        self.settled.set()
        if self in self.backend.starts.statistics().borrowers:
            self.backend.starts.release_on_behalf_of(self)


class SessionSet:
    """Every session that is not yet gone, kept within `limits.children` and `total_children`."""

    nursery: trio.Nursery  # Set by the supervisor when it starts to run.

    def __init__(self) -> None:
        self._sessions: set[BackendSession] = set()
        self._cancelled = False

    def __iter__(self) -> Iterator[BackendSession]:
        return iter(list(self._sessions))

    def spawn(self, backend: BackendState, owner: SessionOwner) -> BackendSession:
        """Start a session. At a cap, the longest idle one makes room; if none is idle, refuse."""
        if self._cancelled:  # Or calls that are shielded would start one after another, for ever.
            raise Refused(Reason.BACKEND_UNAVAILABLE, "The gateway is stopping.")
        if backend.removed:
            raise Refused(Reason.BACKEND_UNAVAILABLE, f"Backend {backend.name} was removed.")
        if caller := owner.caller:
            own = [s for s in self if s.owner.caller and s.owner.caller.name == caller.name]
            _make_room(own, backend.limits.children, "Your identity")
        _make_room(list(self), backend.limits.total_children, "The gateway")
        session = BackendSession(backend, owner)
        self._sessions.add(session)
        self.nursery.start_soon(self._run, session)
        return session

    async def _run(self, session: BackendSession) -> None:
        try:
            await session.run()
        except BaseException:  # A cancellation, perhaps in a group. `run` raises nothing else.
            self._cancelled = True
            raise
        finally:
            self._sessions.discard(session)


def _make_room(sessions: list[BackendSession], cap: int, who: str) -> None:
    if sum(not session.ended for session in sessions) >= cap:
        idle = [session for session in sessions if session.owner.is_spare(session)]
        if not idle:
            message = f"{who} already has {cap} busy backend processes; try again soon."
            raise Refused(Reason.OVERLOADED, message)
        min(idle, key=lambda session: session.last_used).end("room was needed for another")
