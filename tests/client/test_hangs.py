"""Cases in which `connect` must act, or a request would hang or a failure go unreported."""

import pytest
import trio

from mtlsgw.client.credentials import Credentials
from mtlsgw.client.failures import Failure
from mtlsgw.client.pool import dial
from mtlsgw.client.target import Target
from tests.client.stdio_client import enrol, legacy, text_of
from tests.support.gateway import eventually, free_port


def test_an_answer_that_the_gateway_refuses_still_ends_its_server_request(gateway, connect):
    gateway.start(backends={"b": gateway.backend()}, limits={"request_size": "64KiB"})
    relay = connect("--identity", enrol(gateway, "ada"))
    relay.shake_hands(elicitation={})
    relay.send(legacy(1, "tools/call", name="ask"))
    question = relay.expect(method="elicitation/create")
    result = {"action": "accept", "content": {"essay": "x" * 100_000}}
    relay.send({"jsonrpc": "2.0", "id": question["id"], "result": result})
    assert "larger than" in text_of(relay.expect(id=1))


def test_subscriptions_are_restored_at_the_rate_that_the_gateway_allows(gateway, connect):
    listen = f"127.0.0.1:{free_port()}"
    gateway.start(listen=listen, backends={"b": gateway.backend()})
    relay = connect("--identity", enrol(gateway, "ada", resources=["b"]))
    relay.shake_hands()
    for n in range(30):
        assert "result" in relay.ask(legacy(n, "resources/subscribe", uri=f"test://note/{n}"))
    gateway.stop()
    gateway.start(
        listen=listen, backends={"b": gateway.backend(record="c")}, limits={"rate": "10/s"}
    )
    eventually(lambda: len(gateway.received("c", "resources/subscribe")) == 30)


def test_a_refused_certificate_whose_file_has_gone_is_a_failure_like_any_other(
    running, fake_gateway
):
    identity = fake_gateway.identity
    target = Target.of(identity, running.url, ca=running.site / "ca" / "ca.pem")
    credentials = Credentials(target)
    context = credentials.context()
    (identity / "cert.pem").unlink()
    with pytest.raises(Failure, match=r"cert\.pem.*identity_unusable"):
        trio.run(dial, credentials, context)
