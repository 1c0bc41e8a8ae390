import pytest

from tests.console import parts
from tests.store.conftest import postgres
from tests.support.gateway import Gateway

__all__ = ["postgres"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One gateway for a module's tests, which keep apart by the names that they use."""
    gateway = Gateway(tmp_path_factory.mktemp("site"))
    try:
        yield parts.start(gateway)
    finally:
        gateway.close()
