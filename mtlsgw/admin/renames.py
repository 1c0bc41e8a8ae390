"""Finding and moving what a renamed backend has left under its old name.

Homes, logins and secrets' grants go by a backend's name. They move only when an administrator asks,
and only to a backend that took the place of a removed one. No home or newer login is overwritten.
"""

import os
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import trio

from mtlsgw.admin.request import AdminRequest
from mtlsgw.catalog.backend import program_digest
from mtlsgw.catalog.history import History
from mtlsgw.protocol.messages import Json
from mtlsgw.sandbox.homes import CATALOG, home_of, remove_tree
from mtlsgw.secrets.broker import Secrets, held_by
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.names import counted


class MoveBody(msgspec.Struct, forbid_unknown_fields=True):
    """A backend's old and new names, and whether homes that were made since give way."""

    old: str
    new: str
    replace: bool = False


@dataclass(frozen=True)
class _Folders:
    """The folders of a backend's homes, under its two names."""

    old: Path
    new: Path

    @classmethod
    def of(cls, history: History, old: str, new: str) -> "_Folders":
        state_dir = history.settings.state_dir
        return cls(home_of(state_dir, old, CATALOG).parent, home_of(state_dir, new, CATALOG).parent)

    def homes(self) -> list[str]:
        return [each.name for each in self.old.glob("*") if each.name != CATALOG]

    def taken(self) -> list[str]:
        return [name for name in self.homes() if os.path.lexists(self.new / name)]

    def move(self) -> tuple[int, list[str]]:
        """Returns how many homes it moved, and where those that were in their way now are."""
        homes, kept, now = self.homes(), [], time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        for name in homes:
            self.new.mkdir(mode=0o700, exist_ok=True)
            if os.path.lexists(target := self.new / name):
                # It keeps the start of its name, by which `forget` finds it.
                kept.append(str(target.rename(self.new / f"{name}-replaced-{now}")))
            (self.old / name).rename(target)
        if (self.old / CATALOG).exists():
            remove_tree(self.old / CATALOG)
        if self.old.exists():
            self.old.rmdir()
        return len(homes), kept


def renames(history: History) -> Iterator[tuple[str, str]]:
    """Each removed backend, with one that took its place."""
    backends = history.settings.backends
    for old in sorted(history.records.keys() - backends):
        for new, settings in backends.items():
            if new in history.records:
                if old in history.aliases(new).backends:
                    yield old, new
            elif history.of(old).programs[-1:] == (program_digest(settings),):
                yield old, new  # It has not listed yet, perhaps for lack of a grant.


async def rename_warnings(history: History, store: Store) -> list[str]:
    warnings = []
    for old, new in renames(history):
        folders = _Folders.of(history, old, new)
        if await trio.to_thread.run_sync(folders.old.exists):
            homes = len(await trio.to_thread.run_sync(folders.homes))
            logins, grants = await store.transact(partial(held_by, backend=old))
            if homes or logins or grants:
                command = shlex.join(["mtlsgw", "move", old, new])
                warnings.append(
                    f"backend {new} took the place of {old}, but lacks its"
                    f" {_summary(homes, len(logins), len(grants))}. If it is the same server, run"
                    f" `{command}` once the gateway runs {new}; if not, delete {folders.old}"
                )
    return warnings


async def move(request: AdminRequest, body: MoveBody) -> Json:
    """It can be repeated after a failure, and on each node of a fleet."""
    runtime, old, new = request.runtime, body.old, body.new
    supervisor = runtime.supervisor
    async with request.change("move", old, to=new, replace=body.replace):
        try:
            await _check(supervisor.history.current, body)
            async with supervisor.paused(old, new):
                folders = await _check(supervisor.history.current, body)
                homes, kept = await trio.to_thread.run_sync(folders.move)
                secrets = Secrets(runtime.snapshot.config, runtime.store, runtime.keys)
                logins, grants = await secrets.move_backend(old, new)
        except OSError as error:
            raise UserError(f"cannot move the homes of {old}: {error}") from None
    moved = {"homes": homes, "logins": logins, "grants": grants}
    return {"old": old, "new": new, **moved, "summary": _summary(**moved), "replaced": kept}


async def _check(history: History, body: MoveBody) -> _Folders:
    old, new, backends = body.old, body.new, history.settings.backends
    if old in backends or new not in backends:
        raise UserError(f"first rename {old} to {new} in the configuration, and reload")
    if (old, new) not in renames(history):
        raise UserError(
            f"{new} did not take the place of {old}; `mtlsgw status` names any that did"
        )
    folders = _Folders.of(history, old, new)
    if not body.replace and (taken := await trio.to_thread.run_sync(folders.taken)):
        raise UserError(
            f"{new} has been used since, so {counted(len(taken), 'home')} would be replaced, such"
            f" as {folders.new / taken[0]}; --replace does so, and keeps each under another name"
        )
    return folders


def _summary(homes: int, logins: int, grants: int) -> str:
    granted = counted(grants, "secret's grant")
    return f"{counted(homes, 'home')}, {counted(logins, 'login')} and {granted}"
