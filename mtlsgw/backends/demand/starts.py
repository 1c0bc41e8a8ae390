"""Starting sessions for something other than a call: for a caller's lists, or ahead of its calls.

No session is started here for a backend that the caller may not use. One that is started ahead of
need takes only free room: it stops no other.
"""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from mtlsgw.backends.lists import LIST_KINDS, SIDE_LIST_SECONDS
from mtlsgw.backends.pool import Pool
from mtlsgw.backends.session import SessionSet
from mtlsgw.backends.slot import RELIST_WAIT
from mtlsgw.backends.state import Services
from mtlsgw.catalog.view import CallerView
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.grants import may_reach, may_use
from mtlsgw.protocol.messages import Request
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.shares import loop_shares
from mtlsgw.store import recent

KIND_LISTED = {kind.method: kind.capability for kind in LIST_KINDS.values()}  # By method.
CONNECTING = {"server/discover", "tools/list"}  # A modern client may skip the first.
NEEDS_LISTS = CONNECTING | KIND_LISTED.keys()
RECONNECT_SECONDS = 5  # Requests within this time of the last connection belong to it.


class Demand:
    """Works out from a caller's requests which of its sessions should run."""

    def __init__(
        self, services: Services, sessions: SessionSet, pools: Callable[[], dict[str, Pool]]
    ) -> None:
        self._services, self._sessions, self._pools = services, sessions, pools
        self._connected: dict[str, float] = {}  # By Caller.key. Oldest first.
        self.personal: list[Pool] = []  # Those whose children get a caller's own values.

    # Before a request is decided

    def before(self, caller: Caller, request: Request) -> Awaitable[None] | None:
        """What to await, so that the caller's lists are whole and up to date. Usually nothing."""
        if self._services.relisting or request.method in NEEDS_LISTS:
            return self._prepare(caller, request)
        for pool in self.personal:
            if pool.lacks_lists(caller):
                return self._prepare(caller, request)
        return None

    async def _prepare(self, caller: Caller, request: Request) -> None:
        method, modern = request.method, request.headers is not None
        if method in CONNECTING:
            self.connected(caller, modern)
        if kind := KIND_LISTED.get(method):
            await self._refresh(caller, kind)
        for (_, changed), (backend, whose, done, due) in list(self._services.relisting.items()):
            theirs = whose is None or whose.key == caller.key
            if changed == "resources" and method.startswith(("tools/", "prompts/", "server/")):
                continue
            if theirs and not done.is_set() and may_reach(caller, backend.name, backend.settings):
                with trio.move_on_at(due):
                    await done.wait()
        if kind:
            with trio.move_on_after(SIDE_LIST_SECONDS):  # A later list is announced.
                await _in_parallel(self._unlisted(caller), caller, modern)
        elif method in ("tools/call", "prompts/get", "resources/read"):
            await self._find_subject(caller, request)

    async def _refresh(self, caller: Caller, kind: str) -> None:
        """Read again each list of this kind whose `ttlMs` has run out."""
        reading = [
            pool.lister(caller, kind).refresh(kind)
            for name, pool in self._pools().items()
            if may_reach(caller, name, pool.backend.settings)
        ]
        due = trio.current_time() + RELIST_WAIT
        for done in (each for each in reading if each is not None):
            with trio.move_on_at(due):
                await done.wait()

    def _unlisted(self, caller: Caller) -> list[Pool]:
        """The backends whose lists only this caller's own session can give, and has not yet."""
        lacking = (pool for pool in self.personal if pool.lacks_lists(caller))
        aliases = self._services.history.current.aliases
        return [
            pool
            for pool in lacking
            if may_use(caller, name := pool.backend.name, pool.backend.settings, aliases(name))
        ]

    async def _find_subject(self, caller: Caller, request: Request) -> None:
        """List the backends that may have what a request names. Refuse as one of them does."""
        if not any(p.lacks_lists(caller) for p in self.personal) or self._knows(caller, request):
            return
        name, pools = request.subject or "", self._unlisted(caller)
        if request.method != "resources/read":
            pools = [pool for pool in pools if name.startswith(pool.backend.settings.prefix)]
        refusals = await _in_parallel(pools, caller, request.headers is not None)
        if refusals and not self._knows(caller, request):
            raise refusals[0]

    def _knows(self, caller: Caller, request: Request) -> bool:
        view = self._services.views.of(caller)
        find = {"tools/call": view.granted, "prompts/get": view.prompt}.get(request.method)
        try:
            (find or view.resource)(request.subject or "")
        except Refused as refusal:
            return refusal.reason is Reason.ACCESS_NOT_ALLOWED
        return True

    async def instructions(self, view: CallerView) -> str | None:
        """The view's, after a word on each backend whose tools are missing until a login."""
        notes = []
        for pool in self._unlisted(view.caller):
            try:
                with trio.move_on_after(RELIST_WAIT):
                    await pool.check(view.caller)
            except Refused as refusal:
                if refusal.reason is Reason.LOGIN_REQUIRED:
                    notes.append(
                        f"Some tools are missing until the user logs in. {refusal.message}"
                    )
        return "\n\n".join(filter(None, [*notes, view.instructions()])) or None

    def list_for_listeners(self) -> None:
        """After a login, get the missing lists of each caller that waits to hear of changes."""
        callers = {each.caller.key: each for each in self._services.listeners if each.attached}
        for listener in callers.values():
            for pool in self._unlisted(listener.caller):
                pool.slot(listener.caller).start_if_room(listener.modern, listener.caller)

    # Resources

    async def start_for_resources(self, view: CallerView, request: Request) -> None:
        """Wait a while for those of the caller's sessions whose resources may be its own.

        They are the ones that get its own values, and the ones that it has used lately. For the
        others, the common list serves.
        """
        caller, modern, pools = view.caller, request.headers is not None, self.resource_pools(view)
        stopped = [pool for pool in pools if not pool.slot(caller).session]
        used = await self._recently_used(caller) if stopped else []
        for pool in stopped:
            if pool.backend.name in used:
                pool.slot(caller).start_if_room(modern, caller)
        wanted = [pool for pool in pools if pool in self.personal or pool.slot(caller).session]
        with trio.move_on_after(SIDE_LIST_SECONDS):
            await _in_parallel(wanted, caller, modern)

    def resource_pools(self, view: CallerView) -> list[Pool]:
        return [
            pool
            for catalog in view.resource_backends
            if "resources" in catalog.advertised.capabilities
            if (pool := self._pools().get(catalog.backend))
        ]

    # A returning caller

    def connected(self, caller: Caller, modern: bool) -> None:
        """Start, in the background, the sessions that this caller has used lately."""
        now = time.monotonic()
        while now - next(iter(self._connected.values()), now) > RECONNECT_SECONDS:
            del self._connected[next(iter(self._connected))]
        if caller.key not in self._connected:
            self._connected[caller.key] = now
            self._sessions.nursery.start_soon(self._start_recent, caller, modern)

    async def _start_recent(self, caller: Caller, modern: bool) -> None:
        used, views = await self._recently_used(caller), self._services.views
        with suppress(Refused):
            if used:
                await loop_shares().of(caller.name).pace(views.of(caller).find_usable())
                granted = {catalog.backend for catalog in views.of(caller).backends}
                granted |= {pool.backend.name for pool in self._unlisted(caller)}
                for pool in (self._pools()[name] for name in used if name in granted):
                    pool.slot(caller).start_if_room(modern, caller)

    async def _recently_used(self, caller: Caller) -> list[str]:
        with suppress(Refused):
            return await self._services.store.transact(
                lambda records: recent.backends(records, caller.owner, caller.key)
            )
        return []

    def note_use(self, caller: Caller, backend: str) -> None:
        """Record in the background that the caller has used its own session of this backend."""

        async def save() -> None:
            with suppress(Refused):
                await self._services.store.transact(
                    lambda records: recent.note(records, caller.owner, caller.key, backend)
                )

        self._sessions.nursery.start_soon(save)


async def _in_parallel(pools: list[Pool], caller: Caller, modern: bool) -> list[Refused]:
    """Wait for the caller's session of each backend. Returns any refusals."""
    refusals = []

    async def start(pool: Pool) -> None:
        try:
            if pool.slot(caller).session is None:
                await pool.check(caller)  # So that no session is stopped for one that cannot start.
            (await pool.slot(caller).ready_session(modern)).last_caller = caller
        except Refused as refusal:
            refusals.append(refusal.without_frames())

    if pools:
        async with trio.open_nursery() as tasks:
            for pool in pools:
                tasks.start_soon(start, pool)
    return refusals
