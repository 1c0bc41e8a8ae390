"""The types of a fleet's settings.

The configuration is archived with the audit log, so these refuse a secret that is written out.
"""

import ipaddress
import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

from mtlsgw.settings.templates import PLACEHOLDER, SECRET_NAME, expand, references
from mtlsgw.settings.units import Duration

SHORTEST_OUTAGE = 3  # Seconds. A node contacts its store once a second.
WRITTEN_PASSWORD = re.compile(r"://[^:/@]*:[^@](?:[^?]*|[^/]*)@|password=[^&]")


class StoreUrl(str):
    """A PostgreSQL URL with secret references in it, or one reference to the whole URL."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError. Its message never quotes the text, which may hold a password."""
        text = text.strip()
        if not (text.startswith(("postgresql://", "postgres://")) or PLACEHOLDER.fullmatch(text)):
            raise ValueError('write postgresql://USER@HOST/DATABASE, or "{{secret:NAME}}"')
        _require_secrets(text)
        if WRITTEN_PASSWORD.search(unquote(expand(text, lambda *_: ""))):
            raise ValueError(
                "a password here would be archived with the audit log; write {{secret:NAME}} in"
                " its place, and give it with `mtlsgw store secret NAME`"
            )
        return cls(text)


class SecretReference(str):
    """Exactly one `{{secret:NAME}}`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not PLACEHOLDER.fullmatch(text := text.strip()):
            raise ValueError('write "{{secret:NAME}}"; the key itself does not belong in this file')
        _require_secrets(text)
        return cls(text)


class Outage(Duration):
    """How long a node goes on serving while it cannot reach its store."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if (outage := super().parse(text)) < SHORTEST_OUTAGE:
            raise ValueError(f"under {SHORTEST_OUTAGE}s, even a healthy node would refuse calls")
        return outage


@dataclass(frozen=True, slots=True)
class Balancer:
    """The address or network of a load balancer. Its connections start with a PROXY header."""

    network: ipaddress.IPv4Network | ipaddress.IPv6Network

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            network = ipaddress.ip_network(text.strip())
        except ValueError:
            advice = "write a balancer's address, as in 10.0.0.5, or a network, as in 10.0.0.0/28"
            raise ValueError(f"{text!r} is neither; {advice}") from None
        if not network.prefixlen:
            raise ValueError(f"{text} would let anyone claim any address; list the balancers")
        return cls(network)


def _require_secrets(text: str) -> None:
    for source, name in references(text):
        if source != "secret" or not re.fullmatch(SECRET_NAME, name):
            raise ValueError("the only placeholder that works here is {{secret:NAME}}")
