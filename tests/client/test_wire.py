"""The HTTP that `connect` speaks in each protocol version, as the far end sees it."""

import json

from tests.client.stdio_client import initialize, legacy, modern, notice, reason_of
from tests.support.gateway import eventually

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {"listChanged": True}}}


def answer_initialize(puppet, session):
    hello = puppet.next()
    assert hello.json == initialize()
    assert "mcp-session-id" not in hello.headers
    hello.answer(HELLO, mcp_session_id=session)
    initialized = puppet.next()
    assert initialized.json["method"] == "notifications/initialized"
    assert initialized.headers["mcp-session-id"] == session
    initialized.respond(202)


def start_session(puppet, relay):
    """Returns the GET."""
    relay.send(initialize(), notice("initialized"))
    answer_initialize(puppet, "first")
    assert relay.expect(id="hello")["result"] == HELLO
    return puppet.next()


def test_a_session_is_named_in_each_request_and_deleted_at_the_end(puppet, relay):
    get = start_session(puppet, relay)
    get.respond(405)
    relay.send(legacy(1, "ping"))
    ping = puppet.next()
    relay.process.stdin.close()
    ping.answer({})
    delete = puppet.next()
    delete.respond(200)
    assert [each.headers[":method"] for each in (get, ping, delete)] == ["GET", "POST", "DELETE"]
    for each in (get, ping, delete):
        assert each.headers["mcp-session-id"] == "first"
        assert each.headers["mcp-protocol-version"] == "2025-06-18"
    assert [message["id"] for message in relay.finish()] == [1]


def test_a_lost_session_is_made_again_once_with_its_subscriptions(puppet, relay):
    start_session(puppet, relay).respond(405)
    relay.send(legacy(1, "resources/subscribe", uri="a://b"))
    puppet.next().answer({})
    relay.expect(id=1)
    relay.send(legacy(2, "ping"), legacy(3, "ping"))
    for lost in (puppet.next(), puppet.next()):
        lost.respond(404)

    answer_initialize(puppet, "second")
    subscribe = puppet.next()
    assert subscribe.json["params"] == {"uri": "a://b"}
    subscribe.answer({})
    for again in (puppet.next(), puppet.next()):
        assert again.headers["mcp-session-id"] == "second"
        again.answer({})
    assert relay.expect(id=2)["result"] == relay.expect(id=3)["result"] == {}
    assert relay.passed_over == []


def test_the_get_stream_is_opened_again_and_the_client_told_to_look(puppet, relay):
    first = start_session(puppet, relay)
    first.stream(notice("message", data="one"))
    assert relay.receive()["params"]["data"] == "one"
    first.link.go_away(first.id)
    puppet.next().stream(notice("message", data="two"))
    assert relay.receive()["method"] == "notifications/tools/list_changed"
    assert relay.receive()["params"]["data"] == "two"


def test_a_legacy_cancellation_is_posted(puppet, relay):
    start_session(puppet, relay).respond(405)
    relay.send(legacy(1, "tools/call", name="echo"))
    puppet.next()
    relay.send(notice("cancelled", requestId=1))
    assert puppet.next().json == notice("cancelled", requestId=1)


def test_a_modern_cancellation_only_closes_the_stream(puppet, relay):
    relay.send(modern(1, "tools/call", name="echo"))
    call = puppet.next()
    relay.send(notice("cancelled", requestId=1))
    eventually(lambda: call.was_reset)
    assert relay.finish() == []
    assert puppet.requests.empty()


def test_an_answered_stream_is_not_reset(puppet, relay):
    relay.send(modern(1, "tools/call", name="echo"))
    call = puppet.next()
    call.stream({"jsonrpc": "2.0", "id": 1, "result": {}})
    call.write(b"", end=True)
    assert relay.finish() == [{"jsonrpc": "2.0", "id": 1, "result": {}}]
    eventually(lambda: call.link.closed)
    assert not call.was_reset


def test_bytes_pass_unchanged_and_a_refusal_gets_its_requests_id(puppet, relay):
    line = b'{"id": 7, "method": "x", "params": {"n": 1.000000000000000000001, "n": "\\ud800"}}'
    relay.send(b"\xef\xbb\xbf" + line + b"\r\n", b"\n")
    seen = puppet.next()
    assert seen.body == line
    error = {"code": -32700, "message": "No.", "data": {"reason": "bad_json"}}
    seen.respond(400, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}).encode())
    assert relay.receive() == {"jsonrpc": "2.0", "id": 7, "error": error}


def test_lines_that_are_no_requests_are_answered_here(puppet, relay):
    relay.send(
        b"hello\n", b"[" * 100_000 + b"\n", b"5\n", b"[]\n", b'{"id": null, "method": "a"}\n'
    )
    assert [*map(reason_of, relay.finish())] == 2 * ["bad_json"] + 3 * ["bad_request"]
    assert puppet.requests.empty()
