"""Repairs arguments that do not fit a tool's input schema, where only one reading is possible.

- A required member that is missing gets the schema's default.
- A string, where the schema takes none, is read as JSON, if that loses nothing and gives a type
  that the schema takes there.

Nothing here allows a call. The result is checked from the start, as if the client had sent it.
"""

import json
import math
from collections.abc import Container
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from mtlsgw.policy.cost import NotQuick
from mtlsgw.policy.schema import follow
from mtlsgw.policy.values import as_list
from mtlsgw.protocol.counting import ValueCount, counts
from mtlsgw.protocol.messages import Json, encode, too_deep, too_many_values
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Limits

KINDS: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
KINDS |= {list: "array", dict: "object", type(None): "null"}
ANY_KIND = frozenset(KINDS.values())
# Where the arguments lie in a request, and how many other values even the shortest one has.
ARGUMENTS_LEVEL, ENVELOPE_VALUES = 3, 6
QUICK_STEPS, BYTES_PER_STEP = 2000, 64  # A step takes a few microseconds.


class Repaired(NamedTuple):
    """Arguments after a repair, and the values that it added to the request."""

    arguments: Json
    added: ValueCount


def repair(
    schema: Any, arguments: Json, filled: Container[str], limits: Limits, steps: float = math.inf
) -> Repaired | None:
    """None if there is nothing to repair. The input is not changed.

    `filled` names the arguments that get a default from elsewhere. Raises Refused if the result
    would pass a limit, and NotQuick after that many steps.
    """
    run = _Repair(schema, filled, limits, steps)
    repaired = run.value(arguments, [schema], ARGUMENTS_LEVEL)
    return Repaired(repaired, run.added) if run.changed else None


class _Repair:
    """One walk over the arguments. `schemas` are always those that a value must all fit."""

    def __init__(self, root: Any, filled: Container[str], limits: Limits, steps: float) -> None:
        self._root, self._filled, self._limits, self._steps = root, filled, limits, steps
        self._kinds_by_id: dict[int, frozenset[str]] = {}
        self._values, self._default_bytes = ENVELOPE_VALUES, 0
        self.changed, self.added = False, ValueCount(0, 0)

    def _step(self, count: float = 1) -> None:
        self._steps -= count
        if self._steps < 0:
            raise NotQuick

    # Values

    def value(self, value: Any, schemas: list[Any], level: int) -> Any:
        self._step(1 + len(schemas))
        self._values += 1
        if self._values > self._limits.values:
            raise too_many_values(self._limits.values)
        if isinstance(value, str) and "string" not in (kinds := self._common_kinds(schemas)):
            value = self._converted(value, kinds)
        if not isinstance(value, dict | list):
            return value
        if level > self._limits.nesting:
            raise too_deep(self._limits.nesting)
        self._step(len(value))
        parts = self._parts(schemas, value)
        if isinstance(value, list):
            return [
                self.value(item, [_item_schema(part, index) for part in parts], level + 1)
                for index, item in enumerate(value)
            ]
        given = self._filled if level == ARGUMENTS_LEVEL else ()
        return {
            name: self.value(item, [_member_schema(part, name) for part in parts], level + 1)
            for name, item in (value | self._defaults(value, parts, given)).items()
        }

    def _converted(self, text: str, kinds: frozenset[str]) -> Any:
        """What the text stands for, or else the text."""
        self._step(len(text) / BYTES_PER_STEP)
        if text.lstrip().startswith(("[", "{")) and kinds.isdisjoint(("array", "object")):
            return text
        count = self._count(text.encode())
        try:
            value = _read(text.lower() if text in ("True", "False") else text)
        except ValueError:
            return text
        except RecursionError:
            raise too_deep(self._limits.nesting) from None
        if isinstance(value, float) and "number" not in kinds and Decimal(text) == int(value):
            value = int(value)
        if KINDS[type(value)] not in kinds:
            return text
        self._add(count._replace(values=count.values - 1))
        return value

    def _defaults(self, value: Json, parts: list[Json], given: Container[str]) -> Json:
        found: Json = {}
        for name in (name for part in parts for name in _list(part, "required")):
            self._step(len(parts))
            if not isinstance(name, str) or name in value or name in given or name in found:
                continue
            own = self._parts([_member_schema(part, name) for part in parts], None)
            if texts := [encode(part["default"]) for part in own if "default" in part]:
                self._step(sum(map(len, texts)) / BYTES_PER_STEP)
                self._default_bytes += len(name) + len(texts[0])
                if self._default_bytes > self._limits.request_size:
                    message = "With its schema's defaults the request is too large. Send less."
                    raise Refused(Reason.TOO_LARGE, message)
                self._add(self._count(texts[0]))
                found[name] = msgspec.json.decode(texts[0])
        return found

    def _count(self, text: bytes) -> ValueCount:
        """The values in JSON text. Too many are refused before they are parsed."""
        for count in counts(text):
            if self.added.values + count.values > self._limits.values:
                raise too_many_values(self._limits.values)
        return count

    def _add(self, count: ValueCount) -> None:
        self.changed = True
        values, containers = self.added
        self.added = ValueCount(values + count.values, containers + count.containers)

    # Schemas, which may be malformed

    def _common_kinds(self, schemas: list[Any]) -> frozenset[str]:
        return ANY_KIND.intersection(*map(self._kinds, schemas))

    def _kinds(self, schema: Any) -> frozenset[str]:
        """The types that a schema may take. It certainly takes no other."""
        if not isinstance(schema, dict):
            return ANY_KIND
        if (known := self._kinds_by_id.get(id(schema))) is not None:
            return known
        self._kinds_by_id[id(schema)] = ANY_KIND  # For a reference back to this one.
        kinds = self._common_kinds(self._all_of(schema))
        if stated := {kind for kind in as_list(schema.get("type")) if isinstance(kind, str)}:
            kinds &= (stated | {"integer"}) if "number" in stated else stated
        if choices := _choices(schema):
            self._step(len(choices) / BYTES_PER_STEP)
            listed = {KINDS[type(choice)] for choice in choices}
            kinds &= (listed | {"integer"}) if "number" in listed else listed
        for branches in _unions(schema):
            self._step(len(branches))
            kinds &= frozenset[str]().union(*map(self._kinds, branches))
        self._kinds_by_id[id(schema)] = kinds
        return kinds

    def _all_of(self, schema: Json) -> list[Any]:
        self._step(1 + len(branches := _list(schema, "allOf")))
        return [*branches, follow(self._root, schema.get("$ref"))]

    def _parts(self, schemas: list[Any], value: Json | list[Any] | None) -> list[Json]:
        """The schemas, and those in them that certainly apply to this value too."""
        found, pending = dict[int, Json](), schemas[::-1]
        while pending:
            if isinstance(part := pending.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                pending += self._all_of(part)
                for branches in () if value is None else _unions(part):
                    possible = [each for each in branches if self._may_fit(each, value)]
                    pending += possible if len(possible) == 1 else ()
        return list(found.values())

    def _may_fit(self, branch: Any, value: Any) -> bool:
        """Whether a union's branch takes the value's type, and its tag, as in {"kind": "file"}."""
        self._step()
        if KINDS[type(value)] not in self._kinds(branch):
            return False
        for part in self._parts([branch], None) if isinstance(value, dict) else ():
            for name, item in value.items():
                tags = _choices(_member_schema(part, name))
                self._step(1 + len(tags) / BYTES_PER_STEP)
                if tags and all(isinstance(tag, str) for tag in tags) and item not in tags:
                    return False
        return True


def _list(schema: Json, word: str) -> list[Any]:
    return found if isinstance(found := schema.get(word), list) else []


def _unions(schema: Json) -> list[list[Any]]:
    return [branches for word in ("anyOf", "oneOf") if (branches := _list(schema, word))]


def _choices(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else _list(schema, "enum")


def _member_schema(schema: Json, name: str) -> Any:
    if isinstance(named := schema.get("properties"), dict) and name in named:
        return named[name]
    return None if "patternProperties" in schema else schema.get("additionalProperties")


def _item_schema(schema: Json, index: int) -> Any:
    first = _list(schema, "prefixItems") or _list(schema, "items")
    return first[index] if index < len(first) else schema.get("items")


# Reading JSON with no loss


def _read(text: str) -> Any:
    """Raises ValueError unless it is JSON whose value holds all that the text says."""
    msgspec.json.decode(text)  # It refuses what no request may hold, such as NaN.
    return json.loads(text, parse_float=_exact_float, object_pairs_hook=_distinct_keys)


def _exact_float(text: str) -> float:
    try:
        if Decimal(repr(number := float(text))) == Decimal(text):
            return number
    except ArithmeticError:
        pass
    raise ValueError("digits would be lost")


def _distinct_keys(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is there twice")
    return found
