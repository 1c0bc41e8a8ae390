"""A session with a backend, from its start to its end, and the caps on how many run at once.

A session is starting, then `ready`, then `ended`. It is ready only once its own list of tools is in
force, so that no call is decided by another's. A `retired` one takes no new calls, and ends when
its open ones have. For a stdio backend, a session is one child process.
"""

import logging
import math
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

import trio

from mtlsgw.backends.handshake import (
    PROBE_SECONDS,
    ChangeWatcher,
    ServerInfo,
    Traits,
    handshake,
    liveness_probe,
)
from mtlsgw.backends.output import OutputLogger
from mtlsgw.backends.rpc import Call, RpcClient
from mtlsgw.backends.state import BackendState
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.backend_side import offered_capabilities
from mtlsgw.protocol.messages import MODERN, Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.sandbox.resources import spare_memory
from mtlsgw.settings.units import MIB

log = logging.getLogger(__name__)

CHILD_MEMORY = 64 * MIB  # What a child is expected to take, until it has started.
MOST_STOPPED = 4  # Idle sessions that one start may stop for their memory.
NOTIFICATION_SECONDS = 2  # Within which a server that answers notifications is taken to have.
LINGER_SECONDS, LEAVE_SECONDS = 2, 10  # For the catalog's session to finish, and for any to go.


class SessionOwner(Protocol):
    """What a session needs of its slot."""

    caller: Caller | None
    label: str
    traits: Traits

    @property
    def is_awaited(self) -> bool: ...
    @property
    def modern_first(self) -> bool: ...
    async def list_tools(self, session: "BackendSession") -> None: ...
    def keep_catalog(self) -> None: ...
    async def keep_listed(self, session: "BackendSession") -> None: ...
    def on_notification(self, method: str, params: Json, size: int) -> None: ...
    def on_failure(self, session: "BackendSession", failure: Refused) -> None: ...
    def detach(self, session: "BackendSession") -> None: ...
    def is_spare(self, session: "BackendSession") -> bool: ...


class BackendSession:
    """Opens one connection, makes the handshake, and watches that the backend stays alive."""

    def __init__(
        self,
        backend: BackendState,
        owner: SessionOwner,
        sessions: "SessionSet",
        after: Sequence["BackendSession"],
    ) -> None:
        self.backend, self.owner, self._sessions = backend, owner, sessions
        self.after = after  # Sessions that must have gone before it starts.
        self.beside = sessions.others(self)  # Those that ran when it began to start.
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
            self._on_closed,
        )
        if owner.traits.answers_notifications:  # Otherwise a first call's error would be in doubt.
            self.rpc.nameless.grace = NOTIFICATION_SECONDS
        self.watcher = ChangeWatcher(self.rpc, owner.on_notification)
        self.info = ServerInfo()
        self.settled = trio.Event()  # It is ready, or never will be.
        self.gone = trio.Event()  # It has ended, and its connection is closed.
        self.ready = self.ended = self.retired = False
        self.opening = False  # It has its turn to start, and is not yet ready.
        self.may_exit = False  # An exit now would be the gateway's doing, and no failure.
        self.modern_first = self.in_handshake = self.died_in_handshake = False
        self.failure: Refused | None = None
        self.noted = -math.inf  # When its use was last recorded.
        self.started = self.last_used = self._last_heard = time.monotonic()
        self.last_caller: Caller | None = None  # Its credential may be newer than its owner's.
        self._replies = 0
        self._probe: Call | None = None
        self._probe_due = 0.0
        self._list_seconds = 0.0  # A probe may be a `tools/list`, and then takes as long.
        self._scope = trio.CancelScope()

    @property
    def takes_calls(self) -> bool:
        return self.ready and not (self.ended or self.retired)

    @property
    def is_unused(self) -> bool:
        """Whether it is a caller's, and no call has asked for it yet."""
        return bool(self.owner.caller) and self.noted == -math.inf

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
            self.after = self.beside = []
            self.gone.set()

    async def _serve(self) -> None:
        await self.connection.prepare()
        for other in self.after:
            await other.make_way()
        await self.backend.starts.acquire_on_behalf_of(self)
        await self._sessions.await_memory(self)
        self.opening = True
        async with self.rpc.open():
            try:
                await self._start()
                await self.owner.keep_listed(self)
            except Refused as refusal:
                self.fail(refusal.detail or refusal.message)
            await trio.sleep_forever()  # Until `end`. A retired session still has calls open.

    async def _start(self) -> None:
        owner, seconds = self.owner, self.backend.limits.backend_start
        self.modern_first, pinned = owner.modern_first, self.backend.settings.protocol
        self.in_handshake = True
        self.info = await handshake(
            self.rpc, seconds, owner.traits, modern_first=self.modern_first, pinned=pinned
        )
        self.in_handshake = False
        self.watcher.watch_lists(self.info.capabilities)
        began = time.monotonic()
        await owner.list_tools(self)
        self._list_seconds = time.monotonic() - began
        await trio.lowlevel.checkpoint_if_cancelled()
        self.ready, self.last_used = True, time.monotonic()
        self.rpc.nameless.grace = NOTIFICATION_SECONDS
        self.after = self.beside = []
        self._settle()
        version = MODERN if self.rpc.modern else self.info.protocol_version
        log.info("%s: started (%s, MCP %s)", owner.label, self.connection.address, version)

    def leaving(self) -> list["BackendSession"]:
        """The backend's other sessions that ran during its start, and that will not run long."""
        others = {*self.beside, *self._sessions.others(self)}
        return [each for each in others if each.ended or each.retired or not each.owner.caller]

    async def make_way(self) -> None:
        """Wait a while until it has gone. The catalog's session is ended once it has its tools."""
        with trio.move_on_after(LEAVE_SECONDS):
            await self.settled.wait()
            with trio.move_on_after(LINGER_SECONDS):
                await self.gone.wait()
            if not self.owner.caller:
                self.end("a caller's child may have to be the only one")
            await self.gone.wait()

    def tick(self, now: float) -> None:
        """Enforce deadlines, probe a quiet backend, and end a retired session that is idle."""
        calls, quiet = self.rpc.calls, self.backend.limits.liveness
        missed_deadline = self.rpc.expire(now)
        if not self.ready or self.ended:
            return None
        self.watcher.tick(now)
        self.owner.traits.answers_notifications |= self.rpc.nameless.answers_notifications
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
                self._send_probe(now + quiet / 3 + self._list_seconds)
        # A server that does one thing at a time answers only after the calls before the probe.
        elif next(iter(calls), self._probe.id) < self._probe.id:
            self._probe_due = now + quiet / 3 + self._list_seconds
        elif now > self._probe_due:
            self.fail("it stopped answering")

    def _send_probe(self, due: float) -> None:
        try:
            self._probe = liveness_probe(self.rpc, self.info, self.owner.traits)
            self._probe_due = due
        except Refused:
            if not self.busy:
                self.fail("it stopped reading its input")

    async def try_ping(self) -> None:
        """Find out whether the backend answers `ping`. Some exit, so ask only one with no state."""
        traits = self.owner.traits
        if traits.answers_ping is None and not self.rpc.modern:
            traits.answers_ping, self.may_exit = False, True
            with suppress(Refused):
                await self.rpc.request("ping", {}, PROBE_SECONDS).reply()
                traits.answers_ping, self.may_exit = True, False

    def retire(self) -> None:
        """Take no more calls, and end when those in flight have."""
        self.retired = True
        self.owner.detach(self)
        if not self.ready or not self.busy:
            self.end("it was replaced")

    def _on_closed(self, why: str) -> None:
        self.died_in_handshake = self.in_handshake
        self.fail(why)

    def fail(self, why: str) -> None:
        could_share = self.connection.address and not self.backend.settings.is_personal
        if (
            could_share
            and not self.ready
            and any(s.ready for s in self._sessions.others(self) if s.owner.caller and not s.ended)
        ):
            why += (
                " while another copy ran. Look for the cause in its log. Only if that shows that it"
                " allows one copy, and all callers may see each other's data, use `shared: true`"
            )
        message = f"Backend {self.backend.name} is not available: {why}. The call did not run."
        if self.connection.address and not self.ready and self.backend.settings.uses("user-secret"):
            login = f"mtlsgw login {shlex.quote(self.backend.name)}"
            message += f" If your token is wrong or has expired, run `{login}`."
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
        self.opening = False
        if self in self.backend.starts.statistics().borrowers:
            self.backend.starts.release_on_behalf_of(self)


class SessionSet:
    """Every session that is not yet gone, kept within the limits on children and on memory."""

    nursery: trio.Nursery  # Set by the supervisor when it starts to run.

    def __init__(self) -> None:
        self._sessions: set[BackendSession] = set()
        self._cancelled = False

    def __iter__(self) -> Iterator[BackendSession]:
        return iter(list(self._sessions))

    def others(self, session: BackendSession) -> list[BackendSession]:
        """Those of the same backend."""
        return [s for s in self._sessions if s.backend is session.backend and s is not session]

    def spawn(
        self, backend: BackendState, owner: SessionOwner, after: Sequence[BackendSession] = ()
    ) -> BackendSession:
        """Start a session, or refuse. At a cap, the longest idle makes room for an awaited one."""
        if self._cancelled:  # Or calls that are shielded would start one after another, for ever.
            raise Refused(Reason.BACKEND_UNAVAILABLE, "The gateway is stopping.")
        if backend.removed:
            raise Refused(Reason.BACKEND_UNAVAILABLE, f"Backend {backend.name} was removed.")
        if backend.pause.locked():
            message = f"Backend {backend.name} is paused for a moment; try again soon."
            raise Refused(Reason.BACKEND_UNAVAILABLE, message)
        if caller := owner.caller:
            own = [s for s in self if s.owner.caller and s.owner.caller.name == caller.name]
            _make_room(own, backend.limits.children, owner, "Your identity")
        if cap := backend.limits.total_children:
            _make_room(list(self), cap, owner, "The gateway")
        session = BackendSession(backend, owner, self, after)
        self._sessions.add(session)
        self.nursery.start_soon(self._run, session)
        return session

    async def await_memory(self, session: BackendSession) -> None:
        """Return when there is memory for a caller's session, or refuse. One may always run."""
        if session.backend.limits.total_children or not session.owner.caller:
            return
        stopped = 0
        while True:
            opening = [each for each in self._sessions if each.opening]
            live = (s for s in self._sessions if s.owner.caller and not s.ended)
            running = [each for each in live if each.ready or each.opening]
            if not running or (spare := spare_memory()) >= CHILD_MEMORY * (len(opening) + 1):
                return
            if not session.owner.is_awaited:
                break
            if opening and spare >= CHILD_MEMORY:  # They may need less than is kept for them.
                with trio.move_on_after(LINGER_SECONDS):
                    await opening[0].settled.wait()
            elif stopped < MOST_STOPPED and (idlest := _idlest([s for s in running if s.ready])):
                idlest.end("its memory was needed for another")
                await idlest.gone.wait()
                stopped += 1
            else:
                break
        message = "The gateway has no memory for another backend process; try again soon."
        raise Refused(Reason.OVERLOADED, message)

    async def _run(self, session: BackendSession) -> None:
        try:
            await session.run()
        except BaseException:  # A cancellation, perhaps in a group. `run` raises nothing else.
            self._cancelled = True
            raise
        finally:
            self._sessions.discard(session)


def _make_room(sessions: list[BackendSession], cap: int, owner: SessionOwner, who: str) -> None:
    if sum(not session.ended for session in sessions) >= cap:
        if not (owner.is_awaited and (idlest := _idlest(sessions))):
            message = f"{who} already has {cap} busy backend processes; try again soon."
            raise Refused(Reason.OVERLOADED, message)
        idlest.end("room was needed for another")


def _idlest(sessions: list[BackendSession]) -> BackendSession | None:
    """A caller's session that was started ahead, and is still unused, goes before any other."""
    idle = (session for session in sessions if session.owner.is_spare(session))
    return min(idle, key=lambda s: (not s.is_unused, s.last_used), default=None)
