"""The PROXY protocol, versions 1 and 2.

A load balancer sends this header before the TLS handshake, to give the address of its client.
"""

import ipaddress
import re
import socket
import struct

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.transport.wire import Wire

HostPort = tuple[str, int]

V1_START = b"PROXY "
V1_LONGEST = 107
V1_LINE = re.compile(rb"PROXY (?:UNKNOWN.*|TCP([46]) ([!-~]+) [!-~]+ (\d{1,5}) \d{1,5})\r\n")
V2_SIGNATURE = b"\r\n\r\n\x00\r\nQUIT\n"
V2_HEAD = struct.Struct(">12sBBH")
V2_LOCAL, V2_PROXY = 0x20, 0x21
V2_ADDRESSES = {0x11: struct.Struct(">4s4xH2x"), 0x21: struct.Struct(">16s16xH2x")}  # TCP


async def read_header(wire: Wire) -> HostPort | None:
    """Read the header, and not one byte more. Raises Refused if it is invalid.

    Return the client's address, or None if the header has none, as in a health check.
    """
    start = await _read_exactly(wire, len(V1_START))
    try:
        return await (_read_v1(wire) if start == V1_START else _read_v2(wire, start))
    except (ValueError, struct.error):
        raise Refused(
            Reason.HANDSHAKE_FAILED,
            "a listed balancer sent no valid PROXY header; have it send one (send-proxy-v2)",
        ) from None


def plain_address(address: str | bytes) -> str:
    """Return the address as text. An IPv4-mapped IPv6 address becomes plain IPv4."""
    ip = ipaddress.ip_address(address)
    return str(getattr(ip, "ipv4_mapped", None) or ip)


async def _read_v1(wire: Wire) -> HostPort | None:
    line = V1_START
    while not line.endswith(b"\n") and len(line) < V1_LONGEST:
        waiting = await wire.receive_raw(V1_LONGEST - len(line), socket.MSG_PEEK)
        line += await _read_exactly(wire, waiting.find(b"\n") + 1 or len(waiting))
    if not (match := V1_LINE.fullmatch(line)):
        raise ValueError
    if match[1] is None:
        return None
    host, port = match[2].decode(), int(match[3])
    if ipaddress.ip_address(host).version != int(match[1]) or "%" in host or port > 65535:
        raise ValueError
    return plain_address(host), port


async def _read_v2(wire: Wire, start: bytes) -> HostPort | None:
    if not V2_SIGNATURE.startswith(start):
        raise ValueError
    head = start + await _read_exactly(wire, V2_HEAD.size - len(start))
    signature, command, family, length = V2_HEAD.unpack(head)
    if signature != V2_SIGNATURE or command not in (V2_LOCAL, V2_PROXY):
        raise ValueError
    addresses = await _read_exactly(wire, length)
    if command == V2_LOCAL or family not in V2_ADDRESSES:
        return None
    host, port = V2_ADDRESSES[family].unpack_from(addresses)
    return plain_address(host), port


async def _read_exactly(wire: Wire, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        data += await wire.receive_raw(count - len(data))
    return bytes(data)
