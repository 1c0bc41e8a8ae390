"""Full disks, crashes, and other programs that change the files."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mtlsgw.audit import appender, writer
from mtlsgw.protocol.refusals import Reason, Refused
from pki.errors import UserError
from tests.audit.logs import NO, call, entry, events, lines, open_log, records, verified

ROOT = Path(__file__).parents[2]


def fail(*_):
    raise OSError(errno.EIO, "Input/output error")


def assert_refuses(log):
    with pytest.raises(Refused) as refusal:
        log.allowed(entry())
    assert refusal.value.reason is Reason.AUDIT_UNAVAILABLE and not log.healthy


@pytest.mark.parametrize("room", [0, 1, 200])
async def test_a_full_disk_refuses_calls_until_there_is_room(log, disk, room):
    running = entry()
    log.allowed(running)
    before = (log.folder / "audit.jsonl").read_bytes()
    disk.room = room
    assert_refuses(log)
    log.finished(running, "ok", 1)
    log.refused(entry(), NO)
    await log.maintain()
    assert (log.folder / "audit.jsonl").read_bytes() == before
    disk.room = 10**6
    await log.maintain()
    assert log.healthy and verified(log).ok
    assert "happened" in records(log, "result")[0]
    assert records(log, "decision")[-1]["count"] == 1 and events(log) == ["audit_resumed"]


def test_what_memory_cannot_hold_is_counted(log, disk, monkeypatch):
    monkeypatch.setattr(writer, "MAX_BACKLOG_BYTES", 500)
    disk.room = 0
    for _ in range(50):
        log.event("reload")
    disk.room = 10**6
    call(log)
    lost = next(record for record in records(log, "event") if record["event"] == "records_lost")
    assert lost["records"] + events(log).count("reload") == 50
    assert "never written" in verified(log).notes[0].text


def fill_a_real_disk(folder):
    import trio

    log = open_log(folder / "state", rotate=20_000)
    with (folder / "ballast").open("wb", buffering=0) as ballast:
        ballast.write(bytes(log.free_bytes()))
    assert log.free_bytes() == 0 and "is full" in log.warnings()[0]
    allowed = 0
    with pytest.raises(Refused):
        while True:
            call(log)
            allowed += 1
    trio.run(log.maintain)
    assert len(records(log, "decision")) == allowed > 500 and len(list(log.folder.iterdir())) == 1
    log.allowed(urgent := entry(), urgent=True)
    log.finished(urgent, "ok", 1, urgent=True)
    assert records(log, "result")[-1]["request"] == urgent.id
    assert_refuses(log)
    assert verified(log).ok and not verified(log).notes
    log.close()
    log = open_log(folder / "state", rotate=20_000)
    for _ in range(20):  # The last block may have room for a few.
        log.event("start")
    assert_refuses(log)
    (folder / "ballast").unlink()
    trio.run(log.maintain)
    assert log.healthy and call(log).seq and verified(log).ok
    assert events(log).count("start") == 20


def test_a_real_disk_fills_and_empties(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*mount, tmp_path, "true"]).returncode:
        pytest.skip("needs user namespaces")
    code = f"from tests.audit.test_failures import *; fill_a_real_disk(Path({str(tmp_path)!r}))"
    subprocess.run([*mount, tmp_path, sys.executable, "-c", code], cwd=ROOT, check=True)


async def test_a_disk_that_cannot_sync_refuses_calls(log, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(Refused):
            await log.sync()
        await log.maintain()
        assert_refuses(log)
    await log.maintain()
    call(log)
    assert log.healthy and verified(log).ok


WRITE_UNTIL_KILLED = """
import sys, pathlib, trio
from tests.audit.logs import call, open_log
log = open_log(pathlib.Path(sys.argv[1]), rotate=50_000)
while True:
    for _ in range(20):
        print(call(log, values={"text": "x" * 5000}).id, flush=True)
    trio.run(log.maintain, 1)
"""


def test_after_kill_9_every_allowed_call_is_there(tmp_path):
    told = set()
    for calls in (5, 40, 130):
        command = [sys.executable, "-c", WRITE_UNTIL_KILLED, tmp_path]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
            told |= {child.stdout.readline().strip() for _ in range(calls)}
            child.kill()
            told |= set(child.stdout.read().split())
    log = open_log(tmp_path)
    log.close()
    decisions = records(log, "decision")
    assert told <= {record["request"] for record in decisions}
    assert verified(log).ok and events(log).count("audit_recovered") == 3
    assert records(log)[-1]["totals"]["allowed"] == len(decisions)


def crashed_copy(log, tmp_path):
    shutil.copytree(log.folder.parent, tmp_path / "copy")
    return tmp_path / "copy", tmp_path / "copy" / "audit" / "audit.jsonl"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:-100],
        lambda data: data + bytes(70_000),
        lambda data: data[:-900] + bytes(300) + data[-600:],
    ],
    ids=["no newline", "torn", "zeros", "hole"],
)
def test_after_a_power_cut_no_byte_is_dropped(log, tmp_path, damage):
    for _ in range(5):
        call(log)
    state, path = crashed_copy(log, tmp_path)
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    reopened = open_log(state)
    (event,) = records(reopened, "event")
    kept = b"".join(line + b"\n" for line in lines(reopened)[:-1])
    assert kept + (path.parent / event["set_aside"]).read_bytes() == damaged
    reopened.close()
    report = verified(reopened)
    assert report.ok and report.closed and event["set_aside"] in report.notes[0].text


def test_a_crash_between_the_renames_of_a_rotation(log, tmp_path):
    call(log)
    state, path = crashed_copy(log, tmp_path)
    path.rename(path.with_name("audit-000000000000001.jsonl"))
    reopened = open_log(state)
    reopened.close()
    assert verified(reopened).ok and len(records(reopened, "decision")) == 1


def test_a_clean_restart_records_no_recovery(log):
    call(log)
    log.close()
    reopened = open_log(log.folder.parent)
    call(reopened)
    reopened.close()
    assert events(log) == [] and verified(log).ok and reopened.head.chain == log.head.chain


def test_a_lost_or_foreign_key_is_named_and_the_log_left_alone(log, tmp_path):
    log.close()
    before, key = lines(log), log.folder.parent / "keys" / "audit.key"
    key.unlink()
    with pytest.raises(UserError, match="is missing"):
        open_log(log.folder.parent)
    open_log(tmp_path / "other").close()
    shutil.copy(tmp_path / "other" / "keys" / "audit.key", key)
    with pytest.raises(UserError, match="cannot be continued"):
        open_log(log.folder.parent)
    assert lines(log) == before


def test_a_newer_format_is_left_alone(log):
    log.close()
    path = log.folder / "audit.jsonl"
    newer = path.read_bytes().replace(b'"format":1', b'"format":2')
    path.write_bytes(newer)
    with pytest.raises(UserError, match="upgrade"):
        open_log(log.folder.parent)
    assert path.read_bytes() == newer and "upgrade" in verified(log).problems[0].text


@pytest.mark.parametrize(
    "meddle",
    [Path.unlink, lambda path: path.write_bytes(b""), lambda p: p.rename(p.with_suffix(".1"))],
    ids=["removed", "emptied", "moved"],
)
async def test_when_the_file_is_taken_away_the_log_goes_on_and_shows_the_gap(log, meddle):
    call(log)
    meddle(log.folder / "audit.jsonl")
    await log.maintain(1)
    made = call(log)
    assert records(log)[-1]["request"] == made.id and "audit_file_changed" in events(log)
    assert [problem.seq for problem in verified(log).problems] == [1]


async def test_without_its_folder_the_log_refuses(log):
    shutil.rmtree(log.folder)
    await log.maintain()
    assert_refuses(log)


async def test_pruning_makes_room_on_a_full_disk(tmp_path, clock, disk, monkeypatch):
    log = open_log(tmp_path, rotate=100, keep=100)
    call(log)
    await log.maintain()
    call(log)
    clock.now += 200
    disk.room = 0
    with monkeypatch.context() as patch:
        patch.setattr(appender, "replace_file", fail)
        await log.maintain()
    assert [path.name for path in log.folder.iterdir()] == ["audit.jsonl"]
    disk.room = 10**6
    log.close()
    assert verified(log).ok and "audit_pruned" in events(log)
