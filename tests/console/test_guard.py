"""Each of the two defences must hold with the other out of the way."""

import time
from types import SimpleNamespace

import pytest

from mtlsgw.admin.console import guard
from mtlsgw.protocol.sealing import Sealer
from tests.console.parts import Page, Visitor, hold


@pytest.fixture
def bob(site):
    return Visitor(site, "approver", "bob")


@pytest.fixture
def address(site, bob):
    """Of a request that must still be pending when the test ends."""
    address = hold(site.client(f"caller {time.time_ns()}"), id=1)
    yield address
    assert bob.get(address).all(tag="button", value="true")


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.test"},
        {"origin": "null"},
        {"origin": "https://127.0.0.1"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "document"},
    ],
)
def test_a_good_token_from_another_site_is_refused(bob, address, headers):
    page = bob.post(address, headers, token=bob.get(address).token(address), approve="true")
    assert page.status == 403 and "Another site" in page.text


def test_a_token_is_for_one_certificate_and_one_action(site, bob, address):
    elsewhere = hold(site.client("other"), id=2)
    for token in (
        "",
        "not a tökén",
        bob.get(address).token(address)[:-8],
        bob.get(elsewhere).token(elsewhere),
        Visitor(site, "approver", "mallory").get(address).token(address),
        Visitor(site, "approver", "bob").get(address).token(address),
    ):
        own = {"origin": site.url, "sec-fetch-site": "same-origin"}
        page = bob.post(address, own, token=token, approve="true")
        assert page.status == 403 and "is not yours" in page.text


def test_a_token_grows_old(monkeypatch):
    request = SimpleNamespace(
        runtime=SimpleNamespace(sealer=Sealer(bytes(32))),
        caller=SimpleNamespace(key="k", serial="1"),
        exchange=SimpleNamespace(scope={"path": "/a"}),
    )
    token, later = guard.token_for(request, "/a"), time.time() + guard.TOKEN_SECONDS + 1
    assert guard._is_good(request, token)
    monkeypatch.setattr(time, "time", lambda: later)
    assert not guard._is_good(request, token)


def test_another_site_may_link_to_a_page_but_not_embed_it(bob, address):
    for destination, status in {"document": 200, "iframe": 403, "image": 403, "empty": 403}.items():
        headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": destination}
        assert bob.get(address, headers).status == status


def test_a_link_decides_nothing(bob, address):
    token = bob.get(address).token(address)
    assert bob.http.get(address, params={"approve": "true", "token": token}).status_code == 200


@pytest.mark.parametrize(
    ("rest", "kind", "status"),
    [
        (b"", guard.FORM_TYPE, 400),
        (b"&approve=perhaps", guard.FORM_TYPE, 400),
        (b"&approve=true&note=%ff", guard.FORM_TYPE, 400),
        (b"&approve=true&note=\xff", guard.FORM_TYPE, 400),
        (b"&approve=true" + b"&a=1" * 100, guard.FORM_TYPE, 400),
        (b"&approve=true&note=" + b"n" * 2**16, guard.FORM_TYPE, 413),
        (b"&approve=true", b"text/plain", 415),
    ],
    ids=range(7),
)
def test_a_malformed_form_decides_nothing(bob, address, rest, kind, status):
    body = b"token=" + bob.get(address).token(address).encode() + rest
    assert (
        Page(bob.http.post(address, content=body, headers={"content-type": kind})).status == status
    )


def test_the_json_api_is_closed_to_web_pages(site, bob, address):
    ruling = {"id": address.rpartition("/")[2], "approve": True}
    answer = bob.http.post("/api/v1/approvals/decide", json=ruling, headers={"origin": site.url})
    assert answer.json()["error"]["data"]["reason"] == "origin_not_allowed"
