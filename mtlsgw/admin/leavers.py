"""Removing what the gateway keeps for someone who has left."""

import msgspec
import trio

from mtlsgw.admin.request import AdminRequest
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.identity.blocks import list_blocks
from mtlsgw.protocol.messages import Json
from mtlsgw.sandbox.homes import remove_homes
from mtlsgw.secrets.broker import Secrets
from pki.errors import UserError
from pki.grant import Role
from pki.names import normalize_name

POLL_SECONDS = 0.05


class Leaver(msgspec.Struct, forbid_unknown_fields=True):
    name: str


async def forget(visit: AdminRequest, leaver: Leaver) -> Json:
    visit.require(Role.ADMIN)
    runtime, name = visit.runtime, normalize_name(leaver.name)
    async with visit.act("forget", name):
        # So no new child starts meanwhile, and a slip of the hand costs nobody their data.
        blocks = await list_blocks(runtime.store)
        if not any(each["name"] == name and not each["issued_before"] for each in blocks):
            raise UserError(f"{name} is not blocked outright; run `mtlsgw block` on the name first")
        await _end_children(runtime.supervisor, name)
        secrets = Secrets(runtime.snapshot.config, runtime.store, runtime.keys)
        count = await secrets.forget_user(name)
        try:
            homes = await trio.to_thread.run_sync(remove_homes, runtime.settings.state_dir, name)
        except (OSError, RecursionError) as error:
            raise UserError(f"cannot remove a home of {name}: {error}") from None
        return {"name": name, "secrets": count, "homes": len(homes)}


async def _end_children(supervisor: Supervisor, name: str) -> None:
    """Until they are gone, since a child may write to its home as it ends."""
    running = supervisor.children
    while theirs := [
        each for each in running if each.slot.caller and each.slot.caller.owner == name
    ]:
        for child in theirs:
            child.end("its identity was forgotten")
        await trio.sleep(POLL_SECONDS)
