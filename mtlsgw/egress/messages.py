"""What the gateway and the relay tell each other, as JSON, over one channel for each child."""

import msgspec

from mtlsgw.egress.policy import NetworkPolicy
from mtlsgw.egress.proxies import ProxySettings
from mtlsgw.settings.hosts import HostRule

LARGEST = 2**18
MOST_DESCRIPTORS = 253  # The kernel's limit for one message.
FLUSH = b"flush"  # The relay sends it back once it has reported all denials so far.


class Attachment(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Asks the relay to serve a child. It comes with the channel, and then the child's sockets."""

    policy: NetworkPolicy
    proxies: ProxySettings


class NetworkDenial(msgspec.Struct, frozen=True):
    """A connection that was refused, or with no port, a lookup."""

    host: str
    port: int | None
    why: str
    entry: str | None = None  # For `sandbox.hosts`, to allow it. None: no entry would.

    @property
    def target(self) -> str:
        return str(HostRule(self.host, self.port))
