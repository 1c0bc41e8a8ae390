"""`issue --from FILE`."""

import time
from pathlib import Path

import click

from pki.ca import team
from pki.ca.issuing import Issued, Order
from pki.ca.team import Person
from pki.cli import _output as tell
from pki.cli._issue_one import Terms
from pki.cli._prompts import ask_replace_or_keep, can_ask, unlock
from pki.errors import UserError
from pki.names import as_file_name


def issue_team(terms: Terms, people: list[Person], out: Path, *, dry_run: bool, yes: bool) -> None:
    wishes = [terms.order_for(person, out / as_file_name(person.name)) for person in people]
    with terms.ca.reading() as ledger:
        steps = team.plan(ledger, terms.ca.oid, wishes, time.time())
    rows = [{"action": step.action, "name": step.name, "detail": step.detail} for step in steps]
    if not terms.as_json:
        tell.print_rows(list(row.values()) for row in rows)
    issued: list[Issued] = []
    revoked = []
    if not dry_run:
        replace_wider = _settle_wider(terms, steps)
        revoked = [entry for step in steps for entry in step.wider if replace_wider]
        if revoked or any(step.orders for step in steps):
            _confirm(yes, terms.as_json)
            issued = _carry_out(terms, wishes, steps, replace_wider)
    if terms.as_json:
        made = [tell.issued_as_json(terms.ca, each) for each in issued]
        tell.print_json({"plan": rows, "issued": made, "revoked": [e.serial for e in revoked]})
    elif issued or revoked:
        _report(terms, issued, len(revoked))
    else:
        click.echo("\nNothing was changed.")


def _settle_wider(terms: Terms, steps: list[team.Step]) -> bool:
    names = [step.name for step in steps if step.wider and step.orders]
    if terms.replace_wider is not None or not names:
        return bool(terms.replace_wider)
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


def _carry_out(
    terms: Terms, wishes: list[Order], shown: list[team.Step], replace_wider: bool
) -> list[Issued]:
    with unlock(terms.ca.path, terms.passphrase_file).change() as change:
        if team.plan(change.ledger, terms.ca.oid, wishes, change.now) != shown:
            raise UserError("the ledger has changed since the plan was made; run this again")
        return team.carry_out(change, shown, replace_wider)


def _report(terms: Terms, issued: list[Issued], revoked: int) -> None:
    tell.warn_if_cut_short(terms.ca, issued)
    click.echo(f"\nIssued {tell.counted(len(issued), 'certificate')} and revoked {revoked}.")
    tell.print_rows([(each.entry.name, tell.location(terms.ca, each)) for each in issued], "  ")
    if revoked:
        click.echo("A revoked certificate cannot fetch its successor; send those by hand.")
    if revoked or any(each.entry.is_renewal for each in issued):
        tell.print_publish(terms.ca, "To put the changes in force")
