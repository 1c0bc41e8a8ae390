"""Keeping what children's networks have refused: for the audit log, `status` and `check`."""

import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from mtlsgw.addresses import AddressClass, parse_address
from mtlsgw.audit.format import audit_folder, parse_stamp
from mtlsgw.audit.reader import Reader
from mtlsgw.egress.host import without_search_domain
from mtlsgw.egress.messages import NetworkDenial, Unreachable
from mtlsgw.egress.names import LEADS_TO, is_resolved
from mtlsgw.egress.policy import NetworkPolicy, policy_for
from mtlsgw.protocol.messages import Json
from mtlsgw.ratelimit import FixedWindow
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.hosts import ANY, DEFAULT, is_name, parse_host
from pki.errors import UserError

log = logging.getLogger(__name__)

EVENT = "network_denied"
REDACTED = "[redacted]"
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
        self._repeats, self._failures = FixedWindow(1, 60), FixedWindow(RECORDS_FOR_EACH, 60)
        self._for_each, self._in_all = (
            FixedWindow(n, 60) for n in (RECORDS_FOR_EACH, RECORDS_IN_ALL)
        )

    def add(
        self, backend: str, identity: str | None, secrets: Collection[str], denial: NetworkDenial
    ) -> NetworkDenial:
        """Returns the denial as a caller may see it, which is without a host from a secret.

        A name that holds a whole secret is not shown to the operator either.
        """
        hidden = [secret.strip().lower() for secret in secrets]
        if any(each in denial.host for each in hidden if len(each) >= SHORTEST_SECRET):
            why = f"{denial.why} (its name holds a secret, so it is not shown)"
            denial = type(denial)(REDACTED, denial.port, why)
        if not isinstance(denial, Unreachable):
            self._record(backend, identity, denial)
        elif self._failures.allow(backend):
            log.warning("backend %s: cannot reach %s: %s", backend, denial.target, denial.why)
        words = {word for each in hidden for word in re.split(r"[^\w.-]+|\.$", each)}
        words |= {word for each in hidden for word in re.findall(r"\[(.*?)\]", each)}
        is_secret = not words.isdisjoint([denial.host, *without_search_domain(denial.host)])
        return NetworkDenial(REDACTED, None, denial.why) if is_secret else denial

    def _record(self, backend: str, identity: str | None, denial: NetworkDenial) -> None:
        self._keep(backend, _Seen(denial, identity, time.time(), 1))
        whose, key = (backend, identity), (backend, identity, denial.target)
        # In this order, a flood of names takes neither memory nor the others' records.
        is_new = self._for_each.has_room(whose) and self._repeats.allow(key)
        if is_new and self._for_each.allow(whose) and self._in_all.allow():
            self.report(EVENT, backend=backend, identity=identity, **msgspec.structs.asdict(denial))
            log.info("backend %s: refused %s: %s", backend, denial.target, denial.why)

    def _keep(self, backend: str, new: _Seen) -> None:
        seen = self._seen[backend]
        if old := seen.pop(new.denial.target, None):
            new.count += old.count
        seen[new.denial.target] = new
        if len(seen) > MOST_KEPT:
            del seen[next(iter(seen))]

    def recent(self, backend: str, settings: Backend) -> list[Json]:
        """Newest first, without those that have since been allowed."""
        box, seen = settings.sandbox, self._seen[backend]
        if not (seen and isinstance(box, Sandbox) and (policy := policy_for(settings, {}))):
            return []
        return [
            {
                "target": each.denial.target,
                "why": each.denial.why,
                "identity": each.identity,
                "time": each.time,
                "count": each.count,
                "allow": each.denial.entry and _line(box, each.denial.entry),
            }
            for each in reversed(seen.values())
            if each.time > time.time() - RECENT_SECONDS
            if not _is_allowed(policy, each.denial)
        ]

    def load(self, state_dir: Path) -> None:
        """Add the recent ones in the audit log, before those that are here. It blocks."""
        own, self._seen = self._seen, defaultdict(dict)
        for line in reversed(_recent_records(state_dir)):
            with suppress(ValueError, KeyError):  # A damaged log is `audit verify`'s to report.
                record = json.loads(line)
                if record.get("event") == EVENT:
                    denial = msgspec.convert(record, NetworkDenial)
                    parse_host(denial.entry or ANY)  # Leaves out an entry that is none.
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


def _is_allowed(policy: NetworkPolicy, denial: NetworkDenial) -> bool:
    """As far as that can be told without looking the name up."""
    if not denial.entry:
        return False
    host, port = rule = parse_host(denial.entry)
    if port is None:
        return is_resolved(policy, host)
    if rule in policy.rules:
        return True
    kind: AddressClass = next((k for k, why in LEADS_TO.items() if why == denial.why), "public")
    if is_name(host):
        return kind == "public" and policy.allows_unresolved(host, port)
    return policy.allows(None, parse_address(host), kind, port)


def _line(box: Sandbox, entry: str) -> str:
    if box.connect == () and parse_host(entry).port is None:  # It would allow nothing.
        entry += ":443"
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
