"""examples/agent.py, between a real gateway and an endpoint that follows a script."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.bridge.parts import ROOT
from tests.support.gateway import PATIENCE, assert_no_crash, eventually


def wants(*calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    made = [{"id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    return {"role": "assistant", "content": None, "tool_calls": made}


@pytest.fixture
def agent(gateway, api):
    gateway.start(backends={"b": gateway.backend()})
    identity = gateway.issue("alice", tools=["echo"])

    def run(*options, script=None):
        if script:
            turns = iter(script)
            api.answer = lambda seen: (200, {}, {"choices": [{"message": next(turns)}]})
        where = ["--url", gateway.url, "--endpoint", f"{api.url}/v1", "--identity", identity]
        command = [sys.executable, ROOT / "examples/agent.py", *where, "--model", "m", *options]
        env = os.environ | {"AGENT_API_KEY": "key"}
        done = subprocess.run([*command, "Say hi"], capture_output=True, text=True, env=env)
        assert_no_crash(done.stderr)
        return done

    return run


def test_the_model_picks_and_the_gateway_decides(agent, gateway, api):
    calls = [("echo", '{"text": "hi"}'), ("crash", "{}"), ("echo", "{"), ("echo", "[1]")]
    done = agent(script=[wants(*calls), {"role": "assistant", "content": "It said\x1b hi."}])
    assert (done.returncode, done.stdout) == (0, "It said hi.\n")
    first, second = api.seen
    assert (first.target, first.headers["authorization"]) == ("/v1/chat/completions", "Bearer key")
    assert [tool["function"]["name"] for tool in first.json["tools"]] == ["echo"]
    outcomes = {m["tool_call_id"]: m["content"] for m in second.json["messages"][2:]}
    assert outcomes["c0"] == "hi"
    assert outcomes["c1"].startswith("Error: ") and "crash" in outcomes["c1"]
    assert outcomes["c2"] == outcomes["c3"] == "Error: the arguments must be one JSON object."
    assert [message["params"]["name"] for message in gateway.received()] == ["echo"]
    assert gateway.audit(identity="alice", tool="crash", reason="tool_not_allowed")


def test_it_ends_with_a_cause(agent, gateway, api):
    done = agent("--turns", "2", script=[wants(("echo", '{"text": "again"}'))] * 2)
    assert done.returncode == 1 and "no answer after 2 turns" in done.stderr
    api.reply({"error": "model 'm' not found"}, 404)
    assert "not found" in agent().stderr
    api.reply(b"<html>")
    assert "<html>'; check --endpoint" in agent().stderr
    assert gateway.run("revoke", "alice", program="mtlsgw-ca").returncode == 0
    done = agent()
    assert done.returncode == 1 and "revoked" in done.stderr


def test_a_missing_file_is_named_and_ctrl_c_ends_it_quietly(gateway, api):
    identity, over = gateway.start().issue("alice", tools=["echo"]), threading.Event()
    api.answer = lambda seen: over.wait(PATIENCE) and None
    where = ["--url", gateway.url, "--endpoint", api.url, "--identity", identity]
    command = [sys.executable, ROOT / "examples/agent.py", *where, "--model", "m", "Say hi"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as running:
        eventually(lambda: api.seen)
        running.send_signal(signal.SIGINT)
        assert running.communicate(timeout=PATIENCE)[1] == b""
    over.set()
    (identity / "ca.pem").unlink()
    assert b"has no ca.pem" in subprocess.run(command, capture_output=True).stderr
