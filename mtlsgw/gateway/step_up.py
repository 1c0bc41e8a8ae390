"""Telling a caller with a token which further scopes would let its request through."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from mtlsgw import offload
from mtlsgw.catalog.view import CallerView
from mtlsgw.gateway.context import RequestContext
from mtlsgw.policy.calls import finish_check, within_ceilings
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Access

if TYPE_CHECKING:
    from mtlsgw.identity.oauth import Tokens  # Only a gateway with `oauth` loads it.

UNGRANTED = (
    Reason.TOOL_NOT_ALLOWED,
    Reason.ACCESS_NOT_ALLOWED,
    Reason.PROMPT_NOT_ALLOWED,
    Reason.RESOURCE_NOT_ALLOWED,
)


async def step_up(context: RequestContext, refusal: Refused, tokens: "Tokens | None") -> Refused:
    """`insufficient_scope` with the fewest scopes that would help, or else the refusal as it is.

    So what no scope would allow still looks like something that does not exist.
    """
    token = context.exchange.caller.token
    if token is None or tokens is None or context.parent or refusal.reason not in UNGRANTED:
        return refusal
    own_view = context.view

    def view_with(scopes: list[str]) -> CallerView:
        return CallerView(tokens.widened(context.exchange.caller, scopes), own_view.merged)

    needed = [scope for scope in tokens.settings.scopes if scope not in token.scopes]
    widest = view_with(needed)
    allows = await _test_for(context, refusal.reason, widest)
    if not allows(widest):
        return refusal
    for scope in needed[::-1]:  # So the earliest in the configuration are the ones that stay.
        if allows(view_with(fewer := [each for each in needed if each != scope])):
            needed = fewer
    resource = tokens.delegated if context.exchange.caller.delegate else tokens.alone
    if not needed or resource is None:
        return refusal
    # The token's own scopes are named too, since not every client adds them itself.
    data = {"scope": " ".join([*sorted(token.scopes), *needed])}
    message = f"This needs a token with the scope {' '.join(needed)}."
    refusal = Refused(Reason.INSUFFICIENT_SCOPE, message, detail=refusal.detail, data=data)
    if context.exchange.request_id is not None:  # A challenged batch would be sent again, whole.
        context.exchange.challenge = resource.challenge(refusal)
    return refusal


async def _test_for(
    context: RequestContext, reason: Reason, widest: CallerView
) -> Callable[[CallerView], bool]:
    subject = (context.decision and context.decision.subject) or ""
    needs = (
        await _class_of(context, widest, subject)
        if context.request.method == "tools/call"
        else None
    )

    def allows(view: CallerView) -> bool:
        with suppress(Refused):
            if needs is not None:
                return within_ceilings(view.caller, view.tool(subject), needs)
            if reason is Reason.PROMPT_NOT_ALLOWED:
                return bool(view.prompt(subject))
            return bool(view.resource(subject))
        return False

    return allows


async def _class_of(context: RequestContext, widest: CallerView, name: str) -> Access:
    """The access that the call needs, which can depend on its arguments. None if those are bad."""
    arguments = context.request.mapping("arguments")
    try:
        tool = widest.tool(name)
        prepared = await offload.prepare_check(widest.caller, tool, arguments)
        return finish_check(widest.caller, tool, arguments, prepared).access or ~Access(0)
    except Refused as refusal:
        return ~Access(0) if refusal.without_frames().reason in UNGRANTED else Access(0)
