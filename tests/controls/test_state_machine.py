"""Approvals and executions on a real store, with a virtual clock and no daemon."""

import random
import time
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import msgspec
import pytest
import trio

from mtlsgw.controls import approvals, idempotency
from mtlsgw.controls.approvals import Approval, ApprovalTable, ApproverDecision
from mtlsgw.controls.gate import AuthorizedCall, ControlState, Round
from mtlsgw.controls.idempotency import LEASE_SECONDS, Execution
from mtlsgw.controls.service import Controls
from mtlsgw.policy.calls import check_call
from mtlsgw.protocol.messages import Reply, Request, decoded
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store
from tests.policy.parts import caller, definition, make_catalog

ALICE, BOSS = caller(), caller(name="boss", approves=["*/*"])
RULES = {
    "held": {"approval": "always"},
    "deduped": {"dedupe": "5m"},
    "rated": {"approval": "always", "rate": "1/h"},
    "source": {"tags": ["in"]},
    "sink": {"tags": ["out"]},
}
FLOW = {"after": "in", "then": "out", "within": "5m", "action": "hold"}
TOOLS = [definition(name, "n") for name in (*RULES, "plain")]
CATALOG = make_catalog([FLOW], b={"offers": TOOLS, "tools": RULES})
SETTINGS = CATALOG.settings
WAIT, EXPIRE = SETTINGS.approvals.wait, SETTINGS.approvals.expire


class InlineStore(Store):
    """Runs transactions on the event loop. The virtual clock would jump while a thread ran."""

    async def transact(self, work, lock=None):
        await trio.lowlevel.checkpoint()
        result, changed = self.transact_here(lambda t: (work(t), t.changed), lock)
        self.announce(changed)
        return result


class Approvers:
    """Stands in for Trust. It knows one approver."""

    blocked = False

    async def refresh(self): ...

    def identify(self, certificate, now):
        return BOSS

    def check(self, approver, now):
        if self.blocked:
            raise Refused(Reason.BLOCKED, "Blocked.")


class Node:
    """One gateway's controls, used as the pipeline uses them."""

    def __init__(self, store, keys, approvers, events):
        self.store = store
        self.controls = Controls(store, keys, lambda: approvers, lambda e, _: events.append(e))

    async def admit(self, name, key=None, previous=None, **arguments):
        tool, request = CATALOG.find(name), Request(0, "tools/call", {}, {}, {}, None)
        checked, state = check_call(ALICE, tool, arguments), ControlState(request, key, previous)
        encrypted = self.controls.encrypted
        call = AuthorizedCall(ALICE, tool, arguments, checked, SETTINGS, state, encrypted)
        try:
            while not await self.controls.admit(call):
                pass
        except Refused:
            await self.deliver(call)
            raise
        return call

    async def finish(self, call, text="done", delivered=True, next_round=None):
        await self.controls.executions.finish(call, Reply({"text": text}), "request", next_round)
        if delivered:
            await self.deliver(call)

    async def deliver(self, call):
        if call.state.ended:
            await self.controls.executions.delivery(call, call.state.ended[0])()

    async def outcome(self, *args, **kwargs):
        """`go`, a stored result's text, or a refusal's reason. A call that may go, finishes."""
        try:
            call = await self.admit(*args, **kwargs)
        except Refused as refusal:
            return refusal.reason.value
        if call.state.replay:
            await self.deliver(call)
            return decoded(call.state.replay.result["text"])
        if call.state.execution:
            await self.finish(call)
        return "go"

    async def request(self, name="held", **arguments):
        with pytest.raises(Refused) as raised:
            await self.admit(name, **arguments)
        assert raised.value.reason is Reason.APPROVAL_REQUIRED
        return raised.value.data["approval"]

    async def decide(self, id, state="approved"):
        def decide(records):
            table = ApprovalTable(self.controls.encrypted, records)
            decision = ApproverDecision("boss", b"certificate", records.now, "a note")
            table.save(msgspec.structs.replace(table.get(id), state=state, decision=decision))

        await self.store.transact(decide)
        return id

    async def approved(self, name="held", **arguments):
        return await self.decide(await self.request(name, **arguments))

    async def state(self, id):
        encrypted = self.controls.encrypted
        return await self.store.transact(
            lambda t: ApprovalTable(encrypted, t).get(id).state_at(t.now)
        )

    async def read(self, work):
        return await self.store.transact(lambda t: work(self.controls.table(t, SETTINGS)))

    @asynccontextmanager
    async def alive(self):
        """Leases are renewed only within this block."""
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self.controls.leases.run)
            yield tasks
            tasks.cancel_scope.cancel()


@pytest.fixture
def clock(autojump_clock, monkeypatch):
    """Each test names this itself, or pytest-trio would not run on it."""
    monkeypatch.setattr(time, "time", lambda: 1e9 + autojump_clock.current_time())
    return autojump_clock


@pytest.fixture
def approvers():
    return Approvers()


@pytest.fixture
def events():
    return []


@pytest.fixture
def nodes(tmp_path, clock, approvers, events):
    with closing(InlineStore.open(tmp_path)) as store:
        store.database._execute("PRAGMA synchronous = OFF")
        yield [Node(store, Keys.load(tmp_path), approvers, events) for _ in range(2)]


@pytest.fixture
def node(nodes):
    return nodes[0]


async def test_a_held_call_waits_its_time_and_repeats_join_its_request(clock, node, events):
    id = await node.request()
    assert trio.current_time() == pytest.approx(WAIT)
    assert await node.request() == id != await node.request(n=2)
    assert events == ["approval_requested"] * 2


async def test_an_approval_during_the_wait_ends_it_at_once(clock, node):
    id, start = await node.request(), trio.current_time()
    async with trio.open_nursery() as tasks:
        tasks.start_soon(node.admit, "held")
        await trio.sleep(2.5)
        await node.decide(id)
    assert trio.current_time() - start < 2.6 and await node.state(id) == "used"


async def test_an_approval_is_good_for_one_delivered_call(clock, node):
    id = await node.approved()
    assert await node.outcome("held", n=2) == "approval_required"
    assert await node.outcome("held") == "go"
    assert await node.request() != id


async def test_an_undelivered_result_is_replayed_once(clock, node):
    id = await node.approved()
    await node.finish(await node.admit("held"), "first", delivered=False)
    assert await node.outcome("held") == "first"
    assert await node.request() != id


async def test_an_undelivered_result_is_not_waited_for_past_the_expiry(clock, node):
    id = await node.approved()
    await node.finish(await node.admit("held"), delivered=False)
    await trio.sleep(EXPIRE + 1)
    assert await node.request() != id


@pytest.mark.parametrize("state", ["pending", "approved", "denied"])
async def test_after_its_expiry_a_request_no_longer_applies(clock, node, state):
    id = await node.request()
    if state != "pending":
        await node.decide(id, state)
    await trio.sleep(EXPIRE - WAIT - 1)
    if state == "denied":
        assert await node.outcome("held") == "approval_denied"
    await trio.sleep(1)
    assert await node.request() != id
    assert await node.state(id) == ("denied" if state == "denied" else "expired")


async def test_the_approval_of_a_blocked_approver_is_reopened(clock, node, approvers, events):
    id, approvers.blocked = await node.approved(), True
    assert await node.request() == id and await node.state(id) == "pending"
    assert events == ["approval_requested", "approval_reopened"]
    approvers.blocked = False
    assert await node.request() == id


async def test_a_released_call_keeps_its_approval_and_its_key(clock, node):
    id = await node.approved()
    await node.controls.release(await node.admit("held", "k"))
    assert await node.state(id) == "approved"
    assert [await node.outcome("held", "k") for _ in range(2)] == ["go", "done"]


async def test_nobody_is_asked_about_a_call_that_its_rate_would_refuse(clock, node, events):
    await node.approved("rated")
    assert await node.outcome("rated") == "go"
    assert await node.outcome("rated") == "rate_limited" and len(events) == 1


async def test_a_key_stands_for_one_call_for_as_long_as_it_is_kept(clock, node):
    assert await node.outcome("plain", "k") == "go"
    await trio.sleep(SETTINGS.idempotency.keep - 1)
    assert await node.outcome("plain", "k") == "done"
    assert await node.outcome("plain", "k", n=2) == "idempotency_conflict"
    await trio.sleep(1)
    assert await node.outcome("plain", "k", n=2) == "go"


async def test_dedupe_counts_from_the_end_of_the_call(clock, node):
    async with node.alive():
        call = await node.admit("deduped")
        await trio.sleep(200)
        await node.finish(call)
    await trio.sleep(299)
    assert await node.outcome("deduped") == "done"
    await trio.sleep(1)
    assert await node.outcome("deduped") == "go"


async def test_a_duplicate_waits_for_as_long_as_the_lease_is_renewed(clock, nodes):
    async def run(call):
        await trio.sleep(10 * LEASE_SECONDS)
        await nodes[0].finish(call, "slow")

    async with nodes[0].alive() as tasks:
        tasks.start_soon(run, await nodes[0].admit("plain", "k"))
        assert await nodes[1].outcome("plain", "k") == "slow"


async def test_an_execution_whose_lease_lapses_is_never_started_again(clock, nodes):
    await nodes[0].admit("plain", "k")
    assert await nodes[1].outcome("plain", "k") == "outcome_unknown"
    assert LEASE_SECONDS <= trio.current_time() <= LEASE_SECONDS + 1.1
    await trio.sleep(3600)
    assert await nodes[1].outcome("plain", "k") == "outcome_unknown"


async def test_an_execution_taken_for_lost_is_not_revived_by_its_gateway(clock, nodes):
    """The caller was told `outcome_unknown`, and may have asked for the call anew."""
    id = await nodes[0].approved()
    unsent, asked = await nodes[0].admit("held"), await nodes[0].admit("plain", "k")
    round = Round(time.time() + 600, execution=asked.state.execution.id, number=1)
    assert await nodes[1].outcome("held") == "outcome_unknown"
    assert await nodes[1].outcome("plain", "k") == "outcome_unknown"
    await nodes[0].controls.release(unsent)
    await nodes[0].finish(asked, "question", next_round=round)
    assert await nodes[0].state(id) == "used"
    assert await nodes[0].outcome("plain", "k", round) == "outcome_unknown"


async def test_a_gateway_never_takes_its_own_execution_for_lost(clock, node):
    call, ends = await node.admit("deduped"), []

    async def repeat():
        ends.append(await node.outcome("deduped"))

    await trio.sleep(2 * LEASE_SECONDS)  # As if the store had been away.
    async with trio.open_nursery() as tasks:
        tasks.start_soon(repeat)
        await trio.sleep(400)
        await node.finish(call, "slow")
    assert ends == ["slow"]


async def test_dedupe_holds_for_as_long_as_a_lost_call_could_still_run(clock, nodes):
    call = await nodes[0].admit("deduped")
    assert await nodes[1].outcome("deduped") == "outcome_unknown"
    await trio.sleep_until(call.longest + 299)
    assert await nodes[1].outcome("deduped") == "outcome_unknown"
    await trio.sleep(2)
    assert await nodes[1].outcome("deduped") == "go"


@pytest.mark.parametrize("waiting", ["repeats", "approvals"])
async def test_waiting_calls_share_their_reads_of_the_store(clock, node, monkeypatch, waiting):
    reads, transact = [], node.store.transact_here
    monkeypatch.setattr(node.store, "transact_here", lambda *a: reads.append(0) or transact(*a))
    async with node.alive() as tasks:
        await node.admit("plain", "k")
        for n in range(200):
            held = partial(node.outcome, "held", n=n % 20)
            tasks.start_soon(partial(node.outcome, "plain", "k") if waiting == "repeats" else held)
        await trio.sleep(1)
        reads.clear()
        for n in range(20):  # Each of these changes both kinds of record.
            await node.outcome("plain", f"other{n}")
            node.store.announce([approvals.KIND])
            await trio.sleep(1)
        assert len(reads) < 200


async def test_a_decision_is_seen_while_other_waits_keep_ending(clock, node):
    async def wait_briefly(n):
        with trio.move_on_after(1):
            await node.outcome("held", n=n)

    async def churn():
        for n in range(1000):
            tasks.start_soon(wait_briefly, n % 10)
            await trio.sleep(0.01)

    id = await node.request()
    async with node.alive() as tasks:
        tasks.start_soon(churn)
        await trio.sleep(2)
        tasks.start_soon(node.outcome, "held")
        await trio.sleep(0.1)
        await node.decide(id)
        await trio.sleep(0.2)
        assert await node.state(id) == "used"


async def test_a_store_that_cannot_take_the_end_leaves_the_outcome_unknown(clock, node):
    async with node.alive():
        call, node.store.last_error = await node.admit("plain", "k"), "away"
        await node.finish(call)
        node.store.last_error = None
        assert await node.outcome("plain", "k") == "outcome_unknown"


async def asking(node, name="plain"):
    call = await node.admit(name, "k")
    round = Round(time.time() + 600, execution=call.state.execution.id, number=1)
    await node.finish(call, "question", next_round=round)
    return round


async def test_each_question_is_answered_once(clock, node):
    round = await asking(node)
    assert await node.outcome("plain", "k") == "question"
    await node.controls.release(await node.admit("plain", "k", round))
    assert [await node.outcome("plain", "k", round) for _ in range(2)] == ["go", "done"]


async def test_a_question_that_nobody_answers_is_lost(clock, node):
    round = await asking(node)
    await trio.sleep(601)
    assert await node.outcome("plain", "k", round) == "outcome_unknown"


@pytest.mark.parametrize("blocked", [False, True])
async def test_a_later_round_needs_its_approver_to_be_valid_still(clock, node, approvers, blocked):
    id = await node.approved()
    round, approvers.blocked = await asking(node, "held"), blocked
    assert await node.outcome("held", "k", round) == ("approval_denied" if blocked else "go")
    approvers.blocked = False
    assert await node.outcome("held", "k", round) == ("approval_denied" if blocked else "done")
    assert await node.state(id) == "used" and await node.request() != id


async def test_a_call_that_goes_with_no_approval_names_none(clock, node):
    assert await node.outcome("source") == "go"
    await node.request("sink")
    await trio.sleep(EXPIRE - WAIT - 10)  # The flow has ended, and the request expires in the wait.
    assert (await node.admit("sink")).state.approval is None


@pytest.mark.parametrize("seed", range(10))
async def test_whatever_the_interleaving_one_approval_lets_one_call_be_sent(clock, nodes, seed):
    choose, sent = random.Random(seed), []
    id = await nodes[0].request()

    async def attempt(node, key):
        await trio.sleep(choose.uniform(0, 30))
        with suppress(Refused), trio.move_on_after(choose.uniform(0, 60)):
            call = await node.admit("held", key)
            if call.state.execution:
                with trio.CancelScope(shield=True):
                    await trio.sleep(choose.uniform(0, 25))  # The second node's lease can lapse.
                    if choose.random() < 0.3:
                        return await node.controls.release(call)
                    sent.append(call.state.approval)
                    await node.finish(call, delivered=choose.random() < 0.5)

    async with nodes[0].alive(), trio.open_nursery() as tasks:
        for _ in range(12):
            tasks.start_soon(attempt, choose.choice(nodes), choose.choice([None, "a", "b"]))
        await trio.sleep(choose.uniform(0, 20))
        await nodes[1].decide(id)
    assert sent in ([id], [])
    if not sent and await nodes[0].state(id) != "approved":  # A duplicate took it for lost.
        assert await nodes[0].read(lambda t: t.approvals.get(id).outcome) == "outcome_unknown"


def test_records_keep_the_names_of_format_1():
    def names(struct):
        return " ".join(struct.__struct_encode_fields__)

    assert names(Execution) == (
        "id identity sent forwarded defaults keep claim approval program state round until parked"
        " request heard"
    )
    assert names(Approval) == (
        "id subject names own_name contested size requested expires state decision run outcome"
        " earlier certificate person program"  # The last three are optional; 0.1.0 ignores them.
    )
    assert names(Round) == "expires state parked run number ticket"
    kinds = (idempotency.KIND, idempotency.KEYS, idempotency.RESULTS, approvals.LATEST)
    assert kinds == ("run", "run-claim", "run-reply", "approval-latest")
