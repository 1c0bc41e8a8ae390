"""The rules for names, other text and serial numbers, which the CA and the gateway share.

Text from a certificate ends up in paths, environments, pages and logs, so it must be safe there.
"""

import re
import unicodedata
from typing import TYPE_CHECKING

from pki.errors import UserError

if TYPE_CHECKING:
    from cryptography import x509

MAX_NAME_BYTES = 64  # ub-common-name in RFC 5280.

# Controls, invisible formatting (such as right-to-left overrides), surrogates and line breaks.
INVISIBLE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})

MIN_START_DIGITS = 8  # The shortest prefix that may stand for a whole serial.


def check_text(text: str, what: str) -> None:
    """Refuse text that is empty, has invisible characters, or starts or ends with a space."""
    if not text:
        raise UserError(f"{what} is empty")
    if any(unicodedata.category(character) in INVISIBLE_CATEGORIES for character in text):
        raise UserError(f"{what} {text!r:.80} has a control or invisible character; remove it")
    if text != text.strip():
        raise UserError(f"{what} {text!r:.80} starts or ends with a space; remove it")


def check_common_name(text: str, what: str) -> None:
    check_text(text, what)
    if len(text.encode()) > MAX_NAME_BYTES:
        raise UserError(f"{what} {text!r:.80} is over {MAX_NAME_BYTES} bytes long; shorten it")


def check_name(text: str) -> None:
    """Refuse an identity's name that has other spellings, or is unsafe in a path or a command."""
    check_common_name(text, "the name")
    if "/" in text or "\\" in text:
        raise UserError(f"the name {text!r} has a slash; names become parts of paths, so remove it")
    if text.startswith(("-", ".", "~")):
        raise UserError(f"the name {text!r} starts with {text[0]!r}; start it with a letter")
    if any(character.isspace() and character != " " for character in text):
        raise UserError(f"the name {text!r} has an unusual space; use a plain one")
    if not unicodedata.is_normalized("NFC", text):
        raise UserError(f"the name {text!a} is not in Unicode form NFC; use composed letters")


def normalize_name(typed: str) -> str:
    """A name as someone typed it, in the one spelling that certificates carry."""
    return unicodedata.normalize("NFC", typed.strip())


def printable(text: str) -> str:
    """Text from someone else's certificate, made safe for a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_file_name(name: str) -> str:
    """The name with `_` for each character that Windows forbids in file names."""
    return re.sub(r'[<>:"/\\|?*]', "_", name)


def common_name(subject: "x509.Name") -> str:
    """The first CN, or else the whole subject, made safe for a terminal."""
    names = [str(part.value) for part in subject if part.rfc4514_attribute_name == "CN"]
    return printable(names[0] if names else subject.rfc4514_string())


def parse_serial(text: str) -> str:
    """A serial in lower-case hex, from any case, with colons, `0x` or OpenSSL's `serial=`."""
    digits = re.sub(r"[\s:]", "", text.lower()).removeprefix("serial=").removeprefix("0x")
    if not re.fullmatch(r"0*[0-9a-f]{1,40}", digits):
        raise UserError(f"{text!r:.80} is not a serial; write it in hex, as `mtlsgw-ca list` does")
    return f"{int(digits, 16):x}"


def serial_prefixes(serial: str) -> list[str]:
    """The serial, and each prefix that may stand for it."""
    return [serial, *(serial[:digits] for digits in range(MIN_START_DIGITS, len(serial)))]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
