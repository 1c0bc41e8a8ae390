"""`explain` gives the gateway's answer. It, `check`, `lock` and a failed reload change nothing."""

import json
import sqlite3
from contextlib import closing

import pytest
import yaml

from mtlsgw.store import commits
from tests.controls.scenario import HELD, Scenario, held
from tests.support.gateway import eventually


def explain(gateway, identity, tool, **arguments):
    done = gateway.run("explain", identity, tool, json.dumps(arguments), "--json")
    answer = json.loads(done.stdout)
    assert done.returncode == (answer["decision"] == "refused")
    return answer


def stored(gateway):
    with closing(sqlite3.connect(gateway.state / "store.db")) as database:
        return database.execute("SELECT * FROM records ORDER BY kind, key").fetchall()


@pytest.mark.parametrize(
    ("attributes", "tool", "reason"),
    [
        ({"delegate": "true"}, "echo", "token_required"),
        ({}, "t_echo", "attribute_unusable"),
        ({"tenant": "acme"}, "t_echo", None),
        ({}, "l_echo", "login_required"),
    ],
)
def test_explain_gives_the_gateways_own_refusal(gateway, attributes, tool, reason):
    backends = {
        "b": gateway.backend(),
        "t": gateway.backend(prefix="t_", env={"TENANT": "{{cert:tenant}}"}),
        "l": gateway.backend(prefix="l_", env={"TOKEN": "{{user-secret:token}}"}),
    }
    client = gateway.start(backends=backends).client("al", tools=["*/*"], attributes=attributes)
    answer, real = explain(gateway, client.identity, tool), client.call(tool)
    assert answer["reason"] == real.reason == reason
    if reason:
        assert answer["message"] == (real.error["message"] if real.error else real.text)


def test_explain_follows_an_approval_without_asking_for_it_or_using_it(gateway):
    scenario = Scenario(gateway)
    alice = scenario.open({"echo": HELD, "remember": {"dedupe": "1h"}})
    assert explain(gateway, alice.identity, "echo")["decision"] == "held" and not scenario.pending()
    id = scenario.approved(alice, "echo")
    assert explain(gateway, alice.identity, "echo")["decision"] == "allowed"
    assert scenario.show(id)["state"] == "approved" and alice.call("echo").reason is None
    scenario.decide(held(alice.call("echo")), approve=False)
    assert explain(gateway, alice.identity, "echo")["reason"] == "approval_denied"
    alice.call("remember")
    assert "duplicate" in json.dumps(explain(gateway, alice.identity, "remember")["facts"])


def test_explain_takes_the_zip_that_the_ca_made(gateway):
    gateway.start(backends={"b": gateway.backend()})
    issue = ("issue", "alice", "--tools", "echo", "--zip", "--url", gateway.url)
    assert gateway.run(*issue, program="mtlsgw-ca").returncode == 0
    answer = explain(gateway, "alice.zip", "echo")
    assert answer["decision"] == "allowed" and answer["facts"][0]["text"].startswith("alice,")
    assert explain(gateway, "alice.zip", "sleep")["reason"] == "tool_not_allowed"


def test_a_draft_with_the_live_state_has_no_effect_on_the_live_gateway(gateway):
    alice = gateway.start(backends={"b": gateway.backend()}).client("alice")
    assert alice.call("echo").reason is None
    for awaited in ("keys_seen", "recent-use"):  # The call causes these in the background.
        eventually(lambda: any(kind.startswith(awaited) for kind, *_ in stored(gateway)))  # noqa: B023
    before, bob = stored(gateway), gateway.issue("bob", tools=["echo"])
    draft = {"lock_file": "draft.lock", "backends": {"b": gateway.backend("--tools", "echo")}}
    (gateway.site / "draft.yaml").write_text(yaml.safe_dump(gateway.settings | draft))
    for command in (["lock"], ["check"], ["explain", bob, "echo", "{}"]):
        done = gateway.run(*command, "--config", "draft.yaml")
        assert done.returncode == 0, done.stderr
    assert "another gateway" in gateway.run("serve", "--config", "draft.yaml").stderr
    live = "crl", commits.KIND  # The live gateway saves the CA's new CRL, and counts that commit.
    assert [row for row in stored(gateway) if row[0] not in live] == [
        row for row in before if row[0] not in live
    ]
    assert gateway.reload()
    gateway.stop()
    assert gateway.start().connect(alice.identity).call("echo").reason is None


def test_a_reload_that_fails_leaves_the_store_as_it_was(gateway):
    gateway.start(backends={"b": gateway.backend()})
    live = gateway.settings
    gateway.configure(**live, lock_file="new.lock")
    assert gateway.run("lock").returncode == 0
    before = stored(gateway)
    assert not gateway.reload(tls={"cert": "server/cert.pem", "key": "missing.pem"})
    assert stored(gateway) == before
    gateway.configure(**live)
    assert gateway.reload()
    gateway.stop()
    assert gateway.start().client("alice").call("echo").reason is None
