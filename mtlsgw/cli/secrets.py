"""mtlsgw secrets"""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from mtlsgw.cli._shared import config_option, echo_json, json_option
from pki.errors import UserError

if TYPE_CHECKING:
    from mtlsgw.secrets.broker import SecretInfo, Secrets

T = TypeVar("T")


@click.group()
def command() -> None:
    """Manage the secrets that backends use.

    A running gateway picks up a change within a second or two.
    """


@command.command("set", context_settings={"allow_extra_args": True})
@click.argument("name")
@click.option(
    "--file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Watch this file, and use whatever it holds: for a token that something else renews.",
)
@config_option
def set_secret(name: str, file: Path | None, config: Path) -> None:
    """Store a secret, from a prompt or from standard input."""
    from mtlsgw.secrets.broker import check_secret_name
    from mtlsgw.secrets.values import COMMON_TEXT, is_common_text, read_value

    if click.get_current_context().args or "=" in name:
        raise UserError("an argument shows in the process list; type the value or pipe it in")
    check_secret_name(name)
    if file is None:
        value = input_secret(name)
        _with_secrets(config, lambda secrets: secrets.set(name, value))
    else:
        value = read_value(file, name)
        _with_secrets(config, lambda secrets: secrets.watch(name, file))
    click.echo(f"{name} now follows {file}." if file else f"Stored {name}.")
    if is_common_text(value):
        click.echo(f"Its value {COMMON_TEXT}.", err=True)
    for entry in _listing(config, name):
        for backend in sorted({*entry.used_by} - {*entry.granted}):
            click.echo(f"{backend} uses it; allow that with: mtlsgw secrets grant {name} {backend}")


@command.command("list")
@config_option
@json_option
def list_secrets(config: Path, as_json: bool) -> None:
    """Show each secret's source and grants, but never its value."""
    entries = _listing(config)
    if as_json:
        return echo_json([vars(entry) for entry in entries])
    width = max((len(entry.name) for entry in entries), default=0)
    for entry in entries:
        click.echo(f"{entry.name:{width}}  {_describe(entry)}")
    if not entries:
        click.echo("There are no secrets. Add one with: mtlsgw secrets set NAME")


@command.command()
@click.argument("name")
@config_option
def remove(name: str, config: Path) -> None:
    """Delete a secret and its grants. Backend processes that have it are stopped."""
    if not _with_secrets(config, lambda secrets: secrets.remove(name)):
        raise UserError(f"no secret named {name!r} is stored; see `mtlsgw secrets list`")
    click.echo(f"Removed {name} and its grants.")


@command.command()
@click.argument("name")
@click.argument("backend")
@config_option
def grant(name: str, backend: str, config: Path) -> None:
    """Let a backend have a secret."""
    from mtlsgw.config import load_config
    from mtlsgw.secrets.broker import WEBHOOK

    backends = load_config(config).settings.backends
    if backend not in (*backends, WEBHOOK):
        known = ", ".join(backends) or "none"
        raise UserError(f"{config} has no backend {backend!r} (it has {known}); add it there first")
    _with_secrets(config, lambda secrets: secrets.grant(name, backend))
    click.echo(f"Granted {name} to {backend}.")
    if not any(entry.source for entry in _listing(config, name)):
        click.echo(f"Unless it is a systemd credential, it needs: mtlsgw secrets set {name}")


@command.command()
@click.argument("name")
@click.argument("backend")
@config_option
def ungrant(name: str, backend: str, config: Path) -> None:
    """Take a secret from a backend. Its processes that have the secret are stopped."""
    if not _with_secrets(config, lambda secrets: secrets.ungrant(name, backend)):
        raise UserError(f"{name!r} is not granted to {backend!r}; see `mtlsgw secrets list`")
    click.echo(f"{backend} no longer has {name}.")


def input_secret(name: str) -> str:
    """Read a secret's value from a hidden prompt, or else from standard input."""
    from mtlsgw.secrets.values import MAX_BYTES, clean_value, decode_value

    what = f"the secret {name}"
    if sys.stdin.isatty():
        return clean_value(click.prompt(f"Value of {name}", hide_input=True, err=True), what)
    return decode_value(sys.stdin.buffer.read(2 * MAX_BYTES), what)


def _describe(entry: "SecretInfo") -> str:
    parts = [f"file {entry.file}" if entry.file else entry.source or "no value here"]
    parts.append(f"granted to {', '.join(entry.granted) or 'nothing'}")
    if waiting := [backend for backend in entry.used_by if backend not in entry.granted]:
        parts.append(f"wanted by {', '.join(waiting)}")
    return "; ".join(parts)


def _listing(config: Path, name: str | None = None) -> "list[SecretInfo]":
    entries = _with_secrets(config, lambda secrets: secrets.listing())
    return [entry for entry in entries if name in (None, entry.name)]


def _with_secrets(path: Path, work: "Callable[[Secrets], Awaitable[T]]") -> T:
    """Open the store of the configuration at `path`, and run `work` on its secrets."""
    from contextlib import closing

    import trio

    from mtlsgw.config import load_config
    from mtlsgw.protocol.refusals import Refused
    from mtlsgw.secrets.broker import Secrets
    from mtlsgw.secrets.storage import load_keys, open_store

    async def run() -> T:
        with closing(open_store(config)) as store:
            return await work(Secrets(config, store, load_keys(config)))

    config = load_config(path)
    try:
        return trio.run(run)
    except Refused as refusal:
        raise UserError(f"cannot use the store: {refusal.detail}") from None
