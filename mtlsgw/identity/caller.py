"""A verified caller: its name, grants and attributes, from a certificate, a token or both.

Only verification builds a `Caller`, so code that holds one need not check its credential again.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mtlsgw.protocol.sealing import canonical
from pki.grant import Grant, Role

if TYPE_CHECKING:
    from cryptography import x509

# Begins the name of a token's subject. A certificate's name has no slash, so the two cannot clash.
PREFIX = "token/"
MAX_SUBJECT_LENGTH = 255  # OpenID Connect Core, 2.


@dataclass(frozen=True, kw_only=True)
class Token:
    """The contents of a verified access token. The token itself is not kept here or passed on."""

    issuer: str
    subject: str
    person: str  # The value of the claim that `oauth.name_claim` names.
    client: str | None = None
    issued: float = 0  # When it was issued or, if that is earlier, when the person logged in.
    scopes: frozenset[str] = frozenset()
    claims: Mapping[str, str] = field(default_factory=dict)  # Those that a template may use.
    # Those in `oauth.claims`, which a refreshed token is expected to repeat.
    stable_claims: Mapping[str, str] = field(default_factory=dict)
    # A grant for each scope, and one for the tags. Each one's `access` limits only its own tools.
    parts: tuple[Grant, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Caller:
    """A peer whose credential was verified: a certificate, a token, or a delegate with a token.

    Revocation, blocks and expiry can change after that, so `Trust.check` tests them on each
    request. Two Callers are equal only if they are the same object.
    """

    # A certificate's name, token/SUBJECT, or DELEGATE/token/SUBJECT. No certificate's has a slash.
    name: str
    grants: tuple[Grant, ...]  # Never empty. A call must pass every one of them.
    attributes: Mapping[str, str] = field(default_factory=dict)
    # From the leaf up to its trust anchor.
    chain: "tuple[x509.Certificate, ...]" = ()
    serial: str | None = None  # The leaf's, in lower-case hex.
    key_id: str | None = None  # A digest of name and public key. A renewal keeps it.
    # Unix times between which the whole chain, and the token, is valid.
    not_before: float = 0
    not_after: float = float("inf")
    token: Token | None = None
    delegate: "Caller | None" = None  # The certificate that presented the token.

    @cached_property
    def key(self) -> str:
        """A digest of name and attributes. Child processes, homes and sealed state are kept by it.

        From a token it takes only the issuer and the stable claims, so a refresh does not change
        it.
        """
        stable_claims = [self.token.issuer, dict(self.token.stable_claims)] if self.token else []
        parts = [self.name, dict(self.attributes), *stable_claims]
        return hashlib.sha256(canonical(parts)).hexdigest()[:32]

    @cached_property
    def owner(self) -> str:
        """The name that owns its homes and secrets. With a token, the same through any delegate."""
        return subject_name(self.token.subject) if self.token else self.name

    @cached_property
    def names(self) -> frozenset[str]:
        """The names that count as this caller. No approver who shares one may decide its calls."""
        own = {self.name, self.token.person} if self.token else {self.name}
        # Issuers and CAs treat case differently. When in doubt, count two names as the same.
        folded = {name.casefold() for name in own}
        return frozenset(own).union(folded, self.delegate.names if self.delegate else ())

    @cached_property
    def needs_token(self) -> bool:
        """Whether this is a delegate's certificate, which by itself may call nothing."""
        return self.token is None and self.attributes.get("delegate", "").lower() == "true"

    @cached_property
    def values(self) -> Mapping[tuple[str, str], str]:
        """The values that templates can use: `{{cert:tenant}}` is `values["cert", "tenant"]`."""
        if self.token is None:
            return {("cert", k): v for k, v in {**self.attributes, "name": self.name}.items()}
        claims = {("token", claim): value for claim, value in self.token.claims.items()}
        return {**(self.delegate.values if self.delegate else {}), **claims}

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What a backend is told about its caller."""
        metadata = {"name": self.name, "serial": self.serial, "attributes": dict(self.attributes)}
        if token := self.token:
            person = {"name": token.person, "subject": token.subject, "issuer": token.issuer}
            return metadata | {"person": person, "delegate": self.delegate and self.delegate.name}
        return metadata

    def has_role(self, role: Role) -> bool:
        return all(role in grant.roles for grant in self.grants)


def subject_name(subject: str) -> str:
    """The caller's name for a token's subject, with any slash in the subject escaped."""
    return PREFIX + subject.replace("%", "%25").replace("/", "%2F")


def is_subject_name(name: str) -> bool:
    """Whether the name has the form token/SUBJECT or DELEGATE/token/SUBJECT."""
    return bool(re.fullmatch(rf"([^/]{{1,64}}/)?{PREFIX}[^/]{{1,{3 * MAX_SUBJECT_LENGTH}}}", name))
