"""Options and output that several commands share."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mtlsgw.settings.stored_identities import identities_folder
from pki.commands import together
from pki.errors import UserError

if TYPE_CHECKING:
    from mtlsgw.catalog.lock import Difference

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

# Commands that connect to a gateway

# `mtlsgw.client.api.request`, bound to one gateway: `api(method, path, body)`.
Api = Callable[..., Any]

FILE = click.Path(dir_okay=False, readable=False, path_type=Path)

passphrase_option = click.option(
    "--passphrase-file",
    type=FILE,
    envvar="MTLSGW_PASSPHRASE_FILE",
    show_envvar=True,
    help="A file with the key's passphrase, if it has one.",
)
_target_options = together(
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

    return _target_options(with_target)


def api_options(command: Callable[..., None]) -> Callable[..., None]:
    """As `client_options`, but pass on `api`, which sends a request to that gateway's JSON API."""

    @functools.wraps(command)
    def with_api(target: Any, **rest: Any) -> None:
        from mtlsgw.client.api import request

        command(api=functools.partial(request, target), **rest)

    return client_options(with_api)


def can_prompt() -> bool:
    """Whether standard input is a terminal."""
    return sys.stdin is not None and sys.stdin.isatty()


def _only_stored_identity() -> Path | None:
    stored = sorted(path.parent for path in identities_folder().glob("[!.]*/cert.pem"))
    if len(stored) > 1:
        choices = "".join(f"\n  {folder}" for folder in stored)
        raise UserError(f"several identities are stored; choose one with --identity:{choices}")
    return stored[0] if stored else None


# Commands on the gateway's host

LOCAL_CONFIG, SERVICE_CONFIG = Path("gateway.yaml"), Path("/etc/mtlsgw/gateway.yaml")


def _default_config() -> Path:
    installed = os.path.isdir(SERVICE_CONFIG.parent) and not os.path.lexists(LOCAL_CONFIG)
    return SERVICE_CONFIG if installed else LOCAL_CONFIG


# `--config` without a change of user, for a command that only reads the state or that calls
# `enter_state` itself.
bare_config_option = click.option(
    "--config",
    "-c",
    type=click.Path(dir_okay=False, path_type=Path),
    default=_default_config,
    envvar="MTLSGW_CONFIG",
    show_default=f"{LOCAL_CONFIG}, or else {SERVICE_CONFIG}",
    show_envvar=True,
    help="The gateway's configuration file.",
)


def as_option(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--as`, and pass on its certificate as `leaf`. It is read before root is dropped."""

    def read(_context: click.Context, _option: click.Parameter, path: Path | None) -> bytes | None:
        from mtlsgw.daemon.loading import read_certificate

        return read_certificate(path) if path else None

    return click.option(
        "--as",
        "leaf",
        metavar="CERT",
        type=click.Path(exists=True, path_type=Path),
        callback=read,
        help="A certificate or identity folder. A backend that lists nothing without a caller's"
        " values is started with this one's, and with its login.",
    )(command)


def config_option(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--config`, and run the command as the user who owns the gateway's state."""

    @functools.wraps(command)
    def entering(*arguments: Any, config: Path, **options: Any) -> Any:
        from mtlsgw.config import load_config
        from mtlsgw.daemon.state import enter_state

        loaded = load_config(config)
        enter_state(loaded)
        return command(*arguments, config=loaded.path, **options)

    return bare_config_option(entering)


# Output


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


def echo_differences(backend: str, found: "list[Difference]") -> None:
    """Show how a backend's tools have changed, each as a diff."""
    from pki.names import printable

    for difference in found:
        click.secho(f"{backend}/{printable(difference.tool)}: {difference.change}", bold=True)
        for line in difference.lines():
            click.secho(f"  {line}", fg={"+": "green", "-": "red"}.get(line[0]))
