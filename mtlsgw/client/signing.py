"""Signs calls to the tools that require it. `cryptography` is imported at the first signature."""

import os
import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Raw

from mtlsgw.client.credentials import Credentials, unusable
from mtlsgw.client.messages import Incoming, Outgoing
from mtlsgw.protocol.messages import SIGNATURE_KEY, SIGNED_KEY, Json, encode, member
from pki.errors import UserError

MARK = encode(SIGNED_KEY)  # An answer is parsed only if it has these bytes, and most do not.


class Signer:
    """Adds a signature to each call that needs one.

    It learns which tools need one, and the gateway's name to sign, from tool lists or a refusal.
    """

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._required: dict[str, Json] = {}  # By tool: the value of its SIGNED_KEY.

    def learn(self, listing: Incoming) -> None:
        """Note which tools of a `tools/list` answer need a signature."""
        if not listing.error:
            tools = listing.part("result", "tools") if MARK in listing.raw else None
            found = {tool["name"]: member(tool, "_meta", SIGNED_KEY) for tool in tools or ()}
            self._required = {name: each for name, each in found.items() if isinstance(each, dict)}

    async def call(
        self, message: Outgoing, send: Callable[[Outgoing], Awaitable[Incoming]]
    ) -> Incoming:
        """Send a call, signed if that is known to be needed. If told to sign it, send it again."""
        if not isinstance(tool := message.param("name"), str):
            return await send(message)
        known = self._required.get(tool)
        answer = await send(self._signed(message, tool, known) if known else message)
        # Resending is safe: only the gateway can set this key, and only when the call did not run.
        required = answer.part("result", "_meta", SIGNED_KEY) if MARK in answer.raw else None
        if not isinstance(required, dict) or required == known:
            return answer
        self._required[tool] = required
        return await send(self._signed(message, tool, required))

    def _signed(self, message: Outgoing, tool: str, required: Json) -> Outgoing:
        """The message with a signature in its `_meta`. The arguments' bytes do not change.

        They are decoded with msgspec, as the gateway does, so that both compute the same digest.
        """
        try:
            outer = _members(message.raw)
            params = _members(outer["params"])
            meta = _members(params.get("_meta", b"null"))
            arguments = msgspec.json.decode(params.get("arguments", b"null")) or {}
            meta[SIGNATURE_KEY] = self._signature(required.get("gateway"), tool, arguments)
        except (ValueError, RecursionError):
            return message  # The gateway will say what is wrong with it.
        return Outgoing(encode(outer | {"params": params | {"_meta": meta}}), message.fields)

    def _signature(self, gateway: str | None, tool: str, arguments: Json) -> object:
        from mtlsgw.protocol import sealing

        try:
            self._credentials.context()  # Reloads the key if its file has changed.
            key = self._credentials.holder.key
        except UserError as error:
            raise unusable(error) from None
        now, nonce = int(time.time()), os.urandom(sealing.NONCE_BYTES)
        digest = sealing.arguments_digest(nonce, arguments)
        value = sealing.sign(key, sealing.statement(gateway, tool, now, nonce, digest))
        return sealing.Signature(1, now, nonce, value)


def _members(encoded: bytes | Raw) -> Json:
    """An object's members, each left as raw JSON."""
    return msgspec.json.decode(encoded, type=dict[str, Raw] | None) or {}
