"""Blocks: stopping a caller at once, without the offline CA. A block lasts until it is lifted.

A block has one of two targets:

- A name: every certificate of that name, and every token of a person known by it. With
  `issued_before`, only those issued up to that time, so that a replacement works.
- A serial number, or the start of one: that certificate.

A block that covers a certificate also covers its key. A renewal keeps the key and is public, so
otherwise whoever stole the key could come back with the next renewal. For this, the store remembers
the key of each certificate that the gateway has seen. A published renewal whose key is of unknown
age counts as old, and is blocked with its name.

Blocks are kept in the store. `Blocklist` holds a copy in memory, so a check needs no I/O. A block
whose record is damaged covers all of its target, which the record's key names.
"""

import math
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
import trio
from cryptography import x509

from mtlsgw.identity import restored
from mtlsgw.identity.caller import Caller, Token, is_subject_name
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store import typed
from mtlsgw.store.records import AFTER_ALL_KEYS, Transaction
from mtlsgw.store.store import Store
from pki import names
from pki.durations import BACKDATE_SECONDS
from pki.errors import UserError
from pki.verify import find_extension, format_time

KIND = "block"  # The kind of a block's record in the store, and the lock for changing one.
LIFTED = "block_lifted_v1"  # By "TARGET/AT", each block that was lifted. None is put back.
FORMAT: Literal[1] = 1
MAX_NOTE = 500
LAST_TIME = 2**37
LONG_AGO = 0.0  # The time of issue of a key whose record is damaged. Every block covers it.

# The kind of the records of keys seen, and their lock. KEY is a `Caller.key_id`.
# - "serial/SERIAL/KEY" and "name/NAME/KEY" hold the earliest time of issue that was seen.
# - "renewal/NAME/KEY/SERIAL" marks a published renewal. Its date does not show its key's age.
# - "person/NAME/" marks a name that a block can reach a token's holder by.
# - "spelling/NAME/SPELLING" marks a certificate's name whose case is not the folded one.
SEEN = "keys_seen_v1"

# Reads the records under each prefix in a JSON list. It is one query for all blocks, because
# requests wait while changed blocks are read. Both forms force one index search for each prefix:
# left to itself, PostgreSQL can compare every prefix with every record.
_UNDER = "WHERE kind = ? AND r.key >= p.value AND r.key < p.value || ?"
_IN_SQLITE = f"SELECT p.value, r.key, r.value FROM json_each(?) p CROSS JOIN records r {_UNDER}"
_IN_POSTGRES = (
    "SELECT p.value, found.* FROM json_array_elements_text(?::json) p,"
    f" LATERAL (SELECT r.key, r.value FROM records r {_UNDER} OFFSET 0) found"
)

# A block as it is stored and shown: name, serial, issued_before, by, note, at (Unix seconds).
Block = dict[str, Any]
Time = Annotated[float, msgspec.Meta(ge=0, lt=LAST_TIME)]


class _StoredBlock(msgspec.Struct):
    format: Literal[1]
    name: str | None
    serial: str | None
    issued_before: Time | None
    by: str
    note: str
    at: Time


# Setting and lifting blocks.


async def block(
    store: Store,
    *,
    name: str | None = None,
    serial: str | None = None,
    issued_before: float | None = None,
    by: str,
    note: str = "",
) -> Block:
    """Block a name or a serial, and return the block now in force.

    Blocking the same target again can widen its block, but never narrows it.
    """
    wanted = new_block(name=name, serial=serial, issued_before=issued_before, by=by, note=note)

    def put(records: Transaction) -> Block:
        existing = _get(records, target_of(wanted))
        if existing and covers_until(existing) > covers_until(wanted):
            return existing
        records.put(KIND, target_of(wanted), dated := wanted | {"at": records.now})
        return dated

    in_force = await store.transact(put, lock=KIND)
    # Certificates are dated in whole seconds, so the block covers all of its last second. Wait
    # until that has passed, so that a certificate issued after we return is not blocked.
    if issued_before and 0 < (rest := math.floor(issued_before) + 1 - time.time()) <= 1:
        await trio.sleep(rest)
    return in_force


async def unblock(
    store: Store, *, name: str | None = None, serial: str | None = None
) -> Block | None:
    """Lift a block and return it. None if there was none."""
    key = _key(*_target(name, serial))

    def delete(records: Transaction) -> Block | None:
        if existing := _get(records, key):
            lift_if_same(records, key, existing["at"])
        return existing

    return await store.transact(delete, lock=KIND)


async def confirm_restore(store: Store) -> bool:
    """Admit everyone again. Return whether a restore was waiting for that."""

    def confirm(records: Transaction) -> bool:
        waiting = restored.read(records)
        records.delete(restored.KIND, "")
        records.changed.add(KIND)  # `Blocklist` reads it with the blocks.
        return waiting is not None

    return await store.transact(confirm, lock=KIND)


async def list_blocks(store: Store) -> list[Block]:
    return list((await store.transact(read_blocks)).values())


def new_block(
    *,
    name: str | None = None,
    serial: str | None = None,
    issued_before: float | None = None,
    by: str,
    note: str = "",
    at: float = 0,
) -> Block:
    """Build a block's record. Refuse one that could match nobody."""
    name, serial = _target(name, serial)
    if issued_before is not None and not (name and 0 < issued_before < LAST_TIME):
        raise Refused(Reason.BAD_REQUEST, "`--issued-before` takes a date, and goes with a name.")
    if len(note) > MAX_NOTE:
        raise Refused(Reason.BAD_REQUEST, f"The note is over {MAX_NOTE} characters; shorten it.")
    return msgspec.structs.asdict(_StoredBlock(FORMAT, name, serial, issued_before, by, note, at))


def put_back(records: Transaction, known: Iterable[Block]) -> list[Block]:
    """Put blocks that the store may have lost in force again. Hold the lock KIND.

    Of two blocks on one target the wider stays, with the later `at`, so that `lift_if_same` cannot
    take it for the older one. One that is known to have been lifted is left out, with any older
    one that it had replaced. Returns those that are new or were widened.
    """
    added = []
    for entry in known:
        if typed.read(records, LIFTED, _lifted_key(target_of(entry), entry["at"]), bool, False):
            _lift_up_to(records, target_of(entry), entry["at"])
            continue
        existing = _get(records, target_of(entry))
        if existing is None or covers_until(entry) > covers_until(existing):
            added.append(entry)
        both = [entry, existing or entry]
        merged = max(both, key=lambda each: (covers_until(each), each["at"]))
        merged = merged | {"at": max(each["at"] for each in both)}
        if merged != existing:
            records.put(KIND, target_of(entry), merged)
    return added


def lift_if_same(records: Transaction, target: str, at: float | None) -> None:
    """Lift the block on a target, only if it is the one that was set at `at`. Remember that."""
    if at:  # A damaged record has no time to tell it by.
        records.put(LIFTED, _lifted_key(target, at), True)
    if (existing := _get(records, target)) and existing["at"] == at:
        records.delete(KIND, target)


def lift_like(records: Transaction, newer: Transaction) -> None:
    """Lift the blocks that a newer store has lifted. Then `put_back` those that it has."""
    for key, is_lifted in typed.scan(newer, LIFTED, "", bool, False).items():
        target, _, at = key.rpartition("/")
        if is_lifted:
            _lift_up_to(records, target, float(at))


def _lift_up_to(records: Transaction, target: str, at: float) -> None:
    if (existing := _get(records, target)) and 0 < existing["at"] <= at:
        records.delete(KIND, target)


def _lifted_key(target: str, at: float) -> str:
    return f"{target}/{float(at)!r}"


def outright_block(records: Transaction, name: str) -> Block | None:
    """The block that covers every credential of this name, if there is one."""
    entry = _get(records, _key(name, None))
    return entry if entry and not entry["issued_before"] else None


def read_blocks(records: Transaction) -> dict[str, Block]:
    """All blocks, by their target."""
    rows = records.execute("SELECT key, value FROM records WHERE kind = ? ORDER BY key", (KIND,))
    return {target: _decode(target, value) for target, value in rows}


def _get(records: Transaction, target: str) -> Block | None:
    rows = records.execute("SELECT value FROM records WHERE kind = ? AND key = ?", (KIND, target))
    return _decode(target, rows[0][0]) if rows else None


def _decode(target: str, value: bytes) -> Block:
    kind, _, who = target.partition("/")
    name, serial = (who, None) if kind == "name" else (None, who)
    damaged = _StoredBlock(FORMAT, name, serial, None, "unknown", "its record is damaged", 0)
    entry = typed.decode(value, _StoredBlock, damaged)
    return msgspec.structs.asdict(entry if _key(entry.name, entry.serial) == target else damaged)


def target_of(entry: Block) -> str:
    """The key of a block's record: name/NAME or serial/SERIAL."""
    return _key(entry["name"], entry["serial"])


def _key(name: str | None, serial: str | None) -> str:
    return f"name/{fold_name(name)}" if name else f"serial/{serial}"


def _target(name: str | None, serial: str | None) -> tuple[str | None, str | None]:
    """Normalize a name or serial as callers have it. Refuse one that no caller could have."""
    try:
        if name is not None and serial is None and is_subject_name(name.strip()):
            names.check_text(name.strip(), "the name")
            return name.strip(), None
        if name is not None and serial is None:
            names.check_name(names.normalize_name(name))
            return names.normalize_name(name), None
        if serial is not None and name is None:
            return None, names.parse_serial(serial)
        raise UserError("give either a name or a serial")
    except UserError as error:
        raise Refused(Reason.BAD_REQUEST, f"That names nobody: {error}.") from None


# Enforcing blocks.


@dataclass
class _ActiveBlocks:
    """The blocks in force, indexed for checking."""

    entries: list[Block] = field(default_factory=list)
    unconfirmed: restored.Unconfirmed | None = None
    by_name: dict[str, Block] = field(default_factory=dict)
    by_any_case: dict[str, list[Block]] = field(default_factory=dict)  # The same, for people.
    by_serial: dict[str, Block] = field(default_factory=dict)
    by_key: dict[str | None, Block] = field(default_factory=dict)

    def on_certificate(self, caller: Caller) -> Block | None:
        """The block on this caller's serial or key, if any."""
        serials = filter(None, map(self.by_serial.get, names.serial_prefixes(caller.serial or "")))
        return next(serials, None) or self.by_key.get(caller.key_id)


class Blocklist:
    """The blocks in force, copied from the store. Calls `changed` whenever they change."""

    def __init__(self, store: Store, changed: Callable[[], None]) -> None:
        # Each is set when the store has changes that are not in our copy.
        self.blocks_changed = self.keys_changed = trio.Event()
        self.unrecorded: set[Caller] = set()  # Callers whose keys the next `sync` saves.
        self._store = store
        self._changed = changed
        self._active = _ActiveBlocks()
        self._people: set[str] = set()  # Whose names are recorded, or are about to be.
        self._lock = trio.Lock()

    @property
    def known(self) -> list[Block]:
        """The blocks as they were last read, for `put_back`."""
        return self._active.entries

    @property
    def unconfirmed(self) -> restored.Unconfirmed | None:
        return self._active.unconfirmed

    def check_restored(self, caller: Caller) -> None:
        """Raise Refused if an unconfirmed restore keeps this caller out."""
        if self._active.unconfirmed:
            restored.require_administrator(caller)

    def check(self, caller: Caller) -> None:
        """Raise Refused if a block covers this caller."""
        if caller.token:
            return self._check_person(caller, caller.token)
        entry = self._active.by_name.get(fold_name(caller.name))
        if entry is None or issued_at(caller) > covers_until(entry):
            entry = self._active.on_certificate(caller)
        if entry:
            raise _refusal(caller.name, "key", entry)

    def _check_person(self, caller: Caller, token: Token) -> None:
        """Check the delegate, then every name that an administrator may know the person by."""
        if caller.delegate:
            self.check(caller.delegate)
        known_as = _names_of_person(caller, token)
        if not known_as <= self._people:
            self._people |= known_as
            self.unrecorded.add(caller)
        exact = filter(None, map(self._active.by_name.get, (fold_name(caller.name), caller.owner)))
        folded = token.person.casefold(), token.subject.casefold()
        for entry in chain(exact, *(self._active.by_any_case.get(name, ()) for name in folded)):
            if token.issued <= covers_until(entry):
                raise _refusal(token.person, "login", entry)

    async def catch_up(self) -> None:
        """Sync if there is anything to save or to read."""
        async with self._lock:
            if self.unrecorded or self.blocks_changed.is_set() or self.keys_changed.is_set():
                await self.sync()

    async def sync(self) -> None:
        """Save newly seen keys and read all blocks. Raises Refused if the store is down."""
        # Taken before the read, so that no change after it is missed.
        changes = self._store.next_change(KIND), self._store.next_change(SEEN)
        callers = set(self.unrecorded)

        def save_and_read(records: Transaction) -> _ActiveBlocks:
            for caller in callers:
                _record(records, caller)
            return _read(records, _IN_POSTGRES if self._store.shared else _IN_SQLITE)

        active = await self._store.transact(save_and_read, lock=SEEN if callers else None)
        self.blocks_changed, self.keys_changed = changes
        self.unrecorded -= callers
        if active != self._active:
            self._active = active
            self._changed()


def _read(records: Transaction, query: str) -> _ActiveBlocks:
    """Read the blocks, and extend each to the keys that it covers."""
    active = _ActiveBlocks(list(read_blocks(records).values()), restored.read(records))
    prefixes = [_prefixes(entry) for entry in active.entries]
    wanted = msgspec.json.encode([*filter(None, chain(*prefixes))]).decode()
    seen: dict[str | None, dict[str, bytes]] = defaultdict(dict)
    for prefix, key, value in records.execute(query, (wanted, SEEN, AFTER_ALL_KEYS)):
        seen[prefix][key] = value
    for entry, (of_keys, of_renewals) in zip(active.entries, prefixes, strict=True):
        issued = {
            key.rpartition("/")[2]: typed.decode(value, float, LONG_AGO)
            for key, value in seen[of_keys].items()
        }
        active.by_key |= {key: entry for key, at in issued.items() if at <= covers_until(entry)}
        if not entry["name"]:
            active.by_serial[entry["serial"]] = entry
            continue
        active.by_name[fold_name(entry["name"])] = entry
        active.by_any_case.setdefault(entry["name"].casefold(), []).append(entry)
        for renewal in seen[of_renewals]:
            *_, key, serial = renewal.split("/")
            if key not in issued:  # Its key's age is unknown, so count it as old.
                active.by_serial.setdefault(serial, entry)
    return active


def _prefixes(entry: Block) -> tuple[str, str | None]:
    """How the records of a block's keys begin in SEEN, and those of its renewals."""
    if entry["name"]:
        return f"{target_of(entry)}/", f"renewal/{fold_name(entry['name'])}/"
    may_be_prefix = len(entry["serial"]) >= names.MIN_START_DIGITS
    return target_of(entry) + ("" if may_be_prefix else "/"), None


def _names_of_person(caller: Caller, token: Token) -> set[str]:
    return {fold_name(caller.name), caller.owner, token.person.casefold(), token.subject.casefold()}


def _refusal(name: str, credential: str, entry: Block) -> Refused:
    target = shlex.quote(entry["name"]) if entry["name"] else f"--serial {entry['serial']}"
    whole_name = entry["name"] and not entry["issued_before"]
    what = name if whole_name else f"This {credential} of {name}"
    return Refused(
        Reason.BLOCKED,
        f"{what} has been blocked since {format_time(entry['at'])}; "
        f"an administrator lifts that with `mtlsgw unblock {target}`.",
        detail=f"blocked by {entry['by']}: {entry['note'] or 'no note'}",
    )


def covers_until(entry: Block) -> float:
    """The latest time of issue that a block covers."""
    return float(entry["issued_before"] or math.inf)


def fold_name(name: str) -> str:
    """Fold the case of a certificate's name, as the CA does. A token's subject stays exact."""
    certificate, slash, subject = name.partition("/")
    return certificate.casefold() + slash + subject


def issued_at(caller: Caller) -> float:
    """When the caller's certificate was issued, as far as can be told.

    mtlsgw-ca backdates by a known amount, which is added back. For another CA the amount is
    unknown, so the certificate's start is used as it is. That errs towards blocking.
    """
    if not caller.chain:
        return caller.not_before
    leaf = caller.chain[0]
    return leaf.not_valid_before_utc.timestamp() + (BACKDATE_SECONDS if _is_ours(leaf) else 0)


def _is_ours(leaf: x509.Certificate) -> bool:
    """Whether mtlsgw-ca issued it: only that CA makes the subject the only alternative name."""
    alternatives = find_extension(leaf, x509.SubjectAlternativeName)
    return list(alternatives or ()) == [x509.DirectoryName(leaf.subject)]


# Remembering which certificate has which key.


def record_renewal(records: Transaction, renewal: Caller) -> None:
    """Remember a published renewal and its key. Hold the lock SEEN."""
    records.put(SEEN, _renewal_key(renewal), True)
    _record(records, renewal)


def _renewal_key(caller: Caller) -> str:
    return f"renewal/{fold_name(caller.name)}/{caller.key_id}/{caller.serial}"


def _record(records: Transaction, caller: Caller) -> None:
    if caller.token:
        for name in _names_of_person(caller, caller.token):
            if not typed.read(records, SEEN, f"person/{name}/", bool, False):
                records.put(SEEN, f"person/{name}/", True)
        return
    spelling = f"spelling/{fold_name(caller.name)}/{caller.name}"
    if caller.name != fold_name(caller.name) and not typed.read(
        records, SEEN, spelling, bool, False
    ):
        records.put(SEEN, spelling, True)
    issued = issued_at(caller)
    keys = [f"serial/{caller.serial}/{caller.key_id}"]
    if not typed.read(records, SEEN, _renewal_key(caller), bool, True):
        keys.append(f"name/{fold_name(caller.name)}/{caller.key_id}")
    for key in keys:
        earliest = typed.read(records, SEEN, key, float, LONG_AGO)
        if earliest is None or issued < earliest:
            records.put(SEEN, key, issued)
