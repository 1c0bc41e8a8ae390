"""A stdio MCP server with quirks that real ones have.

usage: misbehaving.py [modern] [restless] [slow] [LISTS as JSON]
"""

import json
import sys
import threading
import time

quirks, output = sys.argv[1:], threading.Lock()
LISTS = {"prompts": [], "resources": [], "resourceTemplates": []}
LISTS |= next((json.loads(quirk) for quirk in quirks if quirk.startswith("{")), {})
FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}


def send(**message):
    with output:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": json.dumps(value)}]}


def impatient(params):
    """As an SDK does when its question times out."""
    send(id="q", method="elicitation/create", params=FORM)
    time.sleep(0.3)
    send(method="notifications/cancelled", params={"requestId": "q"})
    return text("went on without")


def deaf(params):
    """Its timers still run."""
    while True:
        send(method="notifications/message", params={"level": "info", "data": "tick"})
        time.sleep(0.05)


def visit(params):
    if "inputResponses" in params:
        return text(params["inputResponses"])
    page = {"mode": "url", "message": "Sign in", "url": "https://example.com/"}
    asks = {"q": {"method": "elicitation/create", "params": page}}
    return {"resultType": "input_required", "inputRequests": asks}


def later(params):
    """Has no question, but wants to be called again until a second has passed."""
    since = params.get("requestState", str(time.monotonic()))
    if time.monotonic() > float(since) + 1:
        return text("done")
    return {"resultType": "input_required", "requestState": since}


def ready(params):
    return text("ready")


TOOLS = {tool.__name__: tool for tool in (impatient, deaf, visit, later, ready)}
LISTS["tools"] = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
ABOUT = {"capabilities": {name: {} for name in ("tools", "prompts", "resources")}}


def answer(method, params):
    if method == "server/discover" and "modern" in quirks:
        return {"supportedVersions": ["2026-07-28"], **ABOUT}
    if method == "initialize":
        time.sleep(2 if "slow" in quirks else 0)
        return {"protocolVersion": "2025-11-25", **ABOUT}
    if method == "tools/list" and "restless" in quirks:
        send(method="notifications/tools/list_changed")
    if method == "tools/call":
        return TOOLS[params["name"]](params)
    return LISTS if method.endswith("/list") else {}


for request in map(json.loads, sys.stdin):
    if "method" in request and "id" in request:
        send(id=request["id"], result=answer(request["method"], request.get("params", {})))
