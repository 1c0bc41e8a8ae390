import json
import os
import socket
import subprocess
import sys

import pytest

from mtlsgw.settings.units import Address
from mtlsgw.transport.server import open_listeners
from pki.errors import UserError

# Does what systemd does between fork and exec, then reports on each name's listeners.
ACTIVATED = """
import fcntl, json, os, sys
high = [fcntl.fcntl(int(fd), fcntl.F_DUPFD, 100) for fd in sys.argv[1:]]
for place, fd in enumerate(high, 3):
    os.dup2(fd, place)
os.environ.setdefault("LISTEN_PID", str(os.getpid()))

from mtlsgw.settings.units import Address
from mtlsgw.transport.server import open_listeners

found = {name: open_listeners(Address("127.0.0.1", 0), name) for name in ("mcp", "monitor")}
ports = {name: [s.getsockname()[1] for s in sockets] for name, sockets in found.items()}
fds = [*range(3, 3 + len(high)), *(s.fileno() for sockets in found.values() for s in sockets)]
print(json.dumps({**ports, "inheritable": any(map(os.get_inheritable, fds))}))
"""


@pytest.fixture
def pair():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        yield a, b


def activate(sockets, **environment):
    fds = [sock.fileno() for sock in sockets]
    command = [sys.executable, "-c", ACTIVATED, *map(str, fds)]
    environment = {**os.environ, "LISTEN_FDS": str(len(fds)), **environment}
    return json.loads(subprocess.check_output(command, env=environment, pass_fds=fds))


def port(sock):
    return sock.getsockname()[1]


def test_passed_sockets_are_matched_by_name_and_kept_from_children(pair):
    found = activate(pair, LISTEN_FDNAMES="monitor:mcp")
    assert found == {"monitor": [port(pair[0])], "mcp": [port(pair[1])], "inheritable": False}


def test_sockets_with_no_name_of_ours_are_for_mcp(pair):
    found = activate(pair, LISTEN_FDNAMES="mtlsgw.socket:mtlsgw.socket")
    assert found["mcp"] == list(map(port, pair))
    assert found["monitor"][0] not in found["mcp"]


def test_sockets_meant_for_another_process_are_left_alone(pair):
    assert activate(pair, LISTEN_PID="1")["mcp"][0] not in map(port, pair)


def test_a_name_is_bound_at_one_port_and_kept_from_children():
    listeners = open_listeners(Address("localhost", 0), "mcp")
    assert len(set(map(port, listeners))) == 1
    for listener in listeners:
        with listener:
            assert not listener.get_inheritable()


def test_a_port_that_is_taken_is_explained(pair):
    with pytest.raises(UserError, match=f"127.0.0.1:{port(pair[0])}: Address already in use; stop"):
        open_listeners(Address("127.0.0.1", port(pair[0])), "mcp")
