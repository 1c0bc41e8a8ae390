"""The official suite, as an older client of a server that asks in the Python SDK's usual way."""

import pytest

from tests.conformance.suite import assert_conforms, through_gateway

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]


async def test_an_older_client_passes_every_scenario(gateway, nursery, tmp_path):
    failures = await through_gateway(gateway, nursery, "high-level", "legacy", tmp_path / "results")
    assert_conforms(failures, "legacy")
