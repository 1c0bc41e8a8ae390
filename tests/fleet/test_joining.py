"""From one gateway to a fleet, and who may join it."""

import errno
import json
import os
import shutil
import tarfile

import pytest

from pki.grant import Role
from tests.controls.scenario import KEY, replayed
from tests.fleet.rig import FLEET, give_secrets
from tests.sandbox.site import HIDDEN
from tests.store.server import PASSWORD
from tests.support.gateway import LEGACY, eventually

pytestmark = pytest.mark.outside


def refusal(node, *command):
    done = node.run(*command)
    assert done.returncode == 1 and "w0rd" not in done.stderr + done.stdout
    return done.stderr + done.stdout


def test_a_lone_gateway_moves_over_with_all_that_it_had(fleet):
    lone = fleet.add()
    backends = {"b": lone.backend(env={"TOKEN": "{{secret:token}}"})}
    lone.configure(backends=backends)
    assert lone.run("secrets", "set", "token", input="the-operators-token").returncode == 0
    assert lone.run("secrets", "grant", "token", "b").returncode == 0
    lone.start()
    alice, mallory = lone.client("alice", LEGACY), lone.issue("mallory", tools=["*/*"])
    admin = lone.issue("root", roles=Role.ADMIN)
    assert lone.run("block", "mallory", identity=admin).returncode == 3  # She never connected.
    assert alice.call("echo", meta={KEY: "k"}, text="before").text == "before"

    url = fleet.postgres.url(fleet.database, password=None)
    store = url.replace("mtlsgw@", "mtlsgw:{{secret:password}}@")
    lone.configure(backends=backends, store=store)
    assert lone.run("store", "secret", "password", input=PASSWORD + "\r\n").returncode == 0
    assert "another gateway" in refusal(lone, "store", "migrate")
    lone.stop()
    assert "mtlsgw store migrate" in refusal(lone, "serve")
    moved = json.loads(lone.run("store", "migrate", "--json").stdout)["records"]
    assert (moved["block"], moved["secret"], moved["run"]) == (1, 1, 1)
    assert moved["backend-history"] == 1
    # As if it had been interrupted between the commit and setting the file aside.
    (lone.state / "store.migrated.db").rename(lone.state / "store.db")
    assert lone.run("store", "migrate").returncode == 0
    assert not lone.start().audit(event="store_went_back")

    second = fleet.add()
    second.configure(backends=backends, **FLEET)
    assert "lacks the fleet's key" in refusal(second, "serve")
    key = lone.run("store", "key").stdout
    assert second.run("store", "secret", "store-key", input=key).returncode == 0
    there = second.start().connect(alice.identity, LEGACY)
    there.headers = alice.headers
    assert replayed(there.call("echo", meta={KEY: "k"}, text="before"))
    assert "TOKEN" in there.call("inspect").json["env"]
    assert second.connect(mallory).call("echo").reason == "blocked"
    eventually(lambda: "admin/block" in second.run("audit", "show", "--json").stdout)

    lone.stop()  # Its old store knows nothing of its time in the fleet.
    (lone.state / "store.migrated.db").rename(lone.state / "store.db")
    lone.configure(backends=backends)
    assert lone.start().audit(event="store_went_back")


def test_nothing_is_migrated_under_another_key_or_into_a_fleet_at_work(fleet):
    fleet.start(1)
    lone = fleet.add()
    lone.configure()
    assert lone.run("secrets", "set", "token", input="the-operators-token").returncode == 0
    own_key = lone.run("store", "key").stdout
    lone.configure(**FLEET)
    assert "opens only with the key" in refusal(lone, "store", "migrate")
    give_secrets(lone, fleet.postgres.url(fleet.database), own_key)
    assert "already in use" in refusal(lone, "store", "migrate")
    assert (lone.state / "store.db").exists()


def test_every_host_command_uses_the_fleets_store(fleet):
    first, second = fleet.start(2)
    alice = first.issue("alice", tools=["*/*"])
    assert first.run("secrets", "set", "token", input="the-operators-token").returncode == 0
    assert "token" in second.run("secrets", "list").stdout
    for command in (["check"], ["lock"], ["explain", alice, "echo"], ["backup", "state.tar"]):
        done = second.run(*command)
        assert done.returncode == 0, done.stdout + done.stderr
    with tarfile.open(second.site / "state.tar") as archive:
        assert "audit/audit.jsonl" in archive.getnames()
    assert not [*second.state.glob("store.db*"), *second.state.glob("keys/master.key")]
    assert not second.reload(store_key="{{secret:other}}") and "restart" in second.log


def test_the_password_and_the_key_are_nowhere_that_a_backend_or_a_reader_can_look(fleet):
    (node,) = fleet.start(1)
    seen = json.dumps(node.client("alice").call("inspect").json)
    peek = f"cat {node.state}/keys/store-url.secret >&2"
    assert node.reload(backends={"peek": {"command": ["sh", "-c", peek]}})
    assert (node.state / "keys" / "store-url.secret").exists()
    eventually(lambda: os.strerror(getattr(errno, HIDDEN)) in node.log)
    node.stop()
    files = [path for path in (node.state / "audit").rglob("*") if path.is_file()]
    for text in [seen, node.log, *(path.read_text() for path in files)]:
        assert "w0rd" not in text and "5e5e5e5e" not in text


def test_a_node_starts_only_on_a_server_that_checks_it(fleet):
    node, postgres = fleet.add(), fleet.postgres
    node.configure(**FLEET)
    give_secrets(node, postgres.url(fleet.database, "open"))
    assert "neither a password nor a certificate" in refusal(node, "serve")
    give_secrets(node, postgres.url(fleet.database, password="wrong w0rd"))
    assert "password authentication failed" in refusal(node, "check")

    shutil.copytree(postgres.folder / "client", node.site / "db")
    url = postgres.url(fleet.database, "certified", None) + "?sslmode=verify-full"
    url += "&sslrootcert=db/ca.pem&sslcert=db/cert.pem&sslkey="
    node.configure(store=url + "db/key.pem", backends={"b": node.backend()})
    assert "a backend might read the key" in refusal(node, "serve")
    shutil.move(node.site / "db" / "key.pem", node.state / "keys" / "db.key")
    node.configure(**node.settings | {"store": url + "state/keys/db.key"})
    assert node.start().client("alice").call("echo", meta={KEY: "k"}, text="hi").text == "hi"
