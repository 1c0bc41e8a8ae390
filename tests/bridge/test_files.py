"""Reading bridge files, and the backend that one becomes."""

import json
import os
import signal
import subprocess

import pytest
from mcp import Client, StdioServerParameters

from mtlsgw.bridge.load import load_bridge
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.config import parse_config
from mtlsgw.policy.lint import check_rules
from mtlsgw.settings.documents import ConfigError
from pki.grant import Access
from tests.bridge.parts import PROMETHEUS, ROOT, document, parsed
from tests.policy.parts import Catalog, call, caller, outcome
from tests.support.gateway import BIN, PATIENCE

URL = "http://api.invalid"  # Nothing here sends a request to it.
V = {"v": {}}
HEAD = "tls: {cert: c, key: k}\ntrust: {ca: [c], crl: [c]}\n"


def escalating(parameters=V, **rule):
    rules = {"escalation_rules": [{"name": "r", **rule}]}
    return document(URL, parameters, agent=rules, query_params={name: name for name in parameters})


@pytest.fixture
def configure(tmp_path):
    def configure(text, **backend):
        (tmp_path / "api.yaml").write_text(text)
        backends = json.dumps({"b": {"bridge": "api.yaml", **backend}})
        return parse_config(tmp_path / "gateway.yaml", f"{HEAD}backends: {backends}".encode())

    return configure


@pytest.fixture
def catalog(configure):
    def catalog(text, **backend):
        settings = configure(text, **backend).settings
        assert check_rules(settings) == []
        [tool] = parsed(text).agent.exposes
        lists = AdvertisedLists(tools=[{"name": "t", "inputSchema": tool.input_schema()}])
        return Catalog(settings, [BackendCatalog("b", settings.backends["b"], lists)])

    return catalog


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (document(URL, method="POST", runtime={"trust_tier": 1}), "POST needs trust_tier 2"),
        (document(URL, access="write", runtime={"trust_tier": 1}), "only reads"),
        (document(URL, method="DELETE", runtime={"trust_tier": 2}), "DELETE needs trust_tier 3"),
        (document(URL, method="PUT", access="read"), "PUT changes things"),
        (document(URL, method="get"), "write GET or"),
        (document(URL, runtime={"trust_tier": 5}), "not a choice"),
        (document(URL, runtime={"sandbox": "docker"}), "cannot be honoured"),
        (document(URL, runtime={"max_execution_time": "30"}), "write a unit"),
        (document(URL, agent={"escalation_rule": []}), "did you mean 'escalation_rules'"),
        (document(URL, agent={"http_bridge": []}), "no http_bridge"),
        (document(URL, agent={"exposes": [{"name": "t"}] * 2}), "twice"),
        (document(URL, tool_name="other"), "not the name of a tool"),
        (document("http://{{v}}/", V), "host or port"),
        (document("http://api.invalid{{v}}", V), "host or port"),
        (document("http://api.invalid:{{v}}/", V), "host or port"),
        (document("{{v}}/a", V), "host or port"),
        (document("http://me:word@api.invalid"), "user name"),
        (document("http://api.invalid:99999"), "out of range"),
        (document("http://a..invalid/"), "host"),
        (document("file:///srv/a"), "http://"),
        (document(URL + "/a b"), "%20"),
        (document(URL + "/%{{v}}", V), "%25"),
        (document(URL + "/a/../{{v}}", V), "dots"),
        (document(URL + "/{{v}", V), "broken placeholder"),
        (document(URL + "/?{{v}}=1", V), "as a key"),
        (document(URL + "/{{w}}", V), "no parameter 'w'"),
        (document(URL, V, query_params={"w": "v"}), "no parameter 'w'"),
        (document(URL + "/{{env:HOME}}"), "not a placeholder"),
        (document(URL + "/{{secret:a-b}}/{{secret:A_B}}"), "rename one"),
        (document(URL, V, headers={"Host": "{{v}}"}), "cannot take a placeholder"),
        (document(URL, headers={"X-HTTP-Method-Override": "DELETE"}), "trust tier"),
        (document(URL, headers={"Content-Length": "1"}), "set by the bridge"),
        (document(URL, headers={"A B": "1"}), "cannot name a header"),
        (document(URL, V, body_template={"a": {"{{v}}": 1}}), "as a key"),
        (document(URL, V, body_template='{"a": "{{v}}"}'), "not as one text"),
        (document(URL, body_template={}, headers={"Content-Type": "text/xml"}), "text/xml"),
        (document(URL, {"v": {"type": "strng"}}), "did you mean 'string'"),
        (document(URL, {"v": {"type": "int", "default": "many"}}), "whole number"),
        (document(URL, {"v": {"default": [1]}}), "not of type string"),
        (document(URL, {"v": {"enum": ["a"], "default": "b"}}), "not in enum"),
        (document(URL, {"v": {"default": "{{cert:name}}"}}), "plain value"),
        (escalating(), "which calls to hold"),
        (escalating(tool="delete_*"), "matches no tool"),
        (escalating(param_eq={"w": "a"}), "none of its tools has"),
        (escalating(param_gt={"v": 1}), "compares numbers"),
        (escalating({"v": {"type": "object"}}, param_contains={"v": "a"}), "searches a string"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_mistake_is_named_with_its_line(text, words):
    with pytest.raises(ConfigError) as raised:
        parsed(text)
    [problem] = raised.value.problems
    assert problem.startswith("api.yaml, line ") and words in problem


def test_keys_that_mean_nothing_are_noted():
    text = PROMETHEUS.replace("trust_tier: 1", "trust_tier: 1, sandbox: none, env: {A: b}")
    text = text.replace("true}}", "true}, idle: {}}\n      returns: {type: string}\n    - name: s")
    text += "  model: {provider: none}\n  consumes: []\n  triggers: [{type: on_demand}]\n"
    assert parsed(PROMETHEUS).notes == ()
    assert [note.split(": ")[:2] for note in parsed(text).notes] == [
        [f"api.yaml, line {line}", f"agent.{key}"]
        for line, key in [
            (13, "model"),
            (14, "consumes"),
            (15, "triggers"),
            (12, "runtime.sandbox"),
            (12, "runtime.env"),
            (8, "exposes[0].returns"),
            (7, "exposes[0].parameters.idle"),
            (9, "exposes[1]"),
        ]
    ]


def test_a_file_saved_on_windows_reads_the_same():
    saved = "\ufeff" + PROMETHEUS.replace("\n", " \r\n")
    assert parsed(saved).agent == parsed(PROMETHEUS).agent


@pytest.mark.parametrize("name", ["prometheus", "grafana", "gitea", "ollama"])
def test_the_shipped_packs_give_no_warning(name, configure):
    path = ROOT / "config" / f"{name}.yaml"
    assert load_bridge(path).notes == ()
    assert check_rules(configure(path.read_text()).settings) == []


def test_it_becomes_a_shared_backend_confined_to_its_ports(configure):
    text = document("https://api.invalid/", headers={"A": "{{secret:api-key}}"})
    backend = configure(text, prefix="b_").settings.backends["b"]
    assert (backend.shared, backend.prefix, backend.sandbox.connect) == (True, "b_", (443,))
    assert backend.env["MTLSGW_SECRET_API_KEY"] == "{{secret:api-key}}"
    assert backend.uses("secret") == ["api-key"]


def test_what_the_operator_writes_is_kept(configure):
    def backend(**stated):
        return configure(PROMETHEUS, **stated).settings.backends["b"]

    assert not backend(shared=False).shared
    assert backend(sandbox={"read": ["ca"]}).sandbox.connect == (9090,)
    assert backend(sandbox={"connect": None}).sandbox.connect is None
    assert backend(sandbox="off").sandbox == "off"


@pytest.mark.parametrize("value", ["{{user-secret:key}}", "{{cert:tenant}}", "{{token:sub}}"])
def test_a_callers_own_value_is_never_shared(configure, value):
    text = document(URL, headers={"A": value})
    assert not configure(text).settings.backends["b"].shared
    with pytest.raises(ConfigError, match=r"gateway.yaml, line 3: backends.b: .*shared"):
        configure(text, shared=True)


def test_mistakes_in_the_backend(configure):
    with pytest.raises(ConfigError, match="both a command and a bridge"):
        configure(PROMETHEUS, command=["server"])
    with pytest.raises(ConfigError, match=r"other.yaml does not exist"):
        configure(PROMETHEUS, bridge="other.yaml")
    with pytest.raises(ConfigError, match="split it"):
        configure(f"{PROMETHEUS}# {os.urandom(100_000).hex()}")


def test_the_file_is_part_of_the_digest(configure):
    first, second = configure(PROMETHEUS), configure(PROMETHEUS + "# changed\n")
    assert first.source == second.source and first.digest != second.digest


@pytest.mark.parametrize(
    ("method", "access", "counts_as", "held"),
    [
        ("GET", None, Access.READ, False),
        ("POST", None, Access.WRITE, False),
        ("POST", "read", Access.READ, False),
        ("DELETE", "write", Access.WRITE, False),
        ("DELETE", None, Access.WRITE | Access.DESTRUCTIVE, True),
        ("GET", "operate", Access.OPERATE, True),
    ],
)
def test_classes(catalog, method, access, counts_as, held):
    verdict = call(catalog(document(URL, method=method, access=access)), {})
    assert (verdict.access, verdict.hold) == (counts_as, held)


@pytest.mark.parametrize(
    ("parameter", "rule", "held", "free"),
    [
        ({"type": "int"}, {"param_gt": {"v": 10}}, [11, 11.0, 2**70], [10, -11]),
        ({}, {"param_eq": {"v": "Prod.É"}}, ["prod.é", "PROD.É"], ["prodxé", "prod.é2"]),
        ({"type": "bool"}, {"param_eq": {"v": "True"}}, [True], [False]),
        ({"type": "integer"}, {"param_eq": {"v": "7"}}, [7, 7.0], [8]),
        ({}, {"param_contains": {"v": "27b"}}, ["gemma:27B-it", "a\n27b"], ["7b"]),
        ({}, {"param_contains": {"v": "{{a}} [-]"}}, ["<{{A}} [-]>"], ["a"]),
        ({"type": "array", "items": "str"}, {"param_contains": {"v": "x"}}, [["a", "aX"]], [[]]),
        ({}, {"param_eq": {"v": "a"}, "param_contains": {"v": "b"}}, ["a", "abc"], ["ac"]),
        ({}, {"tool": "[st]*", "access": "read"}, ["a"], []),
    ],
)
def test_escalation(catalog, parameter, rule, held, free):
    tools = catalog(escalating({"v": parameter}, **rule))
    expected = ["held"] * len(held) + ["allowed"] * len(free)
    assert [outcome(tools, {"v": value}) for value in held + free] == expected


def test_a_default_is_judged_like_an_argument(catalog):
    tools = catalog(escalating({"v": {"default": "prod"}}, param_eq={"v": "prod"}))
    assert (outcome(tools, {}), outcome(tools, {"v": "test"})) == ("held", "allowed")
    assert call(tools, {}).arguments == {"v": "prod"}


@pytest.mark.parametrize("pattern", ["t", "*"])
@pytest.mark.parametrize(
    "text",
    [document(URL + "/{{v}}", V, runtime={"trust_tier": 4}), escalating(param_eq={"v": "a"})],
)
def test_the_operator_cannot_lift_a_hold_and_is_told(configure, catalog, text, pattern):
    tools = {pattern: {"approval": "never"}}
    assert outcome(catalog(text, tools=tools), {"v": "a"}) == "held"
    [note] = configure(text, tools=tools).notes
    assert "does not lift" in note


def test_the_operator_can_tighten_but_not_lower_a_class(catalog):
    rule = {"access": "read", "arguments": {"v": {"const": "a"}}, "approval": "always"}
    tools = catalog(document(URL + "/{{v}}", V, access="write"), tools={"t": rule})
    assert outcome(tools, {"v": "a"}, caller(access=Access.READ)) == "access_not_allowed"
    assert outcome(tools, {"v": "b"}) == "argument_not_allowed"
    assert outcome(tools, {"v": "a"}) == "held"


def bridge(tmp_path, text, *options):
    (tmp_path / "api.yaml").write_text(text)
    command = [BIN / "mtlsgw", "bridge", "api.yaml", *options]
    return subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)


@pytest.mark.parametrize(
    "text",
    [escalating(tool="t"), document(URL, access="destructive", method="DELETE")],
    ids=["rule", "class"],
)
def test_by_itself_it_will_not_run_what_needs_approval(tmp_path, text):
    done = bridge(tmp_path, text)
    assert done.returncode == 1 and "write `bridge: api.yaml`" in done.stderr
    assert "always held" in bridge(tmp_path, text, "--list").stdout


def test_ctrl_c_ends_it_at_once_and_quietly(tmp_path):
    (tmp_path / "api.yaml").write_text(document(URL, method="DELETE"))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([BIN / "mtlsgw", "bridge", "api.yaml"], cwd=tmp_path, **pipes) as running:
        os.write(running.stdin.fileno(), b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert b"result" in running.stdout.readline()
        running.send_signal(signal.SIGINT)
        running.wait(PATIENCE)
        assert running.stderr.read() == b""


@pytest.mark.parametrize("broken", ["{{secret:}}", "{{v.name}}", "{{ v | upper }}", "{{v"])
def test_a_broken_placeholder_is_never_sent_as_text(broken):
    with pytest.raises(ConfigError, match="body_template has a broken placeholder"):
        parsed(document(URL, V, method="POST", body_template={"a": [broken]}))


@pytest.mark.parametrize("path", ["$.data", ".data", "data[0].name", "data[*]"])
def test_a_response_path_in_another_syntax_is_noted(path):
    [note] = parsed(document(URL, response_path=path)).notes
    assert "response_path: is not read as JSONPath" in note


def test_listing_sends_nothing(tmp_path, api):
    text = document(api.url + "/{{secret:key}}", runtime={"trust_tier": 4})
    line = f"t (read, always held): GET {api.url}/{{{{secret:key}}}}"
    assert bridge(tmp_path, text, "--list").stdout == f"{line}\nneeds: secret:key\n"
    assert json.loads(bridge(tmp_path, text, "--json").stdout)["ports"] == [api.server_port]
    assert not api.seen


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_by_itself_it_serves_the_official_client(tmp_path, api, mode):
    (tmp_path / "api.yaml").write_text(document(api.url + "/{{v}}?k={{secret:key}}", V))
    server = StdioServerParameters(
        command=str(BIN / "mtlsgw"),
        args=["bridge", str(tmp_path / "api.yaml")],
        env={"MTLSGW_SECRET_KEY": "hidden"},
    )
    async with Client(server, mode=mode) as client:
        [tool] = (await client.list_tools()).tools
        result = await client.call_tool("t", {"v": "a"})
    assert (tool.input_schema["required"], tool.annotations.read_only_hint) == (["v"], True)
    assert (result.content[0].text, api.seen[0].target) == ('{"ok": true}', "/a?k=hidden")
