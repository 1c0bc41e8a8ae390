"""A bridge's tools, and the MCP server that offers them on standard input and output."""

import os
from collections.abc import Mapping
from typing import Any

import httpx2
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from mtlsgw.bridge.backend import variable
from mtlsgw.bridge.model import Agent, ToolRoute
from mtlsgw.bridge.requests import CallFailed, RequestBuilder
from mtlsgw.bridge.responses import ResultBuilder, exchange, open_transport
from mtlsgw.policy.schema import Validator
from mtlsgw.policy.values import quoted
from mtlsgw.settings.templates import SECRET_SOURCES


class BridgeTools:
    """The tools of one bridge file. A failed call gives an error result, not an exception."""

    def __init__(
        self, agent: Agent, environment: Mapping[str, str], transport: httpx2.AsyncHTTPTransport
    ) -> None:
        self._runtime, self._environment, self._transport = agent.runtime, environment, transport
        self._routes = {route.tool.name: route for route in agent.routes()}
        self._validators = {
            name: Validator(route.tool.input_schema(), formats=False)
            for name, route in self._routes.items()
        }
        names = (variable(*pair) for pair in agent.external_values() if pair[0] in SECRET_SOURCES)
        self._results = ResultBuilder(filter(None, map(environment.get, names)))

    def definitions(self) -> list[types.Tool]:
        return [_definition(route) for route in self._routes.values()]

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            request = self._request(name, arguments)
            reply = await exchange(self._transport, request, self._runtime)
        except CallFailed as error:
            return self._results.failure(str(error))
        return self._results.result(reply, self._routes[name].endpoint.response_path)

    def _request(self, name: str, arguments: dict[str, Any]) -> httpx2.Request:
        if name not in self._routes:
            raise CallFailed(f"There is no tool {quoted(name)}.")
        route, validator = self._routes[name], self._validators[name]
        if not validator.is_valid(arguments):
            raise CallFailed(f"The arguments do not fit: {validator.describe_error(arguments)}.")
        return RequestBuilder(route, route.tool.defaults() | arguments, self._environment).request()


def _definition(route: ToolRoute) -> types.Tool:
    reads = route.access == ("read",)
    return types.Tool(
        name=route.tool.name,
        description=route.tool.description.strip() or None,
        input_schema=route.tool.input_schema(),
        annotations=types.ToolAnnotations(read_only_hint=reads),
    )


async def serve(agent: Agent) -> None:
    """Serve the tools on standard input and output, until the input ends."""
    async with open_transport() as transport:
        tools = BridgeTools(agent, os.environ, transport)

        async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
            return types.ListToolsResult(tools=tools.definitions())

        async def call(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
            return await tools.call(params.name, params.arguments or {})

        about: dict[str, Any] = {"version": agent.version, "description": agent.description.strip()}
        server = Server(agent.name, **about, on_list_tools=list_tools, on_call_tool=call)
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
