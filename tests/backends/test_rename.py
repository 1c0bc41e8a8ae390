"""What a renamed backend's people kept under its old name."""

from contextlib import closing

from mtlsgw.secrets import broker
from mtlsgw.store.store import Store
from tests.backends.parts import ADMIN, handwritten, log_in
from tests.sandbox.site import caller
from tests.support.gateway import eventually

ENV = {"TOKEN": "{{user-secret:token}}", "KEY": "{{secret:key}}"}


def home(gateway, backend, name):
    return min(gateway.state.glob(f"homes/{backend}/{name}-*"))


def test_check_and_status_name_the_command_that_moves_homes_logins_and_grants(gateway):
    backend, admin = handwritten(gateway, env=ENV), gateway.issue("admin", **ADMIN)
    gateway.configure(backends={"b": backend})
    gateway.run("secrets", "set", "key", input="the-operators-key")
    gateway.run("secrets", "grant", "key", "b")
    log_in(alice := gateway.start().client("alice"))
    assert alice.call("who").reason is None
    (home(gateway, "b", "alice") / "notes").write_text("hers")
    gateway.configure(backends={"new": backend})
    assert "`mtlsgw move b new`" in gateway.run("check").stderr
    assert "reload" in gateway.run("move", "b", "new", identity=admin).stderr
    assert gateway.reload()
    assert "1 home, 1 login and 1 secret's grant" in gateway.run("status", identity=admin).stdout
    moved = gateway.run("move", "b", "new", identity=admin)
    assert moved.stdout == "Moved from b to new: 1 home, 1 login and 1 secret's grant.\n"
    eventually(lambda: alice.call("who").reason is None)
    assert (home(gateway, "new", "alice") / "notes").read_text() == "hers"
    assert "mtlsgw move" not in gateway.run("status", identity=admin).stdout
    assert gateway.audit(method="admin/move", decision="allowed")
    assert gateway.reload(backends={"b": backend})
    assert "`mtlsgw move new b`" in gateway.run("status", identity=admin).stdout


def test_a_home_that_was_made_since_is_replaced_only_if_asked_and_is_kept(gateway):
    admin = gateway.issue("admin", **ADMIN)
    other = gateway.backend(prefix="o_")
    alice = gateway.start(backends={"b": handwritten(gateway), "other": other}).client("alice")
    alice.call("who")
    (home(gateway, "b", "alice") / "notes").write_text("old")
    assert gateway.reload(backends={"new": handwritten(gateway), "other": other})
    pid = eventually(lambda: (answer := alice.call("who")).reason is None and answer.json)
    (notes := home(gateway, "new", "alice") / "notes").write_text("new")
    assert gateway.run("move", "b", "other", identity=admin).returncode == 1
    assert "--replace" in gateway.run("move", "b", "new", identity=admin).stderr
    assert (notes.read_text(), alice.call("who").json) == ("new", pid)
    assert gateway.run("move", "b", "new", "--replace", identity=admin).returncode == 0
    assert notes.read_text() == "old" and alice.call("who").json != pid
    assert {each.read_text() for each in gateway.state.glob("homes/*/*/notes")} == {"old", "new"}
    gateway.run("block", "alice", identity=admin)
    gateway.run("forget", "alice", identity=admin)
    assert list(gateway.state.glob("homes/*/*/notes")) == []


def test_a_login_is_not_taken_for_that_of_a_backend_whose_name_ends_alike(tmp_path):
    keys = [broker._user_key(caller("alice"), "token", backend) for backend in ("git", "cgit")]

    def log_out(records):
        for key in keys:
            records.put(broker.USERS, key, b"sealed")
        broker.forget_login(records, "alice", "git")
        return list(records.scan(broker.USERS))

    with closing(Store.open(tmp_path)) as store:
        assert store.transact_here(log_out) == keys[1:]


def renamed_after_a_backup(gateway):
    """Alice's and an admin's identities, and a backup from when `new` was still `b`."""
    backend, admin = handwritten(gateway, env=ENV), gateway.issue("admin", **ADMIN)
    gateway.configure(backends={"b": backend})
    for name in ("key", "spare"):
        gateway.run("secrets", "set", name, input=f"the-operators-{name}")
        gateway.run("secrets", "grant", name, "b")
    log_in(alice := gateway.start().client("alice"))
    gateway.run("backup", backup := gateway.folder / "backup.tar")
    assert gateway.reload(backends={"new": backend})
    return alice.identity, admin, backup


def test_a_logout_before_the_move_removes_the_login_under_the_old_name(gateway):
    alice, admin, _ = renamed_after_a_backup(gateway)
    assert gateway.run("login", "new", "--forget", identity=alice).stdout == "Removed: token.\n"
    assert "0 logins" in gateway.run("move", "b", "new", identity=admin).stdout


def test_a_restore_from_before_the_move_keeps_a_later_logout(gateway):
    alice, admin, backup = renamed_after_a_backup(gateway)
    assert "1 login" in gateway.run("move", "b", "new", identity=admin).stdout
    gateway.run("login", "new", "--forget", identity=alice)
    gateway.stop()
    assert gateway.run("restore", backup, "--yes").returncode == 0
    assert "0 logins" in gateway.start().run("move", "b", "new", identity=admin).stdout


def test_a_restore_does_not_take_a_moved_grant_for_a_withdrawn_one(gateway):
    alice, admin, backup = renamed_after_a_backup(gateway)
    assert "2 secret's grants" in gateway.run("move", "b", "new", identity=admin).stdout
    assert gateway.run("secrets", "ungrant", "spare", "new").returncode == 0
    gateway.stop()
    assert "--replace` again for: b." in gateway.run("restore", backup, "--yes").stdout
    assert "1 secret's grant" in gateway.start().run("move", "b", "new", identity=admin).stdout
    client = gateway.connect(alice)
    eventually(lambda: client.call("who").reason is None)
