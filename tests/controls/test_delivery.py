"""An approved call runs only while it is wanted, and its result counts only once it is written."""

import json
import signal
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from pki.grant import Role
from tests.client.stdio_client import MTLSGW, enrol, initialize, legacy, notice
from tests.controls.scenario import HELD, KEY, held, replayed
from tests.support.gateway import LEGACY, MODERN, eventually, tls_context

READ_BACK = {"echo": HELD | {"read_back": {"tool": "sleep", "arguments": {"seconds": 2}}}}


@contextmanager
def unread_call(gateway, client, tool, **arguments):
    """Sends a call over HTTP/1.1, reads nothing, and hangs up at the end of the block."""
    message, routing = client.compose("tools/call", {"name": tool, "arguments": arguments})
    with unread(gateway, client, message, routing):
        yield


@contextmanager
def unread(gateway, client, message, routing):
    body = json.dumps(message).encode()
    headers = client.headers | routing | {"host": "localhost", "content-length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    plain = socket.create_connection(("127.0.0.1", gateway.port))
    with tls_context(client.identity).wrap_socket(plain, server_hostname="localhost") as tls:
        tls.sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\n".encode() + body)
        yield


def connections(gateway):
    return {each.raddr for each in psutil.Process(gateway.process.pid).net_connections()}


@contextmanager
def until_noticed(gateway):
    """After the block, waits until the gateway has closed the connections made in it."""
    before = connections(gateway)
    yield
    eventually(lambda: connections(gateway) <= before)


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_a_client_that_leaves_during_the_read_back_gets_the_result_later(
    gateway, scenario, version
):
    scenario.open(READ_BACK)
    alice = gateway.client("alice", version)
    id = scenario.approved(alice, "echo", text="once")
    with until_noticed(gateway), unread_call(gateway, alice, "echo", text="once"):
        eventually(lambda: scenario.runs("sleep"))
    again = alice.call("echo", text="once")
    assert again.text == "once" and replayed(again) and len(scenario.runs("echo")) == 1
    assert held(alice.call("echo", text="once")) != id


def test_a_gateway_killed_during_the_read_back_still_has_the_result(scenario):
    alice = scenario.open(READ_BACK)
    scenario.approved(alice, "echo", text="once")
    scenario.meanwhile(alice, "echo", text="once")
    eventually(lambda: scenario.runs("sleep"))
    again = scenario.crash().call("echo", text="once")
    assert again.text == "once" and replayed(again) and len(scenario.runs("echo")) == 1


def test_a_replay_that_is_not_written_does_not_count_either(gateway, scenario):
    alice = scenario.open(READ_BACK)
    scenario.approved(alice, "echo", text="once")
    for attempts in (1, 2):
        with until_noticed(gateway), unread_call(gateway, alice, "echo", text="once"):
            eventually(lambda: len(scenario.runs("sleep")) == attempts)  # noqa: B023
    assert replayed(alice.call("echo", text="once")) and len(scenario.runs("echo")) == 1


def test_a_result_that_the_client_never_took_is_not_delivered(gateway, scenario):
    alice = scenario.open({"blob": HELD}, idempotency={"result_size": "64MiB"})
    id = scenario.approved(alice, "blob", size=2**24)
    with until_noticed(gateway), unread_call(gateway, alice, "blob", size=2**24):
        eventually(lambda: scenario.show(id)["outcome"] == "ok")
    assert replayed(alice.call("blob", size=2**24)) and len(scenario.runs()) == 1


def test_the_same_call_right_after_its_result_is_always_a_new_one(scenario):
    alice = scenario.open({"echo": HELD})
    for _ in range(20):
        scenario.approved(alice, "echo")
        assert not replayed(alice.call("echo"))
    assert len(scenario.runs()) == 20


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_an_approval_after_the_client_has_left_waits_for_a_repeat(gateway, scenario, version):
    scenario.open({"echo": HELD}, wait="10m")
    alice = gateway.client("alice", version)
    assert alice.call("remember").reason is None and not scenario.pending()
    with until_noticed(gateway), unread_call(gateway, alice, "echo", text="late"):
        id = scenario.awaited()
    assert scenario.decide(id)["state"] == "approved"
    assert_never_used(scenario, id)
    gateway.start()
    answer = gateway.connect(alice.identity, version).call("echo", text="late")
    assert answer.text == "late" and not replayed(answer)


def test_a_batch_uses_no_approval_after_its_client_has_left(gateway, scenario):
    scenario.open({"echo": HELD})
    alice = gateway.client("alice", "2025-03-26")
    id = held(alice.call("echo"))
    calls = [{"name": "sleep", "arguments": {"seconds": 2}}, {"name": "echo", "arguments": {}}]
    batch = [alice.compose("tools/call", call)[0] for call in calls]
    with until_noticed(gateway), unread(gateway, alice, batch, {}):
        eventually(scenario.runs)
    scenario.decide(id)
    assert alice.call("sleep", seconds=2).text == "slept"  # So the batch's has ended too.
    assert_never_used(scenario, id)


def test_a_held_call_ends_with_its_session(gateway, scenario):
    scenario.open({"echo": HELD}, wait="10m")
    alice = gateway.client("alice", LEGACY)
    with unread_call(gateway, alice, "echo"):
        id = scenario.awaited()
        assert alice.http.delete("/mcp", headers=alice.headers).is_success
        scenario.decide(id)
        assert_never_used(scenario, id)


def test_a_new_holder_of_a_forgotten_name_gets_no_result_and_no_approval(gateway, scenario):
    alice, admin = scenario.open({"echo": HELD}), gateway.client("root", roles=Role.ADMIN)
    assert alice.call("remember", {KEY: "k"}, value="private").reason is None
    id = scenario.approved(alice, "echo")
    for act in ("block", "forget", "unblock"):
        assert admin.http.post(f"/api/v1/{act}", json={"name": "alice"}).is_success
    newcomer = gateway.client("alice")
    assert newcomer.call("remember", {KEY: "k"}, value="private").reason == "idempotency_conflict"
    assert held(newcomer.call("echo")) != id


def test_connect_gives_up_a_held_call_when_its_agent_has_gone(gateway, scenario):
    scenario.open({"echo": HELD}, wait="10m")
    command = [*MTLSGW, "connect", "--identity", enrol(gateway, "alice")]
    messages = initialize(), notice("initialized"), legacy(1, "tools/call", name="echo")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        relay.stdin.write("".join(f"{json.dumps(each)}\n" for each in messages).encode())
        relay.stdin.close()
        id = scenario.awaited()
        relay.stdout.close()
        try:
            assert relay.wait(30) == 0
        finally:
            relay.kill()
    scenario.decide(id)
    assert_never_used(scenario, id)


def assert_never_used(scenario, id):
    """A stop waits for running calls, so a call that was wrongly let go would show."""
    assert scenario.gateway.stop(signal.SIGTERM) == 0
    assert not scenario.runs("echo")
