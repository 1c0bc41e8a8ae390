"""What this host says about its own network: its addresses, listeners and resolver settings."""

import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice, takewhile
from typing import TypeVar

from mtlsgw.addresses import AddressClass, IPAddress, classify, parse_address
from mtlsgw.settings.hosts import is_name

T = TypeVar("T")

FRESH_SECONDS = 1
RTM_NEWROUTE, RTM_GETROUTE, REQUEST, RTA_DST, TYPE_LOCAL = 24, 26, 1, 1, 2  # See rtnetlink(7).
LISTENING = "0A"


def family_of(address: IPAddress) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def class_of(address: IPAddress) -> AddressClass:
    """As `classify`, but any address that the kernel now routes to this host counts as its own."""
    kind = classify(address)
    return "this host" if kind in ("public", "private") and _is_local(address) else kind


def _is_local(address: IPAddress) -> bool:
    """As `ip route get`. It sends no packet."""
    body = struct.pack("BB10x", family_of(address), address.max_prefixlen)
    body += struct.pack("HH", 4 + len(address.packed), RTA_DST) + address.packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), RTM_GETROUTE, REQUEST, 0, 0) + body)
        answer: tuple[int, int] = struct.unpack_from("4xH17xB", kernel.recv(4096))
    return answer == (RTM_NEWROUTE, TYPE_LOCAL)


def _fresh(read: Callable[[], T]) -> Callable[[], T]:
    """Keep a function's result for FRESH_SECONDS."""
    cached = lru_cache(1)(lambda period: read())
    return lambda: cached(time.monotonic() // FRESH_SECONDS)


@_fresh
def listening_ports() -> set[int]:
    ports = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):  # Each has its listeners first.
        rows = takewhile(lambda row: row[3] == LISTENING, islice(_rows(table), 1, None))
        ports |= {int(row[1].rpartition(":")[2], 16) for row in rows}
    return ports


@_fresh
def hosts_file() -> dict[IPAddress, list[str]]:
    """The names in /etc/hosts, which a child reads without asking the relay."""
    names = defaultdict[IPAddress, list[str]](list)
    for address, *others in _rows("/etc/hosts"):
        with suppress(ValueError):
            names[parse_address(address)] += filter(is_name, map(str.lower, others))
    return dict(names)


@_fresh
def resolver_settings() -> dict[str, list[str]]:
    """The words after each keyword of /etc/resolv.conf."""
    settings: dict[str, list[str]] = {"nameserver": [], "search": [], "domain": []}
    for keyword, *words in _rows("/etc/resolv.conf"):
        settings.setdefault(keyword, []).extend(word.lower().strip(".") for word in words)
    return settings


def without_search_domain(name: str) -> list[str]:
    """The names to which a resolver may have added a search domain, to get this one."""
    domains = resolver_settings()["search"] + resolver_settings()["domain"]
    return [name.removesuffix(f".{each}") for each in domains if name.endswith(f".{each}")]


def _rows(path: str) -> Iterator[list[str]]:
    with suppress(FileNotFoundError), open(path, errors="replace") as file:
        yield from filter(None, (line.partition("#")[0].split() for line in file))
