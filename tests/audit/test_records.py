"""What is written, and what is kept out."""

import json
import logging
import os
import stat
from pathlib import Path

import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtlsgw.audit.format import Head, stamp
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Config
from mtlsgw.settings.units import Duration
from pki.errors import UserError
from pki.grant import Access
from tests.audit.logs import NO, call, entry, lines, open_log, records, verified


def test_a_decision_is_in_the_file_when_allowed_returns(log, clock):
    log.config_digest = "c0ffee"
    made = entry(access=Access.WRITE, arguments={"q": "hunter2"}, approval="a1")
    log.allowed(made)
    record = records(log)[-1]
    assert len(record.pop("hash")) == 64 and len(record.pop("digest")) == 32
    assert record == {
        "seq": 2,
        "time": stamp(clock.now),
        "type": "decision",
        "request": made.id,
        "identity": "alice",
        "serial": "0a",
        "agent": "bot",
        "address": "127.0.0.1",
        "method": "tools/call",
        "tool": "search",
        "backend": "demo",
        "class": "write",
        "decision": "allowed",
        "approval": "a1",
        "arguments": ["q"],
        "config": "c0ffee",
    }


def test_a_result_points_to_its_decision(log):
    made = entry()
    log.allowed(made)
    log.finished(made, "failed", 1.5, Reason.OUTCOME_UNKNOWN)
    wanted = {"of": 2, "request": made.id, "duration_ms": 1500, "reason": "outcome_unknown"}
    assert records(log)[-1].items() >= wanted.items()


def test_the_digest_follows_the_value_and_the_key(log):
    for arguments in ({"a": 1, "b": 2**70}, {"b": 2**70, "a": 1}, {"a": 1, "b": 2**70 + 1}):
        call(log, arguments=arguments)
    log.close()
    other = type(log)(log.folder.parent, log.settings, b"another key")
    call(other, arguments={"a": 1, "b": 2**70})
    other.close()
    one, reordered, changed, rekeyed = (r["digest"] for r in records(log, "decision"))
    assert one == reordered and len({one, changed, rekeyed}) == 3


def test_a_refusal_of_arguments_does_not_quote_them(log):
    refusal = Refused(Reason.INVALID_ARGUMENTS, "'hunter2' is too short")
    log.refused(entry(arguments={"password": "hunter2"}), refusal)
    assert records(log)[-1]["reason"] == "invalid_arguments"
    assert b"hunter2" not in lines(log)[-1]


@pytest.mark.parametrize("character", ["x", "\x01", "😀"])
def test_a_callers_strings_are_capped(log, character):
    huge = character * 100_000
    many = {f"{n}{huge}": [huge] for n in range(100)}
    made = entry(tool=huge, arguments=many, values=many, approval=huge)
    made.method = huge
    log.refused(made, Refused(Reason.BAD_PARAMS, huge, detail=huge))
    assert len(lines(log)[-1]) < 2560
    log.allowed(made)
    assert len(lines(log)[-1]) < 6 * (16_384 + 32 * 128)  # Values and names, at their widest.
    assert records(log)[-1]["tool"].endswith("(100000 characters)")


def test_extra_is_uncapped_used_once_and_overrides_nothing(log):
    call(log, extra={"signature": "s" * 20_000, "identity": "bob", "seq": 1})
    decision, result = records(log)[1:]
    assert len(decision["signature"]) == 20_000 and "signature" not in result
    assert (decision["identity"], decision["extra_identity"], decision["seq"]) == (
        "alice",
        "bob",
        2,
    )
    assert verified(log).ok


def test_an_event_takes_any_fields(log):
    log.event("block", name="bob", path=Path("/a\udc80"), type="x", after=Duration(3))
    wanted = {"type": "event", "event": "block", "name": "bob", "path": "/a\\udc80"}
    assert records(log)[-1].items() >= wanted.items()


json_values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck))
@given(text=st.text(), values=st.dictionaries(st.text(), json_values, max_size=3))
def test_whatever_is_sent_makes_one_line_of_json(log, text, values):
    before = len(lines(log))
    log.allowed(entry(tool=text, arguments=values, values=values))
    assert [json.loads(line)["tool"] for line in lines(log)[before:]] == [text]
    assert verified(log).ok


@pytest.mark.parametrize("name", ["mallory", None])
async def test_a_flood_of_refusals_becomes_one_counted_record(log, clock, name):
    for _ in range(500):
        log.refused(entry(name), NO)
    log.refused(entry(name), Refused(Reason.RATE_LIMITED, "Slow down."))
    log.refused(entry("alice"), NO)
    await log.maintain()
    *single, alices, counted = records(log, "decision")
    assert (len(single), alices["identity"], counted.get("identity")) == (10, "alice", name)
    assert counted["count"] == 491
    assert counted["reasons"] == {"tool_not_allowed": 490, "rate_limited": 1}
    assert records(log)[-1]["totals"] == {"allowed": 0, "refused": 502}
    clock.now += 1
    log.refused(entry(name), NO)
    assert "request" in records(log)[-1]


def test_a_second_writer_is_refused(log):
    with pytest.raises(UserError, match="another gateway"):
        open_log(log.folder.parent)
    log.close()
    open_log(log.folder.parent).close()


def test_a_closed_log_refuses(log):
    log.close()
    with pytest.raises(Refused):
        log.allowed(entry())
    log.event("late")
    assert records(log)[-1]["closed"]


def test_configurations_are_archived_and_all_is_private(log):
    config = Config(Path("/gateway.yaml"), b"name: prod\r\n", None)
    log.archive_config(config)
    assert (log.folder / "configs" / f"{config.digest}.yaml").read_bytes() == config.source
    modes = {stat.S_IMODE(path.stat().st_mode) for path in log.folder.parent.rglob("*")}
    assert modes == {0o600, 0o700}


async def test_running_syncs_within_a_second_and_logs_heads(
    log, autojump_clock, monkeypatch, caplog
):
    async def on_the_loop(function, *arguments):  # A thread would let the virtual clock race on.
        return function(*arguments)

    caplog.set_level(logging.INFO)
    synced = []
    monkeypatch.setattr(trio.to_thread, "run_sync", on_the_loop)
    monkeypatch.setattr(os, "fsync", synced.append)
    async with trio.open_nursery() as tasks:
        tasks.start_soon(log.run)
        await trio.sleep(10.1)
        synced.clear()
        call(log)
        await trio.sleep(0.9)
        assert len(synced) == 1
        await trio.sleep(60)
        tasks.cancel_scope.cancel()
    head = Head.parse(caplog.messages[-1])
    assert head == log.head and verified(log, head).signed_through == head.seq == 4


async def test_one_sync_serves_all_who_wait(log, monkeypatch):
    await log.sync()
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    async with trio.open_nursery() as tasks:
        for _ in range(20):
            call(log)
            tasks.start_soon(log.sync)
    assert len(synced) == 1
