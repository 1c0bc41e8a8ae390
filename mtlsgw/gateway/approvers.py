"""Who may decide a request: asked when they do, and again when the call runs."""

import time

from mtlsgw.gateway.approvals import Approval
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.grants import approves
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.model import Settings


def is_approver(caller: Caller) -> bool:
    certified = caller.token is None and not caller.needs_token
    return certified and all(grant.approves for grant in caller.grants)


def is_own(approver: Caller, approval: Approval) -> bool:
    return not approver.names.isdisjoint(approval.names)


def covers(settings: Settings, approver: Caller, approval: Approval) -> bool:
    """By the tags that the tool has today."""
    backend, own_name = approval.subject.backend, approval.own_name
    if backend not in settings.backends:
        return False
    tags = Tool(backend, settings.backends[backend], {"name": own_name}).tags
    return approves(approver, backend, own_name, approval.subject.tool, tags, approval.contested)


def may_decide(settings: Settings, approver: Caller, approval: Approval) -> bool:
    entitled = is_approver(approver) and covers(settings, approver, approval)
    return entitled and not is_own(approver, approval)


async def still_stands(runtime: Runtime, approval: Approval) -> bool:
    """Revoking or blocking an approver takes back what they approved that has not yet run."""
    assert approval.decision is not None
    try:
        approver = runtime.snapshot.trust.identify(approval.decision.certificate, time.time())
        await runtime.require_valid(approver)
    except Refused:
        return False
    return may_decide(runtime.settings, approver, approval)
