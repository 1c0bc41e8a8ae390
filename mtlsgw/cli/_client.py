"""Options and output that the client commands share."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mtlsgw.settings.stored_identities import identities_folder
from pki.errors import UserError

FILE = click.Path(dir_okay=False, readable=False, path_type=Path)

passphrase_option = click.option(
    "--passphrase-file",
    type=FILE,
    envvar="MTLSGW_PASSPHRASE_FILE",
    show_envvar=True,
    help="A file with the key's passphrase, if it has one.",
)
OPTIONS = (
    click.option(
        "--url",
        metavar="URL",
        envvar="MTLSGW_URL",
        show_envvar=True,
        help="The gateway. By default, the URL stored in the identity folder.",
    ),
    click.option(
        "--identity",
        type=click.Path(readable=False, path_type=Path),
        metavar="DIR",
        envvar="MTLSGW_IDENTITY",
        show_envvar=True,
        help="A folder with cert.pem, key.pem and ca.pem. By default, the one that setup stored.",
    ),
    click.option("--cert", type=FILE, help="Your certificate, in place of the folder's."),
    click.option("--key", type=FILE, help="Your private key, in place of the folder's."),
    click.option("--ca", type=FILE, help="The gateway's CA, in place of the folder's."),
    passphrase_option,
    click.option(
        "--token-file",
        type=FILE,
        envvar="MTLSGW_TOKEN_FILE",
        show_envvar=True,
        help="For a delegate: a file with its person's access token, read again when it changes.",
    ),
)


def client_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that name a gateway and an identity, and pass them on as one `target`."""

    @functools.wraps(command)
    def with_target(url: str | None, identity: Path | None, **rest: Any) -> None:
        from mtlsgw.client.target import Target

        names = ("cert", "key", "ca", "passphrase_file", "token_file")
        files = {name: rest.pop(name) for name in names}
        # Clients start commands without a shell, so nothing has expanded a `~`.
        files = {name: path and path.expanduser() for name, path in files.items()}
        if identity is None and not (files["cert"] or files["key"]):
            identity = _only_stored_identity()
        folder = identity and identity.expanduser()
        command(target=Target.of(folder, url, **files, may_prompt=can_prompt()), **rest)

    for option in reversed(OPTIONS):
        with_target = option(with_target)
    return with_target


def can_prompt() -> bool:
    """Whether standard input is a terminal."""
    return sys.stdin is not None and sys.stdin.isatty()


def _only_stored_identity() -> Path | None:
    stored = sorted(path.parent for path in identities_folder().glob("[!.]*/cert.pem"))
    if len(stored) > 1:
        choices = "".join(f"\n  {folder}" for folder in stored)
        raise UserError(f"several identities are stored; choose one with --identity:{choices}")
    return stored[0] if stored else None


def log_to_stderr(prefix: str = "") -> None:
    import logging

    logging.basicConfig(level=logging.INFO, format=f"{prefix}%(message)s")


def echo_json(value: object) -> None:
    import json

    click.echo(json.dumps(value, indent=2))


def echo_columns(rows: list[tuple[str, str]]) -> None:
    """Print labels and texts in two aligned columns, with control characters escaped."""
    from pki.names import printable

    width = max((len(printable(left)) for left, _ in rows), default=0)
    for left, right in rows:
        click.echo(f"{click.style(printable(left).ljust(width), bold=True)}  {printable(right)}")
