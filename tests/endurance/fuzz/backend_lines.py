"""Whatever a child prints, a call gets only its own reply: once, whole and as valid JSON."""

import json

from mtlsgw.backends.rpc import ServerRequest
from mtlsgw.protocol import backend_side, client_side
from mtlsgw.protocol.messages import SERVER_INFO_KEY, Reply, Request, encode, response
from mtlsgw.protocol.refusals import Refused
from tests.endurance.fuzz.oracle import NOT_JSON, loads, loads_repaired, same
from tests.support.rpc import Recording, forward, rpc_over

OFFERED = backend_side.offered_capabilities(shared=False, allow_roots=True)
SHAPED = ("_meta", "resultType", "inputRequests", "requestState")  # The gateway's to rewrite.
LINES = [
    {"id": 1, "result": {"content": [{"type": "text", "text": "é😀"}], "isError": True}},
    {"id": 2, "result": {"_meta": {"mtlsgw/reason": "x", "k": 1}, "structuredContent": [2**70]}},
    {"id": 3, "error": {"code": -32002, "message": "no", "data": [1.5]}},
    {"id": 2, "result": {"resultType": "input_required", "inputRequests": {"q": {}}}},
    {"method": "notifications/progress", "params": {"progressToken": 2, "progress": 1}},
    {"method": "notifications/message", "params": {"level": "error", "_meta": {}}},
    {"id": 1, "method": "elicitation/create", "params": {"mode": "url"}},
    {"id": "r", "method": "roots/list"},
    {"id": 2, "method": "ping"},
    {"id": "3", "result": {}, "error": None},
    {"id": None, "error": {"code": -32700, "message": "unreadable"}},
]
SEEDS = [json.dumps({"jsonrpc": "2.0", **line}, ensure_ascii=False).encode() for line in LINES]
SEEDS += [b"\n".join(SEEDS), b"ready> " + SEEDS[0], b'{"result":{"a":NaN},"jsonrpc":"2.0","id":3}']
WORDS = [rb"\ud83d", b"true", b"null", b"1.0", b"1e400", b'"id":2,', b"\r", b"\xff", b"[[[["]
WORDS += [b'"method":"x",', b'"result":{},', b'"requestState":"s",', SERVER_INFO_KEY.encode()]


def check(data):
    connection = Recording()
    rpc, to_child = rpc_over(connection, OFFERED), connection.sent
    rpc.modern = False
    request = Request(0, "tools/call", {}, {"progressToken": "t"}, OFFERED, "debug")
    calls = [forward(rpc, request, {}) for _ in range(3)]
    for line in filter(None, data.split(b"\n")):
        waiting = set(rpc.calls)
        rpc.on_message(line)
        for call in calls:
            ends = [item for item in call.items if isinstance(item, Reply | Refused)]
            assert len(ends) == (call.id in waiting and call.id not in rpc.calls)
            for item in call.items:
                _check_item(item, call.id, line)
            call.items.clear()
        assert _plainly_answered(line) not in rpc.calls
    assert all(b"\n" not in line and loads(line) is not NOT_JSON for line in to_child)


def _plainly_answered(line):
    """The call that must now end, rather than wait out its time."""
    match loads_repaired(line):
        case {"jsonrpc": "2.0", "id": int(id), "result": dict(), **rest} if id is not True:
            repeats = any(line.count(key) > 1 for key in (b'"id"', b'"result"'))
            return None if rest or repeats else id


def _check_item(item, id, line):
    if isinstance(item, Reply):
        _check_reply(item, id, line)
    elif isinstance(item, Refused):
        assert loads(encode(item.as_tool_result())) is not NOT_JSON
        assert "names no request" in item.detail or b"%d" % id in line or _names(line, id)
    elif isinstance(item, ServerRequest):
        assert item.body["method"] == loads_repaired(line)["method"]
    elif item["method"] == "notifications/progress":
        assert loads_repaired(line)["params"]["progressToken"] in (id, str(id))


def _names(line, id):
    said = loads_repaired(line)
    return isinstance(said, dict) and said.get("id") in (id, str(id))


def _check_reply(reply, id, line):
    starts = (at for at, byte in enumerate(line) if byte == ord("{"))
    said = next((m for at in starts if (m := loads_repaired(line[at:])) is not NOT_JSON), None)
    got = loads(encode(response(0, reply)))
    assert got is not NOT_JSON, "the client could not read it"
    assert said and said["id"] in (id, str(id)) and said["id"] is not True
    if reply.result is None:
        assert same(got["error"], said["error"]) and type(got["error"]["code"]) is int
    else:
        assert same(
            *({k: v for k, v in m["result"].items() if k not in SHAPED} for m in (got, said))
        )
        assert not any(key.startswith("mtlsgw/") for key in got["result"].get("_meta", {}))
    assert client_side.for_modern("tools/call", reply) < 500
    assert client_side.for_legacy(reply) == 200
    assert loads(encode(response(0, reply))) is not NOT_JSON
