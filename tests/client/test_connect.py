"""`mtlsgw connect` in front of a real gateway."""

import json
import signal
import subprocess
import sys
import time

import pytest
from mcp import Client, StdioServerParameters

from tests.client.stdio_client import (
    MTLSGW,
    enrol,
    initialize,
    legacy,
    modern,
    notice,
    reason_of,
    text_of,
)
from tests.support.gateway import eventually


@pytest.fixture(params=[modern, legacy])
def make_request(request):
    return request.param


@pytest.fixture
def start(connect, make_request):
    def start(identity, **capabilities):
        relay = connect("--identity", identity)
        if make_request is legacy:
            relay.shake_hands(**capabilities)
        return relay

    return start


@pytest.fixture
def call(make_request):
    def call(id, tool, _meta=None, **arguments):
        meta = {"_meta": _meta} if _meta else {}
        return make_request(id, "tools/call", name=tool, arguments=arguments, **meta)

    return call


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client(running, mode):
    identity = enrol(running, "sdk", tools=["echo"])
    arguments = ["-m", "mtlsgw", "connect", "--identity", str(identity)]
    server = StdioServerParameters(command=sys.executable, args=arguments)
    async with Client(server, mode=mode) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["echo"]
        result = await client.call_tool("echo", {"text": "hi", "region": "é"})
        assert result.content[0].text == "hi"


def test_a_slow_call_holds_up_no_other_and_can_be_cancelled(running, start, call, make_request):
    relay = start(enrol(running, f"slow-{make_request.__name__}"))
    calls, cancels = len(running.received()), len(running.received("b", "notifications/cancelled"))
    relay.send(call("slow", "sleep", seconds=600))
    eventually(lambda: len(running.received()) > calls)
    relay.send(*(call(n, "echo", text=str(n)) for n in range(400)))
    assert [text_of(relay.expect(id=n)) for n in range(400)] == [str(n) for n in range(400)]

    relay.send(notice("cancelled", requestId="slow"))
    eventually(lambda: len(running.received("b", "notifications/cancelled")) > cancels)
    assert relay.finish() == []


def test_large_messages_both_ways(running, start, call):
    relay = start(enrol(running, "large"))
    assert text_of(relay.ask(call(1, "blob", size=40_000_000))) == "x" * 40_000_000
    assert text_of(relay.ask(call(2, "echo", text="y" * 5_000_000))) == "y" * 5_000_000
    assert reason_of(relay.ask(call(3, "echo", text="z" * 9_000_000))) == "too_large"
    assert text_of(relay.ask(call(4, "echo", text="still here"))) == "still here"


def test_progress_comes_before_the_answer(running, start, call):
    relay = start(enrol(running, "progress"))
    assert text_of(relay.ask(call(1, "progress", {"progressToken": "t"}))) == "done"
    assert [message["params"]["progress"] for message in relay.passed_over] == [0, 1]


def test_a_legacy_client_answers_a_server_request(running, connect):
    relay = connect("--identity", enrol(running, "asked"))
    relay.shake_hands(elicitation={})
    relay.send(legacy(1, "tools/call", name="ask"))
    question = relay.expect(method="elicitation/create")
    relay.send({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "decline"}})
    assert "decline" in text_of(relay.expect(id=1))


def test_piped_input_with_a_batch_is_answered_to_the_end(running, connect):
    relay = connect("--identity", enrol(running, "piped", tools=["echo"]))
    batch = [legacy(1, "tools/call", name="blob"), notice("other"), legacy(2, "ping")]
    relay.send(initialize("2025-03-26"), notice("initialized"), batch)
    hello, (refused, pong) = relay.finish()
    assert hello["result"]["protocolVersion"] == "2025-03-26"
    assert (reason_of(refused), pong["result"]) == ("tool_not_allowed", {})


def test_a_revoked_holder_is_told_and_goes_on_with_new_files(running, start, call, make_request):
    identity = enrol(running, name := f"lost-{make_request.__name__}")
    relay = start(identity)
    assert text_of(relay.ask(call(1, "echo", text="a"))) == "a"
    running.ca.revoke(name)
    assert reason_of(relay.ask(call(2, "echo"))) == "revoked"

    for file in enrol(running, f"{name}-again").iterdir():
        file.replace(identity / file.name)
    assert text_of(relay.ask(call(3, "echo", text="b"))) == "b"


def test_revocation_ends_a_listen(running, connect):
    relay = connect("--identity", enrol(running, "listener"))
    relay.send(modern(1, "subscriptions/listen", notifications={"toolsListChanged": True}))
    relay.expect(method="notifications/subscriptions/acknowledged")
    running.ca.revoke("listener")
    assert reason_of(relay.expect(id=1)) == "revoked"


def test_unusable_files_are_an_answer_and_no_exit(running, connect):
    identity = enrol(running, "careless")
    (identity / "key.pem").rename(identity / "elsewhere")
    relay = connect("--identity", identity)
    assert reason_of(relay.ask(initialize())) == "identity_unusable"
    (identity / "elsewhere").rename(identity / "key.pem")
    assert relay.ask(legacy(1, "tools/list"))["result"]["tools"]


def test_it_ends_when_its_client_stops_reading(running):
    command = [*MTLSGW, "connect", "--identity", enrol(running, "gone")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdout.close()
        process.stdin.write(json.dumps(initialize()).encode() + b"\n")
        assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_it_outlives_its_gateway(gateway, start, call):
    gateway.start(backends={"b": gateway.backend()})
    relay = start(enrol(gateway, "patient"))
    relay.send(call(1, "sleep", seconds=600))
    eventually(gateway.received)
    gateway.stop(signal.SIGKILL)
    assert reason_of(relay.expect(id=1)) == "outcome_unknown"
    assert reason_of(relay.ask(call(2, "echo"))) == "unreachable"

    gateway.start(**gateway.settings | {"listen": f"127.0.0.1:{gateway.port}"})
    assert text_of(relay.ask(call(3, "echo", text="back"))) == "back"
    assert len(gateway.received()) == 2


def test_an_outsize_header_fails_only_its_own_call(running, connect):
    relay = connect("--identity", enrol(running, "wordy"))
    relay.ask(modern(1, "tools/list"))
    relay.send(modern(2, "tools/call", name="sleep", arguments={"seconds": 0.5}))
    outsize = modern(3, "tools/call", name="echo", arguments={"region": "r" * 200_000})
    assert reason_of(relay.ask(outsize)) == "too_large"
    assert text_of(relay.expect(id=2)) == "slept"


def test_an_interrupt_shows_no_traceback(running, connect):
    relay = connect("--identity", enrol(running, "hasty"))
    relay.shake_hands()
    relay.process.send_signal(signal.SIGINT)
    assert relay.process.wait(30) == 1
    assert relay.log.strip() == "Aborted!"


def test_a_call_cancelled_at_once_is_not_left_running(gateway, start, call):
    gateway.start(backends={"b": gateway.backend()})
    relay = start(enrol(gateway, "fickle"))
    relay.ask(call("warm", "echo"))
    for n in range(20):
        relay.send(call(n, "sleep", seconds=600))
        time.sleep(n / 5000)
        relay.send(notice("cancelled", requestId=n))
    assert relay.finish() == []
    cancelled = "b", "notifications/cancelled"
    eventually(lambda: len(gateway.received(*cancelled)) == len(gateway.received()) - 1)
