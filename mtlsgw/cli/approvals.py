"""mtlsgw approvals"""

import shutil
import time
from typing import Any

import click

from mtlsgw.cli._shared import Api, api_options, can_prompt, echo_columns, echo_json, json_option

Preview = dict[str, Any]
REVERSIBLE = {True: "yes", False: "NO", None: "not stated"}
REFUSED = ("outdated", "caller_refused", "approver_refused")

note_option = click.option(
    "--note", default="", help="A note for the audit log. A denied caller sees it too."
)


@click.group()
def command() -> None:
    """List, approve and deny calls that wait for approval.

    This needs a certificate that was issued with --approves.
    """


@command.command("list")
@api_options
@json_option
def list_(api: Api, as_json: bool) -> None:
    """List the requests that you may decide, oldest first."""
    waiting = api("GET", "approvals")
    if as_json:
        return echo_json(waiting)
    if not waiting:
        return click.echo("No call is waiting for you.")
    rows = (((each["id"], _summary(each)), ("", each.get("glimpse"))) for each in waiting)
    echo_columns([(label, text) for pair in rows for label, text in pair if text])


@command.command()
@click.argument("id")
@api_options
@json_option
def show(api: Api, id: str, as_json: bool) -> None:
    """Show who asks for what, with every argument."""
    (echo_json if as_json else _describe)(api("POST", "approvals/show", {"id": id}))


@command.command()
@click.argument("id")
@note_option
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation at a terminal.")
@api_options
@json_option
def approve(api: Api, id: str, note: str, yes: bool, as_json: bool) -> None:
    """Let the call with this ID run once."""
    if can_prompt() and not (yes or as_json):
        _describe(preview := api("POST", "approvals/show", {"id": id}))
        if preview["state"] == "pending":
            click.confirm("\nApprove this call?", abort=True)
    _decide(api, id, True, note, as_json)


@command.command()
@click.argument("id")
@note_option
@api_options
@json_option
def deny(api: Api, id: str, note: str, as_json: bool) -> None:
    """Refuse the call with this ID, and any repeat of it until the request expires."""
    _decide(api, id, False, note, as_json)


def _decide(api: Api, id: str, approve: bool, note: str, as_json: bool) -> None:
    from pki.names import printable

    decision = {"id": id, "approve": approve, "note": note}
    preview = api("POST", "approvals/decide", decision)
    if as_json:
        return echo_json(preview)
    who, what = preview["identity"], preview["tool"]
    text = f"{who} may make this call to {what} once" if approve else f"{what} will not run"
    if preview.get("obstacle") in REFUSED:
        text = f"{who}'s call to {what}"
    click.echo(printable(f"{'Approved' if approve else 'Denied'} {preview['id']}: {text}."))
    if approve and (outlook := preview.get("outlook")):  # An older gateway gives none.
        click.echo(printable(outlook))


def _summary(preview: Preview) -> str:
    classes = f" ({', '.join(preview['classes'])})" if preview["classes"] else ""
    call = f"{preview['tool']} on {preview['backend']}{classes}"
    obstacle = f"; {text.replace('_', ' ')}" if (text := preview.get("obstacle")) else ""
    return f"{preview['identity']} asks for {call}, {_ago(preview['requested'])}{obstacle}"


def _describe(preview: Preview) -> None:
    from pki.names import printable

    rows = {
        "Request": f"{preview['id']}, {preview['state']}",
        "Asked by": f"{preview['identity']}, {_ago(preview['requested'])}",
        "Attributes": ", ".join(f"{k}={v}" for k, v in preview["attributes"].items()),
        "System": preview["backend"],
        "Tool": preview["tool"],
        "It says": " ".join(preview["description"].split()),
        "Class": ", ".join(preview["classes"]) or "unclassified",
        "Consequence": preview["consequence"],
        "Reversible": REVERSIBLE[preview["reversible"]],
        "Expires": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(preview["expires"])),
        "Asked before": _earlier(preview["earlier"]),
        "You are": preview["approver"],
        "Decided by": preview["decided"] and f"{preview['decided_by']}, {_ago(preview['decided'])}",
        "Note": preview["note"],
        "Outcome": preview["outcome"],
        "Outlook": preview.get("outlook"),
    }
    echo_columns([(label, text) for label, text in rows.items() if text])
    click.secho("\nArguments" if preview["arguments"] else "\nNo arguments", bold=True)
    for argument in preview["arguments"]:
        click.echo(f"  {printable(argument['name'])}")
        for line in argument["value"].split("\n"):
            _echo_behind_bar(printable(line))


def _echo_behind_bar(line: str) -> None:
    """Print a value's line, wrapped here. A line that the terminal wraps could fake an argument."""
    from rich.cells import chop_cells

    room = max(20, shutil.get_terminal_size().columns) - len("    | ")
    click.echo("    | " + "\n    : ".join(chop_cells(line, room)))


def _earlier(request: Preview | None) -> str | None:
    if request is None:
        return None
    end = f"it ran, with outcome {request['outcome']}" if request["outcome"] else request["state"]
    return f"as {request['id']}, {_ago(request['requested'])}: {end}"


def _ago(moment: float) -> str:
    from pki.durations import describe_duration

    return f"{describe_duration(max(1, round(time.time() - moment)))} ago"
