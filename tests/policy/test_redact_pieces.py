"""Long JSON is redacted a piece at a time, to the same effect and in far less memory."""

import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from mtlsgw.policy import redact
from mtlsgw.policy.cost import NotQuick
from mtlsgw.policy.formats import pieces
from mtlsgw.policy.redact import BLANK, Redactor
from mtlsgw.protocol.messages import decoded, encode
from mtlsgw.settings.rules import Redact

REDACTOR = Redactor([Redact(fields=("ssn",), patterns=(r"\d{4}",))])
WORDS = st.sampled_from(["ssn", "SSN", "a", "é😀\\", "x1234", "ssn: 1", "[", '{"ssn":1}', ""])
VALUES = st.recursive(
    st.none() | st.integers(990, 1010) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(WORDS, inner, max_size=3)
        | inner.map(json.dumps)
    ),
)


def result_of(value):
    content = [{"type": "text", "text": json.dumps(value, indent=1)}]
    return {"content": Raw(encode(content)), "structuredContent": Raw(encode(value))}


@settings(derandomize=True, deadline=None, max_examples=300)
@given(VALUES, st.integers(0, 30))
def test_pieces_give_the_same_as_the_whole(value, size):
    whole = REDACTOR(decoded(result_of(value)))
    small = patch.multiple(pieces, STEP=12 + size, MANY_VALUES=0)
    with patch.object(redact, "PIECE", size), small:
        assert decoded(REDACTOR.consume(result_of(value))) == whole


def test_memory_is_a_small_multiple_of_the_text():
    rows = [{"id": 1, "ssn": "123-45", "tags": [[], [], {}], "name": "Ann"}] * 10_000
    result = result_of(rows)
    size = len(encode(result))
    tracemalloc.start()
    try:
        done = Redactor([Redact(fields=("ssn",))]).consume(result)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert b"123-45" not in encode(done) and peak < 3 * size


def as_text(text):
    return {"content": Raw(encode([{"type": "text", "text": text}]))}


@pytest.mark.parametrize("kind", ["prose", "json", "numbers"])
def test_memory_stays_small_with_emoji_and_with_short_items(kind):
    rows = [{"ssn": "123-45", "note": "word " * 200 + "😀"}] * 2000
    result = {
        "prose": as_text("hello world\n" * 200_000 + "😀 ssn: 123-45"),
        "json": as_text(json.dumps(rows, ensure_ascii=False)),
        "numbers": {"structuredContent": Raw(encode([[0] * 60_000, {"ssn": "123-45"}]))},
    }[kind]
    size = len(encode(result))
    tracemalloc.start()
    try:
        with patch.multiple(pieces, STEP=4096, MANY_VALUES=1000):
            done = Redactor([Redact(fields=("ssn",))]).consume(result)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert b"123-45" not in encode(done) and peak < 6 * size


@settings(derandomize=True, deadline=None, max_examples=100)
@given(VALUES, st.sampled_from([None, 1]))
def test_a_list_is_read_in_parts(value, indent):
    items = [value, 0, "]", value] * 3
    with patch.multiple(pieces, STEP=4, MANY_VALUES=0):
        read = list(pieces.read_items(Raw(json.dumps(items, indent=indent))))
    assert decoded(read) == items


@pytest.mark.parametrize(
    ("pattern", "value"), [("a[ab]{200}c", "ab" * 5000), ("a", [0] * 5000), ("a", "b" * 2**17)]
)
def test_a_quick_redactor_gives_up_before_slow_work(pattern, value):
    with pytest.raises(NotQuick):
        Redactor([Redact(patterns=(pattern,))]).quick()(result_of(value))


def test_an_audited_value_that_could_be_slow_to_search_is_blanked():
    redactor = Redactor([Redact(patterns=("a[ab]{200}c",))])
    assert redactor.audited({"a": "ab", "b": "ab" * 10_000}) == {"a": "ab", "b": BLANK}


def test_each_audited_value_has_its_own_time():
    redactor = Redactor([Redact(patterns=(r"[\w.+-]{1,64}@[\w.-]{1,255}\.corp",))])
    plain = {"body": "word " * 1000, "copy": "word " * 1000, "to": "acct-42"}
    assert redactor.audited(plain) == plain
    assert redactor.audited(plain | {"body": "word " * 6000}) == plain | {"body": BLANK}
