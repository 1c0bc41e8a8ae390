"""Works out how a tool appears in one caller's tool list.

`listed` merges the argument rules into the tool's input schema, so that a model can get its call
right the first time. The listing enforces nothing: `check_call` checks every call.

`impossible_argument` and `passing_trials` find out whether any call could pass. If none could, the
tool is not listed. They try each value that a rule or a case names with `const` or `enum`. They
assume that any other condition can be met or missed, so a usable tool is never hidden.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from mtlsgw.catalog.definitions import well_formed
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.access import Choice
from mtlsgw.policy.arguments import ArgumentRules, Condition
from mtlsgw.policy.calls import within_ceilings
from mtlsgw.policy.schema import Validator
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import as_list, same
from mtlsgw.protocol.messages import SIGNED_KEY, Json

MAX_TRIALS = 20_000  # With more combinations than this, the tool is listed without trying them.
OTHER = object()  # Stands for any value that no rule names, and for a missing argument.


# For each bound, how to pick the tighter of two values.
TIGHTER = dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max)
TIGHTER |= dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min)


# Whether any call could pass


def impossible_argument(caller: Caller, tool: Tool) -> str | None:
    """The name of a required argument for which no value passes its rules and the tool's schema."""
    rules = tool.rules_for(caller)
    required = (condition.name for condition in rules.conditions if not condition.optional)
    return next((name for name in required if not _candidates(tool, name, rules, [])), None)


def passing_trials(caller: Caller, tool: Tool) -> list[Json]:
    """The trials with which a call could stay within the caller's ceilings. Empty if none could.

    A trial gives a value to each argument that the tool's cases test.
    """
    rules = tool.rules_for(caller)
    options = {c.name: _candidates(tool, c.name, rules, rules.in_cases) for c in rules.in_cases}
    options = {name: values for name, values in options.items() if name in tool.declared}
    choices = math.prod(len(cases) + 1 for cases in rules.cases)
    if math.prod(map(len, options.values())) * choices > MAX_TRIALS:
        return [{}]
    trials = [
        dict(zip(options, each, strict=True)) for each in itertools.product(*options.values())
    ]
    return [
        trial
        for trial in trials
        if any(
            within_ceilings(caller, tool, tool.consequence(choice).needs)
            for choice in _choices(rules, trial)
        )
    ]


def _named(condition: Condition) -> list[Any] | None:
    """The values that a condition allows by `const` or `enum`. None if it has neither."""
    return (
        [condition.schema["const"]] if "const" in condition.schema else condition.schema.get("enum")
    )


def _candidates(tool: Tool, name: str, rules: ArgumentRules, tested: list[Condition]) -> list[Any]:
    """The values of one argument that are worth trying, and that its rules allow."""
    own = [condition for condition in rules.conditions if condition.name == name]
    named = [value for c in own + tested if c.name == name for value in _named(c) or []]
    values = [v for v in named if tool.takes(name, v) and all(c.validator.is_valid(v) for c in own)]
    may_be_absent = name not in rules.defaults and all(c.optional for c in own)
    return [*values, OTHER] if may_be_absent or all(_named(c) is None for c in own) else values


def _choices(rules: ArgumentRules, trial: Json) -> Iterator[Choice]:
    return itertools.product(*(list(_possible_cases(cases, trial)) for cases in rules.cases))


def _possible_cases(cases: list[list[Condition]], trial: Json) -> Iterator[int | None]:
    """Each case of one entry that could be the first to match. None stands for no match."""
    for index, case in enumerate(cases):
        answers = [_meets(condition, trial) for condition in case]
        if False not in answers:
            yield index
        if all(answers):
            return
    yield None


def _meets(condition: Condition, trial: Json) -> bool | None:
    """Whether a trial meets a condition. None if the trial does not settle that."""
    if condition.name not in trial:
        return False
    value = trial[condition.name]
    if value is OTHER:
        return None if _named(condition) is None else False
    return condition.validator.is_valid(value) and (None if condition.location else True)


# The definition that the caller sees


def listed(caller: Caller, tool: Tool, gateway: str | None = None) -> Json:
    """The tool's definition for this caller. `gateway` is the name that signed calls must use."""
    definition: Json = well_formed(tool.definition) | {"name": tool.name}
    schema = definition["inputSchema"]
    if tool.has_rules:
        schema = _narrowed(schema, tool, tool.rules_for(caller))
    if tool.has_cases:
        _keep_reachable_values(schema, caller, tool)
    if tool.redact:  # A redacted result may break the schema, and clients would reject it.
        definition.pop("outputSchema", None)
    if tool.signed:  # This lets a client sign its first call, without a refusal before it.
        definition["_meta"] = definition.get("_meta", {}) | {SIGNED_KEY: {"gateway": gateway}}
    return definition | {"inputSchema": schema}


def _narrowed(schema: Json, tool: Tool, rules: ArgumentRules) -> Json:
    """The input schema, with the argument rules and their defaults merged in."""
    properties = dict(schema.get("properties", {}))
    required = list(schema.get("required", []))
    for condition in (c for c in rules.conditions if c.name in tool.declared):
        own = properties.get(condition.name, {})
        properties[condition.name] = _with_condition(own, condition)
        required += [] if condition.optional else [condition.name]
    for name, default in rules.defaults.items():
        properties[name]["default"] = default
    narrowed = {**schema, "properties": properties}
    narrowed["required"] = [name for name in dict.fromkeys(required) if name not in rules.defaults]
    if tool.declared <= properties.keys():
        narrowed["additionalProperties"] = False
    return narrowed


def _with_condition(own: Json, condition: Condition) -> Json:
    merged = _merged(own, condition.schema)
    if condition.location:
        _describe(merged, f"Must be {condition.location.expected}.")
    if "default" in own and (
        condition.location or not condition.validator.is_valid(own["default"])
    ):
        del merged["default"]
    return merged


def _merged(own: Json, rule: Json) -> Json:
    """Merge two schemas. Uses `allOf` only where it must, because many models ignore it."""
    merged, rest = dict(own), {}
    for word, value in rule.items():
        if word == "description":
            _describe(merged, value)
        elif word not in own or word in ("title", "examples") or same(own[word], value):
            merged[word] = value
        elif (both := _both(word, own[word], value)) is not None:
            merged[word] = both
        else:
            rest[word] = value
    if rest:
        merged["allOf"] = [*as_list(merged.get("allOf", [])), rest]
    if isinstance(merged.get("enum"), list):
        merged["enum"] = list(filter(Validator(rule, formats=True).is_valid, merged["enum"]))
    return merged


def _both(word: str, own: Any, ours: Any) -> Any:
    """A value of a keyword that means both `own` and `ours`, or None if there is none."""
    if word in TIGHTER and type(own) in (int, float):
        return TIGHTER[word](own, ours)
    if word == "enum" and isinstance(own, list):
        return own  # `_merged` then keeps only the values that the rule admits.
    if word == "type":
        both = [kind for kind in as_list(own) if kind in as_list(ours)]
        for one, other in ((own, ours), (ours, own)):
            if "integer" in as_list(one) and "number" in as_list(other) and "integer" not in both:
                both.append("integer")
        return both[0] if len(both) == 1 else both or None
    return None


def _describe(schema: Json, sentence: str) -> None:
    before = schema.get("description")
    schema["description"] = f"{before} {sentence}" if isinstance(before, str) else sentence


def _keep_reachable_values(schema: Json, caller: Caller, tool: Tool) -> None:
    """Narrow `schema` in place to the values with which a call stays within the ceilings."""
    trials, defaults = passing_trials(caller, tool), tool.rules_for(caller).defaults
    for name in trials[0]:
        values = [trial[name] for trial in trials]
        if OTHER not in values:
            own = schema["properties"].get(name, {})
            narrowed = schema["properties"][name] = _merged(own, {"enum": _distinct(values)})
            if name not in defaults or not any(same(defaults[name], value) for value in values):
                narrowed.pop("default", None)
                schema["required"] = list(dict.fromkeys([*schema["required"], name]))


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())
