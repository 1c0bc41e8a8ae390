"""Reloading, stopping, watching and checking."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from pki.grant import Role
from tests.gateway.helpers import gone, in_flight, pid_of
from tests.support.gateway import LEGACY, PATIENCE, eventually, free_port


def test_a_reload_restarts_only_what_changed(gateway):
    backends = {name: gateway.backend(prefix=f"{name}_") for name in "abc"}
    gateway.start(backends=backends)
    alice = gateway.client("alice")
    a, b, c = (pid_of(alice, f"{name}_inspect") for name in "abc")
    assert gateway.reload()
    rule = {"echo": {"arguments": {"text": {"const": "yes"}}}}
    changed = gateway.backend(prefix="b_", env={"NEW": "1"})
    with alice.listening(toolsListChanged=True) as notifications:
        assert gateway.reload(backends={"a": backends["a"] | {"tools": rule}, "b": changed})
        assert notifications.get(timeout=PATIENCE)["method"] == "notifications/tools/list_changed"
    assert alice.call("a_echo", text="no").reason == "argument_not_allowed"
    assert alice.call("b_inspect").json["env"]["NEW"] == "1"
    assert alice.call("c_echo").reason == "tool_not_allowed"
    eventually(lambda: gone(b) and gone(c))
    assert pid_of(alice, "a_inspect") == a


def test_a_bad_file_leaves_the_old_one_in_force_and_shows(gateway):
    gateway.start(backends={"b": gateway.backend()})
    admin = gateway.client("admin", tools=["echo"], roles=Role.ADMIN)
    good = gateway.config.read_text()
    gateway.config.write_text(good + "limts: {}\n")
    assert not gateway.reload()
    assert admin.call("echo", text="hi").text == "hi"
    assert "limits" in gateway.run("status", identity=admin.identity).stdout
    gateway.config.write_text(good)
    assert gateway.reload()
    status = json.loads(gateway.run("status", "--json", identity=admin.identity).stdout)
    assert status["reload"]["error"] is None


def test_a_hundred_reloads_under_load_fail_no_call(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"rate": "100000/s"})
    done = threading.Event()

    def load(client):
        texts = []
        while not done.is_set():
            texts.append(client.call("echo", text="hi").text)
        return set(texts)

    loads = [ThreadPoolExecutor().submit(load, gateway.client(name)) for name in ("alice", "bob")]
    try:
        for n in range(100):
            assert gateway.reload(backends={"b": gateway.backend(env={"N": str(n // 20)})})
    finally:
        done.set()
    assert [each.result() for each in loads] == [{"hi"}, {"hi"}]


def test_a_stop_lets_calls_finish_for_a_while_and_ends_streams(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"drain": "4s"})
    alice, legacy = gateway.client("alice", http2=False), gateway.client("bob", LEGACY)
    alice.call("echo")
    with legacy.listening() as notifications:
        short, long = in_flight(gateway, alice, 1), in_flight(gateway, alice)
        assert gateway.stop() == 0
        assert notifications.get(timeout=PATIENCE) is None
    assert (short.result().text, long.result().reason) == ("slept", "outcome_unknown")


def test_after_a_kill_the_gateway_restarts_and_the_chain_verifies(gateway):
    gateway.start(backends={"b": gateway.backend()})
    in_flight(gateway, gateway.client("alice"))
    gateway.stop(signal.SIGKILL)
    assert gateway.start().client("bob").call("echo", text="hi").text == "hi"
    assert gateway.audit(identity="alice", tool="sleep", decision="allowed")
    assert gateway.run("audit", "verify").returncode == 0
    assert "another" in gateway.run("serve").stderr


def test_restart_replaces_children_and_lets_their_calls_finish(gateway):
    gateway.start(backends={"b": gateway.backend()})
    admin = gateway.client("admin", tools=["*/*"], roles=Role.ADMIN)
    pid, waiting = pid_of(admin), in_flight(gateway, admin, 3)
    assert gateway.run("restart", "b", identity=admin.identity).returncode == 0
    assert pid_of(admin) != pid
    assert waiting.result().text == "slept"
    assert "there are: b" in gateway.run("restart", "x", identity=admin.identity).stderr


def test_each_person_logs_in_with_a_token_of_their_own(gateway):
    gateway.start(backends={"b": gateway.backend(env={"TOKEN": "{{user-secret:token}}"})})
    alice, bob = gateway.client("alice"), gateway.client("bob")
    assert "echo" in alice.tools()
    assert "mtlsgw login b" in alice.call("echo").text
    done = gateway.run("login", "b", identity=alice.identity, input="alices-token\r\n")
    assert (done.returncode, done.stderr) == (0, "")
    word = gateway.run("login", "b", identity=gateway.issue("carol", tools=["*/*"]), input="sesame")
    assert "scrubbed only where it is labelled" in word.stderr and "sesame" not in word.stderr
    assert "alices-token" not in alice.call("inspect").json["env"]["TOKEN"]
    assert bob.call("echo").reason == "login_required"
    assert gateway.run("login", "b", "--forget", identity=alice.identity).returncode == 0
    assert alice.call("echo").reason == "login_required"
    assert "alices-token" not in gateway.log + json.dumps(gateway.audit())


def test_the_api_is_closed_to_web_pages(gateway):
    admin = gateway.start().client("admin", roles=Role.ADMIN)
    order = {"json": {"name": "alice"}, "headers": {"origin": "https://evil.example"}}
    assert admin.http.post("/api/v1/block", **order).status_code == 403
    assert admin.http.post("/api/v1/block", content=b'{"name":"alice"}').status_code == 415
    assert admin.http.get("/api/v1/blocks").json() == []


def test_the_monitor_counts_calls_and_names_no_caller(gateway):
    address = f"127.0.0.1:{free_port()}"
    gateway.start(backends={"b": gateway.backend()}, monitor=address)
    alice = gateway.client("alice", tools=["echo"])
    for tool in ("echo", "echo", "invented", "also-invented"):
        alice.call(tool)
    health, ready, page = (
        httpx2.get(f"http://{address}/{p}") for p in ("healthz", "readyz", "metrics")
    )
    assert (health.status_code, ready.status_code) == (200, 200)
    assert "alice" not in page.text and "invented" not in page.text
    samples = {
        (sample.name, *filter(None, dict(sorted(sample.labels.items())).values())): sample.value
        for family in text_string_to_metric_families(page.text)
        for sample in family.samples
    }
    assert samples["mtlsgw_requests_total", "tools/call", "ok", "echo"] == 2
    assert samples["mtlsgw_requests_total", "tools/call", "refused", "tool_not_allowed"] == 2
    assert samples["mtlsgw_call_duration_seconds_count", "b"] == 2
    assert 170 < samples["mtlsgw_expiry_seconds", "crl", "Test CA"] / 86400 < 181


def test_systemd_hears_of_readiness_reloads_and_the_watchdog(gateway):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := f"\0{gateway.folder}"[:100])
        manager.settimeout(PATIENCE)
        gateway.start({"NOTIFY_SOCKET": "@" + address[1:], "WATCHDOG_USEC": "600000000"})
        gateway.reload()
        gateway.stop()
        heard = [manager.recv(4096).split(b"\n")[0] for _ in range(5)]
    assert heard == [b"WATCHDOG=1", b"READY=1", b"RELOADING=1", b"READY=1", b"STOPPING=1"]


def test_check_reports_every_problem_at_once(gateway):
    good = gateway.backend("--tools", "n" * 59, tools={"typo*": {"access": "read"}})
    gateway.configure(backends={"good": good})
    assert gateway.run("check").returncode == 0
    broken = {
        "missing": {"command": ["no-such"]},
        "quits": {"command": ["sh", "-c", "echo no >&2"]},
    }
    gateway.configure(
        backends={"good": good, **broken}, tls={"cert": "server/cert.pem", "key": "lost.pem"}
    )
    done = gateway.run("check", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["backends"]) == (1, {"good": 1})
    for words in ("lost.pem", "no-such", "stderr: no"):
        assert sum(words in error for error in found["errors"]) == 1
    for words in ("n" * 59, "matches no tool"):
        assert any(words in warning for warning in found["warnings"])
