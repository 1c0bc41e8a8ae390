"""Renders untrusted text for an approver, so that no character is hidden or reorders the text.

Control, format and invisible characters are replaced by their code points in double brackets.
"""

import re
import unicodedata
from typing import Any

import msgspec

from mtlsgw.protocol.messages import encode, is_json

OPEN, CLOSE = "\u27e6", "\u27e7"
# JSON is not indented if that multiplies its length by more than this, as deep nesting can.
MAX_GROWTH = 8
NOT_PLAIN = re.compile(r"[^\n -~]")
# Characters that Unicode classes as letters, marks or symbols, but that draw nothing: the rest of
# Default_Ignorable_Code_Point, and two blanks. Also the brackets, so text cannot fake a marker.
BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    f"\U0001d159\U000e0100-\U000e01ef{OPEN}{CLOSE}]"
)


def visible(text: str, *, lines: bool = False) -> str:
    """Replace each character that would not show as itself. With `lines`, keep line feeds."""
    shown = NOT_PLAIN.sub(lambda match: _shown(match[0]), text)
    return shown if lines else shown.replace("\n", _code_point("\n"))


def visible_value(value: Any) -> str:
    """Render a value as JSON. A string has no quotes, unless it could be misread without them."""
    if isinstance(value, str) and value and value == value.strip() and not is_json(value):
        return visible(value, lines=True)
    compact = encode(value)
    indented = msgspec.json.format(compact, indent=2)
    fits = len(indented) <= MAX_GROWTH * len(compact)
    return visible((indented if fits else compact).decode(), lines=True)


def _shown(character: str) -> str:
    hides = unicodedata.category(character)[0] in "CZ" or BLANK.match(character)
    return _code_point(character) if hides else character


def _code_point(character: str) -> str:
    return f"{OPEN}U+{ord(character):04X}{CLOSE}"
