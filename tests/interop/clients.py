"""The official SDKs' clients. Each plays a script, and tells what it got and in which version.

A route is `{"command": [...], "env": {...}}` for stdio, or `{"url": ..., "identity": folder}`.
"""

import json
import subprocess
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import httpx2
import mcp_types as types
import trio
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.interop.servers import NODE, NPM, TOOLS
from tests.support.gateway import LEGACY, MODERN, tls_context

ANSWERS = {
    "sampling": {
        "role": "assistant",
        "model": "none",
        "content": {"type": "text", "text": "a sampled answer"},
    },
    "elicitation": {"action": "accept", "content": {"name": "Ada"}},
}


def python(mode, route, script):
    return trio.run(_play, mode, route, script)


async def _play(mode, route, script):
    asked = []

    async def answer(result, context, params):
        asked.append(_as_json(params))
        return result

    async with AsyncExitStack() as stack:
        client = Client(
            await _transport(route, stack),
            mode=mode,
            sampling_callback=partial(answer, types.CreateMessageResult(**ANSWERS["sampling"])),
            elicitation_callback=partial(answer, types.ElicitResult(**ANSWERS["elicitation"])),
        )
        await stack.enter_async_context(client)
        answers = [await _step(client, method, params) for method, params in script]
        return {"version": client.protocol_version, "answers": answers, "asked": asked}


async def _transport(route, stack):
    if "command" in route:
        program, *arguments = route["command"]
        return StdioServerParameters(command=program, args=arguments, env=route["env"])
    http = httpx2.AsyncClient(verify=tls_context(Path(route["identity"])), http2=True, timeout=60)
    return streamable_http_client(route["url"], http_client=await stack.enter_async_context(http))


async def _step(client, method, params):
    if "ref" in params:
        params = params | {"ref": types.PromptReference(**params["ref"])}
    send = {
        "tools/list": client.list_tools,
        "tools/call": client.call_tool,
        "prompts/list": client.list_prompts,
        "prompts/get": client.get_prompt,
        "completion/complete": client.complete,
        "resources/list": client.list_resources,
        "resources/templates/list": client.list_resource_templates,
        "resources/read": client.read_resource,
    }[method]
    try:
        return _as_json(await send(**params))
    except MCPError as error:
        return {"error": {"code": error.code, "message": error.message}}


def _as_json(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def typescript(package, route, script):
    # Node looks for packages from the script's own folder, so the script comes in as text.
    source = Path(__file__).with_name("client.mjs").read_text()
    return _run([NODE, "--input-type=module", "--eval", source], route, script, package=package)


def go(route, script):
    return _run([TOOLS / "interop-go/client"], route, script)


def java(route, script):
    folder = TOOLS / "interop-java"
    options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dfile.encoding=UTF-8"]
    return _run(
        [folder / "java", *options, "-cp", f"{folder}:{folder}/lib/*", "Client"], route, script
    )


def _run(command, route, script, **more):
    job = json.dumps({"route": route, "script": script, "replies": ANSWERS, **more})
    done = subprocess.run(command, input=job.encode(), stdout=subprocess.PIPE, cwd=NPM, check=True)
    return json.loads(done.stdout)


# By name: the client, and the version that it should reach with the gateway.
CLIENTS = {
    "python-modern": (partial(python, "auto"), MODERN),
    "python-legacy": (partial(python, "legacy"), LEGACY),
    "typescript-modern": (partial(typescript, "client"), MODERN),
    "typescript-legacy": (partial(typescript, "sdk"), LEGACY),
    "go": (go, MODERN),
    "java": (java, LEGACY),
}
