"""Telling a caller with a token which further scopes would let its request through."""

from collections.abc import Callable
from contextlib import suppress

from mtlsgw.catalog.view import CallerView
from mtlsgw.gateway import symlinks
from mtlsgw.gateway.job import Job
from mtlsgw.policy.calls import check_call, within_ceilings
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Access

UNGRANTED = (
    Reason.TOOL_NOT_ALLOWED,
    Reason.ACCESS_NOT_ALLOWED,
    Reason.PROMPT_NOT_ALLOWED,
    Reason.RESOURCE_NOT_ALLOWED,
)


async def step_up(job: Job, refusal: Refused) -> Refused:
    """What no scope would allow keeps its refusal, and so still looks like what does not exist."""
    token, tokens = job.caller.token, job.runtime.snapshot.trust.tokens
    if token is None or tokens is None or refusal.reason not in UNGRANTED:
        return refusal
    own_view = job.view

    def view_with(scopes: list[str]) -> CallerView:
        return CallerView(tokens.widened(job.caller, scopes), own_view.merged)

    needed = [scope for scope in tokens.settings.scopes if scope not in token.scopes]
    widest = view_with(needed)
    allows = await _test_for(job, refusal.reason, widest)
    if not allows(widest):
        return refusal
    for scope in needed[::-1]:  # So the earliest in the configuration are the ones that stay.
        if allows(view_with(fewer := [each for each in needed if each != scope])):
            needed = fewer
    resource = tokens.delegated if job.caller.delegate else tokens.alone
    if not needed or resource is None:
        return refusal
    # With those that it has, since not every client adds them itself.
    data = {"scope": " ".join([*sorted(token.scopes), *needed])}
    message = f"This needs a token with the scope {' '.join(needed)}."
    refusal = Refused(Reason.INSUFFICIENT_SCOPE, message, detail=refusal.detail, data=data)
    if job.exchange.request_id is not None:  # A challenged batch would be sent again, whole.
        job.exchange.challenge = resource.challenge(refusal)
    return refusal


async def _test_for(job: Job, reason: Reason, widest: CallerView) -> Callable[[CallerView], bool]:
    subject = job.entry.tool or ""
    needs = await _class_of(job, widest, subject) if job.request.method == "tools/call" else None

    def allows(view: CallerView) -> bool:
        with suppress(Refused):
            if needs is not None:
                return within_ceilings(view.caller, view.tool(subject), needs)
            if reason is Reason.PROMPT_NOT_ALLOWED:
                return bool(view.prompt(subject))
            return bool(view.resource(subject))
        return False

    return allows


async def _class_of(job: Job, widest: CallerView, name: str) -> Access:
    """A call's class can depend on its arguments. If those are at fault, any class will do."""
    arguments = job.request.mapping("arguments")
    try:
        tool = widest.tool(name)
        resolved = await symlinks.resolve(tool.paths(widest.caller, arguments))
        return check_call(widest.caller, tool, arguments, resolved).access or ~Access(0)
    except Refused as refusal:
        return ~Access(0) if refusal.reason in UNGRANTED else Access(0)
