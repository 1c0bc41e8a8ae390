"""Real processes, side by side and killed."""

import itertools
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from pki.authority import Authority
from pki.grant import Grant
from pki.identity_folder import load_private_key
from pki.pem import read_certificates

# Dies just before its Nth step that touches the disk: a file operation or an SQL statement.
DYING = """
import os, signal, sqlite3, sys
from pki.cli import main
left = int(sys.argv.pop(1))
def step(*_):
    global left
    left -= 1
    if left == 0:
        os.kill(os.getpid(), signal.SIGKILL)
def connect(*args, real=sqlite3.connect, **options):
    connection = real(*args, **options)
    connection.set_trace_callback(lambda sql: sql == "COMMIT" and step())
    return connection
sqlite3.connect = connect
sys.addaudithook(lambda event, _: event in ("os.rename", "os.link", "os.remove") and step())
main()
"""

# Waits once it has loaded, so that kills land in the work rather than in the imports.
BUSY = """
import sys
from pathlib import Path
from pki.authority import Authority
from pki.grant import Grant
ca = Authority.open(Path("ca"))
input("ready\\n")
for n in range(10_000):
    name = f"{sys.argv[1]}-{n}"
    ca.issue(name, Grant(), Path(name))
    ca.revoke(name)
    print(name, flush=True)
"""


def assert_consistent(ca):
    """No file is half written, none is unknown to the ledger, and the CRL agrees with it."""
    (root,) = read_certificates(Path("ca/ca.pem"))
    assert ca.crl().is_signature_valid(root.public_key())
    entries = ca.json("list --all")["certificates"]
    assert ca.on_crl() == {each["serial"] for each in entries if each["status"] == "revoked"}
    serials = {each["serial"] for each in entries}
    assert {ca.serial(path.parent) for path in Path().glob("*/cert.pem")} <= serials
    for key in Path().glob("*/key.pem"):
        assert load_private_key(key).public_key() == ca.certificate(key.parent).public_key()
    with closing(sqlite3.connect("ca/ledger.sqlite")) as ledger:
        assert ledger.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    return entries


def test_20_commands_at_once_lose_nothing(ca):
    for n in range(10):
        ca.run(f"issue old{n} --tools a")
    lines = [line for n in range(10) for line in (f"issue new{n} --tools a", f"revoke old{n}")]
    commands = [[sys.executable, "-m", "pki.cli", *line.split()] for line in lines]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    assert [process.wait() for process in processes] == [0] * 20
    assert ca.on_crl() == {ca.serial(f"old{n}") for n in range(10)}
    assert len(assert_consistent(ca)) == 20


@pytest.mark.parametrize("line", ["issue new{n} --tools a", "revoke old{n}"])
def test_death_before_each_step(ca, line):
    for n in itertools.count(1):
        Authority.open(Path("ca")).issue(f"old{n}", Grant(), Path(f"old{n}"))
        command = [sys.executable, "-c", DYING, str(n), *line.format(n=n).split()]
        status = subprocess.run(command, capture_output=True, check=False).returncode
        assert_consistent(ca)
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert n > 3
    assert not [name for name in os.listdir("ca") if name.startswith(".")]


def test_death_in_init_leaves_a_whole_ca_or_none(cli):
    for n in itertools.count(1, 2):
        command = [sys.executable, "-c", DYING, str(n), "init", "--no-passphrase"]
        subprocess.run(command, capture_output=True, check=False)
        if Path("ca").exists():
            break
    assert n > 3
    cli.run("issue alice --tools a")
    assert len(assert_consistent(cli)) == 1


def test_kill_9_at_random_moments(ca):
    chance, confirmed = random.Random(4), set()
    for batch in range(6):
        commands = [[sys.executable, "-c", BUSY, f"w{batch}{n}"] for n in range(3)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [subprocess.Popen(command, **pipes) for command in commands]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            print(file=worker.stdin, flush=True)
        for worker in workers:
            time.sleep(chance.uniform(0, 0.15))
            worker.kill()
            confirmed |= set(worker.communicate()[0].split())
            assert worker.returncode == -signal.SIGKILL
        assert {ca.serial(name) for name in confirmed} <= ca.on_crl()
        assert_consistent(ca)
