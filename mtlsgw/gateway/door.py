"""Connections: whose each one is, and how many one identity may hold."""

import logging
import ssl
import time

from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway.accounts import Account, Accounts
from mtlsgw.gateway.runtime import Runtime, Snapshot
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.transport.server import Link

log = logging.getLogger(__name__)

REFUSED_GRACE_SECONDS = 5  # Long enough to ask, and be told why not.
LOGGED_PER_SECOND = 10


class Peer:
    """The far end of one connection."""

    __slots__ = ("account", "caller", "gone", "link", "proven", "snapshot", "token_port")

    def __init__(self, link: Link, token_port: bool = False) -> None:
        self.link = link
        self.token_port = token_port
        self.proven = 0.0  # When a good token was last found on it.
        self.gone = False  # Its requests can outlast it.
        self.caller: Caller | None = None
        self.snapshot: Snapshot | None = None  # Under which `caller` was verified.
        self.account: Account | None = None  # Set while the connection is counted.

    def count(self, accounts: Accounts, caller: Caller) -> None:
        if self.gone:
            return
        account, limit = accounts.of(caller.name), accounts.limits.connections
        if account.connections >= limit:
            message = f"{caller.name} already has {limit} connections; close one."
            raise Refused(Reason.TOO_MANY_CONNECTIONS, message)
        account.connections += 1
        self.account = account

    def uncount(self) -> None:
        if self.account:
            self.account.connections -= 1
            self.account = None


class Door:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._closing: dict[Peer, float] = {}
        self._logged = (0, 0)

    def context(self) -> ssl.SSLContext:
        return self._runtime.snapshot.tls

    def connected(self, link: Link) -> Peer:
        peer = Peer(link)
        try:
            self.check(peer)
        except Refused as refusal:
            self._log(link.address, refusal, peer.caller.name if peer.caller else None)
        return peer

    def disconnected(self, peer: object) -> None:
        assert isinstance(peer, Peer)
        self._closing.pop(peer, None)
        peer.uncount()
        peer.gone = True

    def rejected(self, address: str, refusal: Refused, claimed_name: str | None) -> None:
        self._log(address, refusal, claimed_name)
        extra = {"claimed_name": claimed_name[:64]} if claimed_name else None
        self._runtime.record_refusal(AuditEntry(None, address, "handshake", extra=extra), refusal)

    def check(self, peer: Peer, publishing: bool = False) -> Caller:
        """The certificate is verified once per configuration; its standing, every time."""
        snapshot, now = self._runtime.snapshot, time.time()
        try:
            if peer.snapshot is not snapshot or peer.caller is None:
                if peer.link.certificate is None:
                    raise Refused(Reason.NO_CERTIFICATE, "A client certificate is required.")
                peer.caller = snapshot.trust.identify(peer.link.certificate, now)
                self._runtime.supervisor.views.of(peer.caller)  # Refuses an undefined tag.
                peer.snapshot = snapshot
            (snapshot.trust.check_publisher if publishing else snapshot.trust.check)(
                peer.caller, now
            )
            if peer.account is None:
                peer.count(self._runtime.accounts, peer.caller)
                self._closing.pop(peer, None)
        except Refused:
            # A refused certificate must not use up the room of its name's other ones.
            peer.uncount()
            self._closing.setdefault(peer, time.monotonic() + REFUSED_GRACE_SECONDS)
            raise
        return peer.caller

    def close_refused(self) -> None:
        now = time.monotonic()
        for peer in [peer for peer, due in self._closing.items() if due <= now]:
            del self._closing[peer]
            peer.link.finish()

    def _log(self, address: str, refusal: Refused, name: str | None) -> None:
        second, (last, count) = int(time.monotonic()), self._logged
        self._logged = second, count + 1 if second == last else 1
        if self._logged[1] <= LOGGED_PER_SECOND:  # The audit log counts the rest.
            who = f"{name!r} at {address}" if name else address
            log.warning(
                "refused %s: %s: %s", who, refusal.reason, refusal.detail or refusal.message
            )
