"""A request is read as another parser reads it, agrees with its headers, and goes on unchanged.

An input is header lines, an empty line, and a body.
"""

import base64
import json
from contextlib import suppress

from msgspec import UNSET

from mtlsgw.protocol import backend_side, client_side
from mtlsgw.protocol.messages import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    LOG_LEVEL_KEY,
    MODERN,
    VERSION_KEY,
    Message,
    encode,
    parse_body,
    parse_member,
    refusal_reply,
    response,
)
from mtlsgw.protocol.refusals import Reason, Refused
from tests.endurance.fuzz.oracle import NOT_JSON, depth, loads, same
from tests.support.rpc import CALLER, Recording, forward, rpc_over

NESTING = 8
MIRRORS = client_side.mirrored_arguments({"properties": {"a": {"x-mcp-header": "A"}}})
META = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {"elicitation": {}, "sampling": {"tools": {}}}}
MORE_META = {"progressToken": 1, LOG_LEVEL_KEY: "info", "mtlsgw/caller": 1, "trace": "t"}


def _seed(head, method, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return f"{head}\n\n{json.dumps(body)}".encode()


def _modern(method, more):
    return f"mcp-protocol-version:{MODERN}\nmcp-method:{method}\n{more}"


SEEDS = [
    *(
        _seed(_modern("tools/call", head), "tools/call", name="t", arguments={"a": a}, _meta=META)
        for a, head in [
            ("é", "mcp-name:t\nmcp-param-a:=?base64?w6k=?="),
            (10, "mcp-name:=?base64?dA==?=\nmcp-param-a:10.0"),
            (True, "mcp-name:t\nmcp-param-a:true"),
            ([[[[[2**70, 0.1]]]]], "mcp-name:t"),
        ]
    ),
    _seed(
        _modern("resources/read", "mcp-name:u"), "resources/read", uri="u", _meta=META | MORE_META
    ),
    _seed("mcp-protocol-version:2025-11-25", "tools/call", name="t", _meta=MORE_META),
    b'\n\n[{"jsonrpc":"2.0","id":"a","method":"tools/list"},{"jsonrpc":"2.0","id":2,"result":{}}]',
]
WORDS = [rb"\ud83d", rb"\u0000", b"1e400", b"-0", b"null", b"true", b"[[", b"]]", b'"params":{},']
WORDS += [b'"id":2,', b'"error":{},', b"mcp-name:", CLIENT_INFO_KEY.encode(), b"0" * 30]


def check(data):
    head, _, body = data.partition(b"\n\n")
    pairs = [line.partition(b":")[::2] for line in head.split(b"\n")]
    try:
        sent = client_side.combine_headers(pairs)
        assert all(sent[name] == value for name, value in pairs if name.startswith(b"mcp-"))
        parsed = parse_body(body, NESTING)
        if isinstance(parsed, Message):
            return _check_message(parsed, body, sent)
        for member in parsed:
            with suppress(Refused):
                _check_message(parse_member(member, NESTING), bytes(member), sent)
    except Refused as refusal:
        assert loads(encode(response(None, refusal_reply(None, refusal)))) is not NOT_JSON
        if refusal.reason is Reason.TOO_DEEP and len(body) < 500:
            assert depth(loads(body)) > NESTING or loads(body) is NOT_JSON


def _check_message(message, body, sent):
    theirs = loads(body, "surrogateescape")  # Unknown members are dropped unread.
    assert theirs is not NOT_JSON
    assert same(message.params, theirs.get("params"))
    assert message.method == theirs.get("method")
    assert same(None if message.id is UNSET else message.id, theirs.get("id"))
    assert depth(message.params) < NESTING
    if message.id is UNSET or message.method is None:
        return
    call = message.id, message.method, message.params or {}
    if client_side.is_legacy(sent, message):
        request = client_side.from_legacy(*call, {}, None)
    else:
        request = client_side.from_modern(*call, sent)
        client_side.check_mirrors(sent, MIRRORS, request.mapping("arguments"))
        _check_headers(request, sent)
    _check_forwarded(request, (theirs.get("params") or {}).get("arguments") or {})


def _text(header):
    wrapped = header.startswith(b"=?base64?") and header.endswith(b"?=")
    return (base64.b64decode(header[9:-2]) if wrapped else header).decode()


def _check_headers(request, sent):
    assert sent[b"mcp-protocol-version"] == MODERN.encode()
    assert sent[b"mcp-method"].decode() == request.method
    if request.method in client_side.NAME_PARAMETER and request.subject is not None:
        assert _text(sent[b"mcp-name"]) == request.subject
    match request.mapping("arguments").get("a"):
        case str(text):
            assert _text(sent[b"mcp-param-a"]) == text
        case bool(flag):
            assert _text(sent[b"mcp-param-a"]) == json.dumps(flag)
        case int(number) | float(number):
            assert float(_text(sent[b"mcp-param-a"])) == float(number)
        case _:
            assert b"mcp-param-a" not in sent


def _check_forwarded(request, arguments):
    connection, params = Recording(), {"arguments": request.mapping("arguments")}
    rpc = rpc_over(connection, backend_side.offered_capabilities(shared=False, allow_roots=False))
    call = forward(rpc, request, params)
    (line,) = connection.sent
    assert b"\n" not in line and b"\r" not in line
    forwarded = loads(line)["params"]
    assert same(forwarded["arguments"], arguments)
    assert forwarded["_meta"].pop("mtlsgw/caller") == CALLER.metadata
    assert not any(key.startswith("mtlsgw/") for key in forwarded["_meta"])
    assert forwarded["_meta"].get("progressToken", call.id) == call.id
    assert "roots" not in forwarded["_meta"][CAPABILITIES_KEY]
