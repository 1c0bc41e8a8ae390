"""A stdio MCP server that pauses where a test tells it to.

Every message that it receives is appended to the file $RECORD. While the file $RECORD.pause holds
the name of a method, it does not answer a request with that method.
"""

import json
import os
import sys
import time
from pathlib import Path

RECORD = Path(os.environ["RECORD"])
PAUSE = Path(f"{RECORD}.pause")
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "paths": {"type": "array"}}}
TOOLS = ("echo", "change_tools", "destroy", "rated", "write", "read_files")
CAPABILITIES = {
    "tools": {"listChanged": True},
    "resources": {"subscribe": True},
    "prompts": {},
    "completions": {},
}
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": CAPABILITIES},
    "ping": {},
    "tools/list": {"tools": [{"name": name, "inputSchema": SCHEMA} for name in TOOLS]},
    "tools/call": {"content": [{"type": "text", "text": "the result"}]},
    "prompts/list": {"prompts": [{"name": "greet"}]},
    "prompts/get": {"messages": []},
    "completion/complete": {"completion": {"values": []}},
    "resources/list": {"resources": [{"uri": "paused://note", "name": "note"}]},
    "resources/templates/list": {"resourceTemplates": []},
    "resources/read": {"contents": []},
    "resources/subscribe": {},
    "resources/unsubscribe": {},
}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def is_paused(method):
    try:
        return PAUSE.read_text() == method
    except FileNotFoundError:
        return False


for line in sys.stdin.buffer:
    with RECORD.open("ab", buffering=0) as record:
        record.write(line)
    request = json.loads(line)
    if "id" not in request:
        continue
    while is_paused(request["method"]):
        time.sleep(0.005)
    if request.get("params", {}).get("name") == "change_tools":
        send(method="notifications/tools/list_changed")
    if request["method"] in RESULTS:
        send(id=request["id"], result=RESULTS[request["method"]])
    else:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
