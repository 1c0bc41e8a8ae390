"""A tool call that policy allows, and what makes two calls the same one."""

from functools import cached_property

import msgspec

from mtlsgw.backends.lists import program_digest
from mtlsgw.gateway.approvals import Subject
from mtlsgw.gateway.job import Job
from mtlsgw.gateway.runs import Claim
from mtlsgw.policy.calls import CheckedCall
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import IDEMPOTENCY_KEY, KEY_HEADER, Json
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import flag_names

LONGEST_KEY = 255
LONGEST_DESCRIPTION = 4000


class Checked:
    def __init__(self, job: Job, tool: Tool, arguments: Json, verdict: CheckedCall) -> None:
        self.job, self.tool, self.arguments, self.verdict = job, tool, arguments, verdict

    @cached_property
    def sent(self) -> str:
        """Without defaults, so that a repeat is known for one whatever a reload has changed."""
        return self._fingerprint(self.arguments)

    @cached_property
    def forwarded(self) -> str:
        return self._fingerprint(self.verdict.arguments)

    @cached_property
    def program(self) -> str:
        """What the backend's name stands for. A bridge's whole file is a part of it."""
        return program_digest(self.tool.settings)

    @cached_property
    def as_shown(self) -> str:
        """What an approval is for: all that the approver saw, and where the call would go."""
        return self._fingerprint(self.forwarded, self.program, msgspec.to_builtins(self.subject))

    @property
    def defaults(self) -> Json:
        return {k: v for k, v in self.verdict.arguments.items() if k not in self.arguments}

    @cached_property
    def subject(self) -> Subject:
        caller, tool, access = self.job.caller, self.tool, self.verdict.access
        description = tool.definition.get("description")
        consequence, reversible = tool.warning(self.verdict.choice)
        return Subject(
            identity=caller.name,
            attributes=dict(caller.attributes),
            backend=tool.backend,
            tool=tool.name,
            description=description[:LONGEST_DESCRIPTION] if isinstance(description, str) else "",
            classes=list(flag_names(access)) if access else [],
            consequence=consequence,
            reversible=reversible,
        )

    @cached_property
    def claim(self) -> Claim | None:
        """A key is its name's, whatever the attributes: it must outlast a new certificate."""
        job, runtime = self.job, self.job.runtime
        if job.reads_back:
            return None
        if (key := _idempotency_key(job)) is not None:
            name = runtime.vault.fingerprint(job.caller.name, key)
            return Claim(f"key {name}", float(runtime.settings.idempotency.keep))
        return Claim(f"call {self.sent}", float(self.tool.dedupe)) if self.tool.dedupe else None

    def _fingerprint(self, *parts: object) -> str:
        caller, tool = self.job.caller, self.tool
        return self.job.runtime.vault.fingerprint(caller.key, tool.backend, tool.own_name, *parts)


def _idempotency_key(job: Job) -> str | None:
    key, header = job.request.meta.get(IDEMPOTENCY_KEY), job.exchange.headers.get(KEY_HEADER)
    if header is not None:
        text = header.decode(errors="backslashreplace").strip()
        if len(text) > 1 and text[0] == text[-1] == '"':  # Many clients send it in quotes.
            text = text[1:-1]
        if key not in (None, text):
            message = f"The Idempotency-Key header and _meta's {IDEMPOTENCY_KEY} differ; send one."
            raise Refused(Reason.BAD_PARAMS, message)
        key = text
    if key is None or (isinstance(key, str) and 0 < len(key) <= LONGEST_KEY):
        return key
    message = f"An idempotency key is a string of 1 to {LONGEST_KEY} characters."
    raise Refused(Reason.BAD_PARAMS, message)
