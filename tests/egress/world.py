"""A small Internet in a network namespace that has no route out: names, servers and a proxy.

The tests of tests/egress/enclosed.py run in it, so no connection of theirs can leave this machine.
Its other end, `Outside`, is a second namespace, since the gateway refuses its own host's addresses.
"""

import ctypes
import os
import re
import socket
import socketserver
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from ipaddress import ip_address

from mtlsgw.egress import dns

CLONE_NEWNET = 0x40000000
OWN_PUBLIC, PUBLIC, PUBLIC_6 = "11.0.0.1", "11.0.0.2", "2600::2"
PRIVATE, PRIVATE_6, METADATA = "10.0.0.5", "fd00::5", "169.254.169.254"
NAMES = {
    "web.example": [PUBLIC],
    "a.wild.example": [PUBLIC],
    "six.example": [PUBLIC_6],
    "other6.example": [PUBLIC_6],
    "db.internal": [PRIVATE],
    "db.corp.example": [PRIVATE],
    "inner.wild.example": [PRIVATE],
    "inner6.example": [PRIVATE_6],
    "mixed.example": [PRIVATE, PUBLIC],
    "loop.example": ["127.0.0.1"],
    "zero.example": ["0.0.0.0"],
    "mapped.example": ["::ffff:127.0.0.1"],
    "own.example": [OWN_PUBLIC],
    "metadata.example": [METADATA],
}
PORTS = (80, 443, 5432, 9090)
PROXY_PORT = 3128
FILES = {
    "/etc/resolv.conf": f"nameserver {PRIVATE}\nsearch corp.example\n",
    "/etc/hosts": f"127.0.0.1 localhost\n::1 localhost\n{PRIVATE} pinned.internal\n",
}
libc = ctypes.CDLL(None)


def enclosed(command):
    """The command, in new namespaces. In them, it must call `World` before all else."""
    return ["unshare", "--user", "--map-root-user", "--net", "--mount", *command]


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Server(socketserver.ThreadingTCPServer):
    address_family, daemon_threads, request_queue_size = socket.AF_INET6, True, 512

    def handle_error(self, request, client_address):
        """Clients are cut off on purpose."""


class World:
    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
        assert not subprocess.check_output(["ip", "route", "show", "default"])
        self.reached, self.asked, self.proxied = [], [], []
        for path, text in FILES.items():
            (own := folder / os.path.basename(path)).write_text(text)
            subprocess.run(["mount", "--bind", own, path], check=True)
        self._serve()
        with self._outside():
            self._serve()
            self._start(Server(("::", PROXY_PORT), self._proxy))
            self._start(socketserver.ThreadingUDPServer((PRIVATE, 53), self._answer))
        ip(
            *("link set lo up", "link set near up", f"address add {OWN_PUBLIC}/24 dev near"),
            *(f"route add {each} dev near" for each in (PRIVATE, METADATA, PRIVATE_6)),
            "address add 2600::1/64 dev near nodad",
        )

    @contextmanager
    def _outside(self):
        """Sockets that this thread makes meanwhile lie at the far end of a virtual cable."""
        with open("/proc/thread-self/ns/net") as home:
            assert libc.unshare(CLONE_NEWNET) == 0
            near = f"/proc/{os.getpid()}/fd/{home.fileno()}"
            ip(
                f"link add far type veth peer name near netns {near}",
                *("link set lo up", "link set far up", f"address add {PUBLIC}/24 dev far"),
                *(f"address add {each} dev far" for each in (PRIVATE, METADATA)),
                *(f"address add {each}/64 dev far nodad" for each in (PUBLIC_6, PRIVATE_6)),
            )
            yield
            assert libc.setns(home.fileno(), CLONE_NEWNET) == 0

    def _start(self, server):
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def _serve(self):
        for port in PORTS:
            self._start(Server(("::", port), self._greet))

    def _greet(self, connection, *_):
        """Answer an HTTP request with the address that was reached, or else echo."""
        address, port = connection.getsockname()[:2]
        address = address.removeprefix("::ffff:")
        self.reached.append((address, port))
        while data := connection.recv(2**16):
            if data.startswith(b"GET /to/"):
                target = data.split()[1][4:]
                return connection.sendall(b"HTTP/1.0 302 \r\nLocation: http://%b\r\n\r\n" % target)
            if data.startswith(b"GET "):
                return connection.sendall(f"HTTP/1.0 200 OK\r\n\r\n{address}".encode())
            if data == b"reset":
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return connection.close()
            connection.sendall(data)

    def _proxy(self, connection, *_):
        """Like Squid as it is shipped, it makes no tunnel to port 80."""
        head = connection.recv(2**16).decode()
        self.proxied.append(head)
        if re.match(r"CONNECT (\S+:80|forbidden\S+) ", head):
            return connection.sendall(f"HTTP/1.1 403 No\r\n\r\n{head}".encode())
        if head.startswith("CONNECT down."):
            return connection.sendall(b"HTTP/1.1 503 No\r\n\r\n")
        if head.startswith("CONNECT "):
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            connection.recv(2**16)
        if "/quote" in head:
            return connection.sendall(
                f"HTTP/1.0 503 No\r\nX-Asked: {head!r}\r\n\r\n{head}".encode()
            )
        with suppress(OSError):
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nproxy")

    def _answer(self, request, sender, _):
        message, resolver = request
        question = dns.read_question(message)
        self.asked.append(question.name)
        known = [ip_address(each) for each in NAMES.get(question.name, ())]
        version = {dns.A: 4, dns.AAAA: 6}.get(question.type)
        records = [each.packed for each in known if each.version == version]
        records = [b"\4text"] if question.type == 16 else records
        code = dns.NO_ERROR if known or records else dns.NO_SUCH_NAME
        answer = dns.HEADER.pack(question.id, dns.RESPONSE | code, 1, len(records), 0, 0)
        answer += question.written
        for data in records:
            answer += struct.pack("!HHHIH", 0xC00C, question.type, 1, 0, len(data)) + data
        resolver.sendto(answer, sender)
