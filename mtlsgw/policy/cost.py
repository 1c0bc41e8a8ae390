"""Estimates how long checking a call's arguments can take, before any of it is done.

A check cannot be interrupted, so one that may be slow must not start on the event loop. The
estimates are for the worst case. One that is too high only sends the check to a worker.

The library applies each subschema to each value once at most. Matching a pattern takes time in
proportion to the length of the text, times that of the pattern with its counts written out.
"""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

from mtlsgw.policy.values import nested
from mtlsgw.protocol.messages import Json

QUICK_SECONDS = 0.01

# Seconds for each value, by keyword, and for each of a keyword's own values, as in a long `enum`.
PER_VALUE = {"multipleOf": 1e-5, "uniqueItems": 1e-5, "under": 3e-5, "hosts": 1e-5}
PER_PART = 5e-8
# Seconds for each character of a string or a key, by keyword, and for each state of a pattern.
PER_CHARACTER = {"minLength": 3e-9, "maxLength": 3e-9, "under": 1e-7, "hosts": 3e-8}
PER_CHARACTER |= dict.fromkeys(("format", "contentEncoding", "contentMediaType"), 1e-7)
PER_CHARACTER |= {"uniqueItems": 3e-8}
PER_STATE = 2e-8
# A schema with more than this is slow even to compile, so no check of it is quick.
MOST_PARTS, MOST_STATES = 5000, 10_000

REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
DEFINITIONS = {"$defs", "definitions"}
COUNT = r"\{\s*(\d*)\s*,?\s*(\d*)\s*\}"
TOKEN = re.compile(rf"{COUNT}|\[(?:\\.|[^\]\\])*+\]?|\\[pP]\{{[^}}]*+\}}?|\\?.", re.DOTALL)
UNICODE_CLASS_STATES = 50  # Such as \p{L}, which is slow to compile.
# One class and a bound on the length, as in ^[\p{L}\p{N}_-]{1,256}$. The library compiles no
# automaton for this: it counts the characters.
CLASS = r"\\[pP]\{\w+\}|\\[dswDSW]|\."
BOUNDED_CLASS = re.compile(rf"\^({CLASS}|\[(?:{CLASS}|\\[-.]|[^][\\])++\])\{{\d+(?:,\d+)?\}}\$")
PLACEHOLDER_STATES = 256
REGEX_FORMAT_STATES = 2000  # With `format: regex`, the value itself is compiled.


class NotQuick(Exception):
    """Work that began on the event loop has given up, so as not to hold it up."""


class Weight(NamedTuple):
    """The most seconds that a check takes for each value, and for each character."""

    value: float
    character: float

    def __or__(self, other: "Weight") -> "Weight":
        return Weight(self.value + other.value, self.character + other.character)


CANONICAL = Weight(2e-6, 2e-9)
WALKING = Weight(3e-7, 0)  # What `is_quick` itself takes.


class CheckCost:
    """The weight of each of a tool's arguments, by its input schema and its rules as written."""

    def __init__(self, schema: Any, rules: Iterable[tuple[str, Json]]) -> None:
        too_large = any(True for _ in islice(nested(schema), MOST_PARTS, None))
        schema = schema if isinstance(schema, dict) and not too_large else {}
        properties = own if isinstance(own := schema.get("properties"), dict) else {}
        rest = {k: v for k, v in schema.items() if k != "properties" and k not in DEFINITIONS}
        whole = weigh(schema)
        self._other = WALKING | (whole if _refers(rest) else weigh(rest))
        self._by_name = {
            name: self._other | (whole if _refers(part) else weigh(part))
            for name, part in properties.items()
        }
        for name, rule in rules:
            self._by_name[name] = self._by_name.get(name, self._other) | weigh(rule)
        too_large |= whole.character > PER_STATE * MOST_STATES
        self._budget = -1 if too_large else QUICK_SECONDS

    def is_quick(self, arguments: Json) -> bool:
        """Whether checking these arguments certainly takes no more than a few milliseconds."""
        left = self._budget
        for name, argument in arguments.items():
            per_value, per_character = self._by_name.get(name, self._other)
            left -= per_value + per_character * len(name)
            if type(argument) is str:
                left -= per_character * len(argument)
            elif left >= 0:
                left = _left_after(argument, left, per_value, per_character)
            if left < 0:
                return False
        return left >= 0


def is_quick_as_cbor(arguments: Json) -> bool:
    """Whether encoding them as canonical CBOR, which is slow for each key, is quick."""
    return _left_after(arguments, QUICK_SECONDS, *CANONICAL) >= 0


def _left_after(argument: Any, left: float, per_value: float, per_character: float) -> float:
    """It stops walking once nothing is left."""
    pending = [argument]
    while pending and left >= 0:
        value = pending.pop()
        if type(value) is str:
            left -= per_character * len(value)
        elif type(value) is list:
            left -= per_value * len(value)
            pending += value
        elif type(value) is dict:
            left -= per_value * len(value)
            pending += (*value, *value.values())
    return left


def _refers(schema: Any) -> bool:
    return any(isinstance(part, dict) and REFERENCES & part.keys() for part in nested(schema))


def weigh(schema: Any) -> Weight:
    """Counts every object in it as a subschema, so no dialect's keywords can hide one."""
    value = character = 0.0
    for part in nested(schema):
        value += PER_PART
        if isinstance(part, dict):
            value += sum(PER_VALUE.get(word, 0) for word in part)
            character += sum(PER_CHARACTER.get(word, 0) for word in part)
            character += PER_STATE * _pattern_states(part)
    return Weight(value, character)


def _pattern_states(part: Json) -> float:
    keyed = part.get("patternProperties")
    patterns = [part.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]
    total = sum(states(pattern) for pattern in patterns if isinstance(pattern, str))
    return total + (REGEX_FORMAT_STATES if part.get("format") == "regex" else 0)


def states(pattern: str) -> float:
    """About how many states a pattern has once its counts are written out: 202 for a[ab]{200}c."""
    if "{{" not in pattern and (bounded := BOUNDED_CLASS.fullmatch(pattern)):
        pattern = bounded[1]
    groups, last = [PLACEHOLDER_STATES * float(pattern.count("{{"))], 0.0
    for token in TOKEN.finditer(pattern):
        if token[1] or token[2]:
            times = max(float(token[1][:9] or 1), float(token[2][:9] or 1), 1)
            groups[-1] += last * (times - 1)
            last = min(last * times, 1e12)
        elif token[0] == "(":
            groups.append(0)
        elif token[0] not in "*+?":
            last = UNICODE_CLASS_STATES if "\\p" in token[0].lower() else 1
            if token[0] == ")" and len(groups) > 1:
                last = groups.pop()
            groups[-1] += last
    return sum(groups)
