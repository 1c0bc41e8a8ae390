"""The state kept for one identity at one backend, across restarts of its session.

That is the back-off after failures, the resource subscriptions, and the identity's own catalog if
it differs from the common one. A slot starts a session when one is needed, and ends an idle one.
"""

import logging
import time
from contextlib import suppress
from functools import partial

import msgspec
import trio

from mtlsgw.backends import lists
from mtlsgw.backends.handshake import Traits
from mtlsgw.backends.listeners import Listener, Subscription
from mtlsgw.backends.session import BackendSession, SessionSet
from mtlsgw.backends.state import BackendState, LastError, Relisting
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.resources import own_uri, qualified_uri
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.values import same
from mtlsgw.protocol.backend_side import LIST_CHANGES
from mtlsgw.protocol.messages import Json, Reply, encode, notification, wants_log
from mtlsgw.protocol.refusals import Reason, Refused

log = logging.getLogger(__name__)

FIRST_BACKOFF, MAX_BACKOFF = 0.5, 60
WORTH_WAITING = 1  # A call waits out a back-off of up to this many seconds.
STABLE_SECONDS = 30  # A session that lasts this long resets the back-off.
RELIST_PAUSE = 0.1  # Bounds the work that a flood of list changes can cause.
RELIST_WAIT = 1  # From the first change, so that a list that never settles holds up no call.
CATALOG_LINGER = 1  # Some servers add tools just after the handshake.
# Seconds that must pass, whatever `ttlMs` says, before a list is read again: for a client that asks
# for it, with no client asking, and if a session must be started for that.
SHORTEST_TTL, SHORTEST_POLL, SHORTEST_RESTART = 1, 60, 5
RESTART_FOR_NO_TTL = 900
MAX_SUBSCRIPTIONS = 4096  # Of an identity, over all its streams and sessions.


class Slot:
    """Holds at most one session that takes calls.

    The slot with no caller is the backend's base slot. Its session supplies the common catalog,
    and for a `shared` backend it also serves everyone's calls.
    """

    def __init__(
        self, backend: BackendState, sessions: SessionSet, traits: Traits, caller: Caller | None
    ) -> None:
        self.backend, self.traits, self.caller = backend, traits, caller
        self.label = f"backend {backend.name}" + (f" for {caller.name}" if caller else "")
        self.session: BackendSession | None = None
        self.catalog: BackendCatalog | None = None  # None: the same as the common one.
        self.failures = 0  # In a row.
        self._sessions = sessions
        self._failure: Refused | None = None
        self._retry_at = 0.0
        self._waiters = 0
        self._subscribers: dict[str, set[Listener]] = {}  # By URI.
        self._wants_modern, self._skips_probe = True, False
        self._other_order: bool | None = None  # `modern_first` for a caller's second try.
        self._after: list[BackendSession] = []  # What the next session must wait for.
        self._lists = {kind: lists.ListState() for kind in LIST_CHANGES.values()}
        self._adopting = trio.Lock()
        self._outdated = False  # Its session began before the common catalog's last change.

    # Starting and stopping sessions

    async def ready_session(self, modern: bool) -> BackendSession:
        """Wait for a session that takes calls, or refuse. A new one starts in that version."""
        self._waiters += 1  # So that the slot is not forgotten meanwhile.
        try:
            while not (self.session and self.session.ready):
                await self._await_start(modern)
            return self.session
        finally:
            self._waiters -= 1

    def match_version(self, unused: BackendSession, modern: bool) -> None:
        """End a session that has had no call, if a new one might have its first call's version."""
        if self._waiters or self.backend.settings.protocol or self.traits.modern is False:
            return
        if modern != self._wants_modern and not (unused.ready and unused.rpc.modern == modern):
            self._after, self._other_order = [unused], None
            unused.end("it was started for a client of another protocol version")

    async def _await_start(self, modern: bool) -> None:
        if self.session is None and (pause := self._retry_at - time.monotonic()) > 0:
            if pause > WORTH_WAITING and self._failure:
                retry = {"retryAfter": round(pause, 1)}
                raise Refused(self._failure.reason, self._failure.message, data=retry)
            return await trio.sleep(pause)
        session = self.session or self._spawn(modern)
        await session.settled.wait()
        if (failure := session.failure) and not session.ready:
            raise Refused(failure.reason, failure.message, detail=failure.detail, data=failure.data)

    def start_if_room(self, modern: bool | None = None, caller: Caller | None = None) -> None:
        """Start a session with no wait, unless there is one, or back-off or a cap forbids it."""
        if self.session is None and time.monotonic() >= self._retry_at:
            with suppress(Refused):
                session = self._spawn(self._wants_modern if modern is None else modern)
                session.last_caller = caller

    def _spawn(self, modern: bool) -> BackendSession:
        self._wants_modern = modern or not self.caller
        after, self._after = self._after, []
        self.session = self._sessions.spawn(self.backend, self, after)
        return self.session

    def detach(self, session: BackendSession) -> None:
        """Give this session no more calls."""
        if self.session is session:
            self.session = None
            for kind in self._lists:
                self._mark_listed(kind)
            if self._outdated and self.caller:
                self.catalog, self._outdated = None, False
                self.backend.services.views.clear(self.caller)
                self.backend.announce(self.caller, {"tools"})

    def restart(self) -> None:
        """Retire the session, so that the next call starts a new one at once."""
        self.reset_backoff()
        self._skips_probe, self._other_order = False, None
        if self.session:
            self.session.retire()

    def reset_backoff(self) -> None:
        self.failures, self._retry_at = 0, 0.0

    def on_failure(self, session: BackendSession, failure: Refused) -> None:
        """Lengthen the back-off, and report the failure."""
        now, backend, why = time.monotonic(), self.backend, failure.detail or failure.message
        if failure.reason is Reason.OVERLOADED:
            self._retry_at = now + FIRST_BACKOFF
        if failure.reason is not Reason.BACKEND_UNAVAILABLE or session.may_exit:
            return None  # Not the backend's fault: a missing login, for example.
        launched_only = session.connection.address and not session.ready
        if self.caller and launched_only and not session.after and (leaving := session.leaving()):
            # Some servers allow only one copy of themselves, so try again when those have gone.
            log.info("%s: %s, beside a child that is about to stop", self.label, why)
            self._after, session.failure = leaving if self._waiters else [], None
            return None
        tried_both, self._other_order = self._other_order is not None, None
        if not tried_both and self._may_need_other_order(session):
            log.info("%s: %s in the handshake; trying the other protocol version", self.label, why)
            self._other_order, self._after, session.failure = (
                not session.modern_first,
                [session],
                None,
            )
            return self.start_if_room(caller=session.last_caller)
        if session.rpc.served or (session.ready and now - session.started > STABLE_SECONDS):
            self.failures = 0
        pause = min(MAX_BACKOFF, FIRST_BACKOFF * 2 ** min(self.failures - 1, 16))
        self._retry_at, self._failure = now + (pause if self.failures else 0), failure
        self.failures += 1
        backend.failures += 1
        backend.last_error = LastError(time.time(), why, session.output.tail())
        log.warning("%s failed: %s", self.label, why)
        if self.failures == 1:
            backend.services.report("backend_failed", backend=backend.name, why=why)
        if launched_only and self.traits.modern is None and not self.caller:
            # Some legacy servers die of a method that they do not know, so try both orders.
            self._skips_probe = not self._skips_probe
        if self.caller is None and self.failures > 1:
            if launched_only and not backend.listed and backend.settings.is_personal:
                self._leave_lists_to_callers()
            backend.first_listing.set()
        if self.caller and not session.ready:
            backend.start_failed = now
        elif not session.ready:
            backend.is_down = True

    def _may_need_other_order(self, session: BackendSession) -> bool:
        """Some servers die of a method that they do not know, as of the other version's first.

        A caller's failure may be its own doing, so nothing is concluded from it for later starts.
        """
        if not (self.caller and session.died_in_handshake) or self.backend.settings.protocol:
            return False
        return self.traits.modern in (None, not session.modern_first)

    def tick(self, now: float) -> None:
        """Start a session that is needed although no call waits, or end one that is idle."""
        if self.session is None:
            if self.is_awaited:
                self.start_if_room()
            return
        for kind in ("tools", "prompts") if self.session.ready else ():
            if now - self._lists[kind].read_at > max(self._lists[kind].ttl, SHORTEST_POLL):
                self.relist(kind)
        idle = self.backend.limits.idle_child if self.caller else CATALOG_LINGER
        if now - self.session.last_used > idle and self.is_spare(self.session):
            self.session.end("it was idle" if self.caller else "its catalog is read")

    @property
    def needed(self) -> bool:
        """Whether a session must run even with no call open."""
        if self.caller is None:
            listed = self.backend.listed or self.traits.needs_caller
            return self.backend.settings.shared or not listed
        return any(each.attached for group in self._subscribers.values() for each in group)

    @property
    def is_awaited(self) -> bool:
        """Whether anything waits for a session. If not, one is started only ahead of need."""
        in_doubt = self.caller is None and self.backend.in_doubt and not self.traits.needs_caller
        return bool(self._waiters) or in_doubt or self.needed

    @property
    def modern_first(self) -> bool:
        if self._other_order is not None:
            return self._other_order
        return self._wants_modern and self.traits.modern is not False and not self._skips_probe

    def is_spare(self, session: BackendSession) -> bool:
        """Whether this is the slot's session, and ending it would interrupt nothing."""
        if not session.ready:
            return session is self.session and bool(self.caller) and not self.is_awaited
        reading = any(state.done is not None for state in self._lists.values())
        return session is self.session and not (
            session.busy or reading or self.needed or self._waiters
        )

    @property
    def forgettable(self) -> bool:
        unused = not (self.session or self.catalog or self._subscribers or self._waiters)
        return unused and time.monotonic() > self._retry_at + MAX_BACKOFF

    # Keeping the catalog up to date

    @property
    def _advertised(self) -> AdvertisedLists:
        catalog = self.catalog or self.backend.catalog
        return catalog.advertised if catalog else AdvertisedLists()

    async def list_tools(self, session: BackendSession) -> None:
        """Put a new session's own tools in force, or refuse."""
        backend, self._other_order = self.backend, None
        if self._skips_probe and self.traits.modern is None:
            self.traits.modern = False
        supplies_all = not self.caller or self.traits.needs_caller
        side = ["prompts", "resources"] if supplies_all else ["prompts"]
        fields = await self._fetch(session, "tools")
        if supplies_all and not (self.catalog if self.caller else backend.listed):
            with trio.move_on_after(RELIST_WAIT):  # A first catalog is whole, unless that is slow.
                while side:
                    fields |= await self._fetch(session, side[0])
                    self._mark_listed_unless_stale(session, side.pop(0))
        await self._put_in_force(session, fields, set())
        self._mark_listed_unless_stale(session, "tools")
        for kind in side:
            self.relist(kind)
        if self.caller is None and backend.in_doubt:
            self.reset_backoff()
        if supplies_all and backend.is_down:  # That explains the calls that failed.
            backend.is_down = False
            backend.health.reset()
        self.traits.listed_for_caller |= bool(self.caller)
        if supplies_all:
            backend.start_succeeded = time.monotonic() if self.caller else session.started
        no_tools = "tools" in session.info.capabilities and not fields["tools"]
        if not self.caller and no_tools and backend.settings.is_personal:
            self._leave_lists_to_callers()
        if not self.caller and self.session is session:
            backend.first_listing.set()

    def _leave_lists_to_callers(self) -> None:
        log.info("%s lists nothing without a caller's values; each caller's child will", self.label)
        self.traits.needs_caller = True
        self.backend.announce(None, {"tools"})

    async def keep_listed(self, session: BackendSession) -> None:
        """For a ready session: renew the subscriptions, and read each list when it goes stale."""
        async with trio.open_nursery() as readers:
            for kind in self._lists:  # Each by itself, so that a slow list holds up no other.
                readers.start_soon(self._follow, session, kind)
            for uri in list(self._subscribers):
                with suppress(Refused):
                    await self._watch(session, uri)
            if self.caller is None and not self.backend.settings.shared:
                for done in [each.done for each in self._lists.values() if each.done is not None]:
                    await done.wait()
                await session.try_ping()

    async def _follow(self, session: BackendSession, kind: str) -> None:
        state = self._lists[kind]
        first = state.stale.is_set()
        while True:
            await state.stale.wait()
            if self.session is not session:
                return
            announce, state.announce = state.announce, False
            try:
                fields = await self._fetch(session, kind)
                # Only resources that came late are announced. A client's request causes the rest.
                if first and kind == "resources" and "resources" in fields:
                    announce |= not same(self._advertised.resources, fields["resources"])
                if not self.caller or kind == "resources":  # Else its caller did not ask for this.
                    session.last_used = time.monotonic()
                await self._put_in_force(session, fields, {kind} if announce else set())
            except Refused as refusal:
                log.warning("%s: keeping its last catalog: %s", self.label, refusal.detail)
                if kind == "tools" and self.backend.name in self.backend.services.locked:
                    session.retire()  # Its tools may no longer be the locked ones.
            self._mark_listed_unless_stale(session, kind)
            first = False
            await trio.sleep(RELIST_PAUSE)

    async def _fetch(self, session: BackendSession, kind: str) -> Json:
        state, known, limits = self._lists[kind], self._advertised, self.backend.limits
        state.stale, state.read_at = trio.Event(), time.monotonic()
        fields, state.ttl = await lists.read_lists(session.rpc, session.info, known, kind, limits)
        return fields

    async def _put_in_force(
        self, session: BackendSession, fields: Json, announce: set[str]
    ) -> None:
        """Record and adopt the lists with these fields changed, unless the session is over."""
        async with self._adopting:
            new = msgspec.structs.replace(self._advertised, **fields)
            history = self.backend.services.history
            if self.session is session:
                await history.observe(self.backend.make_catalog(new), self.caller, session)
            if self.session is session:
                await self._adopt(new, announce)

    def keep_catalog(self) -> None:
        """The common tools are about to change. A running session's have not."""
        if self.caller and self.session and self.session.ready and not self.catalog:
            self.catalog, self._outdated = self.backend.catalog, True
            self.relist("tools")

    async def _adopt(self, new: AdvertisedLists, announce: set[str]) -> None:
        """Put newly read lists in force, and tell the audit log and the clients what changed."""
        old, backend, services = self._advertised, self.backend, self.backend.services
        common = None if self.caller and self.traits.needs_caller else backend.catalog
        changed = not (self.catalog or common) or not same(new, old)
        if changed:
            if self.caller is None:
                for session in () if same(old.tools, new.tools) else self._sessions:
                    if session.backend is backend:
                        session.owner.keep_catalog()
                backend.catalog = backend.make_catalog(new)
            elif common and same(new, common.advertised):
                self.catalog = None
            else:
                self.catalog = backend.make_catalog(new)
            services.views.clear(self.caller)
            if changes := lists.tool_changes(old, new):
                who = {"identity": self.caller.name} if self.caller else {}
                services.report("catalogue", backend=backend.name, **who, **changes)
            announce |= {
                k for k in ("tools", "prompts") if not same(getattr(old, k), getattr(new, k))
            }
        backend.announce(self.caller, announce)
        if self.caller is None:
            first, backend.listed = not backend.listed, True
            if first and not backend.settings.shared:  # Its earlier failures no longer count.
                self.reset_backoff()
            if changed or first:
                with suppress(Refused):  # They are saved again at the next start.
                    await services.store.transact(
                        lambda records: lists.save(records, backend.name, backend.settings, new)
                    )

    def relist(self, kind: str) -> trio.Event:
        """Have a list read again. The event is set when it has been, or cannot be."""
        state = self._lists[kind]
        state.stale.set()
        if state.done is None:
            state.done = trio.Event()
        return state.done

    def refresh(self, kind: str) -> trio.Event | None:
        """`relist` if its `ttlMs` has run out. With no session, start one and do not wait."""
        state, now = self._lists[kind], time.monotonic()
        if self.session is None:
            if now - state.read_at > max(state.ttl or RESTART_FOR_NO_TTL, SHORTEST_RESTART):
                state.read_at = now
                self.start_if_room()
            return None
        if not self.session.ready or kind == "resources":  # Those are read for each request.
            return None
        return self.relist(kind) if now - state.read_at > max(state.ttl, SHORTEST_TTL) else None

    def _mark_listed_unless_stale(self, session: BackendSession, kind: str) -> None:
        if self.session is session and not self._lists[kind].stale.is_set():
            self._mark_listed(kind)

    def _mark_listed(self, kind: str) -> None:
        if (done := self._lists[kind].done) is not None:
            done.set()
            self._lists[kind].done = None
            self.backend.services.relisting.pop((self, kind), None)

    # Notifications that belong to no call

    def on_notification(self, method: str, params: Json, size: int) -> None:
        if self.session is None:
            return
        if kind := LIST_CHANGES.get(method):
            self._lists[kind].announce = True
            done, due = self.relist(kind), trio.current_time() + RELIST_WAIT
            relisting = Relisting(self.backend, self.caller, done, due)
            self.backend.services.relisting.setdefault((self, kind), relisting)
        elif method == "notifications/resources/updated" and isinstance(params.get("uri"), str):
            # The update may name a part of what was subscribed to, in either form of its URI.
            for named in (params["uri"], qualified_uri(self.backend.name, params["uri"])):
                groups = (g for uri, g in self._subscribers.items() if _covers(uri, named))
                for listener in set().union(*groups):
                    listener.put_or_drop(notification(method, params | {"uri": named}), size)
        elif method == "notifications/message" and not self.caller:
            self.session.output.log("log", encode(params))
        elif method in ("notifications/message", "notifications/elicitation/complete"):
            for listener in self.backend.audience(self.caller) if self.caller else ():
                if wants_log(listener.log_level, params.get("level", "emergency")):
                    listener.put_or_drop(notification(method, params), size)

    async def subscribe(self, session: BackendSession, uri: str, listener: Listener) -> Reply:
        """Add a subscriber. The backend is told only of the first one for each URI."""
        if listener in self._subscribers.get(uri, ()):
            return Reply(result={})
        listener.unsubscribe(uri)  # It may have been another backend's.
        siblings = self.backend.services.listeners.of(listener.caller)
        if sum(len(each.subscriptions) for each in siblings) >= MAX_SUBSCRIPTIONS:
            message = f"You have {MAX_SUBSCRIPTIONS} subscriptions already; end one first."
            raise Refused(Reason.OVERLOADED, message)
        if uri not in self._subscribers and (reply := await self._watch(session, uri)).error:
            return reply
        self._subscribers.setdefault(uri, set()).add(listener)
        cancel = partial(self._unsubscribe, uri, listener)
        listener.subscriptions[uri] = Subscription(self.backend.name, cancel)
        if listener not in siblings:  # Its client's session ended meanwhile.
            listener.unsubscribe(uri)
        return Reply(result={})

    async def _watch(self, session: BackendSession, uri: str) -> Reply:
        uri = own_uri(self.backend.name, uri)
        return await session.watcher.add(uri, session.info.capabilities, self.backend.timeout)

    def _unsubscribe(self, uri: str, listener: Listener) -> None:
        self._subscribers[uri].discard(listener)
        if not self._subscribers[uri]:
            del self._subscribers[uri]
            uri = own_uri(self.backend.name, uri)
            wanted = self._subscribers.keys() & {uri, qualified_uri(self.backend.name, uri)}
            if self.session and self.session.ready and not wanted:
                self.session.watcher.remove(uri, self.backend.timeout)


def _covers(subscribed: str, updated: str) -> bool:
    return updated == subscribed or updated.startswith(subscribed.removesuffix("/") + "/")
