"""A repeated request header is combined or refused. No line hides another."""

import pytest

from mtlsgw.protocol.client_side import combine_headers
from mtlsgw.protocol.refusals import Reason, Refused

NEVER_REPEATED = [
    b"authorization",
    b"idempotency-key",
    b"mcp-method",
    b"mcp-name",
    b"mcp-param-region",
    b"mcp-protocol-version",
    b"mcp-session-id",
    b"origin",
]
SINGLE_VALUED = [b"content-length", b"content-type", b"host", b"sec-fetch-dest", b"sec-fetch-site"]


def reason_for(pairs):
    with pytest.raises(Refused) as raised:
        combine_headers(pairs)
    return raised.value.reason


def test_headers_that_do_not_repeat_are_unchanged():
    pairs = [(name, b"a, b") for name in [b"accept", *NEVER_REPEATED, *SINGLE_VALUED]]
    assert combine_headers(pairs) == dict(pairs)


def test_accept_lines_are_combined_in_order():
    pairs = [
        (b"accept", b"text/event-stream"),
        (b"mcp-method", b"tools/list"),
        (b"accept", b"application/json"),
    ]
    assert combine_headers(pairs) == {
        b"accept": b"text/event-stream, application/json",
        b"mcp-method": b"tools/list",
    }


def test_an_unknown_header_is_taken_for_a_list():
    assert combine_headers([(b"via", b"1.1 a"), (b"via", b"1.1 a"), (b"via", b"2 b")]) == {
        b"via": b"1.1 a, 1.1 a, 2 b"
    }


def test_cookie_lines_are_combined_with_semicolons():
    assert combine_headers([(b"cookie", b"a=1"), (b"cookie", b"b=2")]) == {b"cookie": b"a=1; b=2"}


@pytest.mark.parametrize("name", NEVER_REPEATED + SINGLE_VALUED)
@pytest.mark.parametrize("values", [(b"1", b"2"), (b"1", b"2", b"1"), (b"", b"1")])
def test_a_single_valued_header_with_two_values_is_refused(name, values):
    assert reason_for([(name, value) for value in values]) is Reason.HEADER_MISMATCH


@pytest.mark.parametrize("name", SINGLE_VALUED)
def test_equal_lines_of_a_single_valued_header_count_as_one(name):
    assert combine_headers([(name, b"1"), (name, b"1")]) == {name: b"1"}


@pytest.mark.parametrize("name", NEVER_REPEATED)
def test_credentials_and_mcp_headers_may_not_repeat_at_all(name):
    assert reason_for([(name, b"1"), (name, b"1")]) is Reason.HEADER_MISMATCH
