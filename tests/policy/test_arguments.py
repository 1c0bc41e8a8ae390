import pytest

from mtlsgw.policy.lint import check_rules
from mtlsgw.policy.schema import Validator
from tests.policy.parts import (
    call,
    caller,
    definition,
    make_catalog,
    names,
    one_tool,
    outcome,
    refusal,
    settings,
)


def ruled(rule, schema=None):
    return one_tool({"arguments": {"x": rule}}, "other", x=schema or {})


def holder(value):
    return caller(attributes={"v": value})


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ({"maximum": 100}, [100, 99.5, -(2**70)], ["9999", "1", 101, True, None, [1], 2**70]),
        ({"maximum": 2**53}, [2**53], [2**53 + 1]),
        ({"const": 2**70}, [2**70], [2**70 + 1]),
        ({"const": 2**53 + 1}, [2**53 + 1], [float(2**53)]),
        ({"enum": [1]}, [1, 1.0], [True, "1"]),
        ({"const": False}, [False], [0, None]),
        ({"pattern": "^a+$"}, ["aa"], ["aa\n", 5, ["a"]]),
        ({"items": {"maximum": 5}}, [[5]], [["9"], 5]),
        ({"properties": {"n": {"maxLength": 1}}}, [{"n": "a"}], [{"n": ["abc"]}, "a"]),
        ({"anyOf": [{"maximum": 5}, {"maxLength": 1}]}, [5, "a"], [6, "ab", []]),
        ({"not": {"pattern": "DROP"}}, ["SELECT"], ["DROP", ["DROP"]]),
        ({"type": ["integer", "null"], "maximum": 5}, [5, None], [4.5]),
        ({"format": "email"}, ["a@example.com"], ["a", 5]),
        ({"uniqueItems": True}, [[1, True, 2**70, 2**70 + 1]], [[{"a": 1}, {"a": 1.0}]]),
    ],
)
def test_keywords(rule, good, bad):
    found = ruled(rule)
    assert {outcome(found, {"x": value}) for value in good} == {"allowed"}
    assert {outcome(found, {"x": value}) for value in bad} == {"argument_not_allowed"}


def test_an_argument_with_a_rule_is_required():
    refused = refusal(ruled({"maximum": 1}), {})
    assert '"x" is required' in refused.message
    assert refused.detail == "backends.b.tools.t.arguments.x"
    assert call(ruled({"maximum": 1, "optional": True}), {}).arguments == {}
    assert outcome(ruled({"maximum": 1, "optional": True}), {"x": None}) == "argument_not_allowed"


def test_a_default_is_filled_in_without_touching_what_was_sent():
    found, sent = ruled({"default": "PAUSED", "enum": ["PAUSED", "DRAFT"]}), {"other": 2**70}
    assert call(found, sent).arguments == {"x": "PAUSED", "other": 2**70}
    assert sent == {"other": 2**70}
    assert call(found, {"x": "DRAFT"}).arguments == {"x": "DRAFT"}


def test_every_matching_rule_holds():
    tools = {"t": {"arguments": {"x": {"minimum": 2}}}, "*": {"arguments": {"x": {"maximum": 3}}}}
    found = make_catalog(b={"offers": [definition("t", "x")], "tools": tools})
    assert [outcome(found, {"x": x}) == "allowed" for x in (1, 2, 3, 4)] == [0, 1, 1, 0]


def test_only_a_tool_with_rules_refuses_undeclared_arguments():
    assert outcome(one_tool({"access": ["read"]}), {"X": 9}) == "allowed"
    assert 'no argument "X"' in refusal(ruled({"maximum": 1}), {"x": 1, "X": 9}).message


def test_arguments_may_be_declared_behind_a_reference():
    schema = {"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"properties": {"x": {}}}}}
    offered = {"name": "t", "inputSchema": schema}
    found = make_catalog(
        b={"offers": [offered], "tools": {"t": {"arguments": {"x": {"const": 1}}}}}
    )
    assert outcome(found, {"x": 1}) == "allowed"


@pytest.mark.parametrize("rule", [{"const": 1}, {"default": 1, "optional": True}])
def test_a_misspelt_argument_withholds_the_tool(rule):
    found = one_tool({"arguments": {"pth": rule}}, "path")
    assert names(found, caller()) == []
    assert outcome(found, {"pth": 1, "path": "/"}) == "tool_not_allowed"
    assert 'needs the argument "pth"' in found.problems()[0]


@pytest.mark.parametrize(
    "rule",
    [
        {"arguments": {"forc": {"const": False, "optional": True}}},
        {"cases": [{"when": {"forc": {"const": True}}, "approval": "always"}]},
    ],
)
def test_only_an_entry_for_many_tools_may_name_an_argument_that_one_lacks(rule):
    assert outcome(one_tool(rule, "force"), {"force": True}) == "tool_not_allowed"
    assert outcome(make_catalog(b={"offers": ["t"], "tools": {"*": rule}}), {}) == "allowed"


@pytest.mark.parametrize("pattern", ["b_write", "b_w*", "b/write"])
def test_an_entry_under_the_clients_name_for_a_tool_withholds_it(pattern):
    tools = {pattern: {"approval": "always"}}
    found = make_catalog(b={"offers": ["read", "write"], "prefix": "b_", "tools": tools})
    assert names(found, caller()) == ["b_read"]
    assert "own names" in found.problems()[0]


@pytest.mark.parametrize(
    "entry", ["drop-table", "dropTable", "drop_tables", "drop_tabel", "drop_tble", "drop_tadle"]
)
def test_a_misspelt_entry_withholds_the_tool_that_it_would_have_held(entry):
    offers, tools = ["drop_table", "list_tables"], {entry: {"access": "destructive"}}
    found = make_catalog(b={"offers": offers, "tools": tools})
    assert names(found, caller()) == ["list_tables"]
    assert f"tools.{entry} names no tool" in found.problems()[0]
    ruled = make_catalog(b={"offers": offers, "tools": tools | {"drop_table": {"access": "read"}}})
    assert names(ruled, caller()) == offers


@pytest.mark.parametrize(("entry", "tool"), [("set_user", "get_user"), ("list_v1", "list_v2")])
def test_an_entry_for_an_absent_tool_leaves_its_siblings_alone(entry, tool):
    found = make_catalog(b={"offers": [tool], "tools": {entry: {"access": "destructive"}}})
    assert names(found, caller()) == [tool]


def test_an_argument_that_the_schema_only_requires_is_declared():
    offered = definition("t", "x")
    offered["inputSchema"]["required"] = ["y"]
    found = make_catalog(
        b={"offers": [offered], "tools": {"t": {"arguments": {"x": {"const": 1}}}}}
    )
    assert outcome(found, {"x": 1, "y": 1}) == "allowed"


@pytest.mark.parametrize(
    ("rule", "schema", "words"),
    [
        ({"enum": ["paused"]}, {"enum": ["PAUSED"]}, "own schema refuses"),
        ({"const": 42}, {"type": "string"}, "own schema refuses"),
        ({"const": "{{cert:v}}"}, {"type": "integer"}, "add type: integer"),
    ],
)
def test_a_tool_whose_schema_refuses_all_that_its_rule_allows_is_unlisted(rule, schema, words):
    found = ruled(rule, schema)
    assert names(found, holder("42")) == []
    [problem] = found.problems()
    assert words in problem


def test_a_forbidden_value_of_the_wrong_type_is_reported():
    [problem] = ruled({"not": {"enum": [42, "7"]}}, {"type": "string"}).problems()
    assert 'names 42 for "x"' in problem


def test_a_case_for_the_wrong_type_is_reported():
    rule = {"cases": [{"when": {"x": {"minimum": 1000}}, "approval": "always"}]}
    assert one_tool(rule, x={"type": "integer"}).problems() == []
    [problem] = one_tool(rule, x={"type": "string"}).problems()
    assert "is no number" in problem


def test_defaults_that_conflict_on_an_offered_tool_withhold_it():
    tools = {p: {"arguments": {"x": {"default": d}}} for p, d in (("a*", 1), ("*b", True))}
    found = make_catalog(
        b={"offers": [definition("ab", "x"), definition("a", "x")], "tools": tools}
    )
    assert names(found, caller()) == ["a"]
    assert "different defaults" in found.problems()[0]


def test_rules_that_match_nothing_are_reported():
    tools = {"gone": {}, "t": {"audit": ["y"]}}
    problems = make_catalog(b={"offers": ["t"], "tools": tools}).problems()
    assert "tools.gone matches no tool" in problems[1]
    assert 'names the argument "y"' in problems[0]


def test_a_value_is_bound_to_the_certificate():
    found = ruled({"const": "{{cert:v}}", "default": "{{cert:v}}"})
    assert call(found, {}, holder("acme")).arguments == {"x": "acme"}
    assert outcome(found, {"x": "acme"}, holder("rival")) == "argument_not_allowed"
    assert outcome(found, {"x": "{{cert:v}}"}, holder("acme")) == "argument_not_allowed"
    assert call(found, {}, holder("{{cert:name}}")).arguments == {"x": "{{cert:name}}"}


def test_tools_under_the_same_entries_share_their_compiled_rules():
    tools = {"*": {"arguments": {"x": {"const": "{{cert:v}}"}}}}
    found = make_catalog(b={"offers": [definition(name, "x") for name in "tu"], "tools": tools})
    one, other = found.served()
    assert one.rules_for(holder("acme")) is other.rules_for(holder("acme"))
    assert one.rules_for(holder("acme")) is not other.rules_for(holder("rival"))


def test_a_missing_attribute_refuses_and_unlists():
    found = ruled({"const": "{{cert:v}}"})
    assert "attribute v" in refusal(found, {"x": ""}).message
    assert names(found, caller()) == []


@pytest.mark.parametrize("value", [".*", "a|b", "(", "[a-z]", "\\w", "é-ü /#&~", "^$", "a{1}"])
def test_a_value_in_a_pattern_is_literal(value):
    found = ruled({"pattern": "^{{cert:v}}:"})
    assert outcome(found, {"x": f"{value}:1"}, holder(value)) == "allowed"
    assert {outcome(found, {"x": x}, holder(value)) for x in ("a:1", "b:")} == {
        "argument_not_allowed"
    }


def test_a_value_can_be_a_number():
    assert outcome(ruled({"maximum": "{{cert:v}}"}), {"x": 50}, holder("50")) == "allowed"
    assert outcome(ruled({"maximum": "{{cert:v}}"}), {"x": 51}, holder("50")) != "allowed"
    assert (
        outcome(ruled({"maximum": "{{cert:v}}"}), {"x": 1}, holder("inf")) == "attribute_unusable"
    )
    exact = ruled({"type": "integer", "const": "{{cert:v}}"})
    assert outcome(exact, {"x": 2**70 + 1}, holder(str(2**70 + 1))) == "allowed"


def test_the_listed_schema_shows_the_rules():
    offered = definition(
        "t",
        status={"type": "string", "enum": ["ACTIVE", "PAUSED"], "default": "ACTIVE"},
        tenant={"type": "string", "x-mcp-header": "Tenant"},
        budget={"type": "integer", "maximum": 1000, "minimum": 1, "default": 500},
        report={"type": ["string", "null"], "description": "Where to.", "pattern": "v$"},
    )
    offered["inputSchema"]["required"] = ["status"]
    arguments = {
        "status": {"default": "PAUSED", "enum": ["PAUSED"]},
        "tenant": {"const": "{{cert:v}}"},
        "budget": {"maximum": 100, "minimum": 0},
        "report": {"under": "/srv/{{cert:v}}", "optional": True, "pattern": "csv"},
    }
    found = make_catalog(b={"offers": [offered], "tools": {"t": {"arguments": arguments}}})
    found.view(holder("rival")).tools()
    assert found.view(holder("acme")).tools()[0]["inputSchema"] == {
        "type": "object",
        "properties": {
            "status": {"type": "string", "enum": ["PAUSED"], "default": "PAUSED"},
            "tenant": {"type": "string", "x-mcp-header": "Tenant", "const": "acme"},
            "budget": {"type": "integer", "maximum": 100, "minimum": 1},
            "report": {
                "type": "string",
                "description": "Where to. Must be an absolute path inside /srv/acme, without '..'.",
                "pattern": "v$",
                "allOf": [{"pattern": "csv"}],
            },
        },
        "required": ["tenant", "budget"],
        "additionalProperties": False,
    }


def test_a_rule_may_name_no_value_that_the_schema_lacks():
    found = ruled({"enum": ["a", "z"]}, {"enum": ["a", "b"]})
    listed = Validator(found.view(caller()).tools()[0]["inputSchema"], formats=False)
    assert [listed.is_valid({"x": x}) for x in "abz"] == [True, False, False]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"arguments": {"x": {"maximun": 1}}}, "did you mean maximum"),
        ({"arguments": {"x": {"items": {"enmu": [1]}}}}, "did you mean enum"),
        ({"arguments": {"x": {"$ref": "#"}}}, "not a keyword"),
        ({"arguments": {"x": {"items": {"under": "/a"}}}}, "only directly on an argument"),
        ({"arguments": {"x": {"maximum": "100"}}}, "number"),
        ({"arguments": {"x": {"maximum": 1, "maxLength": 1}}}, "different types"),
        ({"arguments": {"x": {"type": "string", "maximum": 1}}}, "says nothing"),
        ({"arguments": {"x": {"pattern": "(?=a)"}}}, "look-around"),
        ({"arguments": {"x": {"format": "emial"}}}, "emial"),
        ({"arguments": {"x": {"optional": "no"}}}, "true or false"),
        ({"arguments": {"x": {"default": 2, "maximum": 1}}}, "breaks this very rule"),
        ({"arguments": {"x": {"const": "{{secret:key}}"}}}, "only {{cert:ATTRIBUTE}}"),
        (
            {"arguments": {"x": {"required": ["a"], "properties": {"{{cert:a}}": {}}}}},
            "placeholders",
        ),
        ({"arguments": {"x": {"under": "~/docs"}}}, "no ~"),
        ({"arguments": {"x": {"under": None}}}, "takes a folder"),
        ({"arguments": {"x": {"hosts": ["*"]}}}, "not a host"),
        ({"arguments": {"x": {"hosts": ["*.0.0.1"]}}}, "not a host"),
        ({"arguments": {"x": {"hosts": ["example.com/docs"]}}}, "not a host"),
        ({"arguments": {"x": {"hosts": []}}}, "empty"),
        ({"access": []}, "access is empty"),
        ({"cases": [{"when": {}, "access": ["read"]}]}, "when is empty"),
        ({"cases": [{"when": {"x": {}}}]}, "neither access nor approval"),
        ({"cases": [{"when": {"x": {"optional": True}}, "access": ["read"]}]}, "belong under"),
        ({"redact": {"patterns": [r"(a)\1"]}}, "back-references"),
        ({"redact": {"patterns": ["a*"]}}, "empty text"),
        ({"redact": [r"\d{16}"]}, "not a field's name"),
        ({"redact": ["*_token"]}, "not a field's name"),
        ({"redact": {"patterns": ["\bkey\b"]}}, "single quotes"),
        ({"arguments": {"x": {"not": {"pattern": "\bDROP\b"}}}}, "single quotes"),
        ({"arguments": {"x": {"then": {"const": 1}}}}, "without if"),
        ({"arguments": {"x": {"required": True}}}, "optional: true"),
        ({"arguments": {"x": {"type": "str"}}}, "is not a type"),
        ({"arguments": {"x": {"not": {"enum": "a"}}}}, "x.not.enum: "),
        ({"arguments": {"x": {"under": "/srv/*"}}}, "no wildcard"),
        ({"cases": [{"when": {"x": {"under": "/etc"}}, "approval": "always"}]}, "stricter"),
        (
            {"access": "read", "cases": [{"when": {"x": {"hosts": "a.test"}}, "access": "write"}]},
            "stricter",
        ),
    ],
)
def test_a_mistake_in_a_rule_is_an_error(rule, words):
    [error] = check_rules(settings({"b": {"tools": {"t": rule}}}))
    assert error.startswith("backends.b.tools.t")
    assert words in error


def test_conflicting_defaults_and_idle_flows_are_errors():
    tools = {p: {"arguments": {"x": {"default": d}}} for p, d in (("t", 1), ("*", 2))}
    flows = [{"after": "known", "then": "unknown", "within": "1h"}]
    errors = check_rules(settings({"b": {"tools": tools, "tags": ["known"]}}, flows))
    assert len(errors) == 2
    assert "different defaults" in errors[0]
    assert 'tag "unknown"' in errors[1]
