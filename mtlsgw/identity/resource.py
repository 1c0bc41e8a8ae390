"""One port as an OAuth protected resource: its metadata (RFC 9728) and challenges (RFC 6750)."""

import re
from typing import Any

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.oauth import OAuth, canonical_url

WELL_KNOWN = "/.well-known/oauth-protected-resource"


class UnknownKey(Refused):
    """The issuer may have a key that we have yet to fetch."""


class Resource:
    """The audience that a port's tokens must name, and what it tells clients about getting one."""

    def __init__(self, settings: OAuth, url: str, audience: str | None, *, mutual: bool) -> None:
        self.audience = audience or url
        wanted = settings.scopes if settings.default_scopes is None else settings.default_scopes
        self._scopes = " ".join(wanted)
        self._metadata_url = f"{url.removesuffix('/mcp')}{WELL_KNOWN}/mcp"
        self.metadata: dict[str, Any] = {
            "resource": url,
            "authorization_servers": [settings.issuer],
            **({"scopes_supported": list(wanted)} if wanted else {}),
            "bearer_methods_supported": ["header"],
            "tls_client_certificate_bound_access_tokens": mutual,
        }

    def is_among(self, audiences: list[str]) -> bool:
        return canonical_url(self.audience) in map(canonical_url, audiences)

    def challenge(self, refusal: Refused) -> bytes:
        """The value of WWW-Authenticate. A request that had no token is told of no error."""
        fields = {
            "resource_metadata": self._metadata_url,
            "scope": refusal.data.get("scope", self._scopes),
        }
        if refusal.reason is not Reason.TOKEN_REQUIRED:
            words = re.sub(r"[^ !#-\[\]-~]", "?", refusal.message)
            fields = {"error": refusal.reason.value, **fields, "error_description": words}
        return b"Bearer " + ", ".join(f'{k}="{v}"' for k, v in fields.items() if v).encode()
