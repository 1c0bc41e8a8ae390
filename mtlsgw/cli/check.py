"""mtlsgw check"""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from mtlsgw.cli._shared import as_option, bare_config_option, echo_json, json_option


@click.command()
@click.argument("backend", required=False)
@as_option
@bare_config_option
@json_option
def command(backend: str | None, leaf: bytes | None, config: Path, as_json: bool) -> None:
    """Check a configuration as `serve` would, start each backend, and report every problem.

    With BACKEND, it starts only that one. It proposes the paths and hosts that a sandbox lacks.
    It is safe beside a running gateway. Started by root, it runs as the owner of the state.
    """
    import logging

    import trio

    from mtlsgw.daemon.check import check
    from pki.names import printable

    logging.disable()  # All that matters is in the findings.
    findings = trio.run(partial(check, only=backend), config, leaf)
    if as_json:
        echo_json(asdict(findings))
        raise SystemExit(bool(findings.errors))
    for name, tools in findings.backends.items():
        click.echo(f"backend {name}: started, {tools} tool{'s' * (tools != 1)}")
    if findings.held:
        click.echo(f"held for approval: {printable(', '.join(findings.held))}")
    kinds = {"note": findings.notes, "warning": findings.warnings, "error": findings.errors}
    for label, texts in kinds.items():
        for text in texts:
            click.echo(f"{label}: " + "\n".join(map(printable, text.split("\n"))), err=True)
    if count := len(findings.errors):
        raise click.ClickException(f"{config} has {count} error{'s' * (count != 1)}")
    count = len(findings.warnings)
    caveat = f", with {count} warning{'s' * (count != 1)}" if count else ""
    checked = f"backend {backend}" if backend else config
    click.echo(f"{checked} is ready to serve{caveat}")
