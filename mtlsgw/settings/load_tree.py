"""YAML as a tree of text with line numbers. What the text means is left to the expected type."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from mtlsgw.settings.templates import PLACEHOLDER, is_mistyped

MAX_DEPTH = 64
MAX_ALIASED = 1_000_000  # How much, in characters, all aliases together may add to a document.

_AS_LETTERS = str.maketrans("{}: ", "xxxx")
_BLANKS_OUTSIDE_INDENTATION = re.compile(r"(?<=\S)[ \t]+|^[ \t]+(?=\r?$)", re.MULTILINE)
# What word processors and web pages leave at the edge of a value: curly quotes, odd spaces.
_PASTED = re.compile(r"^[\u2018\u201c\u201e]|^[\s\u200b\ufeff]|[\s\u200b\ufeff]$")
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


class Fault(NamedTuple):
    line: int
    text: str


class Unreadable(Exception):
    """A fault after which nothing more can be read."""

    def __init__(self, line: int, text: str) -> None:
        self.fault = Fault(line, text)


@dataclass(frozen=True, slots=True)
class Scalar:
    line: int
    text: str
    plain: bool = True  # Written without quotes.


@dataclass(frozen=True, slots=True)
class Sequence:
    line: int
    items: list["Node"]


class MappingEntry(NamedTuple):
    line: int  # The key's.
    value: "Node"


@dataclass(frozen=True, slots=True)
class Mapping:
    line: int
    entries: dict[str, MappingEntry]


Node = Scalar | Sequence | Mapping


def is_blank(node: Node) -> bool:
    return isinstance(node, Scalar) and node.plain and not node.text


def read_tree(source: bytes, faults: list[Fault]) -> Node:
    """The file's one document. Raises Unreadable; lesser faults are added to `faults`."""
    try:
        return _Builder(source, faults).document()
    except yaml.reader.ReaderError as error:
        raise _not_text(source, error) from None
    except yaml.MarkedYAMLError as error:
        raise _not_yaml(error) from None


def _not_text(source: bytes, error: yaml.reader.ReaderError) -> Unreadable:
    if error.encoding == "unicode":
        line = source.decode(errors="replace").count("\n", 0, error.position) + 1
        return Unreadable(line, f"remove the control character U+{error.character:04X}")
    line = source.count(b"\n", 0, error.position) + 1
    return Unreadable(line, "this is not UTF-8; save the file with that encoding")


def _not_yaml(error: yaml.MarkedYAMLError) -> Unreadable:
    words = f"{error.problem} {error.context or ''}".strip()
    hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in words), "")
    # An open quote or bracket is only noticed later, so the place to look is where it began.
    begun_earlier = re.search("flow|quoted|simple key", error.context or "")
    mark = error.context_mark if begun_earlier else error.problem_mark
    return Unreadable(mark.line + 1 if mark else 1, f"this is not valid YAML ({words}){hint}")


class _Parser(yaml.BaseLoader):
    """Lets templates go unquoted, and tabs and no-break spaces stand for spaces.

    PyYAML decides what it is looking at with `peek` and copies text with `prefix`, so showing
    `peek` a masked copy changes the grammar and leaves every value as it was typed.
    """

    def __init__(self, source: bytes) -> None:
        super().__init__(source)
        masked = self.buffer.replace("\N{NO-BREAK SPACE}", " ")
        masked = PLACEHOLDER.sub(lambda match: match[0].translate(_AS_LETTERS), masked)
        self.masked = _BLANKS_OUTSIDE_INDENTATION.sub(lambda match: " " * len(match[0]), masked)

    def peek(self, index: int = 0) -> str:
        return self.masked[self.pointer + index]

    def next_event(self) -> Any:
        try:
            return self.get_event()  # type: ignore[no-untyped-call]
        except (ValueError, OverflowError):  # PyYAML hands any \U escape to chr().
            raise Unreadable(self.line + 1, "a number here is out of range") from None


class _Anchor(NamedTuple):
    node: Node
    size: int
    height: int


class _Builder:
    def __init__(self, source: bytes, faults: list[Fault]) -> None:
        self.parser = _Parser(source)
        self.events = iter(self.parser.next_event, None)
        self.faults = faults
        self.anchors: dict[str, _Anchor] = {}
        self.size = self.aliased = self.deepest = 0

    def document(self) -> Node:
        documents = [
            self.node(next(self.events), 0)
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        first, *others = [node for node in documents if not is_blank(node)] or [Scalar(1, "")]
        if others:
            raise Unreadable(others[0].line, "a second document starts here; remove the ---")
        return first

    def node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), line, depth)
        size_before, deepest_before, self.deepest = self.size, self.deepest, 0
        self.grow(line, 1 + len(getattr(event, "value", "")), depth)
        node = self.content(event, line, depth)
        if event.anchor:
            self.anchors[event.anchor] = _Anchor(
                node, self.size - size_before, self.deepest - depth
            )
        self.deepest = max(self.deepest, deepest_before)
        return node

    def alias(self, name: str, line: int, depth: int) -> Node:
        if name not in self.anchors:  # Also while its anchor is still open, so there are no loops.
            advice = "if it is meant as text, put quotes around it"
            raise Unreadable(line, f"*{name} refers to no finished &{name} above; {advice}")
        anchor = self.anchors[name]
        self.aliased += anchor.size
        if self.aliased > MAX_ALIASED:
            raise Unreadable(line, f"aliases repeat more than {MAX_ALIASED:,} characters")
        self.grow(line, anchor.size, depth + anchor.height)
        return anchor.node

    def grow(self, line: int, size: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise Unreadable(line, f"values are nested more than {MAX_DEPTH} deep")
        self.size += size
        self.deepest = max(self.deepest, depth)

    def content(self, event: yaml.NodeEvent, line: int, depth: int) -> Node:
        if getattr(event, "tag", None):
            self.faults.append(
                Fault(line, "YAML tags are not read; quote a value that starts with !")
            )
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
            self.faults.append(Fault(line, "a value cannot hold NUL or half a surrogate pair"))
        if is_mistyped(event.value):
            advice = "write it as in {{cert:name}}: two braces each side, and no space in the name"
            self.faults.append(Fault(line, f"a template here is mistyped; {advice}"))
        if event.style:
            return Scalar(line, event.value, plain=False)
        if pasted := _PASTED.search(event.value):
            advice = "retype the line with plain spaces and straight quotes"
            self.faults.append(Fault(line, f"stray character U+{ord(pasted[0]):04X}; {advice}"))
        if " - " in event.value and re.search(r"[\r\n] *- ", self.typed(event)):
            advice = "line its dash up with the others, or quote the value"
            self.faults.append(Fault(line, f"a list item below runs into this value; {advice}"))
        return Scalar(line, event.value)

    def typed(self, event: yaml.Event) -> str:
        assert event.start_mark and event.end_mark
        return self.parser.masked[event.start_mark.index : event.end_mark.index]

    def mapping(self, line: int, children: list[Node]) -> Mapping:
        entries: dict[str, MappingEntry] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                advice = "if this is text with braces or brackets, put quotes around it"
                raise Unreadable(key.line, f"a key must be text; {advice}")
            if key.text in entries:
                first = entries[key.text].line
                self.faults.append(Fault(key.line, f"{key.text!r} is already set on line {first}"))
            else:
                entries[key.text] = MappingEntry(key.line, value)
        return Mapping(line, self.merged(entries))

    def merged(self, entries: dict[str, MappingEntry]) -> dict[str, MappingEntry]:
        """Apply `<<: *anchor`. The mapping's own keys win, then those of earlier anchors."""
        if merge := entries.pop("<<", None):
            for base in merge.value.items if isinstance(merge.value, Sequence) else [merge.value]:
                if not isinstance(base, Mapping):
                    raise Unreadable(merge.line, "<< takes a mapping, or a list of mappings")
                for key, entry in base.entries.items():
                    entries.setdefault(key, entry)
        return entries
