"""A stdio MCP server as people write them by hand. Each argument names one of its habits.

While the file $STATE exists, its words are further habits, so a test can change the server.
"""

import fcntl
import json
import os
import sys
import time
from pathlib import Path

STATE = Path(os.environ["STATE"])
MODERN = "2026-07-28"
UNKNOWN = {"code": -32601, "message": "Method not found"}


def has(habit):
    return habit in sys.argv or (STATE.exists() and habit in STATE.read_text().split())


def send(id, **members):
    id = str(id) if has("string-ids") else float(id) if has("float-ids") and id else id
    message = {"jsonrpc": "2.0", "id": id, **members}
    if has("no-jsonrpc"):
        del message["jsonrpc"]
    if has("null-members"):
        message = {"result": None, "error": None} | message
    if has("empty-error"):
        message = {"error": {"code": 0, "message": ""}} | message
    if has("echoes-method"):
        message["method"] = request["method"]
    if has("logs-json"):
        print(json.dumps({"level": "info", "id": id, "msg": "handling"}))
        print(json.dumps({"id": id, "took": 3}))
        print(json.dumps({"level": "warn", "error": UNKNOWN}))
    if has("runs-together"):
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/hello"}), end="")
    end = "" if has("no-line-end") else "\r\n" if has("crlf") else "\n"
    print(json.dumps(message, indent=2 if has("pretty") else None), end=end, flush=True)


def tools():
    description = "Changed." if has("changed") else "Says who it is."
    names = ["who", "other", *(["later"] if has("later") else [])]
    schema = {"type": "object", "properties": {"act": {"type": "string"}}}
    described = {"who": {"description": description}}
    listed = [{"name": name, "inputSchema": schema, **described.get(name, {})} for name in names]
    rejected = has("lists-nothing") and os.environ["TOKEN"] == "_catalogue"
    return {"tools": [] if rejected else listed, **({"ttlMs": 200} if has("ttl") else {})}


def resources(page):
    if has("slow-resources"):
        time.sleep(0.05)
        return {"resources": [], "nextCursor": str(page + 1)}
    return {"resources": [{"uri": "hand://note", "name": "note"}]}


def call(id, act):
    if act == "nameless":
        send(None, error={"code": -32603, "message": "boom"})
    elif act == "late":  # The error of an earlier message comes while this call is open.
        call(None, "nameless")
        call(id, None)
    elif act == "both":
        send(id, result={"content": []}, error={"code": -32603, "message": "boom"})
    elif act == "batch":
        print(json.dumps([{"jsonrpc": "2.0", "id": id, "result": {"content": []}}]), flush=True)
    elif act == "close":
        os.close(1)
        time.sleep(600)
    elif act == "defer":
        deferred.append(id)
    else:
        while deferred and act == "release":
            call(deferred.pop(), None)
        send(id, result={"content": [{"type": "text", "text": str(os.getpid())}]})


def answer(id, method, params):
    about = {"capabilities": [] if has("empty-arrays") else {"tools": {}, "resources": {}}}
    if method == "server/discover" and has("modern"):
        send(id, result={"supportedVersions": [MODERN], **about})
    elif method == "initialize" and not has("modern"):
        send(id, result={"protocolVersion": params["protocolVersion"], **about})
    elif method == "tools/list" and not has("no-list"):
        send(id, result=tools())
    elif method == "resources/list":
        send(id, result=resources(int(params.get("cursor", 0))))
    elif method == "resources/templates/list":
        send(id, result={"resourceTemplates": []})
    elif method == "tools/call":
        call(id, params["arguments"].get("act"))
    elif has("dies-of-unknown"):
        sys.exit(1)
    elif not has("ignores-unknown"):
        error = "unknown method" if has("text-errors") else UNKNOWN
        send(None if has("nameless-errors") else id, error=error)


if has("checks-token") and os.environ["TOKEN"] in ("_catalogue", "a-wrong-token"):
    sys.exit("bad token")
if has("one-copy"):
    try:
        fcntl.flock(os.open(f"{STATE}.lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("database is locked")
deferred = []
for line in sys.stdin:
    with open(os.environ["RECORD"], "a") as record:
        record.write(line)
    if "id" in (request := json.loads(line)):
        answer(request["id"], request["method"], request.get("params", {}))
    elif has("answers-notifications"):
        send(None, error=UNKNOWN)
