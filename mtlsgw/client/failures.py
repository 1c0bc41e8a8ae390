"""Why a request came to nothing, in words that a person can act on."""

import enum
import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from mtlsgw.client.target import GatewayAddress
from mtlsgw.protocol.refusals import NOT_NOW
from pki.durations import DAY, describe_duration
from pki.errors import UserError
from pki.names import printable

# Why a request came to nothing, in words that a person can act on.


def harmless(text: str) -> str:
    """Lines of someone else's text, with nothing that a terminal would take as a command."""
    return "\n".join(printable(line.expandtabs()) for line in text.splitlines())


class ClientReason(enum.StrEnum):
    """Reasons that only a client can find. The gateway's own are in `Reason`."""

    UNREACHABLE = "unreachable"
    UNTRUSTED_GATEWAY = "untrusted_gateway"
    WRONG_HOST_NAME = "wrong_host_name"
    NOT_A_GATEWAY = "not_a_gateway"
    IDENTITY_UNUSABLE = "identity_unusable"


class Failure(UserError):
    """A JSON-RPC error, from the gateway or of the client's own making."""

    def __init__(
        self,
        reason: str | None,
        message: str,
        code: int = NOT_NOW,
        data: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(harmless(f"{message} [{reason or code}]"))
        self.reason = reason
        self.message = message
        self.code = code
        self.data = data or {}

    @classmethod
    def from_error(cls, error: dict[str, Any]) -> Self:
        data = error["data"] if isinstance(error.get("data"), dict) else {}
        return cls(data.get("reason"), str(error.get("message")), error.get("code", 0), data)

    def as_error(self) -> dict[str, Any]:
        data = {"reason": self.reason, **self.data} if self.reason else self.data
        return {"code": self.code, "message": self.message, "data": data}


class NeverRan(Exception):
    """The gateway provably did not act on the request, so it may be sent again."""


class Interrupted(Exception):
    """The answer did not arrive whole. The request may have run."""


def unexpected_answer(address: GatewayAddress, status: int) -> Failure:
    message = f"{address} answered HTTP {status}, but not as a gateway does; check the URL"
    return Failure(ClientReason.NOT_A_GATEWAY, message)


# Telling a holder that the certificate runs out, and what mends that.

WARNING_SECONDS = 14 * DAY


def mend(name: str, cert: Path, *, expired: bool) -> str:
    renew = f"have your CA's operator run `mtlsgw-ca renew {shlex.quote(name)}`"
    if expired:  # The gateway no longer lets this holder in to fetch it.
        return f"{renew} and send you the new certificate, and save it as {cert}"
    return f"{renew} and `mtlsgw publish CA_DIR`; `mtlsgw connect` or `whoami` then installs it"


def expiry_warning(name: str, cert: Path, not_after: float, now: float) -> str | None:
    if not 0 < not_after - now <= WARNING_SECONDS:
        return None
    when = f"{datetime.fromtimestamp(not_after, UTC):%Y-%m-%d at %H:%M} UTC"
    left = describe_duration(not_after - now)
    return f"your certificate expires in {left}, on {when}; {mend(name, cert, expired=False)}"
