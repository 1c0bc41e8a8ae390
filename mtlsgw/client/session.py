"""An MCP client of the gateway. `connect`, `call`, `tools` and the demo all go through it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from mtlsgw.client.exchange import Deliver, ignore
from mtlsgw.client.failures import ClientReason, Failure
from mtlsgw.client.messages import Incoming, Outgoing
from mtlsgw.client.pool import ConnectionPool, open_pool
from mtlsgw.client.signing import Signer
from mtlsgw.client.target import Target
from mtlsgw.client.versions import LegacyClient, ModernClient, own_request
from mtlsgw.protocol.messages import IDEMPOTENCY_KEY
from mtlsgw.protocol.refusals import Reason

MAX_ROUNDS = 100
ROUND_PAUSE_SECONDS = 0.25


class ClientSession:
    """Every method raises Failure when the request gets no answer."""

    def __init__(self, pool: ConnectionPool) -> None:
        self.pool = pool
        self.modern = ModernClient(pool)
        self.legacy = LegacyClient(pool)
        self._signer = Signer(pool.credentials)

    async def request(self, message: Outgoing, deliver: Deliver = ignore) -> Incoming:
        """Every request of either era passes here, each tools/call included."""
        era = self._era(message)
        if message.method == "tools/call":
            return await self._signer.call(message, lambda call: era.request(call, deliver))
        answer = await era.request(message, deliver)
        if message.method == "tools/list":
            self._signer.learn(answer)
        return answer

    async def notify(self, message: Outgoing) -> None:
        await self._era(message).notify(message)

    async def tools(self) -> list[dict[str, Any]]:
        """A gateway lists them all on one page."""
        answer = await self.request(own_request("tools/list", {}))
        return list(answer.result().get("tools", ()))

    async def prepare(self) -> None:
        """Learn which calls need a signature or headers, to spare them a refusal."""
        try:
            await self.tools()
        except Failure as failure:
            if isinstance(
                failure.reason, ClientReason
            ):  # A refusal is better given to the call itself.
                raise

    async def call(
        self,
        tool: str,
        arguments: dict[str, Any],
        *,
        idempotency_key: str | None = None,
        progress: Deliver | None = None,
    ) -> dict[str, Any]:
        """The tool's result, which may have `isError`. A JSON-RPC error is raised as Failure."""
        meta: dict[str, Any] = {"progressToken": 1} if progress else {}
        if idempotency_key is not None:
            meta[IDEMPOTENCY_KEY] = idempotency_key
        params: dict[str, Any] = {"name": tool, "arguments": arguments, "_meta": meta}
        for _ in range(MAX_ROUNDS):
            answer = await self.request(own_request("tools/call", params), progress or ignore)
            result = answer.result()
            if result.get("resultType") != "input_required":
                return result
            if result.get("inputRequests"):
                break
            params["requestState"] = result.get("requestState")
            await trio.sleep(ROUND_PAUSE_SECONDS)
        message = f"{tool} asks for more input; call it from an MCP client, by `mtlsgw connect`"
        raise Failure(Reason.CAPABILITY_MISSING, message)

    def _era(self, message: Outgoing) -> ModernClient | LegacyClient:
        return self.modern if message.modern_version else self.legacy


@asynccontextmanager
async def open_session(target: Target) -> AsyncIterator[ClientSession]:
    """Requests share one connection, made for the first of them."""
    async with open_pool(target) as pool:
        yield ClientSession(pool)
