"""The official suite: against the fixture alone, then through the gateway in every pairing."""

import socket
import subprocess
import sys
from functools import partial

import pytest
import trio

from tests.conformance.suite import BACKEND, hop, run_suite, scored
from tests.support.gateway import tls_context

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]

COUNTS = {"modern": 37, "legacy": 30}
UNSCORED = {
    "modern": [
        "http-header-validation",
        "http-custom-header-server-validation",
        "json-schema-2020-12",
    ],
    "legacy": ["server-session-lifecycle", "json-schema-2020-12"],
}
# Checks that a 2026-07-28 client cannot put to a legacy backend, whatever stands between them.
INEXPRESSIBLE = {
    "sep-2322-elicitation-incomplete": "wants the key user_name; legacy requests have no key",
    "sep-2322-ignore-unexpected-params": "answers under that key before anything was asked",
    "sep-2322-multiple-inputs-incomplete": "wants three requests at once; legacy ones come singly",
}


def assert_conforms(failures, version, excused=()):
    scenarios = scored(version)
    assert len(scenarios) == COUNTS[version]
    found = {name: failures[name] for name in scenarios + UNSCORED[version] if failures[name]}
    clean = len(set(scenarios) - set(found))
    print(f"{clean} of {len(scenarios)} scored scenarios pass with no failure and no warning")
    assert {check for checks in found.values() for check in checks} <= set(excused), found


@pytest.mark.parametrize("version", COUNTS)
async def test_the_fixture_alone(version, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, BACKEND, "http", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                failures = await run_suite(listener.getsockname()[1], version, tmp_path)
            finally:
                server.kill()
    assert_conforms(failures, version)


@pytest.mark.parametrize("backend_version", COUNTS, ids="{} backend".format)
@pytest.mark.parametrize("client_version", COUNTS, ids="{} client".format)
async def test_through_the_gateway(client_version, backend_version, gateway, nursery, tmp_path):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    port = listener.socket.getsockname()[1]
    fixture = {"command": [sys.executable, str(BACKEND), backend_version], "allow_roots": True}
    gateway.start(backends={"fixture": fixture}, origins=[f"http://127.0.0.1:{port}"])
    client = gateway.client("suite", tools=["fixture/*"], resources=["*"], prompts=["*"])
    assert client.call("test_simple_text").text  # Some checks wait less than a child's start.
    into_tls = partial(hop, port=gateway.port, context=tls_context(client.identity))
    await nursery.start(trio.serve_listeners, into_tls, [listener])

    failures = await run_suite(port, client_version, tmp_path / "results")

    mixed = (client_version, backend_version) == ("modern", "legacy")
    assert_conforms(failures, client_version, INEXPRESSIBLE if mixed else ())
