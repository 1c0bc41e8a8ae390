"""Connections to the token port, where anyone gets through the handshake.

Until it shows a good token a connection is a stranger. Strangers are held to a number, a time
and a share of the processor and of the log, so that they cannot crowd out anyone known.
"""

import ssl
import time
from collections import Counter

from msgspec.structs import replace

from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway.door import REFUSED_GRACE_SECONDS, Peer
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Limits
from mtlsgw.transport.server import Link

HANDSHAKES_PER_SECOND = 200
REQUESTS_PER_SECOND = 500
RECORDS_PER_MINUTE = 20
PROOF_SECONDS = 2  # Open requests are checked more often, so their connection stays known.


class Allowance:
    def __init__(self, count: int, seconds: float) -> None:
        self._count, self._seconds = count, seconds
        self._left, self._until = 0, 0.0

    def take(self) -> bool:
        if (now := time.monotonic()) >= self._until:
            self._left, self._until = self._count, now + self._seconds
        self._left -= 1
        return self._left >= 0


class TokenDoor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._strangers: dict[Peer, float] = {}  # With when each must go, oldest first.
        self._handshakes = Allowance(HANDSHAKES_PER_SECOND, 1)
        self._requests = Allowance(REQUESTS_PER_SECOND, 1)
        self._records = Allowance(RECORDS_PER_MINUTE, 60)
        self._summaries = Allowance(1, 60)
        self._unrecorded: Counter[str] = Counter()
        self._limits: tuple[Limits, Limits] | None = None

    def limits(self) -> Limits:
        """The port has a cap of its own, and takes nothing from `total_connections`."""
        settings = self._runtime.settings
        if self._limits is None or self._limits[0] is not settings.limits:
            assert settings.oauth is not None
            own = replace(settings.limits, total_connections=settings.oauth.connections)
            self._limits = settings.limits, own
        return self._limits[1]

    def context(self) -> ssl.SSLContext:
        if not self._handshakes.take():
            raise Refused(Reason.TOO_MANY_CONNECTIONS, "the token port has too many handshakes")
        context = self._runtime.snapshot.token_tls
        assert context is not None
        return context

    def connected(self, link: Link) -> Peer:
        peer = Peer(link, token_port=True)
        self._estrange(peer)
        return peer

    def disconnected(self, peer: object) -> None:
        assert isinstance(peer, Peer)
        self._strangers.pop(peer, None)
        peer.uncount()
        peer.gone = True

    def rejected(self, address: str, refusal: Refused, claimed_name: str | None) -> None:
        self.record(AuditEntry(None, address, "handshake"), refusal)

    def welcome(self, peer: Peer, caller: Caller) -> None:
        """The connection counts as that of the first caller to show a good token on it."""
        peer.count(self._runtime.accounts, caller)
        self._strangers.pop(peer, None)

    def rebuff(self, peer: Peer) -> None:
        """After a request that had no good token."""
        if peer.account is None:
            if not self._requests.take():
                self._drop(peer)
        elif time.time() - peer.proven > PROOF_SECONDS:
            peer.uncount()
            self._estrange(peer)

    def _estrange(self, peer: Peer) -> None:
        limits = self.limits()
        self._strangers[peer] = time.monotonic() + limits.handshake
        if len(self._strangers) > max(1, limits.total_connections // 2):
            self._drop(next(iter(self._strangers)))

    def _drop(self, peer: Peer) -> None:
        self._strangers.pop(peer, None)
        peer.link.cut()

    def record(self, entry: AuditEntry, refusal: Refused) -> None:
        """Every client's first request has no token, so those are only counted."""
        if refusal.reason is not Reason.TOKEN_REQUIRED and self._records.take():
            self._runtime.record_refusal(entry, refusal)
        else:
            self._runtime.metrics.refused(refusal.reason)
            self._unrecorded[refusal.reason.value] += 1

    def tidy(self) -> None:
        now = time.monotonic()
        for peer, due in list(self._strangers.items()):
            if now > due + REFUSED_GRACE_SECONDS:
                self._drop(peer)
            elif now > due:
                peer.link.finish()
        if self._unrecorded and self._summaries.take():
            self._runtime.audit.event("strangers_refused", reasons=dict(self._unrecorded))
            self._unrecorded.clear()
