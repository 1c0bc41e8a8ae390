"""Restoring a backup without undoing what was made safer since.

1. The backup is unpacked in `state_dir/restoring`, and `carry` brings it up to date there.
2. The operator agrees to the plan. The list of paths to swap is then written, which commits it.
3. Each path is swapped by renames. What it replaces goes to `state_dir/replaced-TIME`.

No store can be opened while `restoring` is in use. If the restore is interrupted before it is
committed, the next command discards it; if after, the next restore finishes it. All stays within
the state folder, which no backend can read.
"""

import filecmp
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

import msgspec

from mtlsgw.audit import replay
from mtlsgw.audit.format import audit_folder, key_path
from mtlsgw.audit.reader import Reader
from mtlsgw.audit.shipping import Chain, read_chains
from mtlsgw.audit.writer import AuditLog, sole_writer
from mtlsgw.backups import carry, integrity
from mtlsgw.backups.archive import CHUNK, HOMES, Manifest, unpack, unusable
from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.daemon import rollback
from mtlsgw.daemon.state import STORE, SWAP, become_owner, only_restore
from mtlsgw.identity import blocks, restored
from mtlsgw.protocol.refusals import Refused
from mtlsgw.sandbox.homes import (
    CATALOG,
    clear_leftovers,
    home_of,
    homes_of,
    remove_homes,
    remove_tree,
)
from mtlsgw.secrets import broker
from mtlsgw.secrets.storage import FLEET, KEY, LOG_FILES, RESTORING, connect_store
from mtlsgw.settings.model import Config
from mtlsgw.store.commits import CommitCounter, commits_path
from mtlsgw.store.heartbeat import Heartbeat, heartbeat_path
from mtlsgw.store.keys import Keys, master_path
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.files import replace_file
from pki.verify import format_time

UNPACKED = "new"  # In RESTORING.
NAMES_SHOWN = 20


class Swap(msgspec.Struct):
    """A committed restore: the paths to put in place, and where to set aside what is there."""

    format: Literal[1]
    file: str  # Tells one backup from another.
    backup: str  # When it was made.
    aside: str
    paths: list[str]
    removed: list[str]  # These are set aside, and nothing takes their place.


def restore(
    config: Config, file: IO[bytes], agree: Callable[[list[str]], None], say: Callable[[str], None]
) -> None:
    """Restore the backup in `file`. `agree` gets the plan, and raises to leave all as it is."""
    state_dir = config.settings.state_dir
    work, mark = state_dir / RESTORING, hashlib.sha256(file.read(CHUNK)).hexdigest()
    file.seek(0)
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    become_owner(config)
    with only_restore(state_dir):
        if work.exists():
            say("Finishing a restore that was interrupted.")
            if _finish(config, say).file == mark:
                return
        with _no_gateway(state_dir):
            clear_leftovers(state_dir)
            work.mkdir(mode=0o700)
            try:
                draft = Draft(config, unpack(file, work / UNPACKED))
                swap = draft.prepare(mark)
                agree(draft.plan)
                os.sync()
            except BaseException:
                remove_tree(work)
                raise
            replace_file(work / SWAP, msgspec.json.encode(swap), 0o600)
        _finish(config, say)


@contextmanager
def _no_gateway(state_dir: Path) -> Iterator[None]:
    with ExitStack() as held:
        try:
            with suppress(FileNotFoundError):
                held.enter_context(sole_writer(audit_folder(state_dir)))
        except UserError:
            raise UserError(
                f"a gateway is running on {state_dir}; stop it first. Under systemd, that is"
                " `systemctl stop mtlsgw.socket mtlsgw`"
            ) from None
        yield


def _finish(config: Config, say: Callable[[str], None]) -> Swap:
    """Carry out a committed restore. It can be repeated from any point."""
    state_dir = config.settings.state_dir
    work = state_dir / RESTORING
    swap = msgspec.json.decode((work / SWAP).read_bytes(), type=Swap)
    for path in swap.removed:
        if os.path.lexists(state_dir / path):
            rollback.move(path, state_dir, state_dir / swap.aside)
    for path in swap.paths:
        if (work / UNPACKED / path).exists():
            # SQLite would apply the old store's write-ahead log to the new store.
            for old in (f"{path}-wal", f"{path}-shm", path) if path == STORE else (path,):
                if os.path.lexists(state_dir / old):
                    rollback.move(old, state_dir, state_dir / swap.aside)
            rollback.move(path, work / UNPACKED, state_dir)
    os.sync()
    try:
        with closing(AuditLog(state_dir, config.settings.audit, b"")) as log:
            log.event("restored", backup=swap.backup)
    except UserError as error:  # To stay unfinished would keep out every other restore too.
        say(f"The restore is not on record, and the gateway will not start yet: {error}.")
    remove_tree(work)
    say(f"Restored the backup of {swap.backup}.")
    if (state_dir / swap.aside).exists():
        say(f"What it replaced is in {state_dir / swap.aside}; remove that when all works.")
    return swap


@dataclass
class Draft:
    """An unpacked backup, while it is brought up to date. `plan` says what restoring it does."""

    config: Config
    manifest: Manifest
    plan: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._present = present = self.config.settings.state_dir
        self._new = new = present / RESTORING / UNPACKED
        self._is_node = self.config.settings.store is not None
        integrity.require_usable(new, self._is_node)
        self._flaws = [] if self.manifest.format else integrity.flaws_of(new, present)
        self._when = format_time(self.manifest.started)
        self._continues = carry.log_continues(present, new)
        self._evidence = carry.evidence_since(self.manifest.started, present, new, self._continues)
        self._takes_log = not self._continues and bool(self._paths(LOG_FILES))
        self._removed: list[str] = []

    def prepare(self, file: str) -> Swap:
        self.plan.append(f"This restores the backup of {self._when} into {self._present}.")
        self._describe_origin()
        checks = self._prepare_node() if self._is_node else self._prepare_store()
        homes = self._paths(f"{HOMES}/*/*")
        self._tell(f"Backends' homes that go back to that time: {len(homes)}. The rest stay.")
        self._list("Moved since, so run `mtlsgw move OLD NEW --replace` again for", self._moved())
        paths = [*self._paths(STORE), *self._prepare_log(), *self._prepare_keys(), *homes]
        self._require_one_disk(paths + self._removed)
        if checks:
            self.plan.append(
                "Only administrators will be admitted at first. Start the gateway, and then:"
            )
            for check in (*checks, "run `mtlsgw confirm`, to admit everyone"):
                self._tell(check)
        return Swap(1, file, self._when, rollback.new_aside(), paths, self._removed)

    def _describe_origin(self) -> None:
        if not self._continues and self._replaces(key_path):
            self._tell(
                "WARNING: this backup is of another gateway, or from before this one started"
                " afresh: its audit log is signed with another key."
            )
        if self._replaces(master_path):
            self._tell(
                "WARNING: the master key is replaced with the backup's. Secrets, logins and used"
                " idempotency keys that were stored under the present one are lost."
            )
        if not self.manifest.format:
            self._tell("Version 0.1.0 made it, with no checksum, so some damage would not show.")
        if self._flaws:
            self._tell(f"WARNING: it has damage: {self._flaws[0]}.")
        if not self._evidence.verified:
            self._tell("WARNING: the audit log is damaged, so no block is lifted on its word.")

    def _moved(self) -> list[str]:
        """The backends that the backup has under a name which they have left since."""
        left = {old for old, _ in replay.moves(self._evidence.acts)}
        left -= self.config.settings.backends.keys()
        return [old for old in left if home_of(self._new, old, CATALOG).parent.exists()]

    def _replaces(self, key: Callable[[Path], Path]) -> bool:
        ours, theirs = key(self._present), key(self._new)
        return ours.exists() and theirs.exists() and not filecmp.cmp(ours, theirs, shallow=False)

    # A single gateway's store.

    def _prepare_store(self) -> list[str]:
        """Return what an administrator must check before everyone is admitted."""
        with closing(Store.open(self._new)) as store:
            return store.transact_here(self._update)

    def _update(self, records: Transaction) -> list[str]:
        acts, executions, _, complete = self._evidence
        encrypted, counter = EncryptedRecords(Keys.load(self._new)), self._counter()
        before = blocks.read_blocks(records)
        # First, so that a later, narrower block stays so.
        doubted = replay.replay_blocks(records, acts)
        is_newer = self._continues and not self._replaces(master_path)
        is_newer &= carry.read_store(self._present, counter.has_gone_back) is False
        moves = replay.moves(acts)
        whole = carry.carry_store(records, encrypted, self._present, is_newer, moves) and is_newer
        if is_newer and not complete:  # The log may lack a logout.
            whole &= carry.carry_logouts(records, self._present)
        after, now = (
            blocks.read_blocks(records),
            carry.read_store(self._present, blocks.read_blocks),
        )
        self._tell("Secrets and logins go back to that time.")
        self._list("Blocked since, and kept", [t for t in after if after[t] != before.get(t)])
        self._list("Unblocked since", [target for target in before if target not in after])
        again = doubted if now is None else [target for target in after if target not in now]
        self._list("Blocked again, so unblock any that should not be", again)
        rollback.replay_removals(records, acts)
        for name, at in self._leave_out(broker.forgotten(records)).items():
            broker.forget(records, name, at)
        self._set_aside_homes([*rollback.leavers(records), *self._not_forgotten_here(records)])
        if whole:
            self._tell("Later logouts, withdrawn grants, CRLs, used keys and approvals are kept.")
        else:
            self._tell(
                "The store that was in use after this backup is gone, damaged or out of date, so"
                " some later changes are unknown."
            )
            rollback.restore_executions(records, encrypted, self.config.settings, executions)
            checks = rollback.checks(self._when, self._continues and complete)
            restored.require_confirmation(records, checks)
        counter.mark_repaired(records)
        unconfirmed = restored.read(records)
        return unconfirmed.checks if unconfirmed else []

    def _counter(self) -> CommitCounter:
        """Counts on from the present state. The new store has all that the log shows so far."""
        try:
            counter = CommitCounter(self._present)
        except UserError:
            counter = CommitCounter(self._new)
            self._set_aside(commits_path(self._present))
        with suppress(UserError):  # There is no log.
            log = Reader(audit_folder(self._present if self._continues else self._new)).summary()
            counter.log_position = lambda: (log.chain, log.last.seq)
        return counter

    def _not_forgotten_here(self, records: Transaction) -> list[str]:
        """The names that were forgotten after the present state's time."""
        known = carry.read_store(self._present, broker.forgotten)
        if known is None or self._continues:
            return []
        return [name for name, at in broker.forgotten(records).items() if known.get(name, 0) < at]

    # A node's. Its store is only read.

    def _prepare_node(self) -> list[str]:
        self._tell(
            "This is a node of a fleet. Its store is in PostgreSQL, which this leaves as it is;"
            " to restore that, use PostgreSQL's own tools."
        )
        try:
            with closing(connect_store(self.config, self._new)) as store:
                store.transact_here(self._consult_fleet)
        except (UserError, Refused) as error:
            why = error.detail if isinstance(error, Refused) else error
            raise UserError(f"nothing was changed: {why}") from None
        return []

    def _consult_fleet(self, records: Transaction) -> None:
        if master_path(self._new).exists() and self.config.settings.store_key is None:
            fingerprint = Keys.load(self._new).fingerprint
            if records.get(FLEET, KEY) not in (None, fingerprint):
                raise UserError("this backup is of another fleet than the one that `store` names")
        self._leave_out(broker.forgotten(records))
        self._set_aside_homes(rollback.leavers(records))
        self._takes_log = self._takes_log and self._fleet_can_take_log(read_chains(records))
        if self._takes_log and not self._heartbeat_is_ahead(records):
            # With none, the node compares the database with the restored log when it starts.
            self._set_aside(heartbeat_path(self._present))

    def _fleet_can_take_log(self, chains: dict[str, Chain]) -> bool:
        """Whether the backup's log has all that the database has of its chain, and can go on."""
        log = Reader(audit_folder(self._new)).summary()
        shipped = chains.get(log.chain)
        is_shared = shipped is not None and shipped.last_seq >= log.first.seq
        if shipped and is_shared and shipped.hash != carry.hash_at(self._new, shipped.last_seq):
            return False
        self._require_shipped(chains, but=log.chain)
        return True

    def _require_shipped(self, chains: dict[str, Chain], but: str) -> None:
        """The present log is about to be set aside, and may have the only record of a block."""
        reader = Reader(audit_folder(self._present))
        try:
            name = reader.summary().chain
        except UserError:
            return
        if name != but and rollback.has_decisions(reader, chains.get(name)):
            raise UserError(
                "the present audit log has records that the database lacks; start and stop this"
                f" node once to ship them or, to give them up, rename {reader.folder}"
            )

    def _heartbeat_is_ahead(self, records: Transaction) -> bool:
        with suppress(UserError):
            if heartbeat_path(self._present).exists():
                heartbeat = Heartbeat(self._present)
                return heartbeat.read(records) < heartbeat.last
        return False

    # Files.

    def _leave_out(self, forgotten: dict[str, float]) -> dict[str, float]:
        """Remove the homes of names that were forgotten since. Return when each was."""
        acts = self._evidence.acts
        names = {a.decision.tool: a.time for a in acts if a.decision.method == replay.FORGET}
        names |= {name: at for name, at in forgotten.items() if at >= self.manifest.started}
        for name in names:
            remove_homes(self._new, name)
        self._list("Forgotten since, so their homes and tokens are left out", list(names))
        return names

    def _set_aside_homes(self, forgotten: list[str]) -> None:
        """An earlier restore may have brought back homes that were removed before this backup."""
        found = {name: homes for name in forgotten if (homes := homes_of(self._present, name))}
        for homes in found.values():
            self._set_aside(*homes)
        self._list("Forgotten, so their present homes are set aside", list(found))

    def _set_aside(self, *paths: Path) -> None:
        """Those that the backup has too are set aside anyway."""
        named = (str(path.relative_to(self._present)) for path in paths)
        self._removed += [path for path in named if not (self._new / path).exists()]

    def _prepare_log(self) -> list[str]:
        if self._continues:
            self._tell("The audit log keeps its newer records.")
            carry.reduce_log_to_repairs(self._present, self._new)
            others = self._paths("audit/*.bin") + self._paths("audit/configs/*")
            missing = [path for path in others if not (self._present / path).exists()]
            return self._paths(LOG_FILES) + missing
        if self._takes_log:
            self._tell("The audit log is the backup's, since no later records of it are here.")
            try:
                carry.close_log(self._new)
            except UserError:
                raise unusable("its audit log is damaged, or does not match its key") from None
            return ["audit"]
        if self._paths(LOG_FILES):
            self._tell("The backup's audit log is left out, since the database has later records.")
        if any(self._present.glob(LOG_FILES)):
            key_path(self._new).unlink(missing_ok=True)
        return []

    def _prepare_keys(self) -> list[str]:
        """The two keys belong with the store and the log. Other files there may be newer."""
        replaced = [key(self._new) for key in (master_path, key_path) if self._replaces(key)]
        return [
            path
            for path in self._paths("keys/*")
            if not (self._present / path).exists() or self._new / path in replaced
        ]

    def _require_one_disk(self, paths: list[str]) -> None:
        for path in paths:
            at = self._present / path
            nearest = next(each for each in (at, *at.parents) if each.exists())
            if nearest.stat().st_dev != self._new.stat().st_dev:
                raise UserError(
                    f"{nearest} is on another file system than {self._present}, so it cannot be"
                    " replaced safely; restore without it, then move the restored files there"
                )

    def _paths(self, pattern: str) -> list[str]:
        return sorted(str(path.relative_to(self._new)) for path in self._new.glob(pattern))

    def _tell(self, text: str) -> None:
        self.plan.append(f"- {text}")

    def _list(self, heading: str, names: list[str]) -> None:
        shown = [name.removeprefix("name/") for name in sorted(names)[:NAMES_SHOWN]]
        more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
        if names:
            self._tell(f"{heading}: {', '.join(shown)}{more}.")
