"""What is wrong with a message is named, and never reaches a backend."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.protocol.client_side import LEGACY_METHODS
from tests.support.gateway import LEGACY, META, MODERN, Gateway


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Gateway(tmp_path_factory.mktemp("messages"))
    limits = {"request_size": "100KiB", "rate": "100000/s"}
    site.start(backends={"b": site.backend()}, limits=limits, origins=["https://app.example"])
    site.alice = site.client("alice", tools=["echo"])
    site.legacy = site.client("alice", LEGACY, tools=["echo"])
    yield site
    site.close()


ECHO = {"name": "echo", "arguments": {"text": "hi"}}


@pytest.mark.parametrize(
    ("headers", "status", "reason"),
    [
        ({"mcp-name": "sleep"}, 400, "header_mismatch"),
        ({"mcp-name": None}, 400, "header_mismatch"),
        ({"mcp-method": "tools/list"}, 400, "header_mismatch"),
        ({"mcp-protocol-version": LEGACY}, 400, "header_mismatch"),
        ({"mcp-protocol-version": None}, 400, "header_mismatch"),
        ({"mcp-param-region": "eu"}, 400, "header_mismatch"),
        ({"origin": "https://evil.example"}, 403, "origin_not_allowed"),
        ({"content-type": "text/plain"}, 415, "wrong_content_type"),
        ({"origin": "https://app.example"}, 200, None),
        ({"mcp-name": "=?base64?ZWNobw==?="}, 200, None),
    ],
)
def test_headers(site, headers, status, reason):
    before = len(site.received())
    answer = site.alice.request("tools/call", ECHO, headers=headers)
    assert (answer.status, answer.reason) == (status, reason)
    assert len(site.received()) - before == (reason is None)


def test_a_mirrored_argument_needs_its_header(site):
    params = {"name": "echo", "arguments": {"region": "Zürich"}}
    encoded = f"=?base64?{base64.b64encode('Zürich'.encode()).decode()}?="
    assert site.alice.request("tools/call", params).error["code"] == -32020
    assert site.alice.request("tools/call", params, headers={"mcp-param-region": encoded}).result
    assert site.legacy.request("tools/call", params).result


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"{", 400, "bad_json"),
        (b"\xff", 400, "bad_json"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":"\\ud800"}}', 400, "bad_json"),
        (b"5", 400, "bad_request"),
        (b"[]", 400, "bad_request"),
        (b'{"jsonrpc":"1.0","id":1,"method":"ping"}', 400, "bad_request"),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', 400, "bad_request"),
        (b'{"jsonrpc":"2.0","id":1}', 400, "bad_request"),
        (b'{"jsonrpc":"2.0","method":"tools/call","params":{"name":"echo"}}', 400, "bad_request"),
        (b'{"jsonrpc":"2.0","id":1,"method":"x","params":{"a":' + b"[" * 50_000, 400, "too_deep"),
        (b" " * 110_000, 413, "too_large"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bodies(site, body, status, reason):
    for client in (site.alice, site.legacy):
        answer = client.post(body)
        assert (answer.status, answer.reason) == (status, reason)
        assert client.call("echo", text="next").text == "next"


def test_nesting_is_refused_just_past_its_limit(site):
    def nested(depth):  # The message, params and arguments are three levels.
        return json.loads("[" * (depth - 3) + "]" * (depth - 3))

    assert site.alice.call("echo", deep=nested(64)).reason is None
    assert site.alice.call("echo", deep=nested(65)).reason == "too_deep"


@pytest.mark.parametrize("method", ["tasks/list", "tools/delete", "sampling/createMessage"])
def test_an_unknown_method_is_refused(site, method):
    for client, status in ((site.alice, 404), (site.legacy, 200)):
        answer = client.request(method)
        assert (answer.status, answer.error["code"]) == (status, -32601)
    assert not site.received(method=method)


def test_the_envelope_and_the_version(site):
    body, headers = site.alice.compose("tools/list")
    body["params"]["_meta"][META + "protocolVersion"] = "2099-01-01"
    future = site.alice.post(body, headers | {"mcp-protocol-version": "2099-01-01"})
    assert (future.status, future.error["data"]["supported"]) == (400, [MODERN])
    del body["params"]["_meta"]
    assert site.alice.post(body, headers).error["code"] == -32602
    assert site.legacy.request("tools/call", ECHO | {"_meta": 5}).reason == "bad_params"


def test_each_member_of_a_batch_is_checked_on_its_own(site):
    bob = site.client("bob", "2025-03-26", tools=["echo"])
    members = [bob.compose("tools/call", p)[0] for p in (ECHO, {"name": "die"})]
    allowed, forbidden, broken = bob.post([*members, 5]).message
    assert allowed["result"]["content"][0]["text"] == "hi"
    assert forbidden["error"]["data"]["reason"] == "tool_not_allowed"
    assert broken["error"]["code"] == -32600
    assert site.audit(identity="bob", tool="die", decision="refused")
    assert "die" not in {call["params"]["name"] for call in site.received()}
    assert site.legacy.post(members).reason == site.alice.post(members).reason == "bad_request"


def test_a_session_is_its_identitys_until_it_is_deleted(site):
    carol, dave = (site.client(name, LEGACY) for name in ("carol", "dave"))
    stolen = {"mcp-session-id": carol.headers["mcp-session-id"]}
    assert dave.request("ping", headers=stolen).status == 404
    assert dave.http.delete("/mcp", headers=dave.headers | stolen).status_code == 404
    assert carol.request("ping").result == {}
    assert carol.http.delete("/mcp", headers=carol.headers).status_code == 200
    assert carol.request("ping").reason == "unknown_session"
    assert carol.request("ping", headers={"mcp-session-id": None}).result == {}
    assert site.alice.http.get("/mcp", headers=site.alice.headers).status_code == 405


KEYS = st.sampled_from(
    [
        *("name", "uri", "arguments", "_meta", "ref", "type", "argument", "cursor", "level"),
        *("requestState", "inputResponses", "notifications", "resourceSubscriptions"),
        *("progressToken", "capabilities", "protocolVersion", "requestId"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "echo", "test://note", "é"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
METHODS = st.sampled_from(
    sorted(LEGACY_METHODS | {"initialize", "logging/setLevel", "server/discover"})
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(method=METHODS, params=st.dictionaries(KEYS, VALUES, max_size=4), modern=st.booleans())
def test_no_shape_of_params_is_an_internal_error(site, method, params, modern):
    client = site.alice if modern else site.legacy
    body, headers = client.compose(method, params)
    headers = {k: v for k, v in headers.items() if isinstance(v, str) and v.isascii()}
    answer = client.post(body, headers)
    assert answer.status < 500
    assert (answer.result is None) != (answer.error is None)
