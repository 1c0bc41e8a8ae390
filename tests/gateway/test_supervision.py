"""Backends that are missing, slow, noisy or dead harm only themselves."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.helpers import gone, in_flight, pid_of
from tests.support.gateway import LEGACY, eventually, host_pid


def test_each_identity_has_one_child_and_a_shared_backend_one_for_all(gateway):
    shared = gateway.backend(prefix="s_", shared=True)
    gateway.start(backends={"b": gateway.backend(), "s": shared})
    alice, bob = gateway.client("alice"), gateway.client("bob", LEGACY)
    alice.call("remember", value="hers")
    assert (alice.call("remember").text, bob.call("remember").text) == ("hers", "nothing")
    again = {pid_of(gateway.connect(alice.identity, LEGACY)) for _ in range(50)}
    assert again == {pid_of(alice)}
    assert pid_of(alice, "s_inspect") == pid_of(bob, "s_inspect")
    assert alice.call("s_inspect").json["capabilities"] == {}


def test_callers_with_the_same_id_get_their_own_replies(gateway):
    gateway.start(backends={"b": gateway.backend(shared=True)})
    clients = [gateway.client(f"person{n}") for n in range(8)]

    def calls(client):
        return {client.call("echo", text=str(client.identity)).text for _ in range(20)}

    assert list(ThreadPoolExecutor(8).map(calls, clients)) == [{str(c.identity)} for c in clients]


@pytest.mark.parametrize("shared", [False, True])
def test_a_killed_childs_calls_end_and_the_next_one_works(gateway, shared):
    gateway.start(backends={"b": gateway.backend(shared=shared)})
    alice = gateway.client("alice")
    for _ in range(3):
        pid, helper = pid_of(alice), host_pid(alice.call("grandchild").json)
        waiting = in_flight(gateway, alice)
        os.kill(pid, signal.SIGKILL)
        assert waiting.result(10).reason == "outcome_unknown"
        assert "echo" in alice.tools()
        assert pid_of(alice) != pid
        eventually(lambda helper=helper: gone(helper))
    assert [call["params"]["name"] for call in gateway.received()].count("sleep") == 3


def test_good_tools_are_served_beside_bad_backends(gateway):
    backends = {
        "missing": {"command": ["no-such-program"], "prefix": "m_"},
        "silent": {"command": ["sleep", "600"], "prefix": "s_"},
        "quitter": {"command": ["sh", "-c", "echo goodbye >&2"], "prefix": "q_"},
        "slow": gateway.backend("--tools", "late", "--delay", "8", "--modern", shared=True),
        "good": gateway.backend("--tools", "echo"),
    }
    gateway.start(backends=backends)
    alice = gateway.client("alice")
    assert "echo" in alice.tools()
    assert alice.call("m_thing").reason == "backend_unavailable"
    assert gateway.client("bob", tools=["echo"]).call("m_thing").reason == "tool_not_allowed"
    eventually(lambda: alice.tools() == ["late", "echo"])
    assert "quitter failed: it exited with code 0" in gateway.log
    assert "goodbye" in gateway.log
    assert gateway.log.count("quitter failed") < 10


@pytest.mark.parametrize("quirk", ["silence", "die"])
def test_an_old_server_that_takes_the_probe_badly_still_starts(gateway, quirk):
    gateway.start(backends={"b": gateway.backend("--on-probe", quirk)})
    alice = gateway.client("alice")
    eventually(alice.tools)
    assert alice.call("echo", text="hi").text == "hi"


def test_the_catalog_is_saved_and_a_session_survives_a_restart(gateway):
    gateway.start(backends={"b": gateway.backend("--delay", "1")})
    before = gateway.client("alice", LEGACY)
    tools = eventually(before.tools)
    gateway.stop()
    after = gateway.start().connect(before.identity, LEGACY)
    after.headers = before.headers
    assert after.tools() == tools
    assert "for alice" not in gateway.log


def test_noise_is_skipped_and_does_not_flood_the_log(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice")
    noises = ["Server ready\n", "\x00\xff\xfe", "\n\r\n", "[1,2]\n", '{"id":99,"result":{}}\n']
    for noise in [*noises, '{"jsonrpc":"2.0","id":"x","method":"what"}\n', "x\n" * 20_000]:
        assert alice.call("raw", before=noise).text == "after"
    assert alice.call("raw", stderr=2**18).text == "after"
    assert "Server ready" in gateway.log
    assert len(gateway.log.splitlines()) < 400


@pytest.mark.parametrize(
    "line",
    [
        '{"jsonrpc":"2.0","id":$ID,"result":{"value":NaN}}',
        '{"jsonrpc":"2.0","id":$ID,"result":5}',
        '{"jsonrpc":"2.0","id":$ID,"result":{"_meta":5}}',
        '{"jsonrpc":"2.0","id":$ID,"error":"bad"}',
        '{"jsonrpc":"2.0","id":$ID}',
        '{"result":{"cut off,"jsonrpc":"2.0","id":$ID}',
        '{"jsonrpc":"2.0","id":$ID,"result":{"resultType":"task"}}',
        '{"jsonrpc":"2.0","id":$ID,"result":{"a":' + "[" * 50_000 + "}",
    ],
    ids=lambda line: line[:60],
)
def test_an_unusable_reply_ends_its_call_at_once(gateway, line):
    gateway.start(backends={"b": gateway.backend(shared=True)})
    alice = gateway.client("alice")
    assert alice.call("raw", instead=line + "\n").reason == "outcome_unknown"
    assert alice.call("echo", text="next").text == "next"


def test_large_results_arrive_whole_up_to_the_limit(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"reply_size": "41MiB"})
    alice = gateway.client("alice", http2=False)
    for size in (100 * 2**10, 2 * 2**20, 40 * 2**20):
        assert len(alice.call("blob", size=size).text) == size
    assert alice.call("blob", size=42 * 2**20).reason == "reply_too_large"
    assert alice.call("echo", text="next").text == "next"


def test_a_child_that_stops_answering_is_replaced(gateway):
    gateway.start(backends={"b": gateway.backend(timeout="1s")}, limits={"liveness": "3s"})
    alice = gateway.client("alice")
    pid = pid_of(alice)
    assert alice.call("wedge").reason == "outcome_unknown"
    eventually(lambda: gone(pid))
    assert pid_of(alice) != pid


def test_an_idle_child_stops_even_if_it_will_not_go(gateway):
    gateway.start(backends={"b": gateway.backend("--stubborn")}, limits={"idle_child": "1s"})
    alice = gateway.client("alice")
    pid = pid_of(alice)
    assert alice.call("sleep", seconds=2).text == "slept"
    eventually(lambda: gone(pid))
    assert pid_of(alice) != pid


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_gateway(gateway, how):
    gateway.start(backends={"b": gateway.backend("--stubborn")})
    alice = gateway.client("alice")
    pids = [pid_of(alice), host_pid(alice.call("grandchild").json)]
    gateway.stop(how)
    eventually(lambda: all(map(gone, pids)))


def test_a_reload_while_a_call_sits_out_a_back_off_leaves_one_child(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice")
    for _ in range(3):  # Each death doubles the pause, up to a second here.
        assert alice.call("die").reason == "outcome_unknown"
    waiting = alice.in_background(pid_of)
    assert gateway.reload()
    assert waiting.result(30) == pid_of(alice)
