"""mtlsgw audit"""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from mtlsgw.cli._shared import Api, api_options, bare_config_option, echo_json, json_option
from pki.errors import UserError

OUTCOMES = ("ok", "tool_error", "error", "input_required", "cancelled", "failed", "replayed")
FOLLOW_FROM_LAST = 10

paths_argument = click.argument(
    "paths", nargs=-1, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)


def _choice(*words: str) -> "click.Choice[str]":
    return click.Choice(words, case_sensitive=False)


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
@click.option("--approval", metavar="ID", help="Only this request for approval, and its call.")
@click.option("--approver", help="Only calls that this person approved.")
@click.option("--decision", type=_choice("allowed", "refused"), help="Only this decision.")
@click.option("--reason", help="Only refusals and failures with this reason, such as revoked.")
@click.option("--outcome", type=_choice(*OUTCOMES), help="Only calls that ended this way.")
@click.option("--only", type=_choice("calls", "events"), help="Only this kind of row.")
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
    from mtlsgw.audit.reader import parse_time
    from mtlsgw.cli import _audit

    if as_json and as_csv:
        raise click.UsageError("choose --json or --csv, not both")
    _audit.check_reason(fields["reason"])
    start, stop = (None if text is None else parse_time(text) for text in (since, until))
    if start is not None and stop is not None and start >= stop:
        raise UserError(f"--since {since} is not before --until {until}")
    if follow and last is None and since is None:
        last = FOLLOW_FROM_LAST
    names = "".join(fields[name] or "" for name in query.NAMES)
    is_read_once = follow or not all(path.is_dir() or path.is_file() for path in paths)
    any_case = is_read_once and names != names.lower()
    wanted = query.Filter(since=start, until=stop, any_case=any_case, **fields)
    form = query.as_json if as_json else query.as_csv if as_csv else query.as_text
    with nullcontext() if paths else _audit.open_fleet(config) as fleet:

        def read(joiner: query.Joiner) -> Iterable[query.Row | None]:
            if fleet:
                return fleet.rows(joiner, last, follow)
            return _audit.local_rows(paths or (_audit.state_dir_of(config),), joiner, last, follow)

        rows = read(joiner := query.Joiner(wanted))
        if as_csv:
            click.echo(query.CSV_HEADER)
        shown = _audit.print_rows(rows, form)
        if names and not (shown or is_read_once):
            joiner = query.Joiner(replace(wanted, any_case=True))
            shown = _audit.print_rows(read(joiner), form)
    if joiner.unreadable:
        raise UserError(f"{joiner.unreadable} lines are not records; run `mtlsgw audit verify`")
    if not shown:
        click.echo("No records match.", err=True)
    elif joiner.wanted is not wanted:
        click.echo("Nothing matches exactly, so these match in another case.", err=True)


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
    from mtlsgw.audit.format import Head
    from mtlsgw.cli import _audit

    check = _audit.verifier(ca_files, partial)
    if paths and not key_file:
        raise UserError("give the gateway's public key with --key; `mtlsgw audit key` prints it")
    known = [Head.parse(head) for head in heads]
    with nullcontext() if key_file else _audit.open_fleet(config) as fleet:
        if fleet:
            _audit.verify_nodes(fleet, config, known, check, as_json)
    _audit.verify_local(paths or (_audit.state_dir_of(config),), key_file, known, check, as_json)


@command.command()
@click.option("--note", default="", help="What you have found out, for the audit log.")
@api_options
@json_option
def accept(api: Api, note: str, as_json: bool) -> None:
    """End the alarm about the damage that `mtlsgw status` shows (role admin).

    This changes no record. Damage that is found later is reported anew.
    """
    from pki.names import printable

    answer = api("POST", "audit/accept", {"note": note})
    if as_json:
        return echo_json(answer)
    lines = [printable(f"Accepted: {each['summary']}") for each in answer["accepted"]]
    click.echo("\n".join(lines) or "There is no damage to accept.")


@command.command()
@bare_config_option
def key(config: Path) -> None:
    """Print the public key, with which anyone can verify the log."""
    from mtlsgw.audit.format import public_pem
    from mtlsgw.cli import _audit

    click.echo(public_pem(_audit.own_key(_audit.state_dir_of(config))), nl=False)
