"""Gateways replaced one after another behind a load balancer, under load."""

import itertools
import socket
import threading
from contextlib import closing, suppress

import pytest

from tests.client.fake_gateway import ThreadedServer
from tests.client.stdio_client import enrol, legacy, modern, text_of
from tests.support.gateway import PATIENCE


class Balancer(ThreadedServer):
    """Passes TCP connections to whichever `port` is set when they arrive."""

    def __init__(self, port):
        self.port = port
        super().__init__()

    def _serve(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as far:
            back = threading.Thread(target=self._copy, args=[far, near], daemon=True)
            back.start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize("make_request", [modern, legacy])
def test_no_call_fails_or_runs_twice_and_notifications_still_come(gateway, connect, make_request):
    gateway.start(backends={"b": gateway.backend()}, limits={"rate": "100000/s"})
    identity, ids = enrol(gateway, "ada", tools=["*/*"], resources=["b"]), itertools.count()

    def call(tool, **arguments):
        return make_request(next(ids), "tools/call", name=tool, arguments=arguments)

    def burst():
        calls = [call("sleep", seconds=0.01 * (n % 4)) for n in range(16)]
        relay.send(*calls)
        assert {text_of(relay.expect(id=each["id"])) for each in calls} == {"slept"}

    with closing(Balancer(gateway.port)) as balancer:
        relay = connect("--identity", identity, "--url", balancer.url)
        if make_request is legacy:
            relay.shake_hands()
            relay.ask(legacy("watch", "resources/subscribe", uri="test://note"))
        else:
            wanted = {"resourceSubscriptions": ["test://note"]}
            relay.send(modern("watch", "subscriptions/listen", notifications=wanted))
            relay.expect(method="notifications/subscriptions/acknowledged")

        for node in ("second", "third"):
            old = gateway.process
            gateway.start(**gateway.settings | {"state_dir": node})
            burst()
            relay.send(lasting := call("sleep", seconds=2))
            old.terminate()
            balancer.port = gateway.port
            while old.poll() is None:
                burst()
            assert old.wait(PATIENCE) == 0
            assert text_of(relay.expect(id=lasting["id"])) == "slept"
            # The sign that the stream is open again.
            relay.expect(method="notifications/resources/updated")

        relay.passed_over.clear()
        relay.ask(call("touch", uri="test://note"))
        assert (
            relay.expect(method="notifications/resources/updated")["params"]["uri"] == "test://note"
        )
        assert not any("id" in message for message in relay.finish())
    assert len(gateway.received()) == next(ids)
