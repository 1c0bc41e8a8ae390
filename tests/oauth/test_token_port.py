"""Clients with a token alone, against the real gateway."""

import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from mtlsgw.gateway.tokens import RECORDS_PER_MINUTE
from pki.grant import Role
from tests.oauth.issuer import new_key, present
from tests.support.gateway import LEGACY, MODERN, PATIENCE, eventually

both_versions = pytest.mark.parametrize("version", [MODERN, LEGACY])


@pytest.mark.parametrize("http2", [True, False])
def test_from_the_url_to_a_call(site, http2):
    client = site.start().client(http2=http2)
    answer, where = client.call("echo"), f"{site.url}/.well-known/oauth-protected-resource"
    assert (answer.status, answer.reason) == (401, "token_required")
    challenge = f'Bearer resource_metadata="{where}/mcp", scope="all"'
    assert answer.headers["www-authenticate"] == challenge
    expected = {
        "resource": site.resource,
        "authorization_servers": [site.issuer.url],
        "scopes_supported": ["all"],
        "bearer_methods_supported": ["header"],
        "tls_client_certificate_bound_access_tokens": False,
    }
    assert client.http.get(f"{where}/mcp").json() == client.http.get(where).json() == expected
    assert client.http.post(f"/mcp?access_token={site.token()}", json={}).status_code == 401
    answer = present(client, site.token(lifetime=-1)).call("echo")
    assert answer.status == 401 and 'error="invalid_token"' in answer.headers["www-authenticate"]
    assert present(client, site.token()).call("echo", text="hi").text == "hi"
    del client.headers["authorization"]  # The connection has earned nothing.
    assert client.call("echo").status == 401
    twice = [("authorization", f"Bearer {site.token()}")] * 2
    assert client.http.post("/mcp", headers=twice).status_code == 400


def test_it_serves_mcp_only_and_passes_no_token_on(site, gateway):
    token, expired = site.start().token(roles=["admin"]), site.token(lifetime=-1)
    client = site.client(token)
    for path in ("/api/v1/whoami", "/api/v1/status", "/"):
        assert client.http.get(path, headers=client.headers).status_code == 404
    seen = client.call("inspect")
    metadata = seen.json["params"]["_meta"]["mtlsgw/caller"]
    assert metadata["name"] == "token/alice" and metadata["person"]["subject"] == "alice"
    site.client(expired).call("echo")
    [record] = gateway.audit(decision="allowed", tool="inspect")
    assert (record["identity"], record["person"], record["client"]) == (
        "token/alice",
        "alice",
        "app",
    )
    gateway.stop()
    stored = b"".join(p.read_bytes() for p in gateway.state.rglob("*") if p.is_file())
    for part in [*token.split(".")[1:], *expired.split(".")[1:]]:
        assert part not in seen.text + gateway.log and part.encode() not in stored


def test_a_subject_is_not_the_certificate_of_that_name(site, gateway):
    by_name = gateway.backend(prefix="c_", env={"WHO": "{{cert:name}}"})
    ruled = gateway.backend(tools={"echo": {"arguments": {"text": {"const": "{{cert:name}}"}}}})
    site.start({"b": ruled, "c": by_name})
    holder, bearer = gateway.client("alice"), site.client(site.token("alice", name="alice"))
    holder.call("remember", value="mine")
    assert bearer.call("remember").text == "nothing"
    assert holder.call("c_inspect").json["env"]["WHO"] == "alice"
    assert bearer.call("c_inspect").reason == "attribute_unusable"
    assert bearer.call("echo", text="alice").reason == "argument_not_allowed"


def test_claims_in_templates(site, gateway):
    rule = {"echo": {"arguments": {"text": {"const": "{{token:email}}"}}}}
    backend = gateway.backend(env={"DIR": "/srv/{{token:org}}/{{token:sub}}"}, tools=rule)
    site.start({"b": backend}, claims=["org"])
    client = site.client(site.token(org="acme", email="a@x"))
    assert client.call("inspect").json["env"]["DIR"] == "/srv/acme/alice"
    assert client.call("echo", text="a@x").text == "a@x"
    assert client.call("echo", text="b@x").reason == "argument_not_allowed"
    assert present(client, site.token(org=7)).call("inspect").json["env"]["DIR"] == "/srv/7/alice"
    for org in ("..", "a/b", "-x", "a\nb", "_catalogue", ["acme"], None):
        assert present(client, site.token(org=org)).call("inspect").reason == "attribute_unusable"
    assert gateway.client("alice").call("inspect").reason == "attribute_unusable"


def test_a_refreshed_token_keeps_child_home_and_session(site):
    client = site.start().client(site.token(), LEGACY)
    before = client.call("inspect").json
    after = present(client, site.token(client_id="other")).call("inspect").json
    assert (after["pid"], after["cwd"]) == (before["pid"], before["cwd"])
    assert present(client, site.token("bob")).call("inspect").reason == "unknown_session"


def test_a_refreshed_token_resumes_a_round(site):
    client = site.start().client(site.token())
    client.capabilities = {"elicitation": {"form": {}}}
    first = client.call("ask").result
    answers = {key: {"action": "accept", "content": {}} for key in first["inputRequests"]}
    resume = {"name": "ask", "arguments": {}, "inputResponses": answers}
    resume["requestState"] = first["requestState"]
    assert present(client, site.token("bob")).request("tools/call", resume).reason == "bad_state"
    assert "accept" in present(client, site.token()).request("tools/call", resume).text


@both_versions
def test_an_expiry_ends_streams_and_calls_without_inviting_a_retry(site, gateway, version):
    site.start().client(site.token()).call("echo")
    client = site.client(site.token(lifetime=5), version)
    with client.listening(toolsListChanged=True) as notifications:
        answer = client.call("sleep", seconds=60)
        assert (answer.status, answer.reason) == (200, "invalid_token")
        assert "may have run" in answer.error["message"]
        assert notifications.get(timeout=PATIENCE)["error"]["data"]["reason"] == "invalid_token"
        assert notifications.get(timeout=PATIENCE) is None
    assert client.call("echo").status == 401
    assert gateway.audit(tool="sleep", outcome="cancelled", reason="invalid_token", person="alice")


@pytest.mark.parametrize("name", ["al@x", "token/u%2F1"])
def test_a_block_ends_calls_on_both_ports(site, gateway, name):
    site.start(name_claim="email")
    admin, claims = gateway.issue("root", roles=Role.ADMIN), {"sub": "u/1", "email": "Al@x"}
    bot = site.delegate()
    clients = [site.client(site.token(**claims)), site.through(bot, site.delegated(**claims))]
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.call, "sleep", seconds=60) for client in clients]
        eventually(lambda: len(gateway.received()) == 2)
        assert gateway.run("block", name, identity=admin).returncode == 0
        assert [call.result().reason for call in calls] == ["blocked"] * 2
    assert site.client(site.token(**claims)).call("echo").reason == "blocked"
    assert site.through(bot, site.delegated("bob", email="b@x")).call("echo", text="b").text == "b"
    assert gateway.run("unblock", name, identity=admin).returncode == 0
    assert site.client(site.token(**claims)).call("echo", text="back").text == "back"


def test_a_block_of_what_was_issued_before_spares_only_a_new_login(site, gateway):
    admin, then = gateway.issue("root", roles=Role.ADMIN), int(time.time()) - 100
    site.start()
    assert gateway.run("block", "alice", "--issued-before", "now", identity=admin).returncode == 3
    for claims in ({"iat": then}, {"auth_time": then}, {"iat": None}):
        assert site.client(site.token(**claims)).call("echo").reason == "blocked"
    assert site.client(site.token()).call("echo", text="new").text == "new"


def test_keys_rotate_and_a_withdrawn_one_ends_its_streams(site, issuer):
    client, old = site.start(poll="1s").client(site.token()), issuer.keys[0]
    with client.listening(toolsListChanged=True) as notifications:
        issuer.publish(new := new_key(), old)
        assert site.client(site.token()).call("echo", text="new").text == "new"
        assert site.gateway.reload() and client.call("echo", text="old").text == "old"
        issuer.publish(new)
        assert notifications.get(timeout=PATIENCE)["error"]["data"]["reason"] == "invalid_token"
    assert client.call("echo").status == 401


def test_an_issuer_that_is_down_stops_no_certificate(site, gateway, issuer):
    documents, issuer.documents = issuer.documents, {}
    client = site.start(poll="1s").client(site.token())
    assert (client.call("echo").status, client.call("echo").reason) == (503, "issuer_unavailable")
    assert gateway.client("alice").call("echo", text="hi").text == "hi"
    eventually(lambda: f"the keys of oauth.issuer {issuer.url} cannot be fetched" in gateway.log)
    assert "cannot be fetched" in (done := gateway.run("check")).stdout + done.stderr
    issuer.documents = documents
    eventually(lambda: client.call("echo").status == 200)


def test_rates_and_connections_follow_the_subject(site):
    site.start(limits={"rate": "2/h", "connections": 2})
    answers = [site.client(site.token()).call("echo", text="hi") for _ in range(3)]
    assert [answer.reason for answer in answers] == [None, None, "too_many_connections"]
    bob = site.client(site.token("bob"))
    reasons = [present(bob, site.token("bob")).call("echo").reason for _ in range(3)]
    assert reasons == [None, None, "rate_limited"]


def unauthenticated_peer(site):
    context = ssl.create_default_context(cafile=site.ca)
    plain = socket.create_connection(("127.0.0.1", site.port), PATIENCE)
    return context.wrap_socket(plain, server_hostname="127.0.0.1")


def is_closed(connection):
    with suppress(ConnectionError, ssl.SSLError):
        return connection.recv(1) == b""
    return True


def test_unauthenticated_peers_crowd_out_nobody(site, gateway):
    site.start(limits={"total_connections": 2, "handshake": "100s"}, connections=8)
    known = site.client(site.token())
    known.call("echo")
    with ExitStack() as held:
        crowd = [held.enter_context(unauthenticated_peer(site)) for _ in range(30)]
        assert gateway.client("alice").call("echo", text="hi").text == "hi"
        assert site.client(site.token("bob")).call("echo", text="hi").text == "hi"
        assert known.call("echo", text="hi").text == "hi"
        assert all(map(is_closed, crowd[:20]))


def test_a_balancer_tells_the_clients_address(site, gateway):
    gateway.start(oauth=site.oauth(), balancers=["127.0.0.1"])
    request = "GET /mcp HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer wrong\r\n\r\n"
    tls = ssl.create_default_context(cafile=site.ca)
    with socket.create_connection(("127.0.0.1", site.port), PATIENCE) as plain:
        plain.sendall(b"PROXY TCP4 192.0.2.7 127.0.0.1 1 2\r\n")
        with tls.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
            secure.sendall(request.encode())
            assert secure.recv(12) == b"HTTP/1.1 401"
    assert eventually(lambda: gateway.audit(reason="invalid_token", address="192.0.2.7"))


def test_an_unauthenticated_peer_cannot_stay(site):
    site.start(limits={"handshake": "2s"})
    with unauthenticated_peer(site) as silent, unauthenticated_peer(site) as slow:
        slow.sendall(b"POST /mcp HTTP/1.1\r\nhost: ")
        assert is_closed(silent) and is_closed(slow)


def test_unauthenticated_peers_fill_no_log(site, gateway):
    client, logged = site.start().client("junk"), gateway.log
    assert {client.call("echo").status for _ in range(100)} == {401}
    assert 0 < len(gateway.audit(decision="refused")) <= RECORDS_PER_MINUTE
    assert eventually(lambda: gateway.audit(event="strangers_refused"))[0]["reasons"]
    assert "invalid_token" not in gateway.log.removeprefix(logged)


def test_a_stop_lets_a_call_finish_and_a_reload_keeps_the_port(site, gateway):
    client = site.start().client(site.token())
    assert not gateway.reload(oauth=site.oauth(listen=None, resource=None))
    assert "`oauth.listen` cannot change" in gateway.log
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.call, "sleep", seconds=1)
        eventually(gateway.received)
        assert gateway.stop() == 0 and call.result().reason is None
