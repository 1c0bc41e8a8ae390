"""Options that several of the CA's commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from pki.commands import F, together

ANY_PATH = click.Path(path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _list_option(name: str, metavar: str, text: str) -> Callable[[F], F]:
    return click.option(f"--{name}", multiple=True, metavar=metavar, help=text)


dir_option = click.option(
    "--dir",
    "folder",
    type=ANY_PATH,
    metavar="DIR",
    default="ca",
    envvar="MTLSGW_CA_DIR",
    show_default=True,
    show_envvar=True,
    help="The CA's folder.",
)
passphrase_option = click.option(
    "--passphrase-file",
    type=EXISTING_FILE,
    envvar="MTLSGW_CA_PASSPHRASE_FILE",
    show_envvar=True,
    help="Read the CA key's passphrase from this file instead of asking.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
csr_option = click.option(
    "--csr", type=EXISTING_FILE, help="Certify the key in this request instead of making one."
)


signing_options = together(dir_option, passphrase_option, json_option)


def lifetime_options(default: str) -> Callable[[F], F]:
    return together(
        click.option("--days", metavar="N", help=f"How long it lasts.  [default: {default}]"),
        click.option("--valid-for", metavar="TIME", help="The same in any unit, such as 8h."),
    )


# One option for each of pki.ca.grants.GRANT_WORDS.
grant_options = together(
    _list_option("tools", "LIST", "Tools to allow: web_search, files/read_* or */*."),
    _list_option("tags", "LIST", "Allow the tools that the gateway tags so."),
    _list_option("resources", "LIST", "Backends whose resources to allow, or *."),
    _list_option("prompts", "LIST", "Backends whose prompts to allow, or *."),
    _list_option("deny", "LIST", "Tools, or tag:NAME, to refuse whatever else is allowed."),
    _list_option("access", "LIST", "Only these classes: read, write, operate, destructive."),
    _list_option("attr", "K=V", "An attribute for the gateway's rules, such as tenant=acme."),
    _list_option("gateway", "LIST", "Be valid only at gateways with these names."),
    _list_option("approves", "LIST", "Tools, or tag:NAME, whose held calls it may decide."),
    _list_option("role", "LIST", "auditor, admin, or both."),
)
