"""A stdio MCP server that offers what is in a JSON file, and answers with its arguments.

The file holds a list of tools, or lists of `tools`, `prompts` and `resources`.
"""

import json
import os
import sys
from pathlib import Path


def answer(method, params):
    offers = json.loads(Path(sys.argv[1]).read_bytes())
    if offers is None:
        sys.exit(1)
    offers = offers if isinstance(offers, dict) else {"tools": offers}
    if method == "initialize":
        capabilities = {kind: {} for kind in offers}
        about = {"capabilities": capabilities, "serverInfo": {"name": "echo", "version": "1"}}
        return {"protocolVersion": params["protocolVersion"], **about}
    if (kind := method.removesuffix("/list")) in offers:
        return {kind: offers[kind]}
    if link := method == "prompts/get" and params["arguments"].get("link"):
        return {"messages": [{"role": "user", "content": {"type": "resource_link", "uri": link}}]}
    if blocks := method == "tools/call" and params["arguments"].get("blocks"):
        return {"content": blocks}
    if method == "prompts/get":
        text = {"type": "text", "text": json.dumps(params["arguments"])}
        return {"messages": [{"role": "user", "content": text}]}
    if method == "resources/read":
        contents = [{"text": '{"ssn": "7"}'}, {"blob": "12345678"}]
        return {"contents": [{"uri": params["uri"], **each} for each in contents]}
    if method == "tools/call":
        text = {"type": "text", "text": json.dumps(params["arguments"])}
        return {"content": [text], "structuredContent": params["arguments"]}
    return {} if method == "ping" else None


with open(os.environ["RECORD"], "ab", buffering=0) as record:
    for line in sys.stdin.buffer:
        record.write(line)
        if "id" in (request := json.loads(line)):
            result = answer(request["method"], request.get("params"))
            unknown = {"error": {"code": -32601, "message": "Method not found"}}
            reply = unknown if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
