"""Tables in JSON: rows as lists, named by a first row or by a list of columns near them.

Any value may be `Raw`, which is opened one level at a time. What is unchanged is returned itself.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from mtlsgw.policy.formats.columns import BLANK, MAX_COLUMNS, Columns, Step, withheld
from mtlsgw.policy.formats.delimited import TextTables
from mtlsgw.policy.formats.pieces import kind_of, read_items
from mtlsgw.policy.values import keys
from mtlsgw.protocol.counting import has_more_values
from mtlsgw.protocol.messages import Json, encode

# Keys that lead to a list of columns, and keys that lead to rows.
COLUMNS_KEY = re.compile(
    r"(?i)col|field|head|schema|meta|manifest|names|keys|labels|rowtype|description"
)
ROWS_KEY = re.compile(r"(?i)rows?|rowset|data(?:_?array)?|values|records|results?|items|\d+")
ONE_ROW_KEY = re.compile(r"(?i)row|values|\d+")
NAME_KEYS = ("name", "Name", "key", "Key", "field", "label", "column")  # Beside a value's key:
VALUE_KEYS = {"value", "Value", "values", "Values"}
DEEPEST = 3  # Objects between a table and its columns, as in `manifest.schema.columns`.
SMALL = 4096  # Bytes of JSON that are decoded whole.


def _opened(value: Any) -> Any:
    """Parsed if it is small. Else its items or members stay `Raw`, as does a long string."""
    if not isinstance(value, Raw):
        return value
    if len(value) <= SMALL:
        return msgspec.json.decode(value)
    if (kind := kind_of(value)) == "[":
        return msgspec.json.decode(value, type=list[Raw])
    return msgspec.json.decode(value, type=dict[str, Raw]) if kind == "{" else value


def _is_list(value: Any) -> bool:
    return kind_of(value) == "[" if isinstance(value, Raw) else isinstance(value, list)


def _is_text(value: Any) -> bool:
    return kind_of(value) == '"' if isinstance(value, Raw) else isinstance(value, str)


def _label(value: Any) -> str:
    if isinstance(value, Raw):
        value = _opened(value) if len(value) <= SMALL else "..."
    if isinstance(value, list | dict):
        return "..."
    return "" if value is None else str(value)[:SMALL]


def _like(original: Any, value: Any) -> Any:
    return Raw(encode(value)) if isinstance(original, Raw) else value


class JsonTables:
    """Blanks the cells of one list or object. The redactor then goes into its parts."""

    def __init__(self, text: TextTables, step: Step) -> None:
        self._text, self._fields, self._step = text, text.fields, step

    def items(self, items: Iterable[Any], columns: Columns | None = None) -> Iterator[Any]:
        """A list's items. Those that are lists are taken as rows. Raises Refused."""
        above = ""
        for item in items:
            self._step()
            if self._is_header_of_objects(item):
                raise withheld("a table whose cells are objects")
            if _is_list(item):
                columns = columns or Columns(self._fields)
                yield self._row(item, columns)
                continue
            line = _label(item).strip() if _is_text(item) else ""
            below = line.partition("\n")[0]
            if self._fields.mentioned(above) and self._text.is_header(above, below):
                raise withheld("a table whose lines are separate strings")
            above = "" if "\n" in line else line
            yield item

    def _is_header_of_objects(self, row: Any) -> bool:
        """Whether it names a field as Athena's and Google Sheets' headers do."""
        if isinstance(row, Raw) and kind_of(row) != "{":
            return False
        members = _opened(row)
        return isinstance(members, dict) and any(
            self._fields.is_field(label)
            for name, cells in members.items()
            if ROWS_KEY.fullmatch(name) and _is_list(cells)
            for cell in islice(read_items(cells) if isinstance(cells, Raw) else cells, MAX_COLUMNS)
            for label in _cell_values(cell)
        )

    def _row(self, row: Any, columns: Columns) -> Any:
        if isinstance(row, Raw) and not columns.by_width and self._is_bulk(memoryview(row)):
            return row
        labels = list(map(_label, cells := _opened(row)))
        named = columns.named(labels) if self._fields.mentioned(" ".join(labels)) else []
        hidden = columns.hidden(labels, named)
        if hidden and all(map(_is_list, cells)):  # It is a list of rows, beside their header.
            hidden = range(len(cells))
        if all(labels[index] == BLANK for index in hidden):
            return row
        return _like(row, [BLANK if i in hidden else cell for i, cell in enumerate(cells)])

    def _is_bulk(self, row: memoryview) -> bool:
        """Whether it is too long for a header and names no field, so need not be opened."""
        is_long = len(row) > MAX_COLUMNS and has_more_values(row, MAX_COLUMNS)
        return is_long and not self._fields.in_bytes(row.tobytes())

    def members(self, members: Json) -> Json:
        """An object that may be a table, or a name with its value. Raises Refused."""
        values = [key for key in VALUE_KEYS & members.keys() if _label(members[key]) != BLANK]
        if values and any(self._fields.is_field(_label(members.get(key))) for key in NAME_KEYS):
            members = members | {key: _like(members[key], BLANK) for key in values}
        for count, (key, header) in enumerate(self._headers(members, DEEPEST)):
            if count > DEEPEST:
                raise withheld("several lists of columns")
            members = self._under(header, members, key, DEEPEST)
        return members

    def _headers(self, members: Json, depth: int) -> Iterator[tuple[str, list[str]]]:
        """Each list of columns that names a field, with the key that leads to it."""
        for key, member in members.items():
            if not (isinstance(member, list | dict | Raw) and COLUMNS_KEY.search(key)):
                continue
            self._step()
            if isinstance(value := _opened(member), list):
                if header := self._header(value):
                    yield key, header
            elif isinstance(value, dict) and depth and not _is_table(value):
                yield from ((key, header) for _, header in self._headers(value, depth - 1))

    def _header(self, columns: list[Any]) -> list[str] | None:
        """The columns' names, if a field is among them. One may be an object, or a list."""
        for column in columns:
            self._step()
            for key, label in _labels(column).items():
                if self._fields.is_field(label):
                    if len(columns) > MAX_COLUMNS:
                        raise withheld("a table with too many columns")
                    return [_labels(each).get(key, "") for each in columns]
        return None

    def _under(self, header: list[str], members: Json, own_key: str | None, depth: int) -> Json:
        """The members, with that header applied to the rows among them."""
        changed = {}
        for key, member in members.items():
            self._step()
            holds_rows, is_beside = ROWS_KEY.fullmatch(key), depth == DEEPEST
            if key == own_key or not (holds_rows or is_beside):
                continue
            new = value = _opened(member)
            if isinstance(value, dict):
                if depth and not _is_table(value):
                    new = self._under(header, value, None, depth - 1)
            elif isinstance(value, list):
                if value and (holds_rows or (_is_list(value[0]) and not COLUMNS_KEY.search(key))):
                    new = self._rows(header, value, key, is_beside)
            elif key.lower() in ("rows", "data") and value and isinstance(value, str | Raw):
                raise withheld("a list of columns whose rows are text")
            if new is not value:
                changed[key] = _like(member, new)
        return members | changed if changed else members

    def _rows(self, header: list[str], rows: list[Any], key: str, is_beside: bool) -> list[Any]:
        columns, first = Columns(self._fields), rows[0]
        columns.hidden(header, columns.named(header))
        if _is_list(first):
            if key == "values" and not is_beside:  # Grafana's hold a list for each column.
                raise withheld("a list of columns whose values are not in rows")
            new = list(self.items(rows, columns))
            return new if any(a is not b for a, b in zip(new, rows, strict=True)) else rows
        if isinstance(_opened(first), dict):
            whole = msgspec.json.decode(first) if isinstance(first, Raw) else first
            if whole.keys() <= set(header) or any(map(self._fields.is_field, keys(whole))):
                return rows
            raise withheld("a list of columns whose rows have other keys")
        if ONE_ROW_KEY.fullmatch(key):
            row: list[Any] = self._row(rows, columns)
            return row
        return rows if all(_label(row) == BLANK for row in rows) else [BLANK] * len(rows)


def _labels(column: Any) -> dict[str, str]:
    """What may be a column's name, by where it stands."""
    if isinstance(column := _opened(column), dict):
        return {key: _label(value) for key, value in column.items()}
    return {"": _label(column[0] if isinstance(column, list) and column else column)}


def _cell_values(cell: Any, depth: int = 1) -> Iterator[str]:
    """What a cell holds, as in `formattedValue` or `effectiveValue.stringValue`."""
    if isinstance(cell := _opened(cell), dict):
        for value in (value for key, value in cell.items() if key.endswith("Value")):
            yield _label(value)
            if depth:
                yield from _cell_values(value, depth - 1)


def _is_table(members: Json) -> bool:
    """Whether it has both columns and rows, which then belong to each other alone."""
    lists = [key for key, value in members.items() if _is_list(value)]
    return any(map(COLUMNS_KEY.search, lists)) and any(map(ROWS_KEY.fullmatch, lists))
