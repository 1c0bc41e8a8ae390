import json

import pytest

from tests.policy.parts import caller, definition, make_catalog, one_tool

BLANK = "[redacted]"
CARD = r"\b\d{16}\b"


def tool(redact, **rule):
    return one_tool({"redact": redact, **rule}).view(caller()).tool("t")


def as_text(redact, text):
    result = tool(redact).redact({"content": [{"type": "text", "text": text}]})
    return result["content"][0]["text"]


def test_a_tool_without_redaction_has_no_redactor():
    assert tool([]).redact is None
    assert tool([]).audited({"a": 1}) is None


def test_fields_are_blanked_at_any_depth_in_both_forms():
    data = {"people": [{"name": "Ann", "SSN": {"area": 123}}], "big": 2**70}
    wanted = {"people": [{"name": "Ann", "SSN": BLANK}], "big": 2**70}
    assert tool(["ssn"]).redact({"structuredContent": data}) == {"structuredContent": wanted}
    assert json.loads(as_text(["ssn"], json.dumps(data))) == wanted
    assert "123" not in as_text(["ssn"], json.dumps({"body": json.dumps(data)}))


@pytest.mark.parametrize(
    "text",
    [
        "name: Ann\nssn: 123 45\nage: 9",
        "name: Ann\r\nssn:\r\n  123",
        'Ann is {"ssn": "1\\"123", "a": 1}.',
        "{'name': 'Ann', 'ssn': '123'}",
        "Ann /?a=1&SSN=123",
        "Ann **ssn**: 123",
        '{"name": "Ann", "\\u0073sn": 123}',
        'Ann is {\n "ssn": {\n  "area": [\n 123\n]\n }\n}',
        'Ann is {"ssn": [\n 1,\n 123',
    ],
)
def test_fields_are_blanked_in_text(text):
    assert "123" not in as_text(["ssn"], text)
    assert "Ann" in as_text(["ssn"], text)


def test_what_does_not_match_is_left_as_it_was():
    for text in ('{ "a" : 1.50, "assn": 1 }', "my_ssn: 1, é", "[not json"):
        assert as_text({"fields": ["ssn"], "patterns": [CARD]}, text) == text


def test_patterns_reach_strings_keys_numbers_resources_and_errors():
    metadata, redact = "4111111111111111", tool({"patterns": [CARD]}).redact
    resource = {
        "type": "resource",
        "resource": {"uri": f"x://{metadata}", "text": f"é {metadata} ü"},
    }
    reply = {
        "content": [resource],
        "structuredContent": {metadata: [int(metadata)]},
        "_meta": {"a": metadata},
    }
    assert metadata not in json.dumps(redact(reply))
    assert redact(reply)["content"][0]["resource"]["text"] == f"é {BLANK} ü"
    error = {"code": 1, "message": f"bad {metadata}", "data": [metadata]}
    assert redact(error) == {"code": 1, "message": f"bad {BLANK}", "data": [BLANK]}


def test_the_protocols_own_fields_survive():
    image = {"type": "image", "data": "dGV4dA==", "mimeType": "image/png"}
    reply = {"content": [image], "resultType": "complete", "requestState": "abc", "isError": False}
    assert tool({"fields": ["type", "data"], "patterns": ["[a-z]+"]}).redact(reply) == reply


def test_overlapping_matches_are_all_blanked():
    assert as_text({"patterns": ["abc", "cde"]}, "-abcde-") == f"-{BLANK}-"


def test_no_pattern_hangs():
    text = "a" * 100_000
    assert as_text({"patterns": ["(a+)+b"]}, text) == text


def test_a_pattern_that_rereads_the_text_for_every_match_is_cut_short():
    assert as_text({"patterns": ["[a ]*b|a"]}, "a " * 1_000_000 + "end").endswith(BLANK)


def test_many_matches_are_no_reason_to_cut_short():
    assert as_text({"patterns": ["a"]}, "a " * 50_000 + "end") == f"{BLANK} " * 50_000 + "end"


def test_nesting_too_deep_to_search_is_blanked_whole():
    assert as_text(["ssn"], "[" * 5000 + '{"ssn": 123}' + "]" * 5000) == BLANK


def test_audited_values_pass_through_the_same():
    found = tool({"fields": ["pin"], "patterns": [CARD]}, audit=["query", "pin", "absent"])
    arguments = {"query": "card 4111111111111111", "pin": 1234, "other": "x"}
    assert found.audited(arguments) == {"query": f"card {BLANK}", "pin": BLANK}


def test_an_output_schema_that_blanks_could_break_is_not_listed():
    offered = {**definition("t"), "outputSchema": {"properties": {"pin": {"type": "integer"}}}}
    found = make_catalog(b={"offers": [offered], "tools": {"t": {"redact": ["pin"]}}})
    assert found.view(caller()).tools() == [definition("t")]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("ssn:\n  area: 1\n  serial: 2\nage: 9", "ssn:\n  {}\nage: 9"),
        ("ssn: |\r\n  1\r\n\r\n  2\r\nage: 9", "ssn: {}\r\nage: 9"),
        ("a:\n  ssn:\n  - 1\n  - 2\n  age: 9", "a:\n  ssn:\n  {}\n  age: 9"),
        ("- ssn: 1\n  age: 9\n- name: Ann", "- ssn: {}\n  age: 9\n- name: Ann"),
        ("`ssn`: 1", "`ssn`: {}"),
    ],
)
def test_a_value_over_several_lines_is_blanked_whole(text, wanted):
    assert as_text(["ssn"], text) == wanted.format(BLANK)


def test_a_field_written_as_a_path_is_blanked():
    data = {"customer": {"email": "a@b"}, "customer.email": "a@b"}
    assert "a@b" not in as_text(["customer.email"], json.dumps(data))


def test_an_audited_value_too_long_to_search_quickly_is_blanked_whole():
    found = tool({"patterns": [CARD]}, audit=["ids", "query"])
    assert found.audited({"ids": [1] * 100_000, "query": "a"}) == {"ids": BLANK, "query": "a"}
