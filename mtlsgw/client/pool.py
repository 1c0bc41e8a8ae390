"""Opens connections to one gateway, and sends requests on them.

A request is sent again only after NeverRan. If it may have run, the caller gets a Failure with the
reason `outcome_unknown`. A connection that cannot be made is explained in words that say what to do
about it.
"""

import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace

import trio

from mtlsgw.client.credentials import Credentials, unusable
from mtlsgw.client.failures import ClientReason, Failure, Interrupted, NeverRan
from mtlsgw.client.http2 import ClientConnection, ClientStream, HttpRequest
from mtlsgw.client.target import Target
from mtlsgw.protocol.refusals import IDENTITY_REFUSED, Reason
from pki.errors import UserError

CONNECT_SECONDS = 10
MAX_PAUSE_SECONDS = 0.5

# OpenSSL's X509_V_ERR_ numbers.
OUT_OF_DATE = {9, 10}
NAME_MISMATCH = {62, 64}
# Parts of OpenSSL's errors for a server that speaks plain HTTP, an older TLS, or no HTTP/2.
WRONG_PROTOCOL = ("WRONG_VERSION_NUMBER", "RECORD_LAYER", "PROTOCOL", "PACKET_LENGTH_TOO_LONG")


class ConnectionPool:
    """Sends requests to one gateway, and connects when no open connection has room."""

    def __init__(self, target: Target, tasks: trio.Nursery, retry_seconds: float) -> None:
        self.address = target.address
        self.credentials = Credentials(target)
        self._tasks = tasks
        self._retry_seconds = retry_seconds
        self._context: ssl.SSLContext | None = None
        self._connections: list[ClientConnection] = []
        self._dialling = trio.Lock()

    @asynccontextmanager
    async def send(self, request: HttpRequest) -> AsyncIterator[ClientStream]:
        """Send a request, and yield its stream once the response's headers came. Raises Failure."""
        try:
            with closing(await self._deliver(request)) as stream:
                yield stream
        except Interrupted as error:
            raise Failure(
                Reason.OUTCOME_UNKNOWN,
                f"no answer came from the gateway at {self.address}: {error}. "
                "The request may have run; check before you repeat it",
            ) from None

    async def _deliver(self, request: HttpRequest) -> ClientStream:
        deadline, pause = None, 0.0
        while True:
            try:
                return await self._attempt(request)
            except NeverRan as error:
                # Counted from the first failure, which may come late in a slow upload.
                deadline = deadline or trio.current_time() + self._retry_seconds
                if trio.current_time() >= deadline:
                    raise self._unreachable(str(error)) from None
            await trio.sleep(pause)
            pause = min(2 * pause or 0.02, MAX_PAUSE_SECONDS)

    async def _attempt(self, request: HttpRequest) -> ClientStream:
        connection = self._with_room() or await self._connect()
        await trio.lowlevel.checkpoint_if_cancelled()  # Do not send what is already cancelled.
        if token := self.credentials.token():
            headers = request.headers | {"authorization": f"Bearer {token}"}
            request = replace(request, headers=headers)
        stream = connection.open(request)
        try:
            await stream.wait_for_headers()
        except BaseException:
            stream.close()
            raise
        return stream

    def follow_credentials(self) -> ssl.SSLContext:
        """Return the current TLS context. If it has changed, retire the existing connections."""
        context = self.credentials.context()
        if context is not self._context:
            self._context = context
            for connection in self._connections:
                connection.retire()
        return context

    def _with_room(self) -> ClientConnection | None:
        self.follow_credentials()
        return next((each for each in self._connections if each.has_room()), None)

    async def _connect(self) -> ClientConnection:
        with trio.move_on_after(CONNECT_SECONDS):
            async with self._dialling:
                return self._with_room() or await self._add_connection()
        raise self._unreachable(f"no answer within {CONNECT_SECONDS} seconds")

    async def _add_connection(self) -> ClientConnection:
        context = self.follow_credentials()
        connection = await dial(self.credentials, context)
        self._tasks.start_soon(connection.run)
        if context is not self._context or not connection.has_room():
            connection.retire()
            raise NeverRan("it is taking no requests")
        self._connections = [*(each for each in self._connections if not each.retired), connection]
        return connection

    def _unreachable(self, why: str) -> Failure:
        return Failure(
            ClientReason.UNREACHABLE,
            f"the gateway at {self.address} is unreachable: {why}. The request did not run; "
            "check the URL, your network or VPN, and that `mtlsgw serve` is running there",
        )


@asynccontextmanager
async def open_pool(target: Target, retry_seconds: float = 1.0) -> AsyncIterator[ConnectionPool]:
    """Open a pool. It retries a request that never ran for up to `retry_seconds`."""
    try:
        async with trio.open_nursery() as tasks:
            yield ConnectionPool(target, tasks, retry_seconds)
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # Unwrap a single exception, so that callers need not handle exception groups.
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from None


# Making one connection, and explaining why that failed


class _Socket(trio.abc.Stream):
    """A TCP stream that ignores errors in writing.

    The reader then finds the end of the connection, after any TLS alert or GOAWAY that explains it.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with suppress(trio.BrokenResourceError):
            await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._stream.aclose()


async def dial(credentials: Credentials, context: ssl.SSLContext) -> ClientConnection:
    """Connect to the gateway. Raises NeverRan if a retry may help, and Failure if it will not."""
    address = credentials.target.address
    try:
        tcp = await trio.open_tcp_stream(address.host, address.port)
    except OSError as error:
        raise NeverRan(_network_error(error)) from None
    tls = trio.SSLStream(_Socket(tcp), context, server_hostname=address.host, https_compatible=True)
    try:
        await tls.do_handshake()
        if tls.selected_alpn_protocol() != "h2":
            raise _not_a_gateway(credentials.target)
        connection = ClientConnection(tls, address.authority)
        await connection.handshake()
    except BaseException as error:
        tcp.socket.close()
        if isinstance(error, trio.BrokenResourceError):
            raise _handshake_error(error.__cause__ or error, credentials) from None
        raise
    return connection


def _network_error(error: BaseException) -> str:
    if isinstance(error, socket.gaierror):
        return "its host name was not found"
    cause = error.__cause__ or error
    if isinstance(cause, BaseExceptionGroup):  # One for each of the host's addresses.
        cause = cause.exceptions[-1]
    number = getattr(cause, "errno", None)
    return os.strerror(number).lower() if number else str(cause)


def _handshake_error(error: BaseException, credentials: Credentials) -> Exception:
    if isinstance(error, ssl.SSLCertVerificationError):
        return _untrusted_gateway(error, credentials.target)
    alert = getattr(error, "reason", None) or ""
    if any(sign in alert for sign in WRONG_PROTOCOL):
        return _not_a_gateway(credentials.target)
    if "ALERT" in alert:
        return _certificate_rejected(alert, credentials)
    return NeverRan("it closed the connection during the handshake")


def _not_a_gateway(target: Target) -> Failure:
    message = f"{target.address} does not speak TLS 1.3 and HTTP/2; check the URL and its port"
    return Failure(ClientReason.NOT_A_GATEWAY, message)


def _untrusted_gateway(error: ssl.SSLCertVerificationError, target: Target) -> Failure:
    subject, host = f"the certificate of the gateway at {target.address}", target.address.host
    if error.verify_code in NAME_MISMATCH:
        return Failure(
            ClientReason.WRONG_HOST_NAME,
            f"{subject} is not for the host name {host}; use a name that it is for, "
            f"or have its operator run `mtlsgw-ca issue-server {host}`",
        )
    if error.verify_code in OUT_OF_DATE:
        return Failure(
            ClientReason.UNTRUSTED_GATEWAY,
            f"{subject} is out of date ({error.verify_message}); check this machine's clock, "
            f"or have its operator run `mtlsgw-ca renew {host}`",
        )
    return Failure(
        ClientReason.UNTRUSTED_GATEWAY,
        f"{subject} is from an unknown CA, not the one in {target.ca} ({error.verify_message}); "
        "check the URL, or get the current ca.pem from its operator",
    )


def _certificate_rejected(alert: str, credentials: Credentials) -> Failure:
    """Explain a TLS alert. It is only a code, so dates and names come from the certificate."""
    try:
        holder, gateway = credentials.holder, f"the gateway at {credentials.target.address}"
    except UserError as error:
        return unusable(error)
    if out_of_date := holder.out_of_date():
        return out_of_date
    if "UNKNOWN_CA" in alert or "DECRYPT_ERROR" in alert:
        return Failure(
            Reason.UNKNOWN_CA,
            f"{gateway} does not trust the CA that issued your certificate ({holder.issuer}); "
            "check the URL, or ask its operator for an identity from `mtlsgw-ca issue`",
            IDENTITY_REFUSED,
        )
    cause = alert.partition("ALERT_")[2].lower().replace("_", " ")
    return Failure(
        Reason.HANDSHAKE_FAILED,
        f"{gateway} refused your certificate (TLS alert: {cause}); check this machine's clock, "
        "then ask its operator, whose log says why",
        IDENTITY_REFUSED,
    )
