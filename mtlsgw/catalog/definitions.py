"""Removes the malformed fields from a backend's definitions of tools, prompts and resources.

The MCP SDKs validate a list as a whole. One field of the wrong type would make a client reject the
entries of every backend.
"""

from typing import Any

from mtlsgw.protocol.messages import Json

MAX_DEPTH = 100

# The type that the protocol gives each field.
HINTS = ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")
ANNOTATION_TYPES: dict[str, type] = {"title": str, **dict.fromkeys(HINTS, bool)}
SCHEMA_TYPES: dict[str, type] = {"$schema": str, "properties": dict, "required": list}
FIELD_TYPES: dict[str, type] = {"title": str, "description": str, "icons": list}
FIELD_TYPES |= dict.fromkeys(("annotations", "execution", "outputSchema", "_meta"), dict)
COMMON_TYPES = {key: FIELD_TYPES[key] for key in ("title", "description", "icons", "_meta")}
ARGUMENT_TYPES = COMMON_TYPES | {"name": str, "required": bool}
RESOURCE_TYPES = COMMON_TYPES | {"name": str, "mimeType": str, "size": int, "annotations": dict}
AUDIENCE_TYPES: dict[str, Any] = {"audience": list, "priority": int | float, "lastModified": str}


def well_formed(definition: Json) -> Json:
    """A copy of a tool's definition without fields of the wrong type. Unknown fields are kept."""
    kept = _typed_entry(definition, FIELD_TYPES, ANNOTATION_TYPES)
    return kept | {"inputSchema": _input_schema(kept.get("inputSchema"))}


def well_formed_prompt(prompt: Json) -> Json:
    """As `well_formed`, for a prompt. Arguments without a name are dropped."""
    kept = _typed_entry(prompt, COMMON_TYPES | {"arguments": list}, {})
    if "arguments" in kept:
        arguments = (_typed(argument, ARGUMENT_TYPES) for argument in kept["arguments"])
        kept["arguments"] = [argument for argument in arguments if "name" in argument]
    return kept


def well_formed_resource(entry: Json) -> Json:
    """As `well_formed`, for a resource or a template. One without a name is named by its URI."""
    kept = _typed_entry(entry, RESOURCE_TYPES, AUDIENCE_TYPES)
    kept.setdefault("name", str(entry.get("uriTemplate") or entry.get("uri")))
    return kept


def is_too_deep(definition: Json) -> bool:
    """Whether a definition is nested so deeply that clients would reject the whole list."""
    level: list[Any] = [definition]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def _typed_entry(entry: Json, types: dict[str, type], annotation_types: dict[str, type]) -> Json:
    kept = _typed(entry, types)
    if "annotations" in kept and annotation_types:
        kept["annotations"] = _typed(kept["annotations"], annotation_types)
    if "icons" in kept:
        kept["icons"] = [i for i in kept["icons"] if "src" in _typed(i, {"src": str})]
    if "_meta" in kept:  # Only the gateway may speak under its own prefix.
        kept["_meta"] = {k: v for k, v in kept["_meta"].items() if not k.startswith("mtlsgw/")}
    return kept


def _input_schema(schema: Any) -> Json:
    kept: Json = _typed(schema, SCHEMA_TYPES) | {"type": "object"}
    if "required" in kept:
        kept["required"] = [name for name in kept["required"] if isinstance(name, str)]
    if "properties" in kept:
        kept["properties"] = {name: _as_object(part) for name, part in kept["properties"].items()}
    return kept


def _as_object(schema: Any) -> Json:
    """A schema as an object. JSON Schema also allows `true` and `false`, but clients do not."""
    return {"not": {}} if schema is False else _typed(schema, {})


def _typed(value: Any, types: dict[str, type]) -> Json:
    """The fields of `value` that have their type in `types`, or are not in `types` at all."""
    fields = value.items() if isinstance(value, dict) else ()
    return {key: item for key, item in fields if isinstance(item, types.get(key, object))}
