"""A store that is lost or damaged."""

import sqlite3
from contextlib import closing

import pytest

from mtlsgw.audit.writer import AuditLog
from mtlsgw.settings.model import Audit
from pki.grant import Role
from tests.controls.scenario import EVERY_TOOL, HELD, held
from tests.ops.guide import first_release


def execute(gateway, *statement):
    with closing(sqlite3.connect(gateway.state / "store.db")) as store, store:
        return store.execute(*statement).rowcount


LOSSES = {
    "removed": lambda gateway: (gateway.state / "store.db").unlink(),
    "truncated": lambda gateway: (gateway.state / "store.db").write_bytes(b""),
    "overwritten": lambda gateway: (gateway.state / "store.db").write_bytes(b"x" * 5000),
    "emptied": lambda gateway: execute(gateway, "DELETE FROM records"),
    "no key": lambda gateway: (gateway.state / "keys" / "master.key").unlink(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_store_is_never_replaced_unasked(gateway, loss):
    gateway.start().stop()
    LOSSES[loss](gateway)
    commands = [["secrets", "list"], ["check"], ["backup", "state.tar"]]
    commands += [["store", "key"]] if loss == "no key" else []
    for command in [*(commands if loss in ("removed", "no key") else ()), ["serve"]]:
        done = gateway.run(*command)
        assert done.returncode == 1 and "mtlsgw restore FILE" in done.stdout + done.stderr, command
    if loss != "overwritten":
        assert "To start afresh" in done.stderr
        (gateway.state / "audit").rename(gateway.state / "audit.old")
        gateway.start()


def test_an_older_copy_of_the_store_opens_no_approval_again(gateway):
    gateway.start(backends={"b": gateway.backend(tools={"echo": HELD})}, approvals={"wait": "0s"})
    alice, boss = gateway.issue("alice", tools=["*/*"]), gateway.issue("boss", approves=EVERY_TOOL)
    admin = gateway.issue("admin", roles=Role.ADMIN)
    first = held(gateway.connect(alice).call("echo", text="once"))
    decision = {"id": first, "approve": True}
    assert gateway.connect(boss).http.post("/api/v1/approvals/decide", json=decision).is_success
    gateway.stop()
    old = (gateway.state / "store.db").read_bytes()
    assert gateway.start().connect(alice).call("echo", text="once").text == "once"
    gateway.stop()
    (gateway.state / "store.db").write_bytes(old)
    assert gateway.start().run("confirm", identity=admin).returncode == 0
    assert held(gateway.connect(alice).call("echo", text="once")) != first
    assert len(gateway.received()) == 1


@pytest.mark.outside
def test_an_emptied_store_of_the_first_release_lifts_no_block(gateway, tmp_path):
    with first_release(tmp_path):
        gateway.start().run("block", "mallory", identity=gateway.issue("admin", roles=Role.ADMIN))
        gateway.stop()
    LOSSES["emptied"](gateway)
    assert "every block would be lost" in gateway.run("serve").stderr


def test_a_first_start_that_failed_is_no_history(gateway):
    AuditLog(gateway.state, Audit(), b"").close()
    gateway.start()


@pytest.mark.parametrize("value", [b"\xff", b"\xa0", b"\x01"])
def test_damaged_caches_are_rebuilt(gateway, value):
    gateway.start(backends={"b": gateway.backend()})
    admin, alice = gateway.issue("admin", roles=Role.ADMIN), gateway.client("alice")
    assert alice.call("echo", text="hi").text == "hi"
    gateway.run("block", "mallory", identity=admin)
    gateway.stop()
    damage = "UPDATE records SET value = ? WHERE kind IN ('offer', 'lock', 'block', 'keys_seen_v1')"
    assert execute(gateway, damage, (value,)) > 3
    gateway.start()
    assert gateway.connect(alice.identity).call("echo", text="hi").text == "hi"
    assert gateway.client("mallory").call("echo").reason == "blocked"
    assert "its record is damaged" in gateway.run("status", identity=admin).stdout
    gateway.stop()
    assert not execute(gateway, "DELETE FROM records WHERE kind = 'offer' AND value = ?", (value,))


def test_the_webhook_may_not_name_a_secret_of_the_store(gateway):
    store = "postgresql://mtlsgw:{{secret:password}}@localhost/mtlsgw"
    gateway.configure(store=store, approvals={"webhook": "https://localhost/{{secret:password}}"})
    assert "so approvals.webhook may not have it" in gateway.run("serve").stderr
    checked = gateway.run("check")
    assert (checked.stdout + checked.stderr).count("may not have it") == 1
