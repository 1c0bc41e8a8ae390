"""What the controls know about one tool call, and the fingerprints that identify it."""

from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from mtlsgw.catalog.backend import program_digest
from mtlsgw.controls.approvals import Approval, Subject
from mtlsgw.controls.idempotency import Execution, ExecutionKey
from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.calls import CheckedCall
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import Json, Reply, Request
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Settings
from pki.grant import flag_names

LONGEST_DESCRIPTION = 4000


class Round(msgspec.Struct, omit_defaults=True):
    """What a sealed `requestState` carries from one round of a call to the next.

    A call has several rounds when its backend asks the client for input.
    """

    expires: float
    state: str | None = None  # A modern backend's own `requestState`,
    parked: str | None = None  # or the key of a legacy backend's open call.
    execution: str | None = msgspec.field(default=None, name="run")  # If it runs at most once,
    number: int = 0  # and which of its questions this is.
    ticket: str | None = None  # Otherwise: good for one round that is not counted or signed again.


def start_again(why: str) -> Refused:
    return Refused(Reason.BAD_STATE, f"{why} Start the call again.")


@dataclass
class ControlState:
    """One request's progress through the controls. It lasts when the request is decided again."""

    request: Request
    idempotency_key: str | None = None
    previous: Round | None = None  # The round that this request continues.
    is_read_back: bool = False
    parked: Container[str] = ()  # The keys of this identity's parked calls.
    report_progress: Callable[[str], Awaitable[None]] | None = None

    # The outcome
    execution: Execution | None = None  # Begun, and not yet ended or released.
    replay: Reply | None = None  # A stored reply, to be returned in place of a call.
    approval: str | None = None  # For the audit log: the request for approval,
    audit_fields: Json = field(default_factory=dict)  # and any signature or replayed request.

    # Kept between passes
    continues: bool | None = None  # An earlier round was counted and signed. None: not yet known.
    rate_counted: bool = False
    joined: dict[str, str] = field(default_factory=dict)  # Approvals' ids, by call as shown.
    wait_until: float | None = None  # When it stops waiting for an approver, on trio's clock.
    verified: Approval | None = None  # Approved by someone who was just found to be still valid.
    awaited: str | None = None  # The execution of a duplicate, for which it has waited.


@dataclass
class AuthorizedCall:
    """A tool call that policy allows, under the settings that allowed it."""

    caller: Caller
    tool: Tool
    arguments: Json  # As the client sent them.
    checked: CheckedCall
    settings: Settings
    state: ControlState
    encrypted: EncryptedRecords

    @cached_property
    def as_sent(self) -> str:
        """Identifies the call without defaults, so that a retry matches even after a reload."""
        return self._fingerprint(self.arguments)

    @cached_property
    def as_forwarded(self) -> str:
        """Identifies the call with defaults, as the backend gets it."""
        return self._fingerprint(self.checked.arguments)

    @cached_property
    def as_shown(self) -> str:
        """Identifies what an approval covers: all that the approver sees, and the program."""
        return self._fingerprint(self.as_forwarded, self.program, msgspec.to_builtins(self.subject))

    @cached_property
    def program(self) -> str:
        return program_digest(self.tool.settings)

    @property
    def defaults(self) -> Json:
        return {k: v for k, v in self.checked.arguments.items() if k not in self.arguments}

    @cached_property
    def subject(self) -> Subject:
        tool, access = self.tool, self.checked.access
        description = tool.definition.get("description")
        consequence, reversible = tool.approval_notice(self.checked.choice)
        return Subject(
            identity=self.caller.name,
            attributes=dict(self.caller.attributes),
            backend=tool.backend,
            tool=tool.name,
            description=description[:LONGEST_DESCRIPTION] if isinstance(description, str) else "",
            classes=list(flag_names(access)) if access else [],
            consequence=consequence,
            reversible=reversible,
        )

    @cached_property
    def key(self) -> ExecutionKey | None:
        """An idempotency key belongs to the caller's name, so it outlasts a new certificate."""
        if self.state.is_read_back:
            return None
        if (key := self.state.idempotency_key) is not None:
            name = self.encrypted.fingerprint(self.caller.name, key)
            return ExecutionKey(f"key {name}", float(self.settings.idempotency.keep))
        dedupe = self.tool.dedupe
        return ExecutionKey(f"call {self.as_sent}", float(dedupe)) if dedupe else None

    def _fingerprint(self, *parts: object) -> str:
        tool = self.tool
        return self.encrypted.fingerprint(self.caller.key, tool.backend, tool.own_name, *parts)
