"""Taking secrets out of what a child says, however it has encoded them.

Escapes are undone layer by layer, and each layer is searched for plain text, so the work is linear
whatever secret a user chooses. This guards against accidents, such as a token in an error's URL:
a child that means to leak what it holds can always find an encoding that is not here.
"""

import base64
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
from ahocorasick_rs import BytesAhoCorasick, MatchKind

from mtlsgw.secrets.values import SHORTEST

# Looking for many short texts at once, in one pass whatever their number.

STEP = 2**16  # The library lists every match, so it is given a piece at a time.


class Matcher:
    def __init__(self, needles: Iterable[bytes]) -> None:
        self._needles = set(needles)
        self._overlap = max(map(len, self._needles), default=0)
        # Only the leftmost kinds use vector instructions, which are twenty times as fast.
        automaton = BytesAhoCorasick(self._needles - {b""}, MatchKind.LeftmostFirst)
        self._search = automaton.find_matches_as_indexes

    def any_in(self, text: bytes) -> bool:
        if b"" in self._needles:
            return True
        if len(text) <= STEP:
            return bool(self._search(text))
        view, size = memoryview(text), STEP + self._overlap
        return any(self._search(view[at : at + size]) for at in range(0, len(text), STEP))


BLANK = "[redacted]"
FILLER = "REDACTED"  # Is itself base64, so a blob that held a secret still decodes.
# stderr is read a line at a time, so short lines are also searched for each line of a secret.
SHORTEST_PART, SHORT_LINE = 16, 16 * 1024
# What a program takes out of a secret to use alone: a URL's password, or a header's token.
# A password of letters only is too often a word, such as `postgres`, that replies need.
INNER = re.compile(r"://[^/\s:@]*:(?![A-Za-z]+@)([^/\s]{8,})@|(?:Bearer|Basic) ([\w+/=.~-]{8,})")
# No usual encoder escapes a letter or a digit, but each may.
PLAIN = rb"(?:3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa])"
ESCAPED_PLAIN = (re.compile(rb"\\u00" + PLAIN), re.compile(b"%" + PLAIN))
ESCAPE_STARTS = [b"%b%d" % (mark, digit) for mark in (b"\\u00", b"%") for digit in range(3, 8)]
ANCHOR = 24  # Longer ones are found faster, but two must fit in one line of wrapped base64.
GROWTH = 32  # How many times longer all the layers of escapes can make a text.
UNQUOTED = re.compile(b'[^"]{%d,}' % SHORTEST)
NUMBER = re.compile(r"-?\d[\d.eE+-]*")


class Layer(NamedTuple):
    escape: re.Pattern[str]
    decode: Callable[[str], str]


UNICODE = r"u[dD][89abAB]HH\\u[dD][c-fC-F]HH|uHHHH".replace("H", "[0-9a-fA-F]")
JSON = Layer(
    re.compile(rf"""\\(?:{UNICODE}|["'/\\bfnrt])"""),
    lru_cache(256)(lambda escape: "'" if escape == "\\'" else json.loads(f'"{escape}"')),
)
URL = Layer(re.compile(r"(?i)%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3}"), unquote)
LINE_BREAKS = Layer(re.compile(r"\r?\n"), lambda _: "")  # As base64 is often wrapped.
LAYERS = (JSON, JSON, JSON, URL, URL, LINE_BREAKS)


class Form(NamedTuple):
    text: str
    replacement: str
    anchors: tuple[bytes, ...]  # A line with none of these, and no odd escape, cannot hold it.


Span = tuple[int, int, str]  # Start, end and replacement.
Rewriter = Callable[[str, list[Form]], str]


class Scrubber:
    """Call it with one line. JSON stays JSON, and a line with no secret comes back as it was."""

    def __init__(self, secrets: Iterable[str]) -> None:
        secrets = set(secrets)
        secrets |= {inner for secret in secrets for inner in _inner_secrets(secret)}
        texts = secrets | {secret.replace(" ", "+") for secret in secrets}
        blobs = {blob for secret in secrets for blob in _base64_forms(secret.encode())}
        parts = {line.strip() for secret in secrets for line in secret.splitlines()} - secrets
        whole = [*map(_plain_form, texts), *map(_blob_form, blobs)]
        in_parts = [_plain_form(part) for part in parts if len(part) >= SHORTEST_PART]
        self._for_long, self._for_short = _with_anchors(whole), _with_anchors(whole + in_parts)
        self._hints = Matcher([*self._for_short[1], *ESCAPE_STARTS])
        self._block = GROWTH * max(map(len, blobs), default=1)

    def __call__(self, line: bytes) -> bytes:
        forms, anchors = self._for_short if len(line) <= SHORT_LINE else self._for_long
        if not self._hints.any_in(line):
            return line
        found = {anchor for anchor in anchors if anchor in line}
        odd = [escape for escape in ESCAPED_PLAIN if escape.search(line)]
        if not found and not odd:
            return line
        if not odd:
            forms = [form for form in forms if not found.isdisjoint(form.anchors)]
        signs = [*odd, *(re.compile(re.escape(anchor)) for anchor in found)]
        stretches = _stretches(line, signs, self._block)
        if _is_json(line):
            return _rewrite(line, _json_parts(line, stretches), forms)
        return _rewrite(line, ((stretch, _in_text) for stretch in stretches), forms)


def _inner_secrets(secret: str) -> Iterator[str]:
    for password, token in INNER.findall(secret):
        yield from (password, unquote(password)) if password else (token,)


def _with_anchors(forms: list[Form]) -> tuple[list[Form], set[bytes]]:
    return forms, {anchor for form in forms for anchor in form.anchors}


def _longest_run(text: str) -> bytes:
    return max(re.findall(b"[A-Za-z0-9]+", text.encode()), key=len, default=b"")


def _plain_form(text: str) -> Form:
    return Form(text, BLANK, (_longest_run(text)[: 2 * ANCHOR],))


def _blob_form(blob: str) -> Form:
    """It has two anchors, since a line break may cut one."""
    run = _longest_run(blob)
    size = min(ANCHOR, len(run) // 2)
    filler = (FILLER * len(blob))[: len(blob)]
    return Form(blob, filler, (run[:size], run[size : 2 * size]))


def _base64_forms(secret: bytes) -> Iterator[str]:
    """At each alignment, the characters that depend on the secret alone; then with its end."""
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        for offset, skipped in enumerate((0, 2, 3)):
            whole = encode(bytes(offset) + secret).decode().rstrip("=")
            yield whole[skipped : (offset + len(secret)) * 4 // 3]
            yield whole[skipped:]


def _find(text: str, forms: list[Form], layers: Sequence[Layer]) -> Iterator[Span]:
    for form in forms:
        start = text.find(form.text)
        while start >= 0:
            yield start, (end := start + len(form.text)), form.replacement
            start = text.find(form.text, end)
    for layer in dict.fromkeys(layers):
        if layer.escape.search(text):
            yield from _find_under(layer, text, forms, layers[layers.index(layer) + 1 :])


def _find_under(
    layer: Layer, text: str, forms: list[Form], inner: Sequence[Layer]
) -> Iterator[Span]:
    undone = layer.escape.sub(lambda escape: layer.decode(escape[0]), text)
    if spans := list(_find(undone, forms, inner)):
        outer = _positions(layer, text)
        yield from ((outer(start), outer(end), new) for start, end, new in spans)


def _positions(layer: Layer, text: str) -> Callable[[int], int]:
    """From a position in the text with that layer undone, to the same in the text."""
    ends, shifts = [0], [0]
    for escape in layer.escape.finditer(text):
        shifts.append(shifts[-1] + len(escape[0]) - len(layer.decode(escape[0])))
        ends.append(escape.end() - shifts[-1])
    return lambda position: position + shifts[bisect_right(ends, position) - 1]


def _stretches(line: bytes, signs: list[re.Pattern[bytes]], block: int) -> list[slice]:
    """Each block that shows a sign, with those beside it. Nothing else is worth decoding."""
    marked = set()
    for sign in signs:
        start = 0
        while start < len(line) and (found := sign.search(line, start)):
            marked.add(found.start() // block)
            start = (found.start() // block + 1) * block
    stretches: list[slice] = []
    for number in sorted(marked):
        start = max(number - 1, 0) * block
        if stretches and start <= stretches[-1].stop:
            start = stretches.pop().start
        stretches.append(slice(start, (number + 2) * block))
    return stretches


def _rewrite(line: bytes, parts: Iterable[tuple[slice, Rewriter]], forms: list[Form]) -> bytes:
    pieces, done = [], 0
    for part, rewriter in parts:
        text = rewriter(line[part].decode(errors="surrogateescape"), forms)
        pieces += [line[done : part.start], text.encode(errors="surrogateescape")]
        done = part.stop
    return b"".join([*pieces, line[done:]])


def _json_parts(line: bytes, stretches: list[slice]) -> Iterator[tuple[slice, Rewriter]]:
    """From one quote to the next, so that no match spans two values."""
    outline = line.replace(b"\\\\", b"__").replace(b'\\"', b"__")  # Without escaped quotes.
    counted = quotes = 0
    for stretch in stretches:
        for part in UNQUOTED.finditer(outline, stretch.start, stretch.stop):
            quotes += outline.count(b'"', counted, part.start())
            counted = part.end()
            yield slice(*part.span()), _in_string if quotes % 2 else _in_numbers


def _in_text(text: str, forms: list[Form]) -> str:
    return _replace(text, _find(text, forms, LAYERS))


def _in_string(text: str, forms: list[Form]) -> str:
    """Only its value counts: the n of a \\n is no letter of a secret."""
    return _replace(text, _find_under(JSON, text, forms, LAYERS))


def _in_numbers(text: str, forms: list[Form]) -> str:
    """A number that holds a secret becomes a string."""

    def scrub(number: re.Match[str]) -> str:
        scrubbed = _in_text(number[0], forms)
        return scrubbed if scrubbed == number[0] else f'"{scrubbed}"'

    return NUMBER.sub(scrub, text)


def _replace(text: str, spans: Iterable[Span]) -> str:
    pieces, done = [], 0
    for start, end, new in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done:
            pieces += [text[done:start], new]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
