"""Searching the log, checked against plainly reading all of it."""

import random
import threading
from itertools import islice, pairwise

import pytest

from mtlsgw.audit import format, query, reader
from mtlsgw.audit.format import position_of, stamp
from mtlsgw.audit.query import Filter, Joiner, page_of
from mtlsgw.audit.reader import Reader, followed_rows, present_lines, start_of_last
from mtlsgw.audit.verify import verify
from mtlsgw.settings.model import Audit
from tests.audit.logs import NO, call, entry, events, lines, records, verified

WINDOW = 12
NAMES = ["alice", "alicia", 'zoë "z"']


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    for module in (query, reader, reader):
        monkeypatch.setattr(module, "WINDOW", WINDOW)
    monkeypatch.setattr(query, "MAX_DECODED", 40)
    monkeypatch.setattr(query, "MAX_SCANNED", 100)
    monkeypatch.setattr(format, "BLOCK", 1000)
    monkeypatch.setattr(reader, "POLL", 0)


@pytest.fixture
async def busy(log, clock):
    """Overlapping calls over several files, a second apart."""
    chance, running = random.Random(1), []
    log.settings = Audit(rotate=30_000)
    for step in range(300):
        clock.now += 1
        # Values that look like the log's own fields must fool no shortcut.
        values = {"identity": "alice", "type": "checkpoint", "decision": "refused"}
        made = entry(chance.choice(NAMES), chance.choice("ab"), values=values)
        if chance.random() < 0.2:
            log.refused(made, NO)
        else:
            log.allowed(made)
            running.append(made)
        if len(running) > 4:
            log.finished(running.pop(chance.randrange(5)), chance.choice(["ok", "error"]), 1)
        if step % 40 == 0:
            log.event("reload")
            await log.maintain()
    return log


def plainly(log):
    shown = {}
    for record in records(log):
        del record["hash"]
        if record["type"] == "result" and record["seq"] - record["of"] <= WINDOW:
            shown[record["of"]] |= {name: record[name] for name in ("outcome", "duration_ms")}
        elif record["type"] == "result":
            shown[record["seq"]] = record | {"decision": "allowed"}
        elif record["type"] != "checkpoint":
            shown[record["seq"]] = record
    return list(shown.values())


def searches(now):
    early, late = now - 200, now - 90
    return [
        (Filter(), lambda row: True),
        (Filter(identity="alice"), lambda row: row.get("identity") == "alice"),
        (Filter(identity="ali*"), lambda row: row.get("identity") in NAMES[:2]),
        (Filter(identity=NAMES[2]), lambda row: row.get("identity") == NAMES[2]),
        (Filter(identity="nobody"), lambda row: False),
        (Filter(decision="refused"), lambda row: row.get("decision") == "refused"),
        (Filter(reason="tool_not_allowed"), lambda row: "reason" in row),
        (
            Filter(tool="a", outcome="ok"),
            lambda r: (r.get("tool"), r.get("outcome")) == ("a", "ok"),
        ),
        (Filter(only="events"), lambda row: "event" in row),
        (Filter(only="calls"), lambda row: "event" not in row),
        (Filter(since=early, until=late), lambda row: stamp(early) <= row["time"] < stamp(late)),
        (Filter(since=0, until=now + 9), lambda row: True),
        (Filter(since=now + 9), lambda row: False),
        (Filter(until=1), lambda row: False),
    ]


def paged(page, limit):
    found, cursor = [], None
    while True:
        result = page(limit, cursor)
        assert len(result.rows) <= limit
        found += result.rows
        if (cursor := result.cursor) is None:
            return found[::-1]


async def test_every_way_of_reading_gives_the_same_rows(busy, clock):
    log, everything = Reader(busy.folder), plainly(busy)
    assert log.summary().files > 3 and any(row["type"] == "result" for row in everything)
    for wanted, fits in searches(clock.now):
        expected = list(filter(fits, everything))
        assert list(Joiner(wanted).rows(lines(busy))) == expected
        assert list(Joiner(wanted).rows(present_lines(log, wanted))) == expected
        for limit in (7, 1000):
            assert paged(lambda *a, w=wanted: log.page(w, *a), limit) == expected
        last = present_lines(log, wanted, start_of_last(log, wanted, 20))
        assert list(Joiner(wanted).rows(last)) == expected[-20:]


async def test_pages_come_from_any_lines_and_their_work_is_bounded(busy):
    newest_first = lines(busy)[::-1]
    assert page_of(newest_first, Filter(), 5).rows == plainly(busy)[:-6:-1]
    for wanted in (Filter(identity="nobody"), Filter(outcome="replayed")):
        page = Reader(busy.folder).page(wanted)
        assert page.rows == [] and page.cursor > busy.head.seq - 110


async def test_counts_over_time_are_exact(busy, clock):
    edges = [clock.now + offset for offset in range(-330, 30, 7)]

    def count(decision, start, stop):
        return sum(stamp(start) <= r["time"] < stamp(stop) for r in by_decision[decision])

    decisions = records(busy, "decision")
    by_decision = {d: [r for r in decisions if r["decision"] == d] for d in ("allowed", "refused")}
    assert [(each.allowed, each.refused) for each in Reader(busy.folder).counts(edges)] == [
        (count("allowed", *span), count("refused", *span)) for span in pairwise(edges)
    ]


async def test_the_summary_agrees_with_the_verifier(busy):
    summary, report = Reader(busy.folder).summary(), verified(busy)
    assert (summary.first.seq, summary.last.seq) == (1, report.last)
    assert str(summary.signed) == report.head and not summary.closed
    assert summary.totals.allowed + summary.totals.refused == 300


async def test_times_stay_true_and_findable_when_the_clock_steps_back(log, clock):
    start = clock.now
    clock.now += 10**6
    await log.maintain()
    call(log, "future")
    clock.now = start + 1
    await log.maintain()
    call(log, "present")
    assert events(log) == ["clock_stepped_back"] and verified(log).ok
    for name, since in (("present", start), ("future", start + 10**6)):
        page = Reader(log.folder).page(Filter(since=since, until=since + 5, only="calls"))
        assert [row["identity"] for row in page.rows] == [name]


async def test_following_from_a_thread_misses_nothing_across_rotations(log):
    log.settings, shipped, done = Audit(rotate=2000), [], threading.Event()

    def ship():
        while True:
            finished = done.is_set()
            start = position_of(shipped[-1]).seq + 1 if shipped else 1
            more = list(islice(Reader(log.folder).lines(start), 7))
            shipped.extend(more)
            if finished and not more:
                return

    thread = threading.Thread(target=ship)
    thread.start()
    for _ in range(100):
        call(log)
        await log.maintain(1)
    done.set()
    thread.join()
    assert shipped == lines(log) and verify(shipped, log.public_key).ok


def test_following_shows_a_slow_call_at_once_and_its_result_later(log):
    following = followed_rows(Reader(log.folder), Joiner(Filter()))

    def poll():
        return [(row["tool"], row.get("outcome")) for row in iter(following.__next__, None)]

    call(log, tool="quick")
    log.allowed(slow := entry(tool="slow"))
    assert poll() + poll() == [("quick", "ok"), ("slow", None)]
    log.finished(slow, "error", 9)
    assert poll() + poll() == [("slow", "error")]
