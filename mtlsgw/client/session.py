"""The MCP client that `connect`, `call`, `tools` and the demo use to reach the gateway."""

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

MAX_ROUNDS = 100  # How often `call` repeats a call that returns `input_required`.
ROUND_PAUSE_SECONDS = 0.25


class ClientSession:
    """Sends MCP messages of any protocol version, and signs the calls that need it.

    A method raises Failure if its request gets no answer.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        self.modern = ModernClient(pool)
        self.legacy = LegacyClient(pool)
        self._signer = Signer(pool.credentials)

    async def request(self, message: Outgoing, deliver: Deliver = ignore) -> Incoming:
        """Send a request and return its answer. Messages that come before it go to `deliver`."""
        client = self._client_for(message)
        if message.method == "tools/call":
            return await self._signer.call(message, lambda call: client.request(call, deliver))
        answer = await client.request(message, deliver)
        if message.method == "tools/list":
            self._signer.learn(answer)
        return answer

    async def notify(self, message: Outgoing) -> None:
        await self._client_for(message).notify(message)

    async def tools(self) -> list[dict[str, Any]]:
        """The caller's tools. A gateway lists them all on one page."""
        answer = await self.request(own_request("tools/list", {}))
        return list(answer.result().get("tools", ()))

    async def prepare(self) -> None:
        """List the tools to learn which calls need a signature or headers. This saves a refusal."""
        try:
            await self.tools()
        except Failure as failure:
            # Ignore the gateway's own refusal. The call will get it too, and report it better.
            if isinstance(failure.reason, ClientReason):
                raise

    async def call(
        self,
        tool: str,
        arguments: dict[str, Any],
        *,
        idempotency_key: str | None = None,
        progress: Deliver | None = None,
    ) -> dict[str, Any]:
        """Call a tool and return its result, which may have `isError`.

        A JSON-RPC error is raised as Failure. So is a request for input, which this cannot answer.
        """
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

    def _client_for(self, message: Outgoing) -> ModernClient | LegacyClient:
        return self.modern if message.modern_version else self.legacy


@asynccontextmanager
async def open_session(target: Target) -> AsyncIterator[ClientSession]:
    """Open a session. It connects when the first request is sent."""
    async with open_pool(target) as pool:
        yield ClientSession(pool)
