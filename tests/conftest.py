import signal

import pytest

from tests.support.gateway import Gateway

# A shell's background jobs ignore interrupts, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def warnings_are_errors_in_children(pytestconfig):
    """A daemon or command then crashes or reports on stderr, where `assert_no_crash` looks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONWARNINGS", ",".join(pytestconfig.getini("filterwarnings")))
        yield


@pytest.fixture
def gateway(tmp_path):
    """Not started yet: call `gateway.start(backends=...)`."""
    gateway = Gateway(tmp_path / "gateway")
    yield gateway
    gateway.close()
