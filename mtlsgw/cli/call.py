"""mtlsgw call"""

import json
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import click

from mtlsgw.cli._shared import client_options, echo_json, json_option
from pki.errors import UserError

if TYPE_CHECKING:
    from mtlsgw.client.messages import Incoming
    from mtlsgw.client.target import Target


@click.command()
@click.argument("tool")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--idempotency-key", metavar="KEY", help="Run at most once under this key.")
@client_options
@json_option
def command(
    target: "Target", tool: str, arguments: str, idempotency_key: str | None, as_json: bool
) -> None:
    """Call a tool, and print what it answers.

    JSON is an object of arguments; `-` reads it from standard input. A refusal or an error of the
    tool ends with status 1 and names the reason.

    \b
      mtlsgw call web_search '{"query": "mutual TLS"}'
    """
    import trio

    from mtlsgw.client.failures import Failure
    from mtlsgw.protocol.messages import member
    from mtlsgw.protocol.refusals import REASON_KEY

    if idempotency_key == "":  # An unset shell variable must not turn the protection off.
        raise UserError("--idempotency-key is empty; give a key, or leave the option out")
    parsed = _parse(sys.stdin.buffer.read() if arguments == "-" else arguments)
    try:
        result = trio.run(_call, target, tool, parsed, idempotency_key)
    except Failure as failure:
        if as_json:
            echo_json({"error": failure.as_error()})
        raise
    if as_json:
        echo_json(result)
    if result.get("isError"):
        reason = member(result, "_meta", REASON_KEY) or "tool_error"
        raise Failure(reason, _as_text(result) or f"{tool} failed")
    if not as_json:
        _show(_as_text(result))


async def _call(
    target: "Target", tool: str, arguments: dict[str, Any], key: str | None
) -> dict[str, Any]:
    from mtlsgw.client.session import open_session

    async with open_session(target) as session:
        await session.prepare()
        return await session.call(tool, arguments, idempotency_key=key, progress=_show_progress)


async def _show_progress(notification: "Incoming") -> None:
    from pki.names import printable

    is_progress = notification.method == "notifications/progress"
    if is_progress and (text := notification.part("params", "message")):
        click.echo(printable(str(text)), err=True)


def _parse(text: str | bytes) -> dict[str, Any]:
    advice = (
        """write an object in single quotes, as in '{"query": "text"}', or pass - and pipe it"""
    )
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_not_json)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the arguments are not valid JSON ({error}); {advice}") from None
    if not isinstance(parsed, dict):
        raise UserError(f"the arguments are not a JSON object; {advice}")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise UserError(f"the arguments have {name!r} twice; keep one")
        members[name] = value
    return members


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _as_text(result: dict[str, Any]) -> str:
    if not result.get("content") and "structuredContent" in result:
        return json.dumps(result["structuredContent"], indent=2)
    return "\n".join(map(_block_as_text, result.get("content") or ()))


def _block_as_text(block: object) -> str:
    match block:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"type": "resource_link", "uri": str(uri)}:
            return uri
        case {"mimeType": str(kind)} | {"type": str(kind)}:
            return f"[{kind}; --json shows it]"
    return json.dumps(block)


def _show(text: str) -> None:
    """Print a tool's text: unchanged to a pipe, with control characters escaped to a terminal."""
    from mtlsgw.client.failures import terminal_safe

    shown = terminal_safe(text) if sys.stdout.isatty() else text
    click.echo(shown.encode(errors="replace"), nl=bool(text) and not text.endswith("\n"))
