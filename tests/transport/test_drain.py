"""A drain, or one connection's finish, loses no request that a client has sent."""

import socket

import pytest
import trio
from h2.errors import ErrorCodes
from hyperframe.frame import PingFrame

from tests.transport.raw import RawClient
from tests.transport.rig import eventually, read_to_end, read_until

GET = b"GET /blob?size=1 HTTP/1.1\r\nhost: gw\r\n\r\n"


def start_drain(rig):
    async def drain():
        await rig.server.drain()
        drained.set()

    drained = trio.Event()
    rig.tasks.start_soon(drain)
    return drained


async def test_a_call_in_flight_is_answered_and_no_new_client_is_taken(serve, http2):
    async def call():
        async with rig.client(http2) as client:
            responses.append(await client.post("/echo?gate=late", content=b"slow"))

    responses = []
    async with serve() as rig:
        rig.tasks.start_soon(call)
        await eventually(lambda: rig.app.started)
        drained = start_drain(rig)
        await eventually(lambda: rig.listeners[0].fileno() == -1)
        assert not drained.is_set()
        rig.app.gates["late"].set()
        await drained.wait()
        await eventually(lambda: responses)
    assert responses[0].content == b"slow"
    assert (rig.server.open_connections, len(rig.handler.ended)) == (0, 1)


async def test_a_request_that_crosses_the_first_goaway_is_answered(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.call(1)
        drained = start_drain(rig)
        await client.until(lambda: client.of(PingFrame))
        acknowledgement = PingFrame(0, client.of(PingFrame)[0].opaque_data, flags=["ACK"])
        await client.send(client.request(3, "/blob?size=1&gate=late"), acknowledgement)
        await client.until(lambda: len(client.goaways) == 2)
        await client.send(client.request(5, "/blob?size=1"))
        await client.until(lambda: client.resets)
        rig.app.gates["late"].set()
        await client.until_closed()
        await drained.wait()
    assert [(g.last_stream_id, g.error_code) for g in client.goaways] == [(2**31 - 1, 0), (3, 0)]
    assert client.status == {1: 200, 3: 200}
    assert client.resets == {5: ErrorCodes.REFUSED_STREAM}


async def test_a_client_that_is_never_quiet_is_still_told_to_go(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/blob?size=1&gate=late"))
        await eventually(lambda: rig.app.started)
        rig.handler.links[0].finish()
        stream_id = 1
        while not client.goaways:
            await client.call(stream_id := stream_id + 2)
        rig.app.gates["late"].set()
        await client.until_closed()
    assert client.ended == set(range(1, stream_id + 1, 2))


async def test_a_request_on_its_way_over_http1_is_answered(serve):
    async with serve() as rig:
        stream = await rig.tls()
        await stream.send_all(GET)
        await read_until(stream, b"x")
        rig.handler.links[0].finish()
        await stream.send_all(GET)
        assert (await read_to_end(stream)).endswith(b"connection: close\r\n\r\nx")


async def test_half_an_http1_head_is_waited_for(serve):
    async with serve() as rig:
        stream = await rig.tls()
        await stream.send_all(GET[:10])
        start_drain(rig)
        await trio.sleep(1.3)
        await stream.send_all(GET[10:])
        assert (await read_to_end(stream)).endswith(b"x")


async def test_a_client_still_in_the_listen_queue_is_answered(serve):
    async with serve(tls=False) as rig:
        await rig.assert_serving()
        queued = [socket.create_connection(("127.0.0.1", rig.port)) for _ in range(30)]
        for client in queued:
            client.sendall(GET)
        start_drain(rig)
        for client in queued:
            async with trio.SocketStream(trio.socket.from_stdlib_socket(client)) as stream:
                assert (await read_to_end(stream)).endswith(b"x")


async def test_finish_on_connecting_still_answers_the_first_request(serve, http2):
    async with serve() as rig, rig.client(http2) as client:
        rig.handler.connected = lambda link: link.finish()
        assert (await client.get("/refuse")).status_code == 413
        await eventually(lambda: rig.server.open_connections == 0)


@pytest.mark.parametrize("alpn", ["h2", "http/1.1"])
async def test_a_silent_client_does_not_hold_up_a_drain(serve, alpn):
    async with serve() as rig, await rig.tls(alpn):
        await eventually(lambda: rig.handler.links)
        await rig.server.drain()
        assert rig.server.open_connections == 0


async def test_cancelling_closes_everything_and_tells_the_app(serve):
    async with serve() as rig:
        stream = await rig.tls()
        await stream.send_all(GET.replace(b"?", b"?gate=never&"))
        await eventually(lambda: rig.app.started)
    # Trio unwinds the app's task and the connection's in either order.
    last_words = await read_to_end(stream)
    assert last_words.startswith(b"HTTP/1.1 500") if last_words else len(rig.app.hung_up) == 1
    assert (rig.server.open_connections, len(rig.handler.ended)) == (0, 1)


async def test_a_slow_client_gets_the_end_of_its_answer(serve):
    async with serve() as rig:
        client = await RawClient.connect(rig)
        await client.send(client.request(1, "/blob?size=400000"))
        await eventually(lambda: rig.app.returned)
        start_drain(rig)
        await trio.sleep(
            2.5
        )  # The server has closed its side, and a closed socket would now reset.
        await client.send(PingFrame())
        await client.until_closed()
    assert len(client.bodies[1]) == 400_000
