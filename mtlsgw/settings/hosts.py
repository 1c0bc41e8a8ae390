"""The entries of `sandbox.hosts`: a name, a wildcard, an address or a range, and perhaps a port."""

import re
from ipaddress import ip_network
from typing import NamedTuple

from mtlsgw.addresses import classify, parse_address

DEFAULT = "default"  # As an entry: all that a backend reaches without `sandbox.hosts`.
ANY = "*"
MOST_PORTS = 100  # Of one backend. Each takes a socket for each child.
_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
_NAME = re.compile(rf"(?:{_LABEL}\.)*{_LABEL}")
_NUMBER = re.compile(r"(?:.*\.)?(?:\d+|0x[0-9a-f]*)")  # Resolvers read these as addresses.
_FORMS = 'write one such as api.example.com, "*.example.com", db.internal:5432 or "[fd00::1]:443"'


class HostRule(NamedTuple):
    """`host` is a name in lower-case ASCII, `*.NAME`, `*`, an address, or `ADDRESS/BITS`."""

    host: str
    port: int | None = None

    def __str__(self) -> str:
        if self.port is None:
            return f"{DEFAULT}." if self.host == DEFAULT else self.host  # Not the keyword.
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_name(text: str) -> bool:
    """Whether this is a host's name in lower-case ASCII, and no spelling of an address."""
    return len(text) <= 253 and bool(_NAME.fullmatch(text)) and not _NUMBER.fullmatch(text)


def parse_host(entry: str) -> HostRule:
    """Raises ValueError, with the forms that are accepted."""
    text = entry.strip()
    found = re.fullmatch(r"\[(.*:.*)\](?::([0-9]+))?", text) or re.fullmatch(
        r"([^:]*):([0-9]+)", text
    )
    host, port = found.groups() if found else (text, None)
    if port and not 0 < int(port) < 2**16:
        raise ValueError(f"the port of {entry!r} is not between 1 and 65535")
    try:
        return HostRule(_normalized(host), int(port) if port else None)
    except ValueError:
        raise ValueError(f"{entry!r} is not a host; {_FORMS}") from None


def _normalized(host: str) -> str:
    if host == ANY:
        return host
    wildcard = "*." if host.startswith("*.") else ""
    name = host.removeprefix(wildcard).removesuffix(".").lower()
    if not name.isascii():
        name = name.encode("idna").decode()
        if any(char in host for char in "ßς\u200c\u200d"):  # The two IDNA standards differ here.
            raise ValueError(host)
    if is_name(name):
        return wildcard + name
    if "%" in host:
        raise ValueError(host)
    if "/" in host:
        return str(ip_network(host))
    if classify(address := parse_address(host)) == "reserved":
        raise ValueError(host)
    return str(address)
