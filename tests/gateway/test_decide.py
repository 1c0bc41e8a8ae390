"""Deciding is a pure function: it needs no gateway, and each decision names its rule."""

import pytest

from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.view import CallerView
from mtlsgw.gateway.decide import decide, decides_alike
from mtlsgw.protocol.messages import Request
from tests.policy.parts import caller, definition, make_catalog

RULES = {"pay": {"arguments": {"n": {"maximum": 5, "default": 1}}, "approval": "always"}}
CATALOG = make_catalog(
    a={"offers": [definition("pay", "n"), "secret"], "prompts": ["greet"], "tools": RULES},
    b={"offers": ["other"]},
)


def request(method, **params):
    return Request(0, method, params, {}, {}, None)


def call(name, **arguments):
    return request("tools/call", name=name, arguments=arguments)


def without(backend):
    """The catalog while that backend has not listed its tools."""
    return MergedCatalog(CATALOG.settings, [c for n, c in CATALOG.backends.items() if n != backend])


def test_an_allowed_call_has_its_rule_its_hold_and_what_is_forwarded():
    decision = decide(CATALOG.view(caller("a/pay")), call("pay"), {})
    assert (decision.refusal, decision.rule) == (None, "the grant allows a/pay")
    assert (decision.backend, decision.arguments, decision.checked.hold) == ("a", {}, True)
    assert decision.params == {"name": "pay", "arguments": {"n": 1}}
    with pytest.raises(AttributeError):
        decision.refusal = None


@pytest.mark.parametrize(
    ("asked", "reason", "rule"),
    [
        (call("pay", n=6), "argument_not_allowed", "backends.a.tools.pay.arguments.n"),
        (call("secret"), "tool_not_allowed", "the grant denies a/secret"),
        (call("nothing"), "tool_not_allowed", "no backend serves a tool under this name"),
        (request("prompts/get", name="greet"), "prompt_not_allowed", "no granted backend has it"),
        (request("resources/read", uri="a://x"), "resource_not_allowed", None),
        (request("tools/call", name=5), "bad_params", None),
    ],
)
def test_a_refusal_is_a_decision_too_and_forwards_nothing(asked, reason, rule):
    decision = decide(CATALOG.view(caller("a/*", deny=["a/secret"])), asked, {})
    assert (decision.refusal.reason, decision.rule, decision.params) == (reason, rule, {})


def test_beside_a_backend_that_is_down_a_hidden_tool_still_looks_like_a_missing_one():
    view = CallerView(caller("b/*"), without("b"))
    hidden, missing = (decide(view, call(name), {}).refusal for name in ("secret", "nothing"))
    assert hidden.reason == missing.reason == "backend_unavailable"
    assert hidden.message.replace("secret", "nothing") == missing.message


def test_a_decision_outlasts_only_changes_to_other_parts_of_the_catalog():
    alice = caller()
    before, after = CATALOG.view(alice), CallerView(alice, without("b"))
    assert decides_alike(after, before, call("pay"))
    assert not decides_alike(after, before, call("other"))
    assert not decides_alike(CATALOG.view(caller()), before, call("pay"))
