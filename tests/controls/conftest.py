from contextlib import closing

import pytest

from tests.controls.scenario import Scenario
from tests.support.gateway import Gateway


@pytest.fixture
def scenario(gateway):
    with closing(Scenario(gateway)) as scenario:
        yield scenario


@pytest.fixture(scope="module")
def shared_scenario(tmp_path_factory):
    """For a module to open once. Its tests keep apart by the tools or names that they use."""
    folder = tmp_path_factory.mktemp("scenario")
    with closing(Gateway(folder)) as gateway, closing(Scenario(gateway)) as scenario:
        yield scenario
