import errno
import os
import time
from types import SimpleNamespace

import pytest

from mtlsgw import ratelimit
from mtlsgw.audit import appender, writer
from tests.audit.logs import open_log


@pytest.fixture
def clock(monkeypatch):
    """The log's clock, which moves only when a test sets `now`."""
    fake = SimpleNamespace(now=float(int(time.time())))
    fake.time = fake.monotonic = lambda: fake.now
    for module in (appender, writer, ratelimit):
        monkeypatch.setattr(module, "time", fake)
    return fake


@pytest.fixture
def log(tmp_path, clock):
    opened = open_log(tmp_path / "state")
    yield opened
    opened.close()


@pytest.fixture
def disk(monkeypatch):
    """Takes `room` more bytes of records, then writes short and fails as a full disk does."""
    state, write = SimpleNamespace(room=2**40), os.write

    def write_what_fits(descriptor, data):
        if not data.startswith((b'{"seq"', bytes(100))):
            return write(descriptor, data)
        if not state.room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = write(descriptor, data[: state.room])
        state.room -= written if written == len(data) else 0
        return written

    monkeypatch.setattr(os, "write", write_what_fits)
    return state
