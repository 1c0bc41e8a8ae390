"""Removing secrets from a backend's output, also where it has encoded them.

This guards against accidents, such as a token in the URL of an error message. A backend that means
to leak its secrets can always find an encoding that is not handled here.

Each secret is expanded once into its forms: the text itself, a password or token inside it, and its
base64 at each alignment. Each form has an anchor or two: a run of letters and digits, which usual
encoders leave as it is. A line is then scrubbed in three steps:

1. One fast pass looks for any anchor, or for an escape that could hide one. Most lines end here.
2. Only the regions around those places are examined. In JSON they are cut at the quotes, so that a
   replacement cannot break the syntax.
3. In each region, layers of escapes (JSON, URL, line breaks) are undone one at a time. Each layer
   is searched for the forms as plain text, and a match is replaced in the original.

A secret that is a plain word, or very short, is replaced only after a label such as `password=`.
Replacing it everywhere would garble replies, and would show every reader which word it is.

No regular expression is built from a secret's possible encodings. So the work is linear in the
line's length, whatever secret a user chooses.
"""

import base64
import io
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple
from urllib.parse import unquote

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from mtlsgw.protocol.messages import is_json
from mtlsgw.secrets.values import MIN_LENGTH, is_common_text

REPLACEMENT = "[redacted]"
FILLER = "REDACTED"  # Replaces base64. It is valid base64 too, so the data around it still decodes.
# stderr is read a line at a time, so short lines are also searched for each line of a secret.
SHORTEST_PART, SHORT_LINE = 16, 16 * 1024
# The part of a secret that a program may use alone: a URL's password, or a header's token. A
# password of letters only is left, since it is often a word that replies need, like `postgres`.
INNER = re.compile(r"://[^/\s:@]*:(?![A-Za-z]+@)([^/\s]{8,})@|(?:Bearer|Basic) ([\w+/=.~-]{8,})")
# The hex code of a letter or digit. Usual encoders do not escape those, but any encoder may.
PLAIN = rb"(?:3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa])"
ESCAPED_PLAIN = (re.compile(rb"\\u00" + PLAIN), re.compile(b"%" + PLAIN))
ESCAPE_STARTS = [b"%b%d" % (mark, digit) for mark in (b"\\u00", b"%") for digit in range(3, 8)]
ANCHOR = 24  # An anchor's length. Longer is faster, but two must fit in one line of wrapped base64.
GROWTH = 32  # How many times longer all the layers of escapes can make a text.
UNQUOTED = re.compile(b'[^"]{%d,}' % MIN_LENGTH)  # A run without quotes that can hold a secret.
ANY_UNQUOTED = re.compile(b'[^"]+')  # The same, if a secret is shorter than that.
# The end of a text after which a credential follows: its name, a URL's user, or an HTTP scheme.
LABEL = re.compile(
    r"""(?ix) (?: (?: pass(?:word|wd|phrase)? | pwd | secret | token | credentials? | authorization
                    | bearer | (?<![a-z])(?:pw|pat|pin) | (?:api|access|private|secret)[_-]?key
                  ) [\s"'\\:=>]{1,16}
                | ://[^/\s:@]*:
                | basic\ [\w+/-]*
              ) \Z"""
)
LABEL_ROOM = 128  # How far before a secret its label may start.
NUMBER = re.compile(rb"-?\d[\d.eE+-]*")
PIECE = 2**18  # Bytes of a long text that are decoded at a time. Decoding multiplies its size.

STEP = 2**16  # Bytes per search. The library lists every match, so it gets a piece at a time.


class Layer(NamedTuple):
    """One kind of escaping: how to find an escape, and how to decode it."""

    escape: re.Pattern[str]
    decode: Callable[[str], str]


UNICODE = r"u[dD][89abAB]HH\\u[dD][c-fC-F]HH|uHHHH".replace("H", "[0-9a-fA-F]")
JSON = Layer(
    re.compile(rf"""\\(?:{UNICODE}|["'/\\bfnrt])"""),
    lru_cache(256)(lambda escape: "'" if escape == "\\'" else json.loads(f'"{escape}"')),
)
URL = Layer(re.compile(r"(?i)%[0-7][0-9a-f]|%[c-f][0-9a-f](?:%[89ab][0-9a-f]){1,3}"), unquote)
LINE_BREAKS = Layer(re.compile(r"\r?\n"), lambda _: "")  # As base64 is often wrapped.
# From the outermost to the innermost. Any of them may be absent.
LAYERS = (JSON, JSON, JSON, URL, URL, LINE_BREAKS)


class Form(NamedTuple):
    """One way that a secret can be written, and what replaces it."""

    text: str
    replacement: str
    # A line that holds the form has one of these, or an escaped letter or digit.
    anchors: tuple[bytes, ...]
    needs_label: bool = False


Span = tuple[int, int, str]  # Start, end and replacement.
Finder = Callable[[bytes, slice, list[Form]], Iterator[Span]]  # Its spans are of bytes, in order.


class Scrubber:
    """Replaces a set of secrets. Call it with one line of output.

    JSON stays valid JSON, and a line with no secret comes back unchanged.
    """

    def __init__(self, secrets: Iterable[str]) -> None:
        secrets = set(secrets)
        self._given = frozenset(secrets)
        inner = {found for secret in secrets for found in _inner_secrets(secret)}
        secrets |= inner
        parts = {line.strip() for secret in secrets for line in secret.splitlines()} - secrets
        whole = [form for secret in secrets for form in _forms(secret, secret not in inner)]
        in_parts = [_plain_form(part) for part in parts if len(part) >= SHORTEST_PART]
        self._for_long, self._for_short = _with_anchors(whole), _with_anchors(whole + in_parts)
        self._prefilter = Matcher([*self._for_short[1], *ESCAPE_STARTS])
        # No encoded secret is longer than this.
        self._block = GROWTH * max([MIN_LENGTH, *(len(form.text) for form in whole)])

    def __reduce__(self) -> tuple[object, ...]:
        return Scrubber, (self._given,)

    def may_change(self, line: bytes) -> bool:
        """Step 1 alone, which is always fast. False means that the line holds no secret."""
        return self._prefilter.any_in(line) and any(self._signs(line))

    def _signs(self, line: bytes) -> tuple[set[bytes], list[re.Pattern[bytes]]]:
        """The anchors in a line, and the kinds of escape in it that could hide one."""
        _, anchors = self._for_short if len(line) <= SHORT_LINE else self._for_long
        found = {anchor for anchor in anchors if anchor in line}
        return found, [escape for escape in ESCAPED_PLAIN if escape.search(line)]

    def __call__(self, line: bytes) -> bytes:
        if not self._prefilter.any_in(line):
            return line
        found, escaped = self._signs(line)
        if not found and not escaped:
            return line
        forms, _ = self._for_short if len(line) <= SHORT_LINE else self._for_long
        if not escaped:
            forms = [form for form in forms if not found.isdisjoint(form.anchors)]
        markers = [*escaped, *(re.compile(re.escape(anchor)) for anchor in found)]
        regions = _regions(line, markers, self._block)
        if is_json(line):
            has_short = any(len(form.text) < MIN_LENGTH for form in forms)
            parts = _json_parts(line, regions, ANY_UNQUOTED if has_short else UNQUOTED)
        else:
            parts = ((region, _in_text) for region in regions)
        return _replace(line, _in_parts(line, parts, forms))


class Matcher:
    """Tests for many short byte strings at once, in one pass whatever their number."""

    def __init__(self, patterns: Iterable[bytes]) -> None:
        self._patterns = set(patterns)
        self._overlap = max(map(len, self._patterns), default=0)
        # Only the leftmost kinds use vector instructions, which are twenty times as fast.
        automaton = BytesAhoCorasick(self._patterns - {b""}, MatchKind.LeftmostFirst)
        self._search = automaton.find_matches_as_indexes

    def any_in(self, text: bytes) -> bool:
        if b"" in self._patterns:
            return True
        if len(text) <= STEP:
            return bool(self._search(text))
        view, size = memoryview(text), STEP + self._overlap
        return any(self._search(view[at : at + size]) for at in range(0, len(text), STEP))


# The forms that a secret can take.


def _forms(secret: str, may_be_word: bool) -> list[Form]:
    """What stands after `Bearer`, or as a URL's password, is a secret whatever it looks like."""
    texts, blobs = {secret, secret.replace(" ", "+")}, set(_base64_forms(secret.encode()))
    forms = [*map(_plain_form, texts), *map(_blob_form, blobs)]
    needs_label = may_be_word and is_common_text(secret)
    return [form._replace(needs_label=needs_label) for form in forms if form.text]


def _inner_secrets(secret: str) -> Iterator[str]:
    for password, token in INNER.findall(secret):
        yield from (password, unquote(password)) if password else (token,)


def _with_anchors(forms: list[Form]) -> tuple[list[Form], set[bytes]]:
    return forms, {anchor for form in forms for anchor in form.anchors}


def _longest_run(text: str) -> bytes:
    return max(re.findall(b"[A-Za-z0-9]+", text.encode()), key=len, default=b"")


def _plain_form(text: str) -> Form:
    return Form(text, REPLACEMENT, (_longest_run(text)[: 2 * ANCHOR],))


def _blob_form(blob: str) -> Form:
    """A base64 form. It has two anchors, since a line break may cut one."""
    run = _longest_run(blob)
    size = min(ANCHOR, len(run) // 2)
    filler = (FILLER * len(blob))[: len(blob)]
    return Form(blob, filler, (run[:size], run[size : 2 * size]))


def _base64_forms(secret: bytes) -> Iterator[str]:
    """Yield a secret's base64 in both alphabets, at each of the three alignments.

    Each comes twice: the characters that depend on the secret alone, and those with the last
    character that it has when nothing follows the secret.
    """
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        for offset, skipped in enumerate((0, 2, 3)):
            whole = encode(bytes(offset) + secret).decode().rstrip("=")
            yield whole[skipped : (offset + len(secret)) * 4 // 3]
            yield whole[skipped:]


# Choosing the parts of a line to decode.


def _regions(line: bytes, markers: list[re.Pattern[bytes]], block: int) -> list[slice]:
    """Return the regions worth decoding: each block that has a marker, with its neighbours."""
    marked = set()
    for marker in markers:
        start = 0
        while start < len(line) and (found := marker.search(line, start)):
            marked.add(found.start() // block)
            start = (found.start() // block + 1) * block
    regions: list[slice] = []
    for number in sorted(marked):
        start = max(number - 1, 0) * block
        if regions and start <= regions[-1].stop:
            start = regions.pop().start
        regions.append(slice(start, (number + 2) * block))
    return regions


def _json_parts(
    line: bytes, regions: list[slice], unquoted: re.Pattern[bytes]
) -> Iterator[tuple[slice, Finder]]:
    """Cut the regions at JSON's quotes, so that no match spans two values.

    Each part comes with the finder for it: one for a string, and one for the text between
    strings.
    """
    masked = line.replace(b"\\\\", b"__").replace(b'\\"', b"__")  # Same length, no escaped quotes.
    counted = quotes = 0
    for region in regions:
        for part in unquoted.finditer(masked, region.start, region.stop):
            quotes += masked.count(b'"', counted, part.start())
            counted = part.end()
            yield slice(*part.span()), _in_string if quotes % 2 else _in_numbers


# Finding and replacing.


def _replace(line: bytes, spans: Iterable[Span]) -> bytes:
    """Replace the spans. Of overlapping ones, the first's replacement stands for all."""
    result, view, done = io.BytesIO(), memoryview(line), 0
    for start, end, new in spans:
        if start >= done:
            result.writelines((view[done:start], new.encode()))
        done = max(done, end)
    if not done:
        return line
    result.write(view[done:])
    return result.getvalue()


def _in_parts(
    line: bytes, parts: Iterable[tuple[slice, Finder]], forms: list[Form]
) -> Iterator[Span]:
    if_labelled = [form._replace(needs_label=False) for form in forms]
    any_needs_label = if_labelled != forms
    for part, finder in parts:
        # The label of a JSON value is its key, which lies before the part.
        key = line[max(part.start - LABEL_ROOM, 0) : part.start] if any_needs_label else b""
        is_labelled = key and LABEL.search(key.decode(errors="replace"))
        yield from finder(line, part, if_labelled if is_labelled else forms)


def _in_text(line: bytes, part: slice, forms: list[Form]) -> Iterator[Span]:
    return _in_pieces(line, part, forms, _find)


def _in_string(line: bytes, part: slice, forms: list[Form]) -> Iterator[Span]:
    """Search the decoded value of a JSON string, so that the n of a \\n never starts a match."""
    return _in_pieces(line, part, forms, partial(_find_under, JSON))


def _in_numbers(line: bytes, part: slice, forms: list[Form]) -> Iterator[Span]:
    """Search the numbers between JSON strings. One that holds a secret becomes a string."""
    for found in NUMBER.finditer(line, part.start, part.stop):
        number = found[0]
        if (scrubbed := _replace(number, _in_text(number, slice(0, len(number)), forms))) != number:
            yield *found.span(), f'"{scrubbed.decode()}"'


def _in_pieces(
    line: bytes,
    part: slice,
    forms: list[Form],
    find: Callable[[str, list[Form], Sequence[Layer]], Iterator[Span]],
) -> Iterator[Span]:
    """Decode and search a part, a piece at a time. A match belongs to the piece where it starts.

    Each piece is read with margins that can hold any secret and its label.
    """
    left, stop, margin = part.start, min(part.stop, len(line)), 0
    if stop - left > PIECE:
        margin = GROWTH * (LABEL_ROOM + max((len(form.text) for form in forms), default=0))
    for start in range(left, stop, step := PIECE + margin):
        left = _between_escapes(line, left, start - margin) if start > left else left
        text = line[left : min(start + step + margin, stop)].decode(errors="surrogateescape")
        position, offset = 0, left
        for first, last, new in sorted(find(text, forms, LAYERS), key=lambda s: (s[0], -s[1])):
            position, offset = first, offset + _size(text[position:first])
            if start <= offset < start + step:
                yield offset, offset + _size(text[first:last]), new


def _between_escapes(line: bytes, known: int, wanted: int) -> int:
    """A position near `wanted` that splits no escaped backslash. `known` is an earlier one."""
    before = line[known:wanted]
    return wanted - (len(before) - len(before.rstrip(b"\\"))) % (1 << LAYERS.count(JSON))


def _size(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))


def _find(text: str, forms: list[Form], layers: Sequence[Layer]) -> Iterator[Span]:
    """Yield each place where a form occurs in the text, as it is or under these layers."""
    for form in forms:
        start = text.find(form.text)
        while start >= 0:
            end = start + len(form.text)
            if not form.needs_label or _is_labelled(text, start, end):
                yield start, end, form.replacement
            start = text.find(form.text, end)
    for layer in dict.fromkeys(layers):
        if layer.escape.search(text):
            yield from _find_under(layer, text, forms, layers[layers.index(layer) + 1 :])


def _is_labelled(text: str, start: int, end: int) -> bool:
    """Whether this part of the text follows a label, and is not just the start of a word."""
    is_whole = not text[end : end + 1].isalnum()
    return is_whole and bool(LABEL.search(text, max(start - LABEL_ROOM, 0), start))


def _find_under(
    layer: Layer, text: str, forms: list[Form], inner: Sequence[Layer]
) -> Iterator[Span]:
    """Undo one layer, search the result, and yield the matches as positions in `text`."""
    undone = layer.escape.sub(lambda escape: layer.decode(escape[0]), text)
    if spans := list(_find(undone, forms, inner)):
        outer = _positions(layer, text)
        yield from ((outer(start), outer(end), new) for start, end, new in spans)


def _positions(layer: Layer, text: str) -> Callable[[int], int]:
    """Return a function that maps a position in the decoded text to the same place in `text`."""
    ends, shifts = [0], [0]
    for escape in layer.escape.finditer(text):
        shifts.append(shifts[-1] + len(escape[0]) - len(layer.decode(escape[0])))
        ends.append(escape.end() - shifts[-1])
    return lambda position: position + shifts[bisect_right(ends, position) - 1]
