"""The gateway's own proxy settings, which the relay uses in place of its children."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

import msgspec

from mtlsgw.settings.hosts import ANY, HostRule, is_name, parse_host
from pki.errors import UserError

VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


class HttpProxy(msgspec.Struct, frozen=True):
    """`login` is the value for Proxy-Authorization, or empty."""

    host: str
    port: int
    login: str = ""

    def __repr__(self) -> str:
        return str(HostRule(self.host, self.port))


class ProxySettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The proxy for port 80, the one for all other ports, and the entries of NO_PROXY."""

    http: HttpProxy | None = None
    https: HttpProxy | None = None
    bypass: tuple[HostRule, ...] = ()

    def ports(self) -> list[int]:
        return [each.port for each in (self.http, self.https) if each]

    def proxy_for(self, host: str, port: int) -> HttpProxy | None:
        if any(rule.port in (None, port) and _covers(rule.host, host) for rule in self.bypass):
            return None
        return self.http if port == 80 else self.https


def _covers(entry: str, host: str) -> bool:
    """As in curl, a name also covers all names under it."""
    if entry == ANY or is_name(entry):
        return entry == ANY or f".{host}".endswith(f".{entry}")
    return not is_name(host) and ip_address(host) in ip_network(entry)


def read_proxies(environment: Mapping[str, str]) -> ProxySettings:
    """A variable in lower case goes first. Raises UserError for a proxy that cannot be used."""
    values = {n: (environment.get(n.lower()) or environment.get(n, "")).strip() for n in VARIABLES}
    names = (name if values[name] else "ALL_PROXY" for name in ("HTTP_PROXY", "HTTPS_PROXY"))
    http, https = (_parse(name, values[name]) if values[name] else None for name in names)
    bypass = []
    for entry in re.split(r"[,\s]+", values["NO_PROXY"]):
        with suppress(ValueError):
            bypass.append(parse_host(entry.removeprefix("*.").removeprefix(".")))
    return ProxySettings(http, https, tuple(bypass))


def _parse(name: str, url: str) -> HttpProxy:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname:
            pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            login = f"Basic {base64.b64encode(pair).decode()}" if parts.username else ""
            return HttpProxy(parts.hostname, parts.port or 80, login)
    raise UserError(
        f"the proxy in the gateway's {name} cannot be used for it; give it as http://HOST:PORT,"
        " or pass it on with `sandbox: {network: open}`"
    )


def without_proxies(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.upper() not in VARIABLES}


def proxy_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The proxy variables without their logins, for a child that the relay cannot serve."""
    own = {name: value for name, value in environment.items() if name.upper() in VARIABLES}
    return {name: re.sub(r"(?s)^(\s*\w+://)?.*@", r"\1", value) for name, value in own.items()}
