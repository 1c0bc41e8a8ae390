"""Restoring a backup never undoes what was made safer since."""

import gzip
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import time
from base64 import b64encode
from contextlib import closing
from functools import partial
from io import BytesIO

import pytest

from mtlsgw.audit.reader import Reader
from mtlsgw.backups import archive, restore
from mtlsgw.config import load_config
from mtlsgw.daemon import rollback
from mtlsgw.protocol.messages import IDEMPOTENCY_KEY as KEY
from mtlsgw.secrets.storage import open_store
from pki.errors import UserError
from pki.grant import Role
from tests.ops.guide import first_release
from tests.support.gateway import BIN, eventually

DATA = ".npm/_npx/0/node_modules/server-memory/dist/memory.jsonl"


class Story:
    """A gateway with a backup, after which people leave, are blocked and make keyed calls."""

    def __init__(self, gateway):
        self.gateway, self.state, self.file = gateway, gateway.state, gateway.site / "state.tar"
        backend = gateway.backend(env={"TOKEN": "{{user-secret:token}}"})
        (gateway.site / "crl.pem").write_bytes((gateway.site / "ca/crl.pem").read_bytes())
        gateway.start(backends={"b": backend}, trust={"ca": ["ca/ca.pem"], "crl": ["crl.pem"]})
        self.people = {"admin": gateway.issue("admin", roles=Role.ADMIN)}
        for name in ("alice", "leaver", "revoked", "pardoned", "quitter"):
            self.people[name] = gateway.issue(name, tools=["*/*"])
            self.api("login", name, backend="b", secrets={"token": "a-token-0123456"})
        for name in ("alice", "leaver"):
            assert self.call(name).text == "hi"
            (self.home(name) / DATA).parent.mkdir(parents=True)
            (self.home(name) / DATA).write_text("before")
        self.api("block", name="pardoned")

    def back_up(self):
        done = self.gateway.run("backup", self.file)
        assert (done.returncode, done.stderr) == (0, "")
        return self

    def go_on(self):
        (self.home("alice") / DATA).write_text("after")
        assert self.call("alice", "once").text == "hi"
        self.api("block", name="leaver")
        self.api("forget", name="leaver")
        self.api("unblock", name="pardoned")
        self.api("logout", "quitter", backend="b")
        self.gateway.ca.revoke("revoked")
        assert self.run("publish", "ca").returncode == 0
        return self

    def api(self, path, who="admin", **body):
        response = self.gateway.connect(self.people[who]).http.post(f"/api/v1/{path}", json=body)
        assert response.is_success, response.text
        return response.json()

    def run(self, *command):
        return self.gateway.run(*command, identity=self.people["admin"])

    def call(self, who, key=None):
        client = self.gateway.connect(self.people[who])
        return client.call("echo", meta={KEY: key} if key else None, text="hi")

    def home(self, name):
        return next(self.state.glob(f"homes/b/{name}-*"), None)

    def restore(self):
        done = self.gateway.run("restore", "--yes", self.file)
        assert done.returncode == 0, done.stderr
        assert "not closed" not in done.stderr or self.gateway.process.returncode
        assert self.gateway.run("audit", "verify").returncode == 0
        self.gateway.start()
        assert (self.home("alice") / DATA).read_text() == "before"
        return done.stdout

    def assert_leaver_is_gone(self):
        assert self.call("leaver").reason == "blocked"
        assert self.home("leaver") is None
        self.api("unblock", name="leaver")
        assert self.call("leaver").reason == self.call("quitter").reason == "login_required"

    def assert_nothing_is_undone(self):
        self.assert_leaver_is_gone()
        assert self.call("revoked").reason == "revoked"
        sent = len(self.gateway.received())
        assert self.call("alice", "once").text == "hi"
        assert len(self.gateway.received()) == sent
        assert self.call("alice").text == "hi"


@pytest.fixture
def story(gateway):
    return Story(gateway).back_up().go_on()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def test_what_is_newer_and_safer_is_kept(story, gateway):
    assert "stop it first" in gateway.run("restore", "--yes", story.file).stderr
    gateway.stop()
    before, log = contents(story.state), gateway.audit()
    declined = gateway.run("restore", story.file, input="n\n")
    assert declined.returncode == 1 and "Blocked since, and kept: leaver." in declined.stdout
    assert contents(story.state) == before
    gateway.start().stop(signal.SIGKILL)

    assert "administrators" not in story.restore()
    story.assert_nothing_is_undone()
    assert story.call("pardoned").text == "hi"
    assert gateway.audit()[: len(log)] == log and gateway.audit(event="restored")
    assert [file.read_text() for file in story.state.glob(f"replaced-*/homes/b/alice*/{DATA}")] == [
        "after"
    ]
    assert "No restore waits" in story.run("confirm").stderr


def test_a_lost_store_is_brought_up_to_date_from_the_log(story, gateway):
    gateway.stop()
    (story.state / "store.db").write_bytes(b"garbage" * 1000)
    assert "publish the newest CRL" in story.restore()
    assert story.call("alice").reason == "restore_unconfirmed"
    assert story.run("confirm").returncode == 0
    story.assert_leaver_is_gone()
    assert story.call("alice", "once").reason == "outcome_unknown"


@pytest.mark.parametrize("has_run", [False, True])
def test_on_a_new_host_only_administrators_are_admitted_until_one_confirms(story, gateway, has_run):
    gateway.stop()
    shutil.rmtree(story.state)
    if has_run:
        gateway.start()
        story.api("block", name="quitter")
        gateway.stop()
    assert "repeat each `block` and `forget`" in story.restore()
    gateway.stop()
    story.restore()  # The state that the first restore left knows no more than the backup.
    for name in ("alice", "leaver", "revoked"):
        assert story.call(name).reason == "restore_unconfirmed"
    assert "repeat each `block`" in story.run("status").stdout
    renewal = b64encode((story.people["alice"] / "cert.pem").read_bytes()).decode()
    assert story.api("publish", certificates=renewal)["renewals"]
    assert gateway.run("confirm", identity=story.people["alice"]).returncode == 1
    assert story.run("confirm").returncode == 0
    assert story.call("alice").text == "hi"
    assert story.call("quitter").reason == ("blocked" if has_run else None)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_older_copy_of_the_store_is_repaired_from_the_log(gateway, how):
    story, store, copy = Story(gateway), gateway.state / "store.db", gateway.site / "copy"
    with closing(sqlite3.connect(store)) as live:
        live.execute("VACUUM INTO ?", (str(copy),))
    shutil.copytree(story.state / "homes", gateway.site / "homes")
    story.go_on().gateway.stop(how)
    for file in story.state.glob("store.db*"):
        file.unlink()
    shutil.copy(copy, store)
    shutil.copytree(gateway.site / "homes", story.state / "homes", dirs_exist_ok=True)
    assert gateway.run("secrets", "set", "other", input="a-value-0123456").returncode == 0
    assert "older than the audit log" in gateway.run("backup", story.file).stderr
    checked = gateway.run("check")
    assert "older than the audit log" in checked.stdout + checked.stderr

    gateway.start()
    assert gateway.log.count("only administrators are admitted") == 1
    assert story.call("alice").reason == "restore_unconfirmed"
    status = " ".join(story.run("status").stdout.split())
    assert "publish the newest CRL" in status and "homes of leaver" in status
    assert len([*story.state.glob(f"replaced-*/homes/b/leaver*/{DATA}")]) == 1
    assert story.run("confirm").returncode == 0
    story.assert_leaver_is_gone()
    assert story.call("alice", "once").reason == "outcome_unknown"
    assert story.call("pardoned").text == "hi"
    gateway.stop(how)
    assert len(gateway.start().audit(event="store_went_back")) == 1


def test_a_restore_does_not_take_an_older_store_for_the_newest(gateway):
    story = Story(gateway).back_up()
    gateway.stop()
    old = (story.state / "store.db").read_bytes()
    gateway.start()
    story.go_on().gateway.stop()
    (story.state / "store.db").write_bytes(old)
    assert "Only administrators" in story.restore()
    assert story.run("confirm").returncode == 0
    assert story.call("alice", "once").reason == "outcome_unknown"
    assert not gateway.audit(event="store_went_back")


@pytest.mark.parametrize("has_store", [True, False])
def test_a_log_that_was_pruned_past_the_backup_undoes_no_logout_or_unblock(story, has_store):
    gateway = story.gateway
    gateway.stop()
    last = gateway.audit()[-1]["seq"]
    trust = {"ca": ["ca/ca.pem"], "crl": ["crl.pem"]}
    backends = {"b": gateway.backend(env={"TOKEN": "{{user-secret:token}}"})}
    gateway.start(backends=backends, trust=trust, audit={"keep": "1s"})

    eventually(lambda: any(story.state.glob("audit/audit-*")))
    time.sleep(1.5)  # Until that file is past `keep`. A start prunes at once.
    gateway.stop()
    gateway.start()
    eventually(lambda: Reader(story.state / "audit").summary().first.seq > last, 90)
    gateway.stop()
    if not has_store:
        (story.state / "store.db").unlink()
        assert "repeat each `block`" in story.restore()
        return
    assert "administrators" not in story.restore()
    assert story.call("pardoned").text == "hi"
    story.assert_nothing_is_undone()


@pytest.mark.outside
def test_a_block_that_the_first_release_lifted_comes_back_with_a_word(gateway, tmp_path):
    story = Story(gateway).back_up()
    gateway.stop()
    with first_release(tmp_path):
        gateway.start()
        story.api("unblock", name="pardoned")
        gateway.stop()
    gateway.start().stop()
    assert "Blocked again, so unblock any that should not be: pardoned." in story.restore()


def test_a_log_that_was_tampered_with_regains_the_backups_records(story, gateway):
    gateway.stop()
    log = story.state / "audit" / "audit.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"alice"', b'"someone else"', 1))
    assert gateway.run("audit", "verify").returncode == 1
    story.restore()
    assert gateway.audit(method="admin/forget")


def test_a_log_that_does_not_verify_lifts_no_block(story, gateway):
    story.api("block", name="quitter")
    gateway.stop()
    (story.state / "store.db").unlink()
    log = story.state / "audit" / "audit.jsonl"
    before, _, after = log.read_bytes().rpartition(b'"identity":"quitter"')
    log.write_bytes(before + b'"identity":"quitteR"' + after)
    said = gateway.run("restore", "--yes", story.file).stdout
    assert "log is damaged" in said and "repeat each `block`" in said
    gateway.start()
    assert story.run("confirm").returncode == 0
    assert story.call("pardoned").reason == "blocked"


def test_damage_in_the_backups_log_never_replaces_good_records(gateway):
    gateway.start().client("alice").tools()
    gateway.stop()
    good = (log := gateway.state / "audit" / "audit.jsonl").read_bytes()
    log.write_bytes(good.replace(b'"start"', b'"stArt"', 1))
    assert gateway.run("backup", "state.tar").returncode == 0
    log.write_bytes(good)
    assert gateway.run("restore", "--yes", "state.tar").returncode == 0
    assert log.read_bytes().startswith(good)


def test_a_backup_replaces_another_gateways_state(story, gateway):
    gateway.stop()
    shutil.rmtree(story.state)
    gateway.start()
    story.api("login", "alice", backend="b", secrets={"token": "a-token-0123456"})
    assert story.call("alice", "other").text == "hi"
    gateway.stop()
    plan = gateway.run("restore", story.file, input="n\n").stdout
    assert "master key is replaced" in plan and "of another gateway" in plan
    story.restore()
    assert story.run("confirm").returncode == 0
    assert story.call("alice", "other").text == "hi"


@pytest.mark.parametrize("lost", [None, "audit", "store.db"])
def test_an_older_backup_and_then_a_newer_one_bring_no_leaver_back(gateway, lost):
    story = Story(gateway).back_up()
    older, story.file = story.file, gateway.site / "newer.tar"
    story.back_up().go_on().gateway.stop()
    if lost:
        (story.state / lost).rename(gateway.site / "lost")
    assert gateway.run("restore", "--yes", older).returncode == 0
    story.restore()
    assert story.home("leaver") is None


@pytest.mark.parametrize("is_blocked", [True, False])
def test_a_backup_from_after_a_forget_removes_the_home_that_an_older_one_brought(story, is_blocked):
    older, story.file = story.file, story.gateway.site / "newer.tar"
    if not is_blocked:
        story.api("unblock", name="leaver")
    (story.home("alice") / DATA).write_text("before")
    story.back_up().gateway.stop()
    shutil.rmtree(story.state)
    story.gateway.run("restore", "--yes", older)
    assert story.home("leaver")
    story.restore()
    assert story.home("leaver") is None


def test_someone_who_came_back_after_a_forget_keeps_their_new_home(story):
    story.file = story.gateway.site / "newer.tar"
    (story.home("alice") / DATA).write_text("before")
    story.back_up().api("unblock", name="leaver")
    story.api("login", "leaver", backend="b", secrets={"token": "a-token-0123456"})
    assert story.call("leaver").text == "hi"
    story.api("block", name="leaver")
    story.gateway.stop()
    story.restore()
    assert story.home("leaver")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_leaving_at_the_prompt_changes_nothing(gateway, how):
    gateway.start().run("backup", "state.tar")
    gateway.stop()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [BIN / "mtlsgw", "restore", "state.tar"]
    reset = partial(signal.signal, how, signal.SIG_DFL) if how != signal.SIGKILL else None
    with subprocess.Popen(command, cwd=gateway.site, preexec_fn=reset, **pipes) as asking:
        said = b""
        while b"Restore it?" not in said:
            assert asking.poll() is None
            said += asking.stdout.read1()
        assert "is running" in gateway.run("serve").stderr
        asking.send_signal(how)
        assert asking.wait() != 0
    gateway.start()
    assert not (gateway.state / "restoring").exists() and not gateway.audit(event="restored")


def test_rotated_files_that_were_lost_come_back(gateway):
    gateway.start(audit={"rotate": "64KiB"}, limits={"rate": "10000/s"})
    alice, file = gateway.client("alice"), gateway.site / "state.tar"

    def rotated(count):
        for _ in range(50):
            alice.tools()
        return len(list(gateway.state.glob("audit/audit-*"))) >= count

    eventually(partial(rotated, 1))
    gateway.run("backup", file)
    eventually(partial(rotated, len(list(gateway.state.glob("audit/audit-*"))) + 1))
    gateway.stop()
    before = contents(gateway.state / "audit")
    min(gateway.state.glob("audit/audit-*")).unlink()
    assert gateway.run("restore", "--yes", file).returncode == 0
    assert gateway.run("audit", "verify").returncode == 0
    after = contents(gateway.state / "audit")
    assert all(after[path].startswith(content) for path, content in before.items())


def test_an_interrupted_restore_keeps_the_gateway_from_starting_until_it_is_finished(
    story, gateway, monkeypatch
):
    gateway.stop(signal.SIGKILL)
    config, move, moves = load_config(gateway.config), rollback.move, []

    def move_once(*arguments):
        if moves:
            raise KeyboardInterrupt
        moves.append(move(*arguments))

    monkeypatch.setattr(rollback, "move", move_once)
    monkeypatch.setattr(os, "sync", lambda: None)
    for _ in range(4):  # The store and a home, each moved out and then in.
        moves.clear()
        with story.file.open("rb") as file, pytest.raises(KeyboardInterrupt):
            restore.restore(config, file, print, print)
        with pytest.raises(UserError, match="interrupted"):
            open_store(config)
    said = story.restore()
    assert "Finishing" in said and said.count("Restored") == 1
    assert len(gateway.audit(event="restored")) == len([*story.state.glob("replaced-*")]) == 1
    story.assert_nothing_is_undone()


def test_withdrawn_grants_stay_withdrawn_and_removed_secrets_come_back(gateway):
    gateway.start(backends={"b": gateway.backend()}).stop()
    file = gateway.site / "state.tar"
    for name in ("removed", "withdrawn"):
        gateway.run("secrets", "set", name, input="a-value-0123456")
        gateway.run("secrets", "grant", name, "b")
    gateway.run("backup", file)
    assert gateway.run("secrets", "remove", "removed").returncode == 0
    assert gateway.run("secrets", "ungrant", "withdrawn", "b").returncode == 0
    gateway.run("restore", "--yes", file)
    with closing(open_store(load_config(gateway.config))) as store:
        assert store.transact_here(lambda r: r.scan("secret-grant")) == {"removed": ["b"]}


@pytest.mark.outside
def test_a_backup_by_the_first_release_and_its_manual(gateway, tmp_path):
    with first_release(tmp_path):
        story = Story(gateway).back_up()
        subprocess.run(["tar", "-rf", story.file, "-C", story.state, "homes"], check=True)
        story.go_on().gateway.stop()
    whole = story.file.read_bytes()
    with tarfile.open(story.file) as backup:
        assert archive.MANIFEST not in backup.getnames()
        members = {each.name: each for each in backup}

    def changed(name, at):
        at += members[name].offset_data
        return whole[:at] + (b"1" if whole[at : at + 1] == b"0" else b"0") + whole[at + 1 :]

    before, cut = contents(story.state), whole[: members["keys"].offset]
    damaged = [changed("keys/master.key", 20), changed("audit/audit.jsonl", 900)]
    damaged += [changed("store.db", 4096), cut, cut + bytes(10240)]
    for content in damaged:
        (gateway.site / "bad.tar").write_bytes(content)
        assert "not a usable backup" in gateway.run("restore", "--yes", "bad.tar").stderr
        assert contents(story.state) == before
    story.restore()
    story.assert_nothing_is_undone()

    gateway.stop()  # With no state to lose, a damaged backup is better than none.
    story.state.rename(gateway.site / "aside")
    (gateway.site / "bad.tar").write_bytes(damaged[1])
    done = gateway.run("restore", "--yes", "bad.tar")
    assert done.returncode == 0 and "it has damage" in done.stdout


@pytest.mark.outside
@pytest.mark.parametrize("crls", [[], ["ca/crl.pem"]])
def test_the_first_release_may_have_stored_little_or_nothing(gateway, tmp_path, crls):
    def call():
        return gateway.start().client("alice").request("tools/list").reason

    gateway.configure(trust={"ca": ["ca/ca.pem"], "crl": crls})
    with first_release(tmp_path):
        gateway.start().run("backup", "old.tar")
        gateway.stop()
    with closing(sqlite3.connect(gateway.state / "store.db")) as store:
        assert bool(store.execute("SELECT * FROM records").fetchall()) == bool(crls)
    assert gateway.run("backup", "new.tar").returncode == 0
    for file in (None, "old.tar", "new.tar"):
        assert not file or gateway.run("restore", "--yes", file).returncode == 0
        assert call() == (None if crls else "crl_missing")
        gateway.stop()


# The archive.


def pack(state):
    out = BytesIO()
    with tarfile.open(fileobj=out, mode="w") as backup:
        archive.add_manifest(backup, 1)
        packer = archive.HomePacker(backup, out)
        packer.add_all(state)
        archive.add_digest(backup)
    out.seek(0)
    return out, packer.problems


@pytest.fixture
def home(tmp_path):
    (home := tmp_path / "state/homes/b/alice").mkdir(parents=True)
    return home


def test_whatever_a_child_leaves_in_its_home(tmp_path, home):
    (tmp_path / "secret").write_text("not for the archive")
    (home / "link").symlink_to(tmp_path / "secret")
    (home / "folder link").symlink_to(tmp_path)
    os.mkfifo(home / "pipe")
    (home / os.fsdecode(b"\xff\n")).write_text("odd")
    with (home / "sparse").open("wb") as sparse:
        sparse.seek(2**30)
        sparse.write(b"middle")
        sparse.truncate(2**40)
    (home / "big").write_bytes(os.urandom(100_000))
    os.utime(home / "big", (0, 2**62))
    os.utime(home / "sparse", (0, -5))
    (home / "big").chmod(0o4755)
    for number in range(20):
        (home / f"same{number}").hardlink_to(home / "big")
    (home / ".npm/_cacache").mkdir(parents=True)
    (home / "/".join(["d" * 200] * 16)).mkdir(parents=True)

    out, problems = pack(tmp_path / "state")
    assert [problem.rpartition(": ")[2] for problem in problems] == ["its path is too long"]
    assert len(out.getvalue()) < 300_000 and b"not for the archive" not in out.getvalue()
    archive.unpack(out, tmp_path / "new")
    (tmp_path / "gnu").mkdir()
    subprocess.run(["tar", "-x", "-C", tmp_path / "gnu"], input=out.getvalue(), check=True)
    for new in (tmp_path / "new/homes/b/alice", tmp_path / "gnu/homes/b/alice"):
        assert {*os.listdir(home)} - {*os.listdir(new)} == {"pipe"}
        assert not os.listdir(new / ".npm")
        assert (new / "link").readlink() == tmp_path / "secret"
        assert (new / "same7").read_bytes() == (home / "big").read_bytes()
        assert (new / "big").stat().st_mode & 0o7777 == 0o755
        with (new / "sparse").open("rb") as sparse:
            assert os.pread(sparse.fileno(), 7, 2**30 - 1) == b"\0middle"
            assert sparse.seek(0, os.SEEK_END) == 2**40


@pytest.mark.parametrize("changes", [1, 99])
def test_files_that_change_or_vanish_while_they_are_copied(tmp_path, home, monkeypatch, changes):
    for name in "abc":
        (home / name).write_text(name * 5000)
    sizes, pread = iter(range(4000, 4000 - changes, -1)), os.pread

    def change_then_read(*arguments):
        (home / "b").unlink(missing_ok=True)
        if size := next(sizes, None):
            os.truncate(home / "a", size)
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", change_then_read)
    out, problems = pack(tmp_path / "state")
    archive.unpack(out, tmp_path / "new")
    new = {path.name: path.read_text() for path in (tmp_path / "new/homes/b/alice").iterdir()}
    assert new.keys() == {"a", "c"} and new["c"] == "c" * 5000
    assert (new["a"] == "a" * 4000) == (changes == 1) == (problems == [])


def member(name, kind=tarfile.REGTYPE, target=""):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, str(target)
    return entry


@pytest.mark.parametrize(
    "members",
    [
        lambda out: [member("homes/../../outside/x")],
        lambda out: [member(f"{out}/x")],
        lambda out: [member("homes/b/a/l", tarfile.SYMTYPE, out), member("homes/b/a/l/x")],
        lambda out: [member("homes/b", tarfile.SYMTYPE, out)],
        lambda out: [member("keys/master.key"), member("homes/b/a/k", b"1", "keys/master.key")],
        lambda out: [member("keys/k", tarfile.LNKTYPE, sys.executable)],
        lambda out: [member("etc/passwd")],
    ],
)
def test_an_archive_that_is_no_backup_is_refused(tmp_path, members):
    (tmp_path / "outside").mkdir()
    with tarfile.open(fileobj=(out := BytesIO()), mode="w") as backup:
        for each in (member("store.db"), *members(tmp_path / "outside")):
            backup.addfile(each)
    with pytest.raises(UserError, match="not a usable backup"):
        archive.unpack(BytesIO(out.getvalue()), tmp_path / "new")
    assert not os.listdir(tmp_path / "outside")


def test_no_change_to_a_backup_goes_unnoticed(tmp_path, home):
    (home / "data").write_text("x" * 2000)
    whole = pack(tmp_path / "state")[0].getvalue()
    with tarfile.open(fileobj=BytesIO(whole)) as backup:
        ends = [each.offset for each in backup]
    damaged = [whole[:end].ljust(len(whole), b"\0") for end in ends]
    for at in range(0, len(whole.rstrip(b"\0")), 37):
        damaged.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    packed = gzip.compress(whole)
    damaged += [packed[:-9], packed[:99] + bytes(9) + packed[108:]]
    for number, content in enumerate(damaged):
        with pytest.raises(UserError, match="not a usable backup"):
            archive.unpack(BytesIO(content), tmp_path / str(number))
    archive.unpack(BytesIO(packed), tmp_path / "packed")


def test_homes_that_the_first_releases_manual_appends_do_no_harm(tmp_path, home):
    (home / "data").write_text("as backed up")
    (file := tmp_path / "state.tar").write_bytes(pack(tmp_path / "state")[0].getvalue())
    (home / "data").write_text("unchecked")
    subprocess.run(["tar", "-rf", file, "-C", tmp_path / "state", "homes"], check=True)
    archive.unpack(BytesIO(file.read_bytes()), tmp_path / "new")
    assert (tmp_path / "new/homes/b/alice/data").read_text() == "as backed up"


def test_a_cut_or_newer_backup_is_refused(tmp_path, home):
    (home / "data").write_text("x" * 2000)
    whole = pack(tmp_path / "state")[0].getvalue()
    for size in range(0, len(whole.rstrip(b"\0")), 256):
        with pytest.raises(UserError, match="not a usable backup"):
            archive.unpack(BytesIO(whole[:size]), tmp_path / str(size))
    with pytest.raises(UserError, match="newer mtlsgw"):
        archive.unpack(BytesIO(whole.replace(b'"format":1', b'"format":2')), tmp_path / "new")
