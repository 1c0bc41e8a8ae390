"""Repairing a store that has gone back to an earlier state, from what this node knows.

Approvals that were open may have been used or denied since, so they are voided. Blocks, removals
of secrets and used keys come from the audit log. Each step is safe to repeat, and on any node.
A repair acts on partial knowledge, so it never deletes a home.

A fleet's node and a single gateway share `repair`, and a restore uses its steps.
"""

import logging
import math
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import replay, shipping
from mtlsgw.audit.format import END, parse_stamp
from mtlsgw.audit.reader import Reader
from mtlsgw.controls.idempotency import ExecutionKey, ExecutionTable, LoggedExecution
from mtlsgw.controls.records import EncryptedRecords, lock_of
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity import blocks, restored
from mtlsgw.sandbox.homes import homes_of
from mtlsgw.secrets import broker
from mtlsgw.settings.model import Settings
from mtlsgw.store.commits import CommitCounter, last_commit
from mtlsgw.store.heartbeat import WENT_BACK, note_repair
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store

log = logging.getLogger(__name__)

DECISION, EXECUTION = b'"type":"decision"', b'"execution":'
STAMP_SECONDS = 0.001  # The log's times are rounded down to this.
AT_ONCE = 200  # Executions in one transaction.


class KeyedDecision(msgspec.Struct):
    """The record that allowed a call with an idempotency key, or with `dedupe`."""

    time: str
    identity: str
    execution: LoggedExecution


class Evidence(NamedTuple):
    """What an audit log shows from some record on."""

    acts: list[replay.Act]
    executions: list[KeyedDecision]  # Newest first.
    verified: bool  # If not, some may be missing, and no act lifts a block.
    complete: bool  # It verifies, and none of it was pruned.


def read_evidence(reader: Reader, start: int, key: Ed25519PublicKey | None) -> Evidence:
    """It blocks, so call it before a transaction. `key` is the log's, if that is known."""
    verified = key is not None and replay.verifies(reader, start, key)
    acts = replay.read_acts(reader, start, verified)
    complete = verified and replay.reaches_back(reader, start)
    return Evidence(acts, _read_executions(reader, start), verified, complete)


def _read_executions(reader: Reader, start: int) -> list[KeyedDecision]:
    found = []
    for line in reader.lines(start, END, EXECUTION):
        if EXECUTION in line:
            with suppress(ValueError):
                decision = msgspec.json.decode(line, type=KeyedDecision)
                parse_stamp(decision.time)
                found.append(decision)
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
            for backend in replay.logged_out_of(act):
                broker.forget_login(records, act.decision.identity, backend)


def leavers(records: Transaction) -> list[str]:
    """The names that were forgotten, and blocked ever since. Any home of theirs is an old one."""
    return [
        name
        for name, at in broker.forgotten(records).items()
        if (block := blocks.outright_block(records, name)) and block["at"] <= at + STAMP_SECONDS
    ]


def new_aside() -> str:
    """The name of a folder, in the state folder, for what is set aside now."""
    return f"replaced-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def move(path: str, source: Path, target: Path) -> None:
    for parent in reversed(Path(path).parents):
        (target / parent).mkdir(mode=0o700, exist_ok=True)
    if stat.S_ISDIR((source / path).lstat().st_mode):
        (source / path).chmod(0o700)  # A child can make its home read-only, and so unmovable.
    (source / path).rename(target / path)


def checks(since: str, knows_acts: bool) -> list[str]:
    """What an administrator must do about the changes that no log shows."""
    return [
        "publish the newest CRL with `mtlsgw publish CA_DIR`",
        *(() if knows_acts else [f"repeat each `block` and `forget` since {since}"]),
        *(() if knows_acts else [f"cancel the tokens that were logged out since {since}"]),
        f"repeat each change to secrets and their grants since {since}",
        f"make sure that no client retries a call made since {since}, which may run twice",
    ]


def has_decisions(reader: Reader, shipped: shipping.Chain | None) -> bool:
    """Whether a node's log has a decision beyond what the database has of it. This blocks."""
    return any(DECISION in block for block in reader.blocks(_first_missing(shipped), END))


def _first_missing(shipped: shipping.Chain | None) -> int:
    return shipped.last_seq + 1 if shipped else 0


async def _shipped(runtime: Runtime, store: Store) -> shipping.Chain | None:
    name = runtime.audit.head.chain
    return await store.transact(lambda records: shipping.read_chain(records, name))


async def log_is_ahead(runtime: Runtime) -> bool:
    reader, shipped = Reader(runtime.audit.folder), await _shipped(runtime, runtime.store)
    return await trio.to_thread.run_sync(has_decisions, reader, shipped)


async def repair_fleet(runtime: Runtime, store: Store, reached: float) -> None:
    """For a fleet's node. The database had come at least as far as the time `reached`."""
    await repair(runtime, store, _first_missing(await _shipped(runtime, store)), reached)
    await store.transact(note_repair, lock=WENT_BACK)


async def repair_single(runtime: Runtime, counter: CommitCounter) -> None:
    """For a single gateway, before it serves."""
    last = await runtime.store.transact(last_commit)
    start = last.seq + 1 if last.chain == runtime.audit.head.chain else 0
    await repair(runtime, runtime.store, start, math.inf)
    await runtime.store.transact(counter.mark_repaired)


async def repair(runtime: Runtime, store: Store, start: int, reached: float) -> None:
    """The store lacks the log's records from `start` on, and had come as far as time `reached`."""
    audit, controls, settings = runtime.audit, runtime.controls, runtime.settings
    log.warning("the store has gone back to an earlier state; repairing it from the audit log")
    known = list(runtime.snapshot.trust.blocklist.known)
    acts, executions, _, complete = await trio.to_thread.run_sync(
        read_evidence, Reader(audit.folder), start, audit.public_key
    )

    def put_back_blocks(records: Transaction) -> None:
        blocks.put_back(records, known)
        again = [each.removeprefix("name/") for each in replay.replay_blocks(records, acts)]
        if not (complete and runtime.store.shared):
            steps = checks("the older store was saved", complete)
            steps += [f"check the block on {each}, which is in force again" for each in again]
            _require_checks(steps, records)

    def void(id: str, records: Transaction) -> None:
        controls.table(records, settings).void(id)

    await store.transact(put_back_blocks, lock=blocks.KIND)
    await store.transact(lambda records: replay_removals(records, acts))
    if not runtime.store.shared:  # A fleet's database goes back without the nodes' homes.
        await _set_aside_homes(store, settings.state_dir, acts)
    everything = await store.transact(lambda t: controls.table(t, settings).approvals.all())
    # A later one was made after the restore, once another node had repaired the store.
    stale = [each for each in everything if each.requested <= reached and each.outcome is None]
    for approval in stale:
        await store.transact(partial(void, approval.id), lock=lock_of(approval.subject.identity))
    await _restore_keys(runtime, store, executions)
    audit.event("store_went_back", first_missing=start, approvals=len(stale))


async def _set_aside_homes(store: Store, state_dir: Path, acts: list[replay.Act]) -> None:
    """A snapshot may have brought back, with the store, the homes that a later `forget` removed."""
    forgotten = {act.decision.tool for act in acts if act.decision.method == replay.FORGET}
    aside = state_dir / new_aside()
    for name in sorted(forgotten.intersection(await store.transact(leavers))):
        if not (homes := homes_of(state_dir, name)):
            continue
        check = f"look at the homes of {name}, who was forgotten: they are set aside in {aside}"
        await store.transact(partial(_require_checks, [check]), lock=blocks.KIND)
        for home in homes:
            try:
                move(str(home.relative_to(state_dir)), state_dir, aside)
            except OSError as error:
                check = f"remove {home}, which could not be set aside ({error.strerror})"
                await store.transact(partial(_require_checks, [check]), lock=blocks.KIND)


def _require_checks(steps: list[str], records: Transaction) -> None:
    restored.require_confirmation(records, steps)
    records.changed.add(blocks.KIND)  # `Blocklist` reads it with the blocks.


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
