"""Keeps a value as data where it stands within a query, or other text that the API will parse.

Languages escape a quote in different ways, and the wrong way lets a value end its string. So a
value is escaped only if the language is recognised or the bridge file says how. Otherwise a value
that would need escaping is refused.
"""

import html
import re
from typing import Any, Literal

import msgspec

from mtlsgw.settings.templates import PLACEHOLDER

Quoting = Literal["auto", "backslash", "double", "keep"]

QUOTES = "\"'`"
STAND_IN = "0"  # For each placeholder, while the text around it is read.
# Languages in which a string in double quotes is escaped as in JSON.
RECOGNISED = re.compile(
    r"""
      \s* (?:\#[^\n]*+\s*)* (?:query|mutation|subscription|fragment)\b [^{]* \{ .* \} \s*\Z
    | \s* (?:\#[^\n]*+\s*)* \{ [^}]* [("\s] .* \} \s*\Z   # That is GraphQL, or a JSON object.
    | \s* \[ [\s\d,\[]* [{"] .* \] \s*\Z                  # A JSON array.
    | [^"'`]* \{ \s* [\w.]+ \s* [=!][=~]? \s* ["'`]       # A selector of PromQL or LogQL.
    """,
    re.VERBOSE | re.DOTALL,
)
# For each way of escaping: a comment, a string, or else a quote that is never closed.
TOKENS = {
    "backslash": re.compile(
        r'''\#[^\r\n]*|"""(?:\\"""|.)*?"""|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`|["'`]''',
        re.DOTALL,
    ),
    "double": re.compile(r"""--[^\r\n]*|"(?:[^"]|"")*"|'(?:[^']|'')*'|`(?:[^`]|``)*`|["'`]"""),
}
NO_QUOTE = re.compile(r"(?<=\w)'(?:s|t|d|m|re|ve|ll)\b(?!')|```")  # As in don't, and a code fence.
# A query like those of SQL or JQL, and what comes before an operand in one.
QUERY = re.compile(r"\b(?:SELECT|INSERT|WHERE|AND|OR|ORDER BY)\b|(?is:^\s*select\b.*\bfrom\b)")
BEFORE_OPERAND = re.compile(r"(?:[=<>~(,+-]|\b(?:from|like|limit|offset|by))\s*\Z", re.IGNORECASE)
# An operand in a filter of any language: after `tag:`, a comparison, `in (`, or OData's `eq`.
# In LDAP's, it may follow a wildcard or the start of the value, as in `(cn=*`.
AFTER_OPERATOR = re.compile(
    r"(?:\w:|[\w)\]] ?(?:[=!<>~]=|=~?) ?|\w (?:eq|ne|[gl][te]|[<>]) |\([\w.-]+=[^\s()]+"
    r"|\w (?i:in) ?[(\[] ?)\Z"
)
PLAIN_PATH = re.compile(r"/[^\s(?]*")  # Its values have rules of their own.
OPERAND = re.compile(r"[\w.:+/@%=-]*")
TAG = re.compile(r"<(/?)([A-Za-z][\w:.-]*)[^<>]*?(/?)>")
WORD = re.compile(r"[\w.:+-]*")
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
REMEDY = "The bridge file's `quoting` can change that."


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def embedded(value: Any, before: str, after: str, quoting: Quoting) -> str:
    """A value as text, for its place between two parts of a template.

    Raises ValueError if it cannot stay data there. The message goes after the value's name.
    """
    if quoting == "keep" or not (before or after):
        return as_text(value)
    before, after = (PLACEHOLDER.sub(STAND_IN, part) for part in (before, after))
    whole = before + STAND_IN + after
    if quoting == "auto" and not RECOGNISED.match(whole):
        return _in_unknown_text(as_text(value), before, after)
    style = "double" if quoting == "double" else "backslash"
    tokens = list(TOKENS[style].finditer(whole))
    token = next((each for each in tokens if each.start() < len(before) < each.end()), None)
    if any(each[0] in QUOTES for each in tokens):
        return _as_word(as_text(value), before)
    if token is None and quoting == "auto" and isinstance(value, list | dict):
        return as_text(value)
    if token is None or token[0][0] not in QUOTES:
        return _as_word(as_text(value), before)
    return _in_string(value, token[0], len(before) - token.start(), quoting)


def _in_string(value: Any, string: str, at: int, quoting: Quoting) -> str:
    """`string` has its quotes, and the value goes at the offset `at`."""
    quote, before, after = string[0], string[1:at], string[at + len(STAND_IN) : -1]
    # The string may itself hold a query, as JSON often does. That is escaped for first.
    inner = (_unescaped(part, quote, quoting) for part in (before, after))
    text = embedded(value, next(inner), next(inner), "auto")
    if quoting == "double":  # MySQL also takes a backslash as an escape, so none may pass.
        return _without(text, "\\", before).replace(quote, 2 * quote)
    is_raw = quote == "`" or string.startswith('"""')
    if is_raw or _ends_in_escape(before) or (quoting == "auto" and quote == "'"):
        return _without(text, quote + "\\", before)
    return _without(text, "", before).translate(str.maketrans(ESCAPES | {quote: "\\" + quote}))


def _unescaped(part: str, quote: str, quoting: Quoting) -> str:
    if quoting == "double":
        return part.replace(2 * quote, quote)
    plain = {escape: character for character, escape in ESCAPES.items()}
    return re.sub(r"\\(.)", lambda escape: plain.get(escape[0], escape[1]), part)


def _in_unknown_text(text: str, before: str, after: str) -> str:
    """With no grammar to go by, any quote on both sides may be that of the value's string."""
    left, right = NO_QUOTE.sub("", before), NO_QUOTE.sub("", after)
    if around := "".join(quote for quote in QUOTES if quote in left and quote in right):
        _without(text, around + "\\", before)
    is_quoted = any(left.count(quote) % 2 for quote in around)
    if not is_quoted and QUERY.search(before + after) and BEFORE_OPERAND.search(before):
        return _as_word(text, before)
    if before.rfind("<![CDATA[") > before.rfind("]]>"):
        return text.replace("]]>", "]]]]><![CDATA[>")
    if _is_in_markup(before, after):
        is_in_tag = before.rfind("<") > before.rfind(">")
        return _as_word(text, before) if is_in_tag and not is_quoted else html.escape(text, False)
    if not is_quoted and AFTER_OPERATOR.search(before) and not PLAIN_PATH.fullmatch(before):
        return _as_word(text, before, OPERAND)
    return text


def _is_in_markup(before: str, after: str) -> bool:
    """Whether the place is within a tag of XML or HTML, or an element that both parts enclose."""
    tags = list(TAG.finditer(before + STAND_IN + after))
    if any(tag.start() < len(before) < tag.end() and "=" in tag[0] for tag in tags):
        return True
    opened = {tag[2] for tag in tags if tag.end() <= len(before) and not (tag[1] or tag[3])}
    return any(tag[1] and tag[2] in opened for tag in tags if tag.start() > len(before))


def _without(text: str, characters: str, before: str) -> str:
    if any(each in text for each in characters):
        listed = " or ".join(characters)
        raise ValueError(f"stands within quotes, and cannot hold {listed}. {REMEDY}")
    if CONTROL.search(text):
        raise ValueError("stands within quotes, and cannot hold a control character.")
    if not text and _ends_in_escape(before):
        raise ValueError("follows a \\ within quotes, and cannot be empty.")
    return text


def _ends_in_escape(text: str) -> bool:
    return (len(text) - len(text.rstrip("\\"))) % 2 == 1


def _as_word(text: str, before: str, word: re.Pattern[str] = WORD) -> str:
    if not word.fullmatch(text) or "--" in before[-1:] + text:  # That begins a comment in SQL.
        raise ValueError(f"stands in a query with no quotes, so it is one word or number. {REMEDY}")
    return text
