"""Keeping what children's networks have refused: for the audit log, `status` and `check`."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from mtlsgw.audit.format import audit_folder, parse_stamp
from mtlsgw.audit.reader import Reader
from mtlsgw.egress.messages import NetworkDenial
from mtlsgw.protocol.messages import Json
from mtlsgw.ratelimit import FixedWindow
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.hosts import DEFAULT
from pki.errors import UserError

log = logging.getLogger(__name__)

EVENT = "network_denied"
RECENT_SECONDS = 24 * 3600
SHORTEST_SECRET = 6  # A shorter one is part of too many names.
MOST_KEPT = 10  # Hosts, for each backend.
# Records a minute: for one identity at one backend, and in all. A repeat gets none.
RECORDS_FOR_EACH, RECORDS_IN_ALL = 20, 600
MOST_BLOCKS = 4096  # Of the audit log, to search for recent denials.


@dataclass
class _Seen:
    denial: NetworkDenial
    identity: str | None
    time: float
    count: int


class DenialLog:
    """The newest denials of each backend. `report` writes an event to the audit log."""

    def __init__(self) -> None:
        self.report: Callable[..., None] = lambda event, **fields: None
        self._seen: dict[str, dict[str, _Seen]] = defaultdict(dict)  # By target, oldest first.
        self._repeats = FixedWindow(1, 60)
        self._for_each, self._in_all = (
            FixedWindow(n, 60) for n in (RECORDS_FOR_EACH, RECORDS_IN_ALL)
        )

    def add(
        self, backend: str, identity: str | None, secrets: Collection[str], denial: NetworkDenial
    ) -> NetworkDenial:
        """Returns the denial as it may be shown. A child may have put a secret into a name."""
        hidden = (secret.strip().lower() for secret in secrets)
        if any(each in denial.host for each in hidden if len(each) >= SHORTEST_SECRET):
            denial = NetworkDenial("[redacted]", denial.port, denial.why)
        self._keep(backend, _Seen(denial, identity, time.time(), 1))
        whose, key = (backend, identity), (backend, identity, denial.target)
        # In this order, a flood of names takes neither memory nor the others' records.
        is_new = self._for_each.has_room(whose) and self._repeats.allow(key)
        if is_new and self._for_each.allow(whose) and self._in_all.allow():
            self.report(EVENT, backend=backend, identity=identity, **msgspec.structs.asdict(denial))
            log.info("backend %s: refused %s: %s", backend, denial.target, denial.why)
        return denial

    def _keep(self, backend: str, new: _Seen) -> None:
        seen = self._seen[backend]
        if old := seen.pop(new.denial.target, None):
            new.count += old.count
        seen[new.denial.target] = new
        if len(seen) > MOST_KEPT:
            del seen[next(iter(seen))]

    def recent(self, backend: str, settings: Backend) -> list[Json]:
        """Newest first, without those whose line has since been added."""
        if not isinstance(box := settings.sandbox, Sandbox) or box.network == "open":
            return []
        return [
            {
                "target": each.denial.target,
                "why": each.denial.why,
                "identity": each.identity,
                "time": each.time,
                "count": each.count,
                "allow": entry and _line(box, entry),
            }
            for each in reversed(self._seen[backend].values())
            if each.time > time.time() - RECENT_SECONDS
            if (entry := _entry(box, each.denial)) not in (box.hosts or ())
        ]

    def load(self, state_dir: Path) -> None:
        """Add the recent ones in the audit log, before those that are here. It blocks."""
        own, self._seen = self._seen, defaultdict(dict)
        for line in reversed(_recent_records(state_dir)):
            with suppress(ValueError, KeyError):  # A damaged log is `audit verify`'s to report.
                record = json.loads(line)
                if record.get("event") == EVENT:
                    denial = msgspec.convert(record, NetworkDenial)
                    seen = _Seen(denial, record.get("identity"), parse_stamp(record["time"]), 1)
                    self._keep(record["backend"], seen)
        for backend, denials in own.items():
            for seen in denials.values():
                self._keep(backend, seen)


def describe(denial: Json) -> str:
    """One of `DenialLog.recent`, in a line."""
    whose = f" for {denial['identity']}" if denial["identity"] else ""
    allow = denial["allow"] and f". To allow it, write under `sandbox`: {denial['allow']}"
    return f"was refused {denial['target']}{whose}: {denial['why']}{allow or ''}"


def _entry(box: Sandbox, denial: NetworkDenial) -> str | None:
    """With `connect: []`, an entry that has no port would allow nothing."""
    needs_port = denial.entry and denial.port is None and box.connect == ()
    return f"{denial.entry}:443" if needs_port else denial.entry


def _line(box: Sandbox, entry: str) -> str:
    return "hosts: " + json.dumps([*((DEFAULT,) if box.hosts is None else box.hosts), entry])


def _recent_records(state_dir: Path) -> list[bytes]:
    """Newest first."""

    def blocks() -> Iterable[bytes]:
        for segment in Reader(audit_folder(state_dir)).segments(newest_first=True):
            if segment.path.stat().st_mtime < time.time() - RECENT_SECONDS:
                return
            yield from segment.backward(0, segment.end)

    found, mark = list[bytes](), f'"event":"{EVENT}"'.encode()
    with suppress(UserError, OSError):  # There is no log yet.
        for block in islice(blocks(), MOST_BLOCKS):
            if mark in block:
                found += (line for line in reversed(block.split(b"\n")) if mark in line)
    return found
