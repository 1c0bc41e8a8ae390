"""Children that take too much of a small disk, and a disk that is full for another reason."""

import itertools
import json
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest

from pki.grant import Role
from tests.sandbox.limited import making_files, small_disk, writing
from tests.sandbox.site import PROBE, alive
from tests.support.gateway import eventually, host_pid

MIB = 2**20
IN_TMPDIR = "os.environ['TMPDIR'] + '/big'"
PID = "result = os.getpid()"
KEYS = itertools.count()
EXT4 = pytest.param(True, marks=pytest.mark.outside, id="ext4")
TMPFS = pytest.param(False, id="tmpfs")


@pytest.fixture
def start(gateway):
    """Start the gateway with its state on a small disk, and return that."""
    unshare = ["unshare", "--map-root-user", "--mount", "true"]
    if not shutil.which("unshare") or subprocess.run(unshare).returncode:
        pytest.skip("needs user namespaces")

    def start(sandbox=None, megabytes=400, **kind):
        disk = stack.enter_context(small_disk(gateway, megabytes, **kind))
        disk.seen(disk.folder / "common").mkdir()
        backend = {"command": PROBE, "sandbox": sandbox or {}}
        state, limits = disk.folder / "state", {"rate": "10000/s"}
        gateway.start(backends={"b": backend}, state_dir=str(state), limits=limits)
        gateway.state = disk.seen(state)
        return disk

    with ExitStack() as stack:
        yield start


@pytest.fixture
def admin(gateway):
    identity = gateway.issue("root", roles=Role.ADMIN)

    def run(*arguments):
        done = gateway.run(*arguments, identity=identity)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def keyed(client, code="pass"):
    return client.call("run", {"mtlsgw/idempotencyKey": f"key-{next(KEYS)}"}, code=code)


def home_of(gateway, name):
    [home] = gateway.state.glob(f"homes/b/{name}-*")
    return home


@pytest.mark.parametrize(
    ("load", "lasts"),
    [
        (writing("'big'", 40), True),
        (making_files("'.'", 10_000), True),
        (writing(IN_TMPDIR, 40), False),
        (writing("'big'", 40, deleted=True), False),
    ],
    ids=["one file", "empty files", "temporary", "deleted"],
)
def test_a_child_past_its_bound_is_stopped_and_its_files_stay(gateway, start, admin, load, lasts):
    start({"home_size": "16MiB"}, inodes=200_000)
    alice, bob = gateway.client("alice"), gateway.client("bob")
    bobs_child = bob.call("run", code="result = os.getpid()").json
    alice.call("run", code="open('notes', 'w').write('mine')")
    stopped = alice.call("run", code=load)
    assert stopped.reason == "outcome_unknown"
    assert "more than 16 MiB (sandbox.home_size)" in stopped.text
    assert keyed(bob, "result = os.getpid()").json == bobs_child
    assert "backend b for alice was stopped" in admin("status")
    assert (home_of(gateway, "alice") / "notes").read_text() == "mine"
    if lasts:
        refused = alice.call("run", code="pass")
        assert refused.reason == "backend_unavailable" and "sandbox.home_size" in str(refused)
        assert gateway.reload(backends={"b": {"command": PROBE, "sandbox": {"home_size": "1GiB"}}})
    assert alice.call("run", code="result = open('notes').read()").json == "mine"
    assert json.loads(admin("status", "--json"))["warnings"] == []


@pytest.mark.parametrize(
    ("load", "ext4"),
    [
        pytest.param(writing("'big'", 400, 0.01), False, id="home"),
        pytest.param(making_files("'.'", 20_000, 0.02), False, id="inodes"),
        pytest.param(writing("'$DISK/own/alice/big'", 400, 0.01), False, id="granted"),
        pytest.param(writing("'$DISK/common/big'", 400, 0.01), True, id="common", marks=EXT4.marks),
    ],
)
def test_a_child_is_stopped_before_it_fills_the_disk(gateway, start, admin, load, ext4):
    folder = gateway.folder / "disk"
    disk = start({"write": [f"{folder}/own/{{{{cert:name}}}}", f"{folder}/common"]}, ext4=ext4)
    alice, bob = gateway.client("alice"), gateway.client("bob")
    bobs_child = bob.call("run", code="result = os.getpid()").json
    stopped = alice.call("run", code=load.replace("$DISK", str(folder)))
    assert stopped.reason == "outcome_unknown" and "nearly filled the disk" in stopped.text
    assert disk.room.f_bavail > 1000 and disk.room.f_favail > 1000
    assert keyed(bob, "result = os.getpid()").json == bobs_child
    assert keyed(gateway.client("carol"), "open('new', 'wb').write(bytes(2**20))").json == "ok"
    assert "backend b for alice was stopped" in admin("status")

    refused = alice.call("run", code="pass")
    assert refused.reason == "backend_unavailable" and "nearly filled the disk" in str(refused)
    for each in (
        home_of(gateway, "alice"),
        disk.seen(folder / "own"),
        disk.seen(folder / "common"),
    ):
        shutil.rmtree(each)
    eventually(lambda: alice.call("run", code="pass").reason is None)


@pytest.mark.parametrize("ext4", [TMPFS, EXT4])
def test_on_a_full_disk_calls_go_on_a_while_and_block_and_forget_always(
    gateway, start, admin, ext4
):
    disk = start(megabytes=100, inodes=500, ext4=ext4)
    alice, bob, carol = map(gateway.client, ("alice", "bob", "carol"))
    alices_child = host_pid(alice.call("run", code=f"open('notes', 'w').close(); {PID}").json)
    assert keyed(bob).json == carol.call("run", code="pass").json == "ok"
    other = disk.fill()
    assert keyed(bob).json == "ok" and "is full" in admin("status")

    def until_refused(call):
        return next(answer.reason for answer in iter(call, None) if answer.reason)

    large = f"result = os.urandom({MIB // 4}).hex()"
    assert until_refused(lambda: keyed(bob, large)) in ("store_unavailable", "outcome_unknown")
    names = {f"{number}{'x' * 100}": 1 for number in range(30)}  # Their records are long.
    assert until_refused(lambda: bob.call("run", code="pass", **names)) == "audit_unavailable"
    disk.fill()

    admin("block", "alice")
    assert alice.call("run", code="pass").reason == "blocked"
    assert "homes 1" in admin("forget", "alice") and not alive(alices_child)
    disk.fill()
    gateway.stop(signal.SIGKILL)
    gateway.start()
    admin("block", "carol")
    recorded = [(r["method"], r["tool"]) for r in gateway.audit(identity="root") if "method" in r]
    assert recorded == [
        ("admin/block", "alice"),
        ("admin/forget", "alice"),
        ("admin/block", "carol"),
    ]

    shutil.rmtree(other)
    bob = gateway.client("bob")
    eventually(lambda: keyed(bob).reason is None)
    assert gateway.client("carol").call("run", code="pass").reason == "blocked"
    assert gateway.run("audit", "verify").returncode == 0


def test_no_child_is_blamed_for_what_another_program_wrote(gateway, start):
    disk = start({"write": [f"{gateway.folder}/disk/common"]}, inodes=200_000)
    bob = gateway.client("bob")
    bobs_child = bob.call("run", code="result = os.getpid()").json
    with disk.seen(disk.folder / "common" / "upload").open("wb") as upload:
        for _ in range(35):
            upload.write(bytes(10 * MIB))
            busy = "open('log', 'a').write('line'); sum(range(10**6)); result = os.getpid()"
            assert bob.call("run", code=busy).json == bobs_child
    assert (
        bob.call("run", code="import time; time.sleep(1); result = os.getpid()").json == bobs_child
    )


@pytest.mark.parametrize(
    "change",
    ["open('db', 'ab').write(b'x')", "open('db', 'r+b').write(bytes(20 * 2**20))"],
    ids=["appended", "rewritten"],
)
def test_a_large_file_that_changes_but_does_not_grow_is_no_cause(gateway, start, change):
    disk, bob = start(megabytes=400), gateway.client("bob")
    bob.call("run", code="open('db', 'wb').write(bytes(100 * 2**20))")
    gateway.stop()
    bob, code = gateway.start().client("bob"), f"{change}; import time; time.sleep(0.1); {PID}"
    bobs_child = bob.call("run", code=code).json
    with disk.seen(disk.folder / "other").open("wb", buffering=0) as other:
        while disk.room.f_bavail * disk.room.f_frsize > 50 * MIB:
            other.write(bytes(8 * MIB))
            assert bob.call("run", code=code).json == bobs_child
    assert bob.call("run", code=f"import time; time.sleep(1); {PID}").json == bobs_child


def test_growth_that_no_counter_shows_is_found_too(gateway, start):
    start()
    code = """
import mmap, time
with open("big", "w+b") as file:
    file.truncate(400 * 2**20)
    mapped = mmap.mmap(file.fileno(), 0)
for _ in range(390):
    mapped.write(bytes(2**20))
    time.sleep(0.02)
"""
    assert "nearly filled the disk" in gateway.client("alice").call("run", code=code).text


def test_status_names_the_folder_that_grew_for_as_long_as_it_matters(gateway, start, admin):
    own = gateway.folder / "disk" / "own"
    disk = start({"write": [f"{own}/{{{{cert:name}}}}"]})
    stopped = gateway.client("alice").call("run", code=writing(f"'{own}/alice/big'", 400, 0.01))
    assert "nearly filled the disk" in stopped.text and str(own) not in stopped.text
    admin("block", "alice")
    admin("forget", "alice")
    assert f"they were in {own}/alice\n" in admin("status")
    shutil.rmtree(disk.seen(own))
    assert "was stopped" not in str(json.loads(admin("status", "--json"))["warnings"])


def test_a_first_start_on_a_full_disk_says_so(gateway, start):
    with small_disk(gateway, 1, inodes=100) as disk:
        gateway.configure(state_dir=str(disk.folder / "state"))
        with disk.seen(disk.folder / "other").open("wb", buffering=0) as other:
            other.write(bytes(MIB))
        done = gateway.run("serve")
    assert done.returncode == 1 and "disk is full" in done.stderr
