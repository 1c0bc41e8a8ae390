"""Who is calling. Only verification builds a Caller, so holding one means it was checked."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mtlsgw.protocol.sealing import canonical
from pki.grant import Grant, Role

# The names of tokens' subjects. Each has a slash, so none can pass for a certificate's.

PREFIX = "token/"
MOST_CHARACTERS = 255  # OpenID Connect Core, 2.


def subject_name(subject: str) -> str:
    return PREFIX + subject.replace("%", "%25").replace("/", "%2F")


def is_subject_name(name: str) -> bool:
    """Alone, or behind a delegate."""
    return bool(re.fullmatch(rf"([^/]{{1,64}}/)?{PREFIX}[^/]{{1,{3 * MOST_CHARACTERS}}}", name))


# Who is calling. Only verification builds a Caller, so holding one means it was checked.

if TYPE_CHECKING:
    from cryptography import x509


@dataclass(frozen=True, kw_only=True)
class Token:
    """What a verified access token said. The token itself goes no further."""

    issuer: str
    subject: str
    person: str  # By `oauth.name_claim`.
    client: str | None = None
    issued: float = 0
    scopes: frozenset[str] = frozenset()
    claims: Mapping[str, str] = field(default_factory=dict)  # Those fit for a template.
    lasting: Mapping[str, str] = field(default_factory=dict)  # Those that `oauth.claims` lists.
    # A grant for each scope, and one for the tags. Each one's `access` limits only its own tools.
    parts: tuple[Grant, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Caller:
    """Revocation, blocks and the clock are not settled here: each request checks them again."""

    # A certificate's name, token/SUBJECT, or DELEGATE/token/SUBJECT. No certificate's has a slash.
    name: str
    grants: tuple[Grant, ...]  # Never empty. A call must pass every one of them.
    attributes: Mapping[str, str] = field(default_factory=dict)
    # From the leaf up to its trust anchor.
    chain: "tuple[x509.Certificate, ...]" = ()
    serial: str | None = None  # The leaf's, in lower-case hex.
    key_id: str | None = None  # Stands for name and public key, which a renewal keeps.
    # Unix times between which the whole chain, and the token, is valid.
    not_before: float = 0
    not_after: float = float("inf")
    token: Token | None = None
    delegate: "Caller | None" = None  # The certificate that presented the token.

    @cached_property
    def key(self) -> str:
        """Stands for name and attributes, which children, homes and sealed state follow.

        Of a token it takes only what a refreshed one will say again.
        """
        lasting = [self.token.issuer, dict(self.token.lasting)] if self.token else []
        parts = [self.name, dict(self.attributes), *lasting]
        return hashlib.sha256(canonical(parts)).hexdigest()[:32]

    @cached_property
    def owner(self) -> str:
        """Whose its homes and secrets are: the person's, whichever delegate brought them."""
        return subject_name(self.token.subject) if self.token else self.name

    @cached_property
    def names(self) -> frozenset[str]:
        """Whoever counts as this caller. No approver who shares one may decide its calls."""
        own = {self.name, self.token.person} if self.token else {self.name}
        # Issuers and CAs differ on case, and a doubt must count against the approver.
        folded = {name.casefold() for name in own}
        return frozenset(own).union(folded, self.delegate.names if self.delegate else ())

    @cached_property
    def needs_token(self) -> bool:
        """Whether this is a delegate's certificate, which by itself may call nothing."""
        return self.token is None and self.attributes.get("delegate", "").lower() == "true"

    @cached_property
    def values(self) -> Mapping[tuple[str, str], str]:
        """What templates can name: `{{cert:tenant}}` is `values["cert", "tenant"]`."""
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
