"""Verifying every node's chain in the database, in the background."""

import pytest

from mtlsgw.audit import background, fleet, format, shipping
from mtlsgw.audit.background import BackgroundVerifier
from mtlsgw.audit.verify import verify
from mtlsgw.store.heartbeat import note_repair
from tests.audit.conftest import clock
from tests.audit.logs import call
from tests.audit.test_background import DAY, settled
from tests.fleet.test_audit import KEYS, new_log, ship, store

__all__ = ["clock", "new_log", "store"]
pytestmark = pytest.mark.outside

OF_CHAIN = "chain = ? AND first_seq <= {0} AND last_seq >= {0}"
DAMAGE = {
    "a block changed": "UPDATE audit_blocks SET lines = overlay(lines PLACING 'x' FROM 120) WHERE "
    + OF_CHAIN.format(50),
    "the first block": f"DELETE FROM audit_blocks WHERE {OF_CHAIN.format(1)}",
    "a block where parts meet": f"DELETE FROM audit_blocks WHERE {OF_CHAIN.format(60)}",
    "whole parts": "DELETE FROM audit_blocks WHERE chain = ? AND last_seq BETWEEN 25 AND 95",
    "the end": "DELETE FROM audit_blocks WHERE chain = ? AND last_seq > 100",
    "the chain": "DELETE FROM audit_chains WHERE chain = ?",
    **{
        column: f"UPDATE audit_blocks SET {column} = {value} WHERE {OF_CHAIN.format(50)}"
        for column, value in (
            ("first_time", "'2001-01-01T00:00:00.000Z'"),
            ("last_time", "'2001-01-01T00:00:00.000Z'"),
            ("first_seq", "first_seq - 1"),
            ("allowed", "allowed + 1"),
            ("refused", "refused + 1"),
        )
    },
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for module, name, value in ((fleet, "PART_RECORDS", 30), (fleet, "MAX_UNSIGNED", 11)):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(format, "BLOCK", 1024)


async def write(log, rounds, clock=None):
    for _ in range(rounds):
        for _ in range(5):
            call(log)
        await log.maintain(10)
        await ship(log)
        if clock:
            clock.now += DAY


@pytest.mark.parametrize("how", DAMAGE)
async def test_damage_to_another_nodes_chain_is_found_and_reaches_every_node(new_log, store, how):
    here, there = new_log("here"), new_log("there")
    await write(there, 12)
    verifier, other = (BackgroundVerifier(log, store, KEYS) for log in (here, there))
    assert await settled(verifier) == "intact"
    store.transact_here(lambda records: records.execute(DAMAGE[how], [there.head.chain]))
    assert await settled(verifier) == "damaged"
    assert {(each.place, each.chain) for each in verifier.damage} == {("store", there.head.chain)}
    if how != "the chain":  # For that, the command needs a head.
        reports = fleet.verify_fleet(fleet.FleetReader(store), KEYS, [], lambda *a: verify(*a[:3]))
        assert not all(report.ok for _, report in reports)
    await other.refresh()
    assert other.state == "damaged"
    await other.accept("root")
    assert await settled(verifier) == "accepted"


async def test_pruning_a_chains_beginning_or_a_retired_chain_is_no_damage(new_log, store, clock):
    clock.now -= 12 * DAY
    here, retired = new_log("here", keep=5 * DAY, rotate=2048), new_log("retired")
    verifier = BackgroundVerifier(here, store, KEYS)
    await write(retired, 1)
    assert await settled(verifier) == "intact"
    await write(here, 12, clock)
    await here.maintain()
    await ship(here, prune=True)
    (left,) = fleet.FleetReader(store).chains().values()
    assert left.first > 1
    assert await settled(verifier) == "intact"
    assert await settled(BackgroundVerifier(here, store, KEYS)) == "intact"


def go_back(store, log, seq):
    """As in a database restored to when that chain had reached about `seq`, and had no heads."""

    def change(records):
        name, chain = log.head.chain, log.shipper._new_chain()
        old = "SELECT lines FROM audit_blocks WHERE chain = ? AND last_seq <= ? ORDER BY last_seq"
        blocks = records.execute(old, [name, seq])
        records.execute("DELETE FROM records WHERE kind LIKE ?", ["audit-%"])
        for table in ("audit_blocks", "audit_chains"):
            records.execute(f"DELETE FROM {table} WHERE chain = ?", [name])
        for (block,) in blocks:
            shipping._append(records, chain, *next(shipping.by_minute(block.split(b"\n"))))
            shipping.save_chain(records, chain)

    store.transact_here(change)


@pytest.mark.parametrize("left", [0, 40])
@pytest.mark.parametrize("restarted", [False, True])
async def test_a_loss_shows_though_the_store_lost_its_heads_too(new_log, store, left, restarted):
    here, retired = new_log("here"), new_log("retired")
    await write(retired, 8)
    verifier = BackgroundVerifier(here, store, KEYS)
    assert await settled(verifier) == "intact"
    go_back(store, retired, left)
    verifier = BackgroundVerifier(here, store, KEYS) if restarted else verifier
    assert await settled(verifier) == "damaged"
    assert await settled(BackgroundVerifier(new_log("new"), store, KEYS)) == "damaged"
    await ship(retired)  # Its node comes back.
    assert await settled(verifier) == "intact"


@pytest.mark.parametrize("comes_back", [True, False])
async def test_after_a_repair_a_loss_is_awaited_for_a_while(
    new_log, store, monkeypatch, caplog, comes_back
):
    here, there = new_log("here"), new_log("there")
    await write(there, 8)
    verifier = BackgroundVerifier(here, store, KEYS)
    assert await settled(verifier) == "intact"
    go_back(store, there, 40)
    store.transact_here(note_repair)
    for _ in range(3):
        await verifier.verify()
        assert verifier.state == "verifying" and "damaged" not in caplog.text
    if comes_back:
        await ship(there)
    else:
        monkeypatch.setattr(background, "RESHIP_SECONDS", 0)
    assert await settled(verifier) == ("intact" if comes_back else "damaged")


@pytest.mark.parametrize("changed", ["end", "totals"])
async def test_a_chains_own_row_cannot_hide_records(new_log, store, changed):
    here, there = new_log("here"), new_log("there")
    await write(there, 1)
    early = fleet.FleetReader(store).chains()[there.head.chain]
    await write(there, 7)
    verifier = BackgroundVerifier(here, store, KEYS)
    assert await settled(verifier) == "intact"
    chain = fleet.FleetReader(store).chains()[there.head.chain]
    chain.totals = early.totals
    store.transact_here(lambda r: shipping.save_chain(r, early if changed == "end" else chain))
    assert await settled(verifier) == "damaged"
