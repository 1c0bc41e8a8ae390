import os
import resource
import socket
import sys

import pytest

from mtlsgw.sandbox import host
from mtlsgw.sandbox.process import NetworkStep, SpawnSpec, spawn
from tests.sandbox.site import put, read_line

LISTEN = """
import socket

def run(channel, port):
    with socket.socket(fileno=channel) as gateway, socket.create_server(("", port)) as listener:
        socket.send_fds(gateway, [b"."], [listener.fileno()])
        gateway.detach()
"""


async def test_a_child_gets_its_network_its_cgroup_and_its_limits(tmp_path):
    if not host.namespaces().network:
        pytest.skip(host.namespaces().why)
    code = "import resource as r, socket; socket.create_connection(('127.0.0.1', 80)).close()"
    ours, theirs = socket.socketpair()
    spec = SpawnSpec(
        command=[sys.executable, "-c", code + "; print(r.getrlimit(r.RLIMIT_NOFILE))"],
        env={},
        cwd="/",
        mark=2**62 + os.getpid(),
        cgroup=str(tmp_path),
        limits={resource.RLIMIT_NOFILE: 99},
        network=NetworkStep(str(put(tmp_path / "n.py", LISTEN)), {"port": 80}, theirs.fileno()),
    )
    with ours, theirs:
        async with spawn(spec) as process:
            with socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0]) as listener:
                assert await read_line(process.stdout) == "(99, 99)\n"
                listener.accept()[0].close()
    assert (tmp_path / "cgroup.procs").read_text() == "0"
