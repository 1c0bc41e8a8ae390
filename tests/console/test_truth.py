"""Status, the metrics and the pages claim nothing that is not so. No browser is needed."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from mtlsgw.audit.reader import parse_time
from mtlsgw.backends.health import RECENT_MINUTES, CallHealth
from tests.console.faults import ERROR, Site
from tests.console.parts import Visitor, hold
from tests.support.gateway import Gateway, eventually

AUDIT, QUEUE, STATUS = "/console/audit", "/console/approvals", "/console/status"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with closing(Gateway(tmp_path_factory.mktemp("truth"))) as gateway:
        yield Site(gateway)


@pytest.fixture(scope="module")
def bob(site):
    return Visitor(site.here, "approver", "bob")


@pytest.fixture(scope="module")
def auditor(site):
    return Visitor(site.here, "auditor")


# Backends


def test_a_backend_that_breaks_is_failing_until_it_starts_again_but_one_login_is_not(site):
    assert site.caller("served").call("ping").reason is None
    with site.broken("loner"):
        loner = site.caller("loner")
        for _ in range(4):
            assert loner.call("ping").reason == "backend_unavailable"
        eventually(lambda: site.here.log.count("backend own: started") > 1)
        assert site.backend("own")["state"] == "degraded"
        assert site.metric('backend_up{backend="own"}') == 1
    assert site.caller("second").call("ping").reason is None
    with site.broken():
        assert site.caller("third").call("ping").reason == "backend_unavailable"
        eventually(lambda: site.metric('backend_up{backend="own"}') == 0)
        shown = site.command("status").stdout
        assert "failing;" in shown and "the token file is gone" in shown
    eventually(lambda: site.metric('backend_up{backend="own"}') == 1)  # With no call.


def test_calls_that_all_end_in_errors_show_but_their_text_does_not(site):
    caller = site.caller("rotated")
    for number in range(1, 11):
        assert caller.call("raw", instead=ERROR).error["code"] == 401
        assert site.backend("up")["state"] == ("ready" if number < 2 else "degraded")
    for _ in "12":  # Until now, it might have been one caller's login.
        assert site.metric('backend_up{backend="up"}') == 1
        site.caller("another").call("raw", instead=ERROR)
    assert site.backend("up")["state"] == "failing"
    shown, metrics = site.command("status").stdout, site.monitored("/metrics").text
    assert "12 of 12 calls in 15 minutes ended in errors. The last: tool raw" in shown
    assert site.metric('backend_errors_total{backend="up"}') == 12
    assert "private words" not in shown and "rotated" not in metrics
    assert caller.call("echo").reason is None
    assert site.metric('backend_up{backend="up"}') == 1
    assert site.metric('backend_calls_total{backend="up"}') == 13


@pytest.mark.parametrize(
    ("shared", "calls", "state"),
    [
        (False, "a:tool_error", "ready"),
        (False, "a:tool_error " * 2, "degraded"),
        (False, "a:timeout", "degraded"),
        (True, "a:ok " * 99 + "b:error " * 20, "degraded"),
        (True, "a:error " * 10, "failing"),
        (True, "a:tool_error " * 50 + "b:tool_error", "degraded"),
        (True, "a:timeout " * 20, "degraded"),
        (False, "a:error " * 20, "degraded"),
        (False, "a:unsent " * 20, "degraded"),
        (False, "a:lost " * 3, "failing"),
        (False, "b:ok " + "a:lost " * 3, "degraded"),
        (False, "a:timeout b:timeout c:timeout", "failing"),
        (False, "a:tool_error b:tool_error " * 5, "failing"),
    ],
)
def test_what_failed_calls_show_lasts_until_one_succeeds(shared, calls, state):
    health, later = CallHealth(), 600 * RECENT_MINUTES
    for call in calls.split():
        health.count(0, *call.split(":"), "what", shared)
    assert health.state(0) == health.state(later) == state
    health.count(later, "a", "ok", "what", shared)
    assert health.state(later) == "ready"


def test_timeouts_are_the_callers_but_exits_are_not_and_a_restart_or_new_settings_clear(gateway):
    site = Site(gateway, limits={"call": "200ms"})
    caller = site.caller("alice")
    for _ in range(3):
        assert caller.call("sleep", seconds=0.4).reason == "outcome_unknown"
    assert site.backend("up")["state"] == "degraded"
    assert site.command("restart", "up").returncode == 0
    eventually(lambda: site.backend("up")["state"] == "ready")
    for _ in range(3):
        assert caller.call("die").reason == "outcome_unknown"
    assert site.backend("up")["state"] == "failing"
    gateway.settings["backends"]["up"]["timeout"] = "5s"
    site.reload(backends=gateway.settings["backends"])
    assert site.backend("up")["state"] == "ready"


def test_withheld_tools_are_named_and_not_counted_as_served(site):
    with site.withholding():
        shown = site.command("status").stdout
        assert "degraded; 1 tool, 1 withheld" in shown and "search is withheld: it has" in shown
        assert site.metric('backend_withheld_tools{backend="b"}') == 1
        assert "`" not in Visitor(site.here, "admin").get(STATUS).text
    assert site.backend("b")["withheld"] == 0
    with site.withholding("search", "delete"):
        assert site.metric('backend_up{backend="b"}') == 0


def test_status_says_what_readyz_says(gateway):
    site = Site(gateway)
    admin = Visitor(gateway, "admin")
    site.await_state("intact")
    page = admin.get(f"{STATUS}?done=restart")
    assert "not ready" not in page.text and "The audit log: intact" in page.text
    assert not page.all(id="done")
    with site.disk_full():
        why = site.monitored("/readyz").text.removeprefix("not ready: ").strip()
        assert f"NOT READY: {why}" in site.command("status").stdout
        assert f"not ready, so calls are refused: {why}" in admin.get(STATUS).text


# The audit log


def test_a_forged_row_is_marked_and_the_damage_is_told_everywhere_until_accepted(gateway):
    site = Site(gateway, audit={"rotate": "64KiB"})
    alice, auditor = site.caller("alice"), Visitor(gateway, "auditor")
    site.approved(alice, site.approver("bob"), id=1)
    assert alice.call("delete", id=1).reason is None
    site.write_records(3200)
    site.await_state("intact")
    site.forge('"approver":"bob"', '"approver":"eve"')
    page = auditor.get(f"{AUDIT}?approver=eve")
    assert "not verified" in page.text and not page.all(**{"class": "pill good"})
    assert [row["integrity"] for row in site.rows(approver="eve")] == ["failed"]
    assert {row["integrity"] for row in site.rows(limit=5)} == {"verified"}
    site.await_state("damaged")
    site.forge('"approver":"eve"', '"approver":"bob"')
    gateway.stop()
    gateway.start()
    site.root = gateway.connect(site.root.identity)
    assert "DAMAGED" in site.command("status").stdout and site.metric("audit_damaged") == 1
    assert site.command("audit", "accept", "--note", "a test").returncode == 0
    assert site.metric("audit_damaged") == 0
    site.await_state("intact")
    site.remove_oldest()
    text = Visitor(gateway, "auditor", "other").get(AUDIT).text
    assert "intact" not in text
    assert (
        "record 1 is missing"
        in eventually(lambda: site.status()["verification"]["damage"])[0]["summary"]
    )


def test_a_row_names_its_approver_and_leads_to_the_request(site, auditor):
    alice = site.caller("asker")
    id = site.approved(alice, site.approver("judge"), id=1).rpartition("/")[2]
    assert alice.call("delete", id=1).reason is None
    page = auditor.get(f"{AUDIT}?identity=asker&outcome=ok")
    assert "approved by judge" in page.text
    links = [each["href"] for each in page.all(tag="a")]
    assert "admin/approve" in auditor.get(next(x for x in links if "identity=judge" in x)).text
    story = auditor.get(next(x for x in links if f"approval={id}" in x)).text
    assert all(words in story for words in ("approval_requested", "admin/approve", "approved by"))
    shown = site.here.run("audit", "show", "--approver", "judge").stdout
    assert f"approval={id} approver=judge" in shown
    assert "approver=judge" in site.here.run("audit", "show", "--approval", id.upper()).stdout
    assert "approved by" in auditor.get(f"{AUDIT}?approval={id.upper()}").text
    assert "By judge" in Visitor(site.here, "approver").get(f"{QUEUE}/{id.upper()}").text


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1 hour", 3600), ("an hour ago", 3600), ("2 Days", 172800), ("30 mins", 1800), ("now", 0)],
)
def test_a_time_is_understood_as_people_write_it(text, seconds):
    assert time.time() - parse_time(text) == pytest.approx(seconds, abs=20)


def test_yesterday_begins_a_day_before_today():
    assert parse_time("Yesterday") % 86400 == 0
    assert 86400 <= time.time() - parse_time("yesterday") < 2 * 86400


@pytest.mark.parametrize(("name", "typed"), [("lower", "Lower"), ("McCase", "mcc*")])
def test_a_name_is_found_in_another_case(site, auditor, name, typed):
    site.caller(name).call("search")
    text = auditor.get(f"{AUDIT}?identity={typed}&decision=Allowed&since=1+hour").text
    shown = site.here.run("audit", "show", "--identity", typed, "--decision", "Allowed")
    assert name in shown.stdout and "in another case" in shown.stderr
    assert f"Nothing matches {typed}, so this shows" in text and f"{name} search ok" in text


@pytest.mark.parametrize(
    "mistake",
    [
        *("since=soon", "since=1h&until=2h", "reason=blokced", "outcome=fine", "only=some"),
        *("limit=x", "limit=0", "before=x", "span=2h"),
    ],
)
def test_a_mistake_is_shown_beside_its_field_and_the_rest_is_kept(auditor, mistake):
    page, (name, value) = (
        auditor.get(f"{AUDIT}?tool=x&{mistake}"),
        mistake.split("&")[-1].split("="),
    )
    (marked,) = page.all(**{"aria-invalid": "true"})
    assert (page.status, marked["name"], marked.get("value", value)) == (400, name, value)
    assert page.all(name="tool", value="x") and "Nothing was searched" in page.text


# Approvals and blocks


def test_the_queue_has_the_id_and_a_glimpse(site, bob):
    caller = site.caller("queued")
    id = hold(caller, path="/etc\u202e", n=1, long="x" * 1000).rpartition("/")[2]
    hold(caller, huge="x" * 5000)
    listed = site.command("approvals", "list", identity=bob.identity).stdout
    for text in (bob.get(QUEUE).text, listed):
        assert id in text and 'path="/etc⟦U+202E⟧" n=1 long="xxx' in text and "x" * 50 not in text
        assert "bytes of arguments" in text and "caller not waiting" in text


def test_a_second_click_leads_to_the_outcome(site, bob):
    address = hold(site.caller("clicker"), id=1)
    token = bob.get(address).token(address)
    with ThreadPoolExecutor() as threads:
        pages = list(threads.map(lambda _: bob.post(address, token=token, approve="true"), "123"))
    assert all(p.status == 200 and "By bob" in p.text and "too late" not in p.text for p in pages)
    admin = Visitor(site.here, "admin")
    site.block("clicker")
    token = admin.get(STATUS).token(f"{STATUS}/unblock")
    for _ in "12":
        page = admin.post(f"{STATUS}/unblock", token=token, name="clicker")
        assert page.status == 200 and "There is no block on clicker" in page.text
    site.block("clicker")
    for query in ("unblock&name=clicker", "unblock&name=CLICKER", "unblock", "block&name=x", "x"):
        page = admin.get(f"{STATUS}?done={query}")
        assert page.status == 200 and not page.all(id="done")


def test_a_block_of_older_certificates_warns_if_there_are_none(site):
    site.caller("recent").call("search")
    done = site.command("block", "recent", "--issued-before", "2020-01-01")
    assert done.returncode == 3 and "was issued later" in done.stderr and not done.stdout
    assert site.command("block", "recent", "--issued-before", "now").returncode == 0
    assert site.command("block", "recent", "--issued-before", "2020-01-01").returncode == 0


def test_a_mistyped_name_is_a_warning_and_your_own_needs_confirming(site):
    admin, action = Visitor(site.here, "admin", "careless"), f"{STATUS}/block"
    site.caller("margaret").call("search")
    page = admin.submit(STATUS, action, name="margret")
    assert "Nobody named margret" in page.text and "nearest names: margaret" in page.text
    assert "is in force" not in page.text and page.all(tag="button", value="margret")
    assert "The block on Margaret is in force" in admin.submit(STATUS, action, name="Margaret").text
    page = admin.submit(STATUS, action, name="careless", note="why")
    assert page.status == 409 and page.all(name="note", value="why")
    assert admin.get(STATUS).status == 200
    page = admin.post(action, token=page.token(action), name="careless", confirm="true")
    assert "You are blocked" in page.text


@pytest.mark.parametrize(
    ("how", "whom"), [("blocked", "caller"), ("blocked", "approver"), ("revoked", "approver")]
)
def test_the_preview_says_that_a_call_will_not_run(site, bob, whom, how):
    caller = site.caller(f"{how} {whom}'s caller")
    address = site.approved(caller, site.approver(f"{how} {whom}'s approver"), id=1)
    assert "no longer waiting" in (text := bob.get(address).text) and "runs once" in text
    (site.block if how == "blocked" else site.here.ca.revoke)(f"{how} {whom}'s {whom}")
    shown = site.command("approvals", "show", address.rpartition("/")[2], identity=bob.identity)
    for text in (bob.get(address).text, shown.stdout):
        assert "will not run" in text and how in text and "runs once" not in text
    assert caller.call("delete", id=1).reason == (how if whom == "caller" else "approval_required")


@pytest.mark.parametrize("how", ["serial", "issued_before", "revoked"])
def test_the_preview_says_that_a_newer_certificate_can_use_the_approval(site, bob, how):
    caller = site.caller(name := f"renewed {how}")
    address = site.approved(caller, bob, id=1)
    serial = caller.http.get("/api/v1/whoami").json()["serial"]
    if how == "revoked":
        site.here.ca.revoke(name)
    else:
        block = {"serial": serial} if how == "serial" else {"name": name, how: "now"}
        assert site.root.http.post("/api/v1/block", json=block).is_success
    text = bob.get(address).text
    assert "will not run" not in text and "runs once" in text and "with a newer one" in text
    assert site.caller(name).call("delete", id=1).reason is None


@pytest.mark.parametrize("changed", ["env", "tool", "consequence", "backend", "forgotten"])
def test_the_preview_says_that_a_request_is_outdated(gateway, changed):
    site = Site(gateway)
    caller, bob = site.caller("alice"), Visitor(gateway, "approver", "bob")
    address, backends = site.approved(caller, bob, id=1), gateway.settings["backends"]
    assert "runs once" in bob.get(address).text
    if changed == "env":
        backends["b"]["env"]["MODE"] = "live"
    elif changed == "tool":
        gateway.run("lock")
        lock = json.loads((path := gateway.site / "tools.lock").read_text())
        del lock["backends"]["b"]["delete"]
        path.write_text(json.dumps(lock))
    elif changed == "consequence":
        backends["b"]["tools"]["delete"]["consequence"] = "All is lost."
    elif changed == "backend":
        del backends["b"]
    else:
        for act in ("block", "forget", "unblock"):
            assert site.root.http.post(f"/api/v1/{act}", json={"name": "alice"}).is_success
    site.reload(backends=backends)
    page = bob.get(address)
    assert "runs once" not in page.text
    assert "will not run" in page.text or (changed, page.status) == ("backend", 403)
    assert caller.call("delete", id=1).reason is not None


def test_a_waiting_caller_and_a_decision_after_expiry(gateway):
    site = Site(gateway, approvals={"wait": "20s", "expire": "4s"})
    bob = Visitor(gateway, "approver", "bob")
    call = site.caller("patient").in_background(lambda client: client.call("delete"))
    (waiting,) = eventually(lambda: bob.http.get("/api/v1/approvals").json())
    address = f"{QUEUE}/{waiting['id']}"
    page = eventually(lambda: "The caller is waiting" in (page := bob.get(address)).text and page)
    assert int(page.all(**{"http-equiv": "refresh"})[0]["content"].split(";")[0]) <= 5
    eventually(lambda: "Expired" in bob.get(address).text)
    late = bob.post(address, token=page.token(address), approve="true")
    assert "too late" in late.text and "did not run" in late.text and not late.all(tag="form")
    assert gateway.audit(identity="bob", reason="cannot_approve")
    gateway.stop()
    assert call.result().reason == "approval_required"
