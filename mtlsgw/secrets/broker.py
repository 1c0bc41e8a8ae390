"""The secret broker: where secrets come from, and which backends may have them.

An operator's secret is a value in the store, a watched file or a systemd credential. It reaches
only the backends that were granted it. A user's secret reaches one backend, for one identity.

Values in the store are encrypted, and bound to their record's key. So one that is copied to another
name, identity or backend cannot be decrypted.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import cbor2
import trio

from mtlsgw.protocol.sealing import BrokenSeal, canonical
from mtlsgw.secrets.values import clean_value, read_value
from mtlsgw.settings.model import Config
from mtlsgw.settings.templates import SECRET_NAME, references
from mtlsgw.store import recent, typed
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.files import file_stamp

T = TypeVar("T")

# Kinds of record in the store.
VALUES, FILES, GRANTS, USERS = "secret", "secret-file", "secret-grant", "user-secret"
REVISION = "secret-revision"  # One record that every change rewrites, for other processes to poll.
KINDS = (VALUES, FILES, GRANTS, USERS, REVISION)
FORGOTTEN = "forgotten_v1"  # By name: when. A restore leaves out what the name had before that.
PURPOSE = "secrets"  # Of the key that seals them.
WEBHOOK = "approvals.webhook"  # The webhook is granted secrets under this name, like a backend.


class Owner(Protocol):
    """The part of a Caller that says whose a user's secret is."""

    @property
    def owner(self) -> str: ...
    @property
    def key(self) -> str: ...


@dataclass(frozen=True)
class SecretInfo:
    """What `mtlsgw secrets list` shows of a secret. It never holds the value."""

    name: str
    source: str | None  # "store", "file" or "credential". None: it has no value here.
    file: str | None
    granted: list[str]
    used_by: list[str]


class Secrets:
    """Stores, grants and hands out secrets.

    Its methods raise UserError for what cannot be done, and Refused if the store is down.
    """

    def __init__(self, config: Config, store: Store, keys: Keys) -> None:
        self._backends = config.settings.backends
        self._in_webhook = {n for _, n in references(config.settings.approvals.webhook or "")}
        self._store = store
        self._sealer = keys.sealer(PURPOSE)

    async def set(self, name: str, value: str) -> None:
        sealed = self._sealer.seal(clean_value(value, f"the secret {name}"), [VALUES, name])
        await self._change(lambda records: _replace(records, VALUES, name, sealed))

    async def watch(self, name: str, file: Path) -> None:
        """Take the secret from a file, which is read again whenever the secret is needed."""
        await self._change(lambda records: _replace(records, FILES, name, str(file.absolute())))

    async def remove(self, name: str) -> bool:
        """Remove a secret and its grants, so that a later one of this name starts with none.

        Returns whether there was anything to remove.
        """
        return await self._delete((kind, name) for kind in (VALUES, FILES, GRANTS))

    async def grant(self, name: str, backend: str) -> None:
        def add(records: Transaction) -> None:
            records.put(GRANTS, check_secret_name(name), sorted({*_grants(records, name), backend}))

        await self._change(add)

    async def ungrant(self, name: str, backend: str) -> bool:
        """Withdraw a grant. Return whether the backend had it."""

        def take(records: Transaction) -> bool:
            granted = _grants(records, name)
            _keep_grants(records, name, lambda other: other != backend)
            return backend in granted

        return await self._change(take)

    async def listing(self) -> list[SecretInfo]:
        """Describe every operator's secret that is stored, granted or used."""
        values, files, grants = await self._store.transact(
            lambda records: [records.scan(kind) for kind in (VALUES, FILES, GRANTS)]
        )

        def describe(name: str) -> SecretInfo:
            sources = {"store": name in values, "file": name in files}
            sources["credential"] = _credential(name) is not None
            source = next((source for source, has in sources.items() if has), None)
            users = self._users_of("secret", name) + ([WEBHOOK] if name in self._in_webhook else [])
            return SecretInfo(name, source, files.get(name), grants.get(name, []), users)

        return [describe(name) for name in sorted({*values, *files, *grants, *self._used()})]

    async def value(self, name: str, backend: str) -> str:
        """Return an operator's secret for this backend, which must have been granted it."""
        sealed, file, granted = await self._store.transact(
            lambda records: (
                records.get(VALUES, name),
                records.get(FILES, name),
                _grants(records, name),
            )
        )
        if backend not in granted:
            raise UserError(
                f"the secret {name} is not granted to {backend};"
                f" run `mtlsgw secrets grant {name} {backend}`"
            )
        if sealed is not None:
            if value := self._open(sealed, [VALUES, name]):
                return value
            raise UserError(
                f"the secret {name} was stored under another master key;"
                f" restore that key, or run `mtlsgw secrets set {name}`"
            )
        if source := file or _credential(name):
            return await trio.to_thread.run_sync(read_value, Path(source), name)
        raise UserError(f"the secret {name} has no value; run `mtlsgw secrets set {name}`")

    async def set_for_user(self, caller: Owner, name: str, value: str, backend: str) -> None:
        """Store a user's secret for one backend."""
        value = clean_value(value, f"your {name}")
        if backend not in self._users_of("user-secret", name):
            raise UserError(f"no such backend takes a secret of yours named {name}")
        key = _user_key(caller, name, backend)
        sealed = self._sealer.seal(value, [USERS, key])
        await self._change(lambda records: records.put(USERS, key, sealed))

    async def remove_for_user(self, caller: Owner, name: str, *backends: str) -> bool:
        return await self._delete([(USERS, _user_key(caller, name, each)) for each in backends])

    async def forget_user(self, name: str) -> int:
        """Remove the secrets of every identity of this name, and count them."""
        return await self._change(lambda records: forget(records, name, records.now))

    async def move_backend(self, old: str, new: str) -> tuple[int, int]:
        """Move a backend's logins and grants, and count each. A login at `new` is kept."""

        def move(records: Transaction) -> tuple[int, int]:
            logins, grants = held_by(records, old)
            for key, sealed in logins.items():
                moved, value = _prefix(*_parts(key)[:-1], new), self._open(sealed, [USERS, key])
                if value is not None and records.get(USERS, moved) is None:
                    records.put(USERS, moved, self._sealer.seal(value, [USERS, moved]))
                records.delete(USERS, key)
            for name in grants:
                records.put(GRANTS, name, sorted({*_grants(records, name), new} - {old}))
            return len(logins), len(grants)

        return await self._change(move)

    async def user_value(self, caller: Owner, name: str, backend: str) -> str | None:
        """Return a user's secret. None if there is none, or if it cannot be decrypted."""
        key = _user_key(caller, name, backend)
        sealed = await self._store.transact(lambda records: records.get(USERS, key))
        return None if sealed is None else self._open(sealed, [USERS, key])

    async def files(self) -> list[Path]:
        """The watched files."""
        files = await self._store.transact(lambda records: records.scan(FILES))
        return [Path(file) for file in files.values()]

    async def fingerprint(self) -> object:
        """Return a value that differs after any change to a secret or grant, by any process."""
        revision, files = await self._store.transact(
            lambda records: (typed.read(records, REVISION, "", bytes, b""), records.scan(FILES))
        )
        watched = [Path(file) for file in files.values()]
        if folder := credentials_folder():
            watched += [folder / name for name in self._used()]
        if not watched:
            return revision
        return revision, await trio.to_thread.run_sync(lambda: [*map(file_stamp, watched)])

    def _used(self) -> list[str]:
        names = (name for backend in self._backends.values() for name in backend.uses("secret"))
        return sorted({*names, *self._in_webhook})

    def _users_of(self, source: str, name: str) -> list[str]:
        return [key for key, backend in self._backends.items() if name in backend.uses(source)]

    def _open(self, sealed: bytes, bound_to: list[str]) -> str | None:
        try:
            return str(self._sealer.open(sealed, bound_to))
        except BrokenSeal:
            return None

    async def _delete(self, entries: Iterable[tuple[str, str]]) -> bool:
        def delete(records: Transaction) -> bool:
            found = [entry for entry in entries if records.get(*entry) is not None]
            for entry in found:
                records.delete(*entry)
            return bool(found)

        return await self._change(delete)

    async def _change(self, work: Callable[[Transaction], T]) -> T:
        """Run `work` in a transaction that also rewrites REVISION."""

        def change(records: Transaction) -> T:
            records.put(REVISION, "", os.urandom(16))
            return work(records)

        return await self._store.transact(change, lock=REVISION)


def forget(records: Transaction, name: str, at: float) -> int:
    """Remove the secrets of every identity of this name, count them, and remember that."""
    keys = typed.scan(records, USERS, _prefix(name), bytes, b"")
    for key in keys:
        records.delete(USERS, key)
    recent.forget(records, name)
    note_forgotten(records, name, at)
    return len(keys)


def note_forgotten(records: Transaction, name: str, at: float) -> None:
    records.put(FORGOTTEN, name, max(at, forgotten_at(records, name)))


def forgotten(records: Transaction) -> dict[str, float]:
    """When each name was last forgotten."""
    return typed.scan(records, FORGOTTEN, "", float, records.now)


def forgotten_at(records: Transaction, name: str) -> float:
    """When this name was last forgotten, or 0."""
    return typed.scan(records, FORGOTTEN, name, float, records.now).get(name, 0)


def forget_login(records: Transaction, identity: str, backend: str) -> None:
    """Remove an identity's secrets for one backend. `identity` is as the audit log names it."""
    owner = "/".join(identity.split("/")[-2:])  # Without any delegate.
    for key in records.scan(USERS, _prefix(owner)):
        if _is_for(key, backend):
            records.delete(USERS, key)


def held_by(records: Transaction, backend: str) -> tuple[dict[str, bytes], list[str]]:
    """The users' sealed secrets for a backend, by key, and the secrets that it is granted."""
    users = typed.scan(records, USERS, "", bytes, b"")
    granted = [name for name in records.scan(GRANTS) if backend in _grants(records, name)]
    return {key: sealed for key, sealed in users.items() if _is_for(key, backend)}, granted


def unreadable(records: Transaction, keys: Keys) -> Iterator[str]:
    """The keys of the stored secrets that do not open under this master key."""
    sealer = keys.sealer(PURPOSE)
    for kind in (VALUES, USERS):
        for key, sealed in typed.scan(records, kind, "", bytes, b"").items():
            try:
                sealer.open(sealed, [kind, key])
            except BrokenSeal:
                yield key


def withdraw_grants(records: Transaction, newer: Transaction, moves: list[tuple[str, str]]) -> None:
    """Withdraw the grants that a newer store lacks, unless it lacks the secret's value too.

    `moves` are the old and new names of the backends that were moved in between, oldest first.
    A grant that only went along with one is kept, under the old name.
    """

    def has_value(store: Transaction, name: str) -> bool:
        return any(store.get(kind, name) is not None for kind in (VALUES, FILES))

    for name in records.scan(GRANTS):
        if has_value(newer, name) or not has_value(records, name):
            granted = set(_grants(newer, name))
            for old, new in reversed(moves):
                if new in granted:
                    granted.add(old)
            _keep_grants(records, name, granted.__contains__)


def withdraw_logins(records: Transaction, newer: Transaction) -> None:
    """Remove the users' secrets that a newer store lacks, and replace those that it has anew."""
    current = typed.scan(newer, USERS, "", bytes, b"")
    for key in typed.scan(records, USERS, "", bytes, b""):
        if sealed := current.get(key):
            records.put(USERS, key, sealed)
        else:
            records.delete(USERS, key)


def _keep_grants(records: Transaction, name: str, keep: Callable[[str], bool]) -> None:
    if rest := list(filter(keep, _grants(records, name))):
        records.put(GRANTS, name, rest)
    else:
        records.delete(GRANTS, name)


def check_secret_name(name: str) -> str:
    if not re.fullmatch(SECRET_NAME, name):
        raise UserError(f"{name!r} cannot name a secret; use letters, digits, '.', '_' and '-'")
    return name


def credentials_folder() -> Path | None:
    """The folder of systemd credentials, if the service has one."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(folder) if folder else None


def _credential(name: str) -> Path | None:
    folder = credentials_folder()
    return folder / name if folder and os.path.exists(folder / name) else None


def _replace(records: Transaction, kind: str, name: str, source: object) -> None:
    records.delete(VALUES, name)
    records.delete(FILES, name)
    records.put(kind, check_secret_name(name), source)


def _grants(records: Transaction, name: str) -> list[str]:
    return typed.read(records, GRANTS, name, list[str], []) or []


def _user_key(caller: Owner, name: str, backend: str) -> str:
    return _prefix(caller.owner, caller.key, name, backend)


def _parts(user_key: str) -> list[str]:
    parts: list[str] = cbor2.loads(b"\x84" + bytes.fromhex(user_key))  # As an array of four.
    return parts


def _is_for(user_key: str, backend: str) -> bool:
    """The end of a key can also be that of a longer name, as with `git` and `cgit`."""
    return user_key.endswith(_prefix(backend)) and _parts(user_key)[-1] == backend


def _prefix(*parts: str) -> str:
    """Encode the start of a key. Each part carries its length, so `al` is no prefix of `alice`."""
    return b"".join(map(canonical, parts)).hex()
