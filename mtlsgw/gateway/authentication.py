"""Who makes each request: a certificate, a token, or a person's token behind a delegate.

A certificate is verified once for each connection and configuration. Its validity, which is its
dates, the CRLs and blocks, is checked for every request. Each port also has a connection handler,
which counts connections and closes those of refused peers.
"""

import logging
import ssl
import time

import trio

from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway import routes
from mtlsgw.gateway.http import HttpExchange, Peer
from mtlsgw.gateway.routes import Credential
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.gateway.tokens import REFUSED_GRACE_SECONDS, TokenPort
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.resource import Resource, UnknownKey
from mtlsgw.identity.trust import Trust
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.ratelimit import FixedWindow
from mtlsgw.transport.server import Link

log = logging.getLogger(__name__)

CHALLENGED = (Reason.TOKEN_REQUIRED, Reason.INVALID_TOKEN, Reason.INSUFFICIENT_SCOPE)
LOGGED_PER_SECOND = 10


def acting_caller(
    trust: Trust, holder: Caller, authorization: bytes | None, credential: Credential
) -> Caller:
    """Who acts on a certificate's connection: its holder, or a delegate's person. Or refuse."""
    if not holder.needs_token:
        if authorization is None:
            return holder
        message = "Only a certificate issued with `--attr delegate=true` may present a token."
        raise Refused(Reason.TOKEN_NOT_ACCEPTED, message)
    if credential in (routes.HOLDER, routes.PUBLISHER):
        raise Refused(Reason.ROLE_REQUIRED, "A delegate can neither administer nor approve.")
    if credential is routes.HOLDER_OR_DELEGATE or (
        credential is routes.CALLER_OR_DELEGATE and authorization is None
    ):
        return holder
    if trust.tokens is None or trust.tokens.delegated is None:
        raise Refused(
            Reason.TOKEN_REQUIRED if authorization is None else Reason.TOKEN_NOT_ACCEPTED,
            "A delegate can call only with a token, and this gateway accepts none from it;"
            " its operator can set `oauth.delegate_resource`.",
        )
    return trust.tokens.identify(authorization or b"", holder, time.time())


class Authenticator:
    """Finds each request's caller, and checks that it is valid and has the route's credential."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.mtls_port = MtlsPort(runtime)
        self.token_port = TokenPort(runtime)

    async def validate(self, exchange: HttpExchange) -> None:
        """Set `exchange.caller` by the configuration, CRLs and blocks as they are now, or refuse.

        This authenticates a request, and is also `exchange.revalidate`. It does nothing if the
        request has not waited since the last time. To know that, it leaves a mark in the task's
        `custom_sleep_data`, which trio documents that it clears whenever the task is rescheduled.
        """
        task = trio.lowlevel.current_task()
        if task.custom_sleep_data is exchange:
            return
        await self._refresh()
        try:
            exchange.caller = self.check(exchange)
        except UnknownKey:  # The token's issuer may have rotated its keys.
            if tokens := self._runtime.snapshot.trust.tokens:
                await tokens.issuer.catch_up()
            await self._refresh()
            exchange.caller = self.check(exchange)
        task.custom_sleep_data = exchange

    async def _refresh(self) -> None:
        refreshed = None
        while refreshed is not self._runtime.snapshot.trust:  # A reload may come meanwhile.
            refreshed = self._runtime.snapshot.trust
            await refreshed.refresh()

    def check(self, exchange: HttpExchange) -> Caller:
        """Return the caller, or refuse. The sweep repeats this while the request is open."""
        trust, peer, credential = (
            self._runtime.snapshot.trust,
            exchange.peer,
            exchange.route.credential,
        )
        authorization = exchange.headers.get(b"authorization")
        if peer.listener is routes.MTLS:
            holder = self.mtls_port.check(peer, credential is routes.PUBLISHER)
            caller = acting_caller(trust, holder, authorization, credential)
            if caller is holder:
                return caller
        elif credential is routes.CALLER and trust.tokens:
            caller = trust.tokens.identify(authorization or b"", None, time.time())
        else:
            raise routes.not_found(peer.listener)
        exchange.token_holder, now = caller, time.time()
        trust.check(caller, now)
        if not caller.grants[-1].allow:  # The last grant is the token's.
            raise Refused(Reason.INSUFFICIENT_SCOPE, "The token has no scope of this gateway.")
        if peer.listener is routes.TOKEN:
            self.token_port.authenticated(peer, caller, now)
        return caller

    async def reject(self, exchange: HttpExchange, refusal: Refused) -> None:
        """Record and answer a request that failed authentication."""
        entry, on_token_port = exchange.audit_entry(), exchange.peer.listener is routes.TOKEN
        if on_token_port and entry.caller is None:
            self.token_port.record(entry, refusal)
        else:
            self._runtime.observer.rejected(entry, refusal)
        if on_token_port:
            self.token_port.had_no_token(exchange.peer)
        if refusal.reason in CHALLENGED:
            resource = self._resource(exchange.peer)
            exchange.challenge = resource.challenge(refusal) if resource else b"Bearer"
        await exchange.refuse(refusal)

    async def serve_metadata(self, exchange: HttpExchange) -> None:
        """Protected-resource metadata (RFC 9728), which tells a client where to get its token."""
        if (resource := self._resource(exchange.peer)) is None:
            raise routes.not_found(exchange.peer.listener)
        if exchange.peer.listener is routes.TOKEN:
            self.token_port.had_no_token(exchange.peer)
        await exchange.answer(200, resource.metadata)

    def _resource(self, peer: Peer) -> Resource | None:
        if (tokens := self._runtime.snapshot.trust.tokens) is None:
            return None
        return tokens.alone if peer.listener is routes.TOKEN else tokens.delegated

    def clean_up(self) -> None:
        self.mtls_port.clean_up()
        self.token_port.clean_up()


class MtlsPort:
    """The connection handler of the mutual-TLS port."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._closing: dict[Peer, float] = {}  # Refused peers, with when each is closed.
        self._log_limit = FixedWindow(LOGGED_PER_SECOND, 1)

    def check(self, peer: Peer, allow_stale_crl: bool = False) -> Caller:
        """The holder of the connection's certificate, if that is valid now."""
        trust, now = self._runtime.snapshot.trust, time.time()
        try:
            if peer.trust is not trust or peer.caller is None:
                if peer.link.certificate is None:
                    raise Refused(Reason.NO_CERTIFICATE, "A client certificate is required.")
                peer.caller = trust.identify(peer.link.certificate, now)
                self._runtime.supervisor.views.of(peer.caller)  # Refuses an undefined tag.
                peer.trust = trust
            (trust.check_as_known if allow_stale_crl else trust.check)(peer.caller, now)
            if peer.account is None:
                peer.count(self._runtime.accounts, peer.caller)
                self._closing.pop(peer, None)
        except Refused:
            peer.uncount()  # It must not use up the connections of its name's other certificates.
            self._closing.setdefault(peer, time.monotonic() + REFUSED_GRACE_SECONDS)
            raise
        return peer.caller

    def context(self) -> ssl.SSLContext:
        return self._runtime.snapshot.tls

    def connected(self, link: Link) -> Peer:
        peer = Peer(link, routes.MTLS)
        try:
            self.check(peer)
        except Refused as refusal:
            self._log(link.address, refusal, peer.caller.name if peer.caller else None)
        return peer

    def disconnected(self, peer: object) -> None:
        assert isinstance(peer, Peer)
        self._closing.pop(peer, None)
        peer.close()

    def rejected(self, address: str, refusal: Refused, claimed_name: str | None) -> None:
        self._log(address, refusal, claimed_name)
        extra = {"claimed_name": claimed_name[:64]} if claimed_name else None
        self._runtime.observer.rejected(
            AuditEntry(None, address, "handshake", extra=extra), refusal
        )

    def clean_up(self) -> None:
        now = time.monotonic()
        for peer in [peer for peer, due in self._closing.items() if due <= now]:
            del self._closing[peer]
            peer.link.finish()

    def _log(self, address: str, refusal: Refused, name: str | None) -> None:
        if self._log_limit.allow():  # The audit log counts the rest.
            who = f"{name!r} at {address}" if name else address
            why = refusal.detail or refusal.message
            log.warning("refused %s: %s: %s", who, refusal.reason, why)
