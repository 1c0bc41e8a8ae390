"""Costly requests and replies at the real daemon. benchmarks/stalls.py times the same loads."""

import json
import random
import re
import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import httpx2
import psutil
import pytest

import mtlsgw
from mtlsgw.offload import bound_arguments
from pki.grant import Role
from tests.gateway.helpers import in_flight, pid_of
from tests.policy.parts import backend, definition
from tests.sandbox.site import PROBE
from tests.support.gateway import LEGACY, MODERN, eventually, free_port

MIB = 2**20
SLOW = {"pattern": "a[ab]{2000}c"}
VERSIONS = pytest.mark.parametrize("version", [MODERN, LEGACY])


def workers_of(gateway):
    children = psutil.Process(gateway.process.pid).children()
    return [c for c in children if c.status() != "zombie" and "mtlsgw.workers" in c.cmdline()]


def buffered(gateway):
    metrics = httpx2.get(f"http://{gateway.settings['monitor']}/metrics", trust_env=False).text
    return float(re.search(r"(?m)^mtlsgw_buffered_bytes (\S+)", metrics)[1])


@VERSIONS
def test_the_rate_applies_before_a_large_body_is_parsed(gateway, version):
    """Parsing would find these too deep."""
    gateway.start(backends={"b": gateway.backend()}, limits={"rate": "3/h"})
    alice, deep = gateway.client("alice", version), json.loads("[" * 70 + "]" * 70)
    answers = [alice.call("echo", text="x" * 5000, a=deep) for _ in range(4)]
    assert answers[0].reason == "too_deep"
    assert (answers[3].reason, answers[3].result["isError"]) == ("rate_limited", True)
    assert ("resultType" in answers[3].result) == (version == MODERN)
    assert gateway.audit(reason="rate_limited")[0]["tool"] == "echo"


def test_a_large_request_counts_once_and_a_malformed_one_counts_too(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"rate": "3/h"})
    alice = gateway.client("alice")
    assert alice.post(b"{").reason == "bad_json"
    reasons = [alice.call("echo", text="x" * 5000).reason for _ in range(3)]
    assert reasons == [None, None, "rate_limited"]


def test_in_flight_applies_before_parsing_but_not_to_an_answer(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"in_flight": 1})
    alice = gateway.client("alice", LEGACY, {"elicitation": {}})
    answer = {"action": "accept", "content": {"text": "x" * 5000}}
    alice.on_request = lambda _: {"result": answer}
    assert alice.call("ask").json == [answer]
    in_flight(gateway, alice)
    assert alice.call("echo", a=[0] * 200_000).reason == "overloaded"


@pytest.mark.parametrize("in_rule", [False, True])
def test_others_are_served_while_a_slow_pattern_is_matched(gateway, in_rule):
    tools = [definition("t", text={} if in_rule else SLOW), definition("other")]
    rules = {"t": {"arguments": {"text": SLOW}}} if in_rule else {}
    gateway.start(backends={"b": backend(gateway, tools, tools=rules)})
    text = "".join(random.Random(0).choices("ab", k=4 * MIB))
    slow = gateway.client("mallory").in_background(lambda client: client.call("t", text=text))
    [worker] = eventually(lambda: workers_of(gateway))
    assert gateway.client("alice").call("other").reason is None and not slow.done()
    worker.send_signal(signal.SIGPROF)  # As when its CPU time is up.
    assert slow.result().reason == "invalid_arguments"
    assert len(gateway.received()) == 1


def test_a_worker_decides_as_the_loop_does(gateway, tmp_path):
    arguments = {
        "text": {"pattern": "^a{0,3000}$|^b*$"},
        "who": {"const": "{{cert:name}}", "default": "{{cert:name}}"},
        "path": {"under": str(tmp_path)},
    }
    tools = [definition("t", *arguments)]
    gateway.start(backends={"b": backend(gateway, tools, tools={"t": {"arguments": arguments}})})
    alice, good = gateway.client("alice"), {"text": "b" * 5000, "path": str(tmp_path / "file")}
    (tmp_path / "link").symlink_to("/etc")
    assert alice.call("t", **good).reason is None and workers_of(gateway)
    for bad in ({"text": "c" * 5000}, {"who": "bob"}, {"path": str(tmp_path / "link")}):
        refused = alice.call("t", **good | bad)
        assert refused.reason == "argument_not_allowed" and next(iter(bad)) in refused.text
    assert [call["params"]["arguments"] for call in gateway.received()] == [good | {"who": "alice"}]


@VERSIONS
def test_a_large_result_is_redacted_in_a_worker(gateway, version):
    gateway.start(backends={"b": gateway.backend(tools={"echo": {"redact": ["ssn"]}})})
    alice, rows = gateway.client("alice", version), [{"ssn": 123, "name": "é" * 20}] * 40_000
    assert alice.call("echo", text='{"ssn": 1}').json == {"ssn": "[redacted]"}
    assert not workers_of(gateway)
    answer = alice.call("echo", text=json.dumps(rows))
    assert answer.json == [rows[0] | {"ssn": "[redacted]"}] * len(rows) and workers_of(gateway)


def test_a_result_that_takes_too_much_memory_to_redact_is_withheld(gateway):
    backends = {"b": gateway.backend(tools={"echo": {"redact": ["ssn"]}})}
    alice = gateway.start(backends=backends, limits={"buffered": "16MiB"}).client("alice")
    wide_row = '[["ssn"],[' + "0," * 3 * MIB + "0]]"  # A row's cells are read all at once.
    assert alice.call("echo", text=wide_row).reason == "reply_too_large"
    assert alice.call("echo", text="ssn: 1\n" * 20_000).text == "ssn: [redacted]\n" * 20_000


def test_a_long_reply_is_whole_in_an_event_stream_and_in_a_batch(gateway):
    alice = gateway.start(backends={"b": gateway.backend()}).client("alice", "2025-03-26")
    log = '{"method":"notifications/message","params":{"level":"error"}}\n'
    reply = '{"id":$ID,"result":{"content":[\r{"text":"' + "x" * 5 * MIB + '"}]}}\n'
    body, _ = alice.compose(
        "tools/call", {"name": "raw", "arguments": {"before": log, "instead": reply}}
    )
    _, last, _ = alice.http.post("/mcp", json=body, headers=alice.headers).text.split("\n\n")
    [_, data] = last.splitlines()
    assert json.loads(data.removeprefix("data:"))["result"]["content"] == [{"text": "x" * 5 * MIB}]
    blob, _ = alice.compose("tools/call", {"name": "blob", "arguments": {"size": 5 * MIB}})
    answers = alice.post([blob, blob]).message
    assert [len(each["result"]["content"][0]["text"]) for each in answers] == [5 * MIB] * 2


def test_a_long_reply_survives_its_child_exiting_right_after(gateway):
    alice = gateway.start(backends={"b": gateway.backend()}).client("alice")
    child = psutil.Process(pid_of(alice))
    call = alice.in_background(lambda client: client.call("blob", size=5 * MIB))
    [worker] = eventually(lambda: workers_of(gateway))
    worker.suspend()
    child.kill()
    eventually(lambda: not child.is_running())
    assert gateway.client("bob").call("sleep", seconds=0.3).text == "slept"
    worker.resume()
    assert len(call.result().text) == 5 * MIB


def with_a_paused_worker(gateway, client, tool="blob", **arguments):
    """Begin a call whose message stays with a worker, as in a long job. Return both."""
    call = client.in_background(lambda c: c.call(tool, **arguments or {"size": 5 * MIB}))
    [worker] = eventually(lambda: workers_of(gateway))
    worker.suspend()
    return call, worker


@pytest.mark.parametrize("how", ["block", "stop"])
def test_a_child_is_ended_without_waiting_for_a_worker(gateway, how):
    gateway.start(backends={"b": gateway.backend()}, limits={"drain": "1s"})
    alice, root = gateway.client("alice"), gateway.issue("root", roles=Role.ADMIN)
    child = psutil.Process(pid_of(alice))
    call, worker = with_a_paused_worker(gateway, alice)
    if how == "block":
        gateway.run("block", "alice", identity=root)
        assert call.result().reason == "blocked"
    else:
        assert gateway.stop() == 0
    eventually(lambda: not child.is_running() and not worker.is_running())


def test_a_shared_backend_answers_others_while_a_long_reply_is_read(gateway):
    monitor = f"127.0.0.1:{free_port()}"
    gateway.start(backends={"b": gateway.backend(shared=True)}, monitor=monitor)
    call, worker = with_a_paused_worker(gateway, gateway.client("alice"))
    bob = gateway.client("bob")
    assert bob.call("echo", text="x").text == "x"
    assert len(bob.call("blob", size=6 * MIB).text) == 6 * MIB
    assert not call.done() and buffered(gateway) > 4 * MIB
    worker.resume()
    assert len(call.result().text) == 5 * MIB
    eventually(lambda: buffered(gateway) == 0)


def test_a_child_is_not_ended_for_silence_while_the_gateway_does_not_read(gateway):
    gateway.start(backends={"b": gateway.backend(shared=True)}, limits={"liveness": "1s"})
    alice = gateway.client("alice", http2=False)
    pid = alice.call("inspect").json["pid"]
    log = json.dumps({"method": "notifications/message", "params": {"data": "x" * 5 * MIB}})
    alice.http.timeout = 3
    call, worker = with_a_paused_worker(gateway, alice, "raw", before=log + "\n")
    assert isinstance(call.exception(), httpx2.TimeoutException)
    time.sleep(4)  # Longer than the child may be silent.
    worker.resume()
    assert gateway.client("bob").call("inspect").json["pid"] == pid


def test_a_result_survives_the_death_of_its_worker(gateway):
    gateway.start(backends={"b": gateway.backend(tools={"echo": {"redact": ["ssn"]}})})
    alice = gateway.client("alice")
    call, worker = with_a_paused_worker(gateway, alice, "echo", text="ssn: 1\n" * 20_000)
    worker.kill()
    assert call.result().text == "ssn: [redacted]\n" * 20_000


def test_after_an_upgrade_in_place_no_worker_runs_and_all_are_told_why(gateway, tmp_path):
    package = shutil.copytree(Path(mtlsgw.__file__).parent, tmp_path / "installed" / "mtlsgw")
    backends = {"b": gateway.backend(tools={"echo": {"arguments": {"text": SLOW}}})}
    alice = gateway.start({"PYTHONPATH": str(package.parent)}, backends=backends).client("alice")
    (package / "newer.py").write_text("VERSION = 2")
    unchecked, unread = alice.call("echo", text="a" * 5000), alice.call("blob", size=5 * MIB)
    assert (unchecked.reason, unread.reason) == ("internal_error", "outcome_unknown")
    for answer in (unchecked, unread):
        [record] = eventually(lambda reason=answer.reason: gateway.audit(reason=reason))
        assert "needs a restart" in str(answer.message) and "needs a restart" in record["detail"]
    assert "needs a restart" in gateway.log and "reply_size" not in gateway.log
    (package / "newer.py").unlink()
    assert len(alice.call("blob", size=5 * MIB).text) == 5 * MIB


def test_the_log_names_the_limit_that_a_reply_passed(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"buffered": "16MiB"})
    assert gateway.client("alice").call("blob", size=17 * MIB).reason == "reply_too_large"
    assert "limits.buffered" in gateway.log and "reply_size" not in gateway.log


def test_a_line_that_a_child_is_still_writing_counts_as_buffered(gateway):
    monitor = f"127.0.0.1:{free_port()}"
    gateway.start(backends={"b": gateway.backend()}, monitor=monitor)
    alice = gateway.client("alice")
    child = psutil.Process(pid_of(alice))
    call = alice.in_background(lambda client: client.call("raw", instead="x" * 2 * MIB))
    eventually(lambda: buffered(gateway) > 3 * MIB)  # The request is 2 of them.
    child.kill()
    assert call.result().reason == "outcome_unknown"
    eventually(lambda: buffered(gateway) == 0)


def test_an_idle_stream_keeps_nothing_of_its_request(gateway):
    gateway.start(backends={"b": gateway.backend()}, monitor=f"127.0.0.1:{free_port()}")
    alice = gateway.client("alice", resources=["*"])
    daemon, padding = psutil.Process(gateway.process.pid), "x" * MIB
    params = {"notifications": {"pad": padding, "resourceSubscriptions": ["test://note"]}}
    body, headers = alice.compose("subscriptions/listen", params, {"pad": padding})
    body["params"]["name"], body["result"] = padding, {"pad": padding}
    before, request = daemon.memory_info().rss, {"json": body, "headers": alice.headers | headers}
    with ExitStack() as streams:
        for _ in range(60):
            response = streams.enter_context(alice.http.stream("POST", "/mcp", **request))
            assert response.status_code == 200
        assert buffered(gateway) == 60 * len("test://note")
        eventually(lambda: daemon.memory_info().rss - before < 40 * MIB)
    assert alice.post(body | {"id": padding}, headers).reason == "bad_params"


def test_a_list_too_large_to_read_is_refused(gateway):
    gateway.start(backends={"b": backend(gateway, [{"name": "t"}] * 50_001)})
    eventually(lambda: "tools/list has more than 50000 entries" in gateway.log)


def test_a_read_back_does_not_parse_a_result_with_too_many_values(gateway):
    rules = {"echo": {"read_back": {"tool": "inspect", "arguments": {"id": "{{result:0}}"}}}}
    alice = gateway.start(backends={"b": gateway.backend(tools=rules)}).client("alice")
    answers = [alice.call("echo", text=json.dumps([0] * count)) for count in (10, 100_000)]
    assert [a.result["_meta"]["mtlsgw/readBack"]["status"] for a in answers] == ["ok", "failed"]


def test_large_arguments_are_bound_to_their_round_by_a_digest():
    one, other = ({"a": [*range(10_000), last]} for last in (1, True))
    assert bound_arguments(one) == bound_arguments(json.loads(json.dumps(one))) != one
    assert bound_arguments(one) != bound_arguments(other)
    assert bound_arguments({"a": 1}) == {"a": 1}


def test_the_longest_reply_is_scrubbed_within_the_default_limits(gateway):
    """Decoded whole, its one emoji would make each character take four bytes."""
    secret, row = "postgres://app:S3cr-et_9x@db/customers", "a row of customers, " * 20 + "\n"
    gateway.configure(backends={"b": {"command": PROBE, "env": {"URL": "{{secret:url}}"}}})
    gateway.run("secrets", "set", "url", input=secret)
    gateway.run("secrets", "grant", "url", "b")
    alice, count = gateway.start().client("alice", http2=False), 63 * MIB // (len(row) + 2)
    alice.http.timeout = 120
    answer = alice.call("run", code=f"result = {row!r} * {count} + '😀' + os.environ['URL']")
    assert answer.reason is None
    is_right = answer.json == row * count + "😀[redacted]"
    assert is_right  # A failure would take long to show.
