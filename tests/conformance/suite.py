"""Running the official suite, and the hop that gives it a client certificate."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio
import yaml

from tests.support.gateway import eventually, tls_context

TOOLS = Path(__file__).parents[2] / ".tools"
SUITE = TOOLS / "conformance/node_modules/@modelcontextprotocol/conformance"
BACKEND = Path(__file__).parent / "backend"
REVISIONS = {"modern": "2026-07-28", "legacy": "2025-11-25"}
COUNTS = {"modern": 37, "legacy": 30}
UNSCORED = {
    "modern": [
        "http-header-validation",
        "http-custom-header-server-validation",
        "json-schema-2020-12",
    ],
    "legacy": ["server-session-lifecycle", "json-schema-2020-12"],
}


def scored(version):
    return yaml.safe_load((SUITE / f"requirements/{REVISIONS[version]}.yaml").read_text())["server"]


def assert_conforms(failures, version, excused=()):
    scenarios = scored(version)
    assert len(scenarios) == COUNTS[version]
    found = {name: failures[name] for name in scenarios + UNSCORED[version] if failures[name]}
    clean = len(set(scenarios) - set(found))
    print(f"{clean} of {len(scenarios)} scored scenarios pass with no failure and no warning")
    assert {check for checks in found.values() for check in checks} <= set(excused), found


async def through_gateway(gateway, nursery, mode, version, folder):
    """`run_suite` as a client of that version, with the fixture in that mode behind the gateway."""
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    port = listener.socket.getsockname()[1]
    fixture = {"command": [sys.executable, str(BACKEND), mode], "allow_roots": True}
    if mode == "modern":  # It speaks both versions, and would start in the client's.
        fixture["protocol"] = REVISIONS[mode]
    gateway.start(backends={"fixture": fixture}, origins=[f"http://127.0.0.1:{port}"])
    granted = {"tools": ["fixture/*"], "resources": ["*"], "prompts": ["*"]}
    client = gateway.client("suite", REVISIONS[version], **granted)
    eventually(client.tools)
    assert client.call("test_simple_text").text  # Some checks wait less than a child's start.
    into_tls = partial(hop, port=gateway.port, context=tls_context(client.identity))
    await nursery.start(trio.serve_listeners, into_tls, [listener])
    return await run_suite(port, version, folder)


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
