"""What the gateway tells systemd, mostly by sd_notify(3). Outside systemd it does nothing."""

import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import trio

from mtlsgw.settings.units import Address

log = logging.getLogger(__name__)

MAX_STATUS = 500  # Characters. systemd drops a datagram of over 4 KiB whole, READY=1 and all.
ENDING_CHILDREN_SECONDS = 15
DEFAULT_LISTEN = Address("127.0.0.1", 8443)


def notify(*lines: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        message = "\n".join(line.replace("\n", " ")[:MAX_STATUS] for line in lines)
        target = "\0" + address[1:] if address[0] == "@" else address
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with suppress(OSError), socket.socket(socket.AF_UNIX, kind) as datagrams:
            datagrams.sendto(message.encode(errors="replace"), target)


def reloading() -> None:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


def reloaded(status: str, error: str | None) -> None:
    """Report a reload's end. sd_notify cannot report a failure, so ExecReload waits for a file."""
    failure = f"; the last reload failed: {error}" if error else ""
    notify("READY=1", f"STATUS={status}{failure}")
    if outcome := os.environ.get("MTLSGW_RELOAD_OUTCOME"):
        with suppress(OSError):
            Path(outcome).write_text("failed\n" if error else "ok\n")


def stopping(drain: float) -> None:
    """Report the stop, and extend the unit's timeout to cover `limits.drain`."""
    microseconds = int((drain + ENDING_CHILDREN_SECONDS) * 1e6)
    notify("STOPPING=1", "STATUS=letting calls finish", f"EXTEND_TIMEOUT_USEC={microseconds}")


def warn_if_overruled(listen: Address, sockets: list[socket.socket]) -> None:
    """Warn if systemd's socket has another address than `listen`, which then has no effect."""
    bound = [Address(*each.getsockname()[:2]) for each in sockets]
    if "LISTEN_FDS" in os.environ and listen not in (DEFAULT_LISTEN, *bound):
        log.warning(
            "`listen: %s` is not used, since systemd passed a socket at %s;"
            " change that with `systemctl edit mtlsgw.socket`",
            listen,
            bound[0],
        )


async def feed_watchdog() -> None:
    """Ping the watchdog from the event loop, so that a stalled loop gets the gateway restarted."""
    microseconds = int(os.environ.get("WATCHDOG_USEC", 0))
    while microseconds:
        notify("WATCHDOG=1")
        await trio.sleep(microseconds / 3e6)
