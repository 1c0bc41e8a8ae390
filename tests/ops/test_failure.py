"""A daemon that cannot go on exits, and one that lacks threads or descriptors goes on."""

import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from mtlsgw.audit.writer import TICK
from tests.sandbox.site import PROBE, alive
from tests.support.gateway import Gateway, eventually, host_pid

FAILING = Path(__file__).with_name("failing")
MAINTENANCE = "mtlsgw.audit.writer.AuditLog.maintain"
STRAY = "result = subprocess.Popen(['sleep', '100'], start_new_session=True).pid"
SLOW = 'case $HOME in */b/slow*) touch starting; cat >/dev/null;; esac; exec "$@"'


def call_with_a_key(client):
    """Such a call is shielded from cancellation."""
    key, code = {"mtlsgw/idempotencyKey": "key"}, "import time; time.sleep(100)"
    client.in_background(lambda duplicate: duplicate.call("run", key, code=code))


@contextmanager
def failing(folder, method):
    """Yield a gateway. After the block that method fails, and the gateway must exit."""
    gateway, trigger = Gateway(folder), folder / "trigger"
    environment = {"PYTHONPATH": str(FAILING), "FAILING": method, "TRIGGER": str(trigger)}
    with gateway.cleanup:
        gateway.start(environment, backends={"b": {"command": ["sh", "-c", SLOW, "sh", *PROBE]}})
        gateway.cleanup.callback(gateway.stop, signal.SIGKILL)
        yield gateway
        descendants = psutil.Process(gateway.process.pid).children(recursive=True)
        trigger.touch()
        with suppress(ConnectionError):
            socket.create_connection(("127.0.0.1", gateway.port)).close()
        assert gateway.process.wait(30) == 1
    assert "cannot go on, and exits: RuntimeError('a fault for the test')" in gateway.log
    eventually(lambda: not any(alive(each.pid) for each in descendants))


@pytest.mark.parametrize(
    "method",
    [MAINTENANCE, "mtlsgw.backends.pool.Pool.tick", "mtlsgw.transport.server.Server._accept"],
)
def test_a_failed_background_task_ends_the_daemon_and_its_children(tmp_path, method):
    with failing(tmp_path, method) as gateway:
        alice = gateway.client("alice")
        assert alive(host_pid(alice.call("run", code=STRAY).json))
        call_with_a_key(alice)
        eventually(lambda: len(gateway.audit(method="tools/call")) == 2)
    assert gateway.run("audit", "verify").returncode == 0


def test_calls_that_wait_for_children_start_no_more_of_them(tmp_path):
    with failing(tmp_path, MAINTENANCE) as gateway:
        for name in ("slow1", "slow2"):
            call_with_a_key(gateway.client(name))
        eventually(lambda: len(list(gateway.state.glob("homes/b/slow*/starting"))) == 2)
    assert gateway.log.count("for slow1: stopping") == 1


NO_NEW_THREADS = """
import threading, trio
from mtlsgw.daemon.failure import keep_spare_threads

async def main():
    async def work(number):
        done.append(await trio.to_thread.run_sync(abs, -number))
    async with trio.open_nursery() as tasks:
        for number in range(100):
            tasks.start_soon(work, number)

done = []
keep_spare_threads()
threading.stack_size(2**60)  # No thread of that size can start.
trio.run(main)
print(sum(done), {thread.name for thread in threading.enumerate()} == {"MainThread", "spare"})
"""


def test_work_is_done_when_no_thread_can_start():
    done = subprocess.run([sys.executable, "-c", NO_NEW_THREADS], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("4950 True\n", "")


def test_without_descriptors_calls_go_on_and_the_rest_recovers(gateway):
    gateway.start(backends={"b": {"command": PROBE}})
    alice, bob = gateway.client("alice"), gateway.client("bob")
    assert alice.call("run", code="pass").json == "ok" and bob.tools()
    time.sleep(2 * TICK)  # The audit log's first sync also opens its folder.
    daemon = psutil.Process(gateway.process.pid)
    before = daemon.rlimit(resource.RLIMIT_NOFILE)
    daemon.rlimit(resource.RLIMIT_NOFILE, (3, before[1]))
    assert bob.call("run", code="pass").reason == "backend_unavailable"
    assert not gateway.reload()
    until = time.monotonic() + 1.5  # Each background task gets a turn.
    while time.monotonic() < until:
        key = {"mtlsgw/idempotencyKey": f"key-{time.monotonic()}"}
        assert alice.call("run", key, code="import time; time.sleep(0.1)").json == "ok"
    daemon.rlimit(resource.RLIMIT_NOFILE, before)
    eventually(lambda: bob.call("run", code="pass").reason is None)
    assert gateway.reload()
