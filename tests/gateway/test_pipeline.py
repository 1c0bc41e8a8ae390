"""What takes the pipeline, what is exempt from it, and what a backend cannot get without it."""

import ast
import base64
import logging
from pathlib import Path
from typing import get_args

import mcp_types
import pytest
import trio

import mtlsgw
from mtlsgw.gateway.decide import DECIDERS, ROOTS_CHANGED
from mtlsgw.gateway.forward import FORWARDED
from mtlsgw.protocol.backend_side import OWN_METHODS
from mtlsgw.protocol.client_side import LEGACY_METHODS, MODERN_METHODS
from mtlsgw.protocol.messages import Request, encode
from tests.support.gateway import LEGACY, MODERN, eventually
from tests.support.rpc import Recording, forward, rpc_over

# Every message that a client can send and that leaves no decision in the audit log.
EXEMPT = {
    LEGACY: {
        "initialize",
        "ping",
        "logging/setLevel",
        "notifications/initialized",
        "notifications/cancelled",
        "notifications/progress",
        "notifications/tasks/status",
        "notifications/unknown",
        "(an answer)",
        "(GET)",
        "(DELETE)",
    },
    MODERN: {
        "notifications/initialized",
        "notifications/cancelled",
        "notifications/progress",
        "notifications/roots/list_changed",
        "notifications/tasks/status",
        "notifications/unknown",
    },
}
PARAMS = {
    "tools/call": {"name": "echo"},
    "prompts/get": {"name": "greet"},
    "logging/setLevel": {"level": "error"},
    "notifications/cancelled": {"requestId": 1},
    "subscriptions/listen": {"notifications": {"resourceSubscriptions": 5}},  # So that it ends.
}
EVERYTHING = {"tools": ["*/*"], "resources": ["*"], "prompts": ["*"]}


def methods_of_the_protocol():
    """Those that the SDK knows a client to send, those that the gateway knows, and unknown ones."""
    kinds = (*get_args(mcp_types.ClientRequest), *get_args(mcp_types.ClientNotification))
    known = {kind.model_fields["method"].default for kind in kinds}
    assert {"initialize", "tools/call", ROOTS_CHANGED} <= known
    unknown = {"tasks/list", "notifications/tasks/status", "unknown", "notifications/unknown"}
    return sorted(known | set(DECIDERS) | unknown)


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_these_messages_alone_are_exempt_and_none_reaches_a_backend(gateway, version):
    gateway.start(backends={"b": gateway.backend(allow_roots=True)})
    client = gateway.client("alice", version, {"roots": {}}, **EVERYTHING)
    assert client.call("echo").reason is None
    eventually(lambda: len(gateway.received(method="prompts/list")) == 2)

    def send(method):
        params = PARAMS.get(method, {"uri": "test://note"})
        if method.startswith("notifications/"):
            return client.post({"jsonrpc": "2.0", "method": method, "params": params})
        return client.request(method, params)

    def get():
        with client.http.stream("GET", "/mcp", headers=client.headers):
            pass

    messages = {method: lambda m=method: send(m) for method in methods_of_the_protocol()}
    messages["(an answer)"] = lambda: client.post({"jsonrpc": "2.0", "id": 1, "result": {}})
    messages["(GET)"] = get
    messages["(DELETE)"] = lambda: client.http.delete("/mcp", headers=client.headers)

    def decisions():
        return sum(r.get("count", 1) for r in gateway.audit(type="decision"))

    # A call from another client of the same identity shows that the child has read all before it.
    witness, exempt = gateway.connect(client.identity), set()
    for name, message in messages.items():
        before, received = decisions(), (gateway.records / "b").read_bytes().count(b"\n")
        message()
        if name in EXEMPT[version]:
            witness.call("echo")
            assert (gateway.records / "b").read_bytes().count(b"\n") == received + 1, name
            exempt |= {name} if decisions() == before + 1 else set()
        else:  # Refusals in quick succession are counted in a later record.
            eventually(lambda before=before: decisions() > before, 5)
            witness.call("echo")
    assert exempt == EXEMPT[version]


def test_every_method_that_a_client_can_send_has_a_decider():
    assert MODERN_METHODS | LEGACY_METHODS | {ROOTS_CHANGED} == set(DECIDERS)


def test_a_permit_is_constructed_in_one_place():
    root = Path(mtlsgw.__file__).parent
    places = [
        str(path.relative_to(root))
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Permit")
    ]
    assert places == ["gateway/observer.py"]


@pytest.mark.parametrize("method", sorted(FORWARDED))
def test_a_callers_request_cannot_be_sent_without_a_permit(method):
    connection = Recording()
    with pytest.raises(ValueError, match="permit"):
        rpc_over(connection, {}).request(method, {}, 1)
    assert method not in OWN_METHODS and not connection.sent


def test_secrets_are_scrubbed_above_any_kind_of_connection(caplog):
    secret, heard = "s3cr3t-value-1234", []
    rpc = rpc_over(Recording([secret]), {}, lambda *each: heard.append(each), heard.append)
    call = forward(rpc, Request(0, "tools/call", {}, {}, {}, None), {})
    forms = f"{secret} {base64.b64encode(secret.encode()).decode()}"
    with caplog.at_level(logging.INFO):
        rpc.on_message(
            encode({"jsonrpc": "2.0", "method": "notifications/x", "params": {"a": forms}})
        )
        rpc.on_message(encode({"jsonrpc": "2.0", "id": call.id, "result": {"text": forms}}))
        rpc.on_message(forms.encode())
        rpc.on_diagnostic(forms.encode())
        rpc.on_closed(forms)
    everything = f"{heard} {encode(call.items[0].result)} {caplog.text}"
    assert everything.count("[redacted]") == 5
    assert not any(form in everything for form in forms.split())


@pytest.fixture
def two(gateway):
    backends = {n: gateway.backend("--scheme", n, record=n, prefix=n) for n in ("a", "b", "c")}
    return gateway.start(backends=backends)


def listens(gateway):
    records = gateway.audit(type="decision", method="subscriptions/listen")
    return [(r["decision"], r.get("backend"), r.get("tool"), r.get("reason")) for r in records]


def test_a_listen_on_a_uri_with_no_grant_is_recorded_as_refused(two):
    alice = two.client("alice")
    with alice.listening(["a://note"]):
        assert alice.acknowledged == {}
    stream, uri = listens(two)
    assert stream == ("allowed", None, None, None)
    assert uri == ("refused", None, "a://note", "resource_not_allowed")
    assert not two.received("a", "resources/subscribe")


def test_each_part_of_a_listen_is_recorded_as_it_was_decided(two):
    alice = two.client("alice", resources=["a", "b"])
    with alice.listening(["a://note", "c://note", "b://note", "a://note/1"]):
        assert alice.acknowledged == {
            "resourceSubscriptions": ["a://note", "a://note/1", "b://note"]
        }
    assert listens(two) == [
        ("allowed", None, None, None),
        ("allowed", "a", "a://note a://note/1", None),
        ("refused", None, "c://note", "resource_not_allowed"),
        ("allowed", "b", "b://note", None),
    ]
    assert not two.received("c", "resources/subscribe")


def test_a_change_of_roots_is_recorded_for_each_backend_that_it_reaches(gateway):
    backends = {n: gateway.backend(record=n, prefix=n, allow_roots=n == "a") for n in "ab"}
    alice = gateway.start(backends=backends).client("alice", LEGACY, {"roots": {}})
    assert alice.call("aecho").reason is alice.call("becho").reason is None
    assert alice.post({"jsonrpc": "2.0", "method": ROOTS_CHANGED}).status == 202
    [record] = gateway.audit(method=ROOTS_CHANGED)
    assert (record["decision"], record["identity"], record["backend"]) == ("allowed", "alice", "a")
    assert eventually(lambda: gateway.received("a", ROOTS_CHANGED))
    assert not gateway.received("b", ROOTS_CHANGED)

    narrower = gateway.client("alice", LEGACY, {"roots": {}}, tools=["b/*"])
    narrower.post({"jsonrpc": "2.0", "method": ROOTS_CHANGED})
    assert gateway.audit(method=ROOTS_CHANGED)[1]["decision"] == "refused"
    assert alice.call("aecho").reason is None and len(gateway.received("a", ROOTS_CHANGED)) == 1


@pytest.mark.parametrize(
    "wait",
    [
        trio.lowlevel.checkpoint,
        trio.lowlevel.cancel_shielded_checkpoint,
        lambda: trio.sleep(0.001),
        lambda: trio.to_thread.run_sync(int),
    ],
)
async def test_trio_clears_the_mark_by_which_a_revalidation_is_skipped(wait):
    task = trio.lowlevel.current_task()
    task.custom_sleep_data = "validated"
    await wait()
    assert task.custom_sleep_data is None
