"""mtlsgw upgrade"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mtlsgw.cli._shared import as_option, bare_config_option, echo_differences
from pki.errors import UserError

if TYPE_CHECKING:
    from mtlsgw.daemon.upgrade import UpgradePlan
    from mtlsgw.protocol.messages import Json


@click.command()
@click.argument("backend")
@click.option("--to", "version", metavar="VERSION", help="This version, in place of the newest.")
@click.option("--back", is_flag=True, help="The version that ran before this one.")
@click.option("--yes", is_flag=True, help="Go ahead without being asked.")
@as_option
@click.option(
    "--untried", is_flag=True, help="Switch although neither version can be started here."
)
@bare_config_option
def command(
    backend: str,
    version: str | None,
    back: bool,
    yes: bool,
    leaf: bytes | None,
    untried: bool,
    config: Path,
) -> None:
    """Move a backend that runs with npx or uvx to another version of its package.

    It installs that version beside the present one, shows how the tools change and which rules stop
    matching, and asks. The gateway then switches, and lets calls in flight finish.
    """
    import trio

    from mtlsgw.catalog.lock import read_lock, render
    from mtlsgw.daemon.loading import read_config
    from mtlsgw.daemon.state import as_owner
    from mtlsgw.daemon.upgrade import commit, plan_upgrade
    from pki.files import replace_file

    if version and back:
        raise click.UsageError("give --to or --back, not both")
    loaded = read_config(config)
    if backend not in (known := loaded.settings.backends):
        raise UserError(f"{backend!r} is not a backend in {config}; there are: {', '.join(known)}")
    click.echo("Installing that version, and comparing it with the present one.", err=True)
    plan = as_owner(
        loaded, lambda: trio.run(plan_upgrade, loaded, backend, version, back, leaf, untried)
    )
    if isinstance(plan, str):
        return click.echo(plan)
    lock, path = read_lock(loaded.settings), loaded.settings.lock_file
    if backend in lock.backends and plan.after.failure:
        raise UserError(
            f"{backend} is locked, but did not list its tools: {plan.after.failure}"
            + plan.after.advice
        )
    _echo_plan(backend, plan, lock.backends.get(backend))
    if not yes:
        click.confirm("Switch to it?", abort=True)
    is_locked = backend in lock.backends
    if is_locked:  # First, since this is the step that may be forbidden.
        lock.backends[backend] = plan.after.tools
        lock.packages[backend] = plan.new.release.locked(plan.spec)
        replace_file(path, render(lock))
    as_owner(loaded, lambda: trio.run(commit, loaded, backend, plan))
    if is_locked:
        click.echo(f"Wrote {path}. The gateway switches when it is reloaded with that file.")
    elif plan.old.key != plan.spec.key:
        click.echo("The gateway switches when it is reloaded with the new command.")
    else:
        click.echo(f"The gateway switches now. `mtlsgw upgrade {backend} --back` undoes this.")


def _echo_plan(backend: str, plan: "UpgradePlan", locked: "dict[str, Json] | None") -> None:
    from mtlsgw.catalog.lock import differences
    from pki.names import printable

    old, new = plan.old, plan.new.release
    what = "new dependencies" if old.version == new.version else f"{old.version} to {new.version}"
    changes = differences(plan.before.tools if locked is None else locked, plan.after.tools)
    echo_differences(backend, changes)
    click.secho(printable(f"{backend}: {new.name}, {what}"), bold=True)
    if plan.after.failure:
        click.echo(f"Its tools cannot be compared, since it lists none here: {plan.after.failure}")
    elif plan.before.failure and locked is None:
        click.echo(f"All its tools show as added, since {old.version} fails: {plan.before.failure}")
    elif not changes:
        click.echo("Its tools are unchanged.")
    for kind in ("added", "removed", "changed"):
        if names := [each.tool for each in changes if each.change == kind]:
            click.echo(printable(f"Tools {kind}: {', '.join(names)}"))
    for problem in plan.new_problems:
        click.secho(f"Warning: {problem}", fg="yellow")
