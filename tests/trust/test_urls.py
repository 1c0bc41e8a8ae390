import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trio.testing
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.identity import crls
from mtlsgw.protocol.refusals import Reason
from pki.errors import UserError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        web = self.server
        web.may_answer.wait()
        body, status = web.body, web.status
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        status = 304 if status == 200 and self.headers["if-none-match"] == etag else status
        web.answers.append(status)
        self.send_response(status)
        self.send_header("ETag", etag)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(b"" if status == 304 else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(site, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.body, web.status, web.answers = site.ca.crl(encoding=Encoding.DER), 200, []
        web.url = f"http://user:hunter2@127.0.0.1:{web.server_port}/ca.crl?token=hunter2"
        web.may_answer = threading.Event()
        web.may_answer.set()
        threading.Thread(target=web.serve_forever, args=[0.02]).start()
        yield web
        web.may_answer.set()
        web.shutdown()


async def test_a_url_is_polled_and_what_it_said_outlives_it(site, web, monkeypatch):
    monkeypatch.setattr("mtlsgw.identity.trust.FOLLOW_SECONDS", 3600)  # So the stop must save it.
    alice, bob = site.ca.issue("alice"), site.ca.issue("bob")
    await site.start(crl=[web.url], poll=0.02)
    assert await site.request(bob) is None
    async with site.running():
        await site.until(lambda: 304 in web.answers)
        web.body = site.ca.crl(bob)
        await site.until(lambda: site.validity(bob) is Reason.REVOKED)
        web.status = 503
        await site.until(lambda: "status 503" in site.warnings())
        assert "hunter2" not in site.warnings()
        assert await site.request(alice) is None
    await site.restart(crl=[web.url], poll=0.02)
    assert await site.request(alice) is None
    assert await site.request(bob) is Reason.REVOKED


@pytest.mark.parametrize("report", ["older than", "holds no CRL", "over 1 MiB", "status 302"])
async def test_a_bad_answer_is_reported_until_it_is_fixed(site, web, monkeypatch, report):
    monkeypatch.setattr(crls, "MAX_BYTES", 2**20)
    bob, older = site.ca.issue("bob"), web.body
    good = web.body = site.ca.crl(bob)
    await site.start(crl=[web.url], poll=0.02)
    bodies = {"older than": older, "holds no CRL": b"<html>", "over 1 MiB": bytes(2**20 + 1)}
    web.body, web.status = bodies.get(report, b""), 200 if report in bodies else 302
    async with site.running():
        await site.until(lambda: report in site.warnings())
        assert await site.request(bob) is Reason.REVOKED
        web.body, web.status = good, 200
        await site.until(lambda: site.warnings() == "")


async def test_a_silent_server_holds_up_neither_the_start_nor_a_request(site, web, monkeypatch):
    monkeypatch.setattr(crls, "FIRST_FETCH_SECONDS", 0.2)
    web.may_answer.clear()
    alice = site.ca.issue()
    await site.start(crl=[web.url])
    assert "did not arrive" in site.warnings()
    async with site.running():
        with trio.testing.assert_no_checkpoints():
            assert await site.request(alice) is Reason.CRL_MISSING
        web.may_answer.set()
        await site.until(lambda: site.validity(alice) is None)


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port/", "http://127.0.0.1:99999/"])
def test_a_malformed_url_is_an_error_in_the_configuration(url):
    with pytest.raises(UserError, match="a URL is malformed"):
        crls.CrlUrl(url)
