import pytest

from pki.grant import Access
from tests.policy.parts import (
    call,
    caller,
    definition,
    make_catalog,
    names,
    one_tool,
    outcome,
    refusal,
)

READER = caller(access=Access.READ)
GET = {"when": {"method": {"const": "GET"}}, "access": ["read"]}
RAW = {"access": ["write", "destructive"], "cases": [GET]}


def entries(*rules, **backend):
    tools = dict(zip(("t", "t*", "*"), rules, strict=False))
    return make_catalog(b={"offers": [definition("t", "method")], "tools": tools, **backend})


def test_a_ceiling_must_hold_every_class_of_a_call():
    found = entries({"access": ["read"]}, {"access": ["write"]})
    assert outcome(found, {}, READER) == "access_not_allowed"
    assert names(found, READER) == []
    both = Access.READ | Access.WRITE
    assert call(found, {}, caller(access=both)).access == both


def test_an_unclassified_tool_counts_as_all_four():
    assert outcome(entries(), {}, caller(access=~Access.DESTRUCTIVE)) == "access_not_allowed"
    assert outcome(entries(), {}, caller(access=~Access(0))) == "allowed"
    assert call(entries(), {}).access is None


def test_an_empty_ceiling_is_still_a_ceiling():
    assert names(entries({"access": ["read"]}), caller(access=Access(0))) == []
    assert names(entries({"access": ["read"]}, max_access=[]), caller()) == []


def test_max_access_binds_everyone():
    found = entries({"access": ["write"]}, max_access=["read"])
    assert refusal(found, {}).detail == "backends.b.max_access"


@pytest.mark.parametrize(
    ("hints", "trusted", "rule", "expected"),
    [
        ({"readOnlyHint": True}, False, {}, None),
        ({"readOnlyHint": True}, True, {}, Access.READ),
        ({"readOnlyHint": "true"}, True, {}, None),
        ({"readOnlyHint": False}, True, {}, Access.WRITE | Access.DESTRUCTIVE),
        ({"destructiveHint": False}, True, {}, Access.WRITE),
        ({"readOnlyHint": True}, True, {"access": ["write"]}, Access.WRITE),
        ("junk", True, {}, None),
    ],
)
def test_hints_count_only_when_trusted(hints, trusted, rule, expected):
    offered = {**definition("t"), "annotations": hints}
    found = make_catalog(
        b={"offers": [offered], "trust_annotations": trusted, "tools": {"t": rule}}
    )
    verdict = call(found, {})
    assert (verdict.access, verdict.hold) == (
        expected,
        expected == Access.WRITE | Access.DESTRUCTIVE,
    )


@pytest.mark.parametrize("arguments", [{"method": "DELETE"}, {"method": ["GET"]}, {}])
def test_a_general_tool_is_no_bypass(arguments):
    assert outcome(entries(RAW), {"method": "GET"}, READER) == "allowed"
    assert outcome(entries(RAW), arguments, READER) == "access_not_allowed"


def test_a_mistyped_argument_meets_no_case():
    found = one_tool({**RAW, "cases": [{"when": {"n": {"maximum": 5}}, "access": ["read"]}]}, "n")
    assert [outcome(found, {"n": n}) for n in (5, "9", True, None)] == ["allowed"] + ["held"] * 3


def test_a_case_cannot_be_dodged_through_an_undeclared_argument():
    arguments = {"method": "GET", "Method": "DELETE"}
    assert outcome(entries(RAW), arguments, READER) == "argument_not_allowed"


def test_the_first_case_wins_and_sees_defaults():
    rule = {"arguments": {"method": {"default": "GET"}}}
    found = entries({**rule, "cases": [GET, {**GET, "access": ["write"]}]})
    assert call(found, {}).access == Access.READ


def test_a_tool_is_listed_with_the_values_that_can_pass():
    schema = entries(RAW).view(READER).tools()[0]["inputSchema"]
    assert (schema["properties"], schema["required"]) == ({"method": {"enum": ["GET"]}}, ["method"])
    assert entries(RAW).view(caller()).tools()[0]["inputSchema"]["properties"] == {"method": {}}


@pytest.mark.parametrize(
    "rules",
    [
        [RAW, {"access": ["write"]}],
        [RAW, {"arguments": {"method": {"enum": ["POST"]}}}],
        [{**RAW, "cases": [{**GET, "access": ["write"]}, GET]}],
        [RAW, {**RAW, "cases": [{**GET, "when": {"method": {"const": "HEAD"}}}]}],
        [{}, {**RAW, "cases": [{**GET, "when": {"undeclared": {"const": 1}}}]}],
    ],
)
def test_a_tool_whose_cases_are_out_of_reach_is_not_listed(rules):
    assert names(entries(*rules), READER) == []
    assert names(entries(*rules), caller()) == ["t"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([{"access": ["write"]}], "allowed"),
        ([{"access": ["operate"]}], "held"),
        ([{"access": ["destructive"], "approval": "never"}], "allowed"),
        ([{"access": ["destructive"]}, {"approval": "never"}], "allowed"),
        ([{"approval": "always"}, {"approval": "never"}], "held"),
        ([RAW], "allowed"),
        ([{**RAW, "approval": "always"}], "held"),
        ([{"approval": "always", "cases": [{**GET, "approval": "never"}]}], "allowed"),
        ([{"approval": "never", "cases": [{**GET, "approval": "always"}]}], "held"),
        ([{"cases": [{**GET, "approval": "never"}]}, {"approval": "always"}], "held"),
        ([{"cases": [{**GET, "approval": "never"}]}, {"access": ["operate"]}], "held"),
    ],
)
def test_what_is_held(rules, expected):
    found = entries(*rules)
    assert outcome(found, {"method": "GET"}) == expected
    assert bool(found.held()) == any(outcome(found, a) == "held" for a in ({}, {"method": "GET"}))
