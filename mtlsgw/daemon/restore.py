"""Restoring a backup without undoing what was made safer since.

1. The backup is unpacked in `state_dir/restoring`, and `carry` brings it up to date there.
2. The operator agrees to the plan. The list of paths to swap is then written, which commits it.
3. Each path is swapped by renames. What it replaces goes to `state_dir/replaced-TIME`.

No store can be opened while `restoring` exists. A later restore discards it if it was not
committed, and else finishes it. All stays within the state folder, which no backend can read.
"""

import fcntl
import filecmp
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

import msgspec

from mtlsgw.audit import replay
from mtlsgw.audit.format import audit_folder, key_path
from mtlsgw.audit.writer import AuditLog, sole_writer
from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.daemon import carry
from mtlsgw.daemon.archive import HOMES, unpack
from mtlsgw.daemon.rollback import read_executions, restore_executions
from mtlsgw.daemon.state import STORE, become_owner, require_known_formats
from mtlsgw.identity import blocks, restored
from mtlsgw.protocol.refusals import Refused
from mtlsgw.sandbox.homes import clear_leftovers, remove_homes, remove_tree
from mtlsgw.secrets import broker
from mtlsgw.secrets.storage import LOG_FILES, RESTORING, connect_store, is_store_empty
from mtlsgw.settings.model import Config
from mtlsgw.store.keys import Keys, master_path
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.files import opened, replace_file
from pki.verify import format_time

UNPACKED, SWAP = "new", "swap.json"  # In RESTORING.
NAMES_SHOWN = 20


class Swap(msgspec.Struct):
    """A committed restore: the paths to put in place, and where to set aside what is there."""

    format: Literal[1]
    backup: str  # When it was made.
    aside: str
    paths: list[str]


def restore(
    config: Config, file: IO[bytes], agree: Callable[[list[str]], None], say: Callable[[str], None]
) -> None:
    """Restore the backup in `file`. `agree` gets the plan, and raises to leave all as it is."""
    state_dir = config.settings.state_dir
    work = state_dir / RESTORING
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    become_owner(config)
    with _only_restore(state_dir):
        if (work / SWAP).exists():
            say("Finishing a restore that was interrupted.")
            _finish(config, say)
        with _no_gateway(state_dir):
            clear_leftovers(state_dir)
            if work.exists():
                remove_tree(work)
            work.mkdir(mode=0o700)
            try:
                draft = Draft(config, unpack(file, work / UNPACKED).started)
                swap = draft.prepare()
                agree(draft.plan)
                os.sync()
            except BaseException:
                remove_tree(work)
                raise
            replace_file(work / SWAP, msgspec.json.encode(swap), 0o600)
        _finish(config, say)


@contextmanager
def _only_restore(state_dir: Path) -> Iterator[None]:
    with opened(state_dir) as folder:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another restore is running in {state_dir}") from None
        yield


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


def _finish(config: Config, say: Callable[[str], None]) -> None:
    """Carry out a committed restore. It can be repeated from any point."""
    state_dir = config.settings.state_dir
    work = state_dir / RESTORING
    swap = msgspec.json.decode((work / SWAP).read_bytes(), type=Swap)
    for path in swap.paths:
        if (work / UNPACKED / path).exists():
            # SQLite would apply the old store's write-ahead log to the new store.
            for old in (f"{path}-wal", f"{path}-shm", path) if path == STORE else (path,):
                if os.path.lexists(state_dir / old):
                    _move(old, state_dir, state_dir / swap.aside)
            _move(path, work / UNPACKED, state_dir)
    os.sync()
    with closing(AuditLog(state_dir, config.settings.audit, b"")) as log:
        log.event("restored", backup=swap.backup)
    remove_tree(work)
    say(f"Restored the backup of {swap.backup}.")
    if (state_dir / swap.aside).exists():
        say(f"What it replaced is in {state_dir / swap.aside}; remove that when all works.")


def _move(path: str, source: Path, target: Path) -> None:
    for parent in reversed(Path(path).parents):
        (target / parent).mkdir(mode=0o700, exist_ok=True)
    if stat.S_ISDIR((source / path).lstat().st_mode):
        (source / path).chmod(0o700)  # A child can make its home read-only, and so unmovable.
    (source / path).rename(target / path)


@dataclass
class Draft:
    """An unpacked backup, while it is brought up to date. `plan` says what restoring it does."""

    config: Config
    started: float  # When the backup was made.
    plan: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._present = self.config.settings.state_dir
        self._new = self._present / RESTORING / UNPACKED
        self._is_node = self.config.settings.store is not None
        self._when = format_time(self.started)
        self._continues = carry.log_continues(self._present, self._new)
        self._logs = carry.logs_since(self.started, self._present, self._new, self._continues)

    def prepare(self) -> Swap:
        self._require_fit()
        self.plan.append(f"The backup of {self._when} goes into {self._present}.")
        acts = [act for log in self._logs for act in replay.read_acts(*log)]
        checks = self._prepare_node(acts) if self._is_node else self._prepare_store(acts)
        homes = self._paths(f"{HOMES}/*/*")
        self._tell(f"Homes that go back to that time: {len(homes)}. Any others stay as they are.")
        paths = [*self._paths(STORE), *self._prepare_log(), *self._prepare_keys(), *homes]
        self._require_one_disk(paths)
        if checks:
            self.plan.append("Only administrators will be admitted at first. As one of them:")
            for check in (*checks, "then run `mtlsgw confirm`"):
                self._tell(check)
        return Swap(
            1, self._when, f"replaced-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}", paths
        )

    def _require_fit(self) -> None:
        require_known_formats(self._new)
        if self._is_node and (self._new / STORE).exists():
            raise UserError(
                "this is a single gateway's backup, but `store` is set; restore it without that"
                " setting, then run `mtlsgw store migrate`"
            )
        if not (self._is_node or (self._new / STORE).exists()):
            raise UserError(
                "this backup is of a fleet's node, and holds no store; set `store` as it was there"
            )
        if self._paths(LOG_FILES) and not carry.log_continues(self._new, self._new):
            raise UserError("the backup's audit log or its key is damaged; restore another backup")

    def _prepare_store(self, acts: list[replay.Act]) -> list[str]:
        """Return what an administrator must check before everyone is admitted."""
        if is_store_empty(self._new):
            raise UserError("the backup's store is empty; restore an older backup")
        with closing(Store.open(self._new)) as store:
            return store.transact_here(lambda records: self._update(records, acts))

    def _update(self, records: Transaction, acts: list[replay.Act]) -> list[str]:
        if not carry.is_sound(records):
            raise UserError("the backup's store is damaged; restore another backup")
        before = blocks.read_blocks(records)
        replay.replay_blocks(records, acts)  # First, so that a later, narrower block stays so.
        # Used keys are stored under the master key, so those under another are of no use.
        keys = master_path(self._present), master_path(self._new)
        is_newer = self._continues and not (keys[0].exists() and _differ(*keys))
        whole = carry.carry_store(records, self._present, is_newer) and is_newer
        after = blocks.read_blocks(records)
        self._tell("Secrets and logins go back to that time, but for logouts and withdrawn grants.")
        self._list("Blocked since, and kept", [t for t in after if after[t] != before.get(t)])
        self._list("Unblocked since", [target for target in before if target not in after])
        for name, at in self._forget(broker.forgotten(records), acts).items():
            broker.forget(records, name, at)
        for act in acts:
            if act.decision.method == replay.LOGOUT:
                broker.forget_login(records, act.decision.identity, act.decision.tool)
        if whole:
            self._tell("The newest CRLs, used idempotency keys and approvals are kept.")
        else:
            self._tell("No store that went on from this backup can be read in full.")
            encrypted = EncryptedRecords(Keys.load(self._new))
            for log in self._logs:
                restore_executions(records, encrypted, self.config.settings, read_executions(*log))
            restored.require_confirmation(records, self._checks())
        unconfirmed = restored.read(records)
        return unconfirmed.checks if unconfirmed else []

    def _checks(self) -> list[str]:
        since = f"since {self._when}"
        return [
            "publish the newest CRL with `mtlsgw publish CA_DIR`",
            *(() if self._continues else [f"repeat each `block` and `forget` {since}"]),
            f"repeat each change to secrets and their grants {since}",
            f"make sure that no client retries a call made {since}, which may run twice",
        ]

    def _prepare_node(self, acts: list[replay.Act]) -> list[str]:
        self._tell(
            "This is a node of a fleet. Its store is in PostgreSQL, which this leaves as it is;"
            " to restore that, use PostgreSQL's own tools."
        )
        forgotten: dict[str, float] = {}
        try:
            with closing(connect_store(self.config)) as store:
                forgotten = store.transact_here(broker.forgotten)
        except (UserError, Refused):
            self._tell(f"That store cannot be read, so repeat each `forget` since {self._when}.")
        self._forget(forgotten, acts)
        return []

    def _forget(self, stored: dict[str, float], acts: list[replay.Act]) -> dict[str, float]:
        """Remove the homes of names that were forgotten since. Return when each was."""
        names = {a.decision.tool: a.time for a in acts if a.decision.method == replay.FORGET}
        names |= {name: at for name, at in stored.items() if at >= self.started}
        for name in names:
            remove_homes(self._new, name)
        self._list("Forgotten since, so their homes and tokens are left out", list(names))
        return names

    def _prepare_log(self) -> list[str]:
        if self._continues:
            self._tell("The audit log keeps its newer records.")
            carry.reduce_log_to_repairs(self._present, self._new)
            others = self._paths("audit/*.bin") + self._paths("audit/configs/*")
            missing = [path for path in others if not (self._present / path).exists()]
            return self._paths(LOG_FILES) + missing
        if self._is_node or not self._paths("audit"):
            # The fleet's store may hold later records of the backup's chain, so it cannot go on.
            self._tell("The backup's audit log is not restored.")
            if any(self._present.glob(LOG_FILES)):
                key_path(self._new).unlink(missing_ok=True)
            return []
        self._tell("The audit log goes back to that time: none here goes on from the backup's.")
        return ["audit"]

    def _prepare_keys(self) -> list[str]:
        """The two keys belong with the store and the log. Other files there may be newer."""
        keys = master_path(self._new), key_path(self._new)
        return [
            path
            for path in self._paths("keys/*")
            if not (self._present / path).exists()
            or (self._new / path in keys and _differ(self._present / path, self._new / path))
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


def _differ(one: Path, other: Path) -> bool:
    return not (other.exists() and filecmp.cmp(one, other, shallow=False))
