"""The little of DNS's format that the relay needs: one question, and one address (RFC 1035, 4.1).

A child's own bytes are never sent on. A question is read, and then written anew.
"""

import struct
from ipaddress import IPv4Address
from typing import NamedTuple

from mtlsgw.settings.hosts import is_name

A, AAAA = 1, 28
# NS, CNAME, SOA, MX, TXT, SRV, NAPTR and CAA. They hold no address, so they are passed on.
FORWARDED = {2, 5, 6, 15, 16, 33, 35, 257}
NO_ERROR, SERVER_FAILURE, NO_SUCH_NAME = 0, 2, 3
INTERNET = 1
QUERY, RESPONSE, NOT_A_QUERY = 0x0100, 0x8180, 0xF800  # Flags. Both ask for recursion.
HEADER = struct.Struct("!6H")
TTL = 30
LARGEST = 4096
EDNS = struct.pack("!BHHIH", 0, 41, LARGEST, 0, 0)  # Asks for answers of that size (RFC 6891).


class DnsQuestion(NamedTuple):
    """`name` is in lower case. `written` keeps the case, which some resolvers check."""

    id: int
    name: str
    type: int
    written: bytes

    def answer(self, code: int = NO_ERROR, address: IPv4Address | None = None) -> bytes:
        message = HEADER.pack(self.id, RESPONSE | code, 1, bool(address), 0, 0) + self.written
        if address:  # 0xC00C points to the question's name.
            message += struct.pack("!HHHIH4s", 0xC00C, A, INTERNET, TTL, 4, address.packed)
        return message

    def query(self) -> bytes:
        return HEADER.pack(self.id, QUERY, 1, 0, 0, 1) + self.written + EDNS


def read_question(message: bytes) -> DnsQuestion | None:
    """None if it is no ordinary query. The name is empty if no host could have it."""
    try:
        id, flags, questions, *_ = HEADER.unpack_from(message)
        labels, at = [], HEADER.size
        while length := message[at]:
            if length > 63:  # A question's name has nothing before it to point to.
                return None
            labels.append(message[at + 1 : at + 1 + length].replace(b".", b"?"))
            at += 1 + length
        kind, family = struct.unpack_from("!HH", message, at + 1)
    except (struct.error, IndexError):
        return None
    if flags & NOT_A_QUERY or questions != 1 or family != INTERNET:
        return None
    name = b".".join(labels).lower().decode("latin-1")
    return DnsQuestion(id, name if is_name(name) else "", kind, message[HEADER.size : at + 5])
