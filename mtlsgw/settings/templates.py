"""`{{source:name}}` placeholders. Text is expanded once: a value is never read as a template."""

import re
from collections.abc import Callable

from mtlsgw.protocol.refusals import Reason, Refused

PLACEHOLDER = re.compile(r"\{\{\s*([A-Za-z_][\w-]*)(?:\s*:\s*([^{}\s]+))?\s*\}\}")
_SOURCE = "(?:cert|token|secret|user-secret)"
_MISTYPED = re.compile(
    rf"\{{\{{\s*(?:{_SOURCE}|home)\b|(?<!\$)\{{(?:{_SOURCE}:[\w.-]+\}}|home\}}\}})"
)
SECRET_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
SECRET_SOURCES = ("secret", "user-secret")
# For each source of a caller's values: what messages call the credential, and one value in it.
CREDENTIALS = {"cert": ("certificate", "attribute"), "token": ("token", "claim")}


def references(text: str) -> list[tuple[str, str]]:
    """Each placeholder's source and name; `{{home}}` has an empty name."""
    return PLACEHOLDER.findall(text)


def is_mistyped(text: str) -> bool:
    """Whether the text holds what looks like a broken placeholder.

    Read as plain text, `/srv/{{cert:name}` would be one folder that every caller shares.
    """
    return bool(_MISTYPED.search(PLACEHOLDER.sub("", text)))


def expand(text: str, value_of: Callable[[str, str], str]) -> str:
    """Replace each placeholder with `value_of(source, name)`."""
    return PLACEHOLDER.sub(lambda match: value_of(match[1], match[2] or ""), text)


def is_personal(text: str) -> bool:
    """Whether the text uses a value from the caller's certificate or token."""
    return any(source in CREDENTIALS for source, _ in references(text))


def as_segment(value: str, name: str) -> str:
    """Return a caller's value if it is safe as one segment of a path or a command.

    Raises Refused if it could name another folder, or be read as an option.
    """
    if value in ("", ".", "..") or value.startswith(("-", "~")) or re.search(r"[/\\]", value):
        message = (
            f"Your {name} ({value!r}) cannot be part of a path or a command."
            " Ask for a certificate or token with another value."
        )
        raise Refused(Reason.ATTRIBUTE_UNUSABLE, message)
    return value
