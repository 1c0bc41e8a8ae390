"""Keeping the CRLs in force up to date with their files, their URLs and the store."""

import dataclasses
import hashlib
import math
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from typing import IO, Any
from urllib.parse import urlsplit

import trio
from cryptography import x509

from mtlsgw.identity.crl_reader import MAX_BYTES, Reading, read_crls
from mtlsgw.identity.download import download
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.chains import holder_id, title
from pki.errors import UserError
from pki.revocation import CLOCK_SKEW_SECONDS, REPLACE_CRL, Revocations
from pki.verify import moment

# The places that `trust.crl` lists. Each can tell cheaply whether it has changed.

FETCH_SECONDS = 120
# File times move in ticks of up to 10 ms, so a second write within one tick can look like none.
SETTLE_SECONDS = 0.02


@dataclass
class SourceStatus:
    """What a source held when it was last looked at."""

    unreadable: str | None = None
    problems: list[str] = field(default_factory=list)
    digests: set[bytes] = field(default_factory=set)
    earliest: float = math.inf  # When a CRL that is dated in the future can be taken.


class CrlFile:
    def __init__(self, path: str) -> None:
        self.name = path
        self.findings: SourceStatus | None = None
        self.seen: tuple[int, ...] | None = None  # The stamp that `findings` belong to.

    def stamp(self) -> tuple[int, ...]:
        """Differs after any write, rename, removal or change of rights. One system call."""
        try:
            status = os.stat(self.name)
        except OSError:
            return ()
        return status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_size

    def open(self) -> IO[bytes]:
        """Blocks. Any write that the reader may miss comes late enough to change the stamp."""
        status = os.stat(self.name)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a file")
        if abs(time.time() - status.st_ctime) < SETTLE_SECONDS:
            time.sleep(SETTLE_SECONDS)
        return open(self.name, "rb")


class CrlUrl:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:  # Reading the port checks its range.
                raise ValueError("it has no host, or port 0")
        except ValueError as error:
            raise UserError(f"trust.crl: a URL is malformed ({error}); correct it") from None
        # A password or a signed query stays out of logs and the store.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.findings: SourceStatus | None = None
        self.etag: bytes | None = None
        self._url = url

    async def fetch(self, seconds: float = FETCH_SECONDS) -> tuple[BytesIO, bytes | None] | None:
        """The content and its ETag, or None if `etag` still holds. Raises OSError."""
        return await download(self._url, MAX_BYTES, seconds, etag=self.etag)


def is_url(place: str) -> bool:
    return place.lower().startswith(("http://", "https://"))


# The newest good CRL of each CA, in memory and in the store. It only ever moves forward.

# Apart, so that seeing whether a CRL has changed does not mean reading its entries.
HEADS, SERIALS = "crl", "crl_serials"
FORMAT = 1
PART_BYTES = 2**18  # The store copies each value several times over.
PUBLISHED = "mtlsgw publish"

Head = dict[str, Any]


class CrlMemory:
    def __init__(self, store: Store, issuers: Iterable[str], changed: Callable[[], None]) -> None:
        self.newest: dict[str, Revocations] = {}
        self.origins: dict[str, str] = {}  # Where each came from: a path, a URL or PUBLISHED.
        self.unsaved = False
        self.store_changed = trio.Event()
        self._store = store
        self._issuers = frozenset(issuers)
        self._changed = changed
        self._lock = trio.Lock()

    def inherit(self, previous: "CrlMemory") -> None:
        for issuer in self._issuers & previous.newest.keys():
            self._keep(previous.newest[issuer], previous.origins[issuer])

    async def offer(self, crl: Revocations, origin: str) -> bool:
        """Put `crl` in force unless it is older, and say whether it is. `sync` then saves it."""
        async with self._lock:
            held = self.newest.get(crl.issuer)
            if held and held.digest == crl.digest:
                if origin != PUBLISHED:
                    return True
            elif held and not await trio.to_thread.run_sync(crl.supersedes, held):
                return False
            self._keep(crl, origin)
            self.unsaved = True
            return True

    async def sync(self) -> None:
        """Save what is newer here, and take what is newer in the store."""
        async with self._lock:
            next_change = self._store.next_change(HEADS)
            for crl, origin in await self._store.transact(self._exchange, lock=HEADS):
                self._keep(crl, origin)
            self.store_changed, self.unsaved = next_change, False

    def _keep(self, crl: Revocations, origin: str) -> None:
        self.newest[crl.issuer], self.origins[crl.issuer] = crl, origin
        self._changed()

    def _exchange(self, records: Transaction) -> list[tuple[Revocations, str]]:
        return [taken for issuer in self._issuers if (taken := self._settle(records, issuer))]

    def _settle(self, records: Transaction, issuer: str) -> tuple[Revocations, str] | None:
        """Save our CRL of this issuer, or return the store's with its origin, or neither."""
        head, ours = records.get(HEADS, issuer), self.newest.get(issuer)
        if ours and (not head or ours.lead_over(_outline(head)) > 0):
            _save(records, ours, self.origins[issuer], head)
        elif ours and ours.digest == _outline(head).digest:
            if head["origin"] == PUBLISHED:
                return ours, PUBLISHED
            if self.origins[issuer] == PUBLISHED:
                records.put(HEADS, issuer, {**head, "origin": PUBLISHED})
        elif head:
            theirs = _load(records, head)
            if not ours or theirs.supersedes(ours):
                return theirs, head["origin"]
            if ours.supersedes(theirs):
                _save(records, ours, self.origins[issuer], head)
        return None


def _save(records: Transaction, crl: Revocations, origin: str, before: Head | None) -> None:
    starts = range(0, len(crl.serials), PART_BYTES)
    for part, start in enumerate(starts):
        records.put(SERIALS, f"{crl.issuer}/{part}", crl.serials[start : start + PART_BYTES])
    for part in range(len(starts), before["parts"] if before else 0):
        records.delete(SERIALS, f"{crl.issuer}/{part}")
    outline = dataclasses.asdict(crl) | {"serials": b""}
    head = {"format": FORMAT, "origin": origin, "parts": len(starts), "crl": outline}
    records.put(HEADS, crl.issuer, head)


def _outline(head: Head) -> Revocations:
    """The stored CRL without its entries: fit to be compared, never to be put in force."""
    if head["format"] != FORMAT:
        detail = "a newer mtlsgw wrote the CRL there; upgrade this gateway"
        raise Refused(Reason.STORE_UNAVAILABLE, "The gateway cannot read its store.", detail=detail)
    return Revocations(**head["crl"])


def _load(records: Transaction, head: Head) -> Revocations:
    crl, table = _outline(head), BytesIO()
    table.writelines(records.get(SERIALS, f"{crl.issuer}/{part}") for part in range(head["parts"]))
    return dataclasses.replace(crl, serials=table.getvalue())


# Keeping the CRLs in force up to date with their files, their URLs and the store.

FIRST_FETCH_SECONDS = 10
FETCH_AGAIN_SECONDS = 30


class Crls:
    def __init__(
        self,
        places: Sequence[str],
        authorities: tuple[x509.Certificate, ...],
        store: Store,
        changed: Callable[[], None],
    ) -> None:
        self.memory = CrlMemory(store, map(holder_id, authorities), changed)
        self.files = {place: CrlFile(place) for place in places if not is_url(place)}
        self.urls = [CrlUrl(place) for place in places if is_url(place)]
        self.authorities = authorities
        self._changed = changed
        self._catching_up = trio.Lock()

    async def start(self, previous: "Crls | None") -> None:
        if previous:
            self._inherit(previous)
        await self.memory.sync()
        await self.catch_up()
        ends = [crl.next_update for crl in self.memory.newest.values()]
        if sum(end > time.time() for end in ends) < len(set(map(holder_id, self.authorities))):
            async with trio.open_nursery() as fetches:
                for url in self.urls:
                    fetches.start_soon(self._fetch, url, FIRST_FETCH_SECONDS)

    def _inherit(self, previous: "Crls") -> None:
        self.memory.inherit(previous.memory)
        if previous.authorities == self.authorities:  # Else a file may read differently now.
            for path in self.files.keys() & previous.files.keys():
                file, before = self.files[path], previous.files[path]
                file.seen, file.findings = before.seen, before.findings

    def is_behind(self) -> bool:
        for file in self.files.values():
            if file.stamp() != file.seen:
                return True
        return self.memory.store_changed.is_set()

    async def catch_up(self) -> None:
        # `seen` moves only once the content is in force, so every request waits here till then.
        async with self._catching_up:
            for file in self.files.values():
                if file.stamp() != file.seen:
                    await self._read(file)
            if self.memory.store_changed.is_set():
                await self.memory.sync()

    async def retry(self) -> None:
        """Try again what may have come right with no change to any file."""
        now = time.time()
        async with self._catching_up:
            for file in self.files.values():
                if _may_have_mended(file.findings, now):
                    await self._read(file)
        await self._save()

    async def poll(self, url: CrlUrl, interval: float) -> None:
        fetched = b""
        while True:
            fetched = await self._fetch(url, FETCH_SECONDS, fetched)
            await trio.sleep(interval if fetched else min(interval, FETCH_AGAIN_SECONDS))

    def check_present(self, authority: x509.Certificate) -> None:
        """A CRL whose file is gone is missing, for the next revocation would go unheard."""
        issuer = holder_id(authority)
        crl = self.memory.newest.get(issuer)
        if not crl or any(crl.digest in findings.digests for _, findings in self._findings()):
            return
        for file in self._possible_files(self.memory.origins[issuer]):
            if file.findings and file.findings.unreadable:
                raise Refused(
                    Reason.CRL_MISSING,
                    f"The gateway cannot read its CRL of {title(authority)}; "
                    f"put the file back at `trust.crl`, or run `mtlsgw publish CA_DIR`.",
                    detail=f"{file.name}: {file.findings.unreadable}",
                )

    def _possible_files(self, origin: str) -> list[CrlFile]:
        """If `trust.crl` no longer lists a CRL's origin, any file may be meant to succeed it."""
        if origin in self.files:
            return [self.files[origin]]
        is_elsewhere = origin == PUBLISHED or any(url.name == origin for url in self.urls)
        return [] if is_elsewhere else [*self.files.values()]

    def problems(self) -> Iterator[str]:
        for name, findings in self._findings():
            if findings.unreadable:
                mend = "correct `trust.crl`, or remove it there and use `mtlsgw publish CA_DIR`"
                yield f"cannot read the CRL at {name}: {findings.unreadable}; {mend}"
            yield from (f"{name}: {problem}" for problem in findings.problems)
        if self.memory.unsaved:
            yield "the newest CRL is in force but not yet in the store; `mtlsgw check` tests it"

    def describe_older(self, crl: Revocations) -> str:
        held = self.memory.newest[crl.issuer]
        return (
            f"the CRL of {crl.issuer_label} ({_edition(crl)}) is older than the one in force "
            f"({_edition(held)}), and is ignored; {REPLACE_CRL}"
        )

    def _findings(self) -> list[tuple[str, SourceStatus]]:
        sources: list[CrlFile | CrlUrl] = [*self.files.values(), *self.urls]
        return [(source.name, source.findings) for source in sources if source.findings]

    async def _read(self, file: CrlFile) -> None:
        stamp = file.stamp()
        try:
            with await trio.to_thread.run_sync(file.open) as source:
                await self._take(file, await read_crls(source, self.authorities))
        except OSError as error:
            self._note(file, SourceStatus(unreadable=error.strerror or str(error)))
        file.seen = stamp

    async def _fetch(self, url: CrlUrl, seconds: float, before: bytes = b"") -> bytes:
        """Returns a digest of what the URL holds, or nothing if it could not be read."""
        if not before or _may_have_mended(url.findings, time.time()):
            url.etag, before = None, b""
        try:
            if not (fetched := await url.fetch(seconds)):
                return before
            body, url.etag = fetched
            digest = (await trio.to_thread.run_sync(hashlib.sha256, body.getvalue())).digest()
            if digest != before:
                await self._take(url, await read_crls(body, self.authorities))
        except OSError as error:
            self._note(url, SourceStatus(unreadable=str(error)))
            return b""
        return digest

    async def _take(self, source: CrlFile | CrlUrl, reading: Reading) -> None:
        findings = SourceStatus(problems=reading.problems)
        for crl in reading.verified:
            try:
                crl.check_date(time.time())
            except UserError as error:
                findings.problems.append(str(error))
                findings.earliest = min(findings.earliest, crl.this_update - CLOCK_SKEW_SECONDS)
                continue
            if await self.memory.offer(crl, source.name):
                findings.digests.add(crl.digest)
            # Where CRLs arrive by `publish`, the first file staying as it was is no news.
            elif source.findings or self.memory.origins[crl.issuer] != PUBLISHED:
                findings.problems.append(self.describe_older(crl))
        self._note(source, findings)
        await self._save()

    def _note(self, source: CrlFile | CrlUrl, findings: SourceStatus) -> None:
        if findings != source.findings:
            source.findings = findings
            self._changed()

    async def _save(self) -> None:
        """A store that is down delays no revocation: `retry` saves it later."""
        if self.memory.unsaved:
            with suppress(Refused):
                await self.memory.sync()


def _may_have_mended(findings: SourceStatus | None, now: float) -> bool:
    return bool(findings and (findings.unreadable or now >= findings.earliest))


def _edition(crl: Revocations) -> str:
    number = "" if crl.number is None else f"number {crl.number}, "
    return f"{number}dated {moment(crl.this_update)}"
