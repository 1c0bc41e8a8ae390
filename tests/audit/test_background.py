"""Verifying the whole log in the background, and single records when they are shown."""

import os
import random
import shutil
from contextlib import closing

import pytest
import trio

from mtlsgw.audit import chains, format
from mtlsgw.audit.background import BackgroundVerifier
from mtlsgw.audit.chains import DiskCopy, check_lines
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store
from tests.audit.logs import call, events, lines, open_log, records, verified

DAY = 86400


@pytest.fixture
def store(tmp_path):
    with closing(Store.open(tmp_path)) as store:
        yield store


def verifier_of(log, store):
    return BackgroundVerifier(log, store, Keys(b"k" * 64))


async def fill(log, files=4, clock=None):
    log.settings = type(log.settings)(rotate=2048, keep=log.settings.keep)
    for _ in range(files):
        for _ in range(5):
            call(log)
        await log.maintain(10)
        if clock:
            clock.now += DAY
    return list(format.rotated_files(log.folder).values())


async def settled(verifier):
    """Its state after running until it has one."""
    async with trio.open_nursery() as tasks:
        since = verifier.verified
        tasks.start_soon(verifier.run)
        with trio.fail_after(30):
            while verifier.verified == since or verifier.state == "verifying":
                await trio.sleep(0.01)
        await verifier._settled.wait()
        tasks.cancel_scope.cancel()
    return verifier.state


def forge(path, old=b"alice", new=b"mally"):
    """Change a record in place, and hide that as far as a program can."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(file.read().index(old))
        file.write(new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def prepend(path):
    record = path.read_bytes().splitlines(keepends=True)[1].replace(b'"seq":2', b'"seq":1')
    path.write_bytes(record + path.read_bytes())


def nest_deeply(path):
    """In an event and a checkpoint whose hashes are right."""
    first, *rest = path.read_bytes().splitlines()
    content, seq = [first], format.position_of(first).seq
    for kind in (b"event", b"checkpoint"):
        seq += 1
        start = b'{"seq":%d,"time":"%b","type":"%b"' % (seq, format.stamp(0).encode(), kind)
        start += b',"x":' + b"[" * 10**5 + b"]" * 10**5
        digest = format.chain_hash(format.hash_of(content[-1]), start)
        content.append(b'%b%b%b"}' % (start, format.HASH_FIELD, digest))
    path.write_bytes(b"\n".join([*content, *rest[2:], b""]))


DAMAGE = {
    "nested deeply": (lambda files: nest_deeply(files[1]), "was rewritten"),
    "changed": (lambda files: forge(files[1]), "does not match its hash"),
    "oldest removed": (lambda files: files[0].unlink(), "record 1 is missing"),
    "middle removed": (lambda files: files[2].unlink(), "is missing, as are all up to"),
    "emptied": (lambda files: files[1].write_bytes(b""), "is missing"),
    "overwritten": (lambda files: files[1].write_bytes(b"junk\n"), "is missing"),
    "record put first": (lambda files: prepend(files[0]), "should be a checkpoint"),
    "all removed": (lambda files: [each.unlink() for each in files], "record 1 is missing"),
}


@pytest.mark.parametrize("how", DAMAGE)
async def test_damage_to_an_old_file_is_found_after_a_clean_pass(log, store, how):
    files, verifier = await fill(log), verifier_of(log, store)
    assert await settled(verifier) == "intact"
    damage, words = DAMAGE[how]
    damage(files)
    assert await settled(verifier) == "damaged"
    assert words in str(verifier.damage[0])


async def test_the_log_is_not_intact_while_a_routine_pass_looks_into_a_change(log, store):
    files, verifier = await fill(log), verifier_of(log, store)
    assert await settled(verifier) == "intact"
    files[0].unlink()
    states, disk_copy = [], verifier.disk_copy
    verifier.disk_copy = lambda: states.append(verifier.state) or disk_copy()
    await verifier.verify()
    assert states == ["verifying"]


async def test_a_file_that_is_rotated_and_removed_between_two_looks_is_noticed(log, store):
    verifier = verifier_of(log, store)
    assert await settled(verifier) == "intact"
    (finished,) = await fill(log, 1)
    finished.unlink()
    await verifier._look()
    assert verifier.state == "verifying"
    assert await settled(verifier) == "damaged"


async def test_damage_outlasts_a_repair_and_a_restart_until_it_is_accepted(log, store):
    files = await fill(log)
    forge(files[0])
    assert await settled(verifier_of(log, store)) == "damaged"
    forge(files[0], b"mally", b"alice")
    verifier = verifier_of(log, store)
    assert await settled(verifier) == "damaged"
    assert events(log).count("audit_damaged") == 1
    assert len(await verifier.accept("root")) == 1
    assert await settled(verifier) == "intact"
    forge(files[0])
    assert await settled(verifier) == "damaged"  # The same damage again is not the accepted one.


async def test_accepted_damage_is_not_intact_and_hides_no_other(log, store):
    files, verifier = await fill(log), verifier_of(log, store)
    forge(files[0])
    await settled(verifier)
    await verifier.accept("root")
    verifier = verifier_of(log, store)
    assert await settled(verifier) == "accepted"
    forge(files[2])
    assert await settled(verifier) == "damaged"
    assert [each.accepted_by for each in verifier.damage] == [None, "root"]


async def test_pruning_is_no_damage_but_removing_the_next_file_is(tmp_path, store, clock):
    with closing(open_log(tmp_path / "state", keep=2.5 * DAY)) as log:
        files, verifier = await fill(log, clock=clock), verifier_of(log, store)
        assert await settled(verifier) == "intact"
        await log.maintain()
        assert not files[0].exists()
        assert await settled(verifier) == "intact"
        next(each for each in files if each.exists()).unlink()
        assert await settled(verifier) == "damaged"


@pytest.mark.parametrize("lost", ["its end", "all of it"])
async def test_what_is_removed_while_the_gateway_is_stopped_is_missed(tmp_path, store, clock, lost):
    with closing(open_log(tmp_path / "state")) as log:
        files = await fill(log)
        assert await settled(verifier_of(log, store)) == "intact"
    if lost == "its end":
        for path in (files[-1], log.folder / format.CURRENT):
            path.unlink()
    else:
        shutil.rmtree(log.folder)
    with closing(open_log(tmp_path / "state")) as log:
        await log.maintain()
        verifier = verifier_of(log, store)
        assert await settled(verifier) == "damaged"
        await verifier.accept("root")
        await fill(log, 6)  # Other records now have the lost ones' numbers.
        assert await settled(verifier) == "accepted"
        assert await settled(verifier_of(log, store)) == "accepted"


async def test_an_accepted_loss_is_told_until_its_retention_ends(tmp_path, store, clock):
    with closing(open_log(tmp_path / "state", keep=2.5 * DAY)) as log:
        files = await fill(log, 2)
        await settled(verifier_of(log, store))
    for path in (files[-1], log.folder / format.CURRENT):
        path.unlink()
    with closing(open_log(tmp_path / "state", keep=2.5 * DAY)) as log:
        verifier = verifier_of(log, store)
        assert await settled(verifier) == "damaged"
        await verifier.accept("root")
        await fill(log, 6, clock)
        assert await settled(verifier) == "accepted"
        await log.maintain()
        assert await settled(verifier) == "intact"


async def test_an_end_that_is_cut_off_again_is_reported_again(tmp_path, store, clock):
    path = tmp_path / "state/audit" / format.CURRENT
    with closing(open_log(tmp_path / "state")) as log:
        for _ in range(12):
            call(log)
            await log.maintain(10)
        forge(path)
        verifier = verifier_of(log, store)
        await settled(verifier)
        await verifier.accept("root")
    for kept in (30, 20):
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:kept]))
        with closing(open_log(tmp_path / "state")) as log:
            verifier = verifier_of(log, store)
            assert await settled(verifier) == "damaged"
            assert "is missing" in str(verifier.damage[0])
            await verifier.accept("root")
            assert await settled(verifier) == "accepted"


@pytest.mark.parametrize("first", ["a record", "the first checkpoint", "every stretch"])
async def test_an_acceptance_covers_no_further_change(log, store, first):
    for _ in range(30):
        call(log, "alice", "search")
        call(log, "carol", "lookup")
        await log.maintain(10)
    path, verifier = log.folder / format.CURRENT, verifier_of(log, store)
    for _ in range(120 if first == "every stretch" else 1):
        forge(path, *((b"checkpoint", b"xheckpoint") if "first" in first else ()))
        if b"alice" not in path.read_bytes():
            break
    further = [(b"search", b"delete"), (b"carol", b"mally"), (b'"seq":149', b'"seq":941')]
    for change in further:
        assert await settled(verifier) == "damaged"
        await verifier.accept("root")
        call(log)
        await log.maintain(10)
        assert await settled(verifier) == "accepted"
        forge(path, *change)
    assert await settled(verifier) == "damaged"


async def test_an_end_that_stays_unsigned_is_told(tmp_path, store, clock):
    clock.now -= 600
    with closing(open_log(tmp_path / "state")) as log:
        verifier = verifier_of(log, store)
        call(log)
        await settled(verifier)
        (sentence,) = verifier.unsigned
        assert "from 2 on" in sentence and "still unsigned" in sentence
        await log.maintain()
        clock.now += 600
        call(log)
        await settled(verifier)
        assert verifier.unsigned == []


def test_a_record_added_to_a_closed_log_fails_and_is_never_signed(tmp_path, clock):
    with closing(open_log(tmp_path)) as log:
        call(log)
    with closing(open_log(tmp_path)) as log:
        call(log)
        assert verified(log).ok  # Though it is unsigned, and follows a closing checkpoint.
    start = lines(log)[1][: -format.SUFFIX_BYTES].replace(b"alice", b"mally")
    start = start.replace(b'"seq":2', b'"seq":%d' % (log.head.seq + 1))
    digest = format.chain_hash(log.head.hash.encode(), start)
    with (log.folder / format.CURRENT).open("ab") as file:
        file.write(b'%b%b%b"}\n' % (start, format.HASH_FIELD, digest))
    assert "after the gateway closed" in verified(log).problems[0].text
    with closing(open_log(tmp_path)) as log:
        assert verified(log).ok and b"mally" not in b"".join(lines(log))
    assert b"mally" in (log.folder / records(log, "event")[-1]["set_aside"]).read_bytes()


async def test_a_pass_reads_only_what_has_changed(log, store, monkeypatch):
    await fill(log)
    verifier, read, verify = verifier_of(log, store), [], chains.verify
    monkeypatch.setattr(chains, "verify", lambda *a, **k: read.append(1) or verify(*a, **k))
    counts = []
    for write in (False, False, True):
        call(log) if write else None
        await verifier.verify()
        counts.append(len(read))
    assert counts == [5, 5, 6]


async def test_a_log_that_rotates_and_is_pruned_all_the_time_raises_no_alarm(
    tmp_path, store, clock
):
    with closing(open_log(tmp_path / "state", keep=3 * DAY)) as log:
        verifier = verifier_of(log, store)
        async with trio.open_nursery() as tasks:
            tasks.start_soon(verifier.run)
            for _ in range(40):
                await fill(log, 1, clock)
                await log.maintain()
                verifier.doubt([log.head.seq])
                await trio.sleep(0.02)
            tasks.cancel_scope.cancel()
        assert await settled(verifier) == "intact"


def verdicts(log, shown):
    found = check_lines(DiskCopy(log.folder, log.public_key, log.head, 1), shown)
    return [found[line] for line in shown]


async def test_a_line_is_verified_only_if_it_is_the_one_that_was_written(log):
    await fill(log)
    call(log)  # No checkpoint follows these.
    true = [line for line, r in zip(lines(log), records(log), strict=True) if "identity" in r]
    assert set(verdicts(log, true)) == {"verified"}
    # As if the file was changed only while the page was read.
    assert set(verdicts(log, [line.replace(b"alice", b"mally") for line in true])) == {"failed"}


@pytest.mark.parametrize("seed", range(10))
async def test_a_forged_line_fails_however_many_hashes_are_computed_anew(log, seed):
    chance, paths = random.Random(seed), await fill(log)
    call(log)
    path = chance.choice([*paths, log.folder / format.CURRENT])
    content = path.read_bytes().splitlines()
    at = chance.choice([n for n, line in enumerate(content) if b"alice" in line])
    content[at] = content[at].replace(b"alice", b"mally")
    for n in range(at, chance.randint(at, len(content))):
        start = content[n][: -format.SUFFIX_BYTES]
        digest = format.chain_hash(format.hash_of(content[n - 1]), start)
        content[n] = b'%b%b%b"}' % (start, format.HASH_FIELD, digest)
    with path.open("r+b") as file:
        file.write(b"\n".join(content))
    assert verdicts(log, [content[at]]) == ["failed"]
