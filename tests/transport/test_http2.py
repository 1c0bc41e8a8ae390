"""HTTP/2 frame by frame: what stock Hypercorn gets wrong, malformed requests, and floods."""

import contextlib
import random

import hpack
import pytest
import trio
from h2.errors import ErrorCodes
from hyperframe.frame import (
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

from mtlsgw.transport.http2 import REMEMBERED_RESETS
from mtlsgw.transport.http2_frames import (
    CONNECTION_WINDOW,
    FLOOD_BURST,
    STREAM_WINDOW,
    has_late_size_update,
)
from tests.transport.raw import PREFACE, RawClient, data, fields, raw_frame
from tests.transport.rig import eventually


async def test_a_small_call_gets_two_frames_and_no_more(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.round_trip()
        client.frames.clear()
        await client.call(1)
        await client.round_trip()
    assert [type(frame) for frame in client.frames] == [HeadersFrame, DataFrame, PingFrame]


async def test_data_after_an_early_answer_is_dropped_and_its_credit_returned(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/refuse", end=False))
        await client.until(lambda: 1 in client.ended)
        client.frames.clear()
        await client.send(*[data(1, bytes(16_384))] * (STREAM_WINDOW // 16_384))
        await client.until(lambda: {f.stream_id for f in client.of(WindowUpdateFrame)} == {0, 1})
        await client.call(3)
    assert client.status[1] == 413


async def test_data_on_a_reset_stream_does_not_use_up_the_connection(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/echo", end=False), RstStreamFrame(1, 8))
        await client.send(*[data(1, bytes(65_536))] * (CONNECTION_WINDOW // 65_536 + 1))
        await client.call(3)


async def test_unread_body_frames_do_not_block_other_streams(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/echo?gate=late", end=False))
        await client.send(*[data(1, bytes(4096))] * (STREAM_WINDOW // 4096))
        await client.call(3)
        assert not any(frame.stream_id == 1 for frame in client.frames)
        rig.app.gates["late"].set()
        await client.send(data(1, b"", end=True))
        await client.until(lambda: 1 in client.ended)
    assert len(client.bodies[1]) == STREAM_WINDOW


async def test_a_connection_outlasts_a_thousand_requests(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        for stream_id in range(1, 2400, 2):
            await client.call(stream_id)
    assert client.goaways == []


async def test_a_reset_stream_holds_a_place_while_its_app_runs(serve):
    async with serve(in_flight=128) as rig:
        client = await RawClient.connect(rig)
        for stream_id in range(1, 600, 2):
            await client.send(client.request(stream_id, "/echo?gate=g"), RstStreamFrame(stream_id))
        await client.until(lambda: 599 in client.resets)
        assert client.resets[599] == ErrorCodes.REFUSED_STREAM
        await eventually(lambda: len(rig.app.started) == 256)
        rig.app.gates["g"].set()
        await eventually(lambda: len(rig.app.returned) == 256)
        await client.call(601)


async def test_a_stream_too_many_is_refused_alone(serve):
    async with serve(in_flight=128) as rig:
        client = await RawClient.connect(rig)
        await client.send(*[client.request(n, "/echo?gate=g") for n in range(1, 259, 2)])
        await client.until(lambda: client.resets)
        rig.app.gates["g"].set()
        await client.until(lambda: len(client.ended) == 128)
    assert client.resets == {257: ErrorCodes.REFUSED_STREAM}


async def test_a_reset_is_a_hangup_for_that_stream_only(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/echo?gate=g"), client.request(3, "/echo/3?gate=g"))
        await eventually(lambda: len(rig.app.started) == 2)
        await client.send(RstStreamFrame(3, ErrorCodes.CANCEL))
        await eventually(lambda: rig.app.hung_up)
        rig.app.gates["g"].set()
        await client.call(5)
    assert [scope["path"] for scope in rig.app.hung_up] == ["/echo/3"]
    assert client.ended == {1, 5}


MALFORMED = {
    "non-ascii path": fields("/é"),
    "empty path": fields(""),
    "relative path": fields("echo"),
    "space in path": fields("/a b"),
    "non-ascii method": [(":method", "PÖST"), *fields("/echo")[1:]],
    "connect": [(":method", "CONNECT"), (":authority", "gw")],
    "connect with a path": [(":method", "CONNECT"), *fields("/echo")[1:]],
    "websocket": [(":method", "CONNECT"), (":protocol", "websocket"), *fields("/echo")[1:]],
    "no method": fields("/echo")[1:],
    "no authority": [field for field in fields("/echo") if field[0] != ":authority"],
    "two paths": fields("/echo", (":path", "/other")),
    "late pseudo-header": [("a", "b"), *fields("/echo")],
    "status": fields("/echo", (":status", "200")),
    "upper case": fields("/echo", ("Name", "b")),
    "empty name": fields("/echo", ("", "b")),
    "colon in name": fields("/echo", ("a:b", "c")),
    "newline in value": fields("/echo", ("a", "b\r\nc: d")),
    "nul in value": fields("/echo", ("a", "b\0")),
    "space around value": fields("/echo", ("a", " b")),
    "connection": fields("/echo", ("connection", "close")),
    "transfer-encoding": fields("/echo", ("transfer-encoding", "chunked")),
    "te": fields("/echo", ("te", "gzip")),
    "another host": fields("/echo", ("host", "other")),
    "two hosts": fields("/echo", ("host", "other"), ("host", "gw")),
    "two lengths": fields("/echo", ("content-length", "0"), ("content-length", "1")),
    "signed length": fields("/echo", ("content-length", "+0")),
    "endless length": fields("/echo", ("content-length", "9" * 5000)),
    "missing body": fields("/echo", ("content-length", "1")),
    "nothing": [],
}


@pytest.mark.parametrize("case", MALFORMED)
async def test_a_malformed_request_ends_only_its_own_stream(serve, case):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.headers(1, MALFORMED[case]))
        await client.call(3)
    assert client.resets == {1: ErrorCodes.PROTOCOL_ERROR}
    assert len(rig.app.started) == 1


@pytest.mark.parametrize("body", [b"four", b"six..."])
async def test_a_body_of_the_wrong_length_is_not_delivered(serve, body):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        head = client.headers(1, fields("/echo", ("content-length", "5")), end=False)
        await client.send(head, data(1, body, end=True))
        await client.call(3)
    assert client.resets == {1: ErrorCodes.PROTOCOL_ERROR}
    assert rig.app.started and 1 not in client.status


async def test_priority_padding_trailers_continuations_and_split_cookies(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        block = client.encoder.encode(fields("/echo", ("cookie", "a=1"), ("cookie", "b=2")))
        await client.send(
            PriorityFrame(1),
            HeadersFrame(1, block[:5]),
            ContinuationFrame(1, block[5:], flags=["END_HEADERS"]),
            DataFrame(1, b"padded", pad_length=200, flags=["PADDED"]),
            client.headers(1, [("checksum", "none")]),
        )
        await client.until(lambda: 1 in client.ended)
    assert client.bodies[1] == b"padded"
    assert rig.app.started[0]["headers"] == [(b"host", b"gw"), (b"cookie", b"a=1; b=2")]


BAD_TRAILERS = {
    "pseudo-header": (":path", "/other"),
    "upper case": ("Name", "b"),
    "empty name": ("", "b"),
    "newline in value": ("a", "b\r\nc: d"),
    "space around value": ("a", "b "),
    "connection": ("connection", "close"),
    "te": ("te", "gzip"),
}


@pytest.mark.parametrize("case", BAD_TRAILERS)
async def test_malformed_trailers_end_only_their_own_stream(serve, case):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        head = client.request(1, "/echo", end=False)
        await client.send(head, data(1, b"x"), client.headers(1, [BAD_TRAILERS[case]]))
        await client.call(3)
    assert client.resets == {1: ErrorCodes.PROTOCOL_ERROR}
    assert 1 not in client.status


@pytest.mark.parametrize("payload", [b"", b"\xff" * 7, b"\0\0\0\1u=1"])
async def test_every_extension_frame_is_ignored(serve, payload):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/echo", end=False))
        for stream_id in (0, 1, 99):
            await client.send(*[raw_frame(n, stream_id, payload, 0xFF) for n in range(10, 256)])
        await client.send(data(1, b"in flight", end=True))
        await client.until(lambda: 1 in client.ended)
    assert (client.bodies[1], client.resets, client.goaways) == (b"in flight", {}, [])


@pytest.mark.parametrize(
    "first", [PingFrame(), SettingsFrame(flags=["ACK"]), raw_frame(0x77, 0), PriorityFrame(1)]
)
async def test_the_first_frame_must_be_the_clients_settings(serve, first):
    async with serve() as rig:
        client = RawClient(await rig.tls("h2"))
        await client.send(PREFACE, first, SettingsFrame(), client.request(1, "/echo"))
        await client.until(lambda: client.goaways or client.status)
    assert [frame.error_code for frame in client.goaways] == [ErrorCodes.PROTOCOL_ERROR]
    assert rig.app.started == []


@pytest.mark.parametrize("count", [1, 3 * REMEMBERED_RESETS])
async def test_frames_that_cross_our_reset_are_dropped(serve, count):
    ids = range(1, 2 * count, 2)
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(*[client.headers(n, fields("relative"), end=False) for n in ids])
        for n in ids:
            await client.send(data(n, b"body"), client.headers(n, [("sum", "1")]))
        await client.call(2 * count + 1)
    assert [(f.stream_id, f.error_code) for f in client.of(RstStreamFrame)] == [
        (n, ErrorCodes.PROTOCOL_ERROR) for n in ids
    ]


def test_a_table_size_update_is_found_after_any_field_and_inside_none():
    rng, encoder = random.Random(0), hpack.Encoder()
    updates = [b"\x20", b"\x3e", b"\x3f\x00", b"\x3f\xe1\x1f"]
    names = [b":path", b"accept", b"user-agent", b" 0", b"?" * 200]
    short = [(b"%d" % n, b"") for n in range(100)]  # Enough to need indexes of two bytes.
    for _ in range(3000):
        parts = []
        for _ in range(rng.randint(1, 8)):
            field = rng.choice(short)
            if rng.random() < 0.02:
                field = rng.choice(names), rng.randbytes(rng.choice([1, 126, 127, 128, 20_000]))
            parts.append(encoder.encode([(*field, rng.random() < 0.2)], rng.random() < 0.5))
        leading = b"".join(rng.choices(updates, k=rng.randint(0, 2)))
        assert not has_late_size_update(leading + b"".join(parts))
        parts.insert(rng.randint(1, len(parts)), rng.choice(updates))
        assert has_late_size_update(leading + b"".join(parts))


async def test_expect_continue(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        expecting = fields("/echo", ("expect", "100-Continue"))
        await client.send(client.headers(1, expecting, end=False), client.headers(3, expecting))
        await client.until(lambda: 3 in client.ended)
        assert client.interim == [(1, 100)]  # Stream 3 has no body to wait for.
        await client.send(data(1, b"go on", end=True))
        await client.until(lambda: 1 in client.ended)
    assert (client.status[1], client.bodies[1]) == (200, b"go on")


async def test_a_client_that_sends_goaway_still_gets_its_answer(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/blob?size=3&gate=g"), GoAwayFrame())
        await client.round_trip()
        rig.app.gates["g"].set()
        await client.until(lambda: 1 in client.ended)
    assert client.bodies[1] == b"xxx"


async def test_data_beyond_the_window_resets_the_stream(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/echo?gate=never", end=False))
        await client.send(*[data(1, bytes(16_384))] * (STREAM_WINDOW // 16_384 + 1))
        await client.call(3)
    assert client.resets == {1: ErrorCodes.FLOW_CONTROL_ERROR}


def hpack_bomb(client):
    return [client.headers(1, fields("/echo", *[("a", "b" * 4000)] * 1000))]


FATAL = {
    "even stream": lambda client: [client.request(2, "/echo")],
    "data on an idle stream": lambda client: [data(1, b"x")],
    "reset of an idle stream": lambda client: [RstStreamFrame(1)],
    "push": lambda client: [PushPromiseFrame(1, 2, flags=["END_HEADERS"])],
    "stray continuation": lambda client: [ContinuationFrame(1, flags=["END_HEADERS"])],
    "bad index": lambda client: [HeadersFrame(1, b"\xff\x7f", flags=["END_HEADERS"])],
    "cut-off literal": lambda client: [HeadersFrame(1, b"\x00\x85", flags=["END_HEADERS"])],
    "decoder panic": lambda client: [HeadersFrame(1, b"\x00", flags=["END_HEADERS"])],
    "slow headers": lambda client: [
        HeadersFrame(n, b"\x20" * 30_000, flags=["END_HEADERS"]) for n in range(1, 61, 2)
    ],
    "huge table": lambda client: [HeadersFrame(1, b"\x3f\xff\xff\x7f\x82", flags=["END_HEADERS"])],
    "hpack bomb": hpack_bomb,
    "huge frame": lambda client: [b"\xff\xff\xff\x00\x00\x00\x00\x00\x01" + bytes(100_000)],
    "endless headers": lambda client: [HeadersFrame(1), *[ContinuationFrame(1, bytes(16_000))] * 9],
    "empty continuations": lambda client: [HeadersFrame(1), *[ContinuationFrame(1)] * 100],
    "window overflow": lambda client: [WindowUpdateFrame(0, 2**31 - 1)],
}


@pytest.mark.parametrize("case", FATAL)
async def test_a_broken_connection_is_told_so_and_disturbs_no_other(serve, case):
    async with serve() as rig:
        other, client = await RawClient.connect(rig), await RawClient.connect(rig)
        await client.send(*FATAL[case](client))
        await client.until_closed()
        await other.call(1)
    assert client.goaways[-1].error_code != ErrorCodes.NO_ERROR
    assert len(rig.app.started) == 1


FLOODS = {
    "rapid reset": lambda client, n: [client.request(n, "/echo"), RstStreamFrame(n, 8)],
    "provoked reset": lambda client, n: [client.headers(n, [("a", "b")])],
    "ping": lambda client, n: [PingFrame()],
    "settings": lambda client, n: [SettingsFrame()],
    "priority": lambda client, n: [PriorityFrame(n)],
    "window update": lambda client, n: [WindowUpdateFrame(1, 1)],
    "empty data": lambda client, n: [data(1, b"")],
    "tiny data": lambda client, n: [data(1, b"x")] * 10,
    "unknown type": lambda client, n: [b"\0\0\0\x77\0\0\0\0\0"],
    "priority update": lambda client, n: [raw_frame(0x10, 0, b"\0\0\0\1u=1")],
    "late trailers": lambda client, n: [client.headers(1, [], end=False)],
}


@pytest.mark.parametrize("case", FLOODS)
async def test_a_flood_ends_its_connection(serve, case):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        opening = client.request(1, "/echo?gate=never", end=False)
        flood = [f for n in range(3, 6 * FLOOD_BURST, 2) for f in FLOODS[case](client, n)]
        await client.send(opening, *flood)
        await client.until_closed()
        await rig.assert_serving()
    assert client.goaways[-1].error_code == ErrorCodes.ENHANCE_YOUR_CALM


async def test_an_update_for_every_frame_of_a_long_response_is_no_flood(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig, window=10)
        await client.send(client.request(1, f"/blob?size={20 * FLOOD_BURST}"))
        for received in range(10, 20 * FLOOD_BURST + 1, 10):
            await client.until(lambda size=received: len(client.bodies[1]) == size)
            await client.send(WindowUpdateFrame(0, 10), WindowUpdateFrame(1, 10))
        await client.call(3)


async def test_damaged_conversations_harm_nothing(serve):
    rng = random.Random(0)
    async with serve() as rig:
        for _ in range(150):
            client = await RawClient.connect(rig)
            frames = [
                *(client.request(1, "/echo", end=False), data(1, b"abc"), PingFrame()),
                *(client.request(3, "/blob?size=9"), WindowUpdateFrame(3, 9), data(1, b"", True)),
                *(SettingsFrame(settings={1: 0, 4: 5}), RstStreamFrame(3), PriorityFrame(5)),
            ]
            talk = bytearray(b"".join(frame.serialize() for frame in frames))
            for _ in range(rng.randint(1, 4)):
                talk[rng.randrange(len(talk))] = rng.choice([0, 1, 255, rng.randrange(256)])
            with contextlib.suppress(trio.BrokenResourceError):
                await client.send(bytes(talk))
                await client.stream.transport_stream.send_eof()
            await client.until_closed()
        await eventually(lambda: rig.server.open_connections == 0)
        await rig.assert_serving()
