"""The audit log as the gateway uses it: no record, no call."""

import fcntl
import logging
import os
import shutil
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from mtlsgw.audit import appender, records
from mtlsgw.audit.appender import Appender, log_files, recover
from mtlsgw.audit.format import (
    CONFIGS,
    END,
    Head,
    audit_folder,
    create_key,
    key_path,
    read_private_key,
    stamp,
)
from mtlsgw.audit.records import AuditEntry
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.ratelimit import FixedWindow
from mtlsgw.settings.model import Audit, Config
from pki.errors import UserError
from pki.files import replace_file

# Records of what has already happened, waiting in memory until the disk has room.

MOST_BYTES = 8 * 2**20


class Backlog:
    def __init__(self) -> None:
        self._waiting: deque[bytes] = deque()
        self._size = 0
        self._lost = 0

    def add(self, record: bytes) -> None:
        record = records.delayed(record, stamp(time.time()))
        if self._size + len(record) > MOST_BYTES:
            self.count_loss()
        else:
            self._waiting.append(record)
            self._size += len(record)

    def count_loss(self) -> None:
        self._lost += 1

    def drain(self, append: Callable[[bytes], None]) -> None:
        while self._waiting:
            append(self._waiting[0])
            self._size -= len(self._waiting.popleft())
        if self._lost:
            append(records.event("records_lost", {"records": self._lost}))
            self._lost = 0


# For each identity. Further ones are only counted, so that a flood cannot fill the disk.
REFUSALS_PER_SECOND = 10


# The audit log as the gateway uses it: no record, no call.

if TYPE_CHECKING:
    from mtlsgw.audit.shipping import Shipper

log = logging.getLogger(__name__)

TICK = 0.5  # Leaves half of the promised second to the disk.
# In ticks.
COUNT_EVERY = 2
SIGN_EVERY = 10
ANNOUNCE_EVERY = 120
PRUNE_EVERY = 120

CLOCK_STEP = 2  # Seconds. Through a smaller step back, records' times just stand still.
FILES_PER_KEEP = 10  # So that a quiet log, too, is pruned soon after `audit.keep`.


class AuditLog:
    """For the event loop's thread alone. Readers in other threads open the files themselves."""

    def __init__(self, state_dir: Path, settings: Audit, digest_key: bytes) -> None:
        self.settings = settings
        self.config_digest = ""
        self.folder = audit_folder(state_dir)
        self._digest_key = digest_key
        self._refusal_limit = FixedWindow(REFUSALS_PER_SECOND, 1)
        # Refusals past that limit, by reason. Unauthenticated peers count together, under None.
        self._unrecorded: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
        self._backlog = Backlog()
        self._configs: dict[str, bytes] = {}  # Not yet archived.
        self._failure: str | None = None
        self._sync_failed = self._misplaced = self._closed = False
        self._syncing = trio.Lock()  # Also keeps the file from changing under a sync.
        self.synced = self._announced = 0
        self.shipper: Shipper | None = None  # In a fleet.
        self._open(state_dir)

    @property
    def healthy(self) -> bool:
        return self._failure is None

    @property
    def head(self) -> Head:
        return self._file.head

    def free_bytes(self) -> int:
        try:
            return shutil.disk_usage(self.folder).free
        except OSError:
            return 0

    def allowed(self, entry: AuditEntry) -> None:
        try:
            self._append(records.allowance(entry, self.config_digest, self._digest_key))
        except (OSError, *records.UNWRITABLE) as error:
            raise _unavailable(error) from None
        entry.seq = self._file.tip.seq
        self._file.tip.totals.allowed += 1

    def refused(self, entry: AuditEntry, refusal: Refused) -> None:
        name = entry.caller.name if entry.caller else None
        if self._refusal_limit.allow(name):
            with suppress(OSError, *records.UNWRITABLE):
                self._append(records.refusal(entry, self.config_digest, self._digest_key, refusal))
                self._file.tip.totals.refused += 1
                return
        self._unrecorded[name][refusal.reason.value] += 1

    def finished(
        self, entry: AuditEntry, outcome: str, seconds: float, reason: Reason | None = None
    ) -> None:
        self._append_or_keep(records.result, entry, outcome, seconds, reason)

    def event(self, name: str, /, **fields: Any) -> None:
        self._append_or_keep(records.event, name, fields)

    def archive_config(self, config: Config) -> None:
        """Never raises: a configuration that finds no room is archived when there is some."""
        self._configs[config.digest] = config.whole
        with self._watching():
            self._archive()

    async def sync(self) -> None:
        wanted = self._file.tip.seq
        async with self._syncing:
            if self.synced < wanted or self._sync_failed:  # Else one sync has served many.
                try:
                    await self._sync()
                except OSError as error:
                    self._fail(error)
                    raise _unavailable(error) from None

    def warnings(self) -> list[str]:
        why = self.shipper and self.shipper.last_error
        return [f"{self.unshipped} audit records wait to be shipped: {why}"] if why else []

    @property
    def unshipped(self) -> int:
        return self._file.tip.seq - self.shipper.shipped if self.shipper else 0

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            if self.shipper:
                tasks.start_soon(self.shipper.run)
            await self._keep_up()
            tasks.cancel_scope.cancel()

    async def _keep_up(self) -> None:
        ticks = 0
        while True:
            await trio.sleep(TICK)
            if self._closed:
                return
            await self.maintain(ticks)
            ticks += 1

    async def maintain(self, ticks: int = 0) -> None:
        """One round of upkeep; at tick 0 all of it. No step waits on another's success."""
        with self._watching():
            self._catch_up()
            if ticks % COUNT_EVERY == 0:
                self._count_refusals()
            if ticks % SIGN_EVERY == 0 and self._file.tip.unsigned:
                self._file.checkpoint()
        signed = None if self._file.tip.unsigned else self.head
        with suppress(Refused):
            await self.sync()
            if signed and ticks % ANNOUNCE_EVERY == 0:
                self._announce(signed)
        seldom = ticks % PRUNE_EVERY == 0
        for chore in (self._rotate_if_due, self._prune) if seldom else (self._rotate_if_due,):
            try:
                await chore()
            except (OSError, Refused) as error:
                if seldom:
                    log.error("cannot rotate or prune the audit log in %s: %s", self.folder, error)

    def close(self) -> None:
        if self._closed:
            return
        with self._watching():
            self._catch_up()
            self._count_refusals()
            self._file.checkpoint(closed=True)
            self._file.sync()
            self.synced = self._file.tip.seq
            self._announce(self.head)
        self._closed, self._failure = True, "the audit log is closed"
        self._held.close()

    def _open(self, state_dir: Path) -> None:
        with ExitStack() as held:
            try:
                state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.folder.mkdir(mode=0o700, exist_ok=True)
                held.enter_context(sole_writer(self.folder))
                key = _signing_key(state_dir)
                tip, report = recover(self.folder, key.public_key())
                self._file = Appender(self.folder, key, tip)
            except OSError as error:
                raise UserError(f"cannot open the audit log in {self.folder}: {error}") from None
            held.callback(self._file.close)
            self._held = held.pop_all()
        self.public_key: Ed25519PublicKey = key.public_key()
        if report:
            log.warning("the audit log was not closed; it goes on from its last whole record")
            self.event("audit_recovered", **report)

    def _append(self, record: bytes) -> None:
        try:
            if self._failure is not None:
                self._catch_up()
            self._file.append(record)
        except OSError as error:
            self._fail(error)
            raise

    def _append_or_keep(self, make: Callable[..., bytes], *facts: Any) -> None:
        try:
            record = make(*facts)
        except records.UNWRITABLE as error:
            log.error("an audit record cannot be written as JSON: %s", error)
            self._backlog.count_loss()
            return
        try:
            self._append(record)
        except OSError:
            self._backlog.add(record)

    def _catch_up(self) -> None:
        """Write all that waits, or raise OSError. No new record may overtake it."""
        if self._closed or self._sync_failed or self._misplaced:
            raise OSError(self._failure)
        if self._failure is not None:
            self._file.prove_room()
        self._archive()
        self._backlog.drain(self._file.append)
        if self._failure is not None:
            self._file.append(records.event("audit_resumed", {"after": self._failure}))
            self._failure = None
            log.warning("the audit log can be written again; calls resume")

    def _count_refusals(self) -> None:
        for name, reasons in list(self._unrecorded.items()):
            self._append(records.counted_refusals(name, dict(reasons), self.config_digest))
            self._file.tip.totals.refused += sum(reasons.values())
            del self._unrecorded[name]

    def _archive(self) -> None:
        for digest, source in list(self._configs.items()):
            path = self.folder / CONFIGS / f"{digest}.yaml"
            if not path.exists():
                path.parent.mkdir(mode=0o700, exist_ok=True)
                replace_file(path, source, 0o600)
            del self._configs[digest]

    async def _sync(self) -> None:
        if self._closed:
            raise OSError(self._failure)
        reached = self._file.tip.seq
        try:
            await trio.to_thread.run_sync(self._file.sync)
        except OSError:
            self._sync_failed = True
            raise
        self.synced, self._sync_failed = reached, False

    def _announce(self, head: Head) -> None:
        if head.seq > self._announced:
            self._announced = head.seq
            log.info("audit head %s", head)

    async def _rotate_if_due(self) -> None:
        file, keep, now = self._file, self.settings.keep, time.time()
        moved, behind = not file.is_in_place(), file.tip.time - now
        aged = keep is not None and file.begun < stamp(max(now - keep / FILES_PER_KEEP, 0))
        due = (aged or file.size >= self.settings.rotate) and file.tip.seq > file.first_seq
        if not (due or moved or behind > CLOCK_STEP):
            return
        if moved:  # A record in a file that nobody can find is no record.
            self._misplaced = True
            self._fail(OSError("another program moved or changed its file"))
        async with self._syncing:
            file.rotate()
            self._misplaced = False
        if moved:
            self.event("audit_file_changed")
        if behind > CLOCK_STEP:
            self.event("clock_stepped_back", seconds=round(behind, 3))

    async def _prune(self) -> None:
        if self.settings.keep is None:
            return
        cutoff = stamp(max(time.time() - self.settings.keep, 0))
        shipped = self.shipper.shipped if self.shipper else END
        first = await trio.to_thread.run_sync(
            appender.first_to_keep, self.folder, self._file.first_seq, cutoff, shipped
        )
        if first is None:
            return
        tip = self._file.tip
        tip.kept_from = max(tip.kept_from, first)
        # Signed before the files go, unless only their going can make the room for it.
        with suppress(OSError):
            self._file.checkpoint()
        await self.sync()
        await trio.to_thread.run_sync(appender.remove_before, self.folder, first)
        self.event("audit_pruned", kept_from=first)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        if self._failure is None:
            self._failure = error.strerror or str(error)
            log.error("calls are refused: cannot write the audit log in %s: %s", self.folder, error)


def _unavailable(error: BaseException) -> Refused:
    message = "The gateway cannot record this call, so it did not run it. Try again later."
    return Refused(Reason.AUDIT_UNAVAILABLE, message, detail=str(error))


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    # The folder itself is locked, so there is no lock file for anyone to tidy away.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another gateway is writing the audit log in {folder}; "
                "stop it, or give this one its own state_dir"
            ) from None
        yield
    finally:
        os.close(descriptor)


def _signing_key(state_dir: Path) -> Ed25519PrivateKey:
    path, folder = key_path(state_dir), audit_folder(state_dir)
    if not path.exists():
        if log_files(folder):
            raise UserError(
                f"{path}, which signs the audit log, is missing; restore it, "
                f"or move {folder} away to begin a new chain"
            )
        create_key(path)
    return read_private_key(path)
