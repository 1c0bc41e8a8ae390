"""Announcing requests for approval. No call waits for this, or fails with it."""

import logging
from collections.abc import Callable

import trio

from mtlsgw.controls.approvals import Approval
from mtlsgw.identity.download import client_for
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets.broker import WEBHOOK, Secrets
from mtlsgw.settings.model import Config
from mtlsgw.settings.templates import expand, references
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store
from pki.errors import UserError

log = logging.getLogger(__name__)

BACKLOG = 256
SECONDS = 10
PAUSES = (0, 1, 5)  # Before each attempt.


class Webhook:
    """Posts events to `approvals.webhook` from a bounded queue, with a few retries."""

    def __init__(self, config: Callable[[], Config], store: Store, keys: Keys) -> None:
        self._config, self._store, self._keys = config, store, keys
        self._queue, self._queued = trio.open_memory_channel[Json](BACKLOG)

    def announce(self, name: str, approval: Approval) -> None:
        settings, subject = self._config().settings, approval.subject
        event = {
            "version": 1,
            "event": name,
            "gateway": settings.name,
            "id": approval.id,
            "identity": subject.identity,
            "backend": subject.backend,
            "tool": subject.tool,
            "agent": subject.attributes.get("agent"),
            "classes": subject.classes,
            "expires": approval.expires,
            # For chat services. It has no names in it, since they would read markup there.
            "text": f"A call waits for approval: mtlsgw approvals show {approval.id}",
        }
        try:
            if settings.approvals.webhook:
                self._queue.send_nowait(event)
        except trio.WouldBlock:
            log.warning("the webhook is behind, so request %s is not announced", event["id"])

    async def run(self) -> None:
        async for event in self._queued:
            for pause in PAUSES:
                await trio.sleep(pause)
                if not (last_error := await self._attempt(event)):
                    break
            else:
                log.warning("the webhook was not told of request %s: %s", event["id"], last_error)

    async def _attempt(self, event: Json) -> str | None:
        """What went wrong, in words that never hold the URL, which is often a secret."""
        try:
            with trio.fail_after(SECONDS):
                url = await self._url()
                status = await _post(url, event) if url else 200
        except (UserError, Refused) as error:
            return str(error)
        except Exception as error:
            return type(error).__name__
        return None if status < 300 else f"it answered with status {status}"

    async def _url(self) -> str:
        config = self._config()
        written = config.settings.approvals.webhook or ""
        secrets = Secrets(config, self._store, self._keys)
        values = {name: await secrets.value(name, WEBHOOK) for _, name in references(written)}
        return expand(written, lambda _, name: values[name])


async def _post(url: str, event: Json) -> int:
    """Follows no redirect, and reads no body."""
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # It would log each URL.
    client = await trio.to_thread.run_sync(client_for, url)
    async with client, client.stream("POST", url, json=event) as response:
        return response.status_code
