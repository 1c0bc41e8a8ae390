"""Deciding which names a child may look up, and where it may connect. It does no I/O.

A wildcard leads only to public addresses, since anyone may control a name under it. A name that
the operator wrote in full may also lead to a private address or to this host. A link-local address,
where clouds hand out credentials, must itself be written.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_network

import msgspec

from mtlsgw.addresses import AddressClass, IPAddress, classify
from mtlsgw.egress.named import named_hosts
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.hosts import ANY, DEFAULT, HostRule, is_name, parse_host

WEB_PORTS = (80, 443)
GIT_PORTS = (22, 9418)
INNER_DOMAINS = (".localhost", ".local", ".localdomain", ".internal", ".arpa")  # Never public.
EVERYWHERE = (ANY, "0.0.0.0/0", "::/0")


class NetworkPolicy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What one child may reach. Each rule has a port."""

    rules: tuple[HostRule, ...]
    listed: tuple[str, ...] | None = None  # `sandbox.hosts`, as it was written.
    private: bool = False  # Whether wildcards also lead to private addresses.
    named: tuple[HostRule, ...] = ()  # The hosts in its settings. They allow nothing here.

    def entry_for(self, name: str) -> HostRule:
        """The entry that would allow a name: with the port that its settings give it, if any."""
        return next((rule for rule in self.named if rule.host == name), HostRule(name))

    def ports(self) -> tuple[int, ...]:
        return tuple(sorted({rule.port for rule in self.rules if rule.port}))

    def resolves(self, name: str) -> bool:
        """Whether the child may look this name up."""
        return any(_matches(rule.host, name) for rule in self.rules)

    def states(self, name: str) -> bool:
        """Whether this name is written in full."""
        return any(rule.host == name for rule in self.rules)

    def allows(self, name: str | None, address: IPAddress, kind: AddressClass, port: int) -> bool:
        """`address` is of class `kind`. `name` resolved to it, unless the child gave no name."""
        hosts = [rule.host for rule in self.rules if rule.port == port]
        if kind == "reserved":
            return False
        if any(_covers(host, address, kind) for host in hosts):
            return True
        if name in hosts:
            return kind != "link-local"
        is_outside = kind == "public" or (kind == "private" and self.private)
        return is_outside and any(_matches(host, name or "") for host in hosts)

    def allows_unresolved(self, name: str, port: int) -> bool:
        """Whether a proxy may be asked for a name that only the proxy can resolve."""
        hosts = [rule.host for rule in self.rules if rule.port == port]
        if "." not in name or name.endswith(INNER_DOMAINS):
            hosts = [host for host in hosts if host != ANY]
        return any(_matches(host, name) for host in hosts)


def _matches(host: str, name: str) -> bool:
    return host in (ANY, name) or (host.startswith("*.") and name.endswith(host[1:]))


def _covers(host: str, address: IPAddress, kind: AddressClass) -> bool:
    if (network := _network(host)) is None or address not in network:
        return False
    return kind != "link-local" or classify(network.network_address) == kind


@cache
def _network(host: str) -> IPv4Network | IPv6Network | None:
    return None if host.startswith(ANY) or is_name(host) else ip_network(host)


def policy_for(backend: Backend, secrets: Mapping[str, str]) -> NetworkPolicy | None:
    """None if the backend's network is open. `secrets` are the operator's, by name."""
    if not isinstance(box := backend.sandbox, Sandbox) or box.network == "open":
        return None
    entries = (DEFAULT,) if box.hosts is None else box.hosts
    usual = WEB_PORTS if box.connect is None else box.connect
    rules = _with_ports((parse_host(each) for each in entries if each != DEFAULT), usual)
    named = named_hosts(backend, secrets)
    if DEFAULT in entries:
        own = _with_ports(named, usual)
        rules += [rule for rule in own if box.connect is None or rule.port in box.connect]
        # A port in `connect` is open at any host. For the web's, that would widen the default.
        for port in () if backend.urls() else usual:
            rules += [
                HostRule(host, port) for host in ((ANY,) if port in WEB_PORTS else EVERYWHERE)
            ]
    return NetworkPolicy(tuple(dict.fromkeys(rules)), box.hosts, named=tuple(named))


def installer_policy(registries: Iterable[HostRule]) -> NetworkPolicy:
    """For npm and uv. A registry may send them on to any server, also within the company."""
    anywhere = [HostRule(ANY, port) for port in (*WEB_PORTS, *GIT_PORTS)]
    rules = dict.fromkeys([*_with_ports(registries, WEB_PORTS), *anywhere])
    return NetworkPolicy(tuple(rules), private=True)


def _with_ports(rules: Iterable[HostRule], usual: tuple[int, ...]) -> list[HostRule]:
    return [HostRule(host, each) for host, port in rules for each in ((port,) if port else usual)]
