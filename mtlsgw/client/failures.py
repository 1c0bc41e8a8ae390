"""The client's exceptions, and helpers that word errors for the user."""

import enum
import shlex
from pathlib import Path
from typing import Any, Self

from mtlsgw.client.target import GatewayAddress
from mtlsgw.protocol.refusals import NOT_NOW
from pki.errors import UserError
from pki.names import printable


class ClientReason(enum.StrEnum):
    """Reasons for failures that the client detects. The gateway's own are in `Reason`."""

    UNREACHABLE = "unreachable"
    UNTRUSTED_GATEWAY = "untrusted_gateway"
    WRONG_HOST_NAME = "wrong_host_name"
    NOT_A_GATEWAY = "not_a_gateway"
    IDENTITY_UNUSABLE = "identity_unusable"


class Failure(UserError):
    """A failed request, as a JSON-RPC error. It comes from the gateway or from this client."""

    def __init__(
        self,
        reason: str | None,
        message: str,
        code: int = NOT_NOW,
        data: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(terminal_safe(f"{message} [{reason or code}]"))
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
    """The gateway certainly did not act on the request, so it may be sent again."""


class Interrupted(Exception):
    """The response did not arrive in full. The request may have run, so it must not be resent."""


def unexpected_answer(address: GatewayAddress, status: int) -> Failure:
    """The failure for a response that cannot have come from a gateway."""
    message = f"{address} answered HTTP {status}, but not as a gateway does; check the URL"
    return Failure(ClientReason.NOT_A_GATEWAY, message)


def renewal_advice(name: str, cert: Path, *, expired: bool) -> str:
    """Tell the user how to get a renewed certificate."""
    renew = f"have your CA's operator run `mtlsgw-ca renew {shlex.quote(name)}`"
    if expired:  # An expired certificate cannot connect to download its renewal.
        return f"{renew} and send you the new certificate, and save it as {cert}"
    return f"{renew} and `mtlsgw publish CA_DIR`; `mtlsgw connect` or `whoami` then installs it"


def terminal_safe(text: str) -> str:
    """Escape untrusted text so that it cannot control a terminal. Line breaks are kept."""
    return "\n".join(printable(line.expandtabs()) for line in text.splitlines())
