"""Nodes and the database going away, under load."""

import itertools
import json
import signal
import socket
import threading
from collections import Counter
from contextlib import closing, contextmanager

import httpx2
import pytest

from tests.client.stdio_client import Connect, enrol, legacy, modern, reason_of
from tests.controls.scenario import KEY
from tests.gateway.helpers import in_flight
from tests.support.gateway import Client, eventually, tls_context

pytestmark = pytest.mark.outside

BALANCED = {"balancers": ["127.0.0.1"]}


class Load:
    """Calls through `mtlsgw connect`, several at a time, each known by its number."""

    def __init__(self, fleet, url, versions=(modern, legacy, modern), keyed=False):
        self.ends, self.keyed = {}, keyed
        self._numbers, self._stop = itertools.count(), threading.Event()
        self.relays = []
        for n, version in enumerate(versions):
            relay = Connect("--identity", enrol(fleet.nodes[0], f"user{n}"), "--url", url)
            self.relays.append((fleet.cleanup.enter_context(closing(relay)), version))
            if version is legacy:
                relay.shake_hands()
        self.sent = [(relay, version, []) for relay, version in self.relays]
        self._done = [0] * len(versions)

    def _work(self, index):
        relay, version, sent = self.sent[index]
        while not self._stop.is_set():
            numbers = [next(self._numbers) for _ in range(4)]
            sent += numbers
            relay.send(*(self.request(version, number) for number in numbers))
            for number in numbers:
                answer = relay.expect(id=number)
                failed = "error" in answer or answer["result"].get("isError")
                self.ends[number] = reason_of(answer) if failed else "ok"
            self._done[index] += 1

    def request(self, version, number):
        meta = {"_meta": {KEY: f"key{number}"}} if self.keyed and number % 2 else {}
        return version(number, "tools/call", name="echo", arguments={"text": str(number)}, **meta)

    @contextmanager
    def running(self):
        workers = [threading.Thread(target=self._work, args=[n]) for n in range(len(self.relays))]
        for worker in workers:
            worker.start()
        try:
            self.goes_on()
            yield self
            self.goes_on()
        finally:
            self._stop.set()
            for worker in workers:
                worker.join()
        assert len(self.ends) == next(self._numbers)

    def goes_on(self):
        before = list(self._done)
        eventually(
            lambda: all(now > then + 3 for now, then in zip(self._done, before, strict=True))
        )

    def numbers(self, end):
        return {number for number, each in self.ends.items() if each == end}


def replayed(answer):
    return answer["result"]["_meta"]["mtlsgw/replayed"]


def ran_once(fleet):
    runs = Counter(int(each["text"]) for each in fleet.runs() if "text" in each)
    assert set(runs.values()) == {1}
    return set(runs)


def assert_whole_log(fleet):
    for node in fleet.nodes:
        assert node.stop() == 0
        assert fleet.shipped(node) == node.lines()
    done = fleet.nodes[0].run("audit", "verify", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    chains = json.loads(done.stdout)["chains"]
    assert [(c["node"], c["last"], c["closed"]) for c in chains] == [
        (node.name, len(node.lines()), True) for node in fleet.nodes
    ]


@pytest.mark.parametrize("by", ["source", "roundrobin"])
def test_a_rolling_restart_fails_no_call(fleet, by):
    nodes = fleet.start(**BALANCED)
    with Load(fleet, fleet.balance(by), keyed=True).running() as load:
        for node in nodes:
            assert node.stop() == 0
            load.goes_on()
            node.start()
            load.goes_on()
    assert set(load.ends.values()) == {"ok"}
    assert ran_once(fleet) == set(load.ends)
    assert sum(bool(node.audit(tool="echo")) for node in nodes) > 1
    assert_whole_log(fleet)


def test_killing_a_node_fails_only_its_calls_in_flight(fleet):
    nodes = fleet.start(**BALANCED)
    load = Load(fleet, fleet.balance("roundrobin"))
    for relay, version in load.relays:
        relay.send(version("long", "tools/call", name="sleep", arguments={"seconds": 12}))
    eventually(lambda: len(fleet.runs()) == 3)
    victim = next(node for node in nodes if node.audit(tool="sleep"))
    hit = {record["identity"] for record in victim.audit(tool="sleep")}
    with load.running():
        victim.stop(signal.SIGKILL)
    lost = [
        "error" in (a := r.expect(id="long")) or "isError" in a["result"] for r, _ in load.relays
    ]
    assert lost == [f"user{n}" in hit for n in range(3)] and not all(lost)
    assert set(load.ends.values()) <= {"ok", "outcome_unknown"}
    assert len(load.numbers("outcome_unknown")) <= 4 * len(hit)
    assert load.numbers("ok") <= ran_once(fleet)
    victim.start()
    assert_whole_log(fleet)


def test_restarting_the_database_loses_no_record_and_runs_nothing_twice(fleet):
    nodes = fleet.start(**BALANCED)
    with Load(fleet, fleet.balance("roundrobin"), keyed=True).running() as load:
        for _ in range(2):
            with fleet.postgres.stopped():
                load.goes_on()
            eventually(lambda: all("store_ok 1" in n.monitored("/metrics").text for n in nodes))
            load.goes_on()
    refused = load.numbers("store_unavailable")
    assert refused and refused | load.numbers("ok") == set(load.ends)
    assert all(number % 2 for number in refused)  # No plain call was.
    assert ran_once(fleet) == load.numbers("ok")
    # Keys outlast the restarts, wherever they are repeated.
    for relay, version, numbers in load.sent:
        for number in [n for n in numbers if n % 2][:6]:
            assert replayed(relay.ask(load.request(version, number)))
    assert_whole_log(fleet)
    shown = nodes[0].run("audit", "show", "--json", "--tool", "echo", "--outcome", "ok").stdout
    assert sum("replay_of" not in row for row in shown.splitlines()) == len(ran_once(fleet))


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_plain_calls_outlast_an_outage_by_the_stated_time_and_no_longer(fleet, outage):
    backend = {"tools": {"remember": {"rate": "100/s"}}}
    (node,) = fleet.start(1, backend, limits={"store_outage": "12s"})
    (alice,), (admin,) = fleet.everywhere("alice"), fleet.admins()
    waiting = in_flight(node, alice)
    with getattr(fleet.postgres, outage)():
        assert alice.call("echo").reason is None
        assert alice.call("remember").reason == "store_unavailable"
        if outage == "stopped":
            assert "store cannot be reached" in admin.http.get("/api/v1/status").text
        assert waiting.result(30).reason == "store_unavailable"
        refused = node.connect(alice.identity).call("echo")
        assert refused.reason == "store_unavailable" and "blocked" in refused.error["message"]
        assert node.monitored("/readyz").status_code == 503
    eventually(lambda: node.monitored("/readyz").status_code == 200)
    assert node.connect(alice.identity).call("remember").reason is None
    assert_whole_log(fleet)


def test_a_block_made_while_a_node_was_cut_off_holds_when_it_is_back(fleet):
    first, second = fleet.start(2)
    alice, admins = fleet.everywhere("alice"), fleet.admins()
    assert alice[1].call("echo").reason is None
    second.process.send_signal(signal.SIGSTOP)
    try:
        cut = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
        fleet.postgres.sql(cut, parameters=[fleet.database])
        eventually(lambda: admins[0].http.post("/api/v1/block", json={"name": "alice"}).is_success)
    finally:
        second.process.send_signal(signal.SIGCONT)
    eventually(lambda: alice[1].call("echo").reason == "blocked")
    assert first.process.poll() is None


def test_the_log_has_the_clients_address_and_only_balancers_are_believed(fleet):
    nodes = fleet.start(**BALANCED)
    identity = nodes[0].issue("alice", tools=["*/*"])

    def call_from(address, url):
        client = Client(url, identity, "2026-07-28", {}, True)
        transport = httpx2.HTTPTransport(verify=tls_context(identity), local_address=address)
        client.http.close()
        with httpx2.Client(base_url=url, transport=transport, timeout=30) as client.http:
            assert client.call("echo").reason is None

    url = fleet.balance()
    for address in ["127.0.0.7"] * 3:
        call_from(address, url)
    seen = [[r["address"] for r in node.audit(tool="echo", type="decision")] for node in nodes]
    assert sorted(seen) == [[], [], ["127.0.0.7"] * 3]

    call_from("127.0.0.8", nodes[0].url)
    with socket.create_connection(("127.0.0.1", nodes[0].port), 30, ("127.0.0.8", 0)) as direct:
        direct.sendall(b"PROXY TCP4 127.0.0.9 127.0.0.1 1 2\r\n")
        eventually(lambda: nodes[0].audit(method="handshake", address="127.0.0.8"))
    assert not nodes[0].audit(address="127.0.0.9")
