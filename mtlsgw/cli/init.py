"""mtlsgw init"""

from pathlib import Path

import click

from mtlsgw.cli._shared import echo_json, json_option
from pki.cli._options import ANY_PATH, EXISTING_FILE, passphrase_option


@click.command()
@click.argument("folder", type=ANY_PATH, default=".")
@click.option(
    "--import",
    "client_file",
    type=EXISTING_FILE,
    help="Take the servers from an MCP client's file, such as Claude's, VS Code's or Codex's.",
)
@click.option(
    "--share",
    multiple=True,
    is_flag=False,
    flag_value="*",
    metavar="[SERVER]",
    help="Let everyone who is granted this imported server use your tokens, folders and data for"
    " it. May be repeated. With no name: every server.",
)
@click.option(
    "--host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="A host name or address by which other machines will connect. May be repeated.",
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help="Where to listen. [default: 127.0.0.1:8443, or 0.0.0.0:8443 with --host]",
)
@click.option("--name", help="The gateway's name, for certificates that are bound to it.")
@passphrase_option
@click.option("--no-passphrase", is_flag=True, help="Leave the CA's key unencrypted, for a trial.")
@json_option
def command(
    folder: Path,
    client_file: Path | None,
    share: tuple[str, ...],
    hosts: tuple[str, ...],
    listen: str | None,
    name: str | None,
    passphrase_file: Path | None,
    no_passphrase: bool,
    as_json: bool,
) -> None:
    """Set up a gateway's folder in one step.

    Writes a CA, the gateway's certificate, an admin identity and a commented gateway.yaml into
    FOLDER (by default, this one). Without --import, the one backend is the demo's.
    """
    from mtlsgw.starter import folder as starter
    from mtlsgw.starter.draft import choose_sandboxes, sample_draft
    from mtlsgw.starter.importing.servers import import_servers
    from pki.cli._prompts import can_ask, new_passphrase

    if share and not client_file:
        raise click.UsageError("--share is for imported servers; give --import FILE too")
    site = starter.plan_gateway(folder, name, listen, hosts)
    drafts = [sample_draft()]
    if client_file:
        drafts = import_servers(client_file, share, at_terminal=can_ask())
    choose_sandboxes(drafts)
    site = starter.with_drafts(site, drafts)
    starter.create_gateway(site, new_passphrase(passphrase_file, no_passphrase))
    if as_json:
        echo_json(starter.gateway_as_json(site))
    else:
        click.echo(starter.describe_gateway(site))
