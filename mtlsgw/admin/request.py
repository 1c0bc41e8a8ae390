"""One request to the API or the console: who makes it, and what every act has in common."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import parse_qsl

import msgspec

from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway.exchange import Exchange
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from pki.errors import UserError
from pki.grant import Role

T = TypeVar("T")
BODY_LIMIT = 2**20
MOST_FIELDS = 32


@dataclass(frozen=True)
class AdminRequest:
    runtime: Runtime
    exchange: Exchange

    @property
    def caller(self) -> Caller:
        return self.exchange.caller

    def require(self, role: Role) -> None:
        if not self.caller.has_role(role):
            name = str(role.name).lower()
            message = f"This needs a certificate issued with `--role {name}`."
            raise Refused(Reason.ROLE_REQUIRED, message)

    async def body(self, kind: type[T], limit: int = BODY_LIMIT) -> T:
        # A form cannot send this type, and no other site's script may without asking first.
        self.exchange.require_json()
        try:
            return msgspec.json.decode(await self.exchange.read_body(limit), type=kind)
        except (ValueError, RecursionError) as error:
            raise _malformed(error) from None

    def query(self, kind: type[T]) -> T:
        return as_struct(fields_of(self.exchange.scope["query_string"]), kind)

    @asynccontextmanager
    async def act(
        self, name: str, subject: str | None, **values: object
    ) -> AsyncIterator[AuditEntry]:
        """Like a call, an act is on record before it happens."""
        audit, address = self.runtime.audit, self.exchange.peer.link.address
        shown = {key: value for key, value in values.items() if value} or None
        entry = AuditEntry(self.caller, address, f"admin/{name}", subject, values=shown)
        audit.allowed(entry)
        await audit.sync()
        started, outcome = time.perf_counter(), "failed"
        try:
            yield entry
            outcome = "ok"
        except UserError as error:
            raise Refused(Reason.BAD_REQUEST, str(error)) from None
        finally:
            audit.finished(entry, outcome, time.perf_counter() - started)


def fields_of(encoded: bytes) -> dict[str, str]:
    """Of a query or a form. A field that was left blank is left out."""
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
