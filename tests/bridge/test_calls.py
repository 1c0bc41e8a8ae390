"""What reaches the API, and what comes back, with a real exchange on loopback."""

import gzip
import socket
import ssl
import threading
from urllib.parse import parse_qsl

import pytest
import trustme

from mtlsgw.bridge.responses import open_transport
from mtlsgw.bridge.server import BridgeTools
from tests.bridge.parts import document, parsed, serving

TEXT, OPTIONAL = {"type": "string"}, {"required": False}
SECRET = "s3cr&t/value"
ENVIRONMENT = {"MTLSGW_SECRET_API_KEY": SECRET}
KEYED = {"headers": {"Authorization": "Bearer {{secret:api-key}}"}}


async def call(text, environment=ENVIRONMENT, /, **arguments):
    async with open_transport() as transport:
        return await BridgeTools(parsed(text).agent, environment, transport).call("t", arguments)


def words(result, failed=False):
    assert bool(result.is_error) == failed, result
    return result.content[0].text


async def test_each_place_gets_its_own_escaping(api):
    value = 'a b&c=d?#"é%41'
    text = document(
        api.url + "/x/{{v}}.json?in=<{{v}}>&fixed=%2F",
        {"v": TEXT},
        method="POST",
        query_params={"v": "q[]"},
        headers={"X-Value": "{{v}}"},
        body_template={"alone": "{{v}}", "within": ["<{{ v }}>"]},
    )
    assert words(await call(text, v=value)) == '{"ok": true}'
    [seen] = api.seen
    assert seen.target.startswith("/x/a%20b%26c%3Dd%3F%23%22%C3%A9%2541.json?")
    assert seen.query == [("in", f"<{value}>"), ("fixed", "/"), ("q[]", value)]
    assert seen.headers["x-value"].encode("latin-1").decode() == value
    assert seen.json == {"alone": value, "within": [f"<{value}>"]}


async def test_a_value_that_stands_alone_keeps_its_type(api):
    given = {"integer": 2**70, "number": 0.5, "boolean": False, "array": [1, "a"], "object": {}}
    template = {kind: f"{{{{{kind}}}}}" for kind in given} | {"text": "{{boolean}}!", "no": None}
    parameters = {kind: {"type": kind} for kind in given}
    query = {"array": "a", "boolean": "b"}
    text = document(api.url, parameters, method="PUT", body_template=template, query_params=query)
    await call(text, **given)
    await call(text, **given | {"integer": 3.0})
    assert api.seen[0].json == given | {"text": "false!", "no": None}
    assert api.seen[0].query == [("a", "1"), ("a", "a"), ("b", "false")]
    assert b'"integer":3,' in api.seen[1].body


async def test_an_absent_argument_leaves_its_place_out_unless_it_has_a_default(api):
    text = document(
        api.url + "/?a={{v}}&d={{d}}",
        {"v": OPTIONAL, "d": {"default": "1.10"}},
        method="POST",
        query_params={"v": "b"},
        headers={"X-V": "{{v}}"},
        body_template={"v": "{{v}}", "list": ["{{v}}", "{{d}}"], "text": "<{{v}}>"},
    )
    await call(text)
    [seen] = api.seen
    assert (seen.target, seen.headers["x-v"]) == ("/?d=1.10", None)
    assert seen.json == {"list": ["1.10"], "text": "<>"}


async def test_a_form_is_sent_as_a_form(api):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    body = {"v": "{{v}}", "n": 1}
    text = document(api.url, {"v": TEXT}, method="POST", headers=headers, body_template=body)
    await call(text, v="a&n=2")
    assert parse_qsl(api.seen[0].body.decode()) == [("v", "a&n=2"), ("n", "1")]
    assert api.seen[0].headers.get_all("content-type") == [headers["content-type"]]


@pytest.mark.parametrize("slashes", ["refuse", "keep", "escape"])
@pytest.mark.parametrize(
    "value", ["", ".", "..", "../b", "a/../..", "/a", "..;a", "%2e%2e", "%252e%252e", "a\\b", "a\n"]
)
async def test_no_argument_climbs_the_path(api, value, slashes):
    text = document(api.url + "/a/{{v}}/z", {"v": {"slashes": slashes}})
    assert "path" in words(await call(text, v=value), failed=True)
    assert not api.seen


async def test_two_arguments_cannot_climb_together(api):
    text = document(api.url + "/a/{{x}}.{{y}}", {"x": TEXT, "y": OPTIONAL})
    assert "x or y" in words(await call(text, x="."), failed=True)


async def test_a_slash_passes_only_where_the_file_says_how(api):
    for slashes in ("refuse", "keep", "escape"):
        await call(document(api.url + "/a/{{v}}", {"v": {"slashes": slashes}}), v="b/c")
    assert [seen.target for seen in api.seen] == ["/a/b/c", "/a/b%2Fc"]


@pytest.mark.parametrize("value", ["a\r\nX-Other: 1", "a; admin=1", 'a"', " a", "a" * 70_000])
async def test_no_argument_adds_to_a_header(api, value):
    text = document(api.url, {"v": {"quoting": "keep"}}, headers={"Cookie": "user={{v}}"})
    assert "header" in words(await call(text, v=value), failed=True)
    assert not api.seen


async def test_an_argument_is_never_read_as_a_template(api):
    value = "{{secret:api-key}}"
    headers = KEYED["headers"] | {"X-V": "{{v}}"}
    body = {"v": "{{v}}", "w": "{{v}}."}
    url = api.url + "/{{v}}?v={{v}}"
    await call(
        document(url, {"v": TEXT}, method="POST", headers=headers, body_template=body), v=value
    )
    [seen] = api.seen
    assert seen.headers["authorization"] == f"Bearer {SECRET}"
    assert (seen.query, seen.headers["x-v"], seen.json["v"]) == ([("v", value)], value, value)
    assert "s3cr" not in seen.target + seen.body.decode()


@pytest.mark.parametrize("environment", [{}, {"MTLSGW_SECRET_API_KEY": ""}])
async def test_no_request_goes_without_its_secret(api, environment):
    result = await call(document(api.url, **KEYED), environment)
    assert "lacks its secret api-key" in words(result, failed=True)
    assert not api.seen


@pytest.mark.parametrize("arguments", [{}, {"v": "c"}, {"v": 1}, {"v": "a", "w": "a"}])
async def test_arguments_must_fit(api, arguments):
    text = document(api.url + "/{{v}}", {"v": {"enum": ["a", "b"]}})
    assert "do not fit" in words(await call(text, **arguments), failed=True)
    assert not api.seen


async def test_a_url_has_a_bound(api):
    result = await call(document(api.url + "/?v={{v}}", {"v": TEXT}), v="é" * 3000)
    assert "16384" in words(result, failed=True)


@pytest.mark.parametrize("status", [200, 401])
async def test_an_echoed_secret_is_hidden_in_every_form(api, status):
    api.answer = lambda seen: (status, {}, f"{seen.target} {SECRET} s3cr&t\\/value".encode())
    text = words(await call(document(api.url + "/?key={{secret:api-key}}")), status != 200)
    assert text.endswith("/?key=[redacted] [redacted] [redacted]")


async def test_the_token_in_a_secret_is_hidden_without_its_scheme(api):
    api.reply(b"unknown: abcdefgh", 401)
    text = document(api.url, headers={"Authorization": "{{secret:key}}"})
    result = await call(text, {"MTLSGW_SECRET_KEY": "Bearer abcdefgh"})
    assert words(result, failed=True).endswith("unknown: [redacted]")


async def test_a_redirect_within_the_origin_is_followed(api):
    api.answer = lambda seen: (200, {}, b"here") if "new" in seen.target else moved(301, "/new")
    assert words(await call(document(api.url, **KEYED))) == "here"
    assert api.seen[1].headers["authorization"] == f"Bearer {SECRET}"


def moved(status, location):
    return status, {"location": location}, b""


@pytest.mark.parametrize("change", ["port", "host", "scheme"])
async def test_a_redirect_to_another_origin_is_not(api, change):
    with serving() as other:
        location = {
            "port": other.url,
            "host": api.url.replace("127.0.0.1", "localhost"),
            "scheme": api.url.replace("http", "https"),
        }[change]
        api.answer = lambda seen: moved(302, location)
        assert "another origin" in words(await call(document(api.url, **KEYED)), failed=True)
        assert (len(api.seen), other.seen) == (1, [])


async def test_redirects_end(api):
    api.answer = lambda seen: moved(307, "/again")
    assert "more than 5" in words(await call(document(api.url)), failed=True)


@pytest.mark.parametrize("answer", [None, moved(302, "/b"), moved(307, "/b"), moved(308, "/b")])
async def test_a_write_is_never_sent_twice(api, answer):
    api.answer = lambda seen: answer
    result = await call(document(api.url, method="POST", body_template={}))
    assert "may have taken effect" in words(result, failed=True)
    assert len(api.seen) == 1


@pytest.mark.parametrize(
    ("method", "statuses", "in_doubt"),
    [
        ("POST", [504], True),
        ("POST", [303, 404], True),
        ("POST", [422], False),
        ("GET", [504], False),
    ],
)
async def test_an_error_status_says_if_a_write_may_have_gone_through(
    api, method, statuses, in_doubt
):
    api.answer = lambda seen: moved(statuses[len(api.seen) - 1], "/b")
    result = await call(document(api.url, method=method))
    assert ("may have taken effect" in words(result, failed=True)) == in_doubt


async def test_see_other_after_a_write_is_fetched(api):
    api.answer = lambda seen: (200, {}, b"made") if seen.method == "GET" else moved(303, "/b")
    assert words(await call(document(api.url, method="POST", body_template={"a": 1}))) == "made"
    assert [(seen.method, seen.body) for seen in api.seen] == [("POST", b'{"a":1}'), ("GET", b"")]


async def test_one_callers_cookie_never_reaches_the_next_call(api):
    api.reply({}, set_cookie="session=1")
    async with open_transport() as transport:
        tools = BridgeTools(parsed(document(api.url)).agent, {}, transport)
        await tools.call("t", {})
        await tools.call("t", {})
    assert [seen.headers["cookie"] for seen in api.seen] == [None, None]


async def test_a_proxy_in_the_environment_sees_nothing(api, monkeypatch):
    with serving() as proxy:
        for name in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        await call(document(api.url, **KEYED))
        assert (len(api.seen), proxy.seen) == (1, [])


@pytest.mark.parametrize("compressed", [False, True])
async def test_a_reply_has_a_bound(api, compressed):
    text = document(api.url, runtime={"max_reply_size": "1KiB"})
    for size in (1024, 1025):
        body, headers = b"a" * size, {"content_encoding": "gzip"} if compressed else {}
        api.reply(gzip.compress(body) if compressed else body, **headers)
        assert bool((await call(text)).is_error) == (size > 1024)


async def test_a_call_has_a_deadline(api):
    over = threading.Event()
    api.answer = lambda seen: over.wait(30) and None
    result = await call(document(api.url, runtime={"max_execution_time": "200ms"}))
    over.set()
    assert words(result, failed=True) == "The API did not answer within 0.2 s."


async def test_an_api_that_is_down_is_said_to_have_got_nothing():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = await call(document(f"http://127.0.0.1:{closed.getsockname()[1]}", method="POST"))
    assert "nothing was sent" in words(result, failed=True)


async def test_https_is_verified(tmp_path, monkeypatch):
    ca, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(tls) as api:
        text = document(api.url.replace("http", "https"))
        assert "CERTIFICATE_VERIFY_FAILED" in words(await call(text), failed=True)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert words(await call(text)) == '{"ok": true}'


BODY = '{"a": {"n": 0.10000000000000000001, "list": ["\\u00e9", {"b": null}]}}'
LACKING = "The request succeeded, but its reply has no {}, and only that is passed on."


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("a.n", "0.10000000000000000001"),
        ("a.list.0", "é"),
        ("a.list.1", '{"b": null}'),
        *((path, LACKING.format(path)) for path in ("b", "a.n.x", "a.list.2", "a.list.x")),
    ],
)
async def test_response_path(api, path, expected):
    api.reply(BODY.encode())
    assert words(await call(document(api.url, response_path=path))) == expected


@pytest.mark.parametrize(
    ("body", "kind", "expected"),
    [
        (b"caf\xe9", "text/plain; charset=latin-1", "café"),
        (b"\xef\xbb\xbfplain", "text/plain; charset=nonsense", "plain"),
        (b"PK\0\1", "application/zip", "[4 bytes that are not text]"),
        (b"", "text/plain", "HTTP 200 OK\ncontent-length: 0\ncontent-type: text/plain"),
    ],
)
async def test_replies_that_are_not_json(api, body, kind, expected):
    api.reply(body, content_type=kind)
    assert words(await call(document(api.url))) == expected
    selected = words(await call(document(api.url, response_path="a")))
    assert selected == (LACKING.format("a") if body else expected)


async def test_an_image_stays_an_image(api):
    api.reply(b"\x89PNG", content_type="image/png")
    [image] = (await call(document(api.url))).content
    assert (image.mime_type, image.data) == ("image/png", "iVBORw==")


async def test_an_error_gives_the_status_and_the_start_of_the_reply(api):
    api.reply(b"x" * 9000, 429, retry_after="3")
    expected = "HTTP 429 Too Many Requests\nretry-after: 3\n\n" + "x" * 4000
    assert words(await call(document(api.url)), failed=True) == expected
