"""Signing calls to the tools that need it. `cryptography` is imported for the first of them."""

import os
import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Raw

from mtlsgw.client.credentials import Credentials
from mtlsgw.client.failures import ClientReason, Failure
from mtlsgw.client.messages import Incoming, Outgoing, member
from mtlsgw.protocol.messages import SIGNATURE_KEY, SIGNED_KEY, Json, encode
from mtlsgw.protocol.refusals import IDENTITY_REFUSED
from pki.errors import UserError

MARK = encode(SIGNED_KEY)  # Looked for first, which spares most answers a parse.


def _members(encoded: bytes | Raw) -> Json:
    return msgspec.json.decode(encoded, type=dict[str, Raw] | None) or {}


class Signer:
    """Learns from tool lists, or else from one refusal, what to sign and for which gateway."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._demands: dict[str, Json] = {}  # By tool.

    def learn(self, listing: Incoming) -> None:
        if not listing.error:
            tools = listing.part("result", "tools") if MARK in listing.raw else None
            demands = {tool["name"]: member(tool, "_meta", SIGNED_KEY) for tool in tools or ()}
            self._demands = {name: each for name, each in demands.items() if isinstance(each, dict)}

    async def call(
        self, message: Outgoing, send: Callable[[Outgoing], Awaitable[Incoming]]
    ) -> Incoming:
        if not isinstance(tool := message.param("name"), str):
            return await send(message)
        known = self._demands.get(tool)
        answer = await send(self._signed(message, tool, known) if known else message)
        # Only the gateway can put this in a result, and it does so only if nothing ran.
        demand = answer.part("result", "_meta", SIGNED_KEY) if MARK in answer.raw else None
        if not isinstance(demand, dict) or demand == known:
            return answer
        self._demands[tool] = demand
        return await send(self._signed(message, tool, demand))

    def _signed(self, message: Outgoing, tool: str, demand: Json) -> Outgoing:
        """The arguments' bytes pass on unchanged, and are read as the gateway will read them."""
        try:
            outer = _members(message.raw)
            params = _members(outer["params"])
            meta = _members(params.get("_meta", b"null"))
            arguments = msgspec.json.decode(params.get("arguments", b"null")) or {}
            meta[SIGNATURE_KEY] = self._signature(demand.get("gateway"), tool, arguments)
        except (ValueError, RecursionError):
            return message  # The gateway will say what is wrong with it.
        return Outgoing(encode(outer | {"params": params | {"_meta": meta}}), message.fields)

    def _signature(self, gateway: str | None, tool: str, arguments: Json) -> object:
        from mtlsgw.protocol import sealing

        try:
            self._credentials.context()  # Takes up a key that has been replaced.
            key = self._credentials.holder.key
        except UserError as error:
            raise Failure(ClientReason.IDENTITY_UNUSABLE, str(error), IDENTITY_REFUSED) from None
        now, nonce = int(time.time()), os.urandom(sealing.NONCE_BYTES)
        digest = sealing.arguments_digest(nonce, arguments)
        value = sealing.sign(key, sealing.statement(gateway, tool, now, nonce, digest))
        return sealing.Signature(1, now, nonce, value)
