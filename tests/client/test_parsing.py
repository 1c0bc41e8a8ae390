import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp.shared.inbound import encode_header_value

from mtlsgw.client.exchange import EventParser
from mtlsgw.client.onboarding import jsonc
from mtlsgw.client.target import GatewayAddress
from mtlsgw.client.versions import header_text
from pki.errors import UserError

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(
    st.lists(st.lists(st.text("ab: é", min_size=1), min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 20),
)
def test_events_are_the_same_wherever_the_bytes_are_cut(events, newline, size):
    blocks = [["event: message", ": note", *(f"data: {line}" for line in e), ""] for e in events]
    data = "".join(line + newline for block in blocks for line in block).encode()
    parser = EventParser()
    found = [e for at in range(0, len(data), size) for e in parser.feed(data[at : at + size])]
    assert found == ["\n".join(event).encode() for event in events]


@seeded
@given(st.text() | st.text(" a\t\n") | st.text("a ").map("=?base64?{}?=".format))
def test_header_values_are_written_as_the_official_sdk_writes_them(value):
    assert header_text(value) == encode_header_value(value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://gw.example:8443/mcp", "https://gw.example:8443"),
        (" HTTPS://GW.example:8443/mcp/\r\n", "https://gw.example:8443"),
        ("gw.example", "https://gw.example:443"),
        ("https://[::1]:8443/", "https://[::1]:8443"),
        ("bücher.example:1", "https://xn--bcher-kva.example:1"),
    ],
)
def test_urls_as_people_type_them(url, expected):
    assert str(GatewayAddress.parse(url)) == expected


@pytest.mark.parametrize("url", ["http://a:1", "https://a:x", "https://", "a/b", "u:p@a", "a b"])
def test_other_urls_are_refused(url):
    with pytest.raises(UserError, match="https://"):
        GatewayAddress.parse(url)


GAPS = st.sampled_from(["", " ", "\n  ", '/* }, " */', " // a, }\n", "\r\n\t"])
WORDS = st.sampled_from(["servers", "gw", "a", "//b", '/*"', ",}"])
VALUES = st.recursive(
    WORDS | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


def scatter(value, draw):
    """As JSON, with comments and trailing commas wherever they can be."""
    if isinstance(value, dict):
        parts = [f"{scatter(k, draw)}:{scatter(v, draw)}" for k, v in value.items()]
        text = f"{{{','.join(parts)}{',' if parts and draw(st.booleans()) else ''}{draw(GAPS)}}}"
    else:
        text = json.dumps(value)
    return draw(GAPS) + text + draw(GAPS)


@seeded
@given(st.dictionaries(WORDS, VALUES, max_size=2), st.dictionaries(WORDS, VALUES), st.data())
def test_adding_an_entry_keeps_every_other_byte(others, servers, data):
    document = others | {"servers": servers}
    text = scatter(document, data.draw)
    assert jsonc.loads(text) == document
    changed = jsonc.set_member(text, ["servers", "new"], {"args": ["x"]})
    assert jsonc.loads(changed) == others | {"servers": servers | {"new": {"args": ["x"]}}}
    rest = iter(changed)
    assert all(character in rest for character in text if not character.isspace())


def test_connect_starts_without_the_slow_libraries():
    code = "import sys, mtlsgw.cli.connect, mtlsgw.client.relay; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cryptography", "mcp", "rich", "hypercorn", "httpx2", "yaml"} & set(loaded)
