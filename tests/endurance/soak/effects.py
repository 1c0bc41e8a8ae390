"""Clients whose calls must have one effect at most, however often they hang up and repeat them."""

import asyncio
import random
import socket
from contextlib import suppress

import httpx2

from tests.endurance.soak.callers import DROPPED, HARD_TIMES, PATIENCE, Caller
from tests.endurance.soak.ledger import Check
from tests.support.gateway import MODERN, Client

KINDS = ("held", "keyed")
HANG_UP_WITHIN = 0.4  # Seconds: as long as the wait for approval, the call and its read-back.
LAST_WORDS = {"answered", "outcome_unknown", "blocked"}
HUNG_UP = "hung up"


async def keep_making_effects(run, person, going):
    while going():
        await make_effect(run, person, random.choice(KINDS))


async def make_effect(run, person, kind, n=None, hang_ups=2):
    """Repeat one call until its end is told. One with a key is repeated after that too."""
    n = run.ledger.number(person.name) if n is None else n
    backend, told = random.choice(person.backends), 0
    try:
        async with asyncio.timeout(2 * PATIENCE):
            while told < (2 if kind == "keyed" else 1):
                hang_up = (hang_ups := hang_ups - 1) >= 0 and random.random() < 0.6
                outcome = await _attempt(run, person, kind, backend, n, hang_up)
                run.ledger.outcomes[f"{kind}: {outcome}"] += 1
                told += outcome in LAST_WORDS
                if outcome not in {*LAST_WORDS, *HARD_TIMES, HUNG_UP, "approval_required"}:
                    return run.ledger.fail(Check.UNANSWERED, f"call {n} ({kind}) got {outcome}")
                await asyncio.sleep(0.05)
    except TimeoutError:
        run.ledger.fail(Check.UNANSWERED, f"call {n} ({kind}) never ended")


async def _attempt(run, person, kind, backend, n, hang_up):
    """To hang up, it closes only its own half. So it still gets any answer that was written."""
    caller = Caller(run, person, http2=False, modern=random.random() < 0.5)
    with suppress(*DROPPED):
        await caller.connect()
        try:
            _, id, request = caller.compose(kind, backend, n)
            answer = asyncio.create_task(caller.http.post(*request))
            await asyncio.wait([answer], timeout=random.uniform(0, HANG_UP_WITHIN))
            if hang_up:
                with suppress(OSError, AttributeError):  # The gateway may have gone first.
                    caller.writer.get_extra_info("socket").shutdown(socket.SHUT_WR)
            _, body = await answer
            return caller.read(body, id, f"{n} {person.name} everyone")
        finally:
            caller.vanish()
    return HUNG_UP


async def approve_everything(run, going):
    """An approver who never notices that a call has run before, so only the gateway can."""

    def approve_all():
        boss = Client(run.site.url, run.site.boss, MODERN, {}, False).http
        with boss, suppress(httpx2.TransportError):
            listed = boss.get("/api/v1/approvals")
            for each in listed.json() if listed.is_success else ():
                if each["identity"] not in run.site.left_waiting:
                    boss.post("/api/v1/approvals/decide", json={"id": each["id"], "approve": True})

    while going():
        await asyncio.to_thread(approve_all)
        await asyncio.sleep(0.1)


async def make_effects(run, going):
    """Returns once `going()` is false and every call that was begun has ended."""
    lanes = asyncio.gather(*(keep_making_effects(run, each, going) for each in run.writers * 2))
    await asyncio.gather(lanes, approve_everything(run, lambda: not lanes.done()))
