"""Saying what will really happen to a call that needs approval, or what has happened to it."""

import math
import time
from typing import Literal, NamedTuple

from mtlsgw.catalog.backend import program_digest
from mtlsgw.controls.approvals import Approval
from mtlsgw.controls.gate import subject_of
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity.caller import Caller, Token, subject_name
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.visible import visible

ENDS = {
    "denied": "The call did not run.",
    "expired": "The request expired, and the call did not run.",
    "running": "The call is running.",
    "ok": "The call ran, and succeeded.",
    "tool_error": "The call ran, and the tool reported an error.",
    "outcome_unknown": "The call may have run, but its end is not known. It will not run again.",
}
AWAITED = {
    "pending": "The caller is waiting. If you approve, the call runs once: at once if the caller"
    " still waits, or else when it is repeated.",
    "approved": "The caller is waiting, so the call is about to run, once.",
}
WHY_REFUSED = {
    Reason.BLOCKED: "is blocked",
    Reason.REVOKED: "is revoked",
    Reason.EXPIRED: "has expired",
}


class Outlook(NamedTuple):
    """What keeps an open request's call from running at once, if anything; and a sentence."""

    obstacle: Literal["outdated", "caller_refused", "approver_refused", "caller_not_waiting"] | None
    text: str


def outlook_of(
    runtime: Runtime,
    approval: Approval,
    state: str,
    outcome: str | None,
    awaited: bool,
    forgotten: bool,
) -> Outlook:
    """Says "will not run" only if no repeat of the call could use this request as things stand.

    `awaited` is whether a request of the caller is waiting for this approval now, and `forgotten`
    whether its name has been forgotten since it asked.
    """
    if state not in ("pending", "approved"):
        return Outlook(None, ENDS.get(outcome or state, f"The call ended as {outcome}."))
    if why := "its caller was forgotten" if forgotten else _why_outdated(runtime, approval):
        return Outlook(
            "outdated",
            f"The call will not run under this request, even with approval: {why}. Unless that"
            " changes, a repeat is decided as a new call.",
        )
    if approval.decision and not runtime.controls.approver_is_valid(approval, runtime.settings):
        return Outlook(
            "approver_refused",
            f"The call will not run under this approval: {visible(approval.decision.by)} is now"
            " blocked, revoked or expired, or may no longer decide it. If the call is repeated"
            " while that is so, the request waits for approval again.",
        )
    end = time.strftime("%d %b %H:%M:%S UTC", time.gmtime(approval.expires))
    if _is_name_blocked(runtime, approval):
        return Outlook(
            "caller_refused",
            "The call will not run, even with approval: its caller's name is blocked. That changes"
            f" only if the block is lifted, and the caller repeats the call by {end}.",
        )
    if awaited:
        return Outlook(None, AWAITED[state])
    lead = "If you approve, the call" if state == "pending" else "The call has not run yet. It"
    text = f"The caller is no longer waiting. {lead} runs once, if the caller repeats it by {end}."
    if why := _why_credential_refused(runtime, approval):
        credential = "certificate or login" if approval.person else "certificate"
        text += f" The {credential} that asked {why}, but a repeat with a newer one still counts."
    return Outlook("caller_not_waiting", text)


def _why_outdated(runtime: Runtime, approval: Approval) -> str | None:
    """What has changed of the program, or of what the approver is shown. Either voids a request."""
    shown, own_name = approval.subject, approval.own_name
    if (pool := runtime.supervisor.pools.get(shown.backend)) is None:
        return "its backend was removed"
    settings = pool.backend.settings
    if approval.program and approval.program != program_digest(settings):
        return "its backend's command, environment or folder has changed"
    callers = (slot.caller for slot in pool.slots.values() if slot.catalog and slot.caller)
    who = shown.identity, shown.attributes
    caller = next((each for each in callers if (each.name, each.attributes) == who), None)
    if (catalog := pool.catalog_for(caller)) is None:
        return None
    if why := catalog.withheld(own_name):
        return f"the tool is not served, since {why}"
    tool = Tool(shown.backend, settings, catalog.definitions[own_name], name=shown.tool)
    if not (tool.may_hold or any(flow.then in tool.tags for flow in runtime.settings.flows)):
        return "the tool no longer needs approval"
    now = subject_of(shown.identity, shown.attributes, tool, tool.usual.access, ())
    # With cases, the class and the consequence depend on the arguments.
    is_same = now.description == shown.description if tool.has_cases else now == shown
    return None if is_same else "the tool's description, class or consequence has changed"


def _is_name_blocked(runtime: Runtime, approval: Approval) -> bool:
    """Whether a block would also cover any credential that the caller gets later."""
    try:
        runtime.snapshot.trust.blocklist.check(_by_name(approval, math.inf))
    except Refused:
        return True
    return False


def _why_credential_refused(runtime: Runtime, approval: Approval) -> str | None:
    """Why the gateway would now refuse the credential that the call was made with."""
    trust, now = runtime.snapshot.trust, time.time()
    try:
        if approval.certificate:
            trust.check_as_known(trust.identify(approval.certificate, now), now)
        if approval.person:  # A token's own end is left out, since clients just renew it.
            trust.blocklist.check(_by_name(approval, approval.person[2]))
    except Refused as refusal:
        return WHY_REFUSED.get(refusal.reason, f"is refused as {refusal.reason.value}")
    return None


def _by_name(approval: Approval, issued: float) -> Caller:
    """The caller as blocks on names see it, with a certificate or token issued at that time."""
    name = approval.subject.identity
    if not approval.person:
        return Caller(name=name, grants=(), not_before=issued)
    token = Token(issuer="", subject=approval.person[0], person=approval.person[1], issued=issued)
    delegate = Caller(name=name.partition("/")[0], grants=(), not_before=math.inf)
    has_delegate = name != subject_name(token.subject)
    return Caller(name=name, grants=(), token=token, delegate=delegate if has_delegate else None)
