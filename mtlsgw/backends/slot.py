"""The state kept for one identity at one backend, across restarts of its session.

That is the back-off after failures, the resource subscriptions, and the identity's own catalog if
it differs from the common one. A slot starts a session when one is needed, and ends an idle one.
"""

import logging
import time
from contextlib import suppress
from functools import partial

import trio

from mtlsgw.backends import lists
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
MAX_SUBSCRIPTIONS = 4096  # Of an identity, over all its streams and sessions.


class Slot:
    """Holds at most one session that takes calls.

    The slot with no caller is the backend's base slot. Its session supplies the common catalog,
    and for a `shared` backend it also serves everyone's calls.
    """

    def __init__(self, backend: BackendState, sessions: SessionSet, caller: Caller | None) -> None:
        self.backend, self.caller = backend, caller
        self.label = f"backend {backend.name}" + (f" for {caller.name}" if caller else "")
        self.session: BackendSession | None = None
        self.catalog: BackendCatalog | None = None  # None: the same as the common one.
        self.failures = 0  # In a row.
        self._sessions = sessions
        self._failure: Refused | None = None
        self._retry_at = 0.0
        self._waiters = 0
        self._subscribers: dict[str, set[Listener]] = {}  # By URI.
        self._relisted: trio.Event | None = None  # While a list is known to be out of date.
        self._stale: set[str] = set()  # The kinds of list to read again,
        self._announce: set[str] = set()  # and those to announce then.
        self._went_stale = trio.Event()

    # Starting and stopping sessions

    async def ready_session(self) -> BackendSession:
        """Wait for a session that takes calls, starting one if need be, or refuse."""
        self._waiters += 1  # So that the slot is not forgotten meanwhile.
        try:
            while not (self.session and self.session.ready):
                await self._await_start()
            return self.session
        finally:
            self._waiters -= 1

    async def _await_start(self) -> None:
        if self.session is None and (pause := self._retry_at - time.monotonic()) > 0:
            if pause > WORTH_WAITING and self._failure:
                retry = {"retryAfter": round(pause, 1)}
                raise Refused(self._failure.reason, self._failure.message, data=retry)
            return await trio.sleep(pause)
        session = self.session = self.session or self._sessions.spawn(self.backend, self)
        await session.settled.wait()
        if (failure := session.failure) and not session.ready:
            raise Refused(failure.reason, failure.message, detail=failure.detail, data=failure.data)

    def detach(self, session: BackendSession) -> None:
        """Give this session no more calls."""
        if self.session is session:
            self.session = None
            self._mark_listed()

    def restart(self) -> None:
        """Retire the session, so that the next call starts a new one at once."""
        self.reset_backoff()
        if self.session:
            self.session.retire()

    def reset_backoff(self) -> None:
        self.failures, self._retry_at = 0, 0.0

    def on_failure(self, session: BackendSession, failure: Refused) -> None:
        """Lengthen the back-off, and report the failure."""
        if failure.reason is not Reason.BACKEND_UNAVAILABLE:
            return  # Not the backend's fault: a missing login, for example.
        now, backend, why = time.monotonic(), self.backend, failure.detail or failure.message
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
        if self.caller is None and session.connection.address and not session.ready:
            # Some legacy servers die of a method that they do not know, so try both orders.
            backend.probe_first = not backend.probe_first
        if self.caller is None and self.failures > 1:
            backend.first_listing.set()
        if self.caller and not session.ready:
            backend.start_failed = now
        elif not session.ready:
            backend.is_down = True

    def tick(self, now: float) -> None:
        """Start a session that is needed although no call waits, or end one that is idle."""
        if self.session is None:
            in_doubt = self.caller is None and self.backend.in_doubt
            if (self.needed or in_doubt) and now >= self._retry_at:
                with suppress(Refused):
                    self.session = self._sessions.spawn(self.backend, self)
            return
        idle = self.backend.limits.idle_child if self.caller else CATALOG_LINGER
        if now - self.session.last_used > idle and self.is_spare(self.session):
            self.session.end("it was idle" if self.caller else "its catalog is read")

    @property
    def needed(self) -> bool:
        """Whether a session must run even with no call open."""
        if self.caller is None:
            return self.backend.settings.shared or not self.backend.listed
        return any(each.attached for group in self._subscribers.values() for each in group)

    def is_spare(self, session: BackendSession) -> bool:
        """Whether this is the slot's session, and ending it would interrupt nothing."""
        in_use = session.busy or self._relisted is not None or self.needed
        return session is self.session and not in_use

    @property
    def forgettable(self) -> bool:
        unused = not (self.session or self.catalog or self._subscribers or self._waiters)
        return unused and time.monotonic() > self._retry_at + MAX_BACKOFF

    # Keeping the catalog up to date

    @property
    def _advertised(self) -> AdvertisedLists:
        catalog = self.catalog or self.backend.catalog
        return catalog.advertised if catalog else AdvertisedLists()

    async def keep_listed(self, session: BackendSession) -> None:
        """For a new session: renew the subscriptions, then read the lists at each change."""
        self._stale |= {"tools", "prompts"} if self.caller else set(LIST_CHANGES.values())
        if self.caller is None and self.backend.in_doubt:
            self.backend.start_succeeded = session.started
            self.reset_backoff()
        if self.caller is None and self.backend.is_down:  # That explains the calls that failed.
            self.backend.is_down = False
            self.backend.health.reset()
        for uri in list(self._subscribers):
            with suppress(Refused):
                await self._watch(session, uri)
        while self.session is session:
            kinds, announce = self._stale, self._announce
            self._stale, self._announce, self._went_stale = set(), set(), trio.Event()
            await self._read_lists(session, kinds, announce)
            if not self._stale:
                self._mark_listed()
            await trio.sleep(RELIST_PAUSE)
            await self._went_stale.wait()

    async def _read_lists(
        self, session: BackendSession, kinds: set[str], announce: set[str]
    ) -> None:
        known, limits = self._advertised, self.backend.limits
        try:
            new = await lists.read_lists(session.rpc, session.info, known, kinds, limits)
        except Refused as refusal:
            if not self.caller and not self.backend.listed:
                raise
            log.warning("%s: keeping its last catalog: %s", self.label, refusal.detail)
            return
        if self.session is session:
            catalog = self.backend.make_catalog(new)
            await self.backend.services.history.observe(catalog, self.caller, session)
        if self.session is session:
            if not self.caller or "resources" in kinds:  # Else its caller did not ask for this.
                session.last_used = time.monotonic()
            await self._adopt(new, announce)

    async def _adopt(self, new: AdvertisedLists, announce: set[str]) -> None:
        """Put newly read lists in force, and tell the audit log and the clients what changed."""
        old, backend, services = self._advertised, self.backend, self.backend.services
        changed = not (self.catalog or backend.catalog) or not same(new, old)
        if changed:
            if self.caller is None:
                backend.catalog = backend.make_catalog(new)
            elif backend.catalog and same(new, backend.catalog.advertised):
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
            backend.first_listing.set()

    def relist(self, kind: str) -> trio.Event:
        """Have a list read again. The event is set when it has been, or cannot be."""
        self._stale.add(kind)
        self._went_stale.set()
        if self._relisted is None:
            self._relisted = trio.Event()
        return self._relisted

    def _mark_listed(self) -> None:
        if self._relisted is not None:
            self._relisted.set()
            self._relisted = None
            self.backend.services.relisting.pop(self, None)

    # Notifications that belong to no call

    def on_notification(self, method: str, params: Json, size: int) -> None:
        if self.session is None:
            return
        if kind := LIST_CHANGES.get(method):
            self._announce.add(kind)
            done, due = self.relist(kind), trio.current_time() + RELIST_WAIT
            relisting = Relisting(self.backend, self.caller, done, due)
            self.backend.services.relisting.setdefault(self, relisting)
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
