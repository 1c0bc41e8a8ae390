"""Relays notification streams, and reopens them whenever they end.

The MCP client sees one unbroken stream. Notifications may be lost while no stream is open, so after
each gap it is told that everything it subscribed to has changed.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import trio

from mtlsgw.client.exchange import Deliver
from mtlsgw.client.failures import Failure
from mtlsgw.client.messages import Incoming, Outgoing, encode
from mtlsgw.client.session import ClientSession
from mtlsgw.client.versions import LegacyClient
from mtlsgw.protocol.messages import SUBSCRIPTION_KEY, member
from mtlsgw.protocol.refusals import NOT_NOW, Reason

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
LISTS = ("tools", "prompts", "resources")
FIRST_PAUSE_SECONDS = 0.05
MAX_PAUSE_SECONDS = 5
# Refusals that end without any action by the user. So do all that have the code NOT_NOW.
TRANSIENT = {Reason.CRL_STALE, Reason.CRL_MISSING, Reason.TOO_MANY_CONNECTIONS}


class _Backoff:
    """Pauses that double each time, and start again after an attempt that lasted long enough."""

    def __init__(self) -> None:
        self._pause = FIRST_PAUSE_SECONDS
        self._last_try = trio.current_time()

    async def wait(self) -> None:
        if trio.current_time() - self._last_try > MAX_PAUSE_SECONDS:
            self._pause = FIRST_PAUSE_SECONDS
        await trio.sleep(self._pause)
        self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)
        self._last_try = trio.current_time()


async def listen_modern(session: ClientSession, request: Outgoing, deliver: Deliver) -> Incoming:
    """Relay `subscriptions/listen`. Raises Failure when the gateway refuses it permanently."""
    acknowledged = False

    async def relay(message: Incoming) -> None:
        nonlocal acknowledged
        if message.method == ACKNOWLEDGED and acknowledged:  # The stream was reopened.
            honoured = message.part("params", "notifications")
            lists = [name for name in LISTS if member(honoured, f"{name}ListChanged")]
            uris = member(honoured, "resourceSubscriptions") or []
            for missed in _missed(lists, uris, {"_meta": {SUBSCRIPTION_KEY: request.request_id}}):
                await deliver(missed)
        elif message.method != "notifications/cancelled":
            acknowledged |= message.method == ACKNOWLEDGED
            await deliver(message)

    backoff = _Backoff()
    while True:
        try:
            answer = await session.request(request, relay)
            if not acknowledged:
                return answer
            answer.result()  # Raises Failure if the stream ended with an error.
        except Failure as failure:
            cut_off = failure.reason == Reason.OUTCOME_UNKNOWN
            transient = failure.code == NOT_NOW or failure.reason in TRANSIENT
            if not (cut_off or (acknowledged and transient)):
                raise
        await backoff.wait()


async def listen_legacy(legacy: LegacyClient, deliver: Deliver) -> None:
    """Relay a legacy session's GET stream. Returns only if the gateway offers no such stream."""
    interrupted = False

    async def opened() -> None:
        lists = [name for name in LISTS if member(legacy.capabilities, name, "listChanged")]
        for missed in _missed(lists, legacy.subscribed, {}) if interrupted else ():
            await deliver(missed)

    await legacy.initialized.wait()
    backoff = _Backoff()
    while True:
        with suppress(Failure):  # The user sees the same failure on the next call.
            if not await legacy.listen(opened, deliver):
                return
        interrupted = True
        await backoff.wait()


def _missed(lists: list[str], uris: list[str], params: dict[str, Any]) -> Iterator[Incoming]:
    """A change notification for each list and each resource, to send after a gap."""
    for name in lists:
        yield Incoming(encode(method=f"notifications/{name}/list_changed", params=params))
    for uri in uris:
        yield Incoming(
            encode(method="notifications/resources/updated", params={**params, "uri": uri})
        )
