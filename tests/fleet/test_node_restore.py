"""A node's own backup, and a node whose database is empty."""

import shutil

import pytest

from tests.fleet.rig import give_secrets

pytestmark = pytest.mark.outside


@pytest.mark.parametrize("lost", [None, "audit"])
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


def test_an_empty_database_under_a_node_that_has_run(fleet):
    (node,) = fleet.start(1)
    node.stop()
    give_secrets(node, fleet.postgres.url(fleet.postgres.database()))
    for command in ("check", "serve"):
        done = node.run(command)
        assert done.returncode == 1 and "database is empty" in done.stdout + done.stderr
    (node.state / "audit").rename(node.state / "audit.old")
    node.start()
