"""What an app and an ordinary client see, over both versions of HTTP."""

import hashlib
import random
import time

import httpx2
import pytest
import trio
import trio.testing
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from tests.transport.rig import eventually, reply


@pytest.mark.parametrize("size", [0, 1, 16_384, 16_385, 200_000, 262_144, 3_000_001])
async def test_a_body_of_any_size_comes_back_whole(serve, http2, size):
    body = random.Random(size).randbytes(size)
    async with serve() as rig, rig.client(http2) as client:
        for _ in range(2):
            response = await client.post("/echo", content=body)
            assert response.content == body
        assert response.http_version == ("HTTP/2" if http2 else "HTTP/1.1")
        assert len(rig.handler.links) == 1
        assert rig.app.hung_up == []


async def test_the_scope_describes_the_request(serve, http2):
    async with serve() as rig, rig.client(http2) as client:
        await client.get("/echo/caf%C3%A9?a=%20", headers={"X-Mixed": "Case"})
        (scope,) = rig.app.started
    assert (scope["method"], scope["scheme"], scope["path"]) == ("GET", "https", "/echo/café")
    assert (scope["raw_path"], scope["query_string"]) == (b"/echo/caf%C3%A9", b"a=%20")
    assert {(b"x-mixed", b"Case"), (b"host", b"127.0.0.1:%d" % rig.port)} <= set(scope["headers"])
    assert (scope["client"][0], scope["server"]) == ("127.0.0.1", ("127.0.0.1", rig.port))


async def test_each_connection_has_its_own_peer_and_each_request_its_own_state(serve, http2):
    async with serve() as rig:
        async with rig.client(http2) as one, rig.client(http2) as other:
            for client in (one, other, one):
                await client.get("/echo")
        await eventually(lambda: len(rig.handler.ended) == 2 and rig.server.open_connections == 0)
    first, second, third = (scope["state"] for scope in rig.app.started)
    assert first["peer"] is third["peer"] is not second["peer"]
    assert first is not third


async def test_a_request_of_unknown_length(serve, http2):
    async def parts():
        for _ in range(100):
            yield b"0123456789" * 1000

    async with serve() as rig, rig.client(http2) as client:
        response = await client.post("/digest", content=parts())
    assert response.content == hashlib.sha256(b"0123456789" * 100_000).digest()


async def test_a_stream_opens_before_its_first_event(serve, http2):
    async with serve() as rig, rig.client(http2) as client:
        async with client.stream("GET", "/chunks?count=3&size=5&then=go") as response:
            rig.app.gates["go"].set()
            assert await response.aread() == b"x" * 15
        assert (await client.get("/chunks?count=2&size=400000")).content == b"x" * 800_000


@pytest.mark.parametrize("path", ["/blob?size=10", "/chunks?count=2&size=5"])
async def test_head_gets_no_body(serve, http2, path):
    async with serve() as rig, rig.client(http2) as client:
        assert (await client.head(path)).content == b""
        assert (await client.get(path)).content == b"x" * 10
        assert len(rig.handler.links) == 1


@pytest.mark.parametrize("size", [10, 20_000_000])
async def test_an_answer_before_the_body_is_read_arrives_and_keeps_the_connection(
    serve, http2, size
):
    async with serve() as rig, rig.client(http2) as client:
        assert (await client.post("/refuse", content=bytes(size))).status_code == 413
        assert (await client.post("/echo", content=b"next")).content == b"next"
        assert len(rig.handler.links) == 1


async def test_an_app_that_fails_gives_500(serve, http2, caplog):
    async with serve() as rig, rig.client(http2) as client:
        assert (await client.get("/crash")).status_code == 500
        assert (await client.get("/echo")).status_code == 200
    assert "before any response" in caplog.text


async def test_a_response_cut_short_does_not_look_whole(serve, http2):
    async with serve() as rig, rig.client(http2) as client:
        with pytest.raises(httpx2.RemoteProtocolError):
            await client.get("/chunks?count=1&size=5&crash=1")


async def test_a_header_value_cannot_add_a_header(serve, http2):
    async with serve() as rig, rig.client(http2) as client:
        response = await client.get("/header?value=a%0d%0aset-cookie:+b")
    assert response.status_code == 500
    assert "set-cookie" not in response.headers


async def test_a_response_has_the_current_date(serve, http2, monkeypatch):
    async with serve() as rig, rig.client(http2) as client:
        for now, path, second in [(0.9, "/echo", 0), (1, "/crash", 1), (2, "/chunks?count=0", 2)]:
            monkeypatch.setattr(time, "time", lambda now=now: 1_700_000_040 + now)
            dates = (await client.get(path)).headers.get_list("date")
            assert dates == [f"Tue, 14 Nov 2023 22:14:0{second} GMT"]


async def test_the_apps_own_date_is_kept(serve, http2):
    async with serve() as rig, rig.client(http2) as client:
        response = await client.get("/header?name=date&value=own")
    assert response.headers.get_list("date") == ["own"]


@pytest.mark.parametrize("name", ["connection", "keep-alive", "proxy-connection", "upgrade"])
async def test_the_app_cannot_set_a_hop_by_hop_header(serve, http2, name):
    async with serve() as rig, rig.client(http2) as client:
        response = await client.get(f"/header?name={name}&value=close")
    assert response.status_code == 200
    assert name not in response.headers


async def test_every_line_of_a_repeated_header_reaches_the_app(serve, http2):
    lines = [(b"accept", b"application/json"), (b"accept", b"text/event-stream")]
    async with serve() as rig, rig.client(http2) as client:
        await client.get("/echo", headers=lines)
    assert [line for line in rig.app.started[0]["headers"] if line[0] == b"accept"] == lines


async def test_a_hangup_is_told_once_and_the_app_runs_on(serve, http2):
    async with serve() as rig:
        async with rig.client(http2) as client, trio.open_nursery() as calls:
            calls.start_soon(client.get, "/echo?gate=late")
            await eventually(lambda: rig.app.started)
            calls.cancel_scope.cancel()
        await eventually(lambda: rig.app.hung_up)
        rig.app.gates["late"].set()
        await eventually(lambda: rig.app.returned)
    assert len(rig.app.hung_up) == 1
    assert rig.app.started[0]["hangup"].happened


async def test_a_small_request_never_yields(serve, http2):
    async def app(scope, receive, send):
        await trio.sleep(0.2)  # httpx sends the head and the body apart.
        with trio.testing.assert_no_checkpoints():
            messages.append(await receive())
            await reply(send, b"quick")
        messages.append(await receive())

    messages = []
    async with serve(app) as rig, rig.client(http2) as client:
        await client.post("/", content=b"small")
        await eventually(lambda: len(messages) == 2)
    assert messages == [
        {"type": "http.request", "body": b"small", "more_body": False},
        {"type": "http.disconnect"},
    ]


async def test_starlette_works(serve, http2):
    async def mirror(request):
        return JSONResponse({"got": await request.json(), "cookies": request.cookies})

    async def count(request):
        return StreamingResponse(iter([b"1", b"2", b"3"]))

    app = Starlette(routes=[Route("/mirror", mirror, methods=["POST"]), Route("/count", count)])
    async with serve(app) as rig, rig.client(http2) as client:
        response = await client.post("/mirror", json=[1], headers={"cookie": "a=1; b=2"})
        assert response.json() == {"got": [1], "cookies": {"a": "1", "b": "2"}}
        assert (await client.get("/count")).text == "123"
        assert (await client.get("/missing")).status_code == 404


@pytest.mark.parametrize(("path", "status"), [("/echo", b"200"), ("/refuse", b"413")])
async def test_curl(serve, http2, tmp_path, path, status):
    body = random.Random(0).randbytes(3_000_000)
    async with serve() as rig:
        upload = ("--data-binary", "@-", "--http2" if http2 else "--http1.1")
        report = ("-o", tmp_path / "out", "-w", "%{http_code} %{http_version}")
        printed = await rig.curl(path, *upload, *report, stdin=body)
    assert printed == status + (b" 2" if http2 else b" 1.1")
    assert (tmp_path / "out").read_bytes() == (body if path == "/echo" else b"too large")


async def test_plain_http_for_the_monitor(serve):
    async with serve(tls=False) as rig, rig.client(http2=False) as client:
        assert (await client.post("/echo", content=b"plain")).content == b"plain"
    assert rig.handler.links[0].certificate is None
    assert rig.app.started[0]["scheme"] == "http"
