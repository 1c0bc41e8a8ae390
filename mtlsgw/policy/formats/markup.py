"""XML and HTML: elements, attributes, labelled values and tables.

It reads tags, not documents, so it works on fragments and amid other text. It expands no entity.
"""

import re
from array import array
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

from mtlsgw.policy.formats.columns import (
    MAX_COLUMNS,
    Bytes,
    Columns,
    FieldNames,
    Span,
    Step,
    withheld,
)
from mtlsgw.policy.formats.patterns import compile_pattern

# A quote is allowed only after `=`, which keeps failed matches from rereading the text.
TAG = re.compile(
    rb"""<(/?)([A-Za-z_\x80-\xff][^\s<>/"'=]*+)"""
    rb"""((?:[^<>"'=]++|=\s*+(?:"[^"]*+"|'[^']*+')?)*+)>"""
)
TAG_OR_SECTION = re.compile(TAG.pattern + rb"|<!--|<!\[CDATA\[")
SECTION_ENDS = {b"<!--": b"-->", b"<![CDATA[": b"]]>"}
ATTRIBUTE = re.compile(rb"""([^\s=/]++)(?:\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|(\S*+)))?""")
SPANNING = re.compile(rb"""(?i)\b(col|row)span\s*+=[\s"']*+(\d{1,9})""")
NOT_SPACE = re.compile(rb"\S")
LONGEST_LABEL, WIDEST_CELL = 2048, 64  # Bytes with markup; columns.

VOID = {b"input", b"meta", b"img", b"col", b"link", b"br", b"hr"}
# Attributes that may say which field an element is, and those that then hold its value.
NAMING = re.compile(
    rb"name|id|key|class|itemprop|property|field|col(?:umn)?|headers|label|n|k|data-.*"
)
VALUED = {b"value", b"val", b"v", b"content", b"data-value", b"title"}
# A field's name within one of these is no label for what follows.
NO_LABELS = {b"a", b"button", b"code", b"li", b"option", b"title", b"td", b"th", b"tr", b"row"}
NO_LABELS |= {b"h%d" % level for level in range(1, 7)}
DECLARING = re.compile(rb"col|field|head")  # In the tags of a list of columns.
ROWS = {b"tr", b"row"}


def _local(name: Bytes) -> bytes:
    return bytes(name).rpartition(b":")[2].lower()


def _text_of(data: Bytes, start: int, end: int) -> str:
    """What a short part of a document shows."""
    if end - start > LONGEST_LABEL:
        return "..."
    text = TAG.sub(b"", data[start:end]).replace(b"<![CDATA[", b"").replace(b"]]>", b"")
    return text.replace(b"&nbsp;", b" ").decode().strip().rstrip(":")


class Markup:
    """Searches text for markup that names a field."""

    def __init__(self, fields: FieldNames) -> None:
        self._fields, name = fields, rf"(?:[\w.-]+:)?{fields.for_re2}"
        self._escaped = compile_pattern(rf"(?i)(?:&lt;|\\u003c)\\?/{name}\s*(?:&gt;|>|\\u003e)")
        self._end_tag = compile_pattern(rf"(?i)</{name}\s*>")

    def spans(self, data: Bytes, step: Step) -> Iterator[Span]:
        """In order. Raises Refused."""
        if self._escaped.search(data):
            raise withheld("markup that is escaped")
        if b"<" not in data:
            return
        elements = _Elements(self._fields, data, step, bool(self._end_tag.search(data)))
        found, size = array("Q"), len(data) + 1  # A pair as one number takes far less memory.
        for search in (elements.spans(), _table_spans(self._fields, data, step)):
            found.extend(start * size + end for start, end in search)
        for number in sorted(found):
            yield divmod(number, size)


class _Elements:
    """Finds the elements and attributes that a field names, and what follows a label."""

    def __init__(self, fields: FieldNames, data: Bytes, step: Step, has_end_tag: bool) -> None:
        self._fields, self._data, self._step, self._has_end_tag = fields, data, step, has_end_tag
        self._after_label = False
        self._in_rows = self._only_declared = False  # The latter: named only above the rows.

    def spans(self) -> Iterator[Span]:
        data, position = self._data, 0
        opened: re.Match[bytes] | None = None  # The last tag, if it could begin a label.
        previous = parent = b""
        while tag := TAG.search(data, position):
            self._step()
            name, has_text = _local(tag[2]), NOT_SPACE.search(data, position, tag.start())
            if self._after_label and has_text and _text_of(data, position, tag.start()):
                self._after_label = False
                yield has_text.start(), tag.start()
            if tag[1]:
                if self._is_field(tag[2]):
                    raise withheld("an element that has no start tag")
                if opened and has_text and self._is_name(position, tag.start()):
                    self._note_name(opened[0], parent)
                    self._after_label = True
                self._after_label &= name not in NO_LABELS
                opened, position = None, tag.end()
                continue
            is_inline = has_text and data[tag.start() - 1] not in b"\r\n"
            opened, parent, previous = None if is_inline else tag, previous, name
            self._in_rows |= name in ROWS or name in (b"r", b"record")
            position = tag.end()
            is_value = yield from self._in_start_tag(tag, name)
            if is_value and name not in VOID and not tag[3].endswith(b"/"):
                end_tag = self._end_tag_of(tag)
                if not self._is_name(position, end_tag.start()):
                    yield position, end_tag.start()
                position, opened = end_tag.end(), None
        if self._after_label and _text_of(data, position, len(data)):
            yield position, len(data)
        if self._only_declared and self._in_rows:
            raise withheld("a list of columns in XML")

    def _is_field(self, name: Bytes) -> bool:
        return self._fields.is_field(name.decode())

    def _is_name(self, start: int, end: int) -> bool:
        return self._fields.is_field(_text_of(self._data, start, end))

    def _note_name(self, tag: bytes, parent: bytes = b"") -> None:
        """A field's name is the text of this tag's element, or the value of an attribute."""
        if b"columnheader" in tag:
            raise withheld("a grid in HTML")
        name = _local(re.split(rb"[\s/>]", tag[1:], maxsplit=1)[0])
        is_column = name not in (b"th", b"td") and DECLARING.search(name + parent)
        if self._in_rows or is_column:
            self._only_declared = not self._in_rows

    def _in_start_tag(self, tag: re.Match[bytes], name: bytes) -> Generator[Span, None, bool]:
        """Yields the attributes' spans. Returns whether the element holds a field's value."""
        is_value, self._after_label = self._after_label, self._after_label and name == b"br"
        if not (is_value or self._fields.mentioned(tag[0].decode())):
            return False
        is_field = self._is_field(tag[2])
        if is_field and not is_value and self._is_placeholder(tag):
            return False
        for key, (start, end) in self._attributes(tag):
            words = self._data[start:end].split(None, 16) if key == b"class" else ()
            if NAMING.fullmatch(key) and any(map(self._is_field, words or [self._data[start:end]])):
                self._note_name(tag[0])
                is_value = True
        for key, span in self._attributes(tag):
            is_own = self._is_field(key.removeprefix(b"data-"))
            self._only_declared &= not (is_own or is_field)
            if is_own or (is_field and key != b"xmlns") or (is_value and key in VALUED):
                yield span
        self._only_declared &= not is_field
        return is_field or is_value

    def _attributes(self, tag: re.Match[bytes]) -> Iterator[tuple[bytes, Span]]:
        for attribute in ATTRIBUTE.finditer(self._data, *tag.span(3)):
            self._step()
            if (group := attribute.lastindex or 1) > 1:
                key = bytes(attribute[1])
                yield b"xmlns" if key.startswith(b"xmlns") else _local(key), attribute.span(group)

    def _is_placeholder(self, tag: re.Match[bytes]) -> bool:
        """As in `usage: find <ssn>`: it is never closed, and stands apart from tags and text."""
        start, end = tag.span()
        touches = self._data[start - 1 : start] == b">" or self._data[end : end + 1].isalnum()
        return not (self._has_end_tag or tag[3] or touches)

    def _end_tag_of(self, opened: re.Match[bytes]) -> re.Match[bytes]:
        data, name, depth, position = self._data, opened[2].lower(), 1, opened.end()
        while tag := TAG_OR_SECTION.search(data, position):
            self._step()
            position = tag.end()
            if tag[2] is None:
                if (position := data.find(SECTION_ENDS[bytes(tag[0])], position)) < 0:
                    break
            elif tag[2].lower() == name and not tag[3].endswith(b"/"):
                depth += -1 if tag[1] else 1
                if depth == 0:
                    return tag
        raise withheld("an element that is never closed")


@dataclass
class _Table:
    """A table that is being read. HTML lets the end tags of cells and rows be left out."""

    columns: Columns
    cell_tags: tuple[bytes, ...] = (b"td", b"th")  # Empty until a `row` shows its first child.
    cells: list[tuple[int, int, bytes]] = field(default_factory=list)  # With each one's tag.
    open_cell: tuple[int, bytes, int] | None = None  # Its start, its tag and its width.
    spans_rows: bool = False

    def begin_cell(self, tag: re.Match[bytes], name: bytes) -> None:
        spans = {bytes(kind).lower(): int(count) for kind, count in SPANNING.findall(tag[3])}
        self.spans_rows |= spans.get(b"row", 1) != 1
        self.cell_tags = self.cell_tags or (name,)
        self.open_cell = tag.end(), name, min(spans.get(b"col") or 1, WIDEST_CELL)
        if tag[3].endswith(b"/"):
            self.end_cell(tag.end())

    def end_cell(self, end: int) -> None:
        if self.open_cell:
            (start, name, width), self.open_cell = self.open_cell, None
            self.cells += [(start, end, name)] * width
            if len(self.cells) > MAX_COLUMNS:
                raise withheld("a table with too many columns")

    def end_row(self, data: Bytes, end: int) -> Iterator[Span]:
        self.end_cell(end)
        cells, self.cells = self.cells, []
        texts = {cell: _text_of(data, *cell[:2]) for cell in set(cells)}
        named = self.columns.named(labels := [texts[cell] for cell in cells])
        if named and [cell[2] for cell in cells[named[0] : named[0] + 2]] == [b"th", b"td"]:
            hidden = set(range(named[0] + 1, len(cells)))  # It is the header of its own row.
        else:
            hidden = set(self.columns.hidden(labels, named) if cells else ())
        if self.spans_rows and self.columns.by_width:
            raise withheld("a table whose cells span rows")
        yield from {cells[index][:2] for index in hidden}


def _table_spans(fields: FieldNames, data: Bytes, step: Step) -> Iterator[Span]:
    """The cells to blank in HTML's tables, and in XML's `row` elements. Not in order."""
    tables = [_Table(Columns(fields))]
    for tag in TAG.finditer(data):
        step()
        name, table = _local(tag[2]), tables[-1]
        if name == b"table" and not tag[1]:
            tables.append(_Table(Columns(fields)))
        elif name == b"table" and len(tables) > 1:
            yield from tables.pop().end_row(data, tag.start())
        elif name in ROWS or name in (b"thead", b"tbody"):
            yield from table.end_row(data, tag.start())
            table.cell_tags = () if name == b"row" and not tag[1] else (b"td", b"th")
        elif name in table.cell_tags or not table.cell_tags:
            table.end_cell(tag.start())
            if not tag[1]:
                table.begin_cell(tag, name)
    for table in tables:
        step()
        yield from table.end_row(data, len(data))
