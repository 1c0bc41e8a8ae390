"""The one YAML reader: a file as a tree of text with line numbers.

It reads the gateway's configuration, bridge files and the CA's team file. Values stay text, so `no`
and `0123` keep their spelling; the caller decides what they mean.

It is stricter than YAML wherever a mistake could silently drop or change a value. It refuses:
- a key that is repeated in a mapping, and an anchor name that is defined twice;
- a key that two mappings in `<<: [*a, *b]` both set, unless the merging mapping sets it too. YAML
  would keep the first and drop the second, which may be a deny;
- tags, a second document, and characters that word processors leave around a value.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

MAX_DEPTH = 64
NULLS = ("null", "Null", "NULL", "~")

_AS_LETTERS = str.maketrans("{}: ", "xxxx")
_BLANKS_OUTSIDE_INDENTATION = re.compile(r"(?<=\S)[ \t]+|^[ \t]+(?=\r?$)", re.MULTILINE)
# What word processors and web pages leave at the edge of a value: curly quotes, odd spaces.
_PASTED = re.compile(r"^[\u2018\u201c\u201e]|^[\s\u200b\ufeff]|[\s\u200b\ufeff]$")
# From words in PyYAML's message to advice. The first match is used.
_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "'`'": "remove Markdown fences, and put quotes around a value that starts with `",
    "scanning an alias": "put quotes around a value that starts with *",
    "scanning an anchor": "put quotes around a value that starts with &",
    "escape": "backslashes need single quotes",
    "quoted scalar": "a closing quote is missing",
    "cannot start any token": "put quotes around the value",
    "mapping values": "check the indentation, and put quotes around a value that holds ': '",
    "simple key": "a key needs a colon and a space after it",
    "flow": "check the commas and brackets, and put quotes around values with punctuation",
    "block": "check the indentation and the quotes",
}


class LineError(NamedTuple):
    """One error in a file, and its line, counted from 1."""

    line: int
    text: str


class FatalError(Exception):
    """An error after which the rest of the file cannot be read."""

    def __init__(self, line: int, text: str) -> None:
        self.error = LineError(line, text)


@dataclass(frozen=True, slots=True)
class Scalar:
    """A single value, as text."""

    line: int
    text: str
    plain: bool = True  # Written without quotes.


@dataclass(frozen=True, slots=True)
class Sequence:
    """A list."""

    line: int
    items: list["Node"]


class MappingEntry(NamedTuple):
    """The value of one key."""

    line: int  # The key's.
    value: "Node"


@dataclass(frozen=True, slots=True)
class Mapping:
    """Keys with values, after `<<` has been applied."""

    line: int
    entries: dict[str, MappingEntry]


Node = Scalar | Sequence | Mapping


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What one kind of file adds to the rules that all files share."""

    # Matches may go without quotes, although they hold braces, colons or spaces.
    unquoted: re.Pattern[str] | None = None
    # Called with every key and value. Returns an error message, or None.
    check_text: Callable[[str], str | None] = lambda text: None
    # How many characters all aliases together may add. An alias shares its anchor's node, so only
    # a caller that walks the tree to any depth needs a limit.
    max_aliased: float = math.inf


def is_blank(node: Node) -> bool:
    """Whether nothing was written, as after `key:`."""
    return isinstance(node, Scalar) and node.plain and not node.text


def is_null(node: Node) -> bool:
    """Whether the node is one of YAML's words for null, without quotes."""
    return isinstance(node, Scalar) and node.plain and node.text in NULLS


def as_items(node: Node) -> list[Node]:
    """The items of a list. Any other node counts as a list of one."""
    return node.items if isinstance(node, Sequence) else [node]


def read_tree(source: bytes, errors: list[LineError], dialect: Dialect) -> Node:
    """Return the file's one document, which is valid only if nothing was added to `errors`.

    Raises FatalError if reading cannot go on.
    """
    try:
        return _Builder(source, errors, dialect).document()
    except yaml.reader.ReaderError as error:
        raise _not_text(source, error) from None
    except yaml.MarkedYAMLError as error:
        raise _not_yaml(error) from None


def _not_text(source: bytes, error: yaml.reader.ReaderError) -> FatalError:
    if error.encoding == "unicode":
        line = source.decode(errors="replace").count("\n", 0, error.position) + 1
        return FatalError(line, f"remove the control character U+{error.character:04X}")
    line = source.count(b"\n", 0, error.position) + 1
    return FatalError(line, "this is not UTF-8; save the file with that encoding")


def _not_yaml(error: yaml.MarkedYAMLError) -> FatalError:
    words = f"{error.problem} {error.context or ''}".strip()
    hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in words), "")
    # An open quote or bracket is only noticed later, so the place to look is where it began.
    begun_earlier = re.search("flow|quoted|simple key", error.context or "")
    mark = error.context_mark if begun_earlier else error.problem_mark
    return FatalError(mark.line + 1 if mark else 1, f"this is not valid YAML ({words}){hint}")


class _Parser(yaml.BaseLoader):
    """Reads matches of `unquoted` as letters, and tabs and no-break spaces as spaces.

    PyYAML decides what it is looking at with `peek` and copies text with `prefix`, so showing
    `peek` a masked copy changes the grammar and leaves every value as it was typed.
    """

    def __init__(self, source: bytes, unquoted: re.Pattern[str] | None) -> None:
        super().__init__(source)
        masked = self.buffer.replace("\N{NO-BREAK SPACE}", " ")
        if unquoted:
            masked = unquoted.sub(lambda match: match[0].translate(_AS_LETTERS), masked)
        self.masked = _BLANKS_OUTSIDE_INDENTATION.sub(lambda match: " " * len(match[0]), masked)

    def peek(self, index: int = 0) -> str:
        return self.masked[self.pointer + index]

    def next_event(self) -> Any:
        try:
            return self.get_event()  # type: ignore[no-untyped-call]
        except (ValueError, OverflowError):  # PyYAML hands any \U escape to chr().
            raise FatalError(self.line + 1, "a number here is out of range") from None


class _Anchor(NamedTuple):
    node: Node
    size: int  # In characters, with aliases expanded.
    height: int  # Levels of nesting below the node.


class _Builder:
    """Builds the tree from the parser's events, and enforces the limits on depth and aliases."""

    def __init__(self, source: bytes, errors: list[LineError], dialect: Dialect) -> None:
        self.parser = _Parser(source, dialect.unquoted)
        self.events = iter(self.parser.next_event, None)
        self.errors, self.dialect = errors, dialect
        self.anchors: dict[str, _Anchor] = {}
        self.size = 0  # Characters so far, with aliases expanded.
        self.aliased = 0  # The part of `size` that aliases added.
        self.deepest = 0  # The greatest depth so far within the node that is being built.

    def document(self) -> Node:
        documents = [
            self.node(next(self.events), 0)
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        first, *others = [node for node in documents if not is_blank(node)] or [Scalar(1, "")]
        if others:
            raise FatalError(others[0].line, "a second document starts here; remove the ---")
        return first

    def node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), line, depth)
        size_before, deepest_before, self.deepest = self.size, self.deepest, 0
        self.count(line, 1 + len(getattr(event, "value", "")), depth)
        node = self.content(event, line, depth)
        if event.anchor in self.anchors:
            self.report(line, f"&{event.anchor} is defined twice; rename one")
        if event.anchor:
            size, height = self.size - size_before, self.deepest - depth
            self.anchors[event.anchor] = _Anchor(node, size, height)
        self.deepest = max(self.deepest, deepest_before)
        return node

    def alias(self, name: str, line: int, depth: int) -> Node:
        if name not in self.anchors:  # An open anchor is not there yet, so no loop can form.
            advice = "if it is meant as text, put quotes around it"
            raise FatalError(line, f"*{name} refers to no finished &{name} above; {advice}")
        anchor = self.anchors[name]
        self.aliased += anchor.size
        if self.aliased > (limit := self.dialect.max_aliased):
            raise FatalError(line, f"aliases repeat more than {limit:,} characters")
        self.count(line, anchor.size, depth + anchor.height)
        return anchor.node

    def report(self, line: int, text: str) -> None:
        self.errors.append(LineError(line, text))

    def count(self, line: int, size: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise FatalError(line, f"values are nested more than {MAX_DEPTH} deep")
        self.size += size
        self.deepest = max(self.deepest, depth)

    def content(self, event: yaml.NodeEvent, line: int, depth: int) -> Node:
        if getattr(event, "tag", None):
            self.report(line, "YAML tags are not read; quote a value that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            return self.scalar(event, line)
        children = []
        while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
            children.append(self.node(child, depth + 1))
        if isinstance(event, yaml.SequenceStartEvent):
            return Sequence(line, children)
        return self.mapping(line, children)

    def scalar(self, event: yaml.ScalarEvent, line: int) -> Scalar:
        if re.search(r"[\0\ud800-\udfff]", event.value):
            self.report(line, "a value cannot hold NUL or half a surrogate pair")
        if message := self.dialect.check_text(event.value):
            self.report(line, message)
        if event.style:
            return Scalar(line, event.value, plain=False)
        if pasted := _PASTED.search(event.value):
            advice = "retype the line with plain spaces and straight quotes"
            self.report(line, f"stray character U+{ord(pasted[0]):04X}; {advice}")
        if " - " in event.value and re.search(r"[\r\n] *- ", self.source_of(event)):
            advice = "line its dash up with the others, or quote the value"
            self.report(line, f"a list item below runs into this value; {advice}")
        return Scalar(line, event.value)

    def source_of(self, event: yaml.Event) -> str:
        assert event.start_mark and event.end_mark
        return self.parser.masked[event.start_mark.index : event.end_mark.index]

    def mapping(self, line: int, children: list[Node]) -> Mapping:
        entries: dict[str, MappingEntry] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                advice = "if this is text with braces or brackets, put quotes around it"
                raise FatalError(key.line, f"a key must be text; {advice}")
            if key.text in entries:
                first = entries[key.text].line
                self.report(key.line, f"{key.text!r} is already set on line {first}")
            else:
                entries[key.text] = MappingEntry(key.line, value)
        return Mapping(line, self.merged(entries))

    def merged(self, own: dict[str, MappingEntry]) -> dict[str, MappingEntry]:
        """Apply `<<`. The mapping's own keys come first, and replace inherited ones."""
        if not (merge := own.pop("<<", None)):
            return own
        entries = dict(own)
        for base in as_items(merge.value):
            if not isinstance(base, Mapping):
                raise FatalError(merge.line, "<< takes a mapping, or a list of mappings")
            for key, entry in base.entries.items():
                first = entries.setdefault(key, entry)
                # The same node can arrive twice, as when both mappings merge a third.
                if key not in own and first.value is not entry.value:
                    message = (
                        f"<< brings in {key!r} from both line {first.line} and line {entry.line};"
                        f" write {key!r} next to the <<, with the whole value that you want"
                    )
                    self.report(merge.line, message)
        return entries
