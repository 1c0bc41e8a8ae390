"""Finding the hosts that an operator has written in a backend's settings.

Templates are read before they are filled in, with only the operator's own secrets put in. So
nothing that a caller supplies can add a host or a port, or change how the rest is read.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise

from mtlsgw.settings.backend import Backend
from mtlsgw.settings.hosts import HostRule, parse_host
from mtlsgw.settings.templates import expand

UNKNOWN = "\0"  # Stands for a caller's value. No host or port can hold it.
# The usual ports, by a URL's scheme or by a word in a setting's name.
PORTS = {
    "http": 80, "https": 443, "ws": 80, "wss": 443, "ssh": 22, "sftp": 22, "git": 9418,
    "postgres": 5432, "postgresql": 5432, "pg": 5432, "mysql": 3306, "mariadb": 3306,
    "mssql": 1433, "sqlserver": 1433, "oracle": 1521, "mongodb": 27017, "mongo": 27017,
    "redis": 6379, "rediss": 6379, "valkey": 6379, "amqp": 5672, "amqps": 5671, "nats": 4222,
    "neo4j": 7687, "bolt": 7687, "mqtt": 1883, "mqtts": 8883, "ldap": 389, "ldaps": 636,
    "smtps": 465, "imaps": 993, "socks5": 1080, "socks5h": 1080,
}  # fmt: skip
# Settings that name a host to keep away from, or the backend's own address.
NOT_A_TARGET = re.compile(
    r"(?:^|_)(?:no_?proxy|bypass|block(?:ed|list)?|blacklist|den(?:y|ied)(?:list)?|disallow(?:ed)?"
    r"|forbid(?:den)?|excluded?|ignored?|redirect|callback|listen|bind|cors)(?:_|$)"
)
HOST_SETTING = re.compile(r"(.*?)(?:host(?:name)?|server|addr(?:ess)?|endpoint|broker|domain)s?")
URL = re.compile(r"(?<![a-z0-9+])([a-z][a-z0-9+]{0,31})://([^\s/?#\"'<>\\]*)", re.IGNORECASE)
GO_ADDRESS = re.compile(r"@tcp\(([^()]+)\)")  # As in user:password@tcp(db:3306)/name.
GIT_ADDRESS = re.compile(r"(?<![\w/.:+-])git@([^\s@:/]+):")  # As in git@host:team/app.git.
FIELD = re.compile(r"(?:^|[;\s])(host|server|port)\s*=\s*(?:tcp:)?([^;\s]+)", re.IGNORECASE)


def named_hosts(backend: Backend, secrets: Mapping[str, str]) -> list[HostRule]:
    """Those in its command, `env`, secrets and bridge file. `secrets` are the operator's."""

    def value(source: str, name: str) -> str:
        return secrets.get(name, UNKNOWN) if source == "secret" else UNKNOWN

    written = [*options(backend.command), *backend.env.items(), *(("", u) for u in backend.urls())]
    return hosts_in((name, expand(text, value)) for name, text in written)


def options(command: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each argument, with the option that it is the value of, or with an empty name."""
    for before, word in pairwise(command):
        if word.startswith("-"):
            name, _, value = word.partition("=")
            yield name, value
        else:
            yield before if before.startswith("-") and "=" not in before else "", word


def hosts_in(settings: Iterable[tuple[str, str]]) -> list[HostRule]:
    """The hosts in these pairs of a name and a value. A rule has no port if none is known."""
    pairs = [(name.lower().replace("-", "_"), text.strip()) for name, text in settings]
    pairs = [(name, text) for name, text in pairs if text and not NOT_A_TARGET.search(name)]
    rules, values = [], dict(pairs)
    for name, text in pairs:
        for entry, port in (*_in_urls(text), *_in_fields(text), *_in_value(name, text, values)):
            with suppress(ValueError):
                rule = parse_host(entry)
                if port and not rule.port:
                    rule = rule._replace(port=parse_host(f"host:{port}").port)
                rules.append(rule)
    return list(dict.fromkeys(rules))


def _in_urls(text: str) -> Iterator[tuple[str, object]]:
    for scheme, authority in URL.findall(text):
        words = scheme.lower().split("+")  # As in git+ssh and postgresql+asyncpg.
        port = next((PORTS[word] for word in reversed(words) if word in PORTS), None)
        for host in _plain(authority.rpartition("@")[2].partition(";")[0].split(",")):
            if port or ":" in host:  # Otherwise it may be no host, as in s3://bucket.
                yield host, port
            if "srv" in words and host.count(".") > 1:  # Its servers lie in the parent domain.
                yield "*." + host.partition(".")[2], port
    yield from ((host, None) for host in _plain(GO_ADDRESS.findall(text)))
    yield from ((host, PORTS["ssh"]) for host in _plain(GIT_ADDRESS.findall(text)))


def _in_fields(text: str) -> Iterator[tuple[str, object]]:
    """A connection string, such as `host=db port=5432` or `Server=db,1433;Database=x`."""
    fields = {name.lower(): value for name, value in FIELD.findall(text)}
    for host in _plain(fields.get("host", "").split(",")):
        yield host, fields.get("port", PORTS["postgres"])
    for host in _plain([fields.get("server", "").replace(",", ":")]):
        yield host, fields.get("port", PORTS["mssql"])


def _in_value(name: str, text: str, values: Mapping[str, str]) -> Iterator[tuple[str, object]]:
    """`db.internal:5432` anywhere, or a host in DB_HOST or --host, with DB_PORT or --port."""
    setting = HOST_SETTING.fullmatch(name)
    for host in _plain(text.split(",")):
        if re.fullmatch(r"(?:localhost|[^:]+\.[^:]+|\[.+\]):\d+", host):
            yield host, None
        elif setting and setting[1]:  # HOST and PORT alone say where a server listens.
            usual = next((PORTS[word] for word in setting[1].split("_") if word in PORTS), None)
            yield host, values.get(f"{setting[1]}port", usual)


def _plain(hosts: Iterable[str]) -> list[str]:
    """Leave out what `parse_host` would read as a wildcard or a range."""
    return [host.strip() for host in hosts if host.strip() and not re.search(r"[*/]", host)]
