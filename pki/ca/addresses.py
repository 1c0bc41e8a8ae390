"""The gateway's host names and URL, as operators type them."""

import ipaddress
import re
from urllib.parse import urlsplit

from cryptography import x509

from pki.errors import UserError

LABEL = r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?"
HOST_NAME = re.compile(rf"(\*\.)?({LABEL}\.)*(?!\d+$){LABEL}")
MAX_HOST_LENGTH = 253


def parse_host(text: str) -> x509.DNSName | x509.IPAddress:
    """A host name or an IP address as a subject alternative name. Raises UserError."""
    host = text.strip().lower().removesuffix(".")
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return _dns_name(host)
    if address.is_unspecified:
        raise UserError(f"no client dials {host}; give the names or addresses that clients use")
    return x509.IPAddress(address)


def check_url(url: str) -> None:
    """Require an https URL with a host, and with no user name, query or fragment."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme == "https" and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or re.search(r"[ @?#]", url):
        raise UserError(f"{url!r} is not a gateway's address; write it as https://HOST:PORT")


def _dns_name(host: str) -> x509.DNSName:
    if not host.isascii():
        raise UserError(f"write the host name {host!r} in its ASCII form, which starts with xn--")
    if len(host) > MAX_HOST_LENGTH or not HOST_NAME.fullmatch(host):
        raise UserError(
            f"{host!r} is not a host name or an IP address; give it without a scheme or a port,"
            " as in gateway.example.com"
        )
    return x509.DNSName(host)
