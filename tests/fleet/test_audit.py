"""Shipping nodes' logs, and reading them back as one."""

import json
import random
import shutil
import subprocess
import time
from contextlib import ExitStack, closing

import pytest

from mtlsgw.audit import format
from mtlsgw.audit.fleet import open_reader
from mtlsgw.audit.format import Totals, parse_stamp
from mtlsgw.audit.query import Filter, Joiner
from mtlsgw.audit.reader import Reader
from mtlsgw.audit.shipping import Shipper
from mtlsgw.audit.verify import verify
from mtlsgw.store.keys import Keys
from pki.errors import UserError
from tests.audit.conftest import clock
from tests.audit.logs import NO, call, entry, lines, open_log
from tests.support.gateway import BIN, eventually

__all__ = ["clock"]
pytestmark = pytest.mark.outside

KEYS = Keys(b"k")


@pytest.fixture
def store(node):
    return node()


@pytest.fixture
def new_log(tmp_path, store, clock):
    def open_one(name, **settings):
        log = opened.enter_context(closing(open_log(tmp_path / name, **settings)))
        log.shipper = Shipper(log, store, KEYS)
        return log

    with ExitStack() as opened:
        yield open_one


async def ship(log, **options):
    await log.sync()
    await log.shipper.ship(**options)
    assert log.shipper.last_error is None and log.unshipped == 0


def stored(store, log):
    reader = open_reader(store, None)
    return list(reader.every_line(reader.chains()[log.head.chain]))


async def fill(logs, clock, seed):
    """Calls that overlap, some that never end, ties in time, and a clock that steps back."""
    dice, open_calls = random.Random(seed), []
    for step in range(900):
        clock.now += dice.choice([0, 0, 0.001, 0.5, 7])
        log, name = dice.choice(logs), dice.choice(["alice", "bob", "carol"])
        if (roll := dice.random()) < 0.45:
            open_calls.append((log, made := entry(name)))
            log.allowed(made)
        elif roll < 0.85 and open_calls:
            log, made = open_calls.pop(dice.randrange(len(open_calls)))
            log.finished(made, dice.choice(["ok", "error"]), 0.01)
        elif roll < 0.95:
            log.refused(entry(name), NO)
        else:
            await ship(log)
        if step == 500:
            clock.now -= 200
            for each in logs:
                await each.maintain()
    for log in logs:
        await ship(log)


def expected(logs, wanted):
    rows = ((log, row) for log in logs for row in Joiner(wanted).rows(lines(log)))
    return {(log.head.chain, row["seq"]): row for log, row in rows}


def by_place(rows):
    found = {(row.pop("chain"), row["seq"]): row for row in map(dict, rows) if row.pop("node")}
    assert len(found) == len(rows)
    return found


@pytest.mark.parametrize("seed", range(3))
async def test_the_fleets_rows_are_its_nodes_rows_in_the_order_of_time(
    new_log, store, clock, seed, monkeypatch
):
    monkeypatch.setattr(format, "BLOCK", 2048)
    monkeypatch.setattr("mtlsgw.audit.fleet.MAX_SCANNED_BLOCKS", 25)
    logs, begun = [new_log(name) for name in "abc"], clock.now
    await fill(logs, clock, seed)
    reader = open_reader(store, None)
    span = {"since": begun + 300.25, "until": begun + 700}
    for wanted in (
        Filter(),
        Filter(identity="bob", outcome="ok"),
        Filter(**span),
        Filter(tool="x"),
    ):
        forward = list(reader.rows(Joiner(wanted), None, False))
        assert by_place(forward) == expected(logs, wanted)
        assert [row["time"] for row in forward] == sorted(row["time"] for row in forward)
        pages = [reader.page(wanted, 37)]
        while pages[-1].cursor:
            pages.append(reader.page(wanted, 37, pages[-1].cursor))
        assert [row for page in pages for row in page.rows] == forward[::-1]
        assert list(reader.rows(Joiner(wanted), 5, False)) == forward[-5:]


async def test_counts_and_the_summary_cover_every_node(new_log, store, clock):
    logs, begun = [new_log(name) for name in "ab"], clock.now
    for n in range(200):
        clock.now += 1.5
        call(logs[n % 2]) if n % 5 else logs[n % 2].refused(entry(), NO)
    for log in logs:
        await ship(log)
    edges = [begun - 50 + 33 * n for n in range(13)]
    rows = expected(logs, Filter(only="calls")).values()

    def count(start, decision):
        within = (r for r in rows if start <= parse_stamp(r["time"]) < start + 33)
        return sum(row["decision"] == decision for row in within)

    reader = open_reader(store, None)
    assert reader.counts(edges) == [
        Totals(count(e, "allowed"), count(e, "refused")) for e in edges[:-1]
    ]
    summary = reader.summary()
    assert (summary.totals, len(summary.nodes)) == (Totals(160, 40), 2)
    assert summary.size == sum(Reader(log.folder).size() for log in logs)


async def test_only_what_is_safe_on_disk_is_shipped(new_log, store):
    log = new_log("a")
    await ship(log)
    call(log)
    await log.shipper.ship()
    assert stored(store, log) == lines(log)[:-2]


async def test_a_database_that_lost_records_gets_them_again(new_log, store, postgres, database):
    log = new_log("a")
    call(log)
    await ship(log)
    postgres.sql("TRUNCATE audit_blocks, audit_chains", database)
    await ship(log)
    assert stored(store, log) == lines(log)


async def test_a_copied_state_is_noticed_and_spoils_nothing(new_log, store, tmp_path):
    log = new_log("a")
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    call(log)
    await ship(log)
    copy = new_log("copy")
    with pytest.raises(UserError, match="copied from another node"):
        await copy.shipper.start()
    for _ in range(3):
        call(copy)
    await copy.sync()
    await copy.shipper.ship()
    assert "copied from another node" in copy.warnings()[0]
    assert stored(store, log) == lines(log)


async def test_a_node_whose_clock_is_fast_prunes_nothing_from_the_store(
    new_log, store, clock, monkeypatch
):
    clock.now = time.time()
    log, retired = new_log("a", keep=30 * 86400), new_log("retired")
    await ship(retired)
    monkeypatch.setattr("mtlsgw.store.records.time", clock)
    for _ in range(2):
        call(log)
        await ship(log)
        clock.now += 40 * 86400
        await log.maintain()
    await ship(log, prune=True)
    assert json.loads(lines(log)[0])["seq"] > 1 and json.loads(stored(store, log)[0])["seq"] == 1
    assert stored(store, retired) == lines(retired)


async def test_nothing_is_pruned_unshipped_and_the_store_is_pruned_too(
    new_log, store, clock, monkeypatch
):
    clock.now = time.time() - 86400  # The store's own clock cannot be set, so stay behind it.
    monkeypatch.setattr("mtlsgw.store.records.time", clock)
    log, retired = new_log("a", keep=100), new_log("retired")
    await ship(retired)
    for _ in range(4):
        call(log)
        clock.now += 80
        await log.maintain()
    assert json.loads(lines(log)[0])["seq"] == 1
    await ship(log)
    await log.maintain()
    await ship(log, prune=True)
    assert json.loads(lines(log)[0])["seq"] > 1
    assert stored(store, log) == lines(log)
    assert verify(stored(store, log), log.public_key).ok
    summary = open_reader(store, None).summary()
    assert [chain.chain for chain in summary.nodes] == [log.head.chain]
    assert summary.size == Reader(log.folder).size()


def test_the_commands_and_the_console_see_the_whole_fleet(fleet):
    nodes = fleet.start(2)
    alice, admin = fleet.everywhere("alice"), fleet.admins()[0]
    follow = [BIN / "mtlsgw", "audit", "show", "-f", "--tool", "echo", "-c", nodes[0].config]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as following:
        try:
            for n in (1, 0, 1):
                alice[n].call("echo")
                assert f"node=node{n}" in next(line for line in following.stdout if " ok " in line)
        finally:
            following.kill()
    shown = nodes[0].run("audit", "show", "--json", "--tool", "echo").stdout
    rows = [json.loads(line) for line in shown.splitlines()]
    assert [(row["node"], row["outcome"]) for row in rows] == [
        (f"node{n}", "ok") for n in (1, 0, 1)
    ]
    served = admin.http.get("/api/v1/audit?tool=echo").json()["rows"]
    assert {row.pop("integrity") for row in served} <= {"verified", "unsigned"}
    assert served == rows[::-1]
    steps = admin.http.get("/api/v1/audit/counts?span=1h").json()["steps"]
    assert sum(step["allowed"] for step in steps) >= 3
    page = admin.http.get("/console/audit")
    assert page.status_code == 200 and "node0" in page.text and "node1" in page.text


def test_verify_trusts_nothing_in_the_database(fleet):
    first, second = fleet.start(2)
    for client in fleet.everywhere("alice"):
        client.call("echo")
    second.stop()
    head = eventually(lambda: second.log.rpartition("audit head ")[2].split()[0])
    chain = head.partition(":")[0]

    def verified(*options):
        done = first.run("audit", "verify", *options)
        return done.returncode, done.stderr

    def sql(statement):
        return fleet.postgres.sql(statement, fleet.database, [chain])

    assert verified("--head", head) == (0, "")
    rewritten = "convert_to(replace(convert_from(lines, 'UTF8'), 'alice', 'alicf'), 'UTF8')"
    sql(f"UPDATE audit_blocks SET lines = {rewritten} WHERE chain = %s")
    code, said = verified()
    assert code == 1 and "node1" in said and "does not match its hash" in said

    (state,) = sql("SELECT state FROM audit_chains WHERE chain = %s")[0]
    at = state.index(b"\xa3key") + 8
    other_key = state[:at] + bytes([state[at] ^ 1]) + state[at + 1 :]
    sql(f"UPDATE audit_chains SET state = '\\x{other_key.hex()}' WHERE chain = %s")
    assert "no node of this fleet" in verified()[1]

    sql("DELETE FROM audit_chains WHERE chain = %s")
    assert f"all of chain {chain}" in verified("--head", head)[1]
