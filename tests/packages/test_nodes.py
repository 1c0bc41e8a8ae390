"""All nodes of a fleet run the same versions."""

import pytest

from tests.fleet.conftest import fleet, postgres
from tests.packages.test_install import NPX, calling, upgrade, versions
from tests.support.gateway import eventually

__all__ = ["fleet", "postgres"]
pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]


def test_nodes_agree_on_a_version_and_each_keeps_the_old_one_until_it_has_the_new(fleet, registry):
    first, second = fleet.start(2, lambda node: {"command": NPX})
    clients, admin = fleet.everywhere("alice"), fleet.admins()[1]
    for client in clients:
        eventually(client.tools, 120)
    pinned = fleet.postgres.sql("SELECT key FROM records WHERE kind ~ 'package-f'", fleet.database)
    assert [(node.state / "packages" / pinned[0][0]).is_dir() for node in fleet.nodes] == [True] * 2
    assert len(pinned) == 1

    registry.publish("2.0.0")
    with second.paused():
        assert upgrade(first)[0] == 0
        registry.down = True
    eventually(lambda: versions(clients[0]) == ("2.0.0", 1))
    eventually(lambda: "cannot get its newest" in admin.http.get("/api/v1/status").text, 120)
    registry.publish_helper(2)
    with calling(clients[1]) as answers:
        assert versions(clients[1]) == ("1.0.0", 1)
        registry.down = False
        eventually(lambda: answers and answers[-1].json["version"] == "2.0.0", 200)
    assert versions(clients[1]) == ("2.0.0", 1) and not any(each.reason for each in answers)
    assert "cannot get" not in admin.http.get("/api/v1/status").text
