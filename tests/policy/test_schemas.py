"""Backends' own schemas. What would hang takes far longer than the suite's time limit."""

import socket

import mcp_types
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.policy.parts import caller, definition, make_catalog, one_tool, outcome, refusal


def advertising(schema, **backend):
    return make_catalog(b={"offers": [{"name": "t", "inputSchema": schema}], **backend})


def nested(depth, leaf):
    return {"a": nested(depth - 1, leaf)} if depth else leaf


def test_a_refusal_names_the_field_and_not_its_value():
    point = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
    maybe = {"anyOf": [{"items": {"$ref": "#/$defs/point"}}, {"type": "null"}]}
    found = advertising({"properties": {"points": maybe}, "$defs": {"point": point}})
    refused = refusal(found, {"points": [{"x": 1}, {"x": "hunter2"}]})
    assert refused.reason == "invalid_arguments"
    assert '"points.1.x": the value is not of type "integer"' in refused.message
    assert "hunter2" not in refused.message
    assert '"points.0": "x" is a required property' in refusal(found, {"points": [{}]}).message


def test_a_reference_into_a_union_still_names_the_field():
    union = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
    found = advertising({"properties": {"a": union, "b": {"$ref": "#/properties/a/anyOf/0"}}})
    assert '"a": the value has none of the allowed forms' in refusal(found, {"a": []}).message
    assert '"b": the value is not of type "string"' in refusal(found, {"b": 1}).message


@pytest.mark.parametrize(
    "sloppy",
    [
        {"type": "String"},
        {"type": "string", "required": True},
        {"pattern": "^(?!x)"},
        {"pattern": "("},
        {"$ref": "#/$defs/missing"},
        {"exclusiveMinimum": True},
        {"items": [{"type": "string"}]},
        {"oneOf": [{"pattern": "^(?!x)"}, {"pattern": "^(?=x)"}]},
        {"not": {"pattern": "^(?=x)"}},
        "string",
        None,
    ],
    ids=str,
)
def test_a_sloppy_part_is_skipped_and_reported(sloppy):
    found = one_tool({}, bad=sloppy, good={"type": "integer"})
    assert outcome(found, {"bad": "text", "good": 1}) == "allowed"
    assert outcome(found, {"good": "1"}) == "invalid_arguments"
    [problem] = found.problems()
    assert "properties/bad" in problem


def test_an_unknown_dialect_is_still_checked():
    found = advertising({"$schema": "urn:dialect", "required": ["a"]})
    assert [outcome(found, a) for a in ({"a": 1}, {})] == ["allowed", "invalid_arguments"]


@pytest.mark.parametrize("schema", [None, [], "object", {}, {"type": ["object", "null"]}])
def test_a_listed_schema_is_always_an_object(schema):
    assert outcome(advertising(schema), {"a": 1}) == "allowed"
    assert advertising(schema).view(caller()).tools()[0]["inputSchema"] == {"type": "object"}


def test_no_reference_is_fetched_or_read(tmp_path):
    (tmp_path / "never.json").write_text("false")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema"
        properties = {"a": {"$ref": url}, "b": {"$ref": (tmp_path / "never.json").as_uri()}}
        found = advertising({"$schema": url, "properties": properties, "required": ["a"]})
        assert outcome(found, {"a": 1, "b": 1}) == "allowed"
        assert outcome(found, {}) == "invalid_arguments"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_no_pattern_hangs():
    found = one_tool({}, a={"pattern": "^(a+)+$"}, b={"pattern": r"^(a+)+\1$"})
    assert outcome(found, {"a": "a" * 10_000 + "b"}) == "invalid_arguments"
    assert outcome(found, {"b": "a" * 10_000 + "b"}) == "allowed"


@pytest.mark.parametrize("word", ["anyOf", "oneOf", "allOf"])
@pytest.mark.parametrize("arguments", [nested(60, 1), {**nested(60, {}), "z": 1}])
def test_a_recursive_union_does_not_hang(word, arguments):
    branch = {"type": "object", "properties": {"a": {"$ref": "#"}, "z": False}}
    found = advertising({word: [branch, {**branch, "minProperties": 0}]})
    assert outcome(found, arguments) == "invalid_arguments"


def test_many_large_integers_do_not_hang():
    found = one_tool({}, ids={"uniqueItems": True})
    assert outcome(found, {"ids": [2**70 + n for n in range(50_000)]}) == "allowed"


@pytest.mark.parametrize("by_anchor", [False, True])
def test_a_long_chain_of_references_does_not_overflow_the_stack(by_anchor):
    to = "#d{}" if by_anchor else "#/$defs/d{}"
    chain = {
        f"d{n}": {"$anchor": f"d{n}", "allOf": [{"$ref": to.format(n + 1)}]} for n in range(999)
    }
    chain["d999"] = {"$anchor": "d999", "type": "object", "properties": {"a": {"$ref": "#"}}}
    found = advertising({"$defs": chain, "$ref": "#/$defs/d0"})
    assert outcome(found, nested(64, 1)) == "allowed"
    assert "nest too deeply" in found.problems()[0]


@pytest.mark.parametrize("value", [None, 5, True, "a", [1], {"a": 1}, {"readOnlyHint": "so"}])
def test_no_sloppy_field_makes_a_client_reject_the_list(value):
    schema = {"properties": value, "required": value, "$schema": value}
    fields = ("title", "description", "annotations", "outputSchema", "icons", "_meta", "execution")
    offered = {"name": "t", "inputSchema": schema, **dict.fromkeys(fields, value)}
    [listed] = make_catalog(b={"offers": [offered]}).view(caller()).tools()
    assert mcp_types.Tool.model_validate(listed).name == "t"


def test_a_definition_too_deep_for_clients_is_withheld():
    found = make_catalog(b={"offers": [{**definition("t"), "x": nested(500, 1)}, "u"]})
    assert [tool["name"] for tool in found.view(caller()).tools()] == ["u"]
    assert "nests too deeply" in found.problems()[0]


WORDS = "a type enum const properties required anyOf oneOf allOf not items $ref $defs $id $schema"
WORDS += " pattern default maximum description patternProperties additionalProperties uniqueItems"
junk = st.recursive(
    st.sampled_from([None, True, 1, 2**70, "a", "(", "#", "#/$defs/a", "object", "null"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(WORDS.split()), inner, max_size=4)
    ),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(junk, junk, junk)
def test_nothing_that_a_backend_sends_raises(schema, own, value):
    rule = {
        "arguments": {"a": {"enum": [1, 2], "maximum": 1, "description": "One."}},
        "cases": [{"when": {"a": {"const": 1}}, "access": ["read"]}],
    }
    beside = {**(schema if isinstance(schema, dict) else {}), "properties": {"a": own}}
    offers = [{"name": "t", "inputSchema": schema}, {**definition("u"), "inputSchema": beside}]
    found = make_catalog(b={"offers": offers, "tools": {"u": rule}})
    found.problems()
    listed = [tool["name"] for tool in found.view(caller()).tools()]
    assert listed == ["t", "u"] or (listed == ["t"] and not found.find("u").takes("a", 1))
    assert outcome(found, {"a": value}) in ("allowed", "invalid_arguments")
    assert outcome(found, {"a": 2}, name="u") not in ("allowed", "held")
