"""One identity's place at a backend, which outlasts each child that fills it."""

import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from mtlsgw.backends import lists
from mtlsgw.backends.listeners import Listener
from mtlsgw.backends.session import Child
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.backend_side import LIST_CHANGES
from mtlsgw.protocol.messages import Json, Reply, encode, hears, notification
from mtlsgw.protocol.refusals import Reason, Refused

if TYPE_CHECKING:
    from mtlsgw.backends.pool import Pool

log = logging.getLogger(__name__)

FIRST_BACKOFF, MAX_BACKOFF = 0.5, 60
WORTH_WAITING = 1  # A call sits out a back-off this short.
STABLE_SECONDS = 30
RELIST_PAUSE = 0.1  # Bounds the work that a flood of list changes can cause.
RELIST_PATIENCE = 1  # From the first change, so that a list that never settles holds up no call.
CATALOGUE_LINGER = 1  # Some servers add tools just after the handshake.
MAX_SUBSCRIPTIONS = 4096  # Of an identity, over all its streams and sessions.


class Slot:
    """With no caller, it holds the shared child, or the one that only supplies the catalogue."""

    def __init__(self, pool: "Pool", caller: Caller | None) -> None:
        self.pool = pool
        self.caller = caller
        self.label = f"backend {pool.name}" + (f" for {caller.name}" if caller else "")
        self.child: Child | None = None
        self.shelf: BackendCatalog | None = (
            None  # An identity's is None while it equals the catalogue.
        )
        self.failures = 0
        self.failure: Refused | None = None
        self.retry_at = 0.0
        self.subscribers: dict[str, set[Listener]] = {}
        self.relisting = False  # A list is known to be out of date,
        self.relisted = trio.Event()  # until this is set.
        self._waiters = 0
        self._stale: set[str] = set()
        self._announce: set[str] = set()
        self._went_stale = trio.Event()

    async def ready_child(self) -> Child:
        self._waiters += 1  # Were the slot forgotten meanwhile, nothing would tend its next child.
        try:
            return await self._await_child()
        finally:
            self._waiters -= 1

    async def _await_child(self) -> Child:
        while not (self.child and self.child.ready):
            if self.child is None and (pause := self.retry_at - time.monotonic()) > 0:
                if pause > WORTH_WAITING and self.failure:
                    retry = {"retryAfter": round(pause, 1)}
                    raise Refused(self.failure.reason, self.failure.message, data=retry)
                await trio.sleep(pause)
                continue
            child = self.child or self._start()
            await child.settled.wait()
            if (failure := child.failure) and not child.ready:
                raise Refused(
                    failure.reason, failure.message, detail=failure.detail, data=failure.data
                )
        return self.child

    def _start(self) -> Child:
        self.pool.crew.make_room(self)
        self.child = Child(self)
        self.pool.crew.employ(self.child)
        return self.child

    def let_go(self, child: Child) -> None:
        if self.child is child:
            self.child = None
            self._mark_listed()

    def on_failure(self, child: Child, failure: Refused) -> None:
        if failure.reason is not Reason.BACKEND_UNAVAILABLE:
            return  # The caller's own trouble, such as a missing login.
        now = time.monotonic()
        if child.channel.served or (child.ready and now - child.born > STABLE_SECONDS):
            self.failures = 0
        pause = min(MAX_BACKOFF, FIRST_BACKOFF * 2 ** min(self.failures - 1, 16))
        self.retry_at = now + (pause if self.failures else 0)
        self.failures += 1
        self.failure = failure
        self.pool.on_failure(child, failure)

    def forgive(self) -> None:
        self.failures, self.retry_at = 0, 0.0

    def tend(self, now: float) -> None:
        """Start a child that is needed with no call asking, and stop one that is not."""
        if self.child is None:
            if self.needed and now >= self.retry_at:
                with suppress(Refused):
                    self._start()
            return
        idle = self.pool.limits.idle_child if self.caller else CATALOGUE_LINGER
        if now - self.child.last_used > idle and self.spare:
            self.child.end("it was idle" if self.caller else "its catalogue is read")

    @property
    def needed(self) -> bool:
        if self.caller is None:
            return self.pool.settings.shared or not self.pool.listed
        return any(each.attached for all in self.subscribers.values() for each in all)

    @property
    def spare(self) -> bool:
        return not (self.child is None or self.child.busy or self.relisting or self.needed)

    @property
    def forgettable(self) -> bool:
        unused = not (self.child or self.shelf or self.subscribers or self._waiters)
        return unused and time.monotonic() > self.retry_at + MAX_BACKOFF

    # What the child offers

    @property
    def offer(self) -> AdvertisedLists:
        shelf = self.shelf or self.pool.base.shelf
        return shelf.advertised if shelf else AdvertisedLists()

    async def keep_listed(self, child: Child) -> None:
        self._stale |= {"tools", "prompts"} if self.caller else set(LIST_CHANGES.values())
        for uri in list(self.subscribers):
            with suppress(Refused):
                await self._watch(child, uri)
        while self.child is child:
            kinds, announce = self._stale, self._announce
            self._stale, self._announce, self._went_stale = set(), set(), trio.Event()
            await self._relist(child, kinds, announce)
            if not self._stale:
                self._mark_listed()
            await trio.sleep(RELIST_PAUSE)
            await self._went_stale.wait()

    async def _relist(self, child: Child, kinds: set[str], announce: set[str]) -> None:
        known = self.offer
        try:
            offer = await lists.read_offer(
                child.channel, child.greeting, known, kinds, self.pool.limits
            )
        except Refused as refusal:
            if not self.caller and not self.pool.listed:
                raise
            log.warning("%s: keeping its last catalogue: %s", self.label, refusal.detail)
            return
        if self.child is child:
            if not self.caller or "resources" in kinds:  # Else it is not its caller's doing.
                child.last_used = time.monotonic()
            await self.pool.on_offer(self, offer, announce)

    def relist(self, kind: str) -> trio.Event:
        """Have a list read again. The event is set when it has been, or cannot be."""
        self._stale.add(kind)
        self._went_stale.set()
        self.relisting = True
        return self.relisted

    def _mark_listed(self) -> None:
        if self.relisting:
            self.relisted.set()
            self.relisting, self.relisted = False, trio.Event()
            self.pool.crew.relisting.pop(self, None)

    # News that belongs to no call

    def on_news(self, method: str, params: Json, size: int) -> None:
        if self.child is None:
            return
        if kind := LIST_CHANGES.get(method):
            self._announce.add(kind)
            self.relist(kind)
            self.pool.crew.relisting.setdefault(self, trio.current_time() + RELIST_PATIENCE)
        elif method == "notifications/resources/updated" and isinstance(params.get("uri"), str):
            # The update may name a part of what was subscribed to.
            groups = (g for uri, g in self.subscribers.items() if _covers(uri, params["uri"]))
            for listener in set().union(*groups):
                listener.offer(notification(method, params), size)
        elif method == "notifications/message" and not self.caller:
            self.child.chatter.message(encode(params))
        elif method in ("notifications/message", "notifications/elicitation/complete"):
            for listener in self.pool.audience(self) if self.caller else ():
                if hears(listener.log_level, params.get("level", "emergency")):
                    listener.offer(notification(method, params), size)

    async def subscribe(self, uri: str, listener: Listener) -> Reply:
        if listener.subscriptions.get(uri) is self:
            return Reply(result={})
        listener.unsubscribe(uri)  # It may have been another backend's.
        siblings = self.pool.crew.listeners.get(listener.caller.key, ())
        if sum(len(each.subscriptions) for each in siblings) >= MAX_SUBSCRIPTIONS:
            message = f"You have {MAX_SUBSCRIPTIONS} subscriptions already; end one first."
            raise Refused(Reason.OVERLOADED, message)
        if uri not in self.subscribers:
            reply = await self._watch(await self.ready_child(), uri)
            if reply.error:
                return reply
        self.subscribers.setdefault(uri, set()).add(listener)
        listener.subscriptions[uri] = self
        if listener not in siblings:  # Its session ended meanwhile.
            listener.unsubscribe(uri)
        return Reply(result={})

    async def _watch(self, child: Child, uri: str) -> Reply:
        return await child.subscriptions.add(uri, child.greeting.capabilities, self.pool.timeout)

    def unsubscribe(self, uri: str, listener: Listener) -> None:
        """The child hears of it only when the last subscriber has gone."""
        self.subscribers[uri].discard(listener)
        if not self.subscribers[uri]:
            del self.subscribers[uri]
            if self.child and self.child.ready:
                self.child.subscriptions.remove(uri, self.pool.timeout)


def _covers(subscribed: str, updated: str) -> bool:
    return updated == subscribed or updated.startswith(subscribed.removesuffix("/") + "/")
