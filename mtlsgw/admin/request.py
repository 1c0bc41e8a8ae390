"""One request to the API or the console: reading its input, and recording what it changes."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import parse_qsl

import msgspec

from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway.http import HttpExchange
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from pki.errors import UserError

T = TypeVar("T")
BODY_LIMIT = 2**20
MOST_FIELDS = 32
URGENT = ("block", "forget", "restart")  # The changes that are recorded even on a full disk.


@dataclass(frozen=True)
class AdminRequest:
    """A request whose caller has the credential and the role that its route declares."""

    runtime: Runtime
    exchange: HttpExchange

    @property
    def caller(self) -> Caller:
        return self.exchange.caller

    async def body(self, kind: type[T], limit: int = BODY_LIMIT) -> T:
        # Against cross-site requests: a form cannot send this type, and a script needs CORS to.
        self.exchange.require_json()
        try:
            return msgspec.json.decode(await self.exchange.read_body(limit), type=kind)
        except (ValueError, RecursionError) as error:
            raise _malformed(error) from None

    def query(self, kind: type[T]) -> T:
        return as_struct(fields_of(self.exchange.scope["query_string"]), kind)

    @asynccontextmanager
    async def change(
        self, name: str, subject: str | None, **values: object
    ) -> AsyncIterator[AuditEntry]:
        """Wraps a change. Its record is on disk, and its caller revalidated, before it is made."""
        audit, address = self.runtime.audit, self.exchange.peer.link.address
        shown = {key: value for key, value in values.items() if value} or None
        entry = AuditEntry(self.caller, address, f"admin/{name}", subject, values=shown)
        audit.allowed(entry, urgent=name in URGENT)
        await audit.sync()
        started, outcome = time.perf_counter(), "failed"
        try:
            await self.exchange.revalidate()
            yield entry
            outcome = "ok"
            with suppress(Refused):  # So that a fleet's node would notice if the store lost it.
                await self.runtime.store.synchronize()
        except UserError as error:
            raise Refused(Reason.BAD_REQUEST, str(error)) from None
        finally:
            audit.finished(entry, outcome, time.perf_counter() - started, urgent=name in URGENT)


def fields_of(encoded: bytes) -> dict[str, str]:
    """The fields of a query or a form, without those that were left blank."""
    try:
        pairs = parse_qsl(encoded.decode(), errors="strict", max_num_fields=MOST_FIELDS)
    except ValueError as error:
        raise _malformed(error) from None
    return {name: value.strip() for name, value in pairs if value.strip()}


def as_struct(fields: Mapping[str, object], kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _malformed(error) from None


def _malformed(error: Exception) -> Refused:
    return Refused(Reason.BAD_REQUEST, f"The request is malformed: {error}.")
