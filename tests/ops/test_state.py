"""Backups, state from a newer version, and leavers."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest

from pki.grant import Role
from tests.support.gateway import eventually


def test_a_backup_taken_under_load_restores_whole(gateway, tmp_path):
    backend = gateway.backend(env={"TOKEN": "{{user-secret:token}}"})
    gateway.start(backends={"b": backend}, audit={"rotate": "64KiB"}, limits={"rate": "10000/s"})
    alice, admin = gateway.client("alice"), gateway.issue("admin", roles=Role.ADMIN)
    gateway.run("login", "b", identity=alice.identity, input="alice-token-0123")
    gateway.run("block", "mallory", identity=admin)
    enough, answered = Event(), []

    def load():
        while not enough.is_set():
            answered.append(alice.call("echo", text="hi").text)

    with ThreadPoolExecutor() as threads:
        loading = threads.submit(load)
        try:
            eventually(lambda: len(list(gateway.state.glob("audit/audit-*"))) >= 2)
            before = len(answered)
            assert gateway.run("backup", tmp_path / "state.tar").returncode == 0
        finally:
            enough.set()
        loading.result()
    gateway.stop()
    shutil.rmtree(gateway.state)
    assert gateway.run("restore", "--yes", tmp_path / "state.tar").returncode == 0

    assert gateway.run("audit", "verify").returncode == 0
    calls = gateway.run("audit", "show", "--tool", "echo", "--json").stdout
    assert len(calls.splitlines()) >= before
    assert [*gateway.state.glob("audit/configs/*.yaml")]
    assert gateway.start().run("confirm", identity=admin).returncode == 0
    assert gateway.connect(alice.identity).call("echo", text="back").text == "back"
    assert gateway.client("mallory").call("echo").reason == "blocked"
    gateway.stop()
    assert gateway.run("audit", "verify").returncode == 0


def test_a_backup_is_private_overwrites_nothing_and_leaves_no_half(gateway, tmp_path):
    file = tmp_path / "backups" / "state.tar"
    gateway.configure()
    assert "no folder" in gateway.run("backup", file).stderr
    file.parent.mkdir()
    assert "has the gateway run?" in gateway.run("backup", file).stderr
    assert not any(file.parent.iterdir())
    gateway.start().run("backup", file)
    first = file.read_bytes()
    assert "already exists" in gateway.run("backup", file).stderr
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (first, 0o600)


def newer_store(state):
    with closing(sqlite3.connect(state / "store.db")) as store:
        store.execute("PRAGMA user_version = 99")


def newer_store_that_crashed(state):
    """The new version number is only in the write-ahead log."""
    script = "import os, sqlite3; s = sqlite3.connect('store.db')"
    script += "; s.execute('PRAGMA user_version = 99'); os._exit(0)"
    subprocess.run([sys.executable, "-c", script], cwd=state, check=True)


def newer_keys(state):
    key = state / "keys" / "master.key"
    key.write_bytes(key.read_bytes().replace(b"-v1", b"-v2"))


def newer_audit(state):
    log = state / "audit" / "audit.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"format":1', b'"format":2') + b'{"seq":')


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("make", [newer_store, newer_store_that_crashed, newer_keys, newer_audit])
def test_newer_state_is_refused_and_left_untouched(gateway, make):
    gateway.start().stop(signal.SIGKILL)
    make(gateway.state)
    gateway.ca.revoke(gateway.issue("alice") and "alice")  # A start would want to note this.
    before = contents(gateway.state)
    for command in (["serve"], ["check"], ["backup", gateway.folder / "state.tar"]):
        done = gateway.run(*command)
        assert done.returncode == 1 and "upgrade" in done.stderr
        assert contents(gateway.state) == before


@pytest.mark.parametrize("make", [newer_store_that_crashed, newer_keys, newer_audit])
def test_a_backup_replaces_newer_state(gateway, make):
    gateway.start().run("backup", "state.tar")
    gateway.stop()
    make(gateway.state)
    assert "Only administrators" in gateway.run("restore", "--yes", "state.tar").stdout
    assert gateway.start().client("alice").request("tools/list").reason == "restore_unconfirmed"


def test_a_backup_that_backends_could_read_brings_a_warning(gateway, tmp_path):
    assert gateway.start().run("backup", tmp_path / "a.tar").stderr == ""
    for name, box in [("b.tar", "off"), ("c.tar", {"read": [str(tmp_path)]})]:
        gateway.configure(backends={"b": gateway.backend() | {"sandbox": box}})
        assert "they can read the keys" in gateway.run("backup", tmp_path / name).stderr
    assert gateway.run("backup", gateway.state / "a.tar").stderr == ""


@pytest.mark.parametrize(("name", "typed"), [("bob", "Bob"), ("Bob", "bob"), ("Émile", "éMILE")])
def test_forget_ignores_case_as_a_block_does(gateway, name, typed):
    gateway.start(backends={"b": gateway.backend(env={"TOKEN": "{{user-secret:token}}"})})
    admin, leaver = gateway.issue("admin", roles=Role.ADMIN), gateway.client(name)
    login = {"backend": "b", "secrets": {"token": "a-token-0123456"}}
    assert leaver.http.post("/api/v1/login", json=login).is_success
    assert leaver.call("echo", text="hi").text == "hi"
    gateway.run("block", typed, identity=admin)
    assert "secrets 1, homes 1" in gateway.run("forget", typed, identity=admin).stdout
    again = gateway.run("forget", name, identity=admin)
    assert again.returncode == 0 and f"Nothing of {name} was found" in again.stderr


def test_forget_removes_one_blocked_identity_and_is_on_record(gateway):
    gateway.start(backends={"b": gateway.backend(env={"TOKEN": "{{user-secret:token}}"})})
    admin, homes = gateway.issue("admin", roles=Role.ADMIN), gateway.state / "homes" / "b"
    al, alice = gateway.client("al"), gateway.client("alice")
    for client in (al, alice):
        gateway.run("login", "b", identity=client.identity, input="a-token-0123456")
        assert client.call("echo", text="hi").text == "hi"

    assert "--role admin" in gateway.run("forget", "al", identity=alice.identity).stderr
    assert "not blocked" in gateway.run("forget", "al", identity=admin).stderr
    gateway.run("block", "al", "--issued-before", "now", identity=admin)
    assert "not blocked" in gateway.run("forget", "al", identity=admin).stderr
    gateway.run("block", "al", identity=admin)
    removed = json.loads(gateway.run("forget", "al", "--json", identity=admin).stdout)

    assert removed == {"name": "al", "secrets": 1, "homes": 1}
    assert sorted(home.name.split("-")[0] for home in homes.iterdir()) == ["alice", "catalogue"]
    assert gateway.audit(method="admin/forget", tool="al", decision="allowed")
    gateway.run("unblock", "al", identity=admin)
    assert al.call("echo").reason == "login_required"
    assert alice.call("echo", text="still").text == "still"
