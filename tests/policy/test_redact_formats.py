"""Fields in tables and markup: no value survives, and the rest is unchanged."""

import base64
import csv
import html
import io
import json
import tracemalloc
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from mtlsgw.policy import redact
from mtlsgw.policy.cost import NotQuick
from mtlsgw.policy.formats import pieces, structured
from mtlsgw.policy.redact import BLANK, Redactor
from mtlsgw.protocol.messages import decoded, encode
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.rules import Redact
from tests.policy.parts import backend, definition

REDACTOR = Redactor([Redact(fields=("ssn",))])
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def cleaned(value):
    return REDACTOR.value(value)


# Generated tables

PIECES = [*"ab1é,;|\t\"'\\<>&-: \n", "\r\n", ", ", "\n\n", '""']
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
BEFORE = st.sampled_from(["", "\ufeff", "People\n", 'Found 2, "as" follows:\r\n\r\n', "```csv\n"])


@st.composite
def tables(draw, texts=TEXTS, least=1):
    """A table with a secret in each row, and the same table as it should come out."""
    others = st.lists(st.sampled_from(["id", "name", "home_town"]), min_size=least, unique=True)
    header = draw(others)
    header.insert(at := draw(st.integers(0, len(header))), draw(st.sampled_from(["ssn", "SSN"])))
    row = st.lists(texts, min_size=len(header), max_size=len(header))
    rows = draw(st.lists(row, min_size=1, max_size=4))
    secret = [[*row[:at], f"Z{row[at]}Z", *row[at + 1 :]] for row in rows]
    return [header, *secret], [header, *([*row[:at], BLANK, *row[at + 1 :]] for row in rows)]


def as_csv(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


QUOTING = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
ENDINGS = st.sampled_from(["\r\n", "\n"])


@seeded
@given(tables(), BEFORE, st.sampled_from(",;\t|"), QUOTING, ENDINGS)
def test_csv(table, before, delimiter, quoting, ending):
    text = as_csv(table[0], delimiter=delimiter, quoting=quoting, lineterminator=ending)
    out = cleaned(before + text)
    assert "Z" not in out and out.startswith(before)
    if delimiter in ",;" or not any("\n" in c and delimiter in c for r in table[0] for c in r):
        rows = csv.reader(io.StringIO(out.removeprefix(before), newline=""), delimiter=delimiter)
        assert list(rows) == table[1]


@seeded
@given(tables(least=0), BEFORE, QUOTING)
def test_csv_of_any_width_that_is_cut_short(table, before, quoting):
    text = as_csv(table[0], quoting=quoting)
    assert "Z" not in cleaned(before + text[: text.rindex("Z") + 1])


def as_markdown(rows):
    escaped = [[c.replace("|", "\\|").replace("\n", "<br>") for c in row] for row in rows]
    lines = [escaped[0], ["---"] * len(rows[0]), *escaped[1:]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\nThat is all, I think.\n"


@seeded
@given(tables(TEXTS.map(lambda text: text.replace("\r", "")), least=0), BEFORE)
def test_markdown(table, before):
    assert cleaned(before + as_markdown(table[0])) == before + as_markdown(table[1])


def as_elements(rows):
    root = ElementTree.Element("people")
    for row in rows[1:]:
        person = ElementTree.SubElement(root, "row")
        for name, value in zip(rows[0], row, strict=True):
            ElementTree.SubElement(person, name).text = value
            ElementTree.SubElement(root, "field", name=name).text = value
    return ElementTree.tostring(root, "unicode")


def as_attributes(rows):
    root = ElementTree.Element("people")
    for row in rows[1:]:
        ElementTree.SubElement(root, "person", dict(zip(rows[0], row, strict=True)))
    return ElementTree.tostring(root, "unicode")


def as_html(rows):
    head = "".join(f"<th><b>{name}</b></th>" for name in rows[0])
    body = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in rows[1:])
    return f"<table><tr>{head}</tr>" + "".join(f"<tr>{row}</tr>" for row in body) + "</table>"


@seeded
@given(tables(least=0), BEFORE, st.sampled_from([as_elements, as_attributes, as_html]))
def test_markup(table, before, write):
    out = cleaned(before + write(table[0]))
    assert "Z" not in out
    if write is not as_attributes or "\\" not in write(table[0]):
        assert out == before + write(table[1])


SHAPES = [
    lambda rows: rows,
    lambda rows: {"values": [["Report"], [], *rows]},
    lambda rows: {"columns": rows[0], "rows": rows[1:], "count": 1},
    lambda rows: {"data": rows[1:], "fields": [{"name": n, "type": "text"} for n in rows[0]]},
    lambda rows: {
        "manifest": {"schema": {"columns": [{"name": name} for name in rows[0]]}},
        "result": {"data_array": rows[1:]},
        "other": {"columns": ["a", "b"], "rows": [["1", "2"]]},
    },
]


@seeded
@given(tables(least=0), st.sampled_from(SHAPES), st.integers(0, 60))
def test_json_whole_and_in_pieces(table, shape, size):
    value, wanted = map(shape, table)
    assert cleaned(value) == json.loads(cleaned(json.dumps(value))) == wanted
    with patch.object(redact, "PIECE", size), patch.object(structured, "SMALL", 20 + size):
        assert decoded(cleaned(Raw(encode(value)))) == wanted
        assert json.loads(cleaned(json.dumps(value))) == wanted


# Examples. Each Z is a secret.


@pytest.mark.parametrize(
    "text",
    [
        " name | ssn | age\n------+-----+----\n Ann  | Z   |   9\n Bob  | Z   |\n(2 rows)\n",
        "+-----+-----+\n| ssn | age |\n+-----+-----+\n| Z   | 9   |\n+-----+-----+\n1 row in set",
        "┌─────┬─────┐\n│ age │ ssn │\n├─────┼─────┤\n│ 9   │ Z   │\n└─────┴─────┘",
        "┏━━━━━┳━━━━━┓\n┃ age ┃ ssn ┃\n┡━━━━━╇━━━━━┩\n│ 9   │ Z   │\n└─────┴─────┘",
        "║ age ║ ssn ║\n╠═════╬═════╣\n║ 9   ║ Z   ║",
        "│ age ┆ ssn │\n╞═════╪═════╡\n│ 9   ┆ Z   │",
        " ssn \n-----\n Z\n \n Z\n(3 rows)\nDone.",
        "ssn\r\nZ\r\n\r\nZ\r\n",
        "name, ssn, age\nAnn, Z, 9\n\nThat is all, I think, for now.",
        "count(*), SSN (text), home town\nAnn, Z, Ely",
        "Result: ssn,name\rZ,Ann\rZ",
        "Report,,\n,,\nname,p.ssn,age\nAnn,Z,9\n\n,,\nBob,Z,8\nname,p.ssn,age\nCy,Z,7",
        "a,ssn\n1,Z\n\nssn,b,c\nZ,2,3",
        "| **SSN** | a |\n|:-|-:|\n| Z | 1 |\n\n| b | c |\n|--|--|\n| 2 | 3 |",
        '| a | ssn |\n|--|--|\n| " | Z |\n| " | Z |',
        "<p><a:SSN kind='Z' xmlns:a='u'>Z</a:SSN><ssn/><ssn></ssn><assn>1</assn></p>",
        '<input value="Z" name="ssn"><i class="big ssn">Z</i><i data-ssn\n=\'Z\' b="1">a</i>',
        "<dl><dt>SSN</dt><dd>Z</dd><dt>Age</dt><dd>9</dd></dl>",
        "<e><name>ssn</name>\n <value>Z</value></e><!-- <ssn>Z</ssn> -->",
        '<label for="a">SSN</label><br><input id="a" value="Z"><p>Next</p>',
        "<table><tr><th>SSN<td>Z<tr><th>Age<td>9</table>",
        "<table><tr><td colspan=2>Name<td>SSN<tr><td>A<td><table><tr><td>B</table><td>Z</table>",
        "<Row><Cell><Data>a</Data></Cell><Cell><Data>ssn</Data></Cell></Row><Row><Cell/><Cell>Z</Cell>",
        '{"attributes":[{"name":"ssn","value":"Z"},{"name":"age","value":9}]}',
        '{"columns":["ssn"],"rows":["Z","Z"]}',
        '{"columns":["a","ssn"],"row":[1,"Z"]}',
        '{"columns":["a","ssn"],"rows":[{"a":1,"ssn":"Z"},{"a":2}]}',
    ],
)
def test_only_the_values_are_blanked(text):
    assert cleaned(text) == text.replace("Z", BLANK)


@pytest.mark.parametrize(
    "text",
    [
        "name,ssn,age\nSmith, Ann,Z,9\nBob,Z\n",
        'name,ssn,age\n"A\\",n",Z,9',
        "| a | ssn |\n|--|--|\n| Ann | Z\n\nZ\nZ |\n| x|y | Z |",
        'a\tssn\n"Ann\tZ\nBob"\tZ',
        "| Field | Value |\n|--|--|\n| ssn | Z |\n| age | 9 |",
        "| Report | Unnamed: 1 |\n|--|--|\n| ssn | name |\n| Z | Ann |",
        "-[ RECORD 1 ]-\nssn | Z\n-[ RECORD 2 ]-+--\nssn | Z",
        "ssn,1Z\nname,Ann",
        "     1→ssn,name\n     2→Z,Ann",
        "     1\tssn,name\n     2\tZ,Ann",
        'id,file\n1,"name,ssn\nAnn,Z"',
        "<ssn><ssn>Z</ssn><![CDATA[</ssn>Z]]><!-- </ssn> -->Z</ssn>",
        '<p ssn="Z\\"/><p ssn="Z"/>',
        "<p>\n<b>SSN</b>: Z</p>",
        "<table><tr><th>a<th>ssn<tr><td>Z</table>",
        '[["name","Ann"],["ssn","Z"]]',
        '[["name","ssn"],[["Ann","Z"],["Bob","Z"]]]',
        '{"columns":["a","ssn"],"rows":[[1,2,"Z"],["Z"]]}',
        '{"description":[["a",null],["ssn",null]],"rows":[[1,"Z"]]}',
        json.dumps({"file": "a,ssn\n1,Z"}),
    ],
)
def test_doubt_blanks_more(text):
    assert "Z" not in cleaned(text)


@pytest.mark.parametrize(
    "text",
    [
        "name   ssn  age\nAnn    Z    9",
        "  name ssn\n  ---- ---\n  Ann  Z",
        '"name" "ssn"\n"Ann" "Z"',
        "name ssn\nAnn Z",
        "\ufeffID SSN NAME\r\n1 Z Ann Smith",
        "Name Ssn\nAnn 1Z",
        "Name Ssn\nAnn Z\nBob Z",
        "id ssn note\n1 Z\n2 Z late",
        "name Ann\nssn 1Z",
        "people[1]{name,ssn}:\n  Ann,Z",
        "people[1|]{ssn|name}:\n  Z|Ann",
        "columns:\n- name\n- ssn\nrows:\n- - Ann\n  - Z",
        "columns: [name, ssn]\nrows: [[Ann, Z]]",
        "rows:\n- [Ann, Z]\ncolumns:\n- name: id\n- name: ssn",
        "Columns: name, ssn\nRows:\n('Ann', 'Z')",
        "**Headers:** name, ssn\n\n**Data:**\nAnn, Z",
        "Row  1: ['name', 'ssn']\nRow  2: ['Ann', 'Z']",
        "INSERT INTO p (name, ssn) VALUES ('Ann', 'Z');",
        "<p><ssn>Z",
        "Z</ssn></p>",
        "<a>&lt;ssn&gt;Z&lt;/ssn&gt;</a>",
        "<table><tr><th>a<th>ssn<tr><td rowspan=2>1<td>Z<tr><td>Z</table>",
        '<column name="a"/><column name="ssn"/><row><v>1</v><v>Z</v></row>',
        '<div role="columnheader">SSN</div><div>a</div><div>Z</div>',
        "[('name', 'ssn'), ('Ann', 'Z')]",
        "{'file': 'name,ssn\\nAnn,Z'}",
        'Result: {"columns": [{"name": "ssn"}], "rows": [["Z"]]}',
        '["name", "ssn"]\n["Ann", "Z"]',
        '["name,ssn", "Ann,Z"]',
        '{"schema": {"fields": [{"name": "ssn"}]}, "rows": [{"f": [{"v": "Z"}]}]}',
        '{"columns": [{"id": "c1", "label": "ssn"}], "rows": [{"c1": "Z"}]}',
        '{"schema": {"fields": ["a", "ssn"]}, "data": {"values": [[1, 2], ["Z", "Z"]]}}',
        '{"columns": ["a", "ssn"], "rows": "1,Z"}',
        '[{"Data": [{"VarCharValue": "ssn"}]}, {"Data": [{"VarCharValue": "Z"}]}]',
        '[{"values": [{}, {"formattedValue": "SSN"}]}, {"values": [{}, {"formattedValue": "Z"}]}]',
        '[{"values": [{"formattedValue": "Staff"}]}, {}, {"values": [{"formattedValue": "ssn"}]},'
        ' {"values": [{"formattedValue": "Z"}]}]',
        '[{"values": [{"formattedValue": "ssn"}, {"formattedValue": "Z"}]}]',
        '[{"values": [{"effectiveValue": {"stringValue": "ssn"}}]},'
        ' {"values": [{"effectiveValue": {"stringValue": "Z"}}]}]',
    ],
)
def test_what_cannot_be_located_is_withheld(text):
    with pytest.raises(Refused) as raised:
        cleaned(text)
    assert raised.value.reason == "redaction_failed"
    assert REDACTOR.audited({"a": text}) == {"a": BLANK}


@pytest.mark.parametrize(
    "text",
    [
        "The ssn is kept apart, in a vault.\nAsk Ann, or Bob.",
        "We store name, ssn, and date of birth.\nAnn, Bob, and Cy know why.",
        "SELECT name, ssn, age\nFROM people\nORDER BY a, b",
        "SELECT\n  name,\n  ssn,\n  age\nFROM a, b",
        "SELECT\n  name,\n  ssn\nFROM a",
        "CREATE TABLE p (\n  ssn   text,\n  age   int\n);",
        "INSERT INTO p (name, ssn) VALUES (?, ?)",
        "ssn, age = find(\n    a, b, ssn,\n    c, d, e,\n)\nf(a, ssn, b)\ng(c, d, e)",
        "a: Ssn | None\nb: int | None",
        "## SSN\nA number.\n\n- ssn\n- age",
        "It ended.  Then ssn was dropped\nfrom the table",
        "Enter your ssn\nthen press 1",
        "Change ssn\nSaved it for later",
        "ssn text\nage int",
        "select ssn\nfrom t1",
        "Columns: name, ssn\nRows: 500",
        "usage: find <ssn> [<name>]\n<b>Note</b>",
        '<h2>SSN</h2><p>The <b>ssn</b> is secret.</p><a href="ssn">SSN</a><p>More</p>',
        "name,note\nAnn,lost her ssn card\nBob,none",
        "name,ssn_checked\nAnn,yes",
        " Column | Type\n--------+------\n ssn    | text\n age    | integer",
        'print(row["ssn"], [[1]])',
        '{"required": ["name", "ssn"], "examples": [["a", "b"]]}',
        '{"columns": [{"name": "ssn", "type": "text"}], "rows": 5}',
        '{"columns": ["name", "type"], "rows": [["id", "int"], ["ssn", "text"], ["age", "int"]]}',
    ],
)
def test_a_mention_changes_nothing(text):
    assert cleaned(text) == text


def test_a_header_and_its_rows_in_separate_blocks_are_withheld():
    content = [{"type": "text", "text": text} for text in ("name,ssn\n", "Ann,Z\nBob,Z")]
    with pytest.raises(Refused, match="separate strings"):
        REDACTOR({"content": content})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("kind", ["text/csv", "application/octet-stream", None])
def test_text_in_base64_is_redacted_whatever_its_type(kind, encoding):
    def through(data):
        block = {"blob": base64.b64encode(data).decode()} | ({"mimeType": kind} if kind else {})
        return base64.b64decode(REDACTOR({"contents": [block]})["contents"][0]["blob"])

    assert through("é,ssn\n1,Z".encode(encoding)).decode(encoding) == f"é,ssn\n1,{BLANK}"
    binary = b"\x89\xff ssn: 1"
    assert (through(binary) == binary) is (kind != "text/csv")


# Cost

LONG = {
    "csv": ("name,ssn\n", 'Ann Smith,"123-45-6789"\n'),
    "markdown": ("| name | ssn |\n|-|-|\n", "| Ann Smith | 123-45-6789 |\n"),
    "column": ("ssn\n", "123-45-6789\n"),
    "xml": ("<a>", "<p ssn='123-45-6789'><ssn>123-45-6789</ssn></p>"),
    "html": ("<table><tr><th>ssn", "<tr><td>123-45-6789</td></tr>"),
}


@pytest.mark.parametrize("kind", LONG)
def test_a_long_table_leaves_the_loop_and_takes_little_memory(kind):
    text = LONG[kind][0] + LONG[kind][1] * 4000
    with pytest.raises(NotQuick):
        REDACTOR.quick().value(text)
    tracemalloc.start()
    try:
        out, peak = cleaned(text), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "123" not in out and peak < 8 * len(text)


def test_a_long_row_is_not_opened_whole_to_look_for_a_header(monkeypatch):
    monkeypatch.setattr(pieces, "MANY_VALUES", 1000)
    monkeypatch.setattr(pieces, "STEP", 1000)
    row = Raw('{"values": [' + "1," * 100_000 + "1]}")
    tracemalloc.start()
    try:
        out, peak = list(REDACTOR._items([row, {}])), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert out == [row, {}] and peak < 8 * len(row)


@pytest.mark.parametrize("unit", ['<a ="', "<a b='", "<a", ',"', '"\n', "\n", " ", "<table>", "|-"])
def test_no_text_is_read_again_and_again(unit):
    """Rereading these would take hours, and so meet the suite's timeout."""
    assert "Z" not in cleaned("a,ssn\n1,Z\n" + unit * 100_000)


def test_results_are_redacted_or_withheld_through_the_gateway(gateway):
    served = backend(gateway, [definition("t")], tools={"t": {"redact": ["ssn"]}})
    alice = gateway.start(backends={"b": served}).client("alice")
    for count in (1, 3000):  # On the loop, and in a worker.
        secret, wanted = ([["name", "ssn"], *[["Ann", ssn]] * count] for ssn in ("123", BLANK))
        writers = [as_csv, as_markdown, as_attributes, as_html, SHAPES[2]]
        answer = alice.call("t", **{str(n): write(secret) for n, write in enumerate(writers)})
        assert list(answer.json.values()) == [write(wanted) for write in writers]
        assert answer.result["structuredContent"] == answer.json
        refused = alice.call("t", text="name   ssn\n" + "Ann    123-45-6789\n" * 2 * count)
        assert refused.reason == "redaction_failed" and "aligned with spaces" in refused.text
        assert "123" not in json.dumps(refused.result)
    assert alice.call("t", text="The ssn is secret.").json == {"text": "The ssn is secret."}
