"""The work of `issue`: ask the operator what is undecided, issue, and say what to do next."""

import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path

import click

from pki.ca import issuing, team
from pki.ca.addresses import check_url
from pki.ca.alerts import quoted
from pki.ca.delivery import Delivery, folder_key
from pki.ca.folder import CaFolder
from pki.ca.issuing import Issued, NameWasRevoked, Order, WiderGrantIsLive
from pki.ca.team import Person
from pki.cli import _output as ui
from pki.cli._prompts import ask_replace_or_keep, can_ask, unlock
from pki.durations import LEAF_SECONDS
from pki.errors import UserError
from pki.names import as_file_name, counted


@dataclass(frozen=True, kw_only=True)
class IssueOptions:
    """The options of `issue` that apply to every person in one run."""

    ca: CaFolder
    passphrase_file: Path | None
    lifetime: float | None
    url: str | None
    as_zip: bool
    reuse_name: bool
    replace_wider: bool | None
    as_json: bool

    def order_for(self, person: Person, out: Path, p12_password: str | None = None) -> Order:
        if self.url is not None:
            check_url(self.url)
        return Order(
            name=person.name,
            grant=person.grant,
            lifetime=person.lifetime or self.lifetime or LEAF_SECONDS,
            delivery=Delivery(out, person.url or self.url, self.as_zip, p12_password),
            public_key=person.public_key,
            reuse_name=self.reuse_name,
            replace_wider=self.replace_wider,
        )


# `issue NAME`


def issue_one(
    options: IssueOptions, person: Person, out: Path | None, *, p12: bool, same_key: bool
) -> None:
    password = "-".join(secrets.token_hex(4) for _ in range(4)) if p12 else None
    order = options.order_for(person, out or Path(as_file_name(person.name)), password)
    if same_key:
        order = _for_existing_key(
            options.ca, order, keep_delivery=bool(out or p12 or options.as_zip or options.url)
        )
    order.check()
    order = _with_answers(options.ca, order)
    issued = unlock(options.ca.path, options.passphrase_file).fill(order)
    ui.warn_if_cut_short(options.ca, [issued])
    ui.warn_if_live_elsewhere(options.ca, order.name)
    if options.as_json:
        secret = {"p12_password": password} if p12 else {}
        ui.print_json(ui.issued_as_json(options.ca, issued) | secret)
        return
    ui.print_issued(options.ca, issued, *([("P12 password", password)] if password else []))
    _print_next(options.ca, order, issued)


def _for_existing_key(ca: CaFolder, order: Order, keep_delivery: bool) -> Order:
    """The order for `--same-key`: the same, but for the key that the name already has."""
    if order.public_key:
        raise UserError("--csr and --same-key each name a key; give one of them")
    with ca.reading() as ledger:
        entries = issuing.entries_to_renew(ledger, order.name, time.time())
    assert order.delivery
    key = issuing.entry_for_folder(order.delivery.out, entries).certificate.public_key()
    is_here = folder_key(order.delivery.out) == key
    delivery = order.delivery if keep_delivery or is_here else None
    return replace(order, public_key=key, delivery=delivery, reuse_name=True)


def _with_answers(ca: CaFolder, order: Order) -> Order:
    """The order with the operator's decisions, asked for at the terminal if any is missing.

    This runs before the ledger is locked. Issuing checks again, in case the ledger has changed.
    """
    try:
        with ca.ledger() as ledger:
            issuing.check_order(ledger, ca.oid, order, time.time())
    except (NameWasRevoked, WiderGrantIsLive) as question:
        if not can_ask():
            raise
        if isinstance(question, WiderGrantIsLive):
            return replace(order, replace_wider=ask_replace_or_keep(question.situation))
        click.confirm(f"{question.situation}.\nIs this the same person?", abort=True, err=True)
        return _with_answers(ca, replace(order, reuse_name=True))
    return order


def _print_next(ca: CaFolder, order: Order, issued: Issued) -> None:
    for entry in issued.kept:
        click.echo(f"Still in force, and wider: serial {entry.serial}")
    for entry in issued.others:
        click.echo(f"Still in force, for another key: serial {entry.serial}")
    if issued.entry.is_renewal and issued.replaced:
        click.echo(f"\nIt is no secret. Send it to {order.name}, as their new cert.pem.")
    elif issued.entry.is_renewal:
        ui.print_publish(ca, f"For {order.name}'s `mtlsgw connect` to fetch it")
    elif issued.delivery:
        _print_handover(order, issued.delivery)
    if issued.replaced:
        click.echo()
        ui.print_revoked(ca, issued.replaced)


def _print_handover(order: Order, delivery: Delivery) -> None:
    care = (
        "It is no secret" if order.public_key else "It holds a private key, so hand it over safely"
    )
    key = " --key key.pem" if order.public_key else ""
    url = "" if delivery.url else " --url URL"
    setup = f"mtlsgw setup {quoted(delivery.path.resolve().name)}{key}{url} --client claude-desktop"
    click.echo(f"\n{care}. {order.name} then runs:\n  {setup}")


# `issue --from FILE`: show the plan, confirm it, and apply it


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
        _print_applied(options, issued, len(revoked))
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


def _print_applied(options: IssueOptions, issued: list[Issued], revoked: int) -> None:
    ui.warn_if_cut_short(options.ca, issued)
    click.echo(f"\nIssued {counted(len(issued), 'certificate')} and revoked {revoked}.")
    ui.print_rows([(each.entry.name, ui.location(options.ca, each)) for each in issued], "  ")
    if revoked:
        click.echo("A revoked certificate cannot fetch its successor; send those by hand.")
    if revoked or any(each.entry.is_renewal for each in issued):
        ui.print_publish(options.ca, "To put the changes in force")
