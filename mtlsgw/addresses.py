"""Where an IP address leads. These are pure functions, for all that connects for someone else."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

IPAddress = IPv4Address | IPv6Address
AddressClass = Literal["public", "private", "this host", "link-local", "reserved"]

# From IANA's registries of special-purpose addresses. The first match counts. Python's own
# `is_global` differs between its releases, and is true of multicast and NAT64 addresses.
_RANGES: dict[AddressClass, tuple[str, ...]] = {
    "this host": ("127.0.0.0/8", "::1"),
    "link-local": (
        *("169.254.0.0/16", "fe80::/10"),
        # Clouds' metadata services that lie elsewhere: Alibaba, Azure, Oracle, AWS and Google.
        *("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::/32", "fd20:ce::254"),
    ),
    "reserved": ("0.0.0.0/8", "224.0.0.0/4", "255.255.255.255"),
    # All else that the Internet does not route, since some network may use it within.
    "private": (
        *("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "192.0.0.0/24"),
        *("192.0.2.0/24", "192.88.99.0/24", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24"),
        *("240.0.0.0/4", "fc00::/7", "fec0::/10", "64:ff9b:1::/48", "2001::/23", "2001:db8::/32"),
        "3fff::/20",
    ),
    "public": ("0.0.0.0/0", "2000::/3"),
}
_NETWORKS = [(ip_network(text), kind) for kind, texts in _RANGES.items() for text in texts]
_NAT64 = ip_network("64:ff9b::/96")


def parse_address(text: str) -> IPAddress:
    """An address without its zone, and as IPv4 if it is IPv4-mapped. Raises ValueError."""
    address = ip_address(text.partition("%")[0])
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def classify(address: IPAddress) -> AddressClass:
    """An IPv6 address that carries an IPv4 one (mapped, NAT64 or 6to4) has the class of that one.

    Of this host's addresses it knows only loopback. `egress.host.class_of` knows the rest.
    """
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[12:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return next((kind for network, kind in _NETWORKS if address in network), "reserved")
