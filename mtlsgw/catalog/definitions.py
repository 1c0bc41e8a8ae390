"""Keeping one backend's malformed definition from costing clients every other tool.

The SDKs check a list as a whole, and reject all of it for one mistyped field.
"""

from typing import Any

from mtlsgw.protocol.messages import Json

DEEPEST = 100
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
    """A copy without the fields whose type is not the protocol's. Unknown ones are kept."""
    kept = _described(definition, FIELD_TYPES, ANNOTATION_TYPES)
    return kept | {"inputSchema": _input_schema(kept.get("inputSchema"))}


def well_formed_prompt(prompt: Json) -> Json:
    kept = _described(prompt, COMMON_TYPES | {"arguments": list}, {})
    if "arguments" in kept:
        arguments = (_typed(argument, ARGUMENT_TYPES) for argument in kept["arguments"])
        kept["arguments"] = [argument for argument in arguments if "name" in argument]
    return kept


def well_formed_resource(entry: Json) -> Json:
    """Or a template. Either must have a name."""
    kept = _described(entry, RESOURCE_TYPES, AUDIENCE_TYPES)
    kept.setdefault("name", str(entry.get("uriTemplate") or entry.get("uri")))
    return kept


def _described(entry: Json, types: dict[str, type], annotation_types: dict[str, type]) -> Json:
    kept = _typed(entry, types)
    if "annotations" in kept and annotation_types:
        kept["annotations"] = _typed(kept["annotations"], annotation_types)
    if "icons" in kept:
        kept["icons"] = [i for i in kept["icons"] if "src" in _typed(i, {"src": str})]
    return kept


def _input_schema(schema: Any) -> Json:
    kept: Json = _typed(schema, SCHEMA_TYPES) | {"type": "object"}
    if "required" in kept:
        kept["required"] = [name for name in kept["required"] if isinstance(name, str)]
    if "properties" in kept:
        kept["properties"] = {name: _as_object(part) for name, part in kept["properties"].items()}
    return kept


def _as_object(schema: Any) -> Json:
    return {"not": {}} if schema is False else _typed(schema, {})


def _typed(value: Any, types: dict[str, type]) -> Json:
    fields = value.items() if isinstance(value, dict) else ()
    return {key: item for key, item in fields if isinstance(item, types.get(key, object))}


def is_too_deep(definition: Json) -> bool:
    level: list[Any] = [definition]
    for _ in range(DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True
