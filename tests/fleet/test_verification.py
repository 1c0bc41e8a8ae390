"""Verifying every node's chain in the database, in the background."""

import pytest

from mtlsgw.audit import fleet, format
from mtlsgw.audit.background import BackgroundVerifier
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
    await other.refresh()
    assert other.state == "damaged"
    await other.accept("root")
    assert await settled(verifier) == ("intact" if how == "the chain" else "accepted")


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
