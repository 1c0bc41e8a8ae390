"""Removing what the gateway keeps for someone who has left."""

import msgspec
import trio

from mtlsgw.admin.request import AdminRequest
from mtlsgw.identity.blocks import list_blocks
from mtlsgw.protocol.messages import Json
from mtlsgw.sandbox.homes import remove_homes
from mtlsgw.secrets.broker import Secrets
from pki.errors import UserError
from pki.names import normalize_name


class ForgetBody(msgspec.Struct, forbid_unknown_fields=True):
    """The name whose secrets and homes are to be removed."""

    name: str


async def forget(request: AdminRequest, body: ForgetBody) -> Json:
    runtime, name = request.runtime, normalize_name(body.name)
    async with request.change("forget", name):
        # A block keeps new children from starting, and guards against a mistyped name.
        blocks = await list_blocks(runtime.store)
        if not any(each["name"] == name and not each["issued_before"] for each in blocks):
            raise UserError(f"{name} is not blocked outright; run `mtlsgw block` on the name first")
        await runtime.supervisor.end_sessions("its identity was forgotten", name)
        secrets = Secrets(runtime.snapshot.config, runtime.store, runtime.keys)
        count = await secrets.forget_user(name)
        try:
            homes = await trio.to_thread.run_sync(remove_homes, runtime.settings.state_dir, name)
        except OSError as error:
            raise UserError(f"cannot remove a home of {name}: {error}") from None
        return {"name": name, "secrets": count, "homes": len(homes)}
