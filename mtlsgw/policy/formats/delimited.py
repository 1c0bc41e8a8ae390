"""Tables in text: CSV and its relatives, and those that Markdown or a database's shell draws.

A header holds for all the text below it, since a table may have empty rows and line breaks in its
cells. Only the header of another drawn table ends it.
"""

import re
from collections.abc import Iterator
from itertools import accumulate

from mtlsgw.policy.formats.columns import (
    LIKE_A_VALUE,
    MAX_COLUMNS,
    SQL_TYPE,
    Bytes,
    Columns,
    FieldNames,
    Span,
    Step,
    withheld,
)
from mtlsgw.policy.formats.patterns import compile_pattern

PUNCTUATION = (b",", b";")  # Prose has these too, but with a space after them.
BARS = (b"|", "│".encode())
OTHER_BARS = tuple(bar.encode() for bar in "┃║┆")  # Read as │, which has as many bytes.
DELIMITERS = (*PUNCTUATION, b"\t", *BARS)
BOM = "\ufeff".encode()

LINE = re.compile(rb"([^\r\n]*+)(?:\r\n?|\n|\Z)")
NEXT_LINE = re.compile(rb"[ \t]*+[\r\n]*+([^\r\n]*+)")
# The line below a header, of dashes or of the characters for drawing boxes.
RULE = re.compile(rb"[ \t|+:]*+(?:[-=]|\xe2[\x94\x95].)(?:[ \t|+:=-]|\xe2[\x94\x95].)*+")
FOOTER = re.compile(rb"\s*+(?:\(\d+ rows?\)\s*+\Z|\d+ rows? in set|```|~~~)")
CODE = re.compile(r"[=:{}\[\]]|\([^()]*$|^[^(]*\)")  # No column's name has these.
GAP = re.compile(rb"[^ .]  ++[^ ]")
COLUMN_NAME = re.compile(r"[\ufeff\"']*\w(?:[\w.()/%-]*[\w)%])?[\"']?")
# Words that make a line a sentence or a query, since no column has such a name.
PROSE_WORD = re.compile(
    r"(?i)the|an|and|or|is|are|was|were|be|has|have|of|for|with|not|no|this|that|your|my|our|his"
    r"|her|their|its?|we|you|us|select|where"
)


def _cell_pattern(delimiter: bytes) -> re.Pattern[bytes]:
    mark, lead = re.escape(delimiter), b"" if delimiter in BARS else b" *+"
    quoted = rb'%b"(?:[^"]++|"")*+" *+(?=%b|[\r\n]|\Z)' % (lead, mark)
    return re.compile(rb"%b|(?:(?!%b)[^\r\n])*+" % (quoted, mark))


CELLS = {delimiter: _cell_pattern(delimiter) for delimiter in DELIMITERS}
MARKDOWN_CELL = re.compile(rb"(?:\\\||[^|\r\n])*+")
LONGEST_READ = 2048  # Bytes of a cell or a line that are decoded, to see what it is.


class TextTables:
    """Searches text for tables that name a field."""

    def __init__(self, fields: FieldNames) -> None:
        self.fields, name = fields, fields.for_re2
        self._beside = {
            delimiter: compile_pattern(rf"(?i){mark}.*{name}|{name}.*{mark}")
            for delimiter in DELIMITERS
            for mark in [rf"\Q{delimiter.decode()}\E"]
        }
        self.as_cell = compile_pattern(rf'(?im)(?:^|[,;|\t])[ "]*{name}[ "]*(?:[,;|\t\r]|$)')
        word = r"""(?:[^\s,;|:=<>{}"'!?*\x{2500}-\x{257f}]+|"[\w ]*")"""
        self._among_words = compile_pattern(
            rf"""(?im)^\x{{feff}}? *(?:{word} +)*["']?(?:\w+\.)*{name}["']?(?: +{word})* *\r?$"""
        )
        # A table within a string, and rows as lists: in Python's notation, or in JSON amid prose.
        self._escaped = compile_pattern(
            rf"""(?i)(?:["',;|]|\\[nt]) *(?:\\")?{name}(?:\\")? *"""
            r"""(?:(?:[,;|]|\\t)(?:[^"\r\n]|\\")*)?(?:\\r)?\\n"""
        )
        self._listed = compile_pattern(
            rf"""(?i)(?:(?:^|\W)[\[(]\s*|[\[(][^\[\]()]*[,:]\s*)["']{name}["']\s*[,\])}}]"""
        )
        self._inserted = compile_pattern(
            rf"""(?i)\binsert\b[^;(]*\((?:[^()]*\W)?{name}(?:\W[^()]*)?\)\s*values\s*\([^)]*['\d]"""
        )
        row_label = r"(?:-\s+|(?:\w+ +)?\d+[:.)] *)?"
        self._lists = compile_pattern(
            rf"""(?:\[\s*[\[(]|[\])],?\s+{row_label}[\[(])\s*(?:["'\d]|null|None)"""
        )
        # A list of columns that stands apart from its rows: in TOON, or under labels, as in YAML.
        self._toon = compile_pattern(
            rf"""(?i)\[#?\d+[|\t]?\]\{{(?:[^{{}}\r\n]*[,|\t])?"?{name}"?(?:[,|\t].*)?\}}:"""
        )
        self._labelled_columns = compile_pattern(
            r"(?im)^[ \t#*-]*(?:col(?:umn)?s|column[ _]names|headers?|fields)\**[:=]"
            r"(?:.*\n(?:[ \t-].*\n)*[ \t-])?"
            rf"""(?:.*[ ,\[("'])?{name}["']? *(?:[,\]()\r]|$)"""
        )
        self._labelled_rows = compile_pattern(
            r"(?im)^[ \t#*-]*(?:rows|data|values|records)\**[:=][*\s]*"
            r"(?:(?:- +)?[\[(]|-\s+- |[^:\r\n]*[^\d:\r\n],|\n[^:\r\n]*,)"
        )

    def searches(self, data: Bytes, step: Step) -> Iterator[Iterator[Span]]:
        """Several searches, each with its spans in order. Raises Refused."""
        if self._escaped.search(data):
            raise withheld("a table within a quoted string")
        if self._listed.search(data) and self._lists.search(data):
            raise withheld("lists that are not JSON by themselves")
        if self._inserted.search(data):
            raise withheld("an INSERT statement")
        is_labelled = self._labelled_columns.search(data) and self._labelled_rows.search(data)
        if is_labelled or self._toon.search(data):
            raise withheld("a list of columns that is not JSON")
        for bar in (bar for bar in OTHER_BARS if bar in data):
            data = data.replace(bar, BARS[1])
        yield self._undelimited(data, step)
        for delimiter in DELIMITERS:
            if delimiter in data and self._beside[delimiter].search(data):
                yield _Rows(self, data, delimiter, step).spans()

    def is_header(self, line: str, below: str) -> bool:
        """Whether two strings are a table's header and its next line."""
        return any(
            line.count(mark) == below.count(mark) > 0
            and any(map(self.fields.is_field, line.split(mark, MAX_COLUMNS)))
            and (mark + " " not in line or mark == "|")
            for mark in ",;\t|"
        )

    def _undelimited(self, data: Bytes, step: Step) -> Iterator[Span]:
        """The values of a table of one column. One that is aligned with spaces is refused."""
        covered = 0
        for match in self._among_words.finditer(data):
            step()
            start, end = match.span()
            if start < covered:
                continue
            line, below = bytes(data[start:end]).rstrip(), _line_after(data, end)
            is_ruled, has_words = RULE.fullmatch(below), len(below.split(None, 1)) > 1
            if self.fields.is_field(_label(line)) and not line.startswith(b"#"):
                # An indented name is more often a line of a query or a list.
                if is_ruled or not line.startswith(b" ") or below.lstrip()[:1].isdigit():
                    for span in _lines_to_footer(data, end, step):
                        covered = span[1]
                        yield span
                    covered = max(covered, end)
            elif (
                (has_words and (is_ruled or b'" "' in line))
                or (GAP.search(line) and (has_words or is_ruled or re.search(rb" \d", line)))
                or self._is_single_spaced(_label(line), data, end)
            ):
                raise withheld("a table that is aligned with spaces")

    def _is_single_spaced(self, line: str, data: Bytes, end: int) -> bool:
        """Whether a line of words is a field with its value, or a header with rows below it.

        Prose looks much the same. So the next line must hold a number or an address, or else be
        as long as a header that is in one letter case, or that has two such lines below it.
        """
        names = line.split()
        if len(names) < 2:
            return False
        if self.fields.is_field(names[0]) and LIKE_A_VALUE.match(names[1]):
            return True
        if any(PROSE_WORD.fullmatch(name) or not COLUMN_NAME.fullmatch(name) for name in names):
            return False
        if SQL_TYPE.fullmatch(names[-1]) and len(names) == 2:
            return False
        below = NEXT_LINE.match(data, end)
        assert below
        first, second = _label(below[1]).split(), _label(_line_after(data, below.end())).split()
        if len(first) > 1 and any(map(LIKE_A_VALUE.match, first)):
            return True
        is_one_case = line in (line.lower(), line.upper())
        return len(first) == len(names) and (is_one_case or len(second) == len(names))


def _label(text: bytes) -> str:
    return text.strip()[:LONGEST_READ].decode(errors="ignore")


def _line_after(data: Bytes, end: int) -> bytes:
    """The next line that is not empty."""
    match = NEXT_LINE.match(data, end)
    assert match
    return bytes(match[1])


def _lines_to_footer(data: Bytes, start: int, step: Step) -> Iterator[Span]:
    for line in LINE.finditer(data, start):
        step()
        if FOOTER.match(line[1]):
            return
        if not RULE.fullmatch(line[1]):
            yield _trimmed(line[1], line.start())


def _trimmed(text: Bytes, start: int) -> Span:
    return start + len(text) - len(text.lstrip()), start + len(text.rstrip())


class _Rows:
    """One pass over a text, as rows with one delimiter."""

    def __init__(self, tables: TextTables, data: Bytes, delimiter: bytes, step: Step) -> None:
        self._tables, self._data, self._delimiter, self._step = tables, data, delimiter, step
        self._columns = Columns(tables.fields)
        self._cell, self._follows_row = CELLS[delimiter], False
        self._awaited = b""  # What ends the row, while a cell's lines are being blanked.

    def spans(self) -> Iterator[Span]:
        data = self._data
        start = len(BOM) if data.startswith(BOM) else 0
        while start < len(data):
            self._step()
            match = LINE.match(data, start)
            assert match
            line, end = bytes(match[1]), match.end(1)
            if self._awaited:
                yield _trimmed(line, start)
                is_over = line.count(b'"') % 2 if self._awaited == b'"' else self._ends_in_bar(line)
                self._awaited = b"" if is_over else self._awaited
            elif self._delimiter in BARS and RULE.fullmatch(line):
                if b"--" in line and b"|" in line:
                    self._cell = MARKDOWN_CELL if self._delimiter == b"|" else self._cell
            elif len(cells := self._cells(line, start)) == 1:
                end = start + len(cells[0])
                yield from self._lone(cells[0], start)
            else:
                starts = list(accumulate((len(c) + len(self._delimiter) for c in cells), initial=0))
                end = start + starts[-1] - len(self._delimiter)
                for index in sorted(self._hidden(cells, line, end)):
                    yield _trimmed(cells[index], start + starts[index])
            start = end + (2 if data[end : end + 2] == b"\r\n" else 1)

    def _cells(self, line: bytes, start: int) -> list[bytes]:
        """The row that begins with this line. Past MAX_COLUMNS the rest of a line is one cell."""
        data, delimiter = self._data, self._delimiter
        if b'"' not in line and b"\\" not in line:
            return line.split(delimiter, MAX_COLUMNS)
        cells: list[bytes] = []
        while True:
            self._step()
            is_last = len(cells) == MAX_COLUMNS
            match = LINE.match(data, start) if is_last else self._cell.match(data, start)
            assert match
            cells.append(bytes(match[1 if is_last else 0]))
            if is_last or not data.startswith(delimiter, match.end()):
                return cells
            start = match.end() + len(delimiter)

    def _lone(self, cell: bytes, start: int) -> Iterator[Span]:
        """A line with no delimiter. Right below a row, it may be a row's first cell."""
        columns = self._columns
        self._follows_row &= bool(cell.strip()) and not FOOTER.match(cell)
        is_value = self._follows_row and any(0 in each for each in columns.by_width.values())
        if is_value or self._holds_table(cell):
            self._awaited = self._left_open([cell], cell)
            yield _trimmed(cell, start)
        columns.last_width = 2 if cell.startswith(b"-[ RECORD ") else 0  # As psql's \x writes.

    def _hidden(self, cells: list[bytes], line: bytes, end: int) -> set[int]:
        if line.startswith(b"-[ RECORD "):
            self._columns.last_width = 2
            return set()
        if len(cells) > MAX_COLUMNS and self._tables.as_cell.search(cells[-1]):
            raise withheld("a table with too many columns")
        follows_row, self._follows_row = self._follows_row, True
        if self._delimiter in BARS and not follows_row and self._is_ruled(end):
            self._columns = Columns(self._tables.fields)
        columns, labels = self._columns, list(map(_label, cells))
        named = columns.named(labels) if self._tables.fields.mentioned(" ".join(labels)) else []
        is_row = follows_row and len(cells) in columns.by_width
        if not is_row and self._is_sentence(labels, line):
            self._follows_row, columns.last_width = False, 0
            return set()
        if named and not is_row and not self._may_be_header(labels, line, end):
            named = []
        hidden = set(columns.hidden(labels, named))
        if not columns.by_width and self._is_spaced(line):
            columns.last_width = 0  # It is prose, which no header below continues.
        if hidden and (awaited := self._left_open(cells, line)):
            self._awaited, hidden = awaited, set(range(len(cells)))
        if b'"' in line:
            hidden.update(i for i, cell in enumerate(cells) if self._holds_table(cell))
        return hidden

    def _is_ruled(self, end: int) -> bool:
        return bool(RULE.fullmatch(_line_after(self._data, end)))

    def _is_spaced(self, line: bytes) -> bool:
        mark = self._delimiter
        return mark in PUNCTUATION and line.count(mark) == line.count(mark + b" ")

    def _is_sentence(self, labels: list[str], line: bytes) -> bool:
        ends = self._is_spaced(line) and labels[-1].endswith((".", ":", "?", "!"))
        return ends and any(label.count(" ") > 1 for label in labels)

    def _may_be_header(self, labels: list[str], line: bytes, end: int) -> bool:
        """Prose and source code have delimiters too. So one with spaces needs more evidence."""
        mark = self._delimiter
        if mark in BARS:
            is_drawn = line.lstrip().startswith(mark) or self._is_ruled(end)
            return is_drawn or b" " + mark not in line or not CODE.search(labels[0])
        if not self._is_spaced(line.rstrip(mark)):
            return True
        if len(labels) == 2 and not labels[1]:  # An indented one is an item of a list.
            return not line.startswith((b" ", b"\t"))
        if not labels[-1] or any(map(CODE.search, [labels[0].rpartition(":")[2], *labels[1:]])):
            return False
        if not line.startswith(b" ") and not any(" " in label for label in labels):
            return True
        return _line_after(self._data, end).count(mark) >= len(labels) - 1

    def _ends_in_bar(self, line: bytes) -> bool:
        return line.rstrip().endswith(self._delimiter)

    def _left_open(self, cells: list[bytes], line: bytes) -> bytes:
        """What the row still lacks: its closing quote or its last bar. Empty if it is whole."""
        if any(cell.startswith(b'"') and cell.count(b'"') % 2 for cell in cells):
            return b'"'
        has_bars = self._delimiter in BARS and line.startswith(self._delimiter)
        is_short = len(cells) not in self._columns.by_width and not self._ends_in_bar(line)
        return self._delimiter if has_bars and is_short else b""

    def _holds_table(self, cell: bytes) -> bool:
        """Whether a quoted cell holds a table, or rows that two stray quotes have enclosed."""
        if b"\n" not in cell:
            return False
        widths, is_csv = self._columns.by_width, self._delimiter in PUNCTUATION
        has_row = not is_csv and widths and cell.count(self._delimiter) >= min(widths) - 1
        return bool(has_row or self._tables.as_cell.search(cell))
