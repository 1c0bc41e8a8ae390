"""Running the official suite, and the hop that gives it a client certificate."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import trio
import yaml

TOOLS = Path(__file__).parents[2] / ".tools"
SUITE = TOOLS / "conformance/node_modules/@modelcontextprotocol/conformance"
BACKEND = Path(__file__).parent / "backend"
REVISIONS = {"modern": "2026-07-28", "legacy": "2025-11-25"}


def scored(version):
    return yaml.safe_load((SUITE / f"requirements/{REVISIONS[version]}.yaml").read_text())["server"]


async def run_suite(port, version, folder):
    """By scenario: the id and message of each check that failed or drew a warning."""
    command = [TOOLS / "node/bin/node", SUITE / "dist/index.js", "server", "-o", folder]
    command += ["--url", f"http://127.0.0.1:{port}/mcp", "--requirements", REVISIONS[version]]
    await trio.run_process(command, check=False, stdout=subprocess.DEVNULL)
    return {_scenario(path): _failures(path) for path in folder.glob("*/checks.json")}


def _scenario(path):
    return re.match(r"server-(.+)-\d{4}-\d\d-\d\dT", path.parent.name)[1]


def _failures(path):
    checks = json.loads(path.read_text())
    bad = (check for check in checks if check["status"] in ("FAILURE", "WARNING"))
    return {check["id"]: check.get("errorMessage") for check in bad}


async def hop(plain, *, port, context):
    """Carry one connection's bytes, unread, into mutual TLS. The suite cannot do that itself."""
    secure = await trio.open_ssl_over_tcp_stream(
        "127.0.0.1", port, ssl_context=context, https_compatible=True
    )
    async with plain, secure, trio.open_nursery() as nursery:
        nursery.start_soon(_copy, plain, secure, nursery.cancel_scope)
        nursery.start_soon(_copy, secure, plain, nursery.cancel_scope)


async def _copy(source, sink, both_ways):
    with suppress(trio.BrokenResourceError):
        async for data in source:
            await sink.send_all(data)
    both_ways.cancel()
