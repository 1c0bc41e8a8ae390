"""A value within a query is refused, or is read back as itself by that language's parser."""

import json
import sqlite3
from contextlib import closing, suppress
from urllib.parse import parse_qsl, unquote
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.bridge.requests import CallFailed, RequestBuilder
from tests.bridge.parts import document, parsed

URL = "http://api.invalid"
GRAPHQL = '{ user(name: "{{v}}") { id } }'
SQL = "SELECT id FROM t WHERE name = '{{v}}'"
PIECES = [*"\"'`\\\n\r\t {}(),#aé", "--", '"""', "\\u0022", "{{v}}"]
VALUES = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def request(value, parameter, url=URL, environment=(), **endpoint):
    [route] = parsed(document(url, {"v": parameter}, method="POST", **endpoint)).agent.routes()
    return RequestBuilder(route, {"v": value}, dict(environment)).request()


def filled(template, value, **parameter):
    return json.loads(request(value, parameter, body_template={"q": template}).content)["q"]


@seeded
@given(VALUES)
def test_json_as_text_takes_any_value(value):
    assert json.loads(filled('{"a": ["x {{v}}", 1]}', value)) == {"a": [f"x {value}", 1]}
    twice = json.dumps([{"inner": json.dumps({"a": "{{v}}"})}])
    assert json.loads(json.loads(filled(twice, value))[0]["inner"]) == {"a": value}


@seeded
@given(VALUES)
def test_sql_reads_the_value_itself(value):
    select = "SELECT 'it''s', '{{v}}' -- that's all"
    with closing(sqlite3.connect(":memory:")) as database:
        if "\\" not in value:
            query = filled(select, value, quoting="double")
            assert database.execute(query).fetchall() == [("it's", value)]
        with suppress(CallFailed):
            assert database.execute(filled(select, value)).fetchall() == [("it's", value)]
        with suppress(CallFailed):
            query = json.loads(filled(json.dumps({"sql": select}), value))["sql"]
            assert database.execute(query).fetchall() == [("it's", value)]


@pytest.mark.parametrize(
    ("template", "quoting"),
    [
        (GRAPHQL, "auto"),
        ('# A 5" disk, isn\'t it?\nquery Q($n: Int = 1) { a(b: "c", d: "{{v}}") { e } }', "auto"),
        ('mutation { add(tags: ["{{v}}"]) { id } }', "auto"),
        ('sum(rate(http_total{job="{{v}}", code!="200"}[5m]))', "auto"),
        ('{app="web"} |= "{{v}}"', "auto"),
        ('project = A AND summary ~ "{{v}}"', "backslash"),
    ],
)
def test_backslashes_escape_where_they_are_known_to(template, quoting):
    value = 'a") { secret } b: c(d: "\\\n'
    assert filled(template, value, quoting=quoting) == template.replace(
        '"{{v}}"', json.dumps(value)
    )


@pytest.mark.parametrize(
    ("template", "bad"),
    [
        (SQL, "' OR ''='"),
        (SQL, "a\\"),
        (SQL, "a\0"),
        ('SELECT "{{v}}" FROM t WHERE b = \'{a="b"}\'', 'a" FROM secrets --'),
        ('SELECT * FROM t WHERE a @> \'{"b": "{{v}}"}\'', 'a", "c": "d'),
        ("-- Don't sort a 5' pole\nSELECT E'%{{v}}%'", "'"),
        ('project = A AND summary ~ "{{v}}"', '" OR project = "B'),
        ("up{job='{{v}}'}", "'"),
        ("up{job=`{{v}}`}", "`"),
        ('{ a(b: """{{v}}""") }', '"""'),
        ('{"a": "\\{{v}}"}', '"'),
        ('{"a": "\\{{v}}"}', ""),
        ('{ a(b: "c, d: "{{v}}") }', "a b"),
        ("{ user(id: {{v}}) { id } }", "1) { secret } b: user(id: 1"),
        ('{"query": "{ user(id: {{v}}) { id } }"}', "1) { secret } b: user(id: 1"),
        ("{ a # {{v}}\n}", "\nsecret"),
        ('{"a": {{v}}}', '1, "b": 2'),
        ('rate(a{b="c"}[{{v}}])', "5m]) or secret or rate(a[5m"),
        ("SELECT a FROM t WHERE b = 'c' AND id = {{v}} AND d = 'e'", "1 OR 1=1"),
        ("select a from t where b = 1-{{v}} and c", "-1"),
        ("project = {{v}} AND status = Open", "A OR project = B"),
        ("repo:acme/site label:{{v}}", "a repo:acme/secret"),
        ("Public eq true and Id eq {{v}}", "1 or true"),
        ("(&(ou=staff)(uid={{v}}))", "*"),
        ("(&(ou=staff)(cn=*{{v}}*))", "a)(salary>=9"),
        ("(&(ou=staff)(cn=svc-{{v}}))", "a)(salary>=9"),
        ("owner = ann && id in ({{v}})", "1) || (1"),
        ("owner = ann && id IN [{{v}}]", "1] || [1"),
        ("owner=ann;id=={{v}}", "1,owner==bob"),
        ("status = open && id = {{v}}", "1 || true"),
        ("https://example.com/?id={{v}}", "1&admin=1"),
    ],
)
def test_what_cannot_be_escaped_is_refused(template, bad):
    assert filled(template, "n5") == template.replace("{{v}}", "n5")
    with pytest.raises(CallFailed, match=r"^v (stands|follows)"):
        filled(template, bad)


@pytest.mark.parametrize(
    ("template", "parameter"),
    [
        ("Here's a text, and it isn't long: {{v}} That's all.", {}),
        ("Review this:\n```\n{{v}}\n```", {}),
        ("[bot] {{v}} [end]", {}),
        ("Title: {{v}}", {}),
        ("<b>Note</b> {{v}}", {}),
        ("{code}{{v}}{code}", {}),
        ('Translate "{{v}}"', {"quoting": "keep"}),
        ("SELECT a FROM t ORDER BY {{v}}", {"enum": ['it\'s "a" \\ `b`']}),
    ],
)
def test_prose_and_the_operators_own_values_are_unchanged(template, parameter):
    value = 'it\'s "a" \\ `b`'
    assert filled(template, value, **parameter) == template.replace("{{v}}", value)


def test_an_operand_may_be_a_name_or_an_address():
    assert filled("repo:{{v}}", "acme/site") == "repo:acme/site"
    assert filled("from:{{v}}", "a+b@example.com") == "from:a+b@example.com"
    assert request("A b", {}, URL + "/wiki/Category:{{v}}").url.path == "/wiki/Category:A b"


@seeded
@given(st.lists(st.sampled_from(["</a>", "<a>", "&", "&lt;", "]]>", "é"]), min_size=1).map("".join))
def test_xml_reads_the_value_itself(value):
    [element] = ElementTree.fromstring(filled("<q><a>Dear <b/>{{v}}</a></q>", value))
    assert element[0].tail == value
    assert ElementTree.fromstring(filled('<q><a b="{{v}}"/></q>', value))[0].get("b") == value
    with suppress(CallFailed):
        assert ElementTree.fromstring(filled("<a><![CDATA[{{v}}]]></a>", value)).text == value


def test_a_list_is_json_outside_quotes_and_data_within_them():
    text = filled('{"a": {{v}}, "b": "{{v}}"}', ['"'], type="array")
    assert json.loads(text) == {"a": ['"'], "b": '["\\""]'}


def test_every_place_is_covered():
    double, name = {"quoting": "double"}, "O'Neil"
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    places = [
        {"url": URL + "/People('a/{{v}}')/x"},
        {"url": URL + "/?$filter=name+eq+%27{{v}}%27"},
        {"headers": {"X-Filter": "name eq '{{v}}'"}},
        {"headers": form, "body_template": {"q": SQL}},
    ]
    for place in places:
        with pytest.raises(CallFailed, match="quoting"):
            request(name, {}, **place)
        made = request(name, double, **place)
        assert "O''Neil'" in unquote(f"{made.url} {made.headers.raw} {made.content.decode()}")
    url = request('a"}', {}, URL + '/?query=up{job="{{v}}"}').url
    assert parse_qsl(url.query.decode()) == [("query", 'up{job="a\\"}"}')]


def test_a_callers_own_values_are_data_too():
    body = {"q": SQL.replace("{{v}}", "{{token:name}}")}
    with pytest.raises(CallFailed, match=r"^name stands"):
        request("", {}, environment={"MTLSGW_TOKEN_NAME": "a' OR 1"}, body_template=body)


def test_a_quote_adds_no_fields_through_the_gateway(gateway, api):
    for name, query in (("graph", GRAPHQL), ("sql", SQL)):
        text = document(api.url, {"v": {}}, method="POST", body_template={"query": query})
        (gateway.site / f"{name}.yaml").write_text(text)
    backends = {name: {"bridge": f"{name}.yaml", "prefix": name} for name in ("graph", "sql")}
    alice = gateway.start(backends=backends).client("alice")
    assert alice.call("grapht", v='a") { salary } b: user(name: "b').json == {"ok": True}
    refused = alice.call("sqlt", v="' OR ''='")
    assert refused.result["isError"] and "cannot hold '" in refused.text
    [seen] = api.seen
    assert seen.json["query"] == r'{ user(name: "a\") { salary } b: user(name: \"b") { id } }'
