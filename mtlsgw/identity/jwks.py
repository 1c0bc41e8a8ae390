"""The OAuth issuer's public keys (JWKS): discovery, background fetching and rotation.

One task fetches the keys every `oauth.poll`. A token that names an unknown key can ask for an
earlier fetch. Anyone can send such a token, so both those fetches and the requests that wait for
them are limited. If fetching fails, the last keys stay usable for a day from when they were
fetched.
"""

import math
import ssl
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec
import trio
from cryptography.hazmat.primitives.serialization import Encoding
from joserfc import jwk
from joserfc.errors import JoseError

from mtlsgw.identity.download import download
from mtlsgw.identity.resource import UnknownKey
from mtlsgw.protocol.refusals import Reason
from mtlsgw.settings.oauth import OAuth, is_private_channel
from mtlsgw.settings.units import MIB
from pki.durations import DAY
from pki.names import printable
from pki.pem import read_certificates

FETCH_SECONDS = 10
WAIT_SECONDS = 5  # How long a request waits for a key that it names and we lack.
MAX_WAITING = 512  # Requests that may wait at once. They are not yet authenticated.
PAUSE_SECONDS = 10  # The least time between fetches that requests ask for.
USABLE_SECONDS = DAY  # After this, a key may have been withdrawn without our knowing.
MAX_KEYS = 256
MIN_RSA_BITS = 2048


class Issuer:
    """The signing keys of `oauth.issuer`. Calls `changed` whenever the published set changes."""

    def __init__(self, settings: OAuth, changed: Callable[[], None]) -> None:
        self.problem: str | None = None
        self.usable_until = -math.inf
        self._settings, self._changed = settings, changed
        self._verify = _tls_context(settings) or True
        self._published: list[Any] = []
        self._keys: list[jwk.Key] = []
        self._wanted, self._fetched = trio.Event(), trio.Event()
        self._last_requested = -math.inf
        self._fetching = False

    def inherit(self, previous: "Issuer") -> None:
        """Take over the keys from before a reload, if the issuer is the same."""
        if previous._settings.issuer == self._settings.issuer:
            self._published, self._keys = previous._published, previous._keys
            self.usable_until = previous.usable_until

    def keys_for(self, kid: object, now: float) -> list[jwk.Key]:
        """Return the keys to try for a token's `kid`. Raises UnknownKey if there are none."""
        if now > self.usable_until:
            message = "The gateway cannot get the authorization server's keys; try again later."
            raise UnknownKey(Reason.ISSUER_UNAVAILABLE, message, detail=self.problem)
        # A token need not name its key. Only a few are tried, to limit the cost.
        keys = [key for key in self._keys if kid in (None, key.kid)][:4]
        if not keys:
            raise UnknownKey(Reason.INVALID_TOKEN, "The token's key is not one of the issuer's.")
        return keys

    async def catch_up(self) -> None:
        """Ask for a fetch if the limit allows, and wait briefly for any that is under way."""
        if not self._fetching and time.monotonic() - self._last_requested >= PAUSE_SECONDS:
            self._last_requested = time.monotonic()
            self._wanted.set()
        has_room = self._fetched.statistics().tasks_waiting < MAX_WAITING
        if has_room and (self._fetching or self._wanted.is_set()):
            with trio.move_on_after(WAIT_SECONDS):
                await self._fetched.wait()

    async def run(self) -> None:
        while True:
            self._wanted, self._fetching = trio.Event(), True
            await self.refresh()
            self._fetched.set()
            self._fetched, self._fetching = trio.Event(), False
            pause = min(self._settings.poll, PAUSE_SECONDS if self.problem else USABLE_SECONDS / 2)
            with trio.move_on_after(max(pause, 1)):
                await self._wanted.wait()

    async def refresh(self) -> None:
        """Fetch the keys once. A failure keeps the old keys, and is described in `problem`."""
        try:
            published = (await self._get(await self._discover())).get("keys")
            if not isinstance(published, list) or len(published) > MAX_KEYS:
                raise OSError(f"its jwks_uri does not hold a list of up to {MAX_KEYS} keys")
        except OSError as error:
            self.problem = self._describe(f"cannot be fetched: {printable(str(error))[:500]}")
            return
        if published != self._published:
            self._published, self._keys = published, list(_signing_keys(published))
            self._changed()
        self.usable_until = time.time() + USABLE_SECONDS
        self.problem = None if self._keys else self._describe("include none fit to check a token")

    def _describe(self, text: str) -> str:
        return f"the keys of oauth.issuer {self._settings.issuer} {text}"

    async def _discover(self) -> str:
        failures = []
        for url in discovery_urls(self._settings.issuer):
            try:
                return self._keys_url(await self._get(url), url)
            except OSError as error:
                failures.append(str(error))
        raise OSError("; ".join(failures))

    def _keys_url(self, metadata: dict[str, Any], source: str) -> str:
        issuer, url = self._settings.issuer, metadata.get("jwks_uri")
        if metadata.get("issuer") != issuer:  # RFC 8414, 3.3.
            raise OSError(f"{source} names the issuer {metadata.get('issuer')!r:.200}")
        if not isinstance(url, str) or not is_private_channel(url):
            raise OSError(f"{source} has no https:// jwks_uri")
        if urlsplit(url).scheme not in ("https", urlsplit(issuer).scheme):
            raise OSError(f"{source} has a jwks_uri in plain HTTP")
        return url

    async def _get(self, url: str) -> dict[str, Any]:
        try:
            fetched = await download(url, MIB, FETCH_SECONDS, verify=self._verify)
            assert fetched is not None
            return msgspec.json.decode(fetched[0].getvalue(), type=dict[str, Any])
        except (OSError, ValueError, RecursionError) as error:
            raise OSError(f"{url}: {error}") from None


def discovery_urls(issuer: str) -> list[str]:
    """Where the issuer's metadata may be, in MCP's order: RFC 8414, then OpenID Connect."""
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    urls = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    return list(dict.fromkeys(urls))


def _signing_keys(published: list[Any]) -> Iterator[jwk.Key]:
    """Yield the usable keys. Skip unknown (RFC 7517, 5), weak, symmetric and private ones."""
    for entry in published:
        with suppress(JoseError, ValueError, TypeError, LookupError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if entry["kty"] in ("RSA", "EC", "OKP") and "d" not in entry:
                key = jwk.import_key(entry)
                if not isinstance(key, jwk.RSAKey) or key.raw_value.key_size >= MIN_RSA_BITS:
                    yield key


def _tls_context(settings: OAuth) -> ssl.SSLContext | None:
    authorities = [c for path in settings.ca for c in read_certificates(path)]
    data = b"".join(authority.public_bytes(Encoding.DER) for authority in authorities)
    return ssl.create_default_context(cadata=data) if data else None
