"""JSON Schema validation that fetches nothing and cannot be made to hang.

The library answers "is it valid?" in bounded time, but its reports of errors can take time and
memory that are exponential in a value's depth. So errors are sought with a rewritten schema.
"""

import difflib
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

import jsonschema_rs
import msgspec

from mtlsgw.policy.values import as_list, copied, quoted
from mtlsgw.protocol.messages import Json
from pki.names import printable

# The JSON Schema that operators write in rules, read strictly.

_KEYWORDS_BY_TYPE = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format",
    "array": "items prefixItems minItems maxItems uniqueItems contains minContains maxContains"
    " unevaluatedItems",
    "object": "properties patternProperties additionalProperties propertyNames required"
    " minProperties maxProperties dependentRequired dependentSchemas unevaluatedProperties",
}
IMPLIED = {word: kind for kind, words in _KEYWORDS_BY_TYPE.items() for word in words.split()}
TYPES = (*_KEYWORDS_BY_TYPE, "integer", "boolean", "null")
ONE_SCHEMA = {"not", "if", "then", "else", "items", "contains", "propertyNames"}
ONE_SCHEMA |= {"additionalProperties", "unevaluatedProperties", "unevaluatedItems"}
SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
KNOWN = {"type", "const", "enum", "title", "description", "examples"}
KNOWN |= IMPLIED.keys() | ONE_SCHEMA | SCHEMA_LISTS
# Not JSON Schema: the gateway acts on these itself, and only directly on an argument.
OURS = {"default", "optional", "under", "hosts"}


def strict(schema: Any, imply: bool = True) -> Any:
    """The schema with the types that its keywords imply. Raises ValueError for a mistake."""
    if not isinstance(schema, dict):
        return schema
    result = {word: _strict_part(word, value, imply) for word, value in schema.items()}
    if "if" not in schema and (idle := sorted(schema.keys() & {"then", "else"})):
        raise ValueError(f"{idle[0]} checks nothing without if; add one")
    kind = _implied_type(schema)
    return {"type": kind, **result} if kind and imply else result


def _strict_part(word: str, value: Any, imply: bool) -> Any:
    _require_known(word)
    if word == "required" and isinstance(value, bool):
        raise ValueError("an argument with a rule is required unless it says optional: true")
    if word == "type" and not all(kind in TYPES for kind in as_list(value)):
        raise ValueError(f"{quoted(value)} is not a type; there are {quoted(TYPES)}")
    if word in ONE_SCHEMA:
        # A type implied under `not` or `if` would let every other type through.
        return strict(value, imply and word not in ("not", "if"))
    if word in SCHEMA_LISTS and isinstance(value, list):
        return [strict(part, imply) for part in value]
    if word in SCHEMA_MAPS and isinstance(value, dict):
        return {name: strict(part, imply) for name, part in value.items()}
    return value


def _require_known(word: str) -> None:
    if word in OURS:
        raise ValueError(f"{word} works only directly on an argument, not inside another keyword")
    if word not in KNOWN:
        close = difflib.get_close_matches(word, sorted(KNOWN | OURS), n=1)
        way_out = f"did you mean {close[0]}?" if close else "docs/policy.md lists those that are"
        raise ValueError(f"{quoted(word)} is not a keyword of rules; {way_out}")


def _implied_type(schema: Json) -> str | None:
    kinds = {IMPLIED[word]: word for word in schema if word in IMPLIED}
    if "type" in schema:
        stated = ["number" if kind == "integer" else kind for kind in as_list(schema["type"])]
        if idle := [word for kind, word in kinds.items() if kind not in stated]:
            raise ValueError(f"{idle[0]} says nothing about the type {quoted(schema['type'])}")
        return None
    if len(kinds) > 1:
        raise ValueError(f"{' and '.join(kinds.values())} are for different types; use anyOf")
    return next(iter(kinds), None)


# Finding one's way in a JSON Schema that may be malformed.

Steps = list[str | int]
IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
IN_PLACE |= {"dependentSchemas", "dependencies"}


def subschemas(schema: Json) -> Iterator[tuple[Steps, Json]]:
    pending: list[tuple[Steps, Any]] = [([], schema)]
    while pending:
        path, part = pending.pop()
        if isinstance(part, dict):
            yield path, part
            pending += [([*path, *steps], child) for steps, child in _children(part)]


def _children(part: Json) -> Iterator[tuple[Steps, Any]]:
    for word, value in part.items():
        if isinstance(value, list) and (word in SCHEMA_LISTS or word == "items"):
            for index, child in enumerate(value):
                yield [word, index], child
        elif word in ONE_SCHEMA or word == "additionalItems":
            yield [word], value
        elif isinstance(value, dict) and (
            word in SCHEMA_MAPS or word in ("$defs", "definitions", "dependencies")
        ):
            yield from (([word, name], child) for name, child in value.items())


def follow(schema: Json, reference: Any) -> Any:
    """What a `$ref` such as `#/$defs/point` leads to within the schema, if anything."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = schema
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


def pointer(path: Steps) -> str:
    """The `$ref` that leads along a path."""
    steps = (quote(str(step).replace("~", "~0").replace("/", "~1")) for step in path)
    return "/".join(["#", *steps])


def longest_chain(schema: Json, limit: int) -> int:
    """A bound on how many subschemas apply to one value, one within another, up to `limit`."""
    parts = [part for _, part in subschemas(schema)]
    rebased = any("$id" in part or "id" in part for part in parts[1:])
    # These may lead anywhere, so each may begin another chain.
    jumps = sum(
        word != "$ref" or rebased or follow(schema, part[word]) is None
        for part in parts
        for word in ("$ref", "$dynamicRef", "$recursiveRef")
        if word in part
    )
    length = 0
    while parts and length < limit:
        inner = (child for part in parts for child in _beside(schema, part))
        parts = list({id(child): child for child in inner if isinstance(child, dict)}.values())
        length += 1 + jumps
    return length


def _beside(schema: Json, part: Json) -> list[Any]:
    """The subschemas that apply to the same value as `part`."""
    direct = [child for steps, child in _children(part) if steps[0] in IN_PLACE]
    return [*direct, follow(schema, part.get("$ref"))]


def declared_arguments(schema: Any) -> frozenset[str]:
    """The properties that the schema names, at its top or in a branch of its top."""
    names: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        part = pending.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(part.get("properties"), dict):
                names.update(part["properties"])
            if isinstance(part.get("required"), list):
                names.update(name for name in part["required"] if isinstance(name, str))
            pending += _beside(schema, {k: v for k, v in part.items() if k != "not"})
    return frozenset(names)


# JSON Schema validation that fetches nothing and cannot be made to hang.
#
# The library answers "is it valid?" in bounded time, but its reports of errors can take time and
# memory that are exponential in a value's depth. So errors are sought with a rewritten schema.

LONGEST_COMPLAINT = 400
NULL = {"type": "null"}


class Validator:
    def __init__(self, schema: Any, *, formats: bool) -> None:
        """Raises ValueError for a schema that cannot be used."""
        self._schema, self._formats = schema, formats
        self.is_valid = _compile(schema, formats).is_valid

    @cached_property
    def _finder(self) -> jsonschema_rs.Validator:
        try:
            return _compile(_for_finding_errors(self._schema), self._formats)
        except ValueError:
            return _compile(True, self._formats)

    def complaint(self, value: Any, *path: str) -> str:
        """Which field of an invalid value is wrong, and how."""
        steps: list[str | int] = [*path]
        fault = "the value has none of the allowed forms"
        try:
            self._finder.validate(value)
        except jsonschema_rs.ValidationError as error:
            steps += error.instance_path
            if error.schema_path[-1:] != ["not"]:
                fault = first_line(error)
        return f"{quoted('.'.join(map(str, steps)))}: {fault}" if steps else fault


def first_line(error: Exception) -> str:
    line = printable(str(error).partition("\n")[0][:LONGEST_COMPLAINT])
    if line.endswith('is not a "regex"'):
        return "a pattern is malformed, too large, or uses look-around or back-references"
    return line


def _compile(schema: Any, formats: bool) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(
        schema,
        offline=True,
        pattern_options=jsonschema_rs.RegexOptions(),
        validate_formats=formats,
        ignore_unknown_formats=not formats,
        keywords={"uniqueItems": _UniqueItems},
        mask="the value",  # Complaints reach logs, where arguments' values must not.
    )


def _for_finding_errors(original: Json) -> Json:
    """The same demands, put so that the search for an error never takes two branches."""
    schema: Json = copied(original)
    references = []
    parts = [(part, follow(schema, part.get("$ref"))) for _, part in subschemas(schema)]
    for part, target in parts:
        demands = [_undivided(word, part.pop(word)) for word in ("anyOf", "oneOf") if word in part]
        if "$ref" in part:
            references.append((reference := {"$ref": part.pop("$ref")}, target))
            demands.append({"if": reference, "else": reference})
        if demands:
            part["allOf"] = [*part.get("allOf", []), *demands]
            part.pop("unevaluatedProperties", None)
            part.pop("unevaluatedItems", None)
    places = {id(part): path for path, part in subschemas(schema)}
    for reference, target in references:
        if id(target) in places:  # It may have moved.
            reference["$ref"] = pointer(places[id(target)])
    return schema


def _undivided(word: str, branches: Any) -> Json:
    others = [branch for branch in as_list(branches) if branch != NULL]
    if len(others) == 1 and NULL in branches:
        return {"if": NULL, "else": others[0]}
    return {"not": {"not": {word: branches}}}


class _UniqueItems:
    """The library's own compares integers beyond 64 bits pair by pair."""

    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        self._wanted = value

    def validate(self, instance: Any) -> None:
        if self._wanted and isinstance(instance, list):
            distinct = {msgspec.json.encode(_normal(item), order="sorted") for item in instance}
            if len(distinct) < len(instance):
                raise ValueError("the list has an item twice")


def _normal(value: Any) -> Any:
    """In JSON Schema, 1.0 is 1."""
    if isinstance(value, dict):
        return {key: _normal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normal(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


# A tool's own `inputSchema`, which may be sloppy.

MOST_REPAIRS = 32
LONGEST_CHAIN = 48  # Times a value's depth, this is how deep the library's stack grows.
# Leaving out a check inside one of these could refuse what the schema allows.
NOT_MONOTONIC = ("oneOf", "not", "if")


def input_validator(schema: Any) -> tuple[Validator, list[str]]:
    """A validator for as much of the schema as can be used, and what had to be left out."""
    if not isinstance(schema, dict):
        return Validator(True, formats=False), ["it is missing or not an object"]
    if longest_chain(schema, LONGEST_CHAIN) >= LONGEST_CHAIN:
        return Validator(True, formats=False), ["its references nest too deeply to be checked"]
    faults: list[str] = []
    for _ in range(MOST_REPAIRS):
        try:
            return Validator(schema, formats=False), faults
        except ValueError as error:
            schema = copied(schema)
            if not (repairs := _repair(schema, error)):
                faults.append(first_line(error))
                break
            faults += repairs
    return Validator(True, formats=False), [*faults, "so none of it is checked"]


def _repair(schema: Json, error: ValueError) -> list[str]:
    path = error.instance_path if isinstance(error, jsonschema_rs.ValidationError) else []
    if path and (dropped := _drop(schema, path)):
        return [f"{dropped} is not checked: {first_line(error)}"]
    for path, part in subschemas(schema):
        if "$ref" in part and follow(schema, part["$ref"]) is None:
            reference = quoted(part["$ref"])
            return [f"{_drop(schema, [*path, '$ref'])} is not checked: {reference} is not in it"]
    if "$schema" in schema:
        return [f"its dialect {quoted(schema.pop('$schema'))} is read as JSON Schema 2020-12"]
    return []


def _drop(schema: Json, path: Steps) -> str | None:
    """Remove the keyword at fault, and whatever its absence would make stricter."""
    owners = [(p, part) for p, part in subschemas(schema) if p == path[: len(p)] and p != path]
    owners.sort(key=lambda owner: len(owner[0]))
    at, owner = next((o for o in owners if path[len(o[0])] in NOT_MONOTONIC), owners[-1])
    keyword = str(path[len(at)])
    if keyword not in owner:
        return None
    if keyword in SCHEMA_MAPS - {"patternProperties"} and len(path) > len(at) + 1:
        owner[keyword][path[len(at) + 1]] = True
        return quoted("/".join(map(str, path[: len(at) + 2])))
    del owner[keyword]
    if keyword in ("properties", "patternProperties"):
        owner.pop("additionalProperties", None)
    for _, part in owners:
        part.pop("unevaluatedProperties", None)
    return quoted("/".join(map(str, [*at, keyword])))
