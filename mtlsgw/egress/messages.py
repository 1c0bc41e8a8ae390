"""What the gateway and the relay tell each other, as JSON, over one channel for each child."""

import msgspec

from mtlsgw.egress.policy import NetworkPolicy
from mtlsgw.egress.proxies import ProxySettings
from mtlsgw.settings.hosts import HostRule

MOST_DESCRIPTORS = 253  # The kernel's limit for one message.
FLUSH = b"flush"  # The relay sends it back once it has reported all denials so far.


class Attachment(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Asks the relay to serve a child. It comes as a file, before the channel and the sockets."""

    policy: NetworkPolicy
    proxies: ProxySettings


class NetworkDenial(msgspec.Struct, frozen=True, tag_field="report"):
    """A connection that was refused, or with no port, a lookup."""

    host: str
    port: int | None
    why: str
    entry: str | None = None  # For `sandbox.hosts`, to allow it. None: no entry would.

    @property
    def target(self) -> str:
        return str(HostRule(self.host, self.port))


class Unreachable(NetworkDenial, frozen=True):
    """A connection that was allowed, and failed. It is only logged."""
