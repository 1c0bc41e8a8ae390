"""Whatever an argument is, it is refused or arrives as itself, in its own place."""

import json
import posixpath
from urllib.parse import parse_qsl, unquote

from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.bridge.requests import CallFailed, RequestBuilder
from tests.bridge.parts import document, parsed

PIECES = [*"./\\%?#&=@:;+ \t\r\n\"'aé", "..", "%2e", "%2F", "%25", "{{secret:key}}", "{{v}}"]
VALUES = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(max_size=12)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def drafter(url, parameter, **endpoint):
    headers = {"X-Key": "{{secret:key}}"} | endpoint.pop("headers", {})
    [route] = parsed(document(url, {"v": parameter}, headers=headers, **endpoint)).agent.routes()
    return lambda value: RequestBuilder(
        route, {"v": value}, {"MTLSGW_SECRET_KEY": "hidden"}
    ).request()


IN_PATH = {
    how: drafter("http://api.invalid:81/a/{{v}}/z", {"slashes": how})
    for how in ("refuse", "keep", "escape")
}
IN_HEADER = drafter("http://api.invalid", {}, headers={"X-V": "{{v}}"})
ELSEWHERE = drafter(
    "http://api.invalid?a={{v}}&b=({{v}})", {}, method="POST", body_template=["{{v}}", "({{v}})"]
)


@seeded
@given(VALUES, st.sampled_from(sorted(IN_PATH)))
def test_in_a_path(value, how):
    try:
        url = IN_PATH[how](value).url
    except CallFailed:
        return
    path = unquote(url.raw_path.decode())
    assert (url.host, url.port, url.query, path) == ("api.invalid", 81, b"", f"/a/{value}/z")
    for decoded in (path, unquote(path)):
        assert posixpath.normpath(decoded) == decoded
        assert how != "refuse" or decoded.count("/") == 3


@seeded
@given(VALUES)
def test_in_a_header(value):
    try:
        raw = dict(IN_HEADER(value).headers.raw)[b"X-V"]
    except CallFailed:
        return
    assert raw == value.encode() and not set(raw) & set(b"\r\n\0")


@seeded
@given(VALUES)
def test_in_a_query_and_a_body(value):
    request = ELSEWHERE(value)
    pairs = parse_qsl(request.url.query.decode(), keep_blank_values=True)
    assert (request.url.host, pairs) == ("api.invalid", [("a", value), ("b", f"({value})")])
    assert json.loads(request.content) == [value, f"({value})"]
