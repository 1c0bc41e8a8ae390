"""A tool's definition as one caller sees it, so that a model gets its call right the first time."""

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

# Whether some call to a tool could pass, which decides whether it is listed.
#
# Rules and cases that name their values (`const`, `enum`) are tried value by value. Any other
# condition is taken to be able to go either way, so a tool that can be called is never hidden.

MOST_TRIALS = 20_000  # Beyond this the tool is simply listed.
OTHER = object()  # A value that no rule names, or none at all.


def impossible_argument(caller: Caller, tool: Tool) -> str | None:
    """A required argument whose rules contradict each other, or the tool's own schema."""
    rules = tool.rules_for(caller)
    required = (condition.name for condition in rules.conditions if not condition.optional)
    return next((name for name in required if not _candidates(tool, name, rules, [])), None)


def passing_trials(caller: Caller, tool: Tool) -> list[Json]:
    """Values of the arguments that cases test, with which a call could stay within the ceilings."""
    rules = tool.rules_for(caller)
    tested = [condition for cases in rules.cases for case in cases for condition in case]
    options = {c.name: _candidates(tool, c.name, rules, tested) for c in tested}
    options = {name: values for name, values in options.items() if name in tool.declared}
    choices = math.prod(len(cases) + 1 for cases in rules.cases)
    if math.prod(map(len, options.values())) * choices > MOST_TRIALS:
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
    return (
        [condition.schema["const"]] if "const" in condition.schema else condition.schema.get("enum")
    )


def _candidates(tool: Tool, name: str, rules: ArgumentRules, tested: list[Condition]) -> list[Any]:
    own = [condition for condition in rules.conditions if condition.name == name]
    named = [value for c in own + tested if c.name == name for value in _named(c) or []]
    values = [v for v in named if tool.takes(name, v) and all(c.validator.is_valid(v) for c in own)]
    may_be_absent = name not in rules.defaults and all(c.optional for c in own)
    return [*values, OTHER] if may_be_absent or all(_named(c) is None for c in own) else values


def _choices(rules: ArgumentRules, trial: Json) -> Iterator[Choice]:
    return itertools.product(*(list(_possible_cases(cases, trial)) for cases in rules.cases))


def _possible_cases(cases: list[list[Condition]], trial: Json) -> Iterator[int | None]:
    for index, case in enumerate(cases):
        answers = [_meets(condition, trial) for condition in case]
        if False not in answers:
            yield index
        if all(answers):
            return
    yield None


def _meets(condition: Condition, trial: Json) -> bool | None:
    """None: it could go either way."""
    if condition.name not in trial:
        return False
    value = trial[condition.name]
    if value is OTHER:
        return None if _named(condition) is None else False
    return condition.validator.is_valid(value) and (None if condition.place else True)


# A tool's definition as one caller sees it, so that a model gets its call right the first time.

TIGHTER = dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max)
TIGHTER |= dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min)


def listed(caller: Caller, tool: Tool, gateway: str | None = None) -> Json:
    definition: Json = well_formed(tool.definition) | {"name": tool.name}
    schema = definition["inputSchema"]
    if tool.has_rules:
        schema = _narrowed(schema, tool, tool.rules_for(caller))
    if tool.has_cases:
        _keep_reachable_values(schema, caller, tool)
    if tool.redact:  # Clients reject a result that breaks its schema, as a blank may.
        definition.pop("outputSchema", None)
    if tool.signed:  # So that a client can sign its very first call.
        meta = own if isinstance(own := definition.get("_meta"), dict) else {}
        definition["_meta"] = meta | {SIGNED_KEY: {"gateway": gateway}}
    return definition | {"inputSchema": schema}


def _narrowed(schema: Json, tool: Tool, rules: ArgumentRules) -> Json:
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
    if condition.place:
        _describe(merged, f"Must be {condition.place.demand}.")
    if "default" in own and (condition.place or not condition.validator.is_valid(own["default"])):
        del merged["default"]
    return merged


def _merged(own: Json, rule: Json) -> Json:
    """Flat wherever that means the same, since many models read no `allOf`."""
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
    """One value of a keyword that says what both do, if there is one."""
    if word in TIGHTER and type(own) in (int, float):
        return TIGHTER[word](own, ours)
    if word == "enum" and isinstance(own, list):
        return own  # The caller keeps only those that the rule admits.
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
    """Where only some cases lie within the caller's ceiling, list the values that meet them."""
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
