"""A stdio MCP server of either protocol version that does, or gets wrong, whatever a test asks.

usage: backend.py [--modern] [--tools a,b] [--page N] [--start ACT] ...
Every message that it receives is appended to the file $RECORD, if that is set.
"""

import argparse
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time

parser = argparse.ArgumentParser()
parser.add_argument("--modern", action="store_true")
parser.add_argument("--version", default="2025-11-25")
parser.add_argument("--tools", help="plain tools that echo, in place of the usual ones")
parser.add_argument("--page", type=int, default=10**9)
parser.add_argument("--delay", type=float, default=0, help="before the first answer")
parser.add_argument("--on-probe", choices=["error", "silence", "die"], default="error")
parser.add_argument("--stubborn", action="store_true", help="ignore end of input and SIGTERM")
parser.add_argument("--scheme", default="test")
options = parser.parse_args()

META = "io.modelcontextprotocol/"
output = threading.Lock()
ask_ids = itertools.count(1)
answers = {}
state = {"wedged": False, "initialized": False, "value": None, "capabilities": {}, "watched": set()}


def write(data):
    with output:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def text(value):
    shown = value if isinstance(value, str) else json.dumps(value)
    return {"content": [{"type": "text", "text": shown}]}


def echo(call, **arguments):
    return text(arguments.get("text", arguments))


def inspect(call, **_):
    about = {"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd()}
    return text({**about, "params": call["params"], "capabilities": state["capabilities"]})


def remember(call, value=None):
    state["value"] = value or state["value"]
    return text(state["value"] or "nothing")


def sleep(call, seconds):
    time.sleep(seconds)
    return text("slept")


def blob(call, size):
    return text("x" * size)


def raw(call, before="", instead=None, stderr=0):
    sys.stderr.write(("e" * 99 + "\n") * (stderr // 100))
    sys.stderr.flush()
    write((before + (instead or "")).replace("$ID", str(call["id"])).encode("latin-1"))
    return None if instead else text("after")


def progress(call, steps=2):
    for step in range(steps):
        token = call["params"]["_meta"].get("progressToken")
        send(method="notifications/progress", params={"progressToken": token, "progress": step})
    return text("done")


def log(call, data):
    if not options.modern or META + "logLevel" in call["params"]["_meta"]:
        for level in ("debug", "error"):
            send(method="notifications/message", params={"level": level, "data": data})
    return text("logged")


def ask(call, method="elicitation/create", rounds=1):
    params = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    if options.modern:
        got = json.loads(call["params"].get("requestState", "[]"))
        got += call["params"].get("inputResponses", {}).values()
        if len(got) < rounds:
            needs = {"q": {"method": method, "params": params}}
            more = {"inputRequests": needs, "requestState": json.dumps(got)}
            return {"resultType": "input_required", **more}
        return text(got)
    got = []
    for _ in range(rounds):
        answers[key := next(ask_ids)] = queue.Queue()
        send(id=key, method=method, params=params)
        answer = answers[key].get()
        got.append(answer.get("result") or answer["error"])
    return text(got)


def add_tool(call, name):
    TOOLS[name] = echo
    send(method="notifications/tools/list_changed")
    return text("added")


def touch(call, uri):
    if uri in state["watched"]:
        send(method="notifications/resources/updated", params={"uri": uri})
    return text(sorted(state["watched"]))


def grandchild(call):
    return text(subprocess.Popen(["sleep", "600"]).pid)


def die(call, code=3):
    print("last words", file=sys.stderr, flush=True)
    os._exit(code)


def wedge(call):
    state["wedged"] = True


USUAL = [echo, inspect, remember, sleep, blob, raw, progress, log, ask, add_tool, touch]
TOOLS = {tool.__name__: tool for tool in (*USUAL, grandchild, die, wedge)}
if options.tools:
    TOOLS = dict.fromkeys(options.tools.split(","), echo)
CAPABILITIES = {
    "tools": {"listChanged": True},
    "resources": {"subscribe": True},
    **{name: {} for name in ("prompts", "logging", "completions")},
}


def definition(name):
    region = {"type": "string", "x-mcp-header": "Region"}
    properties = {"text": {"type": "string"}, "region": region} if TOOLS[name] is echo else {}
    schema = {"type": "object", "properties": properties}
    return {"name": name, "inputSchema": schema, "x-unknown": {"kept": True}}


def answer(call):  # noqa: C901
    params, note = call.get("params", {}), f"{options.scheme}://note"
    match call["method"]:
        case "server/discover" if options.modern:
            return {"supportedVersions": ["2026-07-28"], "capabilities": CAPABILITIES}
        case "initialize" if not options.modern and not state["initialized"]:
            state.update(initialized=True, capabilities=params["capabilities"])
            about = {"serverInfo": {"name": "test", "version": "1"}, "instructions": "Be kind."}
            return {"protocolVersion": options.version, "capabilities": CAPABILITIES, **about}
        case "tools/list":
            start = int(params.get("cursor", 0))
            page = {"tools": [definition(n) for n in list(TOOLS)[start : start + options.page]]}
            more = start + options.page < len(TOOLS)
            return page | ({"nextCursor": str(start + options.page)} if more else {})
        case "tools/call":
            return TOOLS[params["name"]](call, **params.get("arguments", {}))
        case "prompts/list":
            return {"prompts": [{"name": "greet"}]}
        case "prompts/get":
            content = {"type": "text", "text": f"{params['name']} from {options.scheme}"}
            return {"messages": [{"role": "user", "content": content}]}
        case "completion/complete":
            return {"completion": {"values": [options.scheme, json.dumps(params["ref"])]}}
        case "resources/list":
            return {"resources": [{"uri": note, "name": os.environ.get("WHO", "note")}]}
        case "resources/templates/list":
            return {"resourceTemplates": [{"uriTemplate": note + "/{id}", "name": "notes"}]}
        case "resources/read" if params["uri"].startswith(note):
            contents = [{"uri": params["uri"], "text": options.scheme}]
            return {"contents": contents, "cacheScope": "public"}
        case "resources/read":
            return send(id=call["id"], error={"code": -32002, "message": "No such resource"})
        case "subscriptions/listen" if options.modern:
            return state["watched"].update(params["notifications"].get("resourceSubscriptions", []))
        case "resources/subscribe" if not options.modern:
            return state["watched"].add(params["uri"]) or {}
        case "resources/unsubscribe" if not options.modern:
            return state["watched"].discard(params["uri"]) or {}
        case "ping" | "logging/setLevel" if not options.modern:
            return {}
        case "server/discover" if options.on_probe != "error":
            return (options.on_probe == "die" and os._exit(1)) or None
    return send(id=call["id"], error={"code": -32601, "message": "Method not found"})


def serve(call):
    if (result := answer(call)) is not None:
        send(
            id=call["id"], result={"resultType": "complete"} | result if options.modern else result
        )


def main():
    if options.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(options.delay)
    for line in sys.stdin.buffer:
        if "RECORD" in os.environ:
            with open(os.environ["RECORD"], "ab", buffering=0) as record:
                record.write(line)
        message = json.loads(line)
        if state["wedged"] or "id" not in message:
            continue
        if "method" not in message:
            answers.get(message["id"], queue.Queue()).put(message)
        elif message.get("params", {}).get("name") in ("sleep", "ask"):
            threading.Thread(target=serve, args=[message], daemon=True).start()
        else:
            serve(message)
    time.sleep(600 if options.stubborn else 0)


main()
