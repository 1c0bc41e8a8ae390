"""Flows: after using one kind of tool, an identity may not use another kind for a while.

Call both functions in one transaction that holds the caller's lock. Then two calls that are sent
at once are judged one after the other.
"""

import math
from collections.abc import Collection, Sequence

from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.rules import Flow
from mtlsgw.store.records import Transaction
from pki.durations import describe_duration

KIND = "flow"

Marks = dict[str, float]  # When an identity last used each tag.


def check(
    records: Transaction, flows: Sequence[Flow], caller: Caller, tags: Collection[str]
) -> bool:
    """Whether a flow asks for approval of something with these tags. Refuses if one denies it."""
    if not any(flow.then in tags for flow in flows):
        return False
    marks: Marks = records.get(KIND, caller.name) or {}
    active = [
        (left, index)
        for index, flow in enumerate(flows)
        if flow.then in tags
        and (left := marks.get(flow.after, -math.inf) + flow.within - records.now) > 0
    ]
    if denying := [(left, index) for left, index in active if flows[index].action == "deny"]:
        left, index = max(denying)
        raise _refusal(flows[index], index, math.ceil(left))
    return bool(active)


def mark(
    records: Transaction, flows: Sequence[Flow], caller: Caller, tags: Collection[str]
) -> None:
    """Record that the caller uses these tags now."""
    now = records.now
    if used := {flow.after: now for flow in flows if flow.after in tags}:
        marks: Marks = records.get(KIND, caller.name) or {}
        # One small record for each name. It never expires, since a reload may lengthen a flow.
        records.put(KIND, caller.name, marks | used)


def _refusal(flow: Flow, index: int, wait: int) -> Refused:
    message = (
        f"You have used something tagged {flow.after}, so tools tagged {flow.then} are"
        f" refused for another {describe_duration(wait)}."
    )
    detail = f"flows[{index}]"
    return Refused(Reason.FLOW_NOT_ALLOWED, message, detail=detail, data={"retryAfter": wait})
