"""How denials are told, by the real daemon. Children connect only to the test's own listener."""

import json
import socket
import sys

import msgspec
import pytest
import yaml

from mtlsgw.backends.stdio import StdioConnection
from mtlsgw.egress import denials
from mtlsgw.egress.denials import DenialLog
from mtlsgw.egress.messages import NetworkDenial
from mtlsgw.egress.names import LEADS_TO, NOT_LISTED
from mtlsgw.protocol.messages import Reply
from mtlsgw.sandbox import host, kernel
from mtlsgw.sandbox.advice import check_backend
from mtlsgw.settings.backend import Backend
from pki.grant import Role
from tests.sandbox.conftest import site  # noqa: F401
from tests.sandbox.site import DENIED, PROBE

# Answers each call with an error of the kind that it asks for, after trying its port.
FAILING = """
import json, os, socket, sys
for message in map(json.loads, sys.stdin):
    method, body = message.get("method"), {"error": {"code": -32601, "message": "no"}}
    if method == "initialize":
        info = {"name": "x", "version": "1"}
        body = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}},
                           "serverInfo": info}}
    elif method == "tools/list":
        body = {"result": {"tools": [{"name": "get", "inputSchema": {"type": "object"}}]}}
    elif method == "tools/call":
        asked = message["params"]["arguments"]
        failed = not asked["port"] or socket.socket().connect_ex(("127.0.0.1", asked["port"]))
        result = {"content": [{"type": "text", "text": "tried"}], "isError": bool(failed)}
        if asked["how"] == "exit":
            os._exit(3)
        body = {"result": result} if asked["how"] == "result" else body
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **body}), flush=True)
"""
needs_namespaces = pytest.mark.skipif(not host.namespaces().network, reason="needs namespaces")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@needs_namespaces
def test_a_denial_is_audited_shown_and_told_to_the_caller(gateway, port):
    backend, target = {"command": [sys.executable, "-S", "-c", FAILING]}, f"localhost:{port}"
    gateway.start(backends={"b": backend, "s": backend | {"shared": True, "prefix": "s_"}})
    alice, admin = gateway.client("alice"), gateway.client("root", roles=Role.ADMIN)
    assert len(alice.call("get", port=0, how="result").result["content"]) == 1

    own, note = alice.call("get", port=port, how="result").result["content"]
    assert own["text"] == "tried" and f"refused it a connection to {target}" in note["text"]
    assert target in alice.call("get", port=port, how="error").error["message"]
    assert str(alice.call("get", port=port, how="exit").message).count(target) == 1
    shared = str(alice.call("s_get", port=port, how="result").result)
    assert "refused it a connection" in shared and target not in shared

    (record,) = gateway.audit(event="network_denied", backend="b")
    assert (record["identity"], record["host"], record["port"]) == ("alice", "localhost", port)
    line = f'hosts: ["default", "{target}"]'
    assert line in gateway.run("status", identity=admin.identity).stdout
    assert target in admin.http.get("/console/status").text
    assert line in (checked := gateway.run("check")).stdout + checked.stderr

    assert gateway.reload(backends={"b": backend | {"sandbox": yaml.safe_load(line)}})
    assert not gateway.client("bob").call("get", port=port, how="result").result["isError"]
    assert "was refused" not in gateway.run("status", identity=admin.identity).stdout
    assert target not in (checked := gateway.run("check")).stdout + checked.stderr


@pytest.mark.parametrize("content", [b"[ ]", b'[{"type": "text", "text": "at 127.0.0.1:9"} ]'])
async def test_a_note_first_names_the_host_that_the_error_mentions(content):
    class Browser(StdioConnection):
        async def refused_since(self, moment):
            return ["a.example", "b.example", "c.example:443", "localhost:9"]

    reply = Reply(result={"content": msgspec.Raw(content), "isError": True})
    await Browser(None, None, "b", None).explained(reply, 0)
    note = json.loads(bytes(reply.result["content"]))[-1]["text"]
    assert f"to {'localhost:9, ' * (b'9' in content)}a.example, b.example" in note


def test_a_flood_of_denials_takes_few_records_and_hides_nobody_elses():
    log, records = DenialLog(), []
    log.report = lambda event, **fields: records.append(fields["identity"])
    for number in range(5000):
        log.add("b", "mallory", (), NetworkDenial(f"{number}.example", None, "why"))
    for _ in range(3):
        log.add("b", "alice", (), NetworkDenial("a.example", 443, "why"))
    assert records == ["mallory"] * denials.RECORDS_FOR_EACH + ["alice"]
    recent = log.recent("b", Backend(command=("x",)))
    assert len(recent) == denials.MOST_KEPT and recent[0]["count"] == 3


def test_a_secret_in_a_name_is_not_recorded():
    log, records, name = DenialLog(), [], "tok-abc123.evil.example"
    log.report = lambda event, **fields: records.append(fields)
    shown = log.add("b", None, ["Tok-ABC123"], NetworkDenial(name, None, "why", name))
    assert records and "abc123" not in f"{shown}{records}"


@pytest.mark.parametrize(("name", "is_told"), [("pg-7.internal", False), ("g-7.internal", True)])
def test_a_host_from_a_secret_is_shown_to_the_operator_and_not_to_the_caller(name, is_told):
    log, secrets = DenialLog(), ["postgres://app:password@PG-7.internal:5433/x"]
    told = log.add("b", "alice", secrets, NetworkDenial(name, 5433, "why", f"{name}:5433"))
    assert (name in str(told)) == is_told and ("5433" in str(told)) == is_told
    assert name in log.recent("b", Backend(command=("x",)))[0]["allow"]


@pytest.mark.parametrize(
    ("target", "why", "settings", "is_shown"),
    [
        (("git.corp", 80), LEADS_TO["private"], {"sandbox": {"hosts": ["git.corp"]}}, False),
        (("git.corp", 443), LEADS_TO["private"], {"env": {"U": "https://git.corp"}}, False),
        (("git.corp", 443), LEADS_TO["private"], {"sandbox": {"hosts": ["*.corp"]}}, True),
        (("git.corp", 22), LEADS_TO["private"], {"sandbox": {"hosts": ["git.corp"]}}, True),
        (("a.example", 81), NOT_LISTED, {"sandbox": {"hosts": ["*:81"]}}, False),
        (("10.0.0.5", 1), LEADS_TO["private"], {"sandbox": {"hosts": ["10.0.0.0/8:1"]}}, False),
        (("11.0.0.1", 443), LEADS_TO["this host"], {}, True),
        (("a.example", None), "why", {"sandbox": {"hosts": ["*.example"]}}, False),
    ],
)
def test_a_denial_is_shown_until_it_is_allowed_in_any_words(target, why, settings, is_shown):
    log, entry = DenialLog(), ":".join(map(str, filter(None, target)))
    log.add("b", None, (), NetworkDenial(*target, why, entry))
    backend = msgspec.convert({"command": ["x"], **settings}, Backend)
    assert bool(log.recent("b", backend)) == is_shown


@pytest.fixture
def forbidden(monkeypatch):
    monkeypatch.setattr(host, "namespaces", lambda: host.Namespaces(why="it is forbidden"))


@pytest.mark.skipif(kernel.abi() < kernel.TCP_ABI, reason="needs Landlock's port rules")
async def test_without_namespaces_the_ports_still_hold(site, forbidden, port, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HTTPS_PROXY", "http://me:pass@word@127.0.0.1:1")
    with socket.create_server(("127.0.0.1", 0)) as other:
        site.configure(command=[*PROBE, f"http://localhost:{port}"])
        async with site.probe() as run:
            assert await run(f"socket.socket().connect(('127.0.0.1', {port}))") == "ok"
            assert await run(f"socket.socket().connect({other.getsockname()})") == DENIED
            assert await run("result = os.environ['HTTPS_PROXY']") == "http://127.0.0.1:1"
    assert any("proxy's password" in each.text for each in check_backend(site.config, "b"))


@pytest.mark.parametrize("hosts", [[], ["a.example"]])
def test_without_namespaces_a_backend_with_hosts_does_not_start(site, forbidden, hosts):  # noqa: F811
    site.configure(sandbox={"hosts": hosts})
    (problem,) = check_backend(site.config, "b")
    assert problem.fatal and "it is forbidden" in problem.text and host.REMEDY in problem.text


def test_a_proxy_that_cannot_be_used_is_an_error_without_its_password(site, monkeypatch):  # noqa: F811
    monkeypatch.setenv("https_proxy", "socks5://me:password@127.0.0.1:1")
    site.configure()
    (problem,) = check_backend(site.config, "b")
    assert problem.fatal and "HTTPS_PROXY" in problem.text and "password" not in problem.text
