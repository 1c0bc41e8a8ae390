"""The console claims nothing that is not so: in Chromium, on one gateway and on a fleet."""

from contextlib import closing, contextmanager

import pytest
from selenium.webdriver import Keys

from tests.console.browser import EVERY_RIGHT, launch
from tests.console.faults import ERROR, Site
from tests.console.parts import hold
from tests.fleet.rig import Fleet
from tests.support.gateway import Gateway, eventually

pytestmark = pytest.mark.outside

AUDIT, QUEUE, STATUS = "/console/audit", "/console/approvals", "/console/status"
STORES = ["sqlite", "fleet"]
browsing = contextmanager(launch)


@contextmanager
def open_site(request, folder, **settings):
    if request.param == "fleet":
        with closing(Fleet(folder, request.getfixturevalue("postgres"))) as fleet:
            yield Site(fleet=fleet, **settings)
    else:
        with closing(Gateway(folder / "gateway")) as gateway:
            yield Site(gateway, **settings)


@pytest.fixture(scope="module", params=STORES)
def site(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("truth")) as site:
        yield site


@pytest.fixture(scope="module")
def dana(site, tmp_path_factory):
    yield from launch(site.here, tmp_path_factory.mktemp("dana") / "home", "dana", EVERY_RIGHT)


@pytest.fixture(params=STORES)
def own_site(request, tmp_path):
    """For a test that does lasting harm."""
    with (
        open_site(request, tmp_path, audit={"rotate": "64KiB"}) as site,
        browsing(site.here, tmp_path / "home", "dana", EVERY_RIGHT) as browser,
    ):
        yield site, browser


def backend_row(browser, name):
    return next(row for row in browser.open(STATUS).texts("#backends li") if row.startswith(name))


def search(browser, **typed):
    browser.open(AUDIT).find("#records .more summary").click()
    for name, text in typed.items():
        browser.find(f"[name={name}]").send_keys(text)
    browser.follow("#records button.primary")


def marks(browser):
    return browser.texts("#chain .pill")


# Status


def test_a_backend_that_breaks_after_start_up_is_failing(site, dana):
    assert site.caller("served", site.here).call("ping").reason is None
    assert backend_row(dana, "own").startswith("own ready")
    with site.broken():
        assert site.caller("next", site.here).call("ping").reason == "backend_unavailable"
        eventually(lambda: backend_row(dana, "own").startswith("own failing"))
        assert "the token file is gone" in dana.text
    eventually(lambda: backend_row(dana, "own").startswith("own ready"))


def test_errors_and_withheld_tools_show(site, dana):
    callers = [site.caller(name, site.here) for name in ("rotated", "also rotated")]
    for caller in callers * 5:
        caller.call("raw", instead=ERROR)
    row = backend_row(dana, "up")
    assert row.startswith("up failing") and "10 of 10 calls in 15 minutes ended in errors" in row
    with site.withholding():
        assert backend_row(dana, "b").startswith("b degraded 1 tool, 1 withheld")
        assert "search: it has changed since the last" in dana.text


def test_the_page_says_what_readyz_says(own_site):
    site, dana = own_site
    assert not dana.open(STATUS).texts("#unready")
    with site.disk_full():
        why = site.monitored("/readyz").text.removeprefix("not ready: ").strip()
        assert why in dana.open(STATUS).texts("#unready")[0]


@pytest.mark.parametrize("own_site", ["fleet"], indirect=True)
def test_a_node_that_cannot_read_blocks_shows_no_status(own_site):
    """It cannot tell whether the administrator is blocked, so the page is a refusal."""
    site, dana = own_site
    site.reload(limits={"store_outage": "5s"})
    with site.fleet.postgres.stopped():
        eventually(lambda: site.monitored("/readyz").status_code == 503)
        eventually(lambda: dana.open(STATUS).texts(".reason") == ["store_unavailable"])
        assert "store" in dana.text and not dana.texts(".good")


# The audit page


def test_a_forged_row_far_back_never_stands_under_a_green_mark(own_site):
    site, dana = own_site
    alice = site.caller("alice")
    site.approved(alice, site.approver("bob"), id=1)
    assert alice.call("delete", id=1).reason is None
    site.write_records(6000)
    eventually(lambda: site.rows(approver="bob")[0]["integrity"] == "verified")
    eventually(lambda: marks(dana.open(f"{AUDIT}?approver=bob")) == ["intact"])
    site.forge('"approver":"bob"', '"approver":"eve"')
    (row,) = dana.open(f"{AUDIT}?approver=eve").texts("summary.record")
    assert "approved by eve not verified" in row
    assert marks(dana) == ["damaged"] and not dana.texts(".good")
    site.await_state("damaged")
    site.forge('"approver":"eve"', '"approver":"bob"')
    for path in (AUDIT, STATUS):  # It is remembered, on pages that do not show the row.
        assert "does not match its hash" in dana.open(path).texts("#damage")[0]
    assert site.command("audit", "accept").returncode == 0
    eventually(lambda: marks(dana.open(AUDIT)) == ["intact"], 60)


def test_the_log_is_not_intact_once_its_oldest_part_is_removed(own_site):
    site, dana = own_site
    eventually(lambda: site.rows(only="events"))
    site.write_records(600)
    site.rows(identity="filler")
    eventually(lambda: marks(dana.open(AUDIT)) == ["intact"])
    site.remove_oldest()
    assert marks(dana.open(AUDIT)) in (["damaged"], ["verifying"])
    eventually(lambda: marks(dana.open(AUDIT)) == ["damaged"])
    assert "Record 1" in dana.text and "is missing" in dana.text


def test_a_row_that_is_not_signed_yet_is_not_green(own_site):
    """A single gateway vouches for its newest records itself. A database cannot."""
    site, dana = own_site
    caller = site.caller("newest")

    def newest_row():
        caller.call("search")
        site.rows(identity="newest")
        return dana.open(f"{AUDIT}?identity=newest").texts("summary.record")[0]

    if site.fleet:
        eventually(lambda: "not signed yet" in newest_row())
        assert not dana.texts("#chain .good, #records li:first-child .good")
    else:
        assert "not signed" not in newest_row() and dana.texts("#records .good") == ["ok"]


def test_the_same_search_again_has_fresh_rows(site, dana):
    caller = site.caller("again")
    for count in (1, 2, 3):
        caller.call("search")
        eventually(lambda count=count: len(site.rows(identity="again")) == count)
        search(dana, identity="again") if count == 1 else dana.follow("#records button.primary")
        assert len(dana.texts("summary.record")) == count


def test_a_row_names_and_links_its_approver_and_its_request(site, dana):
    alice = site.caller("asker")
    id = site.approved(alice, site.approver("judge"), id=1).rpartition("/")[2]
    assert alice.call("delete", id=1).reason is None
    site.rows(approver="judge", outcome="ok")
    for link, expected in (
        ("identity=judge", ["admin/approve"]),
        (f"approval={id}", ["approved by judge", "admin/approve", "approval_required"]),
    ):
        assert "approved by judge" in dana.open(f"{AUDIT}?approver=judge").text
        dana.find("summary.record").click()
        dana.follow(f"#records dd a[href*='{link}']")
        assert all(words in dana.text for words in expected)


def test_a_filter_is_understood_or_its_mistake_is_beside_it(site, dana):
    site.caller("alice").call("search")
    site.rows(identity="alice")
    for since in ("1 hour", "yesterday"):
        search(dana, identity="Alice", since=since)
        assert dana.texts("summary.record b") == ["alice"]
        assert dana.texts("[name=identity] + .remark") == [
            "Nothing matches Alice, so this shows alice."
        ]
    search(dana, identity="alice", until="teatime")
    assert "yesterday" in dana.texts("[name=until] + .remark")[0]
    assert dana.find("[name=identity]").get_attribute("value") == "alice"
    dana.until("return document.activeElement.value == 'teatime'")
    dana.leave_by(
        lambda: dana.find("[name=until]").send_keys(Keys.END, Keys.BACKSPACE * 7, Keys.ENTER)
    )
    assert dana.texts("summary.record b") == ["alice"]


# Approvals and blocks


def test_the_root_leads_to_a_queue_with_ids_and_arguments(site, dana):
    id = hold(site.caller("queued"), campaign="spring", n=2).rpartition("/")[2]
    assert QUEUE in dana.open("/").driver.current_url
    (row,) = dana.texts(f"#queue a[href$='{id}']")
    assert id in row and 'campaign="spring" n=2' in row
    eventually(lambda: "caller not waiting" in dana.open(QUEUE).texts(f"#queue a[href$='{id}']")[0])


def test_a_double_click_leads_to_the_outcome(site, dana):
    caller = site.caller("clicked")
    dana.open(hold(caller, id=1)).find("[type=checkbox]").click()
    dana.double_click("button.primary")
    dana.await_text("By dana")
    assert "too late" not in dana.text and caller.call("delete", id=1).reason is None
    site.block("clicked")
    dana.open(STATUS).double_click("button[value=clicked]")
    assert dana.texts("#done") == ["There is no block on clicked now."]
    assert len(site.here.audit(method="admin/unblock", tool="clicked")) == 2  # Both were sent.


def test_a_mistyped_name_is_a_warning_and_your_own_needs_confirming(own_site):
    site, dana = own_site
    site.caller("margaret").call("search")

    def block(name):
        dana.open(STATUS).find("input[name=name]").send_keys(name)
        dana.follow("button.danger")
        return dana.text

    eventually(lambda: "nearest names: margaret" in block("margret"))
    assert "Nobody named margret" in dana.texts("#done.warn")[0]
    assert "Block yourself?" in block("dana")
    dana.follow("a.button")
    assert dana.texts("#blocks b") == ["margret"]
    block("dana")
    dana.follow("button.danger")
    assert "You are blocked" in dana.text


@pytest.mark.parametrize("whom", ["caller", "approver"])
def test_an_open_page_learns_that_the_call_will_not_run(site, dana, whom):
    caller = site.caller(f"caller {whom}")
    dana.open(site.approved(caller, site.approver(f"approver {whom}"), id=1))
    dana.await_text("The caller is no longer waiting. The call has not run yet. It runs once")
    site.block(f"{whom} {whom}")
    dana.await_text("The call will not run")
    assert "runs once" not in dana.text


def test_an_open_page_loses_its_buttons_when_the_request_expires(own_site):
    site, dana = own_site
    site.reload(approvals={"wait": "20s", "expire": "8s"})
    dana.open(QUEUE)
    call = site.caller("patient").in_background(lambda client: client.call("delete"))
    eventually(lambda: dana.open(f"{QUEUE}?paused=1").texts("#queue a"))
    dana.follow("#queue a")
    assert "The caller is waiting" in dana.text and dana.texts("button") == ["Approve", "Deny"]
    dana.await_text("The request expired, and the call did not run.")
    assert not dana.texts("button")
    assert call.result().reason == "approval_required"
