import base64
import json
import os
import time

import msgspec
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from mtlsgw.audit.verify import SignedCalls
from mtlsgw.protocol import sealing
from pki.authority import Authority
from pki.ca.delivery import Delivery
from pki.ca.issuing import Order
from pki.pem import read_certificates
from tests.client.stdio_client import Connect, legacy, modern, reason_of, text_of
from tests.controls.scenario import HELD
from tests.support.gateway import grant

SIGNED = {"signed": True}
NEW_KEYS = {
    "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "RSA": lambda: rsa.generate_private_key(65537, 2048),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
}


def signature(client, tool="echo", gateway="prod", age=0, **arguments):
    key = serialization.load_pem_private_key((client.identity / "key.pem").read_bytes(), None)
    when, nonce = int(time.time()) - age, os.urandom(16)
    digest = sealing.arguments_digest(nonce, arguments)
    value = sealing.sign(key, sealing.statement(gateway, tool, when, nonce, digest))
    return {"mtlsgw/signature": msgspec.to_builtins(sealing.Signature(1, when, nonce, value))}


@pytest.fixture
def connect(gateway):
    def start(client):
        relay = Connect("--url", gateway.url, "--identity", client.identity)
        gateway.cleanup.callback(relay.close)
        return relay

    return start


def test_a_signature_is_for_one_call_by_one_key_at_one_gateway(gateway, scenario):
    alice = scenario.open({"*": SIGNED}, name="prod")
    assert alice.call("echo", text="a").reason == "signature_required"
    wrong = [
        signature(alice, text="b"),
        signature(alice, "sleep", text="a"),
        signature(alice, gateway="test", text="a"),
        signature(alice, age=400, text="a"),
        signature(alice, age=-400, text="a"),
        signature(gateway.client("bob"), text="a"),
        {"mtlsgw/signature": "yes"},
        {"mtlsgw/signature": signature(alice, text="a")["mtlsgw/signature"] | {"value": ""}},
    ]
    assert {alice.call("echo", meta, text="a").reason for meta in wrong} == {"bad_signature"}
    assert scenario.runs() == []

    good = signature(alice, text="a")
    answers = [call.result() for call in scenario.crowd(10, alice, "echo", meta=good, text="a")]
    assert sorted(str(answer.reason) for answer in answers) == ["None", *["bad_signature"] * 9]
    assert scenario.crash().call("echo", good, text="a").reason == "bad_signature"
    assert len(scenario.runs()) == 1 and "mtlsgw/signature" not in scenario.runs()[0]["_meta"]


def test_it_covers_the_arguments_as_sent_however_json_spells_them(scenario):
    alice = scenario.open(
        {"echo": SIGNED | {"arguments": {"text": {"default": "d"}}}, "raw": SIGNED}
    )
    assert alice.call("echo", signature(alice, gateway=None)).text == "d"
    assert alice.call("raw", signature(alice, "raw", None, stderr=1.0), stderr=1).text == "after"


def test_call_signs_unasked_with_each_kind_of_key_and_verify_proves_it(gateway, scenario):
    scenario.open({"echo": SIGNED}, name="prod")
    for kind, new_key in NEW_KEYS.items():
        key, out = new_key(), gateway.folder / kind
        order = {"name": kind, "grant": grant(["echo"]), "lifetime": 3600}
        gateway.ca.fill(Order(**order, delivery=Delivery(out), public_key=key.public_key()))
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        (out / "key.pem").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
        assert gateway.run("call", "echo", '{"text": "hi"}', identity=out).stdout == "hi\n", kind
    assert gateway.audit(decision="refused") == []

    report = json.loads(gateway.run("audit", "verify", "--ca", "ca/ca.pem", "--json").stdout)
    assert (report["ok"], report["signed_calls"], report["issuers_checked"]) == (True, 3, True)


def test_connect_signs_after_a_list_or_else_after_one_refusal(gateway, scenario, connect):
    alice = scenario.open({"echo": SIGNED, "ask": SIGNED}, "--modern", name="prod")
    relay = connect(alice)
    relay.shake_hands(elicitation={})
    relay.ask(legacy(1, "tools/list"))
    numbers = '{"a": 1E2, "b": -0, "c": 0.10, "d": 123456789012345678901234567890, "é": -0.0}'
    line = json.dumps(legacy(2, "tools/call", name="echo", arguments="$")).replace('"$"', numbers)
    relay.send(line.encode() + b"\n")
    assert json.loads(text_of(relay.expect(id=2))) == json.loads(numbers)
    relay.send(legacy(3, "tools/call", name="ask"))
    question = relay.expect(method="elicitation/create")
    relay.send({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "decline"}})
    assert "decline" in text_of(relay.expect(id=3))
    assert gateway.audit(decision="refused") == []
    assert reason_of(relay.ask(legacy(4, "tools/call", name="echo", arguments={"a": "\ud800"})))

    relay = connect(alice)
    for id in (1, 2):
        assert text_of(relay.ask(modern(id, "tools/call", name="echo"))) == "{}"
    assert len(gateway.audit(reason="signature_required")) == 1
    assert gateway.reload(name="renamed")
    assert text_of(relay.ask(modern(3, "tools/call", name="echo"))) == "{}"


def test_a_signed_call_can_wait_for_approval(gateway, scenario):
    alice = scenario.open({"echo": SIGNED | HELD}, wait="25s", name="prod")
    assert alice.call("echo").reason == "signature_required" and scenario.pending() == []
    call = scenario.meanwhile(alice, "echo", meta=signature(alice))
    scenario.decide(id := scenario.awaited())
    assert call.result().text == "{}"
    assert gateway.audit(decision="allowed", approval=id)[0]["signature"]["tool"] == "echo"


def test_a_gateway_cannot_put_words_in_a_callers_mouth(gateway, scenario, tmp_path):
    alice = scenario.open({"echo": SIGNED}, name="prod")
    alice.call("echo", signature(alice))
    (record,) = gateway.audit(decision="allowed", tool="echo")
    trusted = read_certificates(gateway.site / "ca" / "ca.pem")

    def fault(proof=(), auditor=None, **fields):
        changed = record | fields | {"signature": record["signature"] | dict(proof)}
        return (auditor or SignedCalls(trusted)).examine(msgspec.json.encode(changed))

    assert fault(auditor=(auditor := SignedCalls(trusted))) is None
    assert "earlier record" in fault(auditor=auditor)
    assert "names bob" in fault(identity="bob")
    assert "names sleep" in fault(tool="sleep")
    assert "did not sign" in fault({"tool": "sleep"}, tool="sleep")
    assert "did not sign" in fault({"digest": base64.b64encode(bytes(32)).decode()})
    assert (
        fault({"certificates": []}) and fault({"certificates": ["AAAA"]}) and fault({"time": "x"})
    )

    forged = json.dumps(record | {"identity": "bob"})  # With spaces, which any reader accepts.
    for line in (forged, forged.replace("signature", r"sign\u0061ture")):
        assert "names bob" in SignedCalls(trusted).examine(line.encode())

    Authority.create(tmp_path / "other", "Other CA")
    assert fault(auditor=SignedCalls(read_certificates(tmp_path / "other" / "ca.pem")))
