"""Compiles the operator's argument rules and cases, and checks arguments against them.

A rule is a JSON Schema for one argument, plus `default`, `optional`, `under` and `hosts`. It may
have placeholders such as `{{cert:tenant}}`, so it is compiled for one set of a caller's values.

`bind` fills in the placeholders. A value cannot change the structure of the rule around it: it is
escaped in a pattern, and must be one segment in a path, one label in a host name, or a number where
a number is expected.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from mtlsgw.policy import locations
from mtlsgw.policy.access import Choice
from mtlsgw.policy.locations import Folders, Hosts
from mtlsgw.policy.schema import GATEWAY_KEYWORDS, IMPLIED, SCHEMA_MAPS, Validator, strict
from mtlsgw.policy.values import as_list, quoted, strings
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.rules import ToolRule
from mtlsgw.settings.templates import PLACEHOLDER, as_segment, expand, references

Values = Mapping[tuple[str, str], str]  # By placeholder, as in `values["cert", "tenant"]`.
Resolved = Mapping[str, str]  # From a path to its real path, with symbolic links followed.

# Keywords whose values are data rather than schemas, and keywords whose values are numbers.
LITERALS = {"const", "enum", "default", "examples"}
NUMERIC = {word for word in IMPLIED if word.startswith(("min", "max", "exclusive", "multiple"))}


class Condition:
    """One rule for one argument, compiled.

    Raises ValueError if the rule is written wrongly, and Refused if a value does not fit into it.
    """

    def __init__(
        self, name: str, written: Json, values: Values, base: Path, source: str = ""
    ) -> None:
        self.name, self.source = name, source
        self.rule: Json = bind(written, values)
        self.optional = self.rule.get("optional", False)
        if not isinstance(self.optional, bool):
            raise ValueError("optional is true or false")
        self.schema: Json = strict(
            {k: v for k, v in self.rule.items() if k not in GATEWAY_KEYWORDS}
        )
        self.validator = Validator(self.schema, formats=True)
        self.folders = Folders(as_list(self.rule["under"]), base) if "under" in self.rule else None
        hosts = Hosts(self.rule["hosts"]) if "hosts" in self.rule else None
        if self.folders and hosts:
            raise ValueError("under is for paths and hosts for URLs; no value is both")
        self.location = self.folders or hosts

    def admits(self, value: Any, resolved: Resolved) -> bool:
        return self.validator.is_valid(value) and (
            self.location is None or self.location.admit(value, resolved)
        )

    def refusal(self, arguments: Json) -> Refused:
        """The refusal for arguments that break this rule. It never quotes their values."""
        name = quoted(self.name)
        if self.name not in arguments:
            error = f"{name} is required"
        elif self.location and self.validator.is_valid(arguments[self.name]):
            error = f"{name} must be {self.location.expected}"
        else:
            error = self.validator.describe_error(arguments[self.name], self.name)
        message = f"The gateway's rules do not allow these arguments. {error}."
        return Refused(Reason.ARGUMENT_NOT_ALLOWED, message, detail=self.source)


class ArgumentRules:
    """The argument rules and cases of all entries that match one tool."""

    def __init__(self, entries: Mapping[str, ToolRule], values: Values) -> None:
        self.conditions = [
            condition
            for source, rule in entries.items()
            for condition in _conditions(f"{source}.arguments", rule.arguments, rule, values)
        ]
        # For each entry, its cases. For each case, the conditions that must all hold.
        self.cases = [_cases(source, rule, values) for source, rule in entries.items()]
        self.defaults = {c.name: c.rule["default"] for c in self.conditions if "default" in c.rule}
        self.in_cases = [condition for cases in self.cases for case in cases for condition in case]
        self._folders = [(c.name, c.folders) for c in self.conditions + self.in_cases if c.folders]

    def fill(self, arguments: Json) -> Json:
        """The arguments, with defaults for those that are missing. The input is not changed."""
        return {**self.defaults, **arguments} if self.defaults else arguments

    def paths(self, arguments: Json) -> list[str]:
        """The paths that must be in `resolved` when `enforce` and `choose` are called."""
        filled = self.fill(arguments)
        found = (p for name, rule in self._folders for p in rule.to_resolve(filled.get(name)))
        return list(dict.fromkeys(found))

    def enforce(self, arguments: Json, resolved: Resolved) -> None:
        """Raise Refused if an argument breaks a rule, or a required one is missing."""
        for condition in self.conditions:
            if condition.name in arguments:
                if not condition.admits(arguments[condition.name], resolved):
                    raise condition.refusal(arguments)
            elif not condition.optional:
                raise condition.refusal(arguments)

    def choose(self, arguments: Json, resolved: Resolved) -> Choice:
        """Find the first case of each entry that the arguments match."""
        return tuple([_first_match(cases, arguments, resolved) for cases in self.cases])


def _cases(source: str, rule: ToolRule, values: Values) -> list[list[Condition]]:
    cases = enumerate(rule.cases)
    return [_conditions(f"{source}.cases[{i}].when", case.when, rule, values) for i, case in cases]


def _conditions(source: str, rules: Json, entry: ToolRule, values: Values) -> list[Condition]:
    base = entry.relative_to
    return [Condition(name, each, values, base, f"{source}.{name}") for name, each in rules.items()]


def _first_match(cases: list[list[Condition]], arguments: Json, resolved: Resolved) -> int | None:
    for index, case in enumerate(cases):
        if all(c.name in arguments and c.admits(arguments[c.name], resolved) for c in case):
            return index
    return None


# Placeholders


def referenced(value: Any) -> set[tuple[str, str]]:
    """The source and name of each placeholder in a JSON value."""
    return {reference for text in strings(value) for reference in references(text)}


def bind(schema: Any, values: Values) -> Any:
    """Fill in a rule's placeholders. Raises Refused if a value does not fit its place."""
    if isinstance(schema, list):
        return [bind(part, values) for part in schema]
    if not isinstance(schema, dict):
        return schema
    return {word: _bind_keyword(word, schema, values) for word in schema}


def _bind_keyword(word: str, schema: Json, values: Values) -> Any:
    value = schema[word]
    if word in NUMERIC or (word in LITERALS and schema.get("type") in ("integer", "number")):
        return map_strings(value, lambda text: _number(text, values))
    if word == "hosts":
        return [map_strings(entry, lambda text: _host(text, values)) for entry in as_list(value)]
    if word in SCHEMA_MAPS and isinstance(value, dict):
        return {name: bind(part, values) for name, part in value.items()}
    if word in LITERALS or word == "under" or isinstance(value, str):
        guard = {"under": as_segment, "pattern": _as_literal}.get(word, _as_text)
        return map_strings(value, lambda text: _fill(text, values, guard))
    return bind(value, values)


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of a JSON value, with `change` applied to every string except the keys."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _fill(text: str, values: Values, guard: Callable[[str, str], str]) -> str:
    return expand(text, lambda source, name: guard(values[source, name], name))


def _as_text(value: str, name: str) -> str:
    return value


def _as_literal(value: str, name: str) -> str:
    escaped = re.sub(r"[\\^$.*+?()\[\]{}|]", r"\\\g<0>", value)
    return f"(?:{escaped})"


def _host(text: str, values: Values) -> str:
    """Fill in a host. A value must be one label, unless its placeholder is the whole name."""
    shape = locations.DOMAIN if PLACEHOLDER.fullmatch(text) else locations.LABEL
    return _fill(text, values, _shaped(shape, "part of a host name"))


def _number(text: str, values: Values) -> Any:
    if not PLACEHOLDER.fullmatch(text):
        return text
    shape = r"-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]{1,15})?"
    return msgspec.json.decode(_fill(text, values, _shaped(shape, "a number")))


def _shaped(shape: str, purpose: str) -> Callable[[str, str], str]:
    """A guard that refuses any value which does not match the regular expression `shape`."""

    def guard(value: str, name: str) -> str:
        if not re.fullmatch(shape, value, re.ASCII | re.IGNORECASE):
            message = (
                f"Your {name} ({quoted(value)}) cannot be {purpose}."
                " Ask for a certificate or token with another value."
            )
            raise Refused(Reason.ATTRIBUTE_UNUSABLE, message, data={"attribute": name})
        return value

    return guard
