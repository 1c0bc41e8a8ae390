"""`issue --from FILE`: show the plan, confirm it, and apply it."""

import time
from pathlib import Path

import click

from pki.ca import team
from pki.ca.issuing import Issued, Order
from pki.ca.team import Person
from pki.cli import _output as ui
from pki.cli._issue_one import IssueOptions
from pki.cli._prompts import ask_replace_or_keep, can_ask, unlock
from pki.errors import UserError
from pki.names import as_file_name


def issue_team(
    options: IssueOptions, people: list[Person], out: Path, *, dry_run: bool, yes: bool
) -> None:
    orders = [options.order_for(person, out / as_file_name(person.name)) for person in people]
    with options.ca.reading() as ledger:
        steps = team.plan(ledger, options.ca.oid, orders, time.time())
    rows = [{"action": step.action, "name": step.name, "detail": step.detail} for step in steps]
    if not options.as_json:
        ui.print_rows(list(row.values()) for row in rows)
    issued: list[Issued] = []
    revoked = []
    if not dry_run:
        replace_wider = _should_replace_wider(options, steps)
        revoked = [entry for step in steps for entry in step.wider if replace_wider]
        if revoked or any(step.orders for step in steps):
            _confirm(yes, options.as_json)
            issued = _apply_plan(options, orders, steps, replace_wider)
    if options.as_json:
        made = [ui.issued_as_json(options.ca, each) for each in issued]
        ui.print_json({"plan": rows, "issued": made, "revoked": [e.serial for e in revoked]})
    elif issued or revoked:
        _report(options, issued, len(revoked))
    else:
        click.echo("\nNothing was changed.")


def _should_replace_wider(options: IssueOptions, steps: list[team.Step]) -> bool:
    names = [step.name for step in steps if step.wider and step.orders]
    if options.replace_wider is not None or not names:
        return bool(options.replace_wider)
    situation = f"A certificate that allows more than the file is held by {', '.join(names)}"
    if not can_ask():
        raise UserError(f"{situation}. Add --replace to revoke it, or --keep to leave it in force")
    return ask_replace_or_keep(situation)


def _confirm(yes: bool, as_json: bool) -> None:
    if yes:
        return
    if as_json or not can_ask():
        raise UserError("nothing was changed; add --yes to carry out the plan")
    click.confirm("\nCarry out this plan?", abort=True, err=True)


def _apply_plan(
    options: IssueOptions, orders: list[Order], shown: list[team.Step], replace_wider: bool
) -> list[Issued]:
    """Apply the plan that was shown, unless the ledger has changed since."""
    with unlock(options.ca.path, options.passphrase_file).change() as change:
        if team.plan(change.ledger, options.ca.oid, orders, change.now) != shown:
            raise UserError("the ledger has changed since the plan was made; run this again")
        return team.apply_plan(change, shown, replace_wider)


def _report(options: IssueOptions, issued: list[Issued], revoked: int) -> None:
    ui.warn_if_cut_short(options.ca, issued)
    click.echo(f"\nIssued {ui.counted(len(issued), 'certificate')} and revoked {revoked}.")
    ui.print_rows([(each.entry.name, ui.location(options.ca, each)) for each in issued], "  ")
    if revoked:
        click.echo("A revoked certificate cannot fetch its successor; send those by hand.")
    if revoked or any(each.entry.is_renewal for each in issued):
        ui.print_publish(options.ca, "To put the changes in force")
