"""One child's lookups, and from them, where each of its connections may go.

The relay resolves a name once, gives the child one address, and later connects only to what that
lookup found and the policy allows. So a name cannot change between the check and the connection.

The child gets a real address where it can, so that its own checks of addresses still work. It gets
a stand-in for a name that a proxy will resolve, or that has no usable IPv4 address. The stand-in
for a public host looks public, and any other looks private, for the sake of the same checks.
"""

import math
import random
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, ip_address
from itertools import count
from typing import NamedTuple

import trio

from mtlsgw.addresses import AddressClass, IPAddress, parse_address
from mtlsgw.egress import dns, host
from mtlsgw.egress.messages import Attachment, NetworkDenial
from mtlsgw.egress.policy import NetworkPolicy
from mtlsgw.egress.proxies import HttpProxy
from mtlsgw.settings.hosts import HostRule

PRIVATE_STAND_INS = IPv4Network("198.19.0.0/16")  # Set aside for tests of networks (RFC 2544).
# No public range is set aside. A real host in this one is still reached by its name.
PUBLIC_STAND_INS = IPv4Network("28.19.0.0/16")
LOCALHOST = IPv4Address("127.0.0.1")
LOOPBACK = (LOCALHOST, ip_address("::1"))
MOST_LOOKUPS, MOST_ADDRESSES = 1024, 16  # Remembered for each child, and for each name.
THREADS, THREADS_FOR_ALL = 8, 256
PROXIED_SECONDS = 2  # Behind a proxy, the host's resolver may never answer.
FORWARD_SECONDS = 2
MOST_SEARCHES = 64  # Names that a resolver may be trying with its search domains.
FORGOTTEN = "the address stood for a name that is no longer known; look the name up again"
NOT_LISTED = "the host or its port is not allowed"
LEADS_TO: dict[AddressClass, str] = {
    "this host": "it is the gateway's own host",
    "private": "it is a private address",
    "link-local": "it is a link-local address, where clouds hand out credentials",
    "reserved": "no host can have its address",
}

_threads = trio.CapacityLimiter(THREADS_FOR_ALL)


class Lookup(NamedTuple):
    """A name, and what it resolved to: nothing, if only a proxy can resolve it."""

    name: str | None  # None: the child gave an address.
    addresses: tuple[IPAddress, ...]


class Destination(NamedTuple):
    """Where a connection may go: to `host` through `proxy`, or else to any of `addresses`."""

    host: str
    port: int
    addresses: tuple[IPAddress, ...]
    proxy: HttpProxy | None


class ChildNames:
    """Answers a child's DNS questions, and decides its connections."""

    def __init__(self, attachment: Attachment, deny: Callable[[NetworkDenial], None]) -> None:
        self._policy, self._proxies, self._deny = attachment.policy, attachment.proxies, deny
        # By the name and the address given. Oldest first.
        self._lookups: dict[tuple[str, IPv4Address], Lookup] = {}
        # Not from 0, or an address that an earlier relay gave would lead to another host.
        self._numbers = count(random.randrange(2**16))
        self._threads = trio.CapacityLimiter(THREADS)
        self._asked: deque[str] = deque(maxlen=MOST_SEARCHES)
        self._held: dict[str, float] = {}  # Refused names that are not yet reported, since when.

    # Lookups

    async def answer(self, question: dns.DnsQuestion) -> bytes:
        name = question.name
        while question.type in dns.FORWARDED and name.startswith("_"):  # As in _ldap._tcp.NAME.
            name = name.partition(".")[2]
        for each in [held for held in self._held if name in host.without_search_domain(held)]:
            del self._held[each]
        if name == "localhost":
            return question.answer(address=LOCALHOST if question.type == dns.A else None)
        if not self._may_resolve(name):
            return question.answer(dns.NO_SUCH_NAME)
        if question.type in dns.FORWARDED:
            return await _forward(question)
        if question.type != dns.A:  # Its IPv4 address leads to the name's IPv6 addresses too.
            return question.answer()
        try:
            return question.answer(address=self._remember(name, await self._resolve(name)))
        except (OSError, RuntimeError) as error:  # Or no thread could be started.
            is_unknown = error.args[0] in (socket.EAI_NONAME, socket.EAI_NODATA)
            return question.answer(dns.NO_SUCH_NAME if is_unknown else dns.SERVER_FAILURE)

    def settle(self, moment: float) -> bool:
        """Report the refused names that were held before then. Returns whether any are left."""
        for name in [name for name, since in self._held.items() if since < moment]:
            del self._held[name]
            self._deny_name(name)
        return bool(self._held)

    def _may_resolve(self, name: str) -> bool:
        """A resolver also tries a name with each search domain. Those tries are no denials.

        They may come first, so such a name is held, and dropped if the plain one follows.
        """
        policy, stems = self._policy, host.without_search_domain(name)
        if not name or name.endswith(".arpa"):
            return policy.resolves(name) and name.endswith(".home.arpa")
        if "." in name:  # Only such a name is tried as it is first.
            self._asked.append(name)
        if is_resolved(policy, name):
            return True
        is_own = socket.gethostname().lower() in (name, *stems)
        if not is_own and not any(stem in self._asked for stem in stems):
            if stems and len(self._held) < MOST_SEARCHES:
                self._held.setdefault(name, trio.current_time())
            else:
                self._deny_name(name)
        return False

    def _deny_name(self, name: str) -> None:
        entry = str(self._policy.entry_for(name))
        self._deny(NetworkDenial(name, None, "the name is not allowed", entry))

    async def _resolve(self, name: str) -> tuple[IPAddress, ...]:
        is_proxied = self._is_proxied(name) and not host.without_search_domain(name)
        try:
            with trio.move_on_after(PROXIED_SECONDS if is_proxied else math.inf):
                found = await trio.to_thread.run_sync(
                    socket.getaddrinfo,
                    *(name.encode(), None, socket.AF_UNSPEC, socket.SOCK_STREAM),
                    abandon_on_cancel=True,
                    limiter=_Both(self._threads, _threads),  # type: ignore[arg-type]
                )
                addresses = dict.fromkeys(parse_address(str(each[4][0])) for each in found)
                return tuple(sorted(addresses, key=lambda each: each.version))[:MOST_ADDRESSES]
        except socket.gaierror:
            if not is_proxied:
                raise
        return ()

    def _is_proxied(self, name: str) -> bool:
        return any(self._proxies.proxy_for(name, port) for port in self._policy.ports())

    def _remember(self, name: str, addresses: tuple[IPAddress, ...]) -> IPv4Address:
        given = None if self._is_proxied(name) else next(self._real(name, addresses), None)
        given = given or self._stand_in(name, addresses)
        self._lookups.pop((name, given), None)
        self._lookups[name, given] = Lookup(name, addresses)
        if len(self._lookups) > MOST_LOOKUPS:
            del self._lookups[next(iter(self._lookups))]
        return given

    def _stand_in(self, name: str, addresses: tuple[IPAddress, ...]) -> IPv4Address:
        if addresses:
            is_public = all(host.class_of(each) == "public" for each in addresses)
        else:
            is_public = any(self._policy.allows_unresolved(name, p) for p in self._policy.ports())
        network = PUBLIC_STAND_INS if is_public else PRIVATE_STAND_INS
        earlier = (each for its, each in self._lookups if its == name and each in network)
        return next(earlier, None) or network[next(self._numbers) % network.num_addresses]

    def _real(self, name: str, addresses: tuple[IPAddress, ...]) -> Iterator[IPv4Address]:
        """Those that the child may be told. It learns of none that it cannot reach."""
        for each in addresses:
            if isinstance(each, IPv4Address) and not (each.is_loopback or _is_stand_in(each)):
                kind = host.class_of(each)
                if any(self._policy.allows(name, each, kind, p) for p in self._policy.ports()):
                    yield each

    # Connections

    def decide(self, address: IPAddress, port: int) -> Destination | NetworkDenial:
        """`address` is the one that the child has connected to."""
        if not (meanings := list(self._meanings(address))):
            return NetworkDenial(str(address), port, FORGOTTEN)
        for name, addresses in meanings:
            kinds = {each: host.class_of(each) for each in addresses}
            allowed = tuple(a for a, k in kinds.items() if self._policy.allows(name, a, k, port))
            shown = name or str(address)
            # A proxy resolves the name anew, so it gets only one that has no inner address.
            is_outside = set(kinds.values()) <= {"public"}
            proxy = self._proxies.proxy_for(shown, port) if is_outside else None
            if allowed or (proxy and not addresses and self._policy.allows_unresolved(shown, port)):
                return Destination(shown, port, allowed, proxy)
        return _denial(meanings[0], port)

    def _meanings(self, address: IPAddress) -> Iterator[Lookup]:
        """All that the child may mean by an address, the likeliest first."""
        if address in LOOPBACK:
            yield Lookup("localhost", tuple(dict.fromkeys([address, *LOOPBACK])))
        for (_, given), lookup in reversed(self._lookups.items()):
            if given == address:
                yield lookup
        yield from (Lookup(name, (address,)) for name in host.hosts_file().get(address, ()))
        if not _is_stand_in(address) or self._policy.states(str(address)):
            yield Lookup(None, (address,))


def is_resolved(policy: NetworkPolicy, name: str) -> bool:
    """A name that is written in full gets no search domain, so that its own entry covers it."""
    stems = host.without_search_domain(name)
    return policy.states(name) or (policy.resolves(name) and not any(map(policy.states, stems)))


def _is_stand_in(address: IPAddress) -> bool:
    return address in PRIVATE_STAND_INS or address in PUBLIC_STAND_INS


def _denial(lookup: Lookup, port: int) -> NetworkDenial:
    shown = lookup.name or str(lookup.addresses[0])
    kind = host.class_of(lookup.addresses[0]) if lookup.addresses else "public"
    entry = HostRule(str(lookup.addresses[0]) if kind == "link-local" else shown, port)
    why = LEADS_TO.get(kind, NOT_LISTED)
    return NetworkDenial(shown, port, why, None if kind == "reserved" else str(entry))


class _Both(NamedTuple):
    """Two limiters as one. A thread holds both until it ends, even if nobody waits for it."""

    first: trio.CapacityLimiter
    second: trio.CapacityLimiter

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        await self.first.acquire_on_behalf_of(borrower)
        try:
            await self.second.acquire_on_behalf_of(borrower)
        except BaseException:
            self.first.release_on_behalf_of(borrower)
            raise

    def release_on_behalf_of(self, borrower: object) -> None:
        self.second.release_on_behalf_of(borrower)
        self.first.release_on_behalf_of(borrower)


async def _forward(question: dns.DnsQuestion) -> bytes:
    for server in host.resolver_settings()["nameserver"] or [str(LOCALHOST)]:
        with suppress(OSError, ValueError), trio.move_on_after(FORWARD_SECONDS):
            family = host.family_of(parse_address(server))
            with trio.socket.socket(family, socket.SOCK_DGRAM) as resolver:
                await resolver.connect((server, 53))
                await resolver.send(question.query())
                return await resolver.recv(dns.LARGEST)
    return question.answer(dns.SERVER_FAILURE)
