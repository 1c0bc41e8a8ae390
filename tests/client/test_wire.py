"""The HTTP that `connect` speaks in each protocol version, as the far end sees it."""

import json

from tests.client.stdio_client import initialize, legacy, modern, notice, reason_of
from tests.support.gateway import eventually

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {"listChanged": True}}}


def answer_initialize(fake_gateway, session):
    hello = fake_gateway.next()
    assert hello.json == initialize()
    assert "mcp-session-id" not in hello.headers
    hello.answer(HELLO, mcp_session_id=session)
    initialized = fake_gateway.next()
    assert initialized.json["method"] == "notifications/initialized"
    assert initialized.headers["mcp-session-id"] == session
    initialized.respond(202)


def start_session(fake_gateway, relay):
    """Returns the GET."""
    relay.send(initialize(), notice("initialized"))
    answer_initialize(fake_gateway, "first")
    assert relay.expect(id="hello")["result"] == HELLO
    return fake_gateway.next()


def test_a_session_is_named_in_each_request_and_deleted_at_the_end(fake_gateway, relay):
    get = start_session(fake_gateway, relay)
    get.respond(405)
    relay.send(legacy(1, "ping"))
    ping = fake_gateway.next()
    relay.process.stdin.close()
    ping.answer({})
    delete = fake_gateway.next()
    delete.respond(200)
    assert [each.headers[":method"] for each in (get, ping, delete)] == ["GET", "POST", "DELETE"]
    for each in (get, ping, delete):
        assert each.headers["mcp-session-id"] == "first"
        assert each.headers["mcp-protocol-version"] == "2025-06-18"
    assert [message["id"] for message in relay.finish()] == [1]


def test_a_lost_session_is_made_again_once_with_its_subscriptions(fake_gateway, relay):
    start_session(fake_gateway, relay).respond(405)
    relay.send(legacy(1, "resources/subscribe", uri="a://b"))
    fake_gateway.next().answer({})
    relay.expect(id=1)
    relay.send(legacy(2, "ping"), legacy(3, "ping"))
    for lost in (fake_gateway.next(), fake_gateway.next()):
        lost.respond(404)

    answer_initialize(fake_gateway, "second")
    subscribe = fake_gateway.next()
    assert subscribe.json["params"] == {"uri": "a://b"}
    subscribe.answer({})
    for again in (fake_gateway.next(), fake_gateway.next()):
        assert again.headers["mcp-session-id"] == "second"
        again.answer({})
    assert relay.expect(id=2)["result"] == relay.expect(id=3)["result"] == {}
    assert relay.passed_over == []


def test_the_get_stream_is_opened_again_and_the_client_told_to_look(fake_gateway, relay):
    first = start_session(fake_gateway, relay)
    first.stream(notice("message", data="one"))
    assert relay.receive()["params"]["data"] == "one"
    first.link.go_away(first.id)
    fake_gateway.next().stream(notice("message", data="two"))
    assert relay.receive()["method"] == "notifications/tools/list_changed"
    assert relay.receive()["params"]["data"] == "two"


def test_a_legacy_cancellation_is_posted(fake_gateway, relay):
    start_session(fake_gateway, relay).respond(405)
    relay.send(legacy(1, "tools/call", name="echo"))
    fake_gateway.next()
    relay.send(notice("cancelled", requestId=1))
    assert fake_gateway.next().json == notice("cancelled", requestId=1)


def test_a_modern_cancellation_only_closes_the_stream(fake_gateway, relay):
    relay.send(modern(1, "tools/call", name="echo"))
    call = fake_gateway.next()
    relay.send(notice("cancelled", requestId=1))
    eventually(lambda: call.was_reset)
    assert relay.finish() == []
    assert fake_gateway.requests.empty()


def test_an_answered_stream_is_not_reset(fake_gateway, relay):
    relay.send(modern(1, "tools/call", name="echo"))
    call = fake_gateway.next()
    call.stream({"jsonrpc": "2.0", "id": 1, "result": {}})
    call.write(b"", end=True)
    assert relay.finish() == [{"jsonrpc": "2.0", "id": 1, "result": {}}]
    eventually(lambda: call.link.closed)
    assert not call.was_reset


def test_bytes_pass_unchanged_and_a_refusal_gets_its_requests_id(fake_gateway, relay):
    line = b'{"id": 7, "method": "x", "params": {"n": 1.000000000000000000001, "n": "\\ud800"}}'
    relay.send(b"\xef\xbb\xbf" + line + b"\r\n", b"\n")
    seen = fake_gateway.next()
    assert seen.body == line
    error = {"code": -32700, "message": "No.", "data": {"reason": "bad_json"}}
    seen.respond(400, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}).encode())
    assert relay.receive() == {"jsonrpc": "2.0", "id": 7, "error": error}


def test_lines_that_are_no_requests_are_answered_here(fake_gateway, relay):
    relay.send(
        b"hello\n", b"[" * 100_000 + b"\n", b"5\n", b"[]\n", b'{"id": null, "method": "a"}\n'
    )
    assert [*map(reason_of, relay.finish())] == 2 * ["bad_json"] + 3 * ["bad_request"]
    assert fake_gateway.requests.empty()
