"""Repairing a store that has gone back to an earlier state, from what this node knows.

Approvals that were open may have been used or denied since, so they are voided. Blocks, removals
of secrets and used keys come from the audit log. Each step is safe to repeat, and on any node.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import msgspec
import trio

from mtlsgw.audit import replay, shipping
from mtlsgw.audit.format import END, parse_stamp
from mtlsgw.audit.reader import Reader
from mtlsgw.controls.idempotency import ExecutionKey, ExecutionTable, LoggedExecution
from mtlsgw.controls.records import EncryptedRecords, lock_of
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity import blocks
from mtlsgw.secrets import broker
from mtlsgw.settings.model import Settings
from mtlsgw.store.heartbeat import WENT_BACK, note_repair
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store

log = logging.getLogger(__name__)

DECISION, EXECUTION = b'"type":"decision"', b'"execution":'
AT_ONCE = 200  # Executions in one transaction.


class KeyedDecision(msgspec.Struct):
    """The record that allowed a call with an idempotency key, or with `dedupe`."""

    time: str
    identity: str
    execution: LoggedExecution


def read_executions(reader: Reader, start: int) -> list[KeyedDecision]:
    """Those from record `start` on, newest first. It blocks, so call it before a transaction."""
    found = []
    for line in reader.lines(start, END, EXECUTION):
        if EXECUTION in line:
            with suppress(ValueError):
                found.append(msgspec.json.decode(line, type=KeyedDecision))
    return found[::-1]  # Of several with one key, the first gets it.


def restore_executions(
    records: Transaction,
    encrypted: EncryptedRecords,
    settings: Settings,
    decisions: Iterable[KeyedDecision],
) -> None:
    """Make sure that none of these calls runs again. Hold their callers' locks."""
    table = ExecutionTable(encrypted, records, settings.idempotency)
    for decision in decisions:
        logged = decision.execution
        key, until = (
            ExecutionKey(logged.key, logged.keep),
            parse_stamp(decision.time) + logged.limit,
        )
        table.restore(logged.id, decision.identity, key, until)


def replay_removals(records: Transaction, acts: Iterable[replay.Act]) -> None:
    """Remove again the secrets that a `forget` or a `logout` removed."""
    for act in acts:
        if act.decision.method == replay.FORGET:
            broker.forget(records, act.decision.tool, act.time)
        elif act.decision.method == replay.LOGOUT:
            broker.forget_login(records, act.decision.identity, act.decision.tool)


async def first_missing(runtime: Runtime, store: Store) -> int:
    """The first record of this node's log that the database lacks."""
    name = runtime.audit.head.chain
    chain = await store.transact(lambda records: shipping.read_chain(records, name))
    return chain.last_seq + 1 if chain else 0


async def log_is_ahead(runtime: Runtime) -> bool:
    """Whether this node's log has a decision that the database lacks."""
    reader, start = Reader(runtime.audit.folder), await first_missing(runtime, runtime.store)
    found = (DECISION in block for block in reader.blocks(start, END))
    return await trio.to_thread.run_sync(any, found)


async def repair(runtime: Runtime, store: Store, reached: float) -> None:
    """For a fleet's node. The database had come at least as far as the time `reached`."""
    audit, controls, settings = runtime.audit, runtime.controls, runtime.settings
    log.warning("the store has gone back to an earlier state; this node repairs what it can")
    known, reader = list(runtime.snapshot.trust.blocklist.known), Reader(audit.folder)
    start = await first_missing(runtime, store)
    acts = await trio.to_thread.run_sync(replay.read_acts, reader, start)

    def put_back_blocks(records: Transaction) -> None:
        blocks.put_back(records, known)
        replay.replay_blocks(records, acts)

    def void(id: str, records: Transaction) -> None:
        controls.table(records, settings).void(id)

    await store.transact(put_back_blocks, lock=blocks.KIND)
    await store.transact(lambda records: replay_removals(records, acts))
    everything = await store.transact(lambda t: controls.table(t, settings).approvals.all())
    # A later one was made after the restore, once another node had repaired the store.
    stale = [each for each in everything if each.requested <= reached and each.outcome is None]
    for approval in stale:
        await store.transact(partial(void, approval.id), lock=lock_of(approval.subject.identity))
    await _restore_keys(
        runtime, store, await trio.to_thread.run_sync(read_executions, reader, start)
    )
    await store.transact(note_repair, lock=WENT_BACK)
    audit.event("store_went_back", first_missing=start, approvals=len(stale))


async def _restore_keys(runtime: Runtime, store: Store, decisions: list[KeyedDecision]) -> None:
    by_caller: dict[str, list[KeyedDecision]] = {}
    for decision in decisions:
        by_caller.setdefault(decision.identity, []).append(decision)
    for name, theirs in by_caller.items():
        for start in range(0, len(theirs), AT_ONCE):
            restore = partial(
                restore_executions,
                encrypted=runtime.controls.encrypted,
                settings=runtime.settings,
                decisions=theirs[start : start + AT_ONCE],
            )
            await store.transact(restore, lock=lock_of(name))
