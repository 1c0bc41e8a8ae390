"""Reading and validating a secret's value. No error message here quotes one."""

import re
from pathlib import Path

from pki.errors import UserError

MIN_LENGTH = 6  # Anything shorter occurs by chance.
MAX_BYTES = 32 * 1024
# Generated passwords of letters alone are longer, mix their case, or cannot be pronounced.
WORD = re.compile(r"(?!.*(?i:[^aeiouy]){5})(?:[A-Z]{1,15}|[A-Za-z][a-z]{0,14})")
COMMON_TEXT = "is a plain word or very short, so it is scrubbed only where it is labelled as secret"


def is_common_text(value: str) -> bool:
    """Whether replies are likely to hold the value anyway: it is a plain word, or very short."""
    return len(value) < MIN_LENGTH or bool(WORD.fullmatch(value))


def clean_value(value: str, what: str) -> str:
    """Validate a value, and strip the BOM, line ends and spaces that editors and terminals add.

    `what` names the secret in the UserError for an unusable value.
    """
    value = value.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in value):
        raise UserError(f"{what} is not UTF-8 text; save it as UTF-8, or encode it as base64")
    if not value:
        raise UserError(f"{what} is empty; give it a value")
    if len(value.encode()) > MAX_BYTES:
        raise UserError(f"{what} is over {MAX_BYTES // 1024} KiB; use a shorter one")
    return value


def decode_value(data: bytes, what: str) -> str:
    return clean_value(data.decode(errors="surrogateescape"), what)


def read_value(file: Path, name: str) -> str:
    what = f"the secret {name} in {file}"
    try:
        if file.exists() and not file.is_file():  # Opening a pipe would wait for ever.
            raise UserError(f"cannot read {what}: it is not a regular file")
        if file.stat().st_size > 2 * MAX_BYTES:
            raise UserError(f"{what} is over {MAX_BYTES // 1024} KiB; use a shorter one")
        return decode_value(file.read_bytes(), what)
    except OSError as error:
        raise UserError(f"cannot read {what}: {error.strerror}") from None
