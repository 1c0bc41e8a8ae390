"""Runs in a child's new network namespace, before the child is confined.

It makes every address local, so that a connection to any address arrives at the sockets that it
opens here and passes to the gateway. The namespace has no other interface, so nothing leaves it.

confine.py runs this file by its path. It imports little, since each import delays each start.
"""

import _socket as socket
import ctypes
import errno
import struct

OWN_ADDRESS = "198.18.0.1"  # With only loopback addresses, some resolvers take a host for offline.
LOOPBACK = 1  # The interface's index.
BACKLOG = 256
# See rtnetlink(7).
RTM_NEWADDR, RTM_NEWROUTE, IFA_LOCAL, RTA_OIF = 20, 24, 2, 4
CREATE = 0x405  # NLM_F_REQUEST, NLM_F_ACK and NLM_F_CREATE.
TABLE_LOCAL, PROTOCOL_BOOT, SCOPE_HOST, TYPE_LOCAL = 255, 3, 254, 2
IP_PKTINFO, IP_FREEBIND, SO_ATTACH_FILTER = 8, 15, 26

# Classic BPF, as (opcode, if true, if false, operand). X becomes the offset of the TCP header.
FIND_TCP = {socket.AF_INET: (0xB1, 0, 0, 0), socket.AF_INET6: (0x01, 0, 0, 0)}
ONLY_REFUSALS = (
    *((0x50, 0, 0, 13), (0x15, 0, 3, 0x14)),  # The flags are RST and ACK,
    *((0x40, 0, 0, 4), (0x15, 0, 1, 0)),  # and the sequence number is 0 (RFC 9293, 3.10.7.1).
    *((0x06, 0, 0, 64), (0x06, 0, 0, 0)),  # Keep the headers, or else nothing.
)


def run(channel: int, ports: list[int]) -> None:
    """Send a DNS socket, a listener for each port, and sockets that see refusals at other ports."""
    address = struct.pack("BBBBIHH", socket.AF_INET, 32, 0, 0, LOOPBACK, 8, IFA_LOCAL)
    _request(RTM_NEWADDR, address + socket.inet_aton(OWN_ADDRESS))
    _route_all(socket.AF_INET)
    families = [socket.AF_INET, socket.AF_INET6]
    try:
        _route_all(socket.AF_INET6)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EACCES, errno.ENODEV):
            raise
        families.pop()  # IPv6 is turned off.
    resolver = _bound(families[-1], socket.SOCK_DGRAM, 53)
    # An answer must come from the address that was asked.
    resolver.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)
    if socket.AF_INET6 in families:
        resolver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
    else:
        resolver.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
    listeners = [_bound(families[-1], socket.SOCK_STREAM, port) for port in ports]
    for listener in listeners:
        listener.listen(BACKLOG)
    sockets = [resolver, *listeners, *map(_refusals, families)]
    descriptors = b"".join(struct.pack("i", each.fileno()) for each in sockets)
    gateway = socket.socket(fileno=channel)
    gateway.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)])
    gateway.detach()
    for each in sockets:
        each.close()


def _route_all(family: int) -> None:
    """As `ip route add local default dev lo`."""
    route = (family, 0, 0, 0, TABLE_LOCAL, PROTOCOL_BOOT, SCOPE_HOST, TYPE_LOCAL, 0)
    _request(RTM_NEWROUTE, struct.pack("8BIHHI", *route, 8, RTA_OIF, LOOPBACK))


def _request(kind: int, body: bytes) -> None:
    kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    kernel.send(struct.pack("IHHII", 16 + len(body), kind, CREATE, 0, 0) + body)
    (error,) = struct.unpack_from("i", kernel.recv(4096), 16)
    kernel.close()
    if error:
        raise OSError(-error, f"netlink answered {errno.errorcode[-error]}")


def _bound(family: int, kind: int, port: int) -> socket.socket:
    made = socket.socket(family, kind)
    if family == socket.AF_INET6:
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    made.bind(("", port))
    return made


def _refusals(family: int) -> socket.socket:
    """A socket that gets a copy of each packet by which the kernel refuses a connection."""
    made = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP)
    steps = [struct.pack("HBBI", *step) for step in (FIND_TCP[family], *ONLY_REFUSALS)]
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    made.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
    return made
