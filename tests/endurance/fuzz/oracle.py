"""JSON as the standard library reads it: a second opinion on msgspec."""

import json
import re

NOT_JSON = object()


def _refuse(constant):
    raise ValueError(constant)


def loads(data, errors="strict"):
    try:
        return json.loads(data.decode(errors=errors), parse_constant=_refuse)
    except (ValueError, RecursionError):
        return NOT_JSON


def loads_repaired(data):
    """With U+FFFD for each broken character."""
    if (value := loads(data, "replace")) is NOT_JSON:
        return value
    return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))


def same(one, other):
    """Unlike ==, it tells 1 from 1.0 and from true."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def fields(data, count):
    """The input as that many texts, split at line ends."""
    return [*data.decode(errors="replace").split("\n", count - 1), *[""] * count][:count]
