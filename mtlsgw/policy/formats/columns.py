"""Which names are those of redacted fields, and which cells of a table hold their values."""

import re
from collections.abc import Callable, Collection, Iterable

from mtlsgw.policy.formats.patterns import compile_pattern
from mtlsgw.protocol.refusals import Reason, Refused

BLANK = "[redacted]"
MAX_COLUMNS, MAX_WIDTHS, LONGEST_NAME = 16_384, 32, 300
DECORATION = " \t\r\n\xa0\ufeff\"'`*#"  # Around a name.
# What follows a name in a description of a table, and what follows it as its value.
SQL_TYPE = re.compile(
    r"(?i)(?:n?(?:var)?char2?|character(?: varying)?|text|string|(?:big)?int|integer|numeric|uuid)"
    r"(?: ?\([\d, ]+\))?"
)
LINE_NUMBER = re.compile(r"^\d+[\t→|]")  # As tools that read files put before each line.
LIKE_A_VALUE = re.compile(r"[-+($]?\d|[^@ ]+@")

Bytes = bytes | bytearray
Span = tuple[int, int]
Step = Callable[[], None]


def withheld(where: str) -> Refused:
    """The refusal for a result whose fields cannot be located. It quotes nothing of the result."""
    message = (
        f"The call ran, but its result is withheld: it names a redacted field in {where}, where"
        " the gateway cannot locate its values. Leave that field out, or ask for JSON or CSV."
    )
    return Refused(Reason.REDACTION_FAILED, message)


class FieldNames:
    """The names of the fields to redact."""

    def __init__(self, names: Collection[str]) -> None:
        self.folded = {name.casefold() for name in names}
        self.for_re2 = "(?:" + "|".join(rf"\Q{name}\E" for name in sorted(names)) + ")"
        self.mentioned = re.compile("|".join(map(re.escape, names)), re.IGNORECASE).search
        self.in_bytes = compile_pattern(f"(?i){self.for_re2}").search

    def is_field(self, label: str) -> bool:
        """Whether it is a field's name and no more, as are `**SSN**`, `p.ssn` and `ssn (text)`."""
        label = label.strip(DECORATION)
        if len(label) > LONGEST_NAME or not self.mentioned(label):
            return False
        if (label := label.casefold()) in self.folded:
            return True
        bare = label.partition("(")[0] if label.endswith(")") else label
        return (
            re.split("[.:]", LINE_NUMBER.sub("", bare))[-1].strip(DECORATION + "[]") in self.folded
        )


class Columns:
    """Goes through the rows of one table, any of which may be its header.

    A row that names a field is a header, unless it continues rows of its own width. It may then
    also be a name with its values beside it, so those are blanked as well.
    """

    def __init__(self, fields: FieldNames) -> None:
        self._fields = fields
        self.by_width: dict[int, set[int]] = {}  # The fields' columns, by their header's width.
        self._header: list[str] = []
        self.last_width = 0  # Of the row before, if that had several values.

    def named(self, cells: Iterable[str]) -> list[int]:
        return [index for index, cell in enumerate(cells) if self._fields.is_field(cell)]

    def hidden(self, cells: list[str], named: list[int]) -> Collection[int]:
        """The cells to blank in the next row. All of them, if it fits no header."""
        width, continues = len(cells), len(cells) == self.last_width
        self.last_width = width if width - cells.count("") > 1 else 0
        if not named:
            return self.by_width.get(width, range(width) if self.by_width else ())
        if cells == self._header:
            return ()
        above, after = self.by_width.get(width, set()), range(named[0] + 1, width)
        beside = cells[after[0]] if after else ""
        hidden = set(above)
        is_value = bool(LIKE_A_VALUE.match(beside))
        if continues and SQL_TYPE.fullmatch(beside):
            return hidden
        hidden.update(after if continues or is_value else ())
        if not (continues and is_value):
            self.by_width.setdefault(width, set()).update(named)
        if len(self.by_width) > MAX_WIDTHS:
            raise withheld("too many different headers")
        if not hidden:
            self._header = cells
        return hidden.difference(named)
