"""Removing what the gateway keeps for someone who has left."""

from pathlib import Path

import msgspec
import trio

from mtlsgw.admin.request import AdminRequest
from mtlsgw.identity import known
from mtlsgw.identity.blocks import fold_name, outright_block
from mtlsgw.protocol.messages import Json
from mtlsgw.sandbox.homes import homes_of, remove_homes
from mtlsgw.secrets.broker import Secrets
from pki.errors import UserError
from pki.names import normalize_name


class ForgetBody(msgspec.Struct, forbid_unknown_fields=True):
    """The name whose secrets and homes are to be removed."""

    name: str


async def forget(request: AdminRequest, body: ForgetBody) -> Json:
    """Forget every spelling that the name's block covers. Each is an act of its own in the log."""
    runtime, name = request.runtime, normalize_name(body.name)
    secrets, homes = await _forget_spelling(request, name)
    others = await runtime.store.transact(lambda records: known.spellings(records, name))
    others |= await trio.to_thread.run_sync(_spellings_of_homes, runtime.settings.state_dir, name)
    for spelling in sorted(others - {name}):
        more_secrets, more_homes = await _forget_spelling(request, spelling)
        secrets, homes = secrets + more_secrets, homes + more_homes
    warning = (
        f"Nothing of {name} was found here. Check the name against the audit log;"
        " a person with a token is named token/SUBJECT."
    )
    removed = {"name": name, "secrets": secrets, "homes": homes}
    return removed if secrets or homes else removed | {"warning": warning}


async def _forget_spelling(request: AdminRequest, name: str) -> tuple[int, int]:
    """Return how many secrets and homes were removed."""
    runtime = request.runtime
    async with request.change("forget", name):
        # A block keeps new children from starting, and guards against a mistyped name.
        if not await runtime.store.transact(lambda records: outright_block(records, name)):
            raise UserError(f"{name} is not blocked outright; run `mtlsgw block` on the name first")
        await runtime.supervisor.end_sessions("its identity was forgotten", name)
        secrets = Secrets(runtime.snapshot.config, runtime.store, runtime.keys)
        count = await secrets.forget_user(name)
        try:
            homes = await trio.to_thread.run_sync(remove_homes, runtime.settings.state_dir, name)
        except OSError as error:
            raise UserError(f"cannot remove a home of {name}: {error}") from None
        return count, len(homes)


def _spellings_of_homes(state_dir: Path, name: str) -> set[str]:
    """Version 0.1.0 recorded no spellings, but a home's name begins with its owner's letters."""
    starts = {home.name.partition("-")[0] for home in state_dir.glob("homes/*/*")}
    guesses = {
        "".join(
            theirs if theirs != "_" else ours for theirs, ours in zip(start, name, strict=False)
        )
        + name[len(start) :]
        for start in starts
    }
    same = (each for each in guesses if fold_name(each) == fold_name(name))
    return {each for each in same if homes_of(state_dir, each)}
