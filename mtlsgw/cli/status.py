"""mtlsgw status"""

import time
from collections.abc import Iterator
from typing import Any

import click

from mtlsgw.cli._shared import Api, api_options, echo_columns, echo_json, json_option
from mtlsgw.cli.block import describe_block
from pki.durations import describe_moment
from pki.names import counted

EXPIRY_LABELS = {"crl": "CRL", "ca": "CA", "server": "Certificate"}


@click.command()
@api_options
@json_option
def command(api: Api, as_json: bool) -> None:
    """Show backends, last errors, expiries, blocks and the last reload (role admin)."""
    status = api("GET", "status")  # An older gateway gives fewer fields.
    if as_json:
        echo_json(status)
    else:
        echo_columns([*_gateway(status), *_backends(status), *_trust(status)])


def _when(moment: float) -> str:
    return describe_moment(moment, time.time())


def _gateway(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    name, reload, audit = status["gateway"] or "mtlsgw", status["reload"], status["audit"]
    yield "Gateway", f"{name} {status['version']}, started {_when(status['started'])}"
    if status.get("unready"):
        yield "", f"NOT READY: {status['unready']}"
    if reload["error"]:
        yield "Configuration", f"{status['config']}; the reload {_when(reload['time'])} FAILED:"
        yield from (("", line) for line in reload["error"].splitlines())
    else:
        yield "Configuration", f"{status['config']}, loaded {_when(reload['time'])}"
    health = "written" if audit["healthy"] else "NOT WRITABLE, so calls are refused"
    yield "Audit log", f"{health}; {audit['free_bytes'] / 2**30:.1f} GiB free"
    if found := status.get("verification"):
        yield from (("", line) for line in _verification(found))


def _verification(found: dict[str, Any]) -> Iterator[str]:
    when = _when(found["verified"]) if found["verified"] else "never"
    unsigned = found.get("unsigned", ())
    yield {
        "intact": f"intact{' where signed' if unsigned else ''}; verified {when}",
        "verifying": "being verified",
        "unverified": f"NOT VERIFIED: {found['error']}",
        "damaged": "DAMAGED. Find out why; then `mtlsgw audit accept` ends this alarm.",
        "accepted": f"has damage that was accepted, and no other; verified {when}",
    }[found["state"]]
    for each in found["damage"]:
        accepted = f", accepted by {each['accepted_by']}" if each["accepted_by"] else ""
        yield f"  {each['summary']} (found {_when(each['found'])}{accepted})"
    if more := found["problems"] - len(found["damage"]):
        yield f"  and {more} more"
    yield from unsigned


def _backends(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for backend in status["backends"]:
        withheld = f", {backend['withheld']} withheld" if backend.get("withheld") else ""
        counts = (
            f"{counted(backend['tools'] or 0, 'tool')}{withheld}, {backend['children']} running"
        )
        yield f"Backend {backend['name']}", f"{backend['state']}; {counts}"
        if package := backend.get("package"):
            yield "", f"runs {package['name']} {package['version']}"
        for each in backend.get("withheld_tools", ()):
            yield "", f"{each['tool']} is withheld: {each['why']}"
        for each in backend.get("denials", ()):
            whose = f" for {each['identity']}" if each["identity"] else ""
            yield "", f"was refused {each['target']}{whose} {_when(each['time'])}: {each['why']}"
            if each["allow"]:
                yield "", f"  to allow it, write under `sandbox`: {each['allow']}"
        if (recent := backend.get("recent")) and recent["last_error"]:
            yield "", f"{recent['summary']}. The last: {recent['last_error']}"
        if error := backend["last_error"]:
            count = f" ({backend['failures']} failures in all)" if backend["failures"] > 1 else ""
            yield "", f"last failed {_when(error['time'])}{count}: {error['why']}"
            yield from (("", f"  stderr: {line}") for line in error["stderr"])


def _trust(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for each in status["expiries"]:
        yield EXPIRY_LABELS[each["kind"]], f"{each['subject']}: ends {_when(each['not_after'])}"
    for block in status["blocks"]:
        note = f": {block['note']}" if block["note"] else ""
        origin = f", by {block['by']} {_when(block['at'])}" if block["at"] else ""  # If known.
        yield "Blocked", f"{describe_block(block)}{origin}{note}"
    yield from (("Warning", warning) for warning in status["warnings"])
