"""Blocks: stopping someone now, while the CA is offline. They last until they are lifted."""

import math
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import trio
from cryptography import x509

from mtlsgw.identity.caller import Caller, Token, is_subject_name
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.durations import BACKDATE_SECONDS
from pki.errors import UserError
from pki.names import (
    MIN_START_DIGITS,
    check_name,
    check_text,
    normalize_name,
    parse_serial,
    spellings,
)
from pki.verify import find_extension, moment

# Blocks: stopping someone now, while the CA is offline. They last until they are lifted.

KIND = "block"
FORMAT = 1
MAX_NOTE = 500

# JSON as it is: name, serial, issued_before, by, note, at (Unix seconds).
Block = dict[str, Any]


async def block(
    store: Store,
    *,
    name: str | None = None,
    serial: str | None = None,
    issued_before: float | None = None,
    by: str,
    note: str = "",
) -> Block:
    """Returns the block now in force. Blocking again can widen a block, but never narrows it."""
    name, serial = _target(name, serial)
    if issued_before is not None and not (name and 0 < issued_before < 2**37):
        raise Refused(Reason.BAD_REQUEST, "`--issued-before` takes a date, and goes with a name.")
    if len(note) > MAX_NOTE:
        raise Refused(Reason.BAD_REQUEST, f"The note is over {MAX_NOTE} characters; shorten it.")
    wanted = {"format": FORMAT, "name": name, "serial": serial, "issued_before": issued_before}
    wanted |= {"by": by, "note": note, "at": time.time()}

    def put(records: Transaction) -> Block:
        standing: Block | None = records.get(KIND, _key(name, serial))
        if standing and reach(standing) > reach(wanted):
            return standing
        records.put(KIND, _key(name, serial), wanted)
        return wanted

    in_force = await store.transact(put, lock=KIND)
    # Certificates are dated in whole seconds, and all of the block's own second counts as before
    # it. Wait that second out, so that whatever is issued after we return is spared.
    if issued_before and 0 < (rest := math.floor(issued_before) + 1 - time.time()) <= 1:
        await trio.sleep(rest)
    return in_force


async def unblock(
    store: Store, *, name: str | None = None, serial: str | None = None
) -> Block | None:
    """Returns the block that was lifted, or None if there was none."""
    key = _key(*_target(name, serial))

    def delete(records: Transaction) -> Block | None:
        standing: Block | None = records.get(KIND, key)
        if standing:
            records.delete(KIND, key)
        return standing

    return await store.transact(delete, lock=KIND)


async def list_blocks(store: Store) -> list[Block]:
    return list((await store.transact(lambda records: records.scan(KIND))).values())


def reach(entry: Block) -> float:
    """The last time of issue that a block covers."""
    return float(entry["issued_before"] or math.inf)


def folded(name: str) -> str:
    """The CA takes `Alice` for `alice`, so a block must too. A token's subject is exact."""
    certificate, slash, subject = name.partition("/")
    return certificate.casefold() + slash + subject


def _key(name: str | None, serial: str | None) -> str:
    return f"name/{folded(name)}" if name else f"serial/{serial}"


def _target(name: str | None, serial: str | None) -> tuple[str | None, str | None]:
    """In the spelling that callers have: a block that matched nobody would be a false comfort."""
    try:
        if name is not None and serial is None and is_subject_name(name.strip()):
            check_text(name.strip(), "the name")
            return name.strip(), None
        if name is not None and serial is None:
            check_name(normalize_name(name))
            return normalize_name(name), None
        if serial is not None and name is None:
            return None, parse_serial(serial)
        raise UserError("give either a name or a serial")
    except UserError as error:
        raise Refused(Reason.BAD_REQUEST, f"That names nobody: {error}.") from None


# Judging callers by the blocks in the store.
#
# A renewal keeps its key, and is public. Were a block to stop one certificate only, whoever stole
# the key would come back with the next. So the store remembers the key of each certificate seen,
# and a block that covers a certificate covers its key.

# "serial/SERIAL/KEY" and "name/NAME/KEY", each with the earliest time of issue seen; and
# "renewal/NAME/KEY/SERIAL" for a published renewal, whose own date says nothing of its key's age.
SEEN = "keys_seen_v1"


@dataclass
class _Standing:
    by_name: dict[str, Block] = field(default_factory=dict)
    by_serial: dict[str, Block] = field(default_factory=dict)
    by_key: dict[str | None, Block] = field(default_factory=dict)

    def on_certificate(self, caller: Caller) -> Block | None:
        serials = filter(None, map(self.by_serial.get, spellings(caller.serial or "")))
        return next(serials, None) or self.by_key.get(caller.key_id)


class Blocklist:
    def __init__(self, store: Store, changed: Callable[[], None]) -> None:
        self.blocks_changed = self.keys_changed = trio.Event()
        self.unrecorded: set[Caller] = set()
        self._store = store
        self._changed = changed
        self._standing = _Standing()
        self._lock = trio.Lock()

    def check(self, caller: Caller) -> None:
        if caller.token:
            return self._check_person(caller, caller.token)
        entry = self._standing.by_name.get(folded(caller.name))
        if entry is None or issued_at(caller) > reach(entry):
            entry = self._standing.on_certificate(caller)
        if entry:
            raise _refusal(caller.name, "key", entry)

    def _check_person(self, caller: Caller, token: Token) -> None:
        """By any name that an administrator may know the person by, in any case."""
        if caller.delegate:
            self.check(caller.delegate)
        names = token.person.casefold(), token.subject.casefold()
        for name, entry in self._standing.by_name.items():
            known = name in (folded(caller.name), caller.owner) or name.casefold() in names
            if known and token.issued <= reach(entry):
                raise _refusal(token.person, "login", entry)

    def is_behind(self) -> bool:
        return bool(self.unrecorded) or self.blocks_changed.is_set() or self.keys_changed.is_set()

    async def catch_up(self) -> None:
        async with self._lock:
            if self.is_behind():
                await self.sync()

    async def sync(self) -> None:
        changes = self._store.next_change(KIND), self._store.next_change(SEEN)
        callers = set(self.unrecorded)

        def exchange(records: Transaction) -> _Standing:
            for caller in callers:
                _record(records, caller)
            return _read(records)

        standing = await self._store.transact(exchange, lock=SEEN)
        self.blocks_changed, self.keys_changed = changes
        self.unrecorded -= callers
        if standing != self._standing:
            self._standing = standing
            self._changed()


def issued_at(caller: Caller) -> float:
    """How far other CAs backdate is unknown: taking none of it off errs towards blocking."""
    if not caller.chain:
        return caller.not_before
    leaf = caller.chain[0]
    return leaf.not_valid_before_utc.timestamp() + (BACKDATE_SECONDS if _is_ours(leaf) else 0)


def _is_ours(leaf: x509.Certificate) -> bool:
    """mtlsgw-ca alone gives a client its own subject as its only alternative name."""
    names = find_extension(leaf, x509.SubjectAlternativeName)
    return list(names or ()) == [x509.DirectoryName(leaf.subject)]


def record_renewal(records: Transaction, renewal: Caller) -> None:
    """Under the lock SEEN."""
    records.put(SEEN, _renewal_key(renewal), True)
    _record(records, renewal)


def _renewal_key(caller: Caller) -> str:
    return f"renewal/{folded(caller.name)}/{caller.key_id}/{caller.serial}"


def _record(records: Transaction, caller: Caller) -> None:
    issued = issued_at(caller)
    keys = [f"serial/{caller.serial}/{caller.key_id}"]
    if not records.get(SEEN, _renewal_key(caller)):
        keys.append(f"name/{folded(caller.name)}/{caller.key_id}")
    for key in keys:
        earliest = records.get(SEEN, key)
        if earliest is None or issued < earliest:
            records.put(SEEN, key, issued)


def _read(records: Transaction) -> _Standing:
    standing = _Standing()
    for target, entry in records.scan(KIND).items():
        may_be_a_start = len(entry["serial"] or "") >= MIN_START_DIGITS
        seen = records.scan(SEEN, target if may_be_a_start else f"{target}/")
        ages = {key.rpartition("/")[2]: age for key, age in seen.items()}
        standing.by_key |= {key: entry for key, age in ages.items() if age <= reach(entry)}
        if not entry["name"]:
            standing.by_serial[entry["serial"]] = entry
            continue
        name = folded(entry["name"])
        standing.by_name[name] = entry
        for renewal in records.scan(SEEN, f"renewal/{name}/"):
            *_, key, serial = renewal.split("/")
            if key not in ages:  # Until its first certificate shows otherwise, the key is old.
                standing.by_serial.setdefault(serial, entry)
    return standing


def _refusal(name: str, credential: str, entry: Block) -> Refused:
    target = shlex.quote(entry["name"]) if entry["name"] else f"--serial {entry['serial']}"
    whole_name = entry["name"] and not entry["issued_before"]
    what = name if whole_name else f"This {credential} of {name}"
    return Refused(
        Reason.BLOCKED,
        f"{what} has been blocked since {moment(entry['at'])}; "
        f"an administrator lifts that with `mtlsgw unblock {target}`.",
        detail=f"blocked by {entry['by']}: {entry['note'] or 'no note'}",
    )
