"""The `oauth` section: whose access tokens are accepted, where, and what they grant."""

import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, get_args
from urllib.parse import urlsplit

from msgspec import Meta

from mtlsgw.settings.rules import AccessName
from mtlsgw.settings.units import Address, Duration, Section
from pki.errors import UserError
from pki.extension import check_grant
from pki.grant import Access, Grant, Kind, Selector

# Never `none`, and no HMAC: with HMAC, whoever can check a token can also forge one.
Algorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512",
    "ES256", "ES384", "ES512", "EdDSA", "Ed25519",
]  # fmt: skip
SCOPE_NAME = r"[!#-\[\]-~]+"  # RFC 6749, 3.3.
PER_TOKEN_CLAIMS = ("exp", "iat", "nbf", "jti", "auth_time", "sid", "scope", "scp")


class Scope(Section, frozen=True):
    """What one OAuth scope grants."""

    tools: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    access: tuple[AccessName, ...] | None = None

    def __post_init__(self) -> None:
        if not self.grant().allow:
            raise ValueError("the scope grants nothing; give it tools, tags, resources or prompts")
        if self.access == ():
            raise ValueError("access is empty; name read, write, operate or destructive")
        try:
            check_grant(self.grant())
        except UserError as error:
            raise ValueError(str(error)) from None

    def grant(self) -> Grant:
        groups = zip(Kind, (self.tools, self.tags, self.resources, self.prompts), strict=True)
        classes = {Access[name.upper()].value for name in self.access or ()}
        return Grant(
            allow=tuple(Selector(kind, value) for kind, values in groups for value in values),
            access=None if self.access is None else Access(sum(classes)),
        )


class OAuth(Section, frozen=True):
    """The token issuer, the ports that accept its tokens, and how claims become an identity."""

    issuer: str
    ca: tuple[Path, ...] = ()  # For the issuer's HTTPS. Empty: the system's.
    algorithms: Annotated[tuple[Algorithm, ...], Meta(min_length=1)] = get_args(Algorithm)
    poll: Duration = Duration(300)
    scopes: dict[str, Scope] = {}  # noqa: RUF012
    default_scopes: tuple[str, ...] | None = None  # What clients first ask for. None: all.
    name_claim: str = "sub"
    tags_claim: str | None = None
    claims: tuple[str, ...] = ()  # What a token's identity has in place of attributes.
    # The token port
    listen: Address | None = None
    resource: str | None = None
    audience: str | None = None
    connections: Annotated[int, Meta(gt=0)] = 2000
    # The mutual-TLS port
    delegate_resource: str | None = None
    delegate_audience: str | None = None

    def __post_init__(self) -> None:
        self._check_urls()
        self._check_scopes()
        if varying := [claim for claim in self.claims if claim in PER_TOKEN_CLAIMS]:
            raise ValueError(
                f"the claim {varying[0]} differs from token to token, so each would get a new"
                " child and home; remove it from `claims`"
            )

    def _check_urls(self) -> None:
        if not is_private_channel(self.issuer) or re.search("[?#@]", self.issuer):
            raise ValueError("`issuer` must be the https:// URL that tokens carry as `iss`")
        if bool(self.listen) != bool(self.resource) or not (self.listen or self.delegate_resource):
            raise ValueError(
                "for clients with a token alone, set both `listen` and its URL, `resource`; for"
                " delegates, set `delegate_resource` to the URL of the mutual-TLS port"
            )
        for key in ("resource", "delegate_resource"):
            url = getattr(self, key)
            if url is not None and not re.fullmatch(r"https://[\w.:\[\]-]+/mcp", url, re.ASCII):
                raise ValueError(f"`{key}` must be the URL that clients use: https://HOST:PORT/mcp")
        alone = self.audience or self.resource
        delegated = self.delegate_audience or self.delegate_resource
        if alone and delegated and canonical_url(alone) == canonical_url(delegated):
            raise ValueError(
                "give each port an audience of its own, or a delegate could take a person's"
                " token to the token port and be rid of its certificate's limits"
            )

    def _check_scopes(self) -> None:
        if not self.scopes and not self.tags_claim:
            raise ValueError("tokens would grant nothing; set `scopes` or `tags_claim`")
        for name in self.scopes:
            if not re.fullmatch(SCOPE_NAME, name) or name == "offline_access":
                raise ValueError(f"{name!r} cannot name a scope; write one word, as in files:read")
        for name in self.default_scopes or ():
            if name not in self.scopes:
                raise ValueError(f"`default_scopes` has {name!r}, which `scopes` does not define")


def is_private_channel(url: str) -> bool:
    """Whether the URL is HTTPS, or HTTP to this machine."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and parts.scheme in ("http", "https"):
            return parts.scheme == "https" or is_loopback(url)
    return False


def is_loopback(url: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    return False


def canonical_url(url: str) -> str:
    """An HTTPS URL in the form in which URLs are compared.

    Clients differ on the case of the scheme and host, the default port and a closing slash.
    """
    match = re.fullmatch(r"(https://[^/]*?)(?::443)?(/.*?)?/?", url, re.IGNORECASE | re.ASCII)
    return match[1].lower() + (match[2] or "") if match and url.isascii() else url
