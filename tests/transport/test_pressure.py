"""Back-pressure, fairness, timeouts and the cap on connections."""

import gc
import resource
import socket
import tracemalloc

import pytest
import trio
from h2.errors import ErrorCodes
from hyperframe.frame import SettingsFrame, WindowUpdateFrame

from mtlsgw.protocol.refusals import Reason
from tests.transport.raw import RawClient, data
from tests.transport.rig import eventually, read_to_end, read_until, reply

MB = 1_000_000
BRIEF = 0.2


async def settled(measure):
    """The value once it has stopped changing."""
    before = None
    while (now := measure()) != before or not now:
        before = now
        await trio.sleep(0.1)
    return now


async def ask(rig, http2, path):
    """Send a request, and read nothing."""
    if http2:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, path))
        return client.stream
    stream = await rig.tls()
    await stream.send_all(b"GET %b HTTP/1.1\r\nhost: gw\r\n\r\n" % path.encode())
    return stream


@pytest.mark.parametrize("size", [4_000, MB])
async def test_a_slow_reader_holds_the_app_back_and_loses_nothing(serve, http2, size):
    count = 40 * MB // size
    async with serve() as rig:
        stream = await ask(rig, http2, f"/chunks?count={count}&size={size}")
        assert await settled(lambda: len(rig.app.started) + rig.app.chunks_sent) < count / 2
        await rig.assert_serving()
        received = 0
        while received < 40 * MB:
            received += (await stream.receive_some(MB)).count(b"x")
        assert rig.app.hung_up == []


async def test_a_reader_that_stalls_is_hung_up_on(serve, http2):
    async with serve(stalled_client=BRIEF) as rig:
        stream = await ask(rig, http2, f"/blob?size={40 * MB}")
        await eventually(lambda: rig.app.returned and rig.server.open_connections == 0)
        assert len(rig.app.hung_up) == 1
        assert len(await read_to_end(stream)) < 40 * MB


async def test_a_closed_window_holds_back_its_own_stream_only(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig, window=100)
        await client.send(client.request(1, "/chunks?count=1000&size=100"))
        await client.call(3)
        assert (len(client.bodies[1]), rig.app.chunks_sent) == (100, 1)
        await client.send(WindowUpdateFrame(1, 50))
        await client.until(lambda: len(client.bodies[1]) == 150)
        await client.send(SettingsFrame(settings={SettingsFrame.INITIAL_WINDOW_SIZE: MB}))
        await client.until(lambda: 1 in client.ended)
    assert len(client.bodies[1]) == 100_000


@pytest.mark.parametrize(("path", "end"), [("/blob?size=1000", True), ("/echo", False)])
async def test_a_stalled_stream_is_reset_and_its_connection_goes_on(serve, path, end):
    async with serve(stalled_client=BRIEF) as rig:
        client = await RawClient.connect(rig, window=100)
        await client.send(client.request(1, path, end=end))
        await client.until(lambda: client.resets)
        await client.call(3)
    assert client.resets == {1: ErrorCodes.CANCEL}
    assert len(rig.app.hung_up) == 1


@pytest.mark.parametrize("rest", [b"", b"host: gw\r\ncontent-length: 5\r\n\r\nab"])
async def test_an_http1_request_that_stalls_is_hung_up_on(serve, rest):
    async with serve(stalled_client=BRIEF) as rig:
        stream = await rig.tls()
        await stream.send_all(b"POST /echo HTTP/1.1\r\n" + rest)
        assert b" 200 " not in await read_to_end(stream)


async def test_an_app_that_does_not_read_holds_the_client_back(serve, http2):
    sent = []

    async def parts():
        for _ in range(400):
            sent.append(None)
            yield bytes(100_000)

    async def upload():
        responses.append(await client.post("/digest?gate=late", content=parts()))

    responses = []
    async with serve() as rig, rig.client(http2) as client:
        rig.tasks.start_soon(upload)
        assert await settled(lambda: len(sent)) < 200
        rig.app.gates["late"].set()
        await eventually(lambda: responses)
    assert responses[0].status_code == 200


@pytest.mark.parametrize("pieces", [1, 10_000])
async def test_a_huge_response_gives_others_their_turns(serve, http2, pieces):
    turns, marks = [0], []

    async def count_turns():
        while True:
            turns[0] += 1
            await trio.lowlevel.checkpoint()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        marks.append(turns[0])
        for _ in range(pieces):
            body = bytes(40 * MB // pieces)
            await send({"type": "http.response.body", "body": body, "more_body": True})
        marks.append(turns[0])
        await send({"type": "http.response.body"})

    async with serve(app) as rig:
        rig.tasks.start_soon(count_turns)
        received = await rig.curl("/", "--http2" if http2 else "--http1.1")
    assert len(received) == 40 * MB
    assert marks[1] - marks[0] > 100


async def test_a_small_call_overtakes_a_huge_response_on_its_connection(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, f"/blob?size={40 * MB}"))
        await client.until(lambda: client.bodies[1])
        await client.send(client.request(3, "/echo", end=False), data(3, b"small", end=True))
        await client.until(lambda: 3 in client.ended)
    assert len(client.bodies[1]) < 20 * MB


async def test_an_idle_connection_gets_goaway_but_a_long_call_is_not_idle(serve):
    async with serve(idle_connection=BRIEF) as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/blob?size=1&gate=late"))
        await trio.sleep(3 * BRIEF)
        await client.round_trip()
        assert client.goaways == []
        rig.app.gates["late"].set()
        await client.until_closed()
    assert client.status == {1: 200}
    assert (client.goaways[-1].last_stream_id, client.goaways[-1].error_code) == (1, 0)


async def test_an_idle_http1_connection_is_closed(serve):
    async with serve(idle_connection=BRIEF) as rig:
        assert await read_to_end(await rig.tls()) == b""


async def test_an_idle_connection_keeps_nothing_of_its_last_call(serve, http2):
    async def app(scope, receive, send):
        while (await receive())["more_body"]:
            pass
        await reply(send, bytes(MB))

    async with serve(app) as rig, rig.client(http2) as client:
        await client.get("/")
        tracemalloc.start()
        try:
            await client.post("/", content=bytes(MB))
            gc.collect()
            ours = tracemalloc.Filter(True, "*/mtlsgw/transport/*")
            kept = tracemalloc.take_snapshot().filter_traces([ours]).statistics("lineno")
        finally:
            tracemalloc.stop()
    assert sum(line.size for line in kept) < 10_000, kept[0]


async def test_over_the_cap_a_client_is_rejected_until_there_is_room(serve):
    async with serve(total_connections=2) as rig:
        first, second = await RawClient.connect(rig), await RawClient.connect(rig)
        await eventually(lambda: len(rig.handler.links) == 2)
        with pytest.raises(trio.BrokenResourceError):
            await rig.tls()
        await first.call(1)
        await second.stream.aclose()
        await eventually(lambda: rig.server.open_connections == 1)
        await rig.assert_serving()
    assert [refusal.reason for _, refusal, _ in rig.handler.rejections] == [
        Reason.TOO_MANY_CONNECTIONS
    ]


async def test_silent_peers_cannot_fill_the_cap(serve):
    async with serve(total_connections=3) as rig:
        regular = await ask(rig, False, "/blob?size=1")
        await read_until(regular, b"x")
        unauthenticated = [await rig.tcp() for _ in range(10)]
        await rig.assert_serving()
        assert await read_to_end(unauthenticated[0]) == b""
        await regular.send_all(b"GET /blob?size=1 HTTP/1.1\r\nhost: gw\r\n\r\n")
        await read_until(regular, b"x")


async def test_running_out_of_descriptors_only_delays_a_client(serve, caplog):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with serve(tls=False) as rig:
        waiting = socket.create_connection(("127.0.0.1", rig.port))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            await eventually(lambda: "LimitNOFILE" in caplog.text)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        async with trio.SocketStream(trio.socket.from_stdlib_socket(waiting)) as stream:
            await stream.send_all(b"GET /blob?size=1 HTTP/1.1\r\nhost: gw\r\n\r\n")
            await read_until(stream, b"x")


async def test_a_refused_request_cannot_trickle_on_for_ever(serve):
    async with serve(stalled_client=5 * BRIEF) as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/refuse", end=False))
        while not client.resets:
            await client.send(data(1, b"x"))
            await client.round_trip()
            await trio.sleep(0.05)
    assert (client.status, client.resets) == ({1: 413}, {1: ErrorCodes.NO_ERROR})
