"""mtlsgw setup"""

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from mtlsgw.cli._shared import FILE, passphrase_option
from mtlsgw.cli.whoami import show_identity
from mtlsgw.client.onboarding.apps import APPS
from mtlsgw.settings.stored_identities import identities_folder
from pki.errors import UserError


@click.command()
@click.argument("source", metavar="FILE", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--client", required=True, type=click.Choice(list(APPS)), help="The MCP client to set up."
)
@click.option("--print", "only_print", is_flag=True, help="Show the entry; leave the client alone.")
@click.option("--name", default="mtlsgw", show_default=True, help="The entry's name.")
@click.option("--replace", is_flag=True, help="Replace another server's entry of that name.")
@click.option("--client-config", type=FILE, help="The client's file, if not in its usual place.")
@click.option("--url", metavar="URL", help="The gateway, if FILE does not name it.")
@click.option("--key", type=FILE, help="Your key, if you made it with `mtlsgw-ca request`.")
@passphrase_option
def command(
    source: Path,
    client: str,
    only_print: bool,
    name: str,
    replace: bool,
    client_config: Path | None,
    url: str | None,
    key: Path | None,
    passphrase_file: Path | None,
) -> None:
    """Store your identity, and add the gateway to an MCP client.

    FILE is the zip that `mtlsgw-ca issue NAME --url URL --zip` made, or an identity folder.
    """
    from mtlsgw.client.onboarding.entries import Configuration, entry_for, render
    from mtlsgw.client.onboarding.identities import read_identity

    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise UserError(f"--name {name!r}: some clients take only letters, digits, _ and -")
    app, home = APPS[client], identities_folder()
    identity = read_identity(source, home, url=url, key=key, passphrase_file=passphrase_file)
    entry = entry_for(app, identity.folder, passphrase_file)
    path = client_config or app.locate()
    configuration = None if only_print else Configuration(app, path)
    if configuration:  # This can fail, so it comes before anything is written.
        configuration.merge(name, entry, identity.folder, replace)

    if aside := identity.store():
        _say(f"Moved your earlier identity to {aside}")
    _say(f"Stored your identity in {identity.folder}")
    if configuration:
        backup = configuration.save()
        _say(f"The entry {name!r} is in {path}" + (f" (backup: {backup.name})" if backup else ""))
        _say(f"Restart {app.title} to use it.\n")
    else:
        _say(f"Add this to {path}:\n")
        click.echo(render(app, name, entry))
    with redirect_stdout(sys.stderr if only_print else sys.stdout):
        _try_it(identity.folder, passphrase_file)


def _say(text: str) -> None:
    click.echo(text, err=True)


def _try_it(folder: Path, passphrase_file: Path | None) -> None:
    from mtlsgw.client.target import Target

    try:
        show_identity(Target.of(folder, passphrase_file=passphrase_file))
    except UserError as error:
        raise UserError(f"that is done, but {error}\n`mtlsgw whoami` tries again.") from None
