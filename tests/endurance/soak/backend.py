"""A quick stdio MCP server that notes every call before it acts, and misbehaves when asked to.

usage: backend.py modern|legacy
Each note, in a file of its own in $RECORDS, is the call's number, its caller and $OWNER.
"""

import json
import os
import random
import sys
import threading

MODERN = sys.argv[1] == "modern"
OWNER = os.environ.get("OWNER", "everyone")
PROPERTIES = {"n": {"type": "integer"}, "act": {"type": "string"}, "who": {"type": "string"}}
TOOLS = [
    {"name": name, "inputSchema": {"type": "object", "properties": PROPERTIES}}
    for name in ("work", "gated", "secret", "held", "keyed", "check")
]
JUNK = [
    b"Server listening on stdio\n",
    b"\xff\xfe\x00\x1b[31m\n",
    b"[" * 50_000 + b"\n",
    b'{"jsonrpc":"2.0","id":null,"result":{}}\n',
    b'{"jsonrpc":"2.0","id":999999999999,"result":{"content":[]}}\n',
    b'{"jsonrpc":"2.0","id":"x","method":"sampling/createMessage","params":{}}\n',
    b'{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\n',
    b'{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":[]}}\n',
    b"x" * 300_000 + b"\n",
    b"\n" * 5000,
    b"a prompt with no newline> ",
]

notes = os.open(f"{os.environ['RECORDS']}/{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
output = threading.Lock()


def write(data):
    with output:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


def call(id, params):
    arguments, meta = params["arguments"], params["_meta"]
    note = f"{arguments['n']} {meta['mtlsgw/caller']['name']} {OWNER}"
    if (act := arguments["act"]) != "check":  # A read-back has no effect.
        os.write(notes, f"{note}\n".encode())
    padding = "x" * 2**20 if act == "large" else ""
    reply = line(id=id, result={"content": [{"type": "text", "text": note}], "padding": padding})
    match act:
        case "late":
            return threading.Timer(random.uniform(0, 0.05), write, [reply]).start()
        case "held" | "keyed" | "check":
            return threading.Timer(random.uniform(0, 0.2), write, [reply]).start()
        case "progress":
            progress = {"progressToken": meta["progressToken"], "progress": 1, "message": note}
            write(line(method="notifications/progress", params=progress))
        case "junk":
            write(random.choice(JUNK))
            sys.stderr.write("noise\n" * 500)
        case "repeat":
            write(reply)
        case "cut":
            reply = reply[:-9] + b"\n"
        case "die":
            write(reply[:-9])
            os._exit(1)
    write(reply)


def answer(method):
    capabilities = {"capabilities": {"tools": {"listChanged": True}}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if MODERN and method == "server/discover":
        return {"result": {"supportedVersions": ["2026-07-28"], **capabilities}}
    if not MODERN and method in ("initialize", "ping"):
        return {"result": {"protocolVersion": "2025-11-25", **capabilities}}
    return {"error": {"code": -32601, "message": "Method not found"}}


for message in map(json.loads, sys.stdin.buffer):
    if message.get("method") == "tools/call":
        call(message["id"], message["params"])
    elif "id" in message and message.get("method") not in (None, "subscriptions/listen"):
        write(line(id=message["id"], **answer(message["method"])))
