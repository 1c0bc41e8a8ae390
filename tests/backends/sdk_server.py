"""A server on the Python SDK's high-level API. It speaks both protocol versions."""

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.subscriptions import InMemorySubscriptionBus, ResourceUpdated
from pydantic import BaseModel

bus = InMemorySubscriptionBus()
server = MCPServer("sdk", subscriptions=bus)


class Person(BaseModel):
    name: str


@server.tool()
def version(context: Context) -> str:
    return context.request_context.protocol_version


@server.tool()
async def greet(context: Context) -> str:
    return f"Hello, {(await context.elicit('Who?', Person)).data.name}"


@server.resource("sdk://note")
def note() -> str:
    return "note"


@server.tool()
async def update(part: str, times: int) -> str:
    for _ in range(times):
        await bus.publish(ResourceUpdated(uri=part))
    return "updated"


server.run()
