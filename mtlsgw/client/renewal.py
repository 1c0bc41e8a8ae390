"""Fetching and installing the renewal that the gateway holds for this very key."""

import logging
import math
import re
import stat
import time
from contextlib import suppress
from pathlib import Path

import trio

from mtlsgw.client.api import ask
from mtlsgw.client.failures import Failure, expiry_warning
from mtlsgw.client.messages import member
from mtlsgw.client.pool import ConnectionPool
from pki.durations import DAY
from pki.errors import UserError
from pki.files import replace_file

HEAD_START_SECONDS = 0.5  # For the client's first request, before `cryptography` is imported.
SHORTEST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 3600
GLANCE_SECONDS = 5
PARTING_SECONDS = 1
PRIVATE_KEY = re.compile(rb"-----BEGIN ([A-Z ]*PRIVATE KEY)-----.*?-----END \1-----", re.DOTALL)

log = logging.getLogger(__name__)


async def install_renewal(pool: ConnectionPool) -> bool:
    """Whether there was one. Raises Failure if the gateway cannot be asked."""
    pem = member(await ask(pool, "GET", "renewal"), "certificate")
    return isinstance(pem, str) and _install(pool, pem)


def _install(pool: ConnectionPool, pem: str) -> bool:
    from cryptography.exceptions import UnsupportedAlgorithm

    from pki.ca.signer import as_pem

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
    """One file may hold both certificate and key."""
    keys = b"".join(match[0] + b"\n" for match in PRIVATE_KEY.finditer(path.read_bytes()))
    replace_file(path, chain + keys, stat.S_IMODE(path.stat().st_mode))


def current_warning(pool: ConnectionPool) -> str | None:
    holder = pool.credentials.holder
    if out_of_date := holder.out_of_date():
        return out_of_date.message
    return expiry_warning(holder.name, pool.credentials.target.cert, holder.not_after, time.time())


def wait_before_asking(seconds_left: float) -> float:
    """Often enough that a renewal published at almost any time is installed before the end."""
    if seconds_left <= 0:
        return LONGEST_WAIT_SECONDS
    return min(max(seconds_left / 10, SHORTEST_WAIT_SECONDS), LONGEST_WAIT_SECONDS)


class Renewer:
    """Keeps the certificate of a running `connect` fresh, and warns in its log when it cannot."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._has_asked = False
        self._warned = 0.0

    async def run(self) -> None:
        await trio.sleep(HEAD_START_SECONDS)
        while True:
            try:
                await self._ask_and_warn(math.inf)
                left = self._pool.credentials.holder.not_after - time.time()
                await _rest(self._pool, wait_before_asking(left))
            except UserError:  # Calls report unusable files.
                await trio.sleep(GLANCE_SECONDS)

    async def finish(self) -> None:
        """A client that starts `connect` anew for each call gets renewals and warnings too."""
        if not self._has_asked:
            with suppress(UserError):
                await self._ask_and_warn(PARTING_SECONDS)

    async def _ask_and_warn(self, seconds: float) -> None:
        with trio.move_on_after(seconds), suppress(Failure):  # Calls report the gateway's troubles.
            await install_renewal(self._pool)
        self._has_asked = True
        if time.time() - self._warned > DAY and (warning := current_warning(self._pool)):
            log.warning("%s", warning)
            self._warned = time.time()


async def _rest(pool: ConnectionPool, seconds: float) -> None:
    """By the wall clock, which runs while a laptop sleeps, or until the files change."""
    context, due = pool.follow_credentials(), time.time() + seconds
    while (left := due - time.time()) > 0 and pool.follow_credentials() is context:
        await trio.sleep(min(left, GLANCE_SECONDS))
