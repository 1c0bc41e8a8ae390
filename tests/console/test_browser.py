"""The console in Chromium, which holds a certificate from a `--p12` bundle."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.console import parts
from tests.console.browser import EVERY_RIGHT, launch
from tests.console.parts import MARKED_NAME, MARKED_TOOL, MARKUP, PAGES, hold
from tests.support.gateway import PATIENCE, eventually

pytestmark = pytest.mark.outside

OPTIONS = {
    "approver": ["--approves", "*/*"],
    "auditor": ["--role", "auditor"],
    "admin": ["--role", "admin"],
    "caller": ["--tools", "search"],
}


@pytest.fixture(scope="module")
def dana(site, tmp_path_factory):
    yield from launch(site, tmp_path_factory.mktemp("dana") / "home", "dana", EVERY_RIGHT)


@pytest.fixture
def patient(gateway, tmp_path):
    """An approver, at a gateway whose callers wait for one."""
    parts.start(gateway, wait="100s")
    yield from launch(gateway, tmp_path / "home", "bob", OPTIONS["approver"])


@pytest.fixture(params=OPTIONS)
def one_role(site, tmp_path, request):
    for browser in launch(site, tmp_path / "home", request.param, OPTIONS[request.param]):
        yield request.param, browser


@pytest.fixture
def other_site():
    """Serves `page` on another port of this machine."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(server.page.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_hold_preview_approve_result(gateway, patient):
    alice = gateway.client("alice", tools=["*/*"], attributes={"agent": "claude"})
    alice.http.timeout = 4 * PATIENCE
    assert "Nothing is waiting" in patient.open("/console").text
    with ThreadPoolExecutor() as pool:
        call = pool.submit(alice.call, "delete", text="spring\u200bsale")
        patient.await_text("alice asks to run delete")  # The queue refreshes by itself.
        patient.open("/console/approvals?paused=1").follow("#queue a")
        facts = ["alice agent=claude", "b", "delete destructive", "No"]
        assert patient.texts("#facts dd")[:4] == facts
        assert patient.texts("#arguments pre") == ["spring⟦U+200B⟧sale"]
        assert patient.texts("mark") == ["⟦U+200B⟧"]
        assert parts.CONSEQUENCE in patient.text and "You decide as bob" in patient.text
        patient.find("button.primary").click()  # One click alone approves nothing.
        assert not gateway.audit(method="admin/approve") and not gateway.received()
        patient.find("[type=checkbox]").click()
        patient.follow("button.primary")
        assert call.result().text == "spring\u200bsale"
    patient.await_text("The call ran, and succeeded.")
    assert len(gateway.received()) == 1


def test_the_keyboard_alone_denies(site, dana):
    alice = site.client("typist")
    dana.open(hold(alice, id=1))
    keys = ActionChains(dana.driver)
    for _ in range(20):
        if dana.driver.switch_to.active_element.tag_name != "textarea":
            keys.send_keys(Keys.TAB).perform()
    dana.leave_by(keys.send_keys("Not today", Keys.ENTER, Keys.TAB * 3, Keys.ENTER).perform)
    assert "Denied" in dana.text and "Not today" in dana.text
    assert alice.call("delete", id=1).reason == "approval_denied"


def test_markup_stays_text(site, dana):
    eve = site.client(MARKED_NAME, tools=["*/*"], attributes={"agent": MARKUP})
    closing = "</pre></textarea></style><script id=planted>document.title='run'</script>"
    address = hold(eve, MARKED_TOOL, **{MARKUP: closing})
    for path in ("/console/approvals?paused=1", "/console/audit", address):
        (whole,) = dana.open(path).texts("main")
        assert all(text in whole for text in (MARKED_NAME, MARKED_TOOL, MARKUP))
        assert not dana.texts("#planted, script, img")
    assert dana.texts("#arguments dt, #arguments dd") == [json.dumps(MARKUP), closing]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"], ids=["other host", "other port"])
def test_a_cross_site_form_cannot_approve(site, dana, other_site, host):
    """Not even with the true token, which no other site can read."""
    caller = site.client(f"caller at {host}")
    address = hold(caller, id=host)
    token = dana.open(address).find("[name=token]").get_attribute("value")
    other_site.page = f"""
        <form method=post action="{site.url}{address}">
        <input name=token value="{token}"><input name=approve value=true><button>Win</button></form>
    """
    dana.driver.get(f"http://{host}:{other_site.server_port}/")
    dana.follow("button")
    assert "Another site sent this request" in dana.text
    assert site.audit(identity="dana", method=f"POST {address}", reason="origin_not_allowed")
    assert hold(caller, id=host) == address
    assert {"id": host} not in [call["params"]["arguments"] for call in site.received()]


def test_another_site_can_link_to_a_request_but_not_frame_it(site, dana, other_site):
    address = hold(site.client("linker"), id=1)
    other_site.page = f'<a href="{site.url}{address}">Go</a><iframe src="{site.url}{address}">'
    dana.driver.get(f"http://localhost:{other_site.server_port}/")
    assert any("frame-ancestors" in each for each in eventually(dana.errors))
    dana.follow("a")
    assert "linker asks to run" in dana.text


def test_each_role_sees_only_its_own_pages(site, one_role):
    role, browser = one_role
    assert browser.open("/console").driver.current_url == site.url + PAGES[role]
    tabs = {"approver": ["Approvals"], "auditor": ["Audit"], "admin": ["Status"], "caller": []}
    assert browser.texts("header nav a") == tabs[role]
    for owner in PAGES.keys() - {role, "caller"}:
        reason = "cannot_approve" if owner == "approver" else "role_required"
        assert browser.open(PAGES[owner]).texts(".reason") == [reason]


def test_searching_and_blocking(site, dana):
    frank = site.client("frank")
    frank.call("search")
    dana.open("/console/audit")
    dana.leave_by(lambda: dana.find("[name=identity]").send_keys("fra*", Keys.ENTER))
    assert dana.texts("summary.record b") == ["frank"]
    dana.open("/console/status").find("input[name=name]").send_keys("frank")
    dana.follow("button.danger")
    assert frank.call("search").reason == "blocked"
    dana.follow("button[value=frank]")
    assert frank.call("search").reason is None


def test_every_page_fits_a_phone_in_light_and_dark(site, dana):
    address, grounds = hold(site.client("w" * 64), long="w" * 5000), set()
    for scheme in ("light", "dark"):
        dana.emulate(360, 740, scheme)
        for path in (*PAGES.values(), address, "/console/nowhere"):
            dana.open(path)
            assert dana.until("return document.documentElement.scrollWidth") <= 360, path
            grounds.add(dana.until("return getComputedStyle(document.body).backgroundColor"))
    dana.emulate(1200, 900)
    assert len(grounds) == 2
