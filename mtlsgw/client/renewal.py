"""Downloads and installs a renewed certificate, and warns when the current one is about to expire.

The CA's operator publishes renewals to the gateway. A renewal is for the same key, so only the
certificate file changes.
"""

import logging
import math
import re
import stat
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import trio

from mtlsgw.client.api import send_request
from mtlsgw.client.failures import Failure, renewal_advice
from mtlsgw.client.pool import ConnectionPool
from mtlsgw.protocol.messages import member
from pki.durations import DAY, describe_duration
from pki.errors import UserError
from pki.files import replace_file

HEAD_START_SECONDS = 0.5  # Lets the first request go before `cryptography` is imported.
MIN_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 3600
FILE_CHECK_SECONDS = 5
AT_EXIT_SECONDS = 1
WARNING_SECONDS = 14 * DAY
PRIVATE_KEY = re.compile(rb"-----BEGIN ([A-Z ]*PRIVATE KEY)-----.*?-----END \1-----", re.DOTALL)

log = logging.getLogger(__name__)


async def install_renewal(pool: ConnectionPool) -> bool:
    """Install a renewal if the gateway has one, and return whether it did. Raises Failure."""
    pem = member(await send_request(pool, "GET", "renewal"), "certificate")
    return isinstance(pem, str) and _install(pool, pem)


def _install(pool: ConnectionPool, pem: str) -> bool:
    from cryptography.exceptions import UnsupportedAlgorithm

    from pki.pem import as_pem

    pool.follow_credentials()  # Another process may have installed it meanwhile.
    path = pool.credentials.target.cert
    try:
        chain = pool.credentials.holder.check_renewal(pem.encode(errors="replace"))
    except (UserError, ValueError, UnsupportedAlgorithm) as error:
        log.warning("ignoring the renewed certificate that the gateway offers: %s", error)
        return False
    if chain is None:
        return False
    try:
        _save(path.resolve(), as_pem(chain))
        log.info("installed a renewed certificate in %s", path)
    except OSError as error:
        log.warning("using a renewed certificate that cannot be saved in %s: %s", path, error)
        pool.credentials.use_unsaved(chain)
    pool.follow_credentials()
    return True


def _save(path: Path, chain: bytes) -> None:
    """Replace the certificates in a file, and keep any private key that is in the same file."""
    keys = b"".join(match[0] + b"\n" for match in PRIVATE_KEY.finditer(path.read_bytes()))
    replace_file(path, chain + keys, stat.S_IMODE(path.stat().st_mode))


def current_warning(pool: ConnectionPool) -> str | None:
    """A warning if the certificate is not valid now, or expires soon."""
    holder = pool.credentials.holder
    if out_of_date := holder.out_of_date():
        return out_of_date.message
    if not 0 < (left := holder.not_after - time.time()) <= WARNING_SECONDS:
        return None
    when = f"{datetime.fromtimestamp(holder.not_after, UTC):%Y-%m-%d at %H:%M} UTC"
    advice = renewal_advice(holder.name, pool.credentials.target.cert, expired=False)
    return f"your certificate expires in {describe_duration(left)}, on {when}; {advice}"


def check_interval(seconds_left: float) -> float:
    """Seconds until the next check for a renewal. Checks get more frequent as expiry nears."""
    if seconds_left <= 0:
        return MAX_WAIT_SECONDS
    return min(max(seconds_left / 10, MIN_WAIT_SECONDS), MAX_WAIT_SECONDS)


class Renewer:
    """Installs renewals while `connect` runs, and logs at most one expiry warning a day."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._has_checked = False
        self._warned = 0.0

    async def run(self) -> None:
        await trio.sleep(HEAD_START_SECONDS)
        while True:
            try:
                await self._renew_and_warn(math.inf)
                left = self._pool.credentials.holder.not_after - time.time()
                await _sleep(self._pool, check_interval(left))
            except UserError:  # The files are unusable, which the next call reports.
                await trio.sleep(FILE_CHECK_SECONDS)

    async def finish(self) -> None:
        """Check once at exit, if `run` never did. Some clients start `connect` for each call."""
        if not self._has_checked:
            with suppress(UserError):
                await self._renew_and_warn(AT_EXIT_SECONDS)

    async def _renew_and_warn(self, seconds: float) -> None:
        with trio.move_on_after(seconds), suppress(Failure):  # The next call reports it.
            await install_renewal(self._pool)
        self._has_checked = True
        if time.time() - self._warned > DAY and (warning := current_warning(self._pool)):
            log.warning("%s", warning)
            self._warned = time.time()


async def _sleep(pool: ConnectionPool, seconds: float) -> None:
    """Sleep for `seconds`, or until the identity's files change.

    This uses the wall clock, which keeps running while a laptop sleeps.
    """
    context, due = pool.follow_credentials(), time.time() + seconds
    while (left := due - time.time()) > 0 and pool.follow_credentials() is context:
        await trio.sleep(min(left, FILE_CHECK_SECONDS))
