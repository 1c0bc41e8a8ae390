import html

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.admin.console import chart, render
from tests.console.parts import MARKUP, Visitor

AUDIT, API = "/console/audit", "/api/v1/audit"


@pytest.fixture(scope="module")
def auditor(site):
    alice, carol = site.client("alice"), site.client("carol", tools=["search"])
    for _ in range(7):
        assert alice.call("search", text="hi").text == "hi"
    for tool in ("delete", "tool\u202ename"):
        body, routing = carol.compose("tools/call", {"name": tool})
        carol.post(body, routing | {"mcp-name": tool.encode()})
    return Visitor(site, "auditor")


@pytest.mark.parametrize("path", [API, f"{API}/counts", f"{API}/chain"])
def test_the_api_needs_the_role(site, auditor, path):
    assert auditor.http.get(path).status_code == 200
    refused = Visitor(site, "admin").http.get(path)
    assert refused.json()["error"]["data"]["reason"] == "role_required"


def test_a_search_goes_on_from_its_cursor(site, auditor):
    found, wanted = [], {"identity": "ali*", "outcome": "ok", "since": "1h", "limit": 3}
    while (page := auditor.http.get(API, params=wanted).json())["cursor"]:
        found, wanted = found + page["rows"], wanted | {"before": page["cursor"]}
    logged = [record["seq"] for record in site.audit(identity="alice", decision="allowed")]
    assert [row["seq"] for row in found + page["rows"]] == logged[::-1]
    assert len(logged) == 7


def test_a_replay_does_not_look_like_a_second_run(site, auditor):
    client = site.client("repeater")
    for _ in "12":
        client.call("search", {"mtlsgw/idempotencyKey": "k"})
    page = auditor.get(f"{AUDIT}?identity=repeater")
    assert "search replayed" in page.text and page.text.count("search ok") == 1


def test_the_page_keeps_its_filter_from_one_stretch_to_the_next(auditor):
    first = auditor.get(f"{AUDIT}?identity=alice&tool=&decision=&limit=4&span=1h")
    second = auditor.get(first.all(rel="next")[0]["href"])
    assert [len(page.all(tag="time")) for page in (first, second)] == [4, 3]
    assert second.all(tag="input", name="identity", value="alice")
    assert not second.all(rel="next")


def test_refusals_show_their_reason_and_hide_no_character(auditor):
    text = auditor.get(f"{AUDIT}?decision=refused&identity=carol").text
    assert "delete tool_not_allowed" in text
    assert "tool⟦U+202E⟧name" in text and "\u202e" not in text


def test_a_search_that_finds_nothing_says_so_and_stays_text(auditor):
    page = auditor.get(str(auditor.http.build_request("GET", AUDIT, params={"tool": MARKUP}).url))
    assert "Nothing matches" in page.text
    assert page.all(tag="input", name="tool", value=MARKUP)


@pytest.mark.parametrize("span", ["1h", "24h", "7d", "30d"])
def test_counts_agree_with_the_log(site, auditor, span):
    steps = auditor.http.get(f"{API}/counts?span={span}").json()["steps"]
    text = auditor.get(f"{AUDIT}?span={span}").text
    for decision in ("allowed", "refused"):
        logged = len(site.audit(decision=decision))
        assert sum(step[decision] for step in steps) == logged
        assert f"{logged} {decision}" in text


def test_a_bar_leads_to_its_records(auditor):
    bar, *_ = auditor.get(AUDIT).all(tag="a", tabindex="-1")
    assert "alice" in auditor.get(bar["href"]).text


@pytest.mark.parametrize(
    "query",
    [
        *("span=1y", "limit=501", "before=0"),
        *("before=" + "9" * 30, "idnetity=a", "tool=%ff"),
    ],
)
def test_a_bad_search_is_explained(site, query):
    page = Visitor(site, "auditor", f"auditor {query}").get(f"{AUDIT}?{query}")
    is_beside_field = bool(page.all(name=query.partition("=")[0], **{"aria-invalid": "true"}))
    assert page.status == 400 and (is_beside_field or "That did not work" in page.text)


@pytest.mark.parametrize("since", ["0001-01-01", "9999-12-31T23:59:59.9999", "999999999w"])
def test_far_times_are_searched(auditor, since):
    assert auditor.get(f"{AUDIT}?since={since}&until={since}").status == 200


@pytest.mark.parametrize("damage", [b'"identity":"alicE"', b'"identity":\0\0\0\0\0\0\0'])
def test_a_changed_record_shows_in_the_chain(gateway, damage):
    gateway.start(backends={"b": gateway.backend()})
    auditor = Visitor(gateway, "auditor")
    gateway.client("alice").call("echo", text="hi")
    assert "intact" in auditor.get(AUDIT).text
    (record,) = gateway.audit(identity="alice", decision="allowed")
    with (gateway.state / "audit" / "audit.jsonl").open("r+b") as log:
        log.seek(log.read().index(b'"identity":"alice"'))
        log.write(damage)
    text = auditor.get(AUDIT).text
    assert "damaged" in text and f"Record {record['seq']} does not match its hash" in text
    assert auditor.http.get(f"{API}/chain").json()["checked"]["ok"] is False


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 10**9)] * 2), min_size=4, max_size=8))
def test_every_count_shows_and_no_bar_leaves_the_chart(pairs):
    steps = [{"time": n, "allowed": a, "refused": r} for n, (a, r) in enumerate(pairs)]
    drawn = chart.draw({"step": 1, "steps": steps})
    assert drawn.top % 2 == 0
    for bar in drawn.bars:
        assert bar.allowed_height + bar.refused_height <= chart.HEIGHT + 1e-9
        assert (bar.allowed_height >= 1, bar.refused_height >= 1) == (
            bar.allowed > 0,
            bar.refused > 0,
        )


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_text_is_made_visible_once(text):
    shown = render.as_text(text)
    assert shown.replace("\n", "").isprintable()
    assert render.as_text(shown) == shown


@settings(derandomize=True, deadline=None)
@given(st.text("<>&\"'a\u202e\n").map(render.as_text))
def test_picking_out_hidden_characters_adds_only_marks(text):
    bare = str(render.marked(text)).replace("<mark>", "").replace("</mark>", "")
    assert "<" not in bare
    assert html.unescape(bare) == text
