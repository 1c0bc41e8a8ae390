"""The pipeline: the steps that every MCP request takes, of any method and protocol version.

    1. Limit        the identity's rate, and its requests in flight
    2. Resolve      the caller's view of the catalog, and the links in any paths
    3. Decide       by grants and rules: a pure function, which returns a `Decision`
    4. Controls     the checks that need the store: signature, idempotency, approval, flow, rate
    5. Wait         for the backend to be ready
    6. Revalidate   the caller, the configuration, the tool, the backend, any approver and lease
    7. Record       the decision in the audit log, which returns a `Permit`
    8. Send         to the backend, which demands that permit
    9. Redact       the result
   10. Record       the result

Any step up to 7 can refuse. The refusal is then recorded, and the request is not sent.

Steps 2 to 5 can wait, and much can change meanwhile. So step 6 comes after them. If the caller is
no longer valid, it refuses. If the configuration or the tool has changed, or the backend or the
approver has gone, the request goes back to step 2. Nothing else is looked at again.

Only three things wait between steps 6 and 8, and each repeats step 6: an approved call waits for
its record to reach the disk, a request waits for a busy backend to read it, and one whose backend
died before reading it waits for a new one.
"""

import math
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from mtlsgw import offload
from mtlsgw.backends.connection import NeverSent
from mtlsgw.backends.rpc import Permit
from mtlsgw.backends.session import BackendSession
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.catalog.view import CallerView
from mtlsgw.controls.gate import AuthorizedCall, ControlState
from mtlsgw.controls.service import Controls
from mtlsgw.gateway import forward
from mtlsgw.gateway.context import RequestContext, authorized_call
from mtlsgw.gateway.decide import Decision, decide, decides_alike, requested_tool
from mtlsgw.gateway.methods import LocalMethods
from mtlsgw.gateway.observer import Observer
from mtlsgw.gateway.read_back import read_back
from mtlsgw.protocol.messages import REPLAYED_KEY, Reply, Request, refusal_reply
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import Sealer

MAX_CHANGES = 10  # How often a request goes back to step 2 because of a change.


class Pipeline:
    """Takes requests through the steps above."""

    def __init__(
        self,
        backends: Supervisor,
        controls: Controls,
        observer: Observer,
        sealer: Sealer,
        step_up: Callable[[RequestContext, Refused], Awaitable[Refused]],
    ) -> None:
        self._backends, self._controls, self._observer = backends, controls, observer
        self._sealer, self._step_up = sealer, step_up
        self._local = LocalMethods(backends, self.run)

    async def run(self, context: RequestContext) -> Reply:
        """The reply to a request. A refusal is returned as a reply, not raised."""
        request, observer = context.request, self._observer
        try:
            try:
                # 1. Limit.
                if not context.counted:
                    resumes = request.params.get("requestState") is not None
                    context.exchange.account.count_request(resumes)
                # 2 to 6.
                decision, session = await self._authorize(context)
                # 7. Record the decision.
                permit = observer.allowed(context, decision, partial(self._revalidate, context))
            except Refused as refusal:
                refusal = await self._step_up(context, refusal.without_frames())
                observer.refused(context, refusal)
                return self._reply(context, refusal)
            try:
                # 8 and 9.
                reply = await self._execute(context, decision, permit, session)
            except BaseException as error:
                observer.failed(context, error)
                if isinstance(error, Refused):
                    return self._reply(context, error.without_frames())
                raise
            # 10. Record the result.
            observer.finished(context, context.outcome)
            return self._reply(context, reply) if context.call else reply
        finally:
            if context.call:  # Give back the key and the approval of a call that was not sent.
                await self._controls.release(context.call)
                context.call = None  # It refers back to the context, which must be freed now.

    def _reply(self, context: RequestContext, end: Reply | Refused) -> Reply:
        """If this tells how an approved call ended, note that once it is written to the client."""
        call, cancelled = context.call, trio.current_effective_deadline() == -math.inf
        if call and (execution := call.state.told_by(end)) and not cancelled:
            context.exchange.on_delivered += (self._controls.executions.delivery(call, execution),)
        return refusal_reply(context.request.method, end) if isinstance(end, Refused) else end

    async def _authorize(self, context: RequestContext) -> tuple[Decision, BackendSession | None]:
        """Repeat steps 2 to 6 until nothing has changed under them."""
        exchange, backends, changes = context.exchange, self._backends, 0
        # A request can have waited before it came here: behind others in a batch, for example.
        await exchange.revalidate()
        while changes < MAX_CHANGES:
            # 2. Resolve, and 3. Decide.
            if listing := backends.demand.before(exchange.caller, context.request):
                await listing
            view = context.view = backends.views.of(exchange.caller)
            decision = context.decision = await resolve_and_decide(view, context.request)
            if decision.refusal:
                raise decision.refusal
            if decision.checked and decision.checked.repaired:
                context.count_repair(decision.checked.repaired.added)
            # 4. Controls.
            if not await self._apply_controls(context, decision):
                await exchange.revalidate()
                continue
            try:
                # 5. Wait for the backend, and 6. Revalidate.
                session = await self._await_backend(context, decision)
                if await self._revalidate(context, session):
                    return decision, session
                await trio.lowlevel.checkpoint_if_cancelled()
            except trio.Cancelled:
                self._observer.cancelled_unsent(context, decision)
                raise
            changes += 1
            if context.call:
                await self._controls.release(context.call)
        raise _changed()

    async def _apply_controls(self, context: RequestContext, decision: Decision) -> bool:
        """True: the request may go on. False: it has waited, and must be decided again."""
        tool, checked, settings = decision.tool, decision.checked, context.view.merged.settings
        if decision.backend and context.request.params.get("requestState") is not None:
            context.previous = forward.open_round(context, decision.backend, self._sealer)
        # A stateful tool has a rate, a flow, `dedupe` or `signed`. History is a key or a round.
        if tool and checked and (checked.hold or tool.stateful or context.has_history):
            state = context.control_state()
            context.call = authorized_call(context.view, decision, state, self._controls.encrypted)
            return await self._controls.admit(context.call)
        if decision.flow_tags and not tool:
            await self._controls.admit_read(context.exchange.caller, decision.flow_tags, settings)
        return True

    async def _await_backend(
        self, context: RequestContext, decision: Decision
    ) -> BackendSession | None:
        """The session to send to. None for a local answer, a stored result or a parked call."""
        caller, replayed = context.exchange.caller, context.call and context.call.state.replay
        if decision.backend and not (replayed or (context.previous and context.previous.parked)):
            ready = self._backends.ready_session(decision.backend, caller, context.request)
            if context.call and context.call.state.execution:  # As in `_send_once`.
                with context.exchange.shielded_from_client():
                    return await ready
            return await ready
        if context.request.method == "resources/list":
            await self._backends.demand.start_for_resources(context.view, context.request)
        return None

    async def _revalidate(
        self, context: RequestContext, session: BackendSession | None = None
    ) -> bool:
        """Refuse a caller who is no longer valid. Return whether the decision still holds."""
        if cost := context.exchange.body_cost:  # Recording and sending a large request take long.
            await context.exchange.account.share.pause(cost)
        call, executions = context.call, self._controls.executions
        if call:
            await executions.confirm(call)
        await context.exchange.revalidate()
        view = self._backends.views.of(context.exchange.caller)
        approval = call and call.state.verified
        return (
            (view is context.view or decides_alike(view, context.view, context.request))
            and (session is None or session.takes_calls)
            and (not approval or self._controls.approver_is_valid(approval, view.merged.settings))
            and (call is None or executions.is_confirmed(call))
        )

    async def _execute(
        self,
        context: RequestContext,
        decision: Decision,
        permit: Permit,
        session: BackendSession | None,
    ) -> Reply:
        """Steps 8 and 9, and what must follow a result before the caller gets it."""
        if context.call and context.call.state.execution:
            reply = await self._send_once(context, context.call, decision, permit, session)
        else:
            reply = await self._send(context, decision, permit, session)
        context.outcome = reply.outcome  # For its record, even if it is cancelled from here on.
        if decision.flow_tags:
            settings = self._backends.settings
            await self._controls.mark_flows(context.exchange.caller, decision.flow_tags, settings)
        is_call = context.request.method == "tools/call" and not context.is_read_back
        if is_call and decision.tool and decision.tool.read_back:
            await read_back(context, decision, reply, self.run, self._observer.digest)
        return reply

    async def _send(
        self,
        context: RequestContext,
        decision: Decision,
        permit: Permit,
        session: BackendSession | None,
    ) -> Reply:
        # 8. Send. Some requests are answered by the gateway, or with a duplicate's stored result.
        if not forward.is_forwarded(permit):
            return await self._local.answer(context, permit, session)
        redact, replay = decision.redact, context.call.state.replay if context.call else None
        try:
            reply = replay or await forward.send(context, permit, session, redact)
        except NeverSent:  # No backend can have read it. Nothing else is ever sent again.
            session = await self._await_backend(context, decision)
            if not await self._revalidate(context, session):
                raise _changed() from None
            reply = await forward.send(context, permit, session, redact)
        # 9. Redact. A stored result too, since the rules may have become stricter.
        reply = await forward.redact_reply(context, reply, redact)
        for _ in context.view.resources.qualify_links(decision.backend, reply.result):
            await context.exchange.account.share.pause()
        if replay and reply.result is not None:
            reply.result["_meta"] = {**reply.result.get("_meta", {}), REPLAYED_KEY: True}
        elif reply.needs_input:
            forward.seal_round(context, permit, reply, self._sealer)
        return reply

    async def _send_once(
        self,
        context: RequestContext,
        call: AuthorizedCall,
        decision: Decision,
        permit: Permit,
        session: BackendSession | None,
    ) -> Reply:
        """`_send`, for a call that runs at most once. Its end is stored for its duplicates.

        It runs to its end even if the client disconnects, so that a retry finds the result.
        Revocation or a block still cancels it.
        """
        exchange = context.exchange
        end: Reply | Refused | None = None
        try:
            with exchange.shielded_from_client():
                if call.state.approval:  # Its record must survive a power cut.
                    await self._observer.sync()
                    if not await self._revalidate(context):
                        raise _changed()
                end = reply = await self._send(context, decision, permit, session)
        except Refused as refusal:
            end = refusal
            raise
        finally:
            if context.sent or isinstance(end, Reply):
                executions = self._controls.executions
                await executions.finish(call, end, context.entry.id, context.next_round)
        return reply


def _changed() -> Refused:
    message = "The gateway or the backend changed while the call waited. It did not run; repeat it."
    return Refused(Reason.BACKEND_UNAVAILABLE, message)


async def resolve_and_decide(view: CallerView, request: Request) -> Decision:
    """Steps 2 and 3."""
    tool, arguments = requested_tool(view, request), request.params.get("arguments") or {}
    if tool and isinstance(arguments, dict):
        return decide(view, request, await offload.prepare_check(view.caller, tool, arguments))
    return decide(view, request, {})


async def dry_run(
    view: CallerView, request: Request, backends: Supervisor, controls: Controls
) -> tuple[Decision, str | None]:
    """Steps 2 to 5 of a tool call, with no effect. Also returns what the controls would do."""
    decision = await resolve_and_decide(view, request)
    if decision.refusal or decision.backend is None:
        return decision, None
    try:
        call = authorized_call(view, decision, ControlState(request), controls.encrypted)
        if (outcome := await controls.preview(call)) == "go":
            await backends.check_session(decision.backend, view.caller)
    except Refused as refusal:
        return decision.refused(refusal), None
    return decision, outcome
