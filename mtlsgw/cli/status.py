"""mtlsgw status"""

import time
from collections.abc import Iterator
from typing import Any

import click

from mtlsgw.cli._shared import Api, api_options, echo_columns, echo_json, json_option
from mtlsgw.cli.block import describe_block
from pki.durations import describe_moment

EXPIRY_LABELS = {"crl": "CRL", "ca": "CA", "server": "Certificate"}


@click.command()
@api_options
@json_option
def command(api: Api, as_json: bool) -> None:
    """Show backends, last errors, expiries, blocks and the last reload (role admin)."""
    status = api("GET", "status")
    if as_json:
        echo_json(status)
    else:
        echo_columns([*_gateway(status), *_backends(status), *_trust(status)])


def _when(moment: float) -> str:
    return describe_moment(moment, time.time())


def _gateway(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    name, reload, audit = status["gateway"] or "mtlsgw", status["reload"], status["audit"]
    yield "Gateway", f"{name} {status['version']}, started {_when(status['started'])}"
    if reload["error"]:
        yield "Configuration", f"{status['config']}; the reload {_when(reload['time'])} FAILED:"
        yield from (("", line) for line in reload["error"].splitlines())
    else:
        yield "Configuration", f"{status['config']}, loaded {_when(reload['time'])}"
    health = "written" if audit["healthy"] else "NOT WRITABLE, so calls are refused"
    yield "Audit log", f"{health}; {audit['free_bytes'] / 2**30:.1f} GiB free"


def _backends(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for backend in status["backends"]:
        counts = f"{backend['tools'] or 0} tools, {backend['children']} running"
        yield f"Backend {backend['name']}", f"{backend['state']}; {counts}"
        if error := backend["last_error"]:
            count = f" ({backend['failures']} failures in all)" if backend["failures"] > 1 else ""
            yield "", f"last failed {_when(error['time'])}{count}: {error['why']}"
            yield from (("", f"  stderr: {line}") for line in error["stderr"])


def _trust(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for each in status["expiries"]:
        yield EXPIRY_LABELS[each["kind"]], f"{each['subject']}: ends {_when(each['not_after'])}"
    for block in status["blocks"]:
        note = f": {block['note']}" if block["note"] else ""
        yield "Blocked", f"{describe_block(block)}, by {block['by']} {_when(block['at'])}{note}"
    yield from (("Warning", warning) for warning in status["warnings"])
