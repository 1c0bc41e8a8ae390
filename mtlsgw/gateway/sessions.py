"""Older clients' sessions. The id holds the session, sealed, so it works after a restart."""

import os
import time
from functools import lru_cache
from typing import NamedTuple

from mtlsgw.backends.listeners import Listener
from mtlsgw.gateway.exchange import Exchange
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.gateway.streams import END
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol import backend_side
from mtlsgw.protocol.backend_side import LIST_CHANGES
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import BrokenSeal

MAX_PER_IDENTITY = 256
ENDED_REMEMBERED = 10_000
ABANDONED_SECONDS = 3600


class Session(NamedTuple):
    key: bytes
    capabilities: Json


class Attendance:
    """What a session has asked for since. Only sessions that ask have one."""

    def __init__(self, caller: Caller) -> None:
        self.listener = Listener(caller, set(LIST_CHANGES))
        self.listener.log_level = "debug"
        self.stream: Exchange | None = None
        self.seen = time.monotonic()


class Sessions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._attending: dict[str, dict[bytes, Attendance]] = {}
        self._ended: dict[bytes, None] = {}
        self._unseal = lru_cache(maxsize=4096)(self._open)

    def begin(self, caller: Caller, capabilities: object) -> bytes:
        content = [os.urandom(12), backend_side.essentials(capabilities)]
        return self._runtime.sealer.seal_text(content, ["session", caller.key]).encode()

    def of(self, exchange: Exchange) -> Session | None:
        """A request with no session id is served too, with no capabilities."""
        if (sealed := exchange.headers.get(b"mcp-session-id")) is None:
            return None
        session = self._unseal(sealed, exchange.caller.key)
        if session.key in self._ended:
            raise _unknown()
        return session

    def _open(self, sealed: bytes, identity: str) -> Session:
        try:
            return Session(*self._runtime.sealer.open_text(sealed, ["session", identity]))
        except BrokenSeal:
            raise _unknown() from None

    def log_level(self, caller: Caller, session: Session) -> str | None:
        group = self._attending.get(caller.key)
        if not group or (attendance := group.get(session.key)) is None:
            return "debug"  # Until a client sets a level, servers send everything.
        attendance.seen = time.monotonic()
        return attendance.listener.log_level

    def attend(self, caller: Caller, session: Session) -> Attendance:
        group = self._attending.setdefault(caller.key, {})
        if session.key not in group:
            if len(group) >= MAX_PER_IDENTITY:
                oldest = min(
                    group, key=lambda key: (group[key].stream is not None, group[key].seen)
                )
                self._end(caller.key, oldest)
            group[session.key] = Attendance(caller)
            self._runtime.supervisor.add_listener(group[session.key].listener)
        return group[session.key]

    def end(self, caller: Caller, session: Session) -> None:
        self._end(caller.key, session.key)

    def _end(self, identity: str, key: bytes) -> None:
        """Its client is told so at its next request, and starts anew rather than miss news."""
        self._ended[key] = None
        if len(self._ended) > ENDED_REMEMBERED:
            del self._ended[next(iter(self._ended))]
        if attendance := self._attending.get(identity, {}).pop(key, None):
            attendance.listener.put(END)
            self._runtime.supervisor.remove_listener(attendance.listener)

    def tidy(self) -> None:
        now = time.monotonic()
        for identity, group in list(self._attending.items()):
            for key, attendance in list(group.items()):
                if attendance.stream:
                    attendance.seen = now
                elif now - attendance.seen > ABANDONED_SECONDS:
                    self._runtime.supervisor.remove_listener(group.pop(key).listener)
            if not group:
                del self._attending[identity]


def _unknown() -> Refused:
    return Refused(Reason.UNKNOWN_SESSION, "This session has ended or is not yours; initialize.")
