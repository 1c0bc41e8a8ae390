"""The audit log of the real gateway."""

import json
import resource
import signal

import pytest

from tests.support.gateway import eventually


def test_the_log_survives_kill_9_and_verifies_against_the_logged_head(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice", tools=["echo"])
    assert alice.call("echo", text="hunter2").reason is None
    assert alice.call("die").reason == "tool_not_allowed"
    gateway.stop(signal.SIGKILL)
    gateway.start()
    gateway.stop()
    shown = gateway.run("audit", "show", "--identity", "alice", "--json").stdout
    allowed, refused = map(json.loads, shown.splitlines())
    assert (allowed["outcome"], refused["reason"]) == ("ok", "tool_not_allowed")
    assert "hunter2" not in shown
    archived = gateway.state / "audit" / "configs" / f"{allowed['config']}.yaml"
    assert archived.read_bytes() == gateway.config.read_bytes()
    head = [line for line in gateway.log.splitlines() if "audit head" in line][-1]
    verdict = gateway.run("audit", "verify", "--head", head)
    assert verdict.returncode == 0 and "follows a crash" in verdict.stdout


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_call_that_cannot_be_recorded_never_reaches_the_backend(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice", tools=["echo"])
    assert alice.call("echo", text="first").reason is None
    size = (gateway.state / "audit" / "audit.jsonl").stat().st_size
    before = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (size + 50, before[1]))
    assert alice.call("echo", text="unrecorded").reason == "audit_unavailable"
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, before)
    assert alice.call("echo", text="last").reason is None
    assert [m["params"]["arguments"]["text"] for m in gateway.received()] == ["first", "last"]
    eventually(lambda: gateway.audit(reason="audit_unavailable"))
    assert gateway.run("audit", "verify").returncode == 0
