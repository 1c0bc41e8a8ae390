"""Blocks that a store has lost, from the audit log or from memory."""

import json
import random
from contextlib import closing

import pytest

from mtlsgw.audit.reader import Reader
from mtlsgw.audit.replay import read_acts, replay_blocks
from mtlsgw.identity.blocks import covers_until, new_block, put_back, read_blocks
from mtlsgw.store.store import Store
from pki.grant import Role


@pytest.fixture
def store(tmp_path):
    with closing(Store.open(tmp_path / "other")) as store:
        yield store


def replay(store, folder, start=0):
    acts = read_acts(Reader(folder), start, verified=True)
    store.transact_here(lambda records: replay_blocks(records, acts))
    return store.transact_here(read_blocks)


def test_a_replay_gives_the_blocks_that_the_gateway_has(gateway, store):
    gateway.start(backends={"b": gateway.backend()})
    admin, eve = gateway.client("admin", roles=Role.ADMIN), gateway.client("eve")

    def act(verb, client=admin, **body):
        return client.http.post(f"/api/v1/{verb}", json=body).status_code

    act("block", name="early")
    store.transact_here(lambda r: put_back(r, admin.http.get("/api/v1/blocks").json()))
    start = gateway.audit()[-1]["seq"] + 1
    act("unblock", name="Early")
    act("block", name="cafe", note="a name that reads as a serial")
    act("block", serial="0A:BC")
    act("block", name="token/" + "x" * 700, issued_before=1e9)
    act("block", name="back")
    act("unblock", name="back")
    assert (act("block", name="a/b"), act("block", eve, name="admin")) == (400, 403)
    eve.request("admin/block", {"name": "admin"})
    eve.call("echo", text='"method":"admin/block","decision":"allowed","tool":"admin"')

    wanted = admin.http.get("/api/v1/blocks").json()
    assert len(wanted) == 3
    for _ in range(2):
        assert list(replay(store, gateway.state / "audit", start).values()) == wanted


def write_log(folder, *acts):
    """Each act is a method, a target, and its result's fields: None if it has no result."""
    lines = []
    for number, (method, target, result) in enumerate(acts):
        start = {"time": "2027-01-01T00:00:00.000Z"}
        decision = {"type": "decision", "request": f"{number:016}", "identity": "admin"}
        decision |= {"method": f"admin/{method}", "tool": target, "decision": "allowed"}
        lines.append({"seq": len(lines) + 1, **start, **decision})
        if result is not None:
            ended = {"type": "result", "request": decision["request"], "of": len(lines)}
            lines.append({"seq": len(lines) + 1, **start, **ended, "outcome": "ok", **result})
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (folder / "audit.jsonl").write_text(text)
    return folder


def test_doubt_ends_in_a_block(tmp_path, store):
    stored = [new_block(name=name, by="other", at=5) for name in ("newer", "unsure")]
    store.transact_here(lambda records: put_back(records, stored))
    log = write_log(
        tmp_path,
        ("block", "crashed", None),
        ("block", "kept", {}),
        ("unblock", "kept", None),
        ("block", "newer", {"block_at": 1}),
        ("unblock", "newer", {"block_at": 1}),
        ("unblock", "unsure", {}),
        ("block", "cafe", {}),
        ("block", "lifted", {}),
        ("unblock", "lifted", {}),
        ("block", "failed", {"outcome": "failed"}),
    )
    names = ["cafe", "crashed", "kept", "newer", "unsure"]
    assert list(replay(store, log)) == [*(f"name/{name}" for name in names), "serial/cafe"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1, 0, 1, 0)])
def test_a_block_that_another_node_lifted_stays_lifted_in_any_order(tmp_path, store, order):
    blocked = [("bob", 1), ("bob", 2), ("eve", 3), ("eve", 5)]
    logs = (
        [("block", name, {"block_at": at}) for name, at in blocked],
        [("unblock", "bob", {"block_at": 2}), ("unblock", "eve", {"block_at": 3})],
    )
    for node in order:
        in_force = replay(store, write_log(tmp_path, *logs[node]))
    assert list(in_force) == ["name/eve"]


def test_a_replay_names_the_blocks_that_it_could_not_lift(tmp_path, store):
    acts = read_acts(Reader(write_log(tmp_path, ("unblock", "bob", {}))), 0, verified=True)
    store.transact_here(lambda records: put_back(records, [new_block(name="bob", by="a", at=5)]))
    assert store.transact_here(lambda records: replay_blocks(records, acts)) == ["name/bob"]


def test_an_act_counts_by_when_it_ended(tmp_path, store):
    log = write_log(tmp_path, ("block", "before", {}), ("block", "during", {}))
    assert list(replay(store, log, start=4)) == ["name/during"]


def test_blocks_put_back_in_any_order_leave_the_widest(store):
    chance = random.Random(1)
    known = [
        new_block(name=f"n{at % 20}", issued_before=chance.choice([None, 1, 2, 3]), by="a", at=at)
        for at in range(60)
    ]
    store.transact_here(lambda records: put_back(records, chance.sample(known, len(known))))
    assert store.transact_here(lambda records: put_back(records, known)) == []
    for entry in store.transact_here(read_blocks).values():
        same = [each for each in known if each["name"] == entry["name"]]
        assert covers_until(entry) == max(map(covers_until, same))
        assert entry["at"] == same[-1]["at"]
