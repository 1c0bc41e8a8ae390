"""Our transport and unchanged Hypercorn get the same bytes, and must behave the same.

Each case states its outcome in short. In the `SAME` tables the two servers must also agree on every
response header and body, and on what the app was given. Each case in a `DIFFERENT` table states
both outcomes, under the reason for the difference. docs/internals/transport.md lists the reasons.
"""

import contextlib
import os
import re
import struct
from pathlib import Path

import pytest
import trio
import trio.testing
from h2.errors import ErrorCodes
from hyperframe.frame import (
    AltSvcFrame,
    ContinuationFrame,
    DataFrame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    PriorityFrame,
    PushPromiseFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from mtlsgw.transport.server import Server
from tests.support.gateway import LEGACY, MODERN, Gateway
from tests.transport.raw import PREFACE, RawClient, data, fields, raw_frame
from tests.transport.reference import ReferenceServer
from tests.transport.rig import PATIENCE

SCOPE_KEYS = ("http_version", "method", "scheme", "path", "raw_path", "query_string", "headers")
PROBE = 1001  # The stream of a last request, which shows whether the connection still works.
HELD = "/echo?gate=never"
START = [PREFACE, SettingsFrame()]
PAUSE = object()  # In a script: let the server finish with all that came before.


async def settle(describe, expected):
    """Wait for the expected outcome, and then for anything that should not follow it."""
    with trio.move_on_after(PATIENCE):
        while describe() != expected:
            await trio.sleep(0.002)
    await trio.testing.wait_all_tasks_blocked()
    assert describe() == expected


def requests_seen(rig):
    scopes = [scope for scope in rig.app.started if scope["path"] != "/blob/probe"]
    return sorted([scope[key] for key in SCOPE_KEYS] for scope in scopes)


def crashed(rig):
    return bool(getattr(rig.server, "crashes", None))


def describe_http2(rig, client):
    """For example "1:200 3:CANCEL open", or "GOAWAY:PROTOCOL_ERROR closed"."""
    if crashed(rig):
        return "crashed"
    words = [f"{n}:{status}" for n, status in client.interim]
    words += [f"{n}:{client.status[n]}" for n in sorted(client.ended - {PROBE})]
    words += [f"{n}:{ErrorCodes(code).name}" for n, code in sorted(client.resets.items())]
    words += [f"GOAWAY:{ErrorCodes(frame.error_code).name}" for frame in client.goaways]
    return " ".join([*words, "closed" if client.closed else "open" * (PROBE in client.ended)])


async def run_http2(serve, server, script, expected):
    """A script is a list of frames, and of (stream, fields, END_STREAM) for HEADERS frames."""
    async with serve(server=server) as rig:
        client = RawClient(await rig.tls("h2"))
        rig.tasks.start_soon(client.until, lambda: client.closed)
        has_preface = isinstance(script[0], bytes) and script[0].startswith(b"PRI")
        frames = [] if has_preface else [*START]
        for step in script:
            if step is PAUSE:
                client.frames.clear()
                await client.send(*frames, PingFrame())
                await settle(lambda: len(client.of(PingFrame)), 1)
                frames = []
            else:
                frames.append(client.headers(*step) if isinstance(step, tuple) else step)
        await client.send(*frames, client.request(PROBE, "/blob/probe?size=0"))
        await settle(lambda: describe_http2(rig, client), expected)
        heads = {
            n: [(k, "" if k == "date" else v) for k, v in client.fields[n] if k != "server"]
            for n in client.ended
        }
        return heads, {n: client.bodies[n] for n in client.ended}, requests_seen(rig)


def post(stream_id, path="/echo", *more, end=True):
    return stream_id, fields(path, *more), end


def with_method(method, path):
    return 1, [(":method", method), *fields(path)[1:]], True


def block(payload):
    return HeadersFrame(1, payload, flags=["END_HEADERS", "END_STREAM"])


def during_a_call(*frames):
    return [post(1, end=False), PAUSE, *frames, data(1, b"still wanted", end=True)], "1:200 open"


def fatal(code, *script):
    return list(script), f"GOAWAY:{code} closed"


def window(size):
    return SettingsFrame(settings={SettingsFrame.INITIAL_WINDOW_SIZE: size})


ECHO = b"\x83\x87\x01\x02gw\x04\x05/echo"  # POST https://gw/echo, with no dynamic table.
OPEN = post(1, end=False)
CANCEL = RstStreamFrame(1, ErrorCodes.CANCEL)

SAME_HTTP2 = {
    "no body": ([post(1)], "1:200 open"),
    "body in parts": ([OPEN, data(1, b"a"), data(1, b""), data(1, b"b", True)], "1:200 open"),
    "interleaved": (
        [OPEN, post(3, end=False), data(3, b"three", True), data(1, b"one", True)],
        "1:200 3:200 open",
    ),
    "skipped ids": ([post(1), post(9)], "1:200 9:200 open"),
    "escapes and query": ([post(1, "/echo/caf%C3%A9?a=%20&b")], "1:200 open"),
    "repeated header": ([post(1, "/echo", ("accept", "a/b"), ("accept", "c/d"))], "1:200 open"),
    "split cookie": ([post(1, "/echo", ("cookie", "a"), ("x", ""), ("cookie", "b"))], "1:200 open"),
    "host and authority": ([post(1, "/echo", ("host", "gw"), ("te", "trailers"))], "1:200 open"),
    "head": ([with_method("HEAD", "/blob?size=5")], "1:200 open"),
    "streamed response": ([post(1, "/chunks?count=3&size=10")], "1:200 open"),
    "large response": ([post(1, "/blob?size=60000")], "1:200 open"),
    "app fails": ([post(1, "/crash")], "1:500 open"),
    "padding": (
        [OPEN, DataFrame(1, b"x", pad_length=9, flags=["PADDED", "END_STREAM"])],
        "1:200 open",
    ),
    "continuation": (
        [
            HeadersFrame(1, ECHO[:3], flags=["END_STREAM"]),
            ContinuationFrame(1, ECHO[3:], flags=["END_HEADERS"]),
        ],
        "1:200 open",
    ),
    "trailers": ([OPEN, data(1, b"x"), (1, [("sum", "1")], True)], "1:200 open"),
    "early table update": ([block(b"\x20\x3f\xe1\x1f" + ECHO)], "1:200 open"),
    "no table for responses": ([SettingsFrame(settings={1: 0}), post(1)], "1:200 open"),
    "unknown setting": during_a_call(SettingsFrame(settings={0x99: 1})),
    "unknown frame type": during_a_call(raw_frame(0x77, 1, b"?")),
    "priority": during_a_call(PriorityFrame(1), PriorityFrame(7)),
    "altsvc": during_a_call(AltSvcFrame(0, b"gw", b"clear")),
    "window opened late": (
        [window(2), post(1, "/blob?size=9"), PAUSE, WindowUpdateFrame(1, 3), window(6)],
        "1:200 open",
    ),
    "client resets": ([OPEN, PAUSE, CANCEL], "open"),
    "late reset and update": ([post(1), PAUSE, WindowUpdateFrame(1, 1), CANCEL], "1:200 open"),
    "data after the end": ([post(1, HELD), PAUSE, data(1, b"x")], "1:STREAM_CLOSED open"),
    "headers after the end": ([post(1, HELD), PAUSE, (1, [], False)], "1:STREAM_CLOSED open"),
    "data on a closed stream": ([post(1), PAUSE, data(1, b"x")], "1:200 1:STREAM_CLOSED open"),
    "data after a reset": ([OPEN, PAUSE, CANCEL, data(1, b"x")], "1:STREAM_CLOSED open"),
    "headers after a reset": ([OPEN, PAUSE, CANCEL, post(1)], "1:STREAM_CLOSED open"),
    "stream window overflow": (
        [post(1, HELD), PAUSE, WindowUpdateFrame(1, 2**31 - 1)],
        "1:FLOW_CONTROL_ERROR open",
    ),
    "headers on a closed stream": ([post(1), PAUSE, post(1)], "1:200 GOAWAY:STREAM_CLOSED closed"),
    "lower stream id": fatal("PROTOCOL_ERROR", post(5, HELD), PAUSE, post(3)),
    "even stream id": fatal("PROTOCOL_ERROR", post(2)),
    "data on an idle stream": fatal("PROTOCOL_ERROR", post(1, HELD), PAUSE, data(3, b"x")),
    "update of an idle stream": fatal(
        "PROTOCOL_ERROR", post(1, HELD), PAUSE, WindowUpdateFrame(3, 1)
    ),
    "data on stream 0": fatal("PROTOCOL_ERROR", raw_frame(0, 0, b"x")),
    "push": fatal("PROTOCOL_ERROR", PushPromiseFrame(1, 2, flags=["END_HEADERS"])),
    "stray continuation": fatal(
        "PROTOCOL_ERROR", post(1, HELD), PAUSE, ContinuationFrame(1, flags=["END_HEADERS"])
    ),
    "frame inside a header block": fatal(
        "PROTOCOL_ERROR", HeadersFrame(1, ECHO), raw_frame(0x10, 0, b"\0\0\0\1")
    ),
    "depends on itself": fatal(
        "PROTOCOL_ERROR", HeadersFrame(1, ECHO, depends_on=1, flags=["END_HEADERS", "PRIORITY"])
    ),
    "too much padding": fatal("PROTOCOL_ERROR", OPEN, PAUSE, raw_frame(0, 1, b"\x09x", flags=8)),
    "zero increment": fatal("PROTOCOL_ERROR", raw_frame(8, 0, bytes(4))),
    "bad setting": fatal("PROTOCOL_ERROR", raw_frame(4, 0, struct.pack(">HI", 2, 7))),
    "short ping": fatal("FRAME_SIZE_ERROR", raw_frame(6, 0, b"short")),
    "connection window overflow": fatal("FLOW_CONTROL_ERROR", WindowUpdateFrame(0, 2**31 - 1)),
    "window overflow by a setting": fatal(
        "FLOW_CONTROL_ERROR", post(1, HELD), WindowUpdateFrame(1, 2**30), PAUSE, window(2**31 - 1)
    ),
    "wrong preface": ([b"PRI * HTTP/2.0\r\n\r\nXX\r\n\r\n"], "closed"),
}

STREAM_ERROR, FATAL = "1:PROTOCOL_ERROR open", "GOAWAY:PROTOCOL_ERROR closed"
BAD_HPACK = "GOAWAY:COMPRESSION_ERROR closed"

# Each is the script, our outcome, and Hypercorn's.
DIFFERENT_HTTP2 = {
    # One request must not end the process.
    "non-ascii path": ([post(1, "/é")], STREAM_ERROR, "crashed"),
    "data after an early answer": (
        [post(1, "/refuse", end=False), PAUSE, data(1, b"x", True)],
        "1:413 open",
        "crashed",
    ),
    # Frames that we do not use are ignored, whatever they hold (RFC 9113, 5.5).
    "priority update": (*during_a_call(raw_frame(0x10, 0, b"\0\0\0\1u=1")), "crashed"),
    "origin": (*during_a_call(raw_frame(0x0C, 0)), "crashed"),
    "broken altsvc": ([raw_frame(0x0A, 0, b"?")], "open", "GOAWAY:FRAME_SIZE_ERROR closed"),
    # A malformed request ends only its own stream (RFC 9113, 8.1.1).
    "upper case": ([post(1, "/echo", ("Name", "b"))], STREAM_ERROR, FATAL),
    "hop-by-hop header": ([post(1, "/echo", ("connection", "close"))], STREAM_ERROR, FATAL),
    "connect with a path": ([with_method("CONNECT", "/echo")], STREAM_ERROR, FATAL),
    "short body": (
        [post(1, "/echo", ("content-length", "5"), end=False), data(1, b"x", True)],
        STREAM_ERROR,
        FATAL,
    ),
    "pseudo-header in trailers": ([OPEN, (1, [(":path", "/")], True)], STREAM_ERROR, FATAL),
    "trailers that do not end": ([OPEN, (1, [("a", "b")], False)], STREAM_ERROR, FATAL),
    # An HPACK error has its own code (RFC 9113, 4.3).
    "bad index": ([block(b"\xff\x7f")], BAD_HPACK, FATAL),
    "late table update": ([block(ECHO + b"\x20")], BAD_HPACK, FATAL),
    # The RFC is stricter than h2 (RFC 9113, 3.4, 5.1 and 8.3.1).
    "no first settings": ([PREFACE], FATAL, "open"),
    "reset of an idle stream": ([post(1, HELD), PAUSE, RstStreamFrame(3)], FATAL, "open"),
    "space in path": ([post(1, "/echo/a b")], STREAM_ERROR, "1:200 open"),
    # A client that waits for 100 must get it (RFC 9110, 10.1.1).
    "expect": ([post(1, "/echo", ("expect", "100-continue"), end=False)], "1:100 open", "open"),
    # A client is told when its response will never be complete.
    "app fails late": ([post(1, "/chunks?count=0&crash=1")], "1:CANCEL open", "open"),
    # One stream, or an orderly GOAWAY, does not cost the client its other calls.
    "unread body": ([post(1, HELD, end=False), *[data(1, b"x")] * 12], "open", ""),
    "client says goaway": ([GoAwayFrame()], "open", "GOAWAY:PROTOCOL_ERROR closed"),
    # jh2 does not check the padding bits of a Huffman string (RFC 7541, 5.2). They hold no data.
    "huffman padding": ([block(ECHO + b"\x00\x01a\x81\x18")], "1:200 open", FATAL),
}


@pytest.mark.parametrize("case", SAME_HTTP2)
async def test_http2_agrees_with_hypercorn(serve, case):
    ours = await run_http2(serve, Server, *SAME_HTTP2[case])
    assert ours == await run_http2(serve, ReferenceServer, *SAME_HTTP2[case])


@pytest.mark.parametrize("case", DIFFERENT_HTTP2)
async def test_http2_differs_from_hypercorn_on_purpose(serve, case):
    script, ours, theirs = DIFFERENT_HTTP2[case]
    assert ours != theirs
    await run_http2(serve, Server, script, ours)
    await run_http2(serve, ReferenceServer, script, theirs)


async def run_http1(serve, server, request, expected):
    """The outcome is the statuses, then "closed" or "open"."""
    received, closed = bytearray(), trio.Event()

    async def read():
        with contextlib.suppress(trio.BrokenResourceError):
            async for part in stream:
                received.extend(part)
        closed.set()

    def describe():
        statuses = re.findall(r"HTTP/1.1 (\d+)", received.decode("latin-1"))
        words = [*statuses, "closed" if closed.is_set() else "open"]
        return "crashed" if crashed(rig) else " ".join(words)

    async with serve(server=server) as rig:
        stream = await rig.tls()
        rig.tasks.start_soon(read)
        await stream.send_all(request)
        await settle(describe, expected)
        # Hypercorn sends no reason phrase, names itself, and dates even a 100.
        text = re.sub(rb"(http/1.1 \d+) .*\r\n", rb"\1\r\n", bytes(received).lower())
        text = re.sub(rb"server: .*\r\n|(?<=date: )[^\r]*", b"", text)
        return text.replace(b"100\r\ndate: \r\n", b"100\r\n"), requests_seen(rig)


def request(line, *headers, body=b""):
    return "\r\n".join([f"{line} HTTP/1.1", "host: gw", *headers, "", ""]).encode() + body


CHUNKED = "transfer-encoding: chunked"
SMALL = request("POST /echo", "content-length: 2", body=b"hi")

SAME_HTTP1 = {
    "body": (SMALL, "200 open"),
    "pipelined": (SMALL + request("GET /blob?size=3") + SMALL, "200 200 200 open"),
    "chunks and trailers": (
        request("POST /echo", CHUNKED, body=b"2;a=b\r\nab\r\n1\r\nc\r\n0\r\nsum: 1\r\n\r\n"),
        "200 open",
    ),
    "escapes and query": (request("GET /echo/caf%C3%A9?a=%20&b"), "200 open"),
    "repeated header": (request("GET /echo", "Accept: a/b", "accept:  c/d ", "x:"), "200 open"),
    "head": (request("HEAD /blob?size=5"), "200 open"),
    "streamed response": (request("GET /chunks?count=3&size=10"), "200 open"),
    "expect": (request("POST /echo", "expect: 100-Continue", "content-length: 2"), "100 open"),
    "expect in a list": (
        request("POST /echo", "expect: a, 100-continue", "expect: b", "content-length: 2"),
        "100 open",
    ),
    "close": (request("GET /blob?size=3", "connection: close"), "200 closed"),
    "http/1.0": (b"GET /chunks?count=3&size=1 HTTP/1.0\r\n\r\n", "200 closed"),
    "app fails late": (request("GET /chunks?count=1&size=1&crash=1"), "200 closed"),
    "not http": (b"\x16\x03\x01\r\n\r\n", "400 closed"),
    "no host": (b"GET /echo HTTP/1.1\r\n\r\n", "400 closed"),
    "two hosts": (request("GET /echo", "host: other"), "400 closed"),
    "two lengths": (request("POST /echo", "content-length: 1", "content-length: 2"), "400 closed"),
    "signed length": (request("POST /echo", "content-length: +1"), "400 closed"),
    "space before colon": (request("GET /echo", "a : b"), "400 closed"),
    "non-ascii path": (request("GET /é"), "400 closed"),
    "unknown coding": (request("POST /echo", "transfer-encoding: gzip, chunked"), "501 closed"),
    "bad request after a good one": (SMALL + b"nonsense\r\n\r\n", "200 400 closed"),
    "endless head": (b"GET /echo HTTP/1.1\r\na: " + b"b" * 70_000, "431 closed"),
}

DIFFERENT_HTTP1 = {
    # What a proxy in front might read differently is refused (RFC 9112, 2.2, 5.2 and 6.1).
    "length and chunks": (
        request("POST /echo", "content-length: 5", CHUNKED, body=b"0\r\n\r\n"),
        "400 closed",
        "200 open",
    ),
    "folded line": (request("GET /echo", "a: b", " c"), "400 closed", "200 open"),
    "bare newline": (request("GET /echo", "a: b\nc: d"), "400 closed", "200 open"),
    # llhttp knows a fixed list of methods.
    "unknown method": (request("BREW /echo"), "400 closed", "200 open"),
    # No other protocol is offered.
    "upgrade": (
        request("GET /echo", "connection: upgrade", "upgrade: h2c", "http2-settings: "),
        "200 closed",
        "101 open",
    ),
    # A target may be a whole URL (RFC 9112, 3.2.2). Hypercorn gives that to the app as the path.
    "absolute target": (request("GET https://gw/echo"), "200 open", "500 closed"),
    # An early answer, or a 500, does not cost the client its connection.
    "early answer": (request("POST /refuse", "content-length: 9"), "413 open", "413 closed"),
    "app fails": (request("GET /crash"), "500 open", "500 closed"),
}


@pytest.mark.parametrize("case", SAME_HTTP1)
async def test_http1_agrees_with_hypercorn(serve, case):
    ours = await run_http1(serve, Server, *SAME_HTTP1[case])
    assert ours == await run_http1(serve, ReferenceServer, *SAME_HTTP1[case])


@pytest.mark.parametrize("case", DIFFERENT_HTTP1)
async def test_http1_differs_from_hypercorn_on_purpose(serve, case):
    sent, ours, theirs = DIFFERENT_HTTP1[case]
    assert ours != theirs
    await run_http1(serve, Server, sent, ours)
    await run_http1(serve, ReferenceServer, sent, theirs)


USE_REFERENCE = """
import mtlsgw.transport.server
from tests.transport.reference import ReferenceServer

mtlsgw.transport.server.Server = ReferenceServer
"""


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    """Two real gateways. The second runs on the reference server."""
    patch = tmp_path_factory.mktemp("patch")
    (patch / "sitecustomize.py").write_text(USE_REFERENCE)
    path = os.pathsep.join([str(patch), str(Path(__file__).parents[2])])
    with contextlib.ExitStack() as stack:
        both = []
        for environment in ({}, {"PYTHONPATH": path}):
            gateway = Gateway(tmp_path_factory.mktemp("daemon"))
            stack.callback(gateway.close)
            both.append(gateway.start(environment, backends={"b": gateway.backend()}))
        yield both


def use_gateway(gateway, version, http2):
    """The answers to a client's usual requests, and to some that are refused."""
    tools = ["echo", "blob", "progress"]
    client = gateway.client(f"{version}-{http2}", version, {}, http2, tools=tools)
    return [
        client.request("tools/list"),
        client.call("echo", text="héllo"),
        client.call("echo", text="x" * 300_000),
        client.call("blob", size=1_000_000),
        client.call("progress", {"progressToken": "p"}),
        client.call("die"),
        client.request("no/such"),
        client.post(b"{not json"),
        client.post({"jsonrpc": "2.0", "method": "notifications/initialized"}),
    ]


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_the_gateway_answers_the_same_under_hypercorn(daemons, version, http2):
    def comparable(answer):
        headers = {k: "" if k == "date" else v for k, v in answer.headers.items() if k != "server"}
        return {**vars(answer), "headers": headers}

    ours, theirs = (use_gateway(gateway, version, http2) for gateway in daemons)
    assert ours[1].text == "héllo" and "server" not in ours[1].headers
    assert theirs[1].headers["server"] == f"hypercorn-{'h2' if http2 else 'h11'}"
    assert list(map(comparable, ours)) == list(map(comparable, theirs))
