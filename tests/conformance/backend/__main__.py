"""The conformance suite's fixture.

Its argument is `legacy`, `modern` or `high-level` on stdio, or `http FD` with no gateway.
"""

import sys
import warnings

import anyio
import catalog
import high_level
import uvicorn
from asking import MODERN, Call, Unanswered
from mcp import MCPError
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import ListenHandler
from mcp.shared.exceptions import MCPDeprecationWarning

MODE = sys.argv[1]
CACHE = {"ttlMs": 0, "cacheScope": "private"}
COMPLETE = {"resultType": "complete"}


def answering(result):
    async def handle(context, params):
        return result(context.protocol_version == MODERN)

    return handle


def listing(key, items):
    return answering(lambda modern: {key: list(items())} | (COMPLETE | CACHE if modern else {}))


def serving(table, shape):
    async def handle(context, params):
        call = Call(context)
        if MODE == "modern" and not call.modern:
            raise MCPError(
                -32600, "This pairing needs the backend to be spoken to in the modern version."
            )
        if params.name not in table:
            raise MCPError(-32602, f"There is no {params.name}.")
        try:
            return COMPLETE | shape(await table[params.name][1](call))
        except catalog.ToolFailure as failure:
            return COMPLETE | {"isError": True, "content": [catalog.text(str(failure))]}
        except Unanswered as round_over:
            return round_over.result

    return handle


def as_messages(blocks):
    return {"messages": [{"role": "user", "content": block} for block in blocks]}


async def read_resource(context, params):
    if not (contents := catalog.contents_of(params.uri)):
        code = -32602 if context.protocol_version == MODERN else -32002
        raise MCPError(code, "There is no such resource.", {"uri": params.uri})
    return COMPLETE | CACHE | {"contents": [{"uri": params.uri, **contents}]}


def make_server():
    acknowledge = answering(lambda modern: {})
    server = Server(
        "conformance-backend",
        version="1",
        on_list_tools=listing("tools", lambda: (entry[0] for entry in catalog.TOOLS.values())),
        on_list_prompts=listing(
            "prompts", lambda: (entry[0] for entry in catalog.PROMPTS.values())
        ),
        on_list_resources=listing("resources", lambda: catalog.RESOURCES),
        on_list_resource_templates=listing("resourceTemplates", lambda: catalog.TEMPLATES),
        on_call_tool=serving(catalog.TOOLS, lambda blocks: {"content": blocks}),
        on_get_prompt=serving(catalog.PROMPTS, as_messages),
        on_read_resource=read_resource,
        on_completion=answering(lambda modern: COMPLETE | {"completion": {"values": ["paris"]}}),
        on_subscribe_resource=acknowledge,
        on_unsubscribe_resource=acknowledge,
        on_set_logging_level=acknowledge,
        on_subscriptions_listen=ListenHandler(catalog.CHANGES),
    )
    sealing = RequestStateBoundary(RequestStateSecurity.ephemeral(), default_audience=server.name)
    server.middleware.append(sealing)
    return server


async def serve_stdio(server):
    options = server.create_initialization_options(NotificationOptions(True, True, True))
    async with stdio_server() as streams:
        if MODE == "legacy":
            await serve_loop(server, *streams, lifespan_state={}, init_options=options)
        else:
            await server.run(*streams, options)


warnings.simplefilter("ignore", MCPDeprecationWarning)  # The suite tests what is deprecated too.
if MODE == "high-level":
    high_level.install()
if MODE == "http":
    uvicorn.run(make_server().streamable_http_app(), fd=int(sys.argv[2]), log_level="warning")
else:
    anyio.run(serve_stdio, make_server())
