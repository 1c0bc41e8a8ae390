"""Streams of notifications, opened again whenever they end. The MCP client sees just one."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import trio

from mtlsgw.client.exchange import Deliver
from mtlsgw.client.failures import Failure
from mtlsgw.client.messages import Incoming, Outgoing, encode, member
from mtlsgw.client.session import ClientSession
from mtlsgw.client.versions import LegacyClient
from mtlsgw.protocol.messages import SUBSCRIPTION_KEY
from mtlsgw.protocol.refusals import NOT_NOW, Reason

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
LISTS = ("tools", "prompts", "resources")
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 5
# These mend with no act by the holder, as do all reasons with the code NOT_NOW.
PASSING = {Reason.CRL_STALE, Reason.CRL_MISSING, Reason.TOO_MANY_CONNECTIONS}


class _Backoff:
    def __init__(self) -> None:
        self._pause = FIRST_PAUSE_SECONDS
        self._last_try = trio.current_time()

    async def wait(self) -> None:
        if trio.current_time() - self._last_try > LONGEST_PAUSE_SECONDS:
            self._pause = FIRST_PAUSE_SECONDS
        await trio.sleep(self._pause)
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        self._last_try = trio.current_time()


async def listen_modern(session: ClientSession, request: Outgoing, deliver: Deliver) -> Incoming:
    """Relay `subscriptions/listen`. Raises Failure once the gateway refuses it for good."""
    acknowledged = False

    async def relay(message: Incoming) -> None:
        nonlocal acknowledged
        if message.method == ACKNOWLEDGED and acknowledged:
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
            answer.result()
        except Failure as failure:
            cut_off = failure.reason == Reason.OUTCOME_UNKNOWN
            passing = failure.code == NOT_NOW or failure.reason in PASSING
            if not (cut_off or (acknowledged and passing)):
                raise
        await backoff.wait()


async def listen_legacy(legacy: LegacyClient, deliver: Deliver) -> None:
    """Relay the GET stream, for as long as the gateway has one."""
    interrupted = False

    async def opened() -> None:
        lists = [name for name in LISTS if member(legacy.capabilities, name, "listChanged")]
        for missed in _missed(lists, legacy.subscribed, {}) if interrupted else ():
            await deliver(missed)

    await legacy.initialized.wait()
    backoff = _Backoff()
    while True:
        with suppress(Failure):  # Calls report the gateway's troubles.
            if not await legacy.listen(opened, deliver):
                return
        interrupted = True
        await backoff.wait()


def _missed(lists: list[str], uris: list[str], params: dict[str, Any]) -> Iterator[Incoming]:
    """Anything may have changed while no stream was open, so the client is told to look."""
    for name in lists:
        yield Incoming(encode(method=f"notifications/{name}/list_changed", params=params))
    for uri in uris:
        yield Incoming(
            encode(method="notifications/resources/updated", params={**params, "uri": uri})
        )
