"""mtlsgw audit"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from mtlsgw.cli._options import bare_config_option, json_option
from pki.errors import UserError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    from mtlsgw.audit.fleet import FleetReader, Verify
    from mtlsgw.audit.format import Head
    from mtlsgw.audit.query import Joiner, Row
    from mtlsgw.audit.verify import VerifyReport

OUTCOMES = ("ok", "tool_error", "error", "input_required", "cancelled", "failed", "replayed")
FOLLOW_FROM_LAST = 10

paths_argument = click.argument(
    "paths", nargs=-1, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)


@click.group()
def command() -> None:
    """Read and verify the audit log."""


@command.command()
@paths_argument
@bare_config_option
@click.option("--identity", help="Only this identity. In any filter, a final * is a wildcard.")
@click.option("--agent", help="Only calls made by this agent.")
@click.option("--person", help="Only calls made with this person's token.")
@click.option("--tool", help="Only this tool, prompt or resource.")
@click.option("--backend", help="Only this backend.")
@click.option("--request", help="Only this request id.")
@click.option("--decision", type=click.Choice(["allowed", "refused"]), help="Only this decision.")
@click.option("--reason", help="Only refusals and failures with this reason, such as revoked.")
@click.option("--outcome", type=click.Choice(OUTCOMES), help="Only calls that ended this way.")
@click.option("--only", type=click.Choice(["calls", "events"]), help="Only this kind of row.")
@click.option("--since", metavar="TIME", help="2h (ago), 2027-01-31 or 2027-01-31T14:00 (UTC).")
@click.option("--until", metavar="TIME", help="Before this time.")
@click.option("--last", "-n", type=click.IntRange(0), metavar="N", help="Only the newest N rows.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing records as they are written.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe in a spreadsheet.")
def show(
    paths: tuple[Path, ...],
    config: Path,
    since: str | None,
    until: str | None,
    last: int | None,
    follow: bool,
    as_json: bool,
    as_csv: bool,
    **fields: Any,
) -> None:
    """Show calls, each with its result, and events; oldest first.

    Reads the log of the configured gateway or its whole fleet, or else PATHS: an audit folder,
    its files in order, or - for standard input.
    """
    from mtlsgw.audit import query
    from mtlsgw.audit.query import Filter, Joiner
    from mtlsgw.audit.reader import parse_time

    if as_json and as_csv:
        raise click.UsageError("choose --json or --csv, not both")
    _check_reason(fields["reason"])
    start, stop = (None if text is None else parse_time(text) for text in (since, until))
    if start is not None and stop is not None and start >= stop:
        raise UserError(f"--since {since} is not before --until {until}")
    if follow and last is None and since is None:
        last = FOLLOW_FROM_LAST
    joiner = Joiner(Filter(since=start, until=stop, **fields))
    form = query.as_json if as_json else query.as_csv if as_csv else query.as_text
    with nullcontext() if paths else _fleet(config) as fleet:
        if fleet:
            rows: Iterable[Row | None] = fleet.rows(joiner, last, follow)
        else:
            rows = _rows(paths or (_state_dir(config),), joiner, last, follow)
        if as_csv:
            click.echo(query.CSV_HEADER)
        shown = _print(rows, form)
    if joiner.unreadable:
        raise UserError(f"{joiner.unreadable} lines are not records; run `mtlsgw audit verify`")
    if not shown:
        click.echo("No records match.", err=True)


@command.command()
@paths_argument
@bare_config_option
@click.option(
    "--key",
    "key_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The public key, from `mtlsgw audit key`. Needed with PATHS.",
)
@click.option("--head", "heads", multiple=True, help="A logged chain head, to detect truncation.")
@click.option("--partial", is_flag=True, help="Accept a log whose beginning is missing.")
@click.option(
    "--ca",
    "ca_files",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The CA that must have issued the certificates behind signed calls.",
)
@json_option
def verify(
    paths: tuple[Path, ...],
    config: Path,
    key_file: Path | None,
    heads: tuple[str, ...],
    partial: bool,
    ca_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Check the chain and its signatures, and name the first bad record.

    Reads the log of the configured gateway or its whole fleet, or else PATHS: an audit folder,
    its files in order, or - for standard input.
    """
    from mtlsgw.audit.format import Head, read_public_key
    from mtlsgw.audit.reader import lines_of, reader_of, size_of, with_progress
    from mtlsgw.audit.verify import SignedCalls
    from mtlsgw.audit.verify import verify as verify_lines
    from pki.pem import read_certificates

    calls = SignedCalls([each for file in ca_files for each in read_certificates(file)])

    def check(
        lines: Iterator[bytes], key: "Ed25519PublicKey", heads: list[Head], size: int | None
    ) -> "VerifyReport":
        lines = with_progress(lines, size, "Verifying")
        before = calls.count
        report = verify_lines(lines, key, heads, partial=partial, examine=calls.examine)
        report.signed_calls, report.issuers_checked = calls.count - before, bool(ca_files)
        return report

    if paths and not key_file:
        raise UserError("give the gateway's public key with --key; `mtlsgw audit key` prints it")
    known = [Head.parse(head) for head in heads]
    with nullcontext() if key_file else _fleet(config) as fleet:
        if fleet:
            _verify_fleet(fleet, config, known, check, as_json)
    paths = paths or (_state_dir(config),)
    reader = reader_of(paths)
    size = reader.size() if reader else size_of(paths)
    key = read_public_key(key_file) if key_file else _own_key(paths[0])
    report = check(reader.every_line() if reader else lines_of(paths), key, known, size)
    if as_json:
        click.echo(json.dumps(_as_json(report)))
    else:
        _describe(report, bool(heads))
    sys.exit(0 if report.ok else 1)


@command.command()
@bare_config_option
def key(config: Path) -> None:
    """Print the public key, with which anyone can verify the log."""
    from mtlsgw.audit.format import public_pem

    click.echo(public_pem(_own_key(_state_dir(config))), nl=False)


@contextmanager
def _fleet(config: Path) -> "Iterator[FleetReader | None]":
    """Yield a reader of the fleet's log, or None if the gateway has no shared store."""
    from mtlsgw.config import load_config

    if (loaded := load_config(config)).settings.store is None:
        yield None
        return
    from mtlsgw.audit.fleet import FleetReader
    from mtlsgw.daemon.state import enter_state
    from mtlsgw.protocol.refusals import Refused
    from mtlsgw.secrets.storage import open_store

    enter_state(loaded)
    with closing(open_store(loaded)) as store:
        try:
            yield FleetReader(store)
        except Refused as refusal:
            raise UserError(f"cannot read the fleet's log: {refusal.detail}") from None


def _verify_fleet(
    fleet: "FleetReader", config: Path, heads: "list[Head]", check: "Verify", as_json: bool
) -> NoReturn:
    from mtlsgw.audit.fleet import verify_fleet
    from mtlsgw.config import load_config
    from mtlsgw.secrets.storage import load_keys
    from pki.names import printable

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


def _as_json(report: "VerifyReport") -> dict[str, Any]:
    import msgspec

    return {"ok": report.ok, **msgspec.to_builtins(report)}


def _state_dir(config: Path) -> Path:
    from mtlsgw.config import load_config

    state_dir = load_config(config).settings.state_dir
    if not state_dir.is_dir():
        raise UserError(f"there is no audit log in {state_dir}; has the gateway run?")
    return state_dir


def _own_key(state_dir: Path) -> "Ed25519PublicKey":
    from mtlsgw.audit.format import key_path, read_private_key

    return read_private_key(key_path(state_dir)).public_key()


def _check_reason(reason: str | None) -> None:
    """Reject an unknown reason. It would match nothing, which looks like a clean log."""
    from mtlsgw.protocol.refusals import Reason

    if reason and not reason.endswith("*") and reason not in list(Reason):
        raise UserError(f"{reason!r} is not a reason; these are: {', '.join(sorted(Reason))}")


def _rows(
    paths: tuple[Path, ...], joiner: "Joiner", last: int | None, follow: bool
) -> "Iterable[Row | None]":
    """The rows of a local log. When following, None means that no more are ready yet."""
    from collections import deque
    from itertools import islice

    from mtlsgw.audit.reader import (
        followed_rows,
        lines_of,
        present_lines,
        reader_of,
        size_of,
        start_of_last,
        with_progress,
    )

    reader = reader_of(paths)
    start = start_of_last(reader, joiner.wanted, last) if reader and last is not None else 0
    if follow:
        if not reader:
            raise UserError("--follow needs the audit folder, since its files rotate")
        return followed_rows(reader, joiner, start)
    lines = present_lines(reader, joiner.wanted, start) if reader else lines_of(paths)
    if sys.stdout.seekable():  # Going to a file. Otherwise a bar would be drawn over the rows.
        whole = reader and not (start or joiner.wanted.skips)
        size = reader.size() if reader and whole else size_of(paths)
        lines = with_progress(lines, size, "Reading")
    rows = joiner.rows(lines)
    return rows if last is None else islice(rows, last) if reader else deque(rows, last)


def _print(rows: "Iterable[Row | None]", render: "Callable[[Row], str]") -> int:
    out, shown = sys.stdout.buffer, 0
    for row in rows:
        if row is None:
            out.flush()
        else:
            out.write(render(row).encode() + b"\n")
            shown += 1
    out.flush()
    return shown


def _describe(report: "VerifyReport", had_head: bool) -> None:
    from pki.names import printable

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
