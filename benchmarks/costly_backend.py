"""A stdio MCP server whose tools and replies are costly for a gateway, for benchmarks.stalls.

match(text)   has a slow pattern in its schema
rows(size)    returns that many bytes of JSON rows as text, each with a field to redact
leak(size)    returns that much text, full of escapes and of its secret
take(...)     takes any arguments
wait(...)     never answers
"""

import json
import os
import sys

ANY = {"type": "object"}
SLOW = ANY | {"properties": {"text": {"type": "string", "pattern": "a[ab]{200}c"}}}
TOOLS = [{"name": name, "inputSchema": ANY} for name in ("rows", "leak", "take", "wait")]
TOOLS += [{"name": "match", "inputSchema": SLOW}]
ROW = json.dumps({"id": 12345, "name": "Ann Example", "ssn": "123-45-6789", "city": "Oslo"}) + ","
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {}}


def repeated(text, size):
    """As many copies as take `size` bytes in JSON."""
    return text * (size // (len(json.dumps(text)) - 2))


def call(name, arguments):
    text = "done"
    if name == "rows":
        text = f"[{repeated(ROW, arguments['size'])}0]"
    elif name == "leak":
        text = repeated(f'"%41\\n {os.environ["TOKEN"]}', arguments["size"])
    return {"content": [{"type": "text", "text": text}]}


def answer(method, params):
    results = {"initialize": HELLO, "tools/list": {"tools": TOOLS}, "ping": {}}
    if method == "tools/call":
        return {"result": call(params["name"], params["arguments"])}
    if method in results:
        return {"result": results[method]}
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin.buffer):
        params = request.get("params") or {}
        if "id" in request and params.get("name") != "wait":
            reply = {"jsonrpc": "2.0", "id": request["id"], **answer(request["method"], params)}
            print(json.dumps(reply), flush=True)
