"""The work of `mtlsgw audit`: finding a log, and printing its rows or its verdict.

What only a fleet needs is imported late: it is slow, and does not run on Windows.
"""

import json
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click
import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import reader as reading
from mtlsgw.audit.format import Head, key_path, read_private_key, read_public_key
from mtlsgw.audit.query import Joiner, Row
from mtlsgw.audit.verify import SignedCalls, Verify, VerifyReport, verify
from mtlsgw.config import load_config
from mtlsgw.protocol.refusals import Reason, Refused
from pki.errors import UserError
from pki.names import printable
from pki.pem import read_certificates

if TYPE_CHECKING:
    from mtlsgw.audit.fleet import FleetReader


@contextmanager
def open_fleet(config: Path) -> "Iterator[FleetReader | None]":
    """Yield a reader of the fleet's log, or None if the gateway has no shared store."""
    if (loaded := load_config(config)).settings.store is None:
        yield None
        return
    from mtlsgw.audit.fleet import FleetReader
    from mtlsgw.daemon.state import enter_state
    from mtlsgw.secrets.storage import open_store

    enter_state(loaded)
    with closing(open_store(loaded)) as store:
        try:
            yield FleetReader(store)
        except Refused as refusal:
            raise UserError(f"cannot read the fleet's log: {refusal.detail}") from None


def state_dir_of(config: Path) -> Path:
    state_dir = load_config(config).settings.state_dir
    if not state_dir.is_dir():
        raise UserError(f"there is no audit log in {state_dir}; has the gateway run?")
    return state_dir


def own_key(state_dir: Path) -> Ed25519PublicKey:
    return read_private_key(key_path(state_dir)).public_key()


# `audit show`


def check_reason(reason: str | None) -> None:
    """Reject an unknown reason. It would match nothing, which looks like a clean log."""
    if reason and not reason.endswith("*") and reason.lower() not in list(Reason):
        raise UserError(f"{reason!r} is not a reason; these are: {', '.join(sorted(Reason))}")


def local_rows(
    paths: tuple[Path, ...], joiner: Joiner, last: int | None, follow: bool
) -> Iterable[Row | None]:
    """The rows of a local log. When following, None means that no more are ready yet."""
    reader, wanted = reading.reader_of(paths), joiner.wanted
    start = reading.start_of_last(reader, wanted, last) if reader and last is not None else 0
    if follow:
        if not reader:
            raise UserError("--follow needs the audit folder, since its files rotate")
        return reading.followed_rows(reader, joiner, start)
    lines = reading.present_lines(reader, wanted, start) if reader else reading.lines_of(paths)
    if sys.stdout.seekable():  # Going to a file. Otherwise a bar would be drawn over the rows.
        whole = reader and not (start or wanted.skips)
        size = reader.size() if reader and whole else reading.size_of(paths)
        lines = reading.with_progress(lines, size, "Reading")
    rows = joiner.rows(lines)
    return rows if last is None else islice(rows, last) if reader else deque(rows, last)


def print_rows(rows: Iterable[Row | None], render: Callable[[Row], str]) -> int:
    out, shown = sys.stdout.buffer, 0
    for row in rows:
        if row is None:
            out.flush()
        else:
            out.write(render(row).encode() + b"\n")
            shown += 1
    out.flush()
    return shown


# `audit verify`


def verifier(ca_files: Sequence[Path], partial: bool) -> Verify:
    """The check for one chain. A caller's signature may appear only once in all the chains."""
    calls = SignedCalls([each for file in ca_files for each in read_certificates(file)])

    def check(
        lines: Iterator[bytes], key: Ed25519PublicKey, heads: list[Head], size: int | None
    ) -> VerifyReport:
        lines = reading.with_progress(lines, size, "Verifying")
        before = calls.count
        report = verify(lines, key, heads, partial=partial, examine=calls.examine)
        report.signed_calls, report.issuers_checked = calls.count - before, bool(ca_files)
        return report

    return check


def verify_local(
    paths: Sequence[Path], key_file: Path | None, heads: list[Head], check: Verify, as_json: bool
) -> NoReturn:
    reader = reading.reader_of(paths)
    size = reader.size() if reader else reading.size_of(paths)
    key = read_public_key(key_file) if key_file else own_key(paths[0])
    report = check(reader.every_line() if reader else reading.lines_of(paths), key, heads, size)
    if as_json:
        click.echo(json.dumps(_as_json(report)))
    else:
        _describe(report, bool(heads))
    sys.exit(0 if report.ok else 1)


def verify_nodes(
    fleet: "FleetReader", config: Path, heads: list[Head], check: Verify, as_json: bool
) -> NoReturn:
    from mtlsgw.audit.fleet import verify_fleet
    from mtlsgw.secrets.storage import load_keys

    reports = list(verify_fleet(fleet, load_keys(load_config(config)), heads, check))
    if not reports:
        raise UserError("no node has shipped an audit log to the store yet")
    ok = all(report.ok for _, report in reports)
    if as_json:
        chains = [{"node": node, **_as_json(report)} for node, report in reports]
        click.echo(json.dumps({"ok": ok, "chains": chains}))
    for node, report in () if as_json else reports:
        click.echo(printable(f"== {node}"), err=not report.ok)
        _describe(report, any(head.chain == report.chain for head in heads))
    sys.exit(0 if ok else 1)


def _as_json(report: VerifyReport) -> dict[str, Any]:
    return {"ok": report.ok, **msgspec.to_builtins(report)}


def _describe(report: VerifyReport, had_head: bool) -> None:
    def say(text: str) -> None:
        click.echo(printable(text), err=not report.ok)

    for problem in report.problems:
        say(f"BAD: record {problem.seq} {problem.text}")
    if report.ok:
        say(f"OK: records {report.first} to {report.last} of chain {report.chain} are intact.")
        say(f"Signed through record {report.signed_through}; head {report.head}")
        if unsigned := report.last - report.signed_through:
            say(f"The last {unsigned} are chained, but not signed yet.")
        if report.signed_calls:
            say(f"Calls signed by their callers: {report.signed_calls}, and each signature holds.")
            if not report.issuers_checked:
                say("To rule out certificates of the gateway's own making, add --ca with the CA's.")
        if not had_head:
            say("To rule out a cut-off end, add --head with the newest head in the gateway's log.")
    for note in report.notes:
        say(f"Note: record {note.seq} {note.text}")
