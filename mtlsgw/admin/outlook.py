"""Saying what will really happen to a call that needs approval, or what has happened to it."""

import time
from typing import Literal, NamedTuple

from mtlsgw.controls.approvals import Approval
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity.caller import Caller, Token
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
    Reason.BLOCKED: "its caller is blocked",
    Reason.REVOKED: "its caller's certificate is revoked",
    Reason.EXPIRED: "its caller's certificate has expired",
}


class Outlook(NamedTuple):
    """What keeps an open request's call from running at once, if anything; and a sentence."""

    obstacle: Literal["caller_refused", "approver_refused", "caller_gone"] | None
    text: str


def outlook_of(
    runtime: Runtime, approval: Approval, state: str, outcome: str | None, awaited: bool
) -> Outlook:
    """`awaited` is whether a request of the caller is waiting for this approval now."""
    if state not in ("pending", "approved"):
        return Outlook(None, ENDS.get(outcome or state, f"The call ended as {outcome}."))
    if approval.decision and not runtime.controls.approver_is_valid(approval, runtime.settings):
        return Outlook(
            "approver_refused",
            f"The call will not run under this approval: {visible(approval.decision.by)} is now"
            " blocked, revoked or expired, or may no longer decide it. If the call is repeated,"
            " the request waits for approval again.",
        )
    end = time.strftime("%d %b %H:%M:%S UTC", time.gmtime(approval.expires))
    if why := _why_refused(runtime, approval):
        return Outlook(
            "caller_refused",
            f"The call will not run, even with approval: {why}. That changes only if the caller is"
            f" admitted again, and repeats the call by {end}.",
        )
    if awaited:
        return Outlook(None, AWAITED[state])
    lead = "If you approve, the call" if state == "pending" else "The call has not run yet. It"
    return Outlook(
        "caller_gone", f"The caller has gone. {lead} runs once, if the caller repeats it by {end}."
    )


def _why_refused(runtime: Runtime, approval: Approval) -> str | None:
    """Why the gateway would now refuse the credential that the call was made with."""
    trust, now = runtime.snapshot.trust, time.time()
    try:
        holder = trust.identify(approval.certificate, now) if approval.certificate else None
        if holder:
            trust.check_as_known(holder, now)
        if approval.person or not holder:
            trust.check_as_known(_by_name(approval), now)
    except Refused as refusal:
        return WHY_REFUSED.get(refusal.reason, f"its caller is refused as {refusal.reason.value}")
    return None


def _by_name(approval: Approval) -> Caller:
    """The caller as blocks see it. A token's own end is left out, since clients just renew it."""
    token = None
    if approval.person:
        subject, person, issued = approval.person
        token = Token(issuer="", subject=subject, person=person, issued=issued)
    return Caller(name=approval.subject.identity, grants=(), token=token)
