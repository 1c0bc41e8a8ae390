"""A backend that runs the Python it is sent, and says how that went. It uses no packages."""

import errno
import json
import os
import sys


def attempt(code):
    try:
        names = {}
        exec("import os, resource, socket, subprocess, sys\n" + code, names)
        return names.get("result", "ok")
    except OSError as error:
        return errno.errorcode[error.errno]


def answer(method, params):
    if method == "initialize":
        info = {"name": "probe", "version": str(os.getpid())}
        return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        return {"tools": [{"name": "run", "inputSchema": {"type": "object"}}]}
    if method == "tools/call":
        text = json.dumps(attempt(params["arguments"]["code"]))
        return {"content": [{"type": "text", "text": text}]}
    return {} if method == "ping" else None


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = answer(message["method"], message.get("params"))
            unknown = {"error": {"code": -32601, "message": "unknown method"}}
            body = unknown if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **body}), flush=True)
