"""The official suite: against the fixture alone, then through the gateway in every pairing."""

import socket
import subprocess
import sys

import pytest

from tests.conformance.suite import BACKEND, COUNTS, assert_conforms, run_suite, through_gateway

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]

# Checks that a 2026-07-28 client cannot put to a legacy backend, whatever stands between them.
INEXPRESSIBLE = {
    "sep-2322-elicitation-incomplete": "wants the key user_name; legacy requests have no key",
    "sep-2322-ignore-unexpected-params": "answers under that key before anything was asked",
    "sep-2322-multiple-inputs-incomplete": "wants three requests at once; legacy ones come singly",
}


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
    results = tmp_path / "results"
    failures = await through_gateway(gateway, nursery, backend_version, client_version, results)
    mixed = (client_version, backend_version) == ("modern", "legacy")
    assert_conforms(failures, client_version, INEXPRESSIBLE if mixed else ())
