"""What counts towards a child's size, and when a disk counts as about to fill."""

import os
import random
from collections import Counter

import psutil
import pytest
import trio

from mtlsgw.protocol.refusals import Refused
from mtlsgw.sandbox.disk import LOW_ROOM, POLL_SECONDS, Gauge
from mtlsgw.sandbox.homes import remove_tree
from mtlsgw.sandbox.measure import ENTRY_BYTES, MAX_DEPTH, measure
from mtlsgw.sandbox.usage import space
from pki.errors import UserError
from tests.sandbox.site import DENIED, put
from tests.support.gateway import host_pid

MIB, ENOUGH = 2**20, 2**40


def size(home, **more):
    sizes = measure([str(home)], **more)
    return None if sizes is None else sum(changed for _, changed in sizes.values())


def nest(top, depth):
    folder = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("d", dir_fd=folder)
        outer, folder = folder, os.open("d", os.O_RDONLY, dir_fd=folder)
        os.close(outer)
    os.close(folder)


def test_each_file_counts_once_by_its_blocks_and_no_link_is_followed(tmp_path):
    home, elsewhere = tmp_path / "home", put(tmp_path / "elsewhere" / "file", "x" * MIB)
    os.link(put(home / "data", "x" * MIB), home / "again")
    os.truncate(put(home / "sparse", ""), 2**30)
    (home / "link").symlink_to(elsewhere.parent)
    assert size(home) == MIB + 2 * ENTRY_BYTES
    assert size(home, enough=1000) == 1000 and size(home, inodes=True) == 3 * ENTRY_BYTES
    assert size(home, since=(home / "link").lstat().st_ctime + 1) == 0


def test_a_common_folder_counts_only_as_far_as_the_child_has_written(tmp_path):
    (home := tmp_path / "home").mkdir()
    folder = [str(put(tmp_path / "granted" / "file", "x" * MIB).parent)]
    assert size(home, common=folder) == 0 and size(home, common=folder, written=5000) == 5000
    assert size(home, personal=folder) == MIB + ENTRY_BYTES


def test_nothing_hides_in_a_locked_or_a_deep_folder_and_both_can_be_removed(tmp_path):
    home = tmp_path / "home"
    put(home / "locked" / "file", "x" * MIB).parent.chmod(0o100)
    assert size(home) == MIB + ENTRY_BYTES and (home / "locked").stat().st_mode & 0o700 == 0o500
    nest(home, 10 * MAX_DEPTH)
    assert size(home) is None
    remove_tree(home)
    assert not home.exists()


async def test_a_deleted_file_counts_while_it_is_mapped(site):
    code = f"""
import ctypes
with open("file", "w+b") as file:
    file.write(bytes({MIB}))
    ctypes.CDLL(None).mmap(None, {MIB}, 1, 1, file.fileno(), 0)
os.unlink("file")
result = os.getpid()
"""
    site.configure()
    async with site.probe() as run:
        pid = host_pid(await run(code))
        assert size((await site.plan()).home, pids=[pid]) == MIB


async def test_a_child_can_neither_take_blocks_without_writing_nor_drop_its_mark(site):
    site.configure()
    file = "file = open('file', 'w+b'); import ctypes, fcntl, struct\n"
    allocate = "libc = ctypes.CDLL(None); result = libc.fallocate(file.fileno(), {}, 0, 4096)"
    extent = "struct.pack('hhqqiI16x', 0, 0, 0, 4096, 0, 0)"
    async with site.probe() as run:
        assert [await run(file + allocate.format(mode)) for mode in (0, 1, 3)] == [-1, -1, 0]
        for number in (40, 42, 57):
            request = 0x40305800 + number
            assert await run(f"{file}fcntl.ioctl(file, {request}, {extent})") == "ENOTSUP"
        assert await run(file + "os.posix_fallocate(file.fileno(), 0, 4096)") == "ok"
        assert await run("resource.prlimit(0, 10, (5, 5))") == DENIED


async def test_no_child_starts_in_a_home_that_is_already_too_large(site):
    site.configure(sandbox={"home_size": "1MiB"})
    data = put((await site.plan()).home / "data", "x" * 2 * MIB)
    with pytest.raises(Refused, match=r"more than 1 MiB \(sandbox.home_size\)"):
        await site.output()
    assert (
        data.stat().st_size == 2 * MIB and str(data.parent) in site.launcher.monitor.warnings()[0]
    )
    with pytest.raises(UserError, match="home_size is under 1MiB"):
        site.configure(sandbox={"home_size": "0"})


async def test_a_home_is_measured_again_only_after_its_child_was_active(site, monkeypatch):
    async def counted(private, *rest):
        measured[private[0].name.partition("-")[0]] += 1
        return await original(private, *rest)

    measured, original = Counter(), space.size_of
    monkeypatch.setattr(space, "size_of", counted)
    monkeypatch.setattr(space, "ASSUMED_RATE", ENOUGH)  # So every home is always due.
    site.configure()
    async with trio.open_nursery() as tasks, site.probe("idle") as idle, site.probe("busy") as busy:
        await idle("sum(range(10**6))")
        tasks.start_soon(site.launcher.monitor.run)
        while measured["busy"] < 4 or not measured["idle"]:
            await busy("sum(range(10**6))")
            await trio.sleep(3 * POLL_SECONDS)
        tasks.cancel_scope.cancel()
    assert measured["idle"] == 1


async def test_a_heavy_writer_is_paused_while_the_disk_is_flushed(site, tmp_path, monkeypatch):
    if not os.major(tmp_path.stat().st_dev):
        pytest.skip("the temporary folder is not on a block device")

    def watched(plan):
        original(plan)
        states.append((writer.status(), other.status()))

    states, original = [], space.flush
    monkeypatch.setattr(space, "flush", watched)
    monkeypatch.setattr(space, "MOST_UNFLUSHED", MIB)
    site.configure()
    async with trio.open_nursery() as tasks, site.probe("a") as write, site.probe("b") as rest:
        writer, other = [
            psutil.Process(host_pid(await run("result = os.getpid()"))) for run in (write, rest)
        ]
        await write(f"open('big', 'wb').write(bytes({4 * MIB}))")
        tasks.start_soon(site.launcher.monitor.run)
        while not states:
            await trio.sleep(POLL_SECONDS)
        assert await write("pass") == "ok"
        tasks.cancel_scope.cancel()
    assert states == [("stopped", "sleeping")]


@pytest.mark.parametrize("seed", range(50))
def test_a_steady_writer_is_noticed_in_time_but_not_while_there_is_plenty(seed):
    chance = random.Random(seed)
    step = 2 ** chance.uniform(20, 30)  # Each poll: from 10 MiB to 10 GiB a second.
    free = start = chance.uniform(4 * LOW_ROOM, 40 * LOW_ROOM) + 10 * step
    gauge, now, fall = Gauge(0, free, 0), 0, None
    while not fall:
        free, now = free - step, now + POLL_SECONDS
        used, fall = gauge.update(free, now)
        assert used == pytest.approx(step)
    assert max(step, LOW_ROOM / 2) < free < LOW_ROOM + 5 * step
    assert free <= fall.size == pytest.approx(fall.before - free) and fall.before <= start


def test_a_burst_that_leaves_half_of_a_low_disk_is_no_fall():
    gauge = Gauge(0, LOW_ROOM, 0)
    assert gauge.update(LOW_ROOM * 0.6, POLL_SECONDS)[1] is None
    assert gauge.update(LOW_ROOM * 0.4, 1000)[1].size == pytest.approx(LOW_ROOM * 0.6)
