"""Each stated limit lets its value through and refuses the next, under a cap on memory.

A limit that a test does not set is at its default. `make limits` adds the slow ones.
"""

import json
import re
import resource
import socket
import time
from contextlib import suppress
from http.client import HTTPSConnection
from pathlib import Path
from ssl import SSLError

import psutil
import pytest
from h2.connection import H2Connection
from h2.events import ResponseReceived
from h2.settings import SettingCodes

from tests.endurance.caps import MEMORY_MB, cap_memory
from tests.support.gateway import PATIENCE, eventually, host_pid, tls_context

MIB = 2**20
UNHURRIED = {"rate": "100000/s"}
slow = pytest.mark.outside


@pytest.fixture
def start(gateway):
    def start(backends=None, **limits):
        gateway.start(backends=backends or {"b": gateway.backend(shared=True)}, limits=limits)
        cap_memory(gateway.process.pid)

    yield start
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024
    print(f"peak memory: {peak} MB")
    assert peak < MEMORY_MB


def body_of(tool, arguments="{}", size=0):
    params = f'{{"name":"{tool}","arguments":{arguments}}}'
    return f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}'.ljust(
        size
    ).encode()


SLEEP = '{"seconds":600}'


class Line(HTTPSConnection):
    """A connection on which sending a request does not wait for its answer."""

    def __init__(self, gateway, context):
        super().__init__("127.0.0.1", gateway.port, context=context, timeout=2 * PATIENCE)
        gateway.cleanup.callback(self.close)

    def post(self, body, declared=None):
        length = {"content-length": declared} if declared else {}
        self.request("POST", "/mcp", body, {"content-type": "application/json", **length})
        return self

    def reason(self):
        found = re.search(rb'reason":"(\w+)"', self.getresponse().read())
        return found and found[1].decode()


def lines_of(gateway, name):
    context = tls_context(gateway.issue(name, tools=["*/*"]))
    return lambda: Line(gateway, context)


def await_calls(gateway, count):
    record = gateway.records / "b"
    eventually(lambda: record.read_bytes().count(b'"tools/call"') == count, 2 * PATIENCE)


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_request_size(gateway, start, http2, declared):
    start()
    alice = gateway.client("alice", "2025-11-25", http2=http2)
    for size, status in ((8 * MIB, 200), (8 * MIB + 1, 413), (100, 200)):
        body = body_of("echo", size=size)
        content = body if declared else iter([body])
        assert alice.http.post("/mcp", content=content, headers=alice.headers).status_code == status
    assert len(gateway.received()) == 2


def test_a_size_that_is_declared_is_refused_before_the_body_is_sent(gateway, start):
    start()
    assert lines_of(gateway, "alice")().post(b"", declared=8 * MIB + 1).reason() == "too_large"


def test_reply_size(gateway, start):
    start()
    alice = gateway.client("alice", http2=False)
    assert len(alice.call("blob", size=64 * MIB - 100).text) == 64 * MIB - 100
    assert alice.call("blob", size=64 * MIB).reason == "reply_too_large"


def test_rate(gateway, start):
    start()
    pings = [{"jsonrpc": "2.0", "id": n, "method": "ping"} for n in range(256)]
    line, began = lines_of(gateway, "alice")(), time.monotonic()
    answers = json.load(line.post(json.dumps(pings)).getresponse())
    served = ["result" in answer for answer in answers]
    assert all(served[:100])
    assert sum(served) <= 100 + 100 * (time.monotonic() - began)


def test_in_flight(gateway, start):
    start(connections=300, **UNHURRIED)
    line = lines_of(gateway, "alice")
    for _ in range(256):
        line().post(body_of("sleep", SLEEP))
    await_calls(gateway, 256)
    assert line().post(body_of("echo")).reason() == "overloaded"


def test_connections(gateway, start):
    start()
    line = lines_of(gateway, "alice")
    reasons = [line().post(body_of("echo")).reason() for _ in range(65)]
    assert reasons == [None] * 64 + ["too_many_connections"]


def test_buffered(gateway, start):
    start()
    line = lines_of(gateway, "alice")
    for _ in range(32):
        line().post(body_of("sleep", SLEEP, size=8 * MIB - 4096))
    await_calls(gateway, 32)
    assert line().post(body_of("echo", size=32 * 4096 + 1)).reason() == "overloaded"
    assert gateway.client("bob").call("echo").reason is None


def test_total_buffered(gateway, start):
    """Two identities take all that large holders may. The last quarter is for small ones."""
    start(total_buffered="16MiB")  # The default is the whole of the cap.
    for name in ("alice", "bob"):
        lines_of(gateway, name)().post(body_of("sleep", SLEEP, size=6 * MIB - 4096))
    await_calls(gateway, 2)
    carol = lines_of(gateway, "carol")
    assert carol().post(body_of("echo", size=MIB // 4 + 1)).reason() == "overloaded"
    assert carol().post(body_of("echo", size=MIB // 4 - 4096)).reason() is None


@pytest.mark.parametrize("batched", [False, True])
def test_values(gateway, start, batched):
    start()
    line = lines_of(gateway, "alice")
    for count, reason in ((100_000, None), (100_001, "too_large")):
        body = body_of("echo", json.dumps({"text": ",[{", "a": [0] * (count - 9 - batched)}))
        assert line().post(b"[%b]" % body if batched else body).reason() == reason


@pytest.mark.parametrize("batched", [False, True])
def test_a_request_counts_for_what_it_takes_once_parsed(gateway, start, batched):
    """Each of these is 0.3 MB on the wire, and counts as 100 MB."""
    start()
    line = lines_of(gateway, "alice")
    line().post(body_of("wedge"))
    await_calls(gateway, 1)
    body = body_of("echo", '{"a":[' + "{}," * 99_000 + "0]}")
    body = b"[%b]" % body if batched else body
    for _ in range(2):
        line().post(body)
    await_calls(gateway, 3)
    assert line().post(body).reason() == "overloaded"


def test_the_costliest_request_to_parse(gateway, start):
    start()
    body = body_of("echo", '{"a":[' + ("[" * 50 + "]" * 50 + ",") * 83_000 + "0]}", 8 * MIB)
    assert lines_of(gateway, "alice")().post(body).reason() == "too_large"


def test_refused_requests_whose_answers_are_not_read_hold_no_memory(gateway, start):
    start()
    deep = "[" * 70 + "]" * 70
    body = body_of("echo", '{"a":[' + "{}," * 99_000 + deep + "]}")
    daemon = psutil.Process(gateway.process.pid)
    before = daemon.memory_info().rss
    with ShutWindow(gateway, gateway.issue("alice", tools=["*/*"])) as client:
        for _ in range(60):
            assert client.status_of(body) in (b"400", b"503")
        assert daemon.memory_info().rss - before < 150 * MIB  # Each took over 6 MB.


def test_an_idle_child_pins_nothing_of_its_last_call(gateway, start):
    start({"b": gateway.backend()})
    daemon = psutil.Process(gateway.process.pid)
    before = daemon.memory_info().rss
    body = body_of("echo", json.dumps({"text": "", "unused": "x" * (8 * MIB - 1000)}))
    for n in range(10):
        line = lines_of(gateway, f"person{n}")()
        for each in (body_of("sleep", '{"seconds":0.2}'), body):  # By then its lists are read.
            assert line.post(each).reason() is None
    assert daemon.memory_info().rss - before < 80 * MIB


class ShutWindow:
    """An HTTP/2 client that takes a response's headers and never its body."""

    def __init__(self, gateway, identity):
        context = tls_context(identity)
        context.set_alpn_protocols(["h2"])
        plain = socket.create_connection(("127.0.0.1", gateway.port), PATIENCE)
        self.socket = context.wrap_socket(plain, server_hostname="localhost")
        self.h2 = H2Connection()
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def status_of(self, body):
        stream = self.h2.get_next_available_stream_id()
        target = {":method": "POST", ":scheme": "https", ":authority": "localhost", ":path": "/mcp"}
        self.h2.send_headers(stream, [*target.items(), ("content-type", "application/json")])
        while True:
            while body and (room := min(self.h2.local_flow_control_window(stream), 2**14)):
                self.h2.send_data(stream, body[:room], end_stream=len(body) <= room)
                body = body[room:]
            self.socket.sendall(self.h2.data_to_send())
            for event in self.h2.receive_data(self.socket.recv(2**16)):
                if isinstance(event, ResponseReceived):
                    return dict(event.headers)[b":status"]


def test_starts(gateway, start):
    start({"b": gateway.backend("--delay", "1")})
    eventually(lambda: "its catalog is read" in gateway.log)
    lines = [lines_of(gateway, f"person{n}")() for n in range(6)]
    for line in lines:
        line.post(body_of("inspect"))
    pids = [int(re.search(rb'pid\\": (\d+)', line.getresponse().read())[1]) for line in lines]
    born = sorted(psutil.Process(host_pid(pid)).create_time() for pid in pids)
    assert born[4] - born[0] >= 1


def test_backend_start(gateway, start):
    start({"b": {"command": ["sleep", "600"]}}, backend_start="1s")
    eventually(lambda: "backend b failed: it did not answer in time" in gateway.log)
    assert gateway.client("alice").call("echo").reason == "backend_unavailable"


def test_call(gateway, start):
    start(call="2s")
    alice = gateway.client("alice")
    assert alice.call("sleep", seconds=0.1).text == "slept"
    assert alice.call("sleep", seconds=600).reason == "outcome_unknown"


@slow
def test_children(gateway, start):
    start({f"b{n}": gateway.backend(prefix=f"b{n}_") for n in range(33)})
    eventually(lambda: gateway.log.count("its catalog is read") == 33, 2 * PATIENCE)
    line = lines_of(gateway, "alice")
    for n in range(32):
        line().post(body_of(f"b{n}_sleep", SLEEP))
    await_calls(gateway, 32)
    assert line().post(body_of("b32_echo")).reason() == "overloaded"


@slow
@pytest.mark.timeout(600)
def test_total_children(gateway, start):
    start({"b": gateway.backend()}, total_children=300)
    eventually(lambda: "its catalog is read" in gateway.log)
    for n in range(300):
        lines_of(gateway, f"person{n}")().post(body_of("sleep", SLEEP))
    await_calls(gateway, 300)
    assert gateway.client("latecomer").call("echo").reason == "overloaded"


@slow
@pytest.mark.timeout(600)
def test_total_connections(gateway, start):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (11_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    start(connections=20_000, **UNHURRIED)
    line = lines_of(gateway, "alice")
    for _ in range(10_000):
        assert (last := line()).post(body_of("echo")).reason() is None
    with pytest.raises((ConnectionError, SSLError)):
        line().post(body_of("echo")).reason()
    assert last.post(body_of("echo")).reason() is None


@slow
def test_handshake_and_stalled_client(gateway, start):
    start()
    began = time.monotonic()
    stalled = lines_of(gateway, "alice")().post(b"{", declared=100)
    with socket.create_connection(("127.0.0.1", gateway.port), PATIENCE) as silent:
        silent.sendall(b"\x16\x03\x01")
        for peer, seconds in ((silent, 10), (stalled.sock, 30)):
            with suppress(ConnectionError):
                while peer.recv(4096):
                    pass
            assert seconds <= time.monotonic() - began < seconds + PATIENCE / 2
