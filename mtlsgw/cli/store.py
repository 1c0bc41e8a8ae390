"""mtlsgw store"""

import json
from pathlib import Path

import click

from mtlsgw.cli._shared import config_option, json_option
from mtlsgw.cli.secrets import input_secret
from pki.errors import UserError


@click.group()
def command() -> None:
    """Set up a fleet's store in PostgreSQL."""


@command.command()
@config_option
@json_option
def migrate(config: Path, as_json: bool) -> None:
    """Move this gateway's SQLite store into the empty database that `store` names.

    Stop the gateway first. Its audit log is copied to the database when it next starts.
    """
    from mtlsgw.backups import backup
    from mtlsgw.config import load_config
    from mtlsgw.protocol.refusals import Refused

    try:
        moved, kept = backup.migrate(load_config(config))
    except Refused as refusal:
        raise UserError(f"the migration did not finish: {refusal.detail}; run it again") from None
    if as_json:
        return click.echo(json.dumps({"records": moved, "old_store": str(kept)}))
    click.echo(f"Moved {moved.total()} records. The old store is {kept}; remove it when all works.")
    click.echo("Every other node needs the key that `mtlsgw store key` prints.")


@command.command()
@config_option
def key(config: Path) -> None:
    """Print the key that all nodes share. It decrypts every stored secret, so protect it."""
    from mtlsgw.config import load_config
    from mtlsgw.secrets.storage import load_keys

    click.echo(load_keys(load_config(config)).export())


@command.command()
@click.argument("name")
@config_option
def secret(name: str, config: Path) -> None:
    """Give this node a secret that `store` or `store_key` refers to: typed, or piped in."""
    from mtlsgw.config import load_config
    from mtlsgw.secrets.storage import secret_names, secret_path
    from pki.files import replace_file

    loaded = load_config(config)
    if name not in secret_names(loaded.settings):
        raise UserError(f"neither `store` nor `store_key` in {config} refers to the secret {name}")
    value = input_secret(name)
    path = secret_path(loaded, name)
    loaded.settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    replace_file(path, value.encode(), 0o600)
    click.echo(f"Stored {name} in {path}. The gateway reads it when it starts.")
