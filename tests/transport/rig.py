"""A real server on loopback, with a small app and a connection handler that records what it saw."""

import contextlib
import hashlib
import ssl
from collections import defaultdict
from urllib.parse import parse_qsl

import httpx2
import trio
import trustme
from cryptography import x509

from mtlsgw.settings.model import Limits
from mtlsgw.settings.units import Address
from mtlsgw.transport.server import Server, open_listeners
from mtlsgw.transport.tls import server_context

PATIENCE = 30


async def eventually(condition):
    with trio.fail_after(PATIENCE):
        while not condition():
            await trio.sleep(0.01)


class Certificates:
    def __init__(self, folder):
        self.ca = trustme.CA()
        self.alice = self.ca.issue_cert("alice.example", common_name="alice")
        gateway = self.ca.issue_cert("127.0.0.1")
        self.cert, self.key = folder / "cert.pem", folder / "key.pem"
        self.ca_file, self.alice_file = folder / "ca.pem", folder / "alice.pem"
        gateway.cert_chain_pems[0].write_to_path(self.cert)
        gateway.private_key_pem.write_to_path(self.key)
        self.ca.cert_pem.write_to_path(self.ca_file)
        self.alice.private_key_and_cert_chain_pem.write_to_path(self.alice_file)
        self.authorities = [x509.load_pem_x509_certificate(self.ca.cert_pem.bytes())]
        self.server = server_context(self.cert, self.key, self.authorities)

    def client(self, leaf, alpn="http/1.1"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.ca.configure_trust(context)
        context.set_alpn_protocols([alpn])
        if leaf is not None:
            leaf.configure_cert(context)
        return context


class RecordingHandler:
    def __init__(self, context):
        self.tls = context
        self.links, self.ended, self.rejections = [], [], []

    def context(self):
        return self.tls

    def connected(self, link):
        self.links.append(link)
        return link

    def disconnected(self, peer):
        self.ended.append(peer)

    def rejected(self, address, refusal, claimed_name):
        self.rejections.append((address, refusal, claimed_name))


async def read_body(receive):
    parts = []
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        parts.append(message["body"])
        if not message["more_body"]:
            return b"".join(parts)


async def reply(send, body, status=200, headers=()):
    headers = [(b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class App:
    """Each path is a method. `?gate=NAME` holds a request, unread, until that gate is set."""

    def __init__(self):
        self.gates = defaultdict(trio.Event)
        self.started, self.hung_up, self.returned = [], [], []
        self.chunks_sent = 0

    async def __call__(self, scope, receive, send):
        query = dict(parse_qsl(scope["query_string"].decode()))
        self.started.append(scope)
        scope["hangup"].callback = lambda: self.hung_up.append(scope)
        if "gate" in query:
            await self.gates[query["gate"]].wait()
        await getattr(self, scope["path"].split("/")[1])(query, receive, send)
        self.returned.append(scope)

    async def echo(self, query, receive, send):
        await reply(send, await read_body(receive) or b"")

    async def digest(self, query, receive, send):
        await reply(send, hashlib.sha256(await read_body(receive)).digest())

    async def blob(self, query, receive, send):
        await reply(send, b"x" * int(query["size"]))

    async def refuse(self, query, receive, send):
        await reply(send, b"too large", 413)

    async def chunks(self, query, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        if "then" in query:
            await self.gates[query["then"]].wait()
        for _ in range(int(query["count"])):
            chunk = b"x" * int(query["size"])
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            self.chunks_sent += 1
        if "crash" in query:
            raise RuntimeError("in mid-response")
        await send({"type": "http.response.body"})

    async def crash(self, query, receive, send):
        raise RuntimeError("before any response")

    async def header(self, query, receive, send):
        name = query.get("name", "x-said")
        await reply(send, b"", headers=[(name.encode(), query["value"].encode())])


class Rig:
    def __init__(self, certificates, client_sockets, app, server, tls, proxies, limits):
        self.certificates, self._client_sockets = certificates, client_sockets
        self.app = app or App()
        self.handler = RecordingHandler(certificates.server if tls else None)
        self.server = server(self.app, self.handler, lambda: limits, proxies=proxies)
        self.listeners = open_listeners(Address("127.0.0.1", 0), "mcp")
        self.port = self.listeners[0].getsockname()[1]
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}"

    def client(self, http2):
        context = self.certificates.client(self.certificates.alice)
        return httpx2.AsyncClient(
            base_url=self.url, verify=context, http2=http2, timeout=PATIENCE, trust_env=False
        )

    async def curl(self, path, *options, stdin=b""):
        files = ("--cacert", self.certificates.ca_file, "--cert", self.certificates.alice_file)
        command = ["curl", "-sS", "--noproxy", "*", *files, *options, self.url + path]
        return (await trio.run_process(command, stdin=stdin, capture_stdout=True)).stdout

    async def tcp(self):
        """A connection that is closed at the end of the test, if not before."""
        stream = await trio.open_tcp_stream("127.0.0.1", self.port)
        self._client_sockets.enter_context(stream.socket)
        return stream

    async def tls(self, alpn="http/1.1", context=None, over=None):
        context = context or self.certificates.client(self.certificates.alice, alpn)
        stream = trio.SSLStream(
            over or await self.tcp(), context, server_hostname="127.0.0.1", https_compatible=True
        )
        await stream.do_handshake()
        return stream

    async def assert_serving(self):
        async with self.client(http2=True) as client:
            assert (await client.post("/echo", content=b"still here")).content == b"still here"


@contextlib.asynccontextmanager
async def serving(
    certificates, client_sockets, app=None, *, server=Server, tls=True, proxies=(), **limits
):
    rig = Rig(certificates, client_sockets, app, server, tls, proxies, Limits(**limits))
    with trio.fail_after(2 * PATIENCE):
        async with trio.open_nursery() as rig.tasks:
            rig.tasks.start_soon(rig.server.serve, rig.listeners)
            yield rig
            rig.tasks.cancel_scope.cancel()


async def read_to_end(stream):
    data = bytearray()
    with contextlib.suppress(trio.BrokenResourceError):
        async for part in stream:
            data += part
    return bytes(data)


async def read_until(stream, end):
    data = b""
    while not data.endswith(end):
        part = await stream.receive_some()
        assert part, data
        data += part
    return data
