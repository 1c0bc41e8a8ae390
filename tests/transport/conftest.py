import contextlib
import functools
import logging

import pytest

from tests.transport.rig import Certificates, serving


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
async def serve(certificates, caplog):
    with contextlib.ExitStack() as client_sockets:
        yield functools.partial(serving, certificates, client_sockets)
    # The server survives its own faults by logging them, which must not hide them here.
    faults = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert [r.getMessage() for r in faults if "ASGI" not in r.getMessage()] == []


@pytest.fixture(params=[True, False], ids=["http2", "http1"])
def http2(request):
    return request.param
