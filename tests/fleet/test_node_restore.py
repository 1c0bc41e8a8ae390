"""A node's own backup, and a node whose database is empty."""

import shutil

import pytest

from tests.controls.scenario import KEY
from tests.fleet.rig import FLEET, give_secrets

pytestmark = pytest.mark.outside


@pytest.mark.parametrize("lost", [None, "audit", "."])
def test_a_node_gets_its_homes_back_but_not_a_leavers(fleet, lost):
    (node,) = fleet.start(1)
    (admin,), file = fleet.admins(), node.site / "node.tar"
    for name in ("alice", "leaver"):
        assert node.client(name).call("echo", text="hi").text == "hi"
    assert node.run("backup", file).returncode == 0
    for act in ("block", "forget"):
        assert admin.http.post(f"/api/v1/{act}", json={"name": "leaver"}).is_success
    node.stop()
    for folder in filter(None, ["homes", lost]):
        shutil.rmtree(node.state / folder)

    done = node.run("restore", "--yes", file)
    assert done.returncode == 0 and "Its store is in PostgreSQL" in done.stdout
    assert [home.name.split("-")[0] for home in node.state.glob("homes/b/*-*")] == ["alice"]
    assert node.start().client("alice").call("echo", text="hi").text == "hi"
    node.stop()
    assert node.run("audit", "verify").returncode == 0

    node.configure()
    assert "of a fleet's node" in node.run("restore", "--yes", file).stderr


@pytest.mark.parametrize("has_run", [False, True])
def test_a_node_and_its_database_are_both_restored(fleet, has_run):
    (node,) = fleet.start(1)
    (admin,), file = fleet.admins(), node.site / "node.tar"
    dump = fleet.postgres.dump(fleet.database)
    assert node.client("alice").call("echo", {KEY: "once"}, text="hi").text == "hi"
    assert admin.http.post("/api/v1/block", json={"name": "bob"}).is_success
    log = node.lines()
    assert node.run("backup", file).returncode == 0
    node.stop()
    shutil.rmtree(node.state)
    fleet.postgres.restore(fleet.database, dump)
    if has_run:
        give_secrets(node, fleet.postgres.url(fleet.database))
        node.start().stop()

    done = node.run("restore", "--yes", file)
    assert (done.returncode, done.stderr) == (0, "")
    assert node.start().lines()[: len(log)] == log and node.audit(event="store_went_back")
    assert node.client("bob").call("echo").reason == "blocked"
    assert node.client("alice").call("echo", {KEY: "once"}, text="hi").reason == "outcome_unknown"
    assert node.stop() == 0 and fleet.shipped(node) == node.lines()


def test_a_log_with_records_that_the_database_lacks_is_not_set_aside(fleet):
    (node,) = fleet.start(1)
    node.stop()
    assert node.run("backup", "node.tar").returncode == 0
    dump = fleet.postgres.dump(fleet.database)
    shutil.rmtree(node.state / "audit")
    assert node.start().client("alice").call("echo", text="hi").text == "hi"
    node.stop()
    fleet.postgres.restore(fleet.database, dump)
    assert "records that the database lacks" in node.run("restore", "--yes", "node.tar").stderr
    node.start().stop()
    assert "log is the backup's" in node.run("restore", "--yes", "node.tar").stdout
    assert not node.start().audit(event="store_went_back")


def test_a_backup_of_another_fleet_replaces_no_key(fleet):
    node = fleet.add()
    node.configure(store=FLEET["store"])
    for file in ("other.tar", "ours.tar"):
        shutil.rmtree(node.state)
        give_secrets(node, fleet.postgres.url(fleet.postgres.database()))
        node.start().stop()
        assert node.run("backup", file).returncode == 0
    key = node.run("store", "key").stdout
    assert "of another fleet" in node.run("restore", "--yes", "other.tar").stderr
    assert node.run("restore", "--yes", "ours.tar").returncode == 0
    assert node.run("store", "key").stdout == key


def test_a_node_is_not_restored_without_its_database(fleet):
    (node,) = fleet.start(1)
    assert node.run("backup", "node.tar").returncode == 0
    node.stop()
    give_secrets(node, fleet.postgres.url(fleet.database, password="wrong"))
    done = node.run("restore", "--yes", "node.tar")
    assert done.returncode == 1 and "nothing was changed" in done.stderr
    assert not node.audit(event="restored")


def test_an_empty_database_under_a_node_that_has_run(fleet):
    (node,) = fleet.start(1)
    node.stop()
    give_secrets(node, fleet.postgres.url(fleet.postgres.database()))
    for command in ("check", "serve"):
        done = node.run(command)
        assert done.returncode == 1 and "database is empty" in done.stdout + done.stderr
    (node.state / "audit").rename(node.state / "audit.old")
    node.start()
