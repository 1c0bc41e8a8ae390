"""What provably never ran is sent again, and nothing else is."""

import pytest
import trio
from h2.errors import ErrorCodes

from mtlsgw.client import http2, pool
from mtlsgw.client.failures import Failure
from mtlsgw.client.session import open_session
from mtlsgw.client.target import Target
from tests.client.stdio_client import modern, reason_of
from tests.support.gateway import eventually


def call(id):
    return modern(id, "tools/call", name="echo", arguments={})


def test_goaway_moves_later_calls_while_accepted_ones_finish(fake_gateway, relay):
    relay.send(call("accepted"))
    accepted = fake_gateway.next()
    relay.send(call("late"))
    late = fake_gateway.next()
    accepted.link.go_away(last_stream_id=accepted.id)

    again = fake_gateway.next()
    assert (again.body, again.link is late.link) == (late.body, False)
    again.answer({"from": "new"})
    assert relay.expect(id="late")["result"] == {"from": "new"}
    accepted.answer({"from": "old"})
    assert relay.expect(id="accepted")["result"] == {"from": "old"}
    eventually(lambda: accepted.link.closed)
    assert relay.finish() == []


def test_a_refused_stream_goes_to_a_new_connection(fake_gateway, relay):
    relay.send(call(1))
    refused = fake_gateway.next()
    refused.reset(ErrorCodes.REFUSED_STREAM)
    again = fake_gateway.next()
    again.answer({})
    assert again.link is not refused.link
    assert relay.expect(id=1)["result"] == {}


def test_connections_that_close_unmade_are_tried_again(fake_gateway, connect):
    fake_gateway.drop_next = 3
    relay = connect("--identity", fake_gateway.identity)
    relay.send(call(1))
    fake_gateway.next().answer({})
    assert relay.expect(id=1)["result"] == {}


@pytest.mark.parametrize(
    "mishap",
    [
        lambda seen: seen.link.drop(),
        lambda seen: seen.reset(ErrorCodes.INTERNAL_ERROR),
        lambda seen: (seen.link.go_away(seen.id), seen.link.drop()),
        lambda seen: (seen.stream(), seen.reset(ErrorCodes.REFUSED_STREAM)),
        lambda seen: (seen.stream(), seen.write(b"", end=True)),
        lambda seen: seen.respond(200, b'{"jsonrpc": "2.0", "id"'),
        lambda seen: seen.respond(502, b"<h1>Bad gateway</h1>"),
    ],
    ids=["dropped", "reset", "accepted", "refused-late", "no-answer", "cut-short", "502"],
)
def test_a_call_that_may_have_run_is_never_sent_twice(fake_gateway, relay, mishap):
    relay.send(call("once"))
    mishap(fake_gateway.next())
    answer = relay.expect(id="once")
    assert (reason_of(answer), answer["result"]["isError"]) == ("outcome_unknown", True)

    relay.send(call("next"))
    following = fake_gateway.next()
    following.answer({})
    assert following.json["id"] == "next"
    assert relay.expect(id="next")["result"] == {}


async def test_a_gateway_that_falls_silent_is_given_up(fake_gateway, monkeypatch):
    monkeypatch.setattr(http2, "PING_SECONDS", 0.5)
    fake_gateway.mute = True
    with pytest.raises(Failure, match="fell silent") as caught:
        async with open_session(Target.of(fake_gateway.identity)) as session:
            await session.call("echo", {})
    assert caught.value.reason == "outcome_unknown"
    assert fake_gateway.requests.qsize() == 1


async def test_a_handshake_that_never_ends_is_given_up(fake_gateway, monkeypatch):
    monkeypatch.setattr(pool, "CONNECT_SECONDS", 0.2)
    (deaf,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    target = Target.of(fake_gateway.identity, f"127.0.0.1:{deaf.socket.getsockname()[1]}")
    async with deaf, open_session(target) as session:
        with pytest.raises(Failure, match="unreachable: no answer within"):
            await session.tools()
