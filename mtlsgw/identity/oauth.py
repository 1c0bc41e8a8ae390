"""Verifying OAuth access tokens, and turning them into Callers.

A token is a JWT (RFC 9068, 4), and may be bound to a client certificate (RFC 8705, 3). It comes
either alone, on the token port, or from a delegate: a client whose certificate lets it act for
people. A delegate's call must pass both the certificate's grant and the token's.
"""

import base64
import math
import warnings
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from joserfc import jws
from joserfc.errors import JoseError, SecurityWarning

from mtlsgw.identity.caller import MAX_SUBJECT_LENGTH, Caller, Token, subject_name
from mtlsgw.identity.jwks import Issuer
from mtlsgw.identity.resource import Resource
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.oauth import OAuth
from pki.errors import UserError
from pki.grant import Grant, Kind, Selector
from pki.names import check_text, normalize_name
from pki.verify import format_time

Claims = dict[str, Any]

MAX_TOKEN_BYTES = 16_384
MAX_TIME = 2**37  # The latest Unix time accepted, so that every time can be shown as a date.
SKEW_SECONDS = 60  # The issuer's clock may be ahead. This does not extend an expiry.
TYPES = ("at+jwt", "jwt")  # Many issuers still write the second, or none.
MALFORMED = (JoseError, ValueError, TypeError, LookupError, AttributeError, RecursionError)

RECENT_TOKENS = 2048  # How many stay cached, besides those of open requests.

# RFC 9864 has renamed it, but issuers still sign with it.
warnings.filterwarnings("ignore", "EdDSA is deprecated", SecurityWarning)


class Tokens:
    """Authenticates bearer tokens. Each is verified once and then cached, in memory only.

    `alone` and `delegated` are the protected resources for the two ways in. Each is None if that
    way is not configured.
    """

    def __init__(self, settings: OAuth, previous: "Tokens | None") -> None:
        self.settings = settings
        self._seen: WeakValueDictionary[tuple[bytes, Caller | None], Caller] = WeakValueDictionary()
        self._recent: deque[Caller] = deque(maxlen=RECENT_TOKENS)
        # When the keys change, forget all tokens: one's key may have been withdrawn.
        self.issuer = Issuer(settings, self._seen.clear)
        if previous:
            self.issuer.inherit(previous.issuer)
        self._verifier = Verifier(settings, self.issuer)
        self.alone = self._resource(settings.resource, settings.audience, False)
        self.delegated = self._resource(
            settings.delegate_resource, settings.delegate_audience, True
        )

    def _resource(self, url: str | None, audience: str | None, mutual: bool) -> Resource | None:
        return Resource(self.settings, url, audience, mutual=mutual) if url else None

    def identify(self, authorization: bytes, delegate: Caller | None, now: float) -> Caller:
        """Return the Caller for an Authorization header. Raises Refused."""
        key = authorization, delegate
        caller = self._seen.get(key)
        if caller is None or now >= caller.not_after or now > self.issuer.usable_until:
            caller = self._seen[key] = self._verify(authorization, delegate, now)
            self._recent.append(caller)
        return caller

    def _verify(self, authorization: bytes, delegate: Caller | None, now: float) -> Caller:
        resource = self.delegated if delegate else self.alone
        assert resource is not None
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            message = "This needs an access token, sent as Authorization: Bearer TOKEN."
            hint = " The mtlsgw commands take --token-file." if delegate else ""
            raise Refused(Reason.TOKEN_REQUIRED, message + hint)
        leaf = delegate.chain[0] if delegate else None
        claims = self._verifier.verify(token.strip(), resource, leaf, now)
        # Otherwise a delegate could present a person's token alone, and escape its own limits.
        if not delegate and self.delegated and self.delegated.is_among(_audiences(claims)):
            message = f"The token is also for delegates; get one for {resource.audience} alone."
            raise _invalid(message)
        return read_person(claims, self.settings, delegate)

    def widened(self, caller: Caller, scopes: list[str]) -> Caller:
        """The caller as it would be with these scopes too. Never use the result to allow a call."""
        assert caller.token is not None
        parts = (*caller.token.parts, *(self.settings.scopes[name].grant() for name in scopes))
        token = replace(caller.token, parts=parts)
        return replace(caller, grants=(*caller.grants[:-1], _union(parts)), token=token)


# Verifying a token.


class Verifier:
    """Checks a token's header, issuer, signature, audience, times and certificate binding."""

    def __init__(self, settings: OAuth, issuer: Issuer) -> None:
        self._settings, self._issuer = settings, issuer
        self._registry = jws.JWSRegistry(algorithms=settings.algorithms, strict_check_header=False)
        self._registry.max_header_length = MAX_TOKEN_BYTES  # Some issuers put a certificate there.

    def verify(
        self, token: bytes, resource: Resource, leaf: x509.Certificate | None, now: float
    ) -> Claims:
        """Return the token's claims, or raise Refused. `leaf` is the connection's certificate."""
        signed, claims = self._parse(token)
        # Check this before looking for a key, so that another issuer's token causes no fetch.
        if claims.get("iss") != self._settings.issuer:
            raise _invalid(f"The token is not from the issuer {self._settings.issuer}.")
        self._check_signature(signed, now)
        if not resource.is_among(_audiences(claims)):
            detail = f"its audience is {claims.get('aud')!r:.200}"
            raise _invalid(f"The token's audience is not {resource.audience}.", detail)
        _check_times(claims, now)
        _check_binding(claims.get("cnf"), leaf)
        return claims

    def _parse(self, token: bytes) -> tuple[jws.CompactSignature, Claims]:
        if len(token) > MAX_TOKEN_BYTES:
            raise _invalid(f"The token is over {MAX_TOKEN_BYTES} bytes long.")
        try:
            signed = jws.extract_compact(token, registry=self._registry)
            claims = msgspec.json.decode(signed.payload, type=Claims)
            header = signed.headers()
            kind = header.get("typ", "jwt").lower().removeprefix("application/")
        except MALFORMED:
            raise _invalid("The token is not a signed JWT.") from None
        if header.get("alg") not in self._settings.algorithms:
            raise _invalid("The token's algorithm is not one of oauth.algorithms.")
        if kind not in TYPES or "crit" in header or "b64" in header:
            raise _invalid("The token's header is not that of an access token.")
        return signed, claims

    def _check_signature(self, signed: jws.CompactSignature, now: float) -> None:
        """Only the issuer's published keys count, never one that the token brings or points to."""
        for key in self._issuer.keys_for(signed.headers().get("kid"), now):
            with suppress(*MALFORMED):
                if jws.validate_compact(signed, key, registry=self._registry):
                    return
        raise _invalid("The token's signature is wrong.")


def _check_times(claims: Claims, now: float) -> None:
    not_before, issued, logged_in = (claims.get(name, 0) for name in ("nbf", "iat", "auth_time"))
    times: list[Any] = [claims.get("exp"), not_before, issued, logged_in]
    if not all(type(each) in (int, float) and 0 <= each < MAX_TIME for each in times):
        raise _invalid("The token has no expiry, or one of its times is malformed.")
    if now >= claims["exp"]:
        raise _invalid(f"The token expired {format_time(claims['exp'])}.")
    if (start := max(not_before, issued)) > now + SKEW_SECONDS:
        raise _invalid(f"The token is not valid before {format_time(start)}; check the clocks.")


def _check_binding(confirmation: object, leaf: x509.Certificate | None) -> None:
    """Refuse a token that is bound to anything but this connection's certificate.

    That includes bindings that we cannot check, such as DPoP: they must not pass as bearer tokens.
    """
    if confirmation is None:
        return
    thumbprint = leaf and base64.urlsafe_b64encode(leaf.fingerprint(SHA256())).decode().rstrip("=")
    if not thumbprint or confirmation != {"x5t#S256": thumbprint}:
        raise _invalid("The token is bound to a certificate or key that this connection lacks.")


def _audiences(claims: Claims) -> list[str]:
    return _as_list(claims.get("aud"), split=False)


def _as_list(claim: object, *, split: bool) -> list[str]:
    """Read a claim that is a list of strings or one string. `split` splits one at spaces."""
    if isinstance(claim, str):
        return claim.split(" ") if split else [claim]
    return [each for each in claim if isinstance(each, str)] if isinstance(claim, list) else []


def _invalid(message: str, detail: str | None = None) -> Refused:
    return Refused(Reason.INVALID_TOKEN, message, detail=detail)


# From verified claims to a Caller.


def read_person(claims: Claims, settings: OAuth, delegate: Caller | None) -> Caller:
    """Build the Caller for verified claims, alone or behind a delegate."""
    token = _read_token(claims, settings)
    name, grant = subject_name(token.subject), _union(token.parts)
    if delegate is None:
        return Caller(name=name, grants=(grant,), not_after=claims["exp"], token=token)
    return replace(
        delegate,
        name=f"{delegate.name}/{name}",
        grants=(*delegate.grants, grant),
        not_after=min(delegate.not_after, claims["exp"]),
        token=token,
        delegate=delegate,
    )


def _read_token(claims: Claims, settings: OAuth) -> Token:
    texts = _texts(claims)
    subject, client = _name(texts, "sub"), texts.get("client_id") or texts.get("azp")
    # A client that acts for itself is its own subject (RFC 9068, 2.2), and has no other name.
    nameless = subject == client and settings.name_claim not in claims
    held = _as_list(claims.get("scope", claims.get("scp")), split=True)
    scopes = [name for name in settings.scopes if name in held]
    tags = _as_list(claims.get(settings.tags_claim), split=False) if settings.tags_claim else []
    tagged = [Grant(allow=tuple(Selector(Kind.TAG, tag) for tag in tags))] if tags else []
    return Token(
        issuer=settings.issuer,
        subject=subject,
        person=normalize_name(subject if nameless else _name(texts, settings.name_claim)),
        client=client,
        # A refresh renews `iat`, but not the time of the login behind it.
        issued=min(claims.get("iat", 0), claims.get("auth_time", math.inf)),
        scopes=frozenset(scopes),
        claims=texts,
        stable_claims={name: texts[name] for name in settings.claims if name in texts},
        parts=(*(settings.scopes[name].grant() for name in scopes), *tagged),
    )


def _texts(claims: Claims) -> dict[str, str]:
    """The claims that would be valid as a certificate's attributes. Others count as absent."""
    texts = {}
    for name, value in claims.items():
        if isinstance(value, str | int):
            text = value if isinstance(value, str) else str(value).lower()
            with suppress(UserError):
                check_text(text, name)
                texts[name] = text
    # An unverified address may be someone else's. Some issuers write the flag as text.
    if str(claims.get("email_verified", True)).lower() not in ("true", "1"):
        texts.pop("email", None)
    return texts


def _name(texts: dict[str, str], claim: str) -> str:
    if not 0 < len(texts.get(claim, "")) <= MAX_SUBJECT_LENGTH:
        raise _invalid(f"The token names nobody: its {claim} is missing, unverified or malformed.")
    return texts[claim]


def _union(parts: tuple[Grant, ...]) -> Grant:
    """Join a token's grants. The result has no roles and approves nothing.

    A caller needs a role in all of its grants, so no caller with a token has one.
    """
    ceilings = [part.access for part in parts if part.access is not None]
    return Grant(
        allow=tuple(dict.fromkeys(selector for part in parts for selector in part.allow)),
        access=reduce(or_, ceilings) if parts and len(ceilings) == len(parts) else None,
    )
