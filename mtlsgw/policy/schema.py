"""JSON Schema validation that fetches nothing and cannot be made to hang.

Schemas come from two places, and are treated in opposite ways:

- The operator writes argument rules. `strict` rejects any mistake in them, because a keyword that
  is ignored would allow too much.
- A backend supplies each tool's `inputSchema`. `input_validator` leaves out the parts that cannot
  be used, so that a careless schema does not make its tool unusable.

The library (jsonschema_rs) answers "is this valid?" in bounded time. But its error reports can take
time and memory that are exponential in the value's depth. So `Validator` looks for the error with a
rewritten schema that has no branches to explore.
"""

import difflib
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

import jsonschema_rs
import msgspec

from mtlsgw.policy.values import as_list, copied, quoted
from mtlsgw.protocol.messages import Json, normalize_numbers
from pki.names import printable

_KEYWORDS_BY_TYPE = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format",
    "array": "items prefixItems minItems maxItems uniqueItems contains minContains maxContains"
    " unevaluatedItems",
    "object": "properties patternProperties additionalProperties propertyNames required"
    " minProperties maxProperties dependentRequired dependentSchemas unevaluatedProperties",
}
# From a keyword to the type of value that it applies to.
IMPLIED = {word: kind for kind, words in _KEYWORDS_BY_TYPE.items() for word in words.split()}
TYPES = (*_KEYWORDS_BY_TYPE, "integer", "boolean", "null")
# Keywords by what their value is: a schema, a list of schemas, or schemas by name.
ONE_SCHEMA = {"not", "if", "then", "else", "items", "contains", "propertyNames"}
ONE_SCHEMA |= {"additionalProperties", "unevaluatedProperties", "unevaluatedItems"}
SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
# The JSON Schema keywords that a rule may use.
RULE_KEYWORDS = {"type", "const", "enum", "title", "description", "examples"}
RULE_KEYWORDS |= IMPLIED.keys() | ONE_SCHEMA | SCHEMA_LISTS
# Not JSON Schema: the gateway acts on these itself, and only directly on an argument.
GATEWAY_KEYWORDS = {"default", "optional", "under", "hosts"}


# Keywords whose subschemas apply to the same value as their parent, not to a part of it.
IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
IN_PLACE |= {"dependentSchemas", "dependencies"}
# Leaving out a check inside one of these could refuse what the schema allows.
NOT_MONOTONIC = ("oneOf", "not", "if")
NULL = {"type": "null"}

MAX_ERROR_LENGTH = 400
MAX_REPAIRS = 32
MAX_CHAIN = 48  # The library's stack grows to this many levels for each level of a value.

Steps = list[str | int]  # A path of keys and indexes.


class Validator:
    """A compiled schema. Raises ValueError for a schema that cannot be used."""

    def __init__(self, schema: Any, *, formats: bool) -> None:
        self._schema, self._formats = schema, formats
        self.is_valid = _compile(schema, formats).is_valid

    @cached_property
    def _error_finder(self) -> jsonschema_rs.Validator:
        try:
            return _compile(_for_finding_errors(self._schema), self._formats)
        except ValueError:
            return _compile(True, self._formats)

    def describe_error(self, value: Any, *path: str) -> str:
        """Say which field of an invalid value is wrong, and how. `path` is where the value is."""
        steps: list[str | int] = [*path]
        problem = "the value has none of the allowed forms"
        try:
            self._error_finder.validate(value)
        except jsonschema_rs.ValidationError as error:
            steps += error.instance_path
            if error.schema_path[-1:] != ["not"]:
                problem = first_line(error)
        return f"{quoted('.'.join(map(str, steps)))}: {problem}" if steps else problem


def first_line(error: Exception) -> str:
    """The first line of an error, shortened and made safe for a message."""
    line = printable(str(error).partition("\n")[0][:MAX_ERROR_LENGTH])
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
        mask="the value",  # Errors are logged, so they must not quote an argument's value.
    )


def _for_finding_errors(original: Json) -> Json:
    """Rewrite a schema so that the search for an error never follows two branches.

    The result only words the error. The original schema decides whether a value is valid.
    """
    schema: Json = copied(original)
    references = []
    parts = [(part, follow(schema, part.get("$ref"))) for _, part in subschemas(schema)]
    for part, target in parts:
        demands = [_unbranch(word, part.pop(word)) for word in ("anyOf", "oneOf") if word in part]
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


def _unbranch(word: str, branches: Any) -> Json:
    """Rewrite an `anyOf` or a `oneOf` so that the library collects no errors from its branches.

    "X or null" is common, and becomes a condition, so that the error can still name a field of X.
    """
    others = [branch for branch in as_list(branches) if branch != NULL]
    if len(others) == 1 and NULL in branches:
        return {"if": NULL, "else": others[0]}
    return {"not": {"not": {word: branches}}}


class _UniqueItems:
    """`uniqueItems` in linear time. The library compares integers over 64 bits pair by pair."""

    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        self._wanted = value

    def validate(self, instance: Any) -> None:
        if self._wanted and isinstance(instance, list):
            items = normalize_numbers(instance)  # In JSON Schema, 1.0 equals 1.
            distinct = {msgspec.json.encode(item, order="sorted") for item in items}
            if len(distinct) < len(instance):
                raise ValueError("the list has an item twice")


# The operator's rules


def strict(schema: Any, imply: bool = True) -> Any:
    """Check a rule's schema, and add the types that its keywords imply. Raises ValueError.

    In plain JSON Schema, `maximum: 100` accepts the string "9999". With the type added, it does
    not.
    """
    if not isinstance(schema, dict):
        return schema
    result = {word: _strict_part(word, value, imply) for word, value in schema.items()}
    if "if" not in schema and (inert := sorted(schema.keys() & {"then", "else"})):
        raise ValueError(f"{inert[0]} checks nothing without if; add one")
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
    if word in GATEWAY_KEYWORDS:
        raise ValueError(f"{word} works only directly on an argument, not inside another keyword")
    if word not in RULE_KEYWORDS:
        close = difflib.get_close_matches(word, sorted(RULE_KEYWORDS | GATEWAY_KEYWORDS), n=1)
        remedy = f"did you mean {close[0]}?" if close else "see docs/reference/policy.md"
        raise ValueError(f"{quoted(word)} is not a keyword of rules; {remedy}")


def _implied_type(schema: Json) -> str | None:
    kinds = {IMPLIED[word]: word for word in schema if word in IMPLIED}
    if "type" in schema:
        stated = ["number" if kind == "integer" else kind for kind in as_list(schema["type"])]
        if inert := [word for kind, word in kinds.items() if kind not in stated]:
            raise ValueError(f"{inert[0]} says nothing about the type {quoted(schema['type'])}")
        return None
    if len(kinds) > 1:
        raise ValueError(f"{' and '.join(kinds.values())} are for different types; use anyOf")
    return next(iter(kinds), None)


# A backend's input schemas


def input_validator(schema: Any) -> tuple[Validator, list[str]]:
    """Return a validator for the usable parts of a schema, and a note on each part left out."""
    if not isinstance(schema, dict):
        return Validator(True, formats=False), ["it is missing or not an object"]
    if longest_chain(schema, MAX_CHAIN) >= MAX_CHAIN:
        return Validator(True, formats=False), ["its references nest too deeply to be checked"]
    notes: list[str] = []
    for _ in range(MAX_REPAIRS):
        try:
            return Validator(schema, formats=False), notes
        except ValueError as error:
            schema = copied(schema)
            if not (repairs := _repair(schema, error)):
                notes.append(first_line(error))
                break
            notes += repairs
    return Validator(True, formats=False), [*notes, "so none of it is checked"]


def _repair(schema: Json, error: ValueError) -> list[str]:
    """Remove the cause of a compile error, in place. Returns a note, or none if that failed."""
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
    """Remove the bad keyword at `path`, and any keyword that would be stricter without it.

    Returns what was removed, quoted, or None if it was not found.
    """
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


# Walking a schema, which may be malformed


def subschemas(schema: Json) -> Iterator[tuple[Steps, Json]]:
    """The schema and every schema inside it, each with its path. References are not followed."""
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
    """The target of a local `$ref` such as `#/$defs/point`, or None."""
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
    """The `$ref` for a path."""
    steps = (quote(str(step).replace("~", "~0").replace("/", "~1")) for step in path)
    return "/".join(["#", *steps])


def longest_chain(schema: Json, limit: int) -> int:
    """An upper bound on how many nested subschemas apply to one value.

    Counting stops at `limit`, which a circle of references always reaches.
    """
    parts = [part for _, part in subschemas(schema)]
    rebased = any("$id" in part or "id" in part for part in parts[1:])
    # References that `follow` cannot resolve may lead anywhere, so each may begin another chain.
    jumps = sum(
        word != "$ref" or rebased or follow(schema, part[word]) is None
        for part in parts
        for word in ("$ref", "$dynamicRef", "$recursiveRef")
        if word in part
    )
    length = 0
    while parts and length < limit:
        inner = (child for part in parts for child in _same_value_subschemas(schema, part))
        parts = list({id(child): child for child in inner if isinstance(child, dict)}.values())
        length += 1 + jumps
    return length


def _same_value_subschemas(schema: Json, part: Json) -> list[Any]:
    """The subschemas that apply to the same value as `part`."""
    direct = [child for steps, child in _children(part) if steps[0] in IN_PLACE]
    return [*direct, follow(schema, part.get("$ref"))]


def declared_arguments(schema: Any) -> frozenset[str]:
    """The names in `properties` and `required`, at the schema's top level or in its branches."""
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
            pending += _same_value_subschemas(schema, {k: v for k, v in part.items() if k != "not"})
    return frozenset(names)
