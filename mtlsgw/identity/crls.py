"""Keeping the newest valid CRL of each CA in force.

CRLs come from the files and URLs in `trust.crl`, from `mtlsgw publish`, and from other gateways
through the store. `Crls` follows these sources, `crl_reader` verifies what they hold, and
`CurrentCrls` keeps the newest. `trust` checks certificates against them.

The guarantees:

- Only a newer CRL replaces the one in force. An old, damaged or forged one is reported and ignored,
  so it cannot undo a revocation. The store keeps the newest across restarts.
- A change to a file applies to the very next request. Each request compares the files' metadata
  (`Crls.is_behind`), and waits until a changed file has been read (`Crls.catch_up`).
- If a CRL's file can no longer be read, the CRL counts as missing (`Crls.check_present`). A URL
  that fails is only reported, and its last CRL stays in force until it expires.
- A new CRL is in force even if the store is down or silent. No request waits for it to be saved.
"""

import hashlib
import math
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import urlsplit

import trio
from cryptography import x509

from mtlsgw.identity.crl_reader import MAX_BYTES, ParsedCrls, read_crls
from mtlsgw.identity.crl_store import HEADERS, PUBLISHED, reconcile
from mtlsgw.identity.download import download
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.store import Store
from pki.chains import holder_id, title
from pki.errors import UserError
from pki.files import file_stamp
from pki.revocation import CLOCK_SKEW_SECONDS, REPLACE_CRL, Revocations
from pki.verify import format_time

FETCH_SECONDS = 120

FIRST_FETCH_SECONDS = 10  # How long loading a configuration waits for a URL.
FETCH_RETRY_SECONDS = 30  # The longest pause after a failed fetch.

# File times move in ticks of up to 10 ms, so a second write within one tick may not change them.
SETTLE_SECONDS = 0.02


# The sources that `trust.crl` lists.


@dataclass
class SourceStatus:
    """The outcome of the last attempt to read a source."""

    unreadable: str | None = None  # Why it could not be read at all.
    problems: list[str] = field(default_factory=list)
    digests: set[bytes] = field(default_factory=set)  # Of its CRLs that were accepted.
    retry_at: float = math.inf  # When a CRL that is dated in the future becomes acceptable.


class CrlFile:
    """A file in `trust.crl`."""

    def __init__(self, path: str) -> None:
        self.name = path
        self.status: SourceStatus | None = None
        self.seen: tuple[int, ...] | None = None  # The file's stamp when it was last read.

    def open(self) -> IO[bytes]:
        """Open the file. This blocks.

        If the file has only just changed, wait a moment first. Any write that the reader then
        misses comes late enough to change the stamp.
        """
        status = os.stat(self.name)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a file")
        if abs(time.time() - status.st_ctime) < SETTLE_SECONDS:
            time.sleep(SETTLE_SECONDS)
        return open(self.name, "rb")


class CrlUrl:
    """A URL in `trust.crl`."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:  # Reading the port checks its range.
                raise ValueError("it has no host, or port 0")
        except ValueError as error:
            raise UserError(f"trust.crl: a URL is malformed ({error}); correct it") from None
        # A password or a signed query stays out of logs and the store.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.status: SourceStatus | None = None
        self.etag: bytes | None = None
        self.full = url  # Only for fetching.


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


# The CRLs in force, and their copy in the store.


class CurrentCrls:
    """The newest valid CRL of each CA, by `holder_id`, in memory and in the store.

    A CRL is never replaced by an older one. `changed` is called whenever one is put in force.
    """

    def __init__(self, store: Store, issuers: Iterable[str], changed: Callable[[], None]) -> None:
        self.newest: dict[str, Revocations] = {}
        self.origins: dict[str, str] = {}  # Where each came from: a path, a URL or PUBLISHED.
        self.lost: set[str] = set()  # The issuers whose newest CRL is damaged in the store.
        self.store_changed = trio.Event()
        self._store = store
        self._issuers = frozenset(issuers)
        self._changed = changed
        self._updating, self._syncing = trio.Lock(), trio.Lock()
        self._updates = self._saved_updates = 0

    @property
    def unsaved(self) -> bool:
        return self._saved_updates < self._updates

    def inherit(self, previous: "CurrentCrls") -> None:
        """Take over the CRLs from before a reload, for the CAs that are still trusted."""
        for issuer in self._issuers & previous.newest.keys():
            self._keep(previous.newest[issuer], previous.origins[issuer])

    async def update(self, crl: Revocations, origin: str) -> bool:
        """Put `crl` in force unless it is older. Return whether it is in force.

        It is not in the store until the next `sync`.
        """
        if await self._adopt(crl, origin):
            self._updates += 1
        return self.newest[crl.issuer].digest == crl.digest

    async def sync(self) -> None:
        """Save what is newer here, and take what is newer in the store."""
        async with self._syncing:
            next_change, updates = self._store.next_change(HEADERS), self._updates
            ours = {issuer: (crl, self.origins[issuer]) for issuer, crl in self.newest.items()}

            newer, lost = await self._store.transact(
                lambda records: reconcile(records, self._issuers, ours, self.lost), lock=HEADERS
            )
            if lost != self.lost:
                self.lost = lost
                self._changed()
            for taken in newer:
                await self._adopt(*taken)
            self.store_changed, self._saved_updates = next_change, updates

    async def _adopt(self, crl: Revocations, origin: str) -> bool:
        """Return whether that has changed anything."""
        async with self._updating:
            held = self.newest.get(crl.issuer)
            if held and held.digest == crl.digest:
                # Publishing the same CRL changes its origin, so that its file is no longer needed.
                if origin != PUBLISHED or self.origins[crl.issuer] == PUBLISHED:
                    return False
            elif held and not await trio.to_thread.run_sync(crl.supersedes, held):
                return False
            self._keep(crl, origin)
            return True

    def _keep(self, crl: Revocations, origin: str) -> None:
        self.newest[crl.issuer], self.origins[crl.issuer] = crl, origin
        self._changed()


# Following the sources.


class Crls:
    """Follows one configuration's CRL sources, and keeps `memory` up to date.

    `changed` is called whenever the CRLs in force or the status of a source change.
    """

    def __init__(
        self,
        locations: Sequence[str],
        authorities: tuple[x509.Certificate, ...],
        store: Store,
        changed: Callable[[], None],
    ) -> None:
        self.current = CurrentCrls(store, map(holder_id, authorities), changed)
        self.files = {location: CrlFile(location) for location in locations if not is_url(location)}
        self.urls = [CrlUrl(location) for location in locations if is_url(location)]
        self.authorities = authorities
        self._changed = changed
        self._catching_up = trio.Lock()
        self._save_failed = False

    async def start(self, previous: "Crls | None") -> None:
        """Load from the store and the files. Wait for the URLs only if a CA lacks a current CRL."""
        if previous:
            self._inherit(previous)
        await self.current.sync()
        await self.catch_up()
        ends = [crl.next_update for crl in self.current.newest.values()]
        if sum(end > time.time() for end in ends) < len(set(map(holder_id, self.authorities))):
            async with trio.open_nursery() as fetches:
                for url in self.urls:
                    fetches.start_soon(self._fetch, url, FIRST_FETCH_SECONDS)
        await self.save()

    def _inherit(self, previous: "Crls") -> None:
        self.current.inherit(previous.current)
        if previous.authorities == self.authorities:  # Other CAs may verify a file differently.
            for path in self.files.keys() & previous.files.keys():
                file, before = self.files[path], previous.files[path]
                file.seen, file.status = before.seen, before.status

    def is_behind(self) -> bool:
        """Whether a file or the store has changed. It is cheap enough for every request."""
        for file in self.files.values():
            if file_stamp(file.name) != file.seen:
                return True
        return self.current.store_changed.is_set()

    async def catch_up(self) -> None:
        """Read the files and the stored CRLs that have changed."""
        # `seen` changes only once the content is in force. Until then, every request waits here.
        async with self._catching_up:
            for file in self.files.values():
                if file_stamp(file.name) != file.seen:
                    await self._read(file)
            if self.current.store_changed.is_set():
                await self.current.sync()

    async def retry(self) -> None:
        """Retry what can succeed with no change to a file: failed reads and early CRLs."""
        now = time.time()
        async with self._catching_up:
            for file in self.files.values():
                if _should_retry(file.status, now):
                    await self._read(file)

    async def poll(self, url: CrlUrl, interval: float) -> None:
        """Fetch a URL every `interval` seconds, for ever, and sooner after a failure."""
        fetched = b""
        while True:
            fetched = await self._fetch(url, FETCH_SECONDS, fetched)
            await trio.sleep(interval if fetched else min(interval, FETCH_RETRY_SECONDS))

    def check_present(self, authority: x509.Certificate) -> None:
        """Refuse if this CA's CRL came from a file that can no longer be read.

        The copy in memory is not enough, because the gateway would miss the next revocation. It is
        fine if another source holds the same CRL.
        """
        issuer = holder_id(authority)
        if issuer in self.current.lost:
            raise Refused(Reason.CRL_MISSING, _lost(authority))
        crl = self.current.newest.get(issuer)
        if not crl or any(crl.digest in status.digests for _, status in self._statuses()):
            return
        for file in self._possible_files(self.current.origins[issuer]):
            if file.status and file.status.unreadable:
                raise Refused(
                    Reason.CRL_MISSING,
                    f"The gateway cannot read its CRL of {title(authority)}; "
                    f"put the file back at `trust.crl`, or run `mtlsgw publish CA_DIR`.",
                    detail=f"{file.name}: {file.status.unreadable}",
                )

    def _possible_files(self, origin: str) -> list[CrlFile]:
        """The files that a CRL of this origin depends on.

        If `trust.crl` no longer lists the origin, any file may be meant to replace it.
        """
        if origin in self.files:
            return [self.files[origin]]
        is_elsewhere = origin == PUBLISHED or any(url.name == origin for url in self.urls)
        return [] if is_elsewhere else [*self.files.values()]

    def problems(self) -> Iterator[str]:
        """Yield warnings for the operator."""
        for name, status in self._statuses():
            if status.unreadable:
                remedy = "correct `trust.crl`, or remove it there and use `mtlsgw publish CA_DIR`"
                yield f"cannot read the CRL at {name}: {status.unreadable}; {remedy}"
            yield from (f"{name}: {problem}" for problem in status.problems)
        yield from (_lost(ca) for ca in self.authorities if holder_id(ca) in self.current.lost)
        if self.current.unsaved and self._save_failed:
            yield "the newest CRL is in force but not yet in the store; `mtlsgw check` tests it"

    def describe_older(self, crl: Revocations) -> str:
        held = self.current.newest[crl.issuer]
        return (
            f"the CRL of {crl.issuer_label} ({_version(crl)}) is older than the one in force "
            f"({_version(held)}), and is ignored; {REPLACE_CRL}"
        )

    def _statuses(self) -> list[tuple[str, SourceStatus]]:
        sources: list[CrlFile | CrlUrl] = [*self.files.values(), *self.urls]
        return [(source.name, source.status) for source in sources if source.status]

    async def _read(self, file: CrlFile) -> None:
        stamp = file_stamp(file.name)
        try:
            with await trio.to_thread.run_sync(file.open) as source:
                await self._apply(file, await read_crls(source, self.authorities))
        except OSError as error:
            self._set_status(file, SourceStatus(unreadable=error.strerror or str(error)))
        file.seen = stamp

    async def _fetch(self, url: CrlUrl, seconds: float, before: bytes = b"") -> bytes:
        """Fetch a URL, and apply its content unless that still has the digest `before`.

        Returns the content's digest, or b"" if the URL could not be read.
        """
        if not before or _should_retry(url.status, time.time()):
            url.etag, before = None, b""
        try:
            if not (fetched := await download(url.full, MAX_BYTES, seconds, etag=url.etag)):
                return before
            body, url.etag = fetched
            digest = (await trio.to_thread.run_sync(hashlib.sha256, body.getvalue())).digest()
            if digest != before:
                await self._apply(url, await read_crls(body, self.authorities))
        except OSError as error:
            self._set_status(url, SourceStatus(unreadable=str(error)))
            return b""
        return digest

    async def _apply(self, source: CrlFile | CrlUrl, result: ParsedCrls) -> None:
        """Put a source's verified CRLs in force, and record its status."""
        status = SourceStatus(problems=result.problems)
        for crl in result.verified:
            try:
                crl.check_date(time.time())
            except UserError as error:
                status.problems.append(str(error))
                status.retry_at = min(status.retry_at, crl.this_update - CLOCK_SKEW_SECONDS)
                continue
            if await self.current.update(crl, source.name):
                status.digests.add(crl.digest)
            # If CRLs arrive by `publish`, the file is expected to be older when it is first read.
            elif source.status or self.current.origins[crl.issuer] != PUBLISHED:
                status.problems.append(self.describe_older(crl))
        self._set_status(source, status)

    def _set_status(self, source: CrlFile | CrlUrl, status: SourceStatus) -> None:
        if status != source.status:
            source.status = status
            self._changed()

    async def save(self) -> None:
        """Save new CRLs. If the store is down they stay in force, and a later call saves them."""
        if self.current.unsaved:
            try:
                await self.current.sync()
                await self.catch_up()  # Our own write counts as a change. Spare a request that.
                self._save_failed = False
            except Refused:
                self._save_failed = True


def _lost(authority: x509.Certificate) -> str:
    return (
        f"The gateway's copy of the newest CRL of {title(authority)} is damaged;"
        " run `mtlsgw publish CA_DIR`."
    )


def _should_retry(status: SourceStatus | None, now: float) -> bool:
    return bool(status and (status.unreadable or now >= status.retry_at))


def _version(crl: Revocations) -> str:
    number = "" if crl.number is None else f"number {crl.number}, "
    return f"{number}dated {format_time(crl.this_update)}"
