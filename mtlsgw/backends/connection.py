"""The interface that each kind of backend implements, and how a request over one can be lost.

A connection only moves bytes. The checks are above it, in `RpcClient`: that demands a `Permit`
for what goes out, and scrubs secrets from all that comes in. So a new kind cannot skip them.
Today the only kind is `StdioConnection`.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeGuard

import msgspec

from mtlsgw.protocol.messages import Reply, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Config
from mtlsgw.shares import Share

JUST_BEFORE_SECONDS = 5  # A denial this long before a call may still be why it fails.
DENIAL = "the sandbox has just refused it a connection"
MOST_NAMED, LONGEST_SEARCHED = 3, 2**14  # Hosts in a note; bytes of an error that may name them.


class NeverSent(Refused):
    """The backend cannot have read the whole request, so it is safe to send it again."""


class Unanswered(Refused):
    """The backend took the request, and gave no usable answer."""


class TimedOut(Unanswered):
    """The backend may only be slow with this request."""


def never_sent(backend: str, why: str) -> NeverSent:
    message = f"Backend {backend} is not available; the call did not run."
    return NeverSent(Reason.BACKEND_UNAVAILABLE, message, detail=why)


def timed_out(backend: str, sent: bool) -> Refused:
    """Never a NeverSent: its time is up, so the gateway does not send it again."""
    if sent:
        return unanswered(backend, "it did not answer in time", TimedOut)
    message = f"Backend {backend} was too busy to read the call in time; the call did not run."
    return Refused(Reason.BACKEND_UNAVAILABLE, message, detail="it did not read the call in time")


def unanswered(backend: str, why: str, kind: type[Unanswered] = Unanswered) -> Unanswered:
    message = (
        f"Backend {backend} took the call, but {why}. It may or may not have run:"
        " check before repeating anything that changes something."
    )
    return kind(Reason.OUTCOME_UNKNOWN, message, detail=why)


def is_failure(item: object) -> TypeGuard[Reply | Refused]:
    """Whether this ends a call badly."""
    return item.outcome.endswith("error") if isinstance(item, Reply) else isinstance(item, Refused)


class Receiver(Protocol):
    """Takes all that a connection receives from its backend."""

    def on_message(self, data: bytes) -> Awaitable[None] | None:
        """If it returns something, await that. Only a reply may be overtaken meanwhile."""

    def on_oversized(self, ends: bytes, limit: str = "limits.reply_size") -> None:
        """A message did not fit in that limit. These are its first and last bytes."""

    def on_diagnostic(self, line: bytes) -> None:
        """A line for the operator's log, such as one from standard error."""

    async def before_resuming(self) -> None:
        """Messages have waited for the backend to read. Awaited before more is written."""

    def on_closed(self, why: str) -> None:
        """The backend has gone."""


class BackendConnection(ABC):
    """Carries messages to and from one backend, for one identity. It is opened only once."""

    secrets: frozenset[str] = frozenset()  # All that the backend is given. Set by `prepare`.
    share: Share  # Who pays for the time and memory that its messages take.
    is_shared = False  # Whether it serves more than one identity.
    address: str | None = None  # For the log. Set once it has been opened.

    # Bytes since the start: those given to `send`, and those that the backend may have read.
    # A request that lies past `written` when the connection closes has certainly not run.
    queued = 0
    written = 0

    @property
    def is_behind(self) -> bool:
        """Whether the gateway itself has stopped reading. Silence then shows nothing."""
        return False

    async def refused_since(self, moment: float) -> list[str]:
        """The hosts that it was refused since then, on the performance counter. Newest first."""
        return []

    async def denial(self, began: float, error: bytes = b"") -> str | None:
        """Say what the backend was refused during something that has failed, or just before.

        A browser also calls hosts of its own, so those that the error mentions come first.
        """
        if not (targets := await self.refused_since(began - JUST_BEFORE_SECONDS)):
            return None
        if self.is_shared:  # The hosts may be another caller's.
            return DENIAL
        text = error[:LONGEST_SEARCHED].decode(errors="replace").replace("127.0.0.1", "localhost")
        targets.sort(key=lambda each: each not in text and each.rsplit(":", 1)[0] not in text)
        return f"{DENIAL} to {', '.join(targets[:MOST_NAMED])}"

    async def explained(self, failure: Reply | Refused, began: float) -> Reply | Refused:
        """Add to a call's error that the backend has just been refused a connection, if it has."""
        content = b""
        if isinstance(failure, Reply):
            content = encode(failure.result.get("content", []) if failure.result else failure.error)
        if not (denial := await self.denial(began, content)):
            return failure
        note = f"Note: {denial}. `mtlsgw status` shows the gateway's operator how to allow it."
        if isinstance(failure, Refused):
            failure.message += "" if DENIAL in failure.message else f" {note}"
        elif failure.result is not None:
            if content.startswith(b"["):  # It may be large, so it is not parsed.
                before = content[:-1].rstrip()
                added = encode({"type": "text", "text": note})
                comma = b"" if before == b"[" else b","
                failure.result["content"] = msgspec.Raw(b"".join([before, comma, added, b"]"]))
        elif failure.error and isinstance(failure.error.get("message"), str):
            failure.error["message"] += f"\n{note}"
        return failure

    @property
    def replaced_path(self) -> str | None:
        """A path that the backend was given, and that now leads to a file that it cannot see."""
        return None

    @abstractmethod
    async def prepare(self) -> None:
        """Gather what opening needs, such as the caller's secrets, or refuse. Changes nothing."""

    @abstractmethod
    def open(self, receiver: Receiver) -> AbstractAsyncContextManager[None]:
        """Start or reach the backend, or refuse. Leaving the block stops or leaves it."""

    @abstractmethod
    def send(self, message: bytes) -> None:
        """Queue one JSON-RPC message, without waiting."""

    @abstractmethod
    def overwrite(self, offset: int, data: bytes) -> None:
        """Change bytes of one queued message. `offset` counts like `written`, and is past it."""

    @abstractmethod
    async def is_current(self, config: Config) -> bool:
        """Whether `prepare` would gather the same again. Refuses as `prepare` does."""
