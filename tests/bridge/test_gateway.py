"""`bridge: FILE` under a real gateway."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from pki.grant import Access, Kind, Selector
from tests.bridge.parts import PROMETHEUS, document, pack, store_secret
from tests.support.gateway import LEGACY, eventually, free_port

BACKENDS = {"b": {"bridge": "api.yaml"}}


def start(gateway, text, **backend):
    (gateway.site / "api.yaml").write_text(text)
    return gateway.start(backends={"b": BACKENDS["b"] | backend}, approvals={"wait": "0s"})


def children(gateway):
    family = psutil.Process(gateway.process.pid).children(recursive=True)
    return [each for each in family if "mtlsgw.bridge" in each.cmdline()]


def test_a_bridged_call_takes_the_same_pipeline(gateway, api):
    start(gateway, PROMETHEUS.replace("http://localhost:9090", api.url))
    alice = gateway.client("alice", tools=["query_prometheus"], access=Access.READ)
    bob, carol = gateway.client("bob", LEGACY), gateway.client("carol", tools=["other"])
    assert alice.call("query_prometheus", query="up").json == {"ok": True}
    assert bob.call("query_prometheus", query="1 + 1").json == {"ok": True}
    assert carol.call("query_prometheus", query="up").reason == "tool_not_allowed"
    assert alice.call("query_prometheus").reason == "invalid_arguments"
    assert [seen.query for seen in api.seen] == [[("query", "up")], [("query", "1 + 1")]]
    assert eventually(lambda: gateway.audit(identity="alice", tool="query_prometheus"))
    assert len(children(gateway)) == 1


def test_classes_and_holds_are_the_gateways(gateway, api):
    rules = {"escalation_rules": [{"name": "many", "reason": "it costs", "param_gt": {"n": 10}}]}
    parameters, body = {"n": {"type": "integer"}}, {"n": "{{n}}"}
    start(gateway, document(api.url, parameters, agent=rules, method="POST", body_template=body))
    writer, reader = gateway.client("w"), gateway.client("r", tools=["t"], access=Access.READ)
    assert writer.call("t", n=-(2**70)).json == {"ok": True}
    assert writer.call("t", n=11).reason == "approval_required"
    assert reader.call("t", n=1).reason in ("access_not_allowed", "tool_not_allowed")
    assert [seen.json for seen in api.seen] == [{"n": -(2**70)}]

    boss = gateway.client("boss", approves=(Selector(Kind.TOOL, "b/*"),))
    [request] = boss.http.get("/api/v1/approvals").json()
    assert (
        "it costs" in gateway.run("approvals", "show", request["id"], identity=boss.identity).stdout
    )
    done = gateway.run("approvals", "approve", request["id"], identity=boss.identity)
    assert done.returncode == 0, done.stderr
    assert writer.call("t", n=11).json == {"ok": True}
    assert api.seen[1].json == {"n": 11}


def test_the_sandbox_keeps_the_child_to_its_ports(gateway, api):
    start(gateway, document(api.url), sandbox={"connect": []})
    alice = gateway.client("alice")
    assert "nothing was sent" in alice.call("t").text
    assert gateway.reload(backends=BACKENDS)
    assert eventually(lambda: alice.call("t").text == '{"ok": true}')


ORCHESTRATOR = """
import subprocess
from mcp.server import MCPServer

server = MCPServer("orchestrator")

@server.tool()
def ask(tool: str) -> str:
    done = subprocess.run(["mtlsgw", "call", tool, "{}"], input="", capture_output=True, text=True)
    return done.stdout + done.stderr

server.run()
"""


def test_a_backend_calls_others_with_a_certificate_of_its_own(gateway, api):
    port = free_port()
    identity = str(gateway.issue("reporter", tools=["b/t"]).rename(gateway.site / "reporter"))
    files = [f"reporter/{name}.pem" for name in ("cert", "key", "ca")]
    (gateway.site / "api.yaml").write_text(document(api.url))
    (gateway.site / "reporter.py").write_text(ORCHESTRATOR)
    reporter = {
        "command": [sys.executable, "reporter.py"],
        "env": {"MTLSGW_URL": f"https://127.0.0.1:{port}", "MTLSGW_IDENTITY": identity},
        "sandbox": {"read": files, "connect": [port]},
    }
    gateway.start(listen=f"127.0.0.1:{port}", backends=BACKENDS | {"reporter": reporter})
    alice = gateway.client("alice", tools=["ask"])
    assert '{"ok": true}' in alice.call("ask", tool="t").text
    assert "tool_not_allowed" in alice.call("ask", tool="ask").text
    assert gateway.audit(identity="reporter", tool="t", decision="allowed")


def test_a_secret_needs_its_grant_and_stays_out_of_sight(gateway, api):
    api.answer = lambda seen: (200, {}, {"you sent": seen.headers["authorization"]})
    start(gateway, document(api.url, headers={"Authorization": "Bearer {{secret:api-key}}"}))
    alice = gateway.client("alice")
    assert alice.call("t").reason in ("backend_unavailable", "tool_not_allowed")
    assert not api.seen
    store_secret(gateway, "api-key", "very-secret", "b")
    eventually(lambda: alice.call("t").reason is None)
    assert "very-secret" not in alice.call("t").text + gateway.log
    assert api.seen[0].headers["authorization"] == "Bearer very-secret"


def test_each_caller_has_its_own_values(gateway, api):
    start(gateway, document(api.url + "/{{cert:tenant}}/list"))
    for tenant in ("acme", "a b"):
        gateway.client("alice", tools=["t"], attributes={"tenant": tenant}).call("t")
    assert gateway.client("bob").call("t").reason == "attribute_unusable"
    assert [seen.target for seen in api.seen] == ["/acme/list", "/a%20b/list"]


def test_a_child_runs_the_file_that_was_loaded_until_a_reload(gateway, api):
    start(gateway, document(api.url + "/old"))
    alice, file = gateway.client("alice"), gateway.site / "api.yaml"
    alice.call("t")
    file.write_text("agent: [")
    assert not gateway.reload()
    file.write_text(changed := document(api.url + "/new", method="POST"))
    [child] = children(gateway)
    child.kill()
    eventually(lambda: alice.call("t").reason is None)
    assert {seen.target for seen in api.seen} == {"/old"}

    assert gateway.reload()
    eventually(lambda: alice.call("t").reason is None)
    assert (api.seen[-1].method, api.seen[-1].target) == ("POST", "/new")
    digest = [record["config"] for record in gateway.audit(tool="t") if "config" in record][-1]
    archived = (gateway.state / "audit" / "configs" / f"{digest}.yaml").read_text()
    assert archived.startswith(gateway.config.read_text()) and archived.endswith(changed)


def test_check_starts_it_reports_unused_keys_and_sends_nothing(gateway, api):
    (gateway.site / "api.yaml").write_text(pack("ollama", api.url) + "  triggers: []\n")
    gateway.configure(backends=BACKENDS)
    found = json.loads(gateway.run("check", "--json").stdout)
    assert (found["errors"], found["backends"], found["held"]) == ([], {"b": 5}, ["delete_model"])
    assert any("agent.triggers: means nothing here" in text for text in found["warnings"])
    assert not api.seen


def test_the_grafana_pack_makes_the_documented_requests(gateway, api):
    start(gateway, pack("grafana", api.url))
    store_secret(gateway, "grafana-token", "very-secret", "b")
    alice = gateway.client("alice")
    eventually(lambda: alice.call("list_data_sources").reason is None)
    alice.call("search_dashboards", tags=["a", "b"])
    alice.call("get_dashboard", uid="abc")
    alice.call("list_alert_rules")
    alice.call("find_annotations", start=1, dashboard="abc")
    alice.call("add_annotation", text="deployed", start=1, end=2)
    assert [seen.target for seen in api.seen] == [
        "/api/datasources",
        "/api/search?type=dash-db&tag=a&tag=b&limit=50&page=1",
        "/api/dashboards/uid/abc",
        "/api/v1/provisioning/alert-rules",
        "/api/annotations?from=1&dashboardUID=abc&limit=50",
        "/api/annotations",
    ]
    assert api.seen[-1].json == {"text": "deployed", "time": 1, "timeEnd": 2}
    assert {seen.headers["authorization"] for seen in api.seen} == {"Bearer very-secret"}


def test_a_call_decided_by_the_old_file_never_runs_on_the_new(gateway, api):
    start(gateway, document(api.url + "/old"), shared=False)
    alice = gateway.client("alice")
    (gateway.site / "api.yaml").write_text(document(api.url + "/new", runtime={"trust_tier": 4}))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(alice.call, "t")  # For its child to start.
        eventually(lambda: gateway.audit(tool="t"))
        assert gateway.reload()
        assert waiting.result().reason in (None, "backend_unavailable")
    assert "/new" not in [seen.target for seen in api.seen]
