import errno
import os
import resource
import socket
import struct
import subprocess
import sys

import pytest

from mtlsgw.sandbox import host, kernel
from mtlsgw.sandbox.process import NetworkStep, SpawnSpec, spawn
from tests.sandbox.limited import _wrapped
from tests.sandbox.site import DENIED, PROBE, put, read_line, reading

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


def test_a_kernel_that_announces_more_than_it_accepts_gets_an_older_ruleset(monkeypatch):
    def rhel(function, number, fields, size, flags):
        if flags == kernel.GET_VERSION:
            return 6
        if struct.unpack("QQQ", fields)[2] & kernel.SCOPE_SIGNALS:
            raise OSError(errno.EINVAL, "Invalid argument")
        return os.open(os.devnull, os.O_RDONLY)

    monkeypatch.setattr(kernel, "call", rhel)
    assert kernel.abi.__wrapped__() == 5


@pytest.mark.parametrize(
    ("obstacle", "works", "advice"),
    [
        ("echo 1 >/proc/sys/user/max_user_namespaces", "", "allow user namespaces"),
        ("mount --bind /dev/null /proc/meminfo", "user network files", "Leave /proc uncovered"),
        ("echo 0 >/proc/sys/user/max_net_namespaces", "user files processes", "by host"),
        ("echo 0 >/proc/sys/user/max_mnt_namespaces", "user network", "modes and times"),
    ],
)
def test_the_trials_find_what_a_host_forbids(obstacle, works, advice):
    """Each obstacle is put up in namespaces of the test's own."""
    if why := host.namespaces().why:
        pytest.skip(why)
    code = """from mtlsgw.sandbox import host
from mtlsgw.settings.backend import Backend
print(*(name for name, value in vars(host.namespaces()).items() if value is True))
print(*host.shortcomings([Backend(command=('server',))]))"""
    script = f'{obstacle} && exec unshare --map-user=1000 --map-group=1000 "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", sys.executable]
    found, said = subprocess.check_output([*command, "-c", code], text=True).splitlines()
    assert found == works and advice in said


def test_where_namespaces_are_forbidden_landlock_holds_and_the_operator_is_told(gateway, tmp_path):
    if why := host.namespaces().why:
        pytest.skip(why)
    user = 'exec unshare --map-user=1000 --map-group=1000 "$@"'
    limit = f"echo 1 >/proc/sys/user/max_user_namespaces && {user}"
    with _wrapped(gateway, f"exec unshare --map-root-user sh -c '{limit}' sh"):
        gateway.start(backends={"b": {"command": PROBE}})
        code = reading(put(tmp_path / "notes"))
        assert gateway.client("alice").call("run", code=code).json == DENIED
        checked = gateway.run("check")
    for text in (gateway.log, checked.stdout + checked.stderr):
        assert "the sandbox is weaker" in text and "allow user namespaces" in text
