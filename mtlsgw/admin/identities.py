"""What any caller may ask about itself, and how an administrator stops one."""

import time
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec
import trio

from mtlsgw.admin.request import AdminRequest
from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity import blocks, known
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import grant_as_json
from pki.names import serial_prefixes


class BlockTarget(msgspec.Struct, forbid_unknown_fields=True):
    """A name, or one certificate's serial."""

    name: str | None = None
    serial: str | None = None


class BlockBody(BlockTarget):
    """Whom to block. With `issued_before`, only the name's older certificates and tokens."""

    issued_before: float | Literal["now"] | None = None  # "now" is by the gateway's clock.
    note: str = ""
    confirm: bool = False  # Needed to block yourself.


class ConfirmBody(msgspec.Struct, forbid_unknown_fields=True):
    """Empty."""


async def whoami(request: AdminRequest) -> Json:
    caller, token = request.caller.delegate or request.caller, request.caller.token
    person = token and {
        "name": token.person,
        "subject": token.subject,
        "scopes": sorted(token.scopes),
    }
    return {
        "name": caller.name,
        "serial": caller.serial,
        "issuer": caller.chain[0].issuer.rfc4514_string(),
        "not_after": datetime.fromtimestamp(caller.not_after, UTC).isoformat(),
        "gateway": request.runtime.settings.name,
        "grant": grant_as_json(caller.grants[0]),
    } | ({"person": person} if person else {})


async def renewal(request: AdminRequest) -> Json:
    chain = await request.runtime.snapshot.trust.renewal_for(request.caller)
    return {"certificate": chain and chain.decode()}


async def list_blocks(request: AdminRequest) -> list[Json]:
    return await blocks.list_blocks(request.runtime.store)


async def block(request: AdminRequest, body: BlockBody) -> Json:
    """Return the block in force, with `known`, `nearest` and `warning` about its target."""
    before = time.time() if body.issued_before == "now" else body.issued_before
    order: Json = {"name": body.name, "serial": body.serial, "issued_before": before}
    order |= {"by": request.caller.name, "note": body.note}
    wanted = blocks.new_block(**order)
    if not body.confirm and _is_own(wanted, request.caller):
        raise Refused(
            Reason.CONFIRMATION_REQUIRED,
            "That is you. Once you are blocked, only another administrator can lift the block."
            " Nothing was done; confirm it to go ahead.",
        )
    about = await look_up(request.runtime, wanted)
    async with _change(request, "block", body, issued_before=before, note=body.note) as entry:
        in_force = await blocks.block(request.runtime.store, **order)
        entry.extra = {"block_at": in_force["at"]}  # For `audit.replay`.
        is_wider = blocks.covers_until(in_force) > blocks.covers_until(wanted)
        return in_force | about | ({"warning": None} if is_wider and about["known"] else {})


def _is_own(entry: blocks.Block, caller: Caller) -> bool:
    if entry["name"]:
        return blocks.fold_name(entry["name"]) == blocks.fold_name(caller.name)
    return entry["serial"] in serial_prefixes(caller.serial or "")


async def look_up(runtime: Runtime, entry: blocks.Block) -> Json:
    """Whether the gateway knows a block's target, the nearest names if not, and any warning."""
    with suppress(Refused):  # It records the newest callers. A block must not depend on that.
        await runtime.snapshot.trust.blocklist.catch_up()
    if await runtime.store.transact(lambda records: known.is_known(records, entry)):
        covers = await runtime.store.transact(lambda records: known.covers_any(records, entry))
        warning = (
            f"Every certificate of {entry['name']} that this gateway knows was issued later, so the"
            " block may stop nobody."
        )
        return {"known": True, "nearest": [], "warning": None if covers else warning}
    nearest = []
    if name := entry["name"]:
        names = await runtime.store.transact(known.all_names)
        nearest = await trio.to_thread.run_sync(known.nearest, name, names)
    who = f"Nobody named {name}" if name else f"No certificate with serial {entry['serial']}"
    hint = f" The nearest names: {', '.join(nearest)}." if nearest else ""
    warning = f"{who} is known to this gateway, so the block may stop nobody.{hint}"
    return {"known": False, "nearest": nearest, "warning": warning}


async def unblock(request: AdminRequest, target: BlockTarget) -> Json:
    subject = target.name or target.serial
    async with _change(request, "unblock", target) as entry:
        lifted = await blocks.unblock(request.runtime.store, name=target.name, serial=target.serial)
        if lifted is None:
            raise Refused(
                Reason.NOT_FOUND, f"{subject} is not blocked; `mtlsgw status` lists who is."
            )
        entry.extra = {"block_at": lifted["at"]}
        return lifted


async def confirm(request: AdminRequest, _: ConfirmBody) -> Json:
    async with request.change("confirm", None):
        if not await blocks.confirm_restore(request.runtime.store):
            raise Refused(Reason.NOT_FOUND, "No restore waits to be confirmed.")
        return {"confirmed": True}


def _change(
    request: AdminRequest, act: str, target: BlockTarget, **values: object
) -> AbstractAsyncContextManager[AuditEntry]:
    """The record says whether the target is a name or a serial, so that it can be replayed."""
    subject = target.name or target.serial
    return request.change(act, subject, identity=target.name, serial=target.serial, **values)
