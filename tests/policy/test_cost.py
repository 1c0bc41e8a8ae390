"""Which checks may run on the event loop."""

import pytest

from mtlsgw.policy.cost import states
from mtlsgw.policy.schema import input_validator
from tests.policy.parts import caller, make_catalog, one_tool

SLOW = {"pattern": "a[ab]{200}c"}
LONG = "a" * 10_000


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("a[ab]{200}c", 202),
        ("(ab{10}){2,10}", 110),
        ("a{3}{5,}", 15),
        (r"[\]{9}]\{9}", 4),
        (r"\p{L}{10}", 500),
        ("(a*){7}", 7),
    ],
)
def test_counts_in_a_pattern_are_written_out(pattern, count):
    assert states(pattern) == count


def is_quick(schema, arguments):
    catalog = make_catalog(b={"offers": [{"name": "t", "inputSchema": schema}]})
    return catalog.view(caller()).tool("t").cost.is_quick(arguments)


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"a": SLOW}}, {"a": LONG}),
        ({"properties": {"a": {"items": SLOW}}}, {"a": ["a" * 100] * 100}),
        ({"properties": {"a": {"$ref": "#/$defs/s"}}, "$defs": {"s": SLOW}}, {"a": LONG}),
        ({"$ref": "#/$defs/s", "$defs": {"s": {"properties": {"a": SLOW}}}}, {"a": LONG}),
        ({"additionalProperties": SLOW}, {"a": LONG}),
        ({"propertyNames": SLOW}, {LONG: 1}),
        ({"properties": {"a": {"patternProperties": {SLOW["pattern"]: {}}}}}, {"a": {LONG: 1}}),
        ({"properties": {"a": {"items": {"enum": list(range(1000))}}}}, {"a": [999] * 1000}),
        ({"properties": {"a": {"items": {"multipleOf": 0.1}}}}, {"a": [1e300] * 2000}),
        ({"properties": {str(n): {"pattern": r"\p{L}{100}"} for n in range(9)}}, {}),
    ],
)
def test_a_check_that_can_be_slow_is_not_quick(schema, arguments):
    assert not is_quick(schema, arguments)


def test_a_long_string_is_quick_beside_another_arguments_pattern():
    schema = {"properties": {"id": SLOW, "text": {"type": "string"}}}
    assert is_quick(schema, {"id": "abc", "text": "a" * 2**23})


def test_rules_and_cases_count_too():
    case = {"access": "write", "cases": [{"when": {"a": SLOW}, "access": "read"}]}
    for rule in ({"arguments": {"a": SLOW}}, case):
        cost = one_tool(rule, "a").view(caller()).tool("t").cost
        assert cost.is_quick({"a": "abc"}) and not cost.is_quick({"a": LONG})


@pytest.mark.parametrize(
    "one", [r"[\p{L}\p{N}_.:/=+@-]", r"[^\p{C}\-\.]", r"\p{L}", r"[\s\S]", "."]
)
def test_one_class_with_a_bound_on_its_length_is_quick(one):
    schema = {"properties": {"tag": {"pattern": f"^{one}{{1,1000000}}$"}}}
    assert input_validator(schema)[1] == []  # As an automaton, it would be too large to compile.
    assert is_quick(schema, {}) and is_quick(schema, {"tag": "x" * 256})
    assert not is_quick({"properties": {"tag": {"pattern": f"^{one}{{1000000,}}$"}}}, {})
