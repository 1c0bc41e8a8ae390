"""Defaults and lossless conversions, for arguments that a tool's schema refuses."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.policy.cost import NotQuick
from mtlsgw.policy.repair import QUICK_STEPS, repair
from mtlsgw.policy.values import same
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.model import Limits
from pki.grant import Kind, Selector
from tests.policy.parts import backend, definition
from tests.support.gateway import LEGACY, MODERN

INTEGER, NUMBER, BOOLEAN = {"type": "integer"}, {"type": "number"}, {"type": "boolean"}
STRING, LIST, OBJECT = {"type": "string"}, {"type": "array"}, {"type": "object"}
SCALE = {"default": "css", "type": "string", "enum": ["css", "device"]}
SHOT = {"type": "object", "properties": {"scale": SCALE, "full": BOOLEAN}, "required": ["scale"]}


def tagged(kind, schema):
    return {"type": "object", "properties": {"kind": {"const": kind}, "v": schema}}


def repaired(schema, value):
    root = {"properties": {"a": schema}, "$defs": {"shot": SHOT}}
    found = repair(root, {"a": value}, (), Limits())
    return found.arguments["a"] if found else value


@pytest.mark.parametrize(
    ("schema", "sent", "wanted"),
    [
        (INTEGER, "1", 1),
        (INTEGER, "-2.0", -2),
        (INTEGER, str(2**70 + 1), 2**70 + 1),
        (NUMBER, "1.10", 1.1),
        (BOOLEAN, "false", False),
        (BOOLEAN, "True", True),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": ["integer", "null"]}, "null", None),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "3", 3),
        (LIST | {"items": INTEGER}, '[1, "2"]', [1, 2]),
        ({"prefixItems": [STRING], "items": INTEGER}, ["1", "2"], ["1", 2]),
        ({"additionalProperties": NUMBER}, {"x": "1"}, {"x": 1}),
        ({"anyOf": [{"$ref": "#/$defs/shot"}, {"type": "null"}]}, "{}", {"scale": "css"}),
        ({"allOf": [SHOT]}, {"full": "true"}, {"full": True, "scale": "css"}),
        (
            {"items": {"oneOf": [tagged("n", INTEGER), tagged("s", STRING)]}},
            [{"kind": "n", "v": "1"}, {"kind": "s", "v": "1"}, {"v": "1"}],
            [{"kind": "n", "v": 1}, {"kind": "s", "v": "1"}, {"v": "1"}],
        ),
    ],
)
def test_what_has_one_reading_is_repaired(schema, sent, wanted):
    assert same(repaired(schema, sent), wanted)


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        *((INTEGER, text) for text in ("007", "", "1.5", "1,000", "true", "1e23", "[1]", '"1"')),
        *((NUMBER, text) for text in ("NaN", "1e999", "1e-999", "0.10000000000000000001")),
        (NUMBER, "0e-" + "9" * 30),
        *((BOOLEAN, text) for text in ("1", "yes")),
        *((LIST, text) for text in ("a", "{}", "['a']", '["\\ud800"]', "[1e-999]")),
        (OBJECT, '{"a": 1, "a": 2}'),
        (STRING, 1),
        ({}, "1"),
        ({"type": ["string", "integer"]}, "1"),
        ({"anyOf": [INTEGER, {}]}, "1"),
        ({"patternProperties": {"^s": STRING}, "additionalProperties": INTEGER}, {"s": "1"}),
        ({"properties": {"scale": SCALE}}, {}),
        ({"anyOf": [SHOT, OBJECT]}, {}),
        ({"type": [{}], "required": [[]], "properties": 1, "allOf": 1, "enum": 1}, {"b": "1"}),
    ],
)
def test_all_else_is_left(schema, sent):
    assert same(repaired(schema, sent), sent)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS | SCALARS.map(json.dumps),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


def schema_of(value):
    if isinstance(value, dict):
        return OBJECT | {"properties": {key: schema_of(item) for key, item in value.items()}}
    if isinstance(value, list):
        return LIST | {"prefixItems": list(map(schema_of, value))}
    return {"const": value}


def partly_as_text(value, chance):
    if isinstance(value, dict):
        value = {key: partly_as_text(item, chance) for key, item in value.items()}
    elif isinstance(value, list):
        value = [partly_as_text(item, chance) for item in value]
    return value if isinstance(value, str) or chance.random() < 0.5 else json.dumps(value)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(VALUES, st.randoms(use_true_random=False))
def test_a_value_comes_back_whichever_parts_were_sent_as_text(value, chance):
    assert same(repaired(schema_of(value), partly_as_text(value, chance)), value)


@pytest.mark.parametrize(
    ("default", "count", "reason"),
    [("x" * 10**5, 1000, "too_large"), ([0] * 1000, 1000, "too_large"), ({}, 1, "too_deep")],
    ids=["bytes", "values", "endless"],
)
def test_defaults_cannot_grow_past_the_limits(default, count, reason):
    again = {"$ref": "#/properties/a/items", "default": default}
    with pytest.raises(Refused) as raised:
        repaired({"items": {"required": ["d"], "properties": {"d": again}}}, [{}] * count)
    assert raised.value.reason == reason


@pytest.mark.parametrize("value", [["1"] * 5000, json.dumps(["a" * 10**6]), json.dumps([0] * 5000)])
def test_a_long_repair_gives_up_on_the_loop(value):
    with pytest.raises(NotQuick):
        repair({"properties": {"a": LIST}}, {"a": value}, (), Limits(), QUICK_STEPS)


def sent(gateway):
    return [call["params"]["arguments"] for call in gateway.received()]


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_the_backend_and_the_log_get_the_repaired_call(gateway, version):
    offers = [{"name": name, "inputSchema": SHOT} for name in ("shot", "ruled")]
    tools = {"shot": {"audit": ["full"]}, "ruled": {"arguments": {"scale": {"default": "device"}}}}
    gateway.start(backends={"b": backend(gateway, offers, tools=tools)})
    alice, whole = gateway.client("alice", version), {"scale": "css", "full": True}
    assert alice.call("shot", full="true").json == alice.call("shot", **whole).json == whole
    assert alice.call("shot").json == {"scale": "css"}
    assert alice.call("ruled", full="true").json == whole | {"scale": "device"}
    refused = alice.call("shot", full="yes")
    assert refused.reason == "invalid_arguments" and '"full"' in refused.text
    first, second, _ = gateway.audit(decision="allowed", tool="shot")
    assert (first["digest"], first["values"]) == (second["digest"], {"full": True})
    assert len(sent(gateway)) == 4


def test_rules_and_paths_judge_the_repaired_values(gateway, tmp_path):
    (folder := tmp_path / "open").mkdir()
    (folder / "link").symlink_to(tmp_path)
    rules = {"paths": {"under": str(folder)}, "n": {"maximum": 5}}
    offered = definition("t", n=INTEGER, paths=LIST, more=LIST | {"items": INTEGER})
    offers = [offered, {"name": "shot", "inputSchema": SHOT}]
    tools = {"t": {"arguments": rules}, "shot": {"arguments": {"scale": {"const": "device"}}}}
    gateway.start(backends={"b": backend(gateway, offers, tools=tools)})
    alice, inside = gateway.client("alice"), [f"{folder}/a"]
    for count in (1, 20_000):  # On the loop, and in a worker.
        good = {"paths": json.dumps(inside), "n": "5", "more": json.dumps(["1"] * count)}
        for bad in ({"n": "6"}, {"paths": json.dumps([*inside, f"{folder}/link/a"])}):
            assert alice.call("t", **good | bad).reason == "argument_not_allowed"
        assert alice.call("t", **good).json == {"paths": inside, "n": 5, "more": [1] * count}
    assert alice.call("shot").reason == "argument_not_allowed"
    assert len(sent(gateway)) == 2


def test_holds_and_keys_go_by_the_repaired_values(gateway):
    held = {"access": "read", "cases": [{"when": {"n": {"minimum": 10}}, "approval": "always"}]}
    served = backend(gateway, [definition("t", n=INTEGER)], tools={"t": held})
    gateway.start(backends={"b": served}, approvals={"wait": "0s"})
    alice, key = gateway.client("alice"), {"mtlsgw/idempotencyKey": "k"}
    assert alice.call("t", key, n="1").json == alice.call("t", key, n=1).json == {"n": 1}
    assert alice.call("t", key, n="2").reason == "idempotency_conflict"
    assert {alice.call("t", n=n).reason for n in ("11", 11)} == {"approval_required"}
    boss = gateway.client("boss", approves=(Selector(Kind.TOOL, "b/*"),))
    [request] = boss.http.get("/api/v1/approvals").json()
    assert request["arguments"] == [{"name": "n", "value": "11"}]
    done = gateway.run("approvals", "approve", request["id"], identity=boss.identity)
    assert done.returncode == 0, done.stderr
    assert alice.call("t", n="11").json == {"n": 11}
    assert sent(gateway) == [{"n": 1}, {"n": 11}]


def test_a_signed_call_is_sent_as_signed_or_not_at_all(gateway):
    served = backend(gateway, [definition("t", n=INTEGER)], tools={"t": {"signed": True}})
    alice = gateway.start(backends={"b": served}).client("alice")
    assert alice.call("t", n="1").reason == "invalid_arguments"
    assert gateway.run("call", "t", '{"n": 1}', identity=alice.identity).returncode == 0
    assert sent(gateway) == [{"n": 1}]


def test_text_carries_nothing_past_the_limits(gateway):
    served = backend(gateway, [definition("t", a=LIST)])
    gateway.start(backends={"b": served}, limits={"nesting": 8, "values": 200})
    alice = gateway.client("alice", "2025-03-26")
    for depth, reason in ((5, None), (6, "too_deep")):
        text = "[" * depth + "]" * depth
        assert [alice.call("t", a=a).reason for a in (text, json.loads(text))] == [reason] * 2
    assert alice.call("t", a="[" * 150 + "]" * 150).reason == "too_deep"
    for count, reason in ((192, None), (193, "too_large")):
        items = [0] * count
        assert [alice.call("t", a=a).reason for a in (json.dumps(items), items)] == [reason] * 2
    before, params = len(sent(gateway)), {"name": "t", "arguments": {"a": json.dumps([0] * 150)}}
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": params}
    alice.post([call | {"id": id} for id in (101, 102)])
    assert len(sent(gateway)) == before + 1


def test_explain_shows_the_repair(gateway):
    case = {"access": "write", "cases": [{"when": {"n": {"const": 1}}, "access": "read"}]}
    served = backend(gateway, [definition("t", n=INTEGER, a=LIST)], tools={"t": case})
    alice = gateway.start(backends={"b": served}, limits={"nesting": 8}).client("alice")
    shown = json.loads(gateway.run("explain", alice.identity, "t", '{"n": "1"}', "--json").stdout)
    facts = {fact["about"]: fact["text"] for fact in shown["facts"]}
    assert (shown["arguments"], facts["repaired"]) == ({"n": 1}, '{"n":1}')
    assert "cases[0]" in facts["case"]
    deep = json.dumps({"a": "[" * 6 + "]" * 6})
    assert "too_deep" in gateway.run("explain", alice.identity, "t", deep).stdout
