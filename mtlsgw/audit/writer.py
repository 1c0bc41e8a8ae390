"""The audit log as the gateway writes it. A call that cannot be recorded does not run.

Records are written at once, on the event loop, so they survive a kill of the process. A background
task syncs them to disk within a second, and `AuditLog.sync` does so on demand. The same task
writes checkpoints, and rotates and prunes files.

When the disk fails, what happens depends on the record:

- An allowed decision raises Refused, so its call is not sent.
- A refusal is counted, and the count is written later.
- A result or an event has already happened, so it waits in memory, in the `Backlog`.

The log then stays unhealthy until the disk has free space again. The backlog is written first, then
an `audit_resumed` event, and only then any new record.

The exception is an urgent request, by which an administrator stops someone. Part of the file's
reserve is kept for its two records, so they are written even on a full disk, ahead of the backlog.
"""

import fcntl
import logging
import shutil
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from mtlsgw.audit import format, records
from mtlsgw.audit.appender import Appender, first_to_keep, log_files, recover, remove_before
from mtlsgw.audit.format import END, Head, audit_folder, stamp
from mtlsgw.audit.records import AuditEntry
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.ratelimit import FixedWindow
from mtlsgw.reserve import RESERVE_BYTES
from mtlsgw.settings.model import Audit, Config
from pki.errors import UserError
from pki.files import opened, replace_file

log = logging.getLogger(__name__)

TICK = 0.5  # Seconds. A record is synced within one second, and the disk gets half of that.
# Intervals in ticks: to write counted refusals, to sign, to log the head, and to prune.
COUNT_EVERY = 2
SIGN_EVERY = 10
LOG_HEAD_EVERY = 120
PRUNE_EVERY = 120

# Seconds. If the clock steps back by less, records' times stand still until it catches up.
CLOCK_STEP = 2
# Files also rotate by age, so that a quiet log is pruned soon after `audit.keep`.
FILES_PER_KEEP = 10

# For each identity. Further ones are only counted, so that a flood cannot fill the disk.
REFUSALS_PER_SECOND = 10

MAX_BACKLOG_BYTES = 8 * 2**20


class LogShipper(Protocol):
    """What the log needs to know of `shipping.Shipper`, which only a fleet loads."""

    shipped: int
    last_error: str | None

    async def run(self) -> None: ...


class AuditLog:
    """The open audit log of one gateway. Raises UserError if it cannot be opened.

    Use it only from the event loop's thread. Readers in other threads open the files themselves.
    """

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
        self._failure: str | None = None  # Why the log cannot be written, if it cannot.
        self._sync_failed = self._file_moved = self._closed = False
        self._syncing = trio.Lock()  # Also keeps the file from changing under a sync.
        # The last record that is known to be on disk, and the last head that was logged.
        self.synced = self._logged_head = 0
        self.shipper: LogShipper | None = None  # In a fleet, set this before `run`.
        self._open(state_dir)

    @property
    def healthy(self) -> bool:
        return self._failure is None

    @property
    def head(self) -> Head:
        return self._file.head

    @property
    def current_from(self) -> int:
        """The first record of the file that is being written."""
        return self._file.first_seq

    @property
    def kept_from(self) -> int:
        """The first record that has not been pruned."""
        return self._file.tip.kept_from

    def free_bytes(self) -> int:
        try:
            return shutil.disk_usage(self.folder).free
        except OSError:
            return 0

    def allowed(self, entry: AuditEntry, urgent: bool = False) -> None:
        """Record that a request is allowed, and set `entry.seq`. Raises Refused if it cannot."""
        try:
            record = records.allowed_decision(entry, self.config_digest, self._digest_key)
            self._append(record, urgent)
        except (OSError, *records.ENCODING_ERRORS) as error:
            raise _unavailable(error) from None
        entry.seq = self._file.tip.seq
        self._file.tip.totals.allowed += 1

    def refused(self, entry: AuditEntry, refusal: Refused) -> None:
        """Record a refusal. Past the rate limit, or if the disk fails, it is only counted."""
        name = entry.caller.name if entry.caller else None
        if self._refusal_limit.allow(name):
            with suppress(OSError, *records.ENCODING_ERRORS):
                self._append(
                    records.refused_decision(entry, self.config_digest, self._digest_key, refusal)
                )
                self._file.tip.totals.refused += 1
                return
        self._unrecorded[name][refusal.reason.value] += 1

    def finished(
        self,
        entry: AuditEntry,
        outcome: str,
        seconds: float,
        reason: Reason | None = None,
        urgent: bool = False,
    ) -> None:
        """Record the result of an allowed request. Never raises."""
        self._append_or_queue(records.result, entry, outcome, seconds, reason, urgent=urgent)

    def event(self, name: str, /, **fields: Any) -> None:
        """Record something that is not a request, such as a reload. Never raises."""
        self._append_or_queue(records.event, name, fields)

    def archive_config(self, config: Config) -> None:
        """Save a copy of a configuration under its digest: now, or once the disk works again."""
        self._configs[config.digest] = config.whole
        with self._catching_disk_errors():
            self._archive()

    async def sync(self) -> None:
        """Wait until all records so far are on disk. Raises Refused if the sync fails."""
        wanted = self._file.tip.seq
        async with self._syncing:
            if self.synced < wanted or self._sync_failed:  # Else another task's sync covered ours.
                try:
                    await self._sync()
                except OSError as error:
                    self._fail(error)
                    raise _unavailable(error) from None

    def warnings(self) -> list[str]:
        found = []
        if why := self.shipper and self.shipper.last_error:
            found.append(f"{self.unshipped} audit records wait to be shipped: {why}")
        if self.healthy and self.free_bytes() < RESERVE_BYTES:
            found.append(
                f"the disk of {self.folder} is full, and calls will be refused once the audit log"
                " has used up its reserve; free some space"
            )
        return found

    @property
    def unshipped(self) -> int:
        return self._file.tip.seq - self.shipper.shipped if self.shipper else 0

    async def run(self) -> None:
        """Maintain the log, and in a fleet ship it, until it is closed."""
        async with trio.open_nursery() as tasks:
            if self.shipper:
                tasks.start_soon(self.shipper.run)
            for ticks in count():
                await trio.sleep(TICK)
                if self._closed:
                    break
                await self.maintain(ticks)
            tasks.cancel_scope.cancel()

    async def maintain(self, ticks: int = 0) -> None:
        """Do the maintenance that is due at this tick; at tick 0, all of it.

        Writing, syncing, rotating and pruning are each tried even if the step before failed. On a
        full disk, only pruning may free the space that the others need.
        """
        with self._catching_disk_errors():
            self._write_pending()
            if ticks % COUNT_EVERY == 0:
                self._write_counted_refusals()
            if ticks % SIGN_EVERY == 0 and self._file.tip.unsigned:
                self._file.checkpoint()
        signed = None if self._file.tip.unsigned else self.head
        with suppress(Refused):
            await self.sync()
            if signed and ticks % LOG_HEAD_EVERY == 0:
                self._log_head(signed)
        pruning = ticks % PRUNE_EVERY == 0
        for step in (self._rotate_if_due, self._prune) if pruning else (self._rotate_if_due,):
            try:
                await step()
            except (OSError, Refused) as error:
                if pruning:
                    log.error("cannot rotate or prune the audit log in %s: %s", self.folder, error)

    def close(self) -> None:
        """Write what is pending and a last checkpoint. From then on, calls are refused."""
        if self._closed:
            return
        with self._catching_disk_errors():
            self._write_pending()
            self._write_counted_refusals()
            self._file.checkpoint(closed=True)
            self._file.sync()
            self.synced = self._file.tip.seq
            self._log_head(self.head)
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

    def _append(self, record: bytes, urgent: bool = False) -> None:
        try:
            if urgent:
                self._require_usable_file()
            elif self._failure is not None:
                self._write_pending()
            self._file.append(record, urgent)
        except OSError as error:
            self._fail(error)
            raise

    def _append_or_queue(
        self, make: Callable[..., bytes], *facts: Any, urgent: bool = False
    ) -> None:
        try:
            record = make(*facts)
        except records.ENCODING_ERRORS as error:
            log.error("an audit record cannot be written as JSON: %s", error)
            self._backlog.lost += 1
            return
        try:
            self._append(record, urgent)
        except OSError:
            self._backlog.add(record)

    def _require_usable_file(self) -> None:
        if self._closed or self._sync_failed or self._file_moved:
            raise OSError(self._failure)

    def _write_pending(self) -> None:
        """Write all that is pending and end a failure, or raise OSError.

        New records are written only after this succeeds, so the log keeps its order.
        """
        self._require_usable_file()
        if self._failure is not None:
            self._file.require_free_space()
        self._archive()
        self._backlog.drain(self._file.append)
        if self._failure is not None:
            self._file.append(records.event("audit_resumed", {"after": self._failure}))
            self._failure = None
            log.warning("the audit log can be written again; calls resume")

    def _write_counted_refusals(self) -> None:
        for name, reasons in list(self._unrecorded.items()):
            self._append(records.counted_refusals(name, dict(reasons), self.config_digest))
            self._file.tip.totals.refused += sum(reasons.values())
            del self._unrecorded[name]

    def _archive(self) -> None:
        for digest, source in list(self._configs.items()):
            path = self.folder / format.CONFIGS / f"{digest}.yaml"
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

    def _log_head(self, head: Head) -> None:
        """Put the head in the gateway's own log, where it can later show a cut-off end."""
        if head.seq > self._logged_head:
            self._logged_head = head.seq
            log.info("audit head %s", head)

    async def _rotate_if_due(self) -> None:
        """Begin a new file if this one is large, old or moved, or if the clock has stepped back."""
        file, keep, now = self._file, self.settings.keep, time.time()
        moved, behind = not file.is_in_place(), file.tip.time - now
        aged = keep is not None and file.begun < stamp(max(now - keep / FILES_PER_KEEP, 0))
        due = (aged or file.size >= self.settings.rotate) and file.tip.seq > file.first_seq
        if not (due or moved or behind > CLOCK_STEP):
            return
        if moved:  # Records written there could not be found, so refuse calls until we rotate.
            self._file_moved = True
            self._fail(OSError("another program moved or changed its file"))
        async with self._syncing:
            file.rotate()
            self._file_moved = False
        if moved:
            self.event("audit_file_changed")
        if behind > CLOCK_STEP:
            self.event("clock_stepped_back", seconds=round(behind, 3))

    async def _prune(self) -> None:
        if self.settings.keep is None:
            return
        cutoff = stamp(max(time.time() - self.settings.keep, 0))
        shipped = self.shipper.shipped if self.shipper else END
        current = self._file.first_seq
        first = await trio.to_thread.run_sync(first_to_keep, self.folder, current, cutoff, shipped)
        if first is None:
            return
        tip = self._file.tip
        tip.kept_from = max(tip.kept_from, first)
        # Sign the new `kept_from` before the files go, so that `verify` does not miss them. On a
        # full disk this fails, and the files are removed anyway to make space.
        with suppress(OSError):
            self._file.checkpoint()
        await self.sync()
        await trio.to_thread.run_sync(remove_before, self.folder, first)
        self.event("audit_pruned", kept_from=first)

    @contextmanager
    def _catching_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        if self._failure is None:
            self._failure = error.strerror or str(error)
            log.error("calls are refused: cannot write the audit log in %s: %s", self.folder, error)


class Backlog:
    """Results and events that wait in memory until the disk works again.

    Those that do not fit are counted, and reported in a `records_lost` event.
    """

    def __init__(self) -> None:
        self._waiting: deque[bytes] = deque()
        self._size = 0
        self.lost = 0

    def add(self, record: bytes) -> None:
        record = records.delayed(record, stamp(time.time()))
        if self._size + len(record) > MAX_BACKLOG_BYTES:
            self.lost += 1
        else:
            self._waiting.append(record)
            self._size += len(record)

    def drain(self, append: Callable[[bytes], None]) -> None:
        """Pass each record to `append`, oldest first. If that raises, the record is kept."""
        while self._waiting:
            append(self._waiting[0])
            self._size -= len(self._waiting.popleft())
        if self.lost:
            append(records.event("records_lost", {"records": self.lost}))
            self.lost = 0


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold the lock that lets one process write the log. Raises UserError if it is taken."""
    # The folder itself is locked, because someone might delete a lock file.
    with opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another gateway is writing the audit log in {folder}; "
                "stop it, or give this one its own state_dir"
            ) from None
        yield


def _signing_key(state_dir: Path) -> Ed25519PrivateKey:
    """Load the key. It is created only if there is no log yet."""
    path, folder = format.key_path(state_dir), audit_folder(state_dir)
    if not path.exists():
        if log_files(folder):
            raise UserError(
                f"{path}, which signs the audit log, is missing; restore it, "
                f"or move {folder} away to begin a new chain"
            )
        format.create_key(path)
    return format.read_private_key(path)


def _unavailable(error: BaseException) -> Refused:
    message = "The gateway cannot record this call, so it did not run it. Try again later."
    return Refused(Reason.AUDIT_UNAVAILABLE, message, detail=str(error))
