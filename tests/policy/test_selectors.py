import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.identity.caller import Caller
from mtlsgw.policy.grants import approves, may_reach
from mtlsgw.policy.selectors import glob_matches
from mtlsgw.protocol.refusals import Reason, Refused
from tests.policy.parts import caller, definition, grant, make_catalog, names, refusal


@pytest.fixture
def two():
    return make_catalog(
        files={
            "offers": ["read_a", "read_b", "write"],
            "prompts": ["tidy"],
            "prefix": "f_",
            "tools": {"write": {"tags": ["risky"]}},
        },
        web={"offers": ["search"], "prompts": ["brief"], "tags": ["outside"]},
    )


@pytest.fixture
def colliding():
    each = {"offers": ["query"], "prompts": ["help"]}
    return make_catalog(a=each, b=each)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ab*?[.", max_size=6), st.text("ab?[.\n", max_size=6))
def test_a_star_is_the_only_wildcard(pattern, text):
    expected = re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.DOTALL)
    assert glob_matches(pattern, text) == bool(expected)


@pytest.mark.parametrize(
    ("allow", "deny", "expected"),
    [
        (["search"], [], ["search"]),
        (["Search", "sear", "read_a", "files/f_read_a"], [], []),
        (["f_read_a"], [], ["f_read_a"]),
        (["files/read_*"], [], ["f_read_a", "f_read_b"]),
        (["*/*"], ["tag:outside", "files/read_*"], ["f_write"]),
        (["tag:risky", "tag:nowhere"], [], ["f_write"]),
        (["files/*"], ["write", "f_read_b"], ["f_read_a"]),
        (["resources:*", "prompts:*"], [], []),
    ],
)
def test_selectors(two, allow, deny, expected):
    assert names(two, caller(*allow, deny=deny)) == expected


def test_several_grants_are_intersected(two):
    who = Caller(name="alice", grants=(grant("files/*", "prompts:*"), grant("tag:risky", "search")))
    assert names(two, who) == ["f_write"]
    assert two.view(who).prompts() == []


def test_a_hidden_tool_is_refused_in_the_words_of_a_missing_one(two):
    hidden = refusal(two, {}, caller("files/*"), "search")
    missing = refusal(make_catalog(), {}, caller("files/*"), "search")
    assert hidden.reason is Reason.TOOL_NOT_ALLOWED
    assert hidden.as_error() == missing.as_error()


def test_denying_an_undefined_tag_refuses_the_certificate(two):
    with pytest.raises(Refused, match="riksy") as raised:
        two.view(caller(deny=["tag:riksy"]))
    assert raised.value.reason is Reason.UNKNOWN_TAG


def test_prompts_and_resources_go_by_backend(two):
    view = two.view(caller("prompts:*", "resources:web", deny=["prompts:web"]))
    assert view.prompts() == [{"name": "f_tidy"}]
    assert view.prompt("f_tidy") == (two.backends["files"], "tidy")
    assert view.resource_backends == [two.backends["web"]]
    for name in ("brief", "tidy"):
        with pytest.raises(Refused, match="no prompt"):
            view.prompt(name)


def test_only_backends_in_use_are_known_to_a_caller(two):
    assert two.view(caller("search")).backends == [two.backends["web"]]
    assert two.view(caller("prompts:files")).backends == [two.backends["files"]]


def test_colliding_names_stay_reachable(colliding):
    view = colliding.view(caller("*/*", "prompts:*"))
    assert [(view.tool(n).backend, view.tool(n).own_name) for n in ("query", "b_query")] == [
        ("a", "query"),
        ("b", "query"),
    ]
    assert [prompt["name"] for prompt in view.prompts()] == ["help", "b_help"]
    assert "bare grant of that name matches neither" in colliding.problems()[0]


def test_a_bare_grant_of_a_contested_name_matches_neither_and_a_deny_both(colliding):
    assert names(colliding, caller("query")) == []
    assert names(colliding, caller("b_query")) == ["b_query"]
    assert names(colliding, caller(deny=["query"])) == []


def test_a_deny_outlives_the_collision_that_named_the_tool():
    assert names(make_catalog(b={"offers": ["query"]}), caller(deny=["b_query"])) == []


def test_a_later_backend_cannot_capture_a_renamed_tool():
    found = make_catalog(a={"offers": ["q"]}, b={"offers": ["q"]}, c={"offers": ["b_q"]})
    assert names(found, caller()) == ["q", "b_q", "c_b_q"]
    assert names(found, caller("b_q")) == []


def test_definitions_pass_through_whole():
    whole = {**definition("t", "x"), "outputSchema": {"type": "object"}, "novel": [2**70]}
    listed = make_catalog(b={"offers": [whole], "prefix": "p_"}).view(caller()).tools()
    assert listed == [{**whole, "name": "p_t"}]


def test_names_that_clients_drop_are_reported():
    problems = make_catalog(b={"offers": ["x" * 59, "a.b", "y" * 46]}).problems()
    assert len(problems) == 2
    assert "59 characters" in problems[0]
    assert '"a.b"' in problems[1]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [("f_x", True), ("x", False), ("fi*/x", True), ("web/*", False), ("tag:risky", True)],
)
def test_reach_is_judged_without_advertised_lists(two, selector, expected):
    assert may_reach(caller(selector), "files", two.settings.backends["files"]) is expected


def test_approving_needs_its_own_selector():
    assert not approves(caller(), "b", "t", "p_t", [])
    for selector in ("p_t", "b/t", "tag:x"):
        assert approves(caller(approves=[selector]), "b", "t", "p_t", ["x"])
    assert not approves(caller(approves=["p_t"]), "b", "t", "p_t", [], contested=True)
