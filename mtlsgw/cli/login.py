"""mtlsgw login"""

import sys

import click

from mtlsgw.cli._shared import Api, api_options, can_prompt


@click.command()
@click.argument("backend")
@click.option("--name", help="Only this one of the backend's secrets.")
@click.option("--forget", is_flag=True, help="Remove your secrets for the backend.")
@api_options
def command(api: Api, backend: str, name: str | None, forget: bool) -> None:
    """Give a backend your own token, from a prompt or from standard input.

    The gateway stores it encrypted, passes it only to your own process of that backend, and shows
    it to nobody.
    """
    from mtlsgw.secrets.values import COMMON_TEXT, is_common_text
    from pki.names import printable

    if forget:
        removed = api("POST", "logout", {"backend": backend})["secrets"]
        return click.echo(f"Removed: {printable(', '.join(removed)) or 'nothing was stored'}.")
    needed = api("POST", "login/needs", {"backend": backend})["secrets"]
    secrets = _read([name] if name else [printable(each) for each in needed], backend)
    api("POST", "login", {"backend": backend, "secrets": secrets})
    click.echo(f"Stored your {', '.join(secrets)} for {backend}.")
    for each in (each for each, value in secrets.items() if is_common_text(value.strip())):
        click.echo(f"Your {each} {COMMON_TEXT}.", err=True)


def _read(names: list[str], backend: str) -> dict[str, str]:
    from mtlsgw.secrets.values import MAX_BYTES, decode_value

    if can_prompt():
        return {
            n: click.prompt(f"Your {n} for {backend}", hide_input=True, err=True) for n in names
        }
    if len(names) > 1:
        raise click.UsageError(
            f"{backend} takes {', '.join(names)}; pipe in one at a time, with --name"
        )
    data = sys.stdin.buffer.read(2 * MAX_BYTES)
    return {names[0]: decode_value(data, f"your {names[0]}")}
