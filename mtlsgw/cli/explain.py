"""mtlsgw explain"""

from pathlib import Path

import click

from mtlsgw.cli._shared import bare_config_option, echo_columns, echo_json, json_option


@click.command()
@click.argument("cert", type=click.Path(exists=True, path_type=Path))
@click.argument("tool")
@click.argument("arguments", metavar="[JSON]", required=False)
@bare_config_option
@json_option
def command(cert: Path, tool: str, arguments: str | None, config: Path, as_json: bool) -> None:
    """Show how the gateway would decide a call, and by which rule.

    CERT is a certificate, an identity folder or an identity's zip. Without JSON, the question is
    whether the tool is listed for it. No call is made or counted. Exits with 1 if the answer is no.
    """
    import trio

    from mtlsgw.daemon.explain import explain

    answer = trio.run(explain, config, cert, tool, arguments)
    if as_json:
        echo_json(answer.as_json())
    else:
        echo_columns(answer.as_rows())
    if answer.refusal:
        raise SystemExit(1)
