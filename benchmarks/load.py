"""A cheap closed-loop load generator for any Streamable HTTP MCP endpoint on loopback.

Every reply is checked: a call counts only if its own text comes back. Prints one JSON line.
With --pid it also reports that process tree's CPU per call and memory, backends left out.

usage: load.py https://127.0.0.1:8443/mcp --ca ca.pem --cert c.pem --key c.key --h2 -c 4 -m 8
Needs: hpack, psutil.
"""

import argparse
import asyncio
import itertools
import json
import socket
import ssl
import struct
import sys
import time
from urllib.parse import urlsplit

import hpack
import psutil

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
MAX_FRAME = 16384
BIG_WINDOW = 2**30
LEFT_OUT = ("echo_backend.py", "peer.py")

Headers = tuple[tuple[str, str], ...]
Reply = tuple[dict[str, str], bytes]
ids = itertools.count(1)


class Http1:
    """One keep-alive connection, one request at a time."""

    def __init__(self, reader, writer, url) -> None:
        self.reader, self.writer, self.url = reader, writer, url

    async def post(self, headers: Headers, body: bytes) -> Reply:
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        head = f"POST {self.url.path} HTTP/1.1\r\nhost: {self.url.netloc}\r\n{lines}"
        self.writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        raw = (await self.reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[1:-2]
        got = {name.lower(): value.strip() for name, value in (h.split(":", 1) for h in raw)}
        if "transfer-encoding" not in got:
            return got, await self.reader.readexactly(int(got.get("content-length", 0)))
        chunks = []
        while size := int(await self.reader.readline(), 16):
            chunks.append((await self.reader.readexactly(size + 2))[:-2])
        await self.reader.readline()
        return got, b"".join(chunks)


class Http2:
    """One multiplexed connection that compresses headers and obeys flow control as clients do."""

    def __init__(self, reader, writer, url) -> None:
        self.reader, self.writer = reader, writer
        self.pseudo = (
            (":method", "POST"),
            (":scheme", url.scheme),
            (":authority", url.netloc),
            (":path", url.path),
        )
        self.encoder, self.decoder = hpack.Encoder(), hpack.Decoder()
        self.blocks: dict[Headers, bytes] = {}
        self.stream_ids = itertools.count(1, 2)
        self.streams: dict[int, tuple[asyncio.Future, dict, list]] = {}
        self.initial_window = 65535
        self.credit = {0: 0}  # window updates received less bytes sent; 0 is the connection
        self.credited = asyncio.Event()
        self.unacknowledged = 0
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        writer.write(self.frame(SETTINGS, 0, 0, struct.pack(">HI", 4, BIG_WINDOW)))
        writer.write(self.frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", BIG_WINDOW)))
        self.task = asyncio.create_task(self.read())

    @staticmethod
    def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload

    def encode(self, headers: Headers) -> bytes:
        """HPACK-encode, reusing a block of table references until the table next changes."""
        if block := self.blocks.get(headers):
            return block
        block = self.encoder.encode((*self.pseudo, *headers))
        if len(block) == len(self.pseudo) + len(headers):
            self.blocks[headers] = block
        else:
            self.blocks.clear()
        return block

    async def post(self, headers: Headers, body: bytes) -> Reply:
        stream = next(self.stream_ids)
        done = asyncio.get_running_loop().create_future()
        self.streams[stream], self.credit[stream] = (done, {}, []), 0
        block = self.encode((*headers, ("content-length", str(len(body)))))
        out, rest = self.frame(HEADERS, END_HEADERS, stream, block), memoryview(body)
        while rest and not done.done():
            room = min(MAX_FRAME, 65535 + self.credit[0], self.initial_window + self.credit[stream])
            if room > 0:
                part, rest = rest[:room], rest[room:]
                self.credit[0] -= len(part)
                self.credit[stream] -= len(part)
                out += self.frame(DATA, 0 if rest else END_STREAM, stream, bytes(part))
            self.writer.write(out)
            out = b""
            if room <= 0:
                self.credited.clear()
                await self.credited.wait()
        try:
            return await done
        finally:
            del self.credit[stream]

    async def read(self) -> None:
        try:
            while True:
                word, flags, stream = struct.unpack(">IBI", await self.reader.readexactly(9))
                self.receive(word & 255, flags, stream, await self.reader.readexactly(word >> 8))
        except (OSError, EOFError) as error:
            for done, _, _ in self.streams.values():
                if not done.done():
                    done.set_exception(ConnectionError(repr(error)))
            self.credited.set()

    def receive(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == HEADERS:
            self.streams[stream][1].update(self.decoder.decode(payload))
        elif kind == DATA:
            self.streams[stream][2].append(payload)
            self.unacknowledged += len(payload)
            if self.unacknowledged > BIG_WINDOW // 2:
                increment, self.unacknowledged = struct.pack(">I", self.unacknowledged), 0
                self.writer.write(self.frame(WINDOW_UPDATE, 0, 0, increment))
        elif kind == WINDOW_UPDATE and stream in self.credit:
            self.credit[stream] += int.from_bytes(payload, "big")
            self.credited.set()
        elif kind == SETTINGS and not flags & ACK:
            self.initial_window = dict(struct.iter_unpack(">HI", payload)).get(
                4, self.initial_window
            )
            self.writer.write(self.frame(SETTINGS, ACK, 0, b""))
            self.credited.set()
        elif kind == PING and not flags & ACK:
            self.writer.write(self.frame(PING, ACK, 0, payload))
        elif kind == GOAWAY or (kind == RST_STREAM and stream in self.streams):
            raise ConnectionError("GOAWAY" if kind == GOAWAY else "RST_STREAM")
        if kind in (HEADERS, DATA) and flags & END_STREAM:
            done, headers, parts = self.streams.pop(stream)
            done.set_result((headers, b"".join(parts)))


class Client:
    """An MCP client of either protocol version on one connection."""

    def __init__(self, http, modern: bool) -> None:
        self.http, self.modern = http, modern
        self.headers: Headers = (
            ("content-type", "application/json"),
            ("accept", "application/json, text/event-stream"),
        )

    async def open(self) -> None:
        if self.modern:
            self.headers += (("mcp-protocol-version", MODERN),)
            return
        info = {"name": "load", "version": "1"}
        hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": info}
        got, _ = await self.request("initialize", hello)
        self.headers += (("mcp-protocol-version", LEGACY),)
        if "mcp-session-id" in got:
            self.headers += (("mcp-session-id", got["mcp-session-id"]),)
        await self.http.post(
            self.headers, b'{"jsonrpc":"2.0","method":"notifications/initialized"}'
        )

    async def request(self, method: str, params: dict) -> Reply:
        headers = self.headers
        if self.modern:
            headers += (("mcp-method", method),)
            headers += (("mcp-name", params["name"]),) if "name" in params else ()
            params["_meta"] = params.get("_meta", {}) | {
                "io.modelcontextprotocol/protocolVersion": MODERN,
                "io.modelcontextprotocol/clientInfo": {"name": "load", "version": "1"},
                "io.modelcontextprotocol/clientCapabilities": {},
            }
        body = json.dumps({"jsonrpc": "2.0", "id": next(ids), "method": method, "params": params})
        return await self.http.post(headers, body.encode())


async def connect(options) -> Client:
    url = urlsplit(options.url)
    if url.hostname not in ("localhost", "127.0.0.1", "::1"):
        sys.exit("load.py: loopback only")
    tls = None
    if url.scheme == "https":
        tls = ssl.create_default_context(cafile=options.ca)
        tls.set_alpn_protocols(["h2" if options.h2 else "http/1.1"])
        if options.cert:
            tls.load_cert_chain(options.cert, options.key)
    reader, writer = await asyncio.open_connection(url.hostname, url.port, ssl=tls, limit=1 << 24)
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client = Client((Http2 if options.h2 else Http1)(reader, writer, url), options.modern)
    client.headers += tuple(tuple(header.split(": ", 1)) for header in options.header)
    await client.open()
    return client


async def call_once(client: Client, options) -> None:
    if options.list:
        method, params, wanted = "tools/list", {}, f'{options.tool}"'
    elif options.blob:
        arguments = {"size": options.blob}
        method, params = "tools/call", {"name": options.tool, "arguments": arguments}
        wanted = "x" * options.blob
    else:
        wanted = f"call-{next(ids)}-".ljust(options.size, "y")
        arguments = {options.argument: wanted, **options.also}
        method, params = "tools/call", {"name": options.tool, "arguments": arguments}
    _, body = await client.request(method, params)
    if wanted.encode() not in body or b'"result"' not in body:
        sys.exit(f"load.py: wrong reply: {body[:300]!r}")


async def drive(client: Client, options, seconds: float, latencies: list[float]) -> None:
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        await call_once(client, options)
        latencies.append(time.perf_counter() - start)


def usage(pids: list[int]) -> tuple[float, int]:
    """CPU seconds and resident bytes of the gateway's own processes."""
    roots = [psutil.Process(pid) for pid in pids]
    tree = {p for root in roots for p in (root, *root.children(recursive=True))}
    own = [p for p in tree if not any(w.endswith(LEFT_OUT) for w in p.cmdline()[:2])]
    return sum(sum(p.cpu_times()[:2]) for p in own), sum(p.memory_info().rss for p in own)


async def main(options) -> None:
    clients = [await connect(options) for _ in range(options.connections)]
    lanes = clients * (options.streams if options.h2 else 1)
    await asyncio.gather(*(drive(c, options, options.warmup, []) for c in lanes))
    latencies: list[float] = []
    cpu_before, start = usage(options.pid)[0], time.perf_counter()
    await asyncio.gather(*(drive(c, options, options.seconds, latencies) for c in lanes))
    elapsed, (cpu_after, rss) = time.perf_counter() - start, usage(options.pid)
    latencies.sort()
    report = {
        "calls": len(latencies),
        "per_s": round(len(latencies) / elapsed),
        "p50_ms": round(latencies[len(latencies) // 2] * 1e3, 3),
        "p99_ms": round(latencies[len(latencies) * 99 // 100] * 1e3, 3),
    }
    if options.pid:
        report["cpu_us_per_call"] = round((cpu_after - cpu_before) / len(latencies) * 1e6)
        report["rss_mb"] = round(rss / 2**20)
    print(json.dumps(report))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    for flag in ("--ca", "--cert", "--key"):
        parser.add_argument(flag)
    parser.add_argument("--h2", action="store_true", help="HTTP/2 (default: HTTP/1.1)")
    parser.add_argument("--modern", action="store_true", help=f"{MODERN} (default: {LEGACY})")
    parser.add_argument("-c", "--connections", type=int, default=1)
    parser.add_argument(
        "-m", "--streams", type=int, default=1, help="calls in flight per HTTP/2 connection"
    )
    parser.add_argument("-d", "--seconds", type=float, default=5)
    parser.add_argument("--warmup", type=float, default=2, help="uncounted seconds first")
    parser.add_argument("--tool", default="echo")
    parser.add_argument("--argument", default="text", help="the tool's text argument")
    parser.add_argument("--also", type=json.loads, default={}, help="further arguments, as JSON")
    parser.add_argument("--size", type=int, default=64, help="bytes of text sent and echoed")
    parser.add_argument("--blob", type=int, help="ask --tool for a result of this many bytes")
    parser.add_argument(
        "--list", action="store_true", help="time tools/list, which must name --tool"
    )
    parser.add_argument("--header", action="append", default=[], help="'name: value'")
    parser.add_argument("--pid", type=int, action="append", default=[], help="gateway process")
    chosen = parser.parse_args()
    asyncio.run(asyncio.wait_for(main(chosen), chosen.warmup + chosen.seconds + 60))
