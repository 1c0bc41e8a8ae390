"""The configuration file, as types. Paths are absolute once it is loaded.

A field's name is its key in the file; docs/reference/configuration.md describes each.
"""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from mtlsgw.settings.backend import Backend
from mtlsgw.settings.fleet import Balancer, Outage, SecretReference, StoreUrl
from mtlsgw.settings.oauth import OAuth
from mtlsgw.settings.rules import Flow
from mtlsgw.settings.templates import references
from mtlsgw.settings.units import GIB, KIB, MIB, Address, Duration, Rate, Section, Size
from pki.grant import DEFAULT_OID

Count = Annotated[int, Meta(gt=0)]


class Tls(Section, frozen=True):
    """`tls`: the gateway's own certificate and key."""

    cert: Path
    key: Path


class TrustSettings(Section, frozen=True):
    """`trust`: the CAs whose certificates are accepted, and their CRLs."""

    ca: tuple[Path, ...]
    crl: tuple[str, ...]  # Absolute paths, or http(s) URLs.
    oid: str = DEFAULT_OID
    poll: Duration = Duration(300)  # How often CRL URLs are fetched.


class Limits(Section, frozen=True):
    """`limits`: bounds on sizes, counts and times."""

    # Per message
    request_size: Size = Size(8 * MIB)
    reply_size: Size = Size(64 * MIB)
    nesting: Annotated[int, Meta(gt=0, le=200)] = 64
    values: Count = 100_000
    # Per identity
    rate: Rate = Rate(100, 1)
    in_flight: Count = 256
    connections: Count = 64
    children: Count = 32
    buffered: Size = Size(256 * MIB)
    # For the whole gateway
    total_connections: Count = 10_000
    total_buffered: Size = Size(GIB)
    total_children: Count | None = None  # None: as many as there is memory for.
    starts: Count = 4
    # Timeouts
    handshake: Duration = Duration(10)
    stalled_client: Duration = Duration(30)
    idle_connection: Duration = Duration(300)
    backend_start: Duration = Duration(120)
    call: Duration = Duration(300)
    liveness: Duration = Duration(30)
    idle_child: Duration = Duration(1800)
    drain: Duration = Duration(30)
    store_outage: Outage = Outage(30)  # How long a fleet's node serves without its store.


class Audit(Section, frozen=True):
    """`audit`: at what size the audit log is rotated, and how long it is kept."""

    rotate: Size = Size(128 * MIB)
    keep: Duration | None = None  # None: forever.

    def __post_init__(self) -> None:
        if self.keep is not None and self.keep <= 0:
            raise ValueError("keep is zero, which deletes every record; to keep all, remove it")


class Approvals(Section, frozen=True):
    """`approvals`: how calls that need approval are held."""

    wait: Duration = Duration(45)  # Under the minute after which many clients give up.
    expire: Duration = Duration(3600)  # From the request, for deciding it and for using it.
    pending: Count = 20  # Per identity.
    arguments_size: Size = Size(256 * KIB)
    webhook: str | None = None

    def __post_init__(self) -> None:
        if self.expire <= 0:
            raise ValueError("expire is zero, so nothing could be approved in time")
        if self.webhook is None:
            return
        if any(source != "secret" or not name for source, name in references(self.webhook)):
            raise ValueError("webhook takes no placeholder but {{secret:NAME}}")
        if not self.webhook.lower().startswith(("http://", "https://", "{{")):
            raise ValueError("webhook must be an http or https URL, or {{secret:NAME}}")


class Idempotency(Section, frozen=True):
    """`idempotency`: what is stored so that a repeated call does not run twice."""

    keep: Duration = Duration(24 * 3600)  # From the end of the call.
    result_size: Size = Size(MIB)
    # What one identity may have in the store.
    calls: Count = 100_000
    stored: Size = Size(256 * MIB)

    def __post_init__(self) -> None:
        if self.keep <= 0:
            raise ValueError("keep is zero, so a repeat would run again")


class Settings(Section, frozen=True):
    """The whole configuration file."""

    tls: Tls
    trust: TrustSettings
    name: str | None = None
    listen: Address = Address("127.0.0.1", 8443)
    monitor: Address | None = None
    origins: tuple[str, ...] = ()  # Web origins that may call /mcp.
    balancers: tuple[Balancer, ...] = ()
    state_dir: Path = Path("state")
    store: StoreUrl | None = None  # None: SQLite, in `state_dir`.
    store_key: SecretReference | None = None  # None: keys/master.key, in `state_dir`.
    oauth: OAuth | None = None
    lock_file: Path = Path("tools.lock")
    limits: Limits = Limits()
    audit: Audit = Audit()
    approvals: Approvals = Approvals()
    idempotency: Idempotency = Idempotency()
    backends: dict[str, Backend] = {}  # noqa: RUF012
    flows: tuple[Flow, ...] = ()

    def defined_tags(self) -> frozenset[str]:
        """Every tag of any backend or tool."""
        return frozenset[str]().union(*(each.defined_tags() for each in self.backends.values()))


@dataclass(frozen=True)
class Config:
    """A loaded configuration: the settings, and the bytes that they were read from."""

    path: Path  # Absolute.
    source: bytes
    settings: Settings
    included: dict[str, bytes] = field(default_factory=dict)  # Bridge files, by their keys.
    notes: tuple[str, ...] = ()  # Warnings about settings that have no effect.

    @cached_property
    def whole(self) -> bytes:
        """The file, then each included one as a further YAML document."""
        return self.source + b"".join(
            f"\n--- # {key}, {len(source)} bytes\n".encode() + source
            for key, source in self.included.items()
        )

    @cached_property
    def digest(self) -> str:
        """Identifies this configuration in audit records."""
        return hashlib.sha256(self.whole).hexdigest()[:16]
