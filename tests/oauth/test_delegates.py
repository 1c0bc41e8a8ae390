"""Certificates that act for people."""

import base64
import hashlib
import json
import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import httpx2
import pytest

from pki.grant import Kind, Role, Selector
from tests.oauth.issuer import DELEGATED, present
from tests.support.gateway import BIN, LEGACY


def thumbprint(identity):
    der = ssl.PEM_cert_to_DER_cert((identity / "cert.pem").read_text())
    return base64.urlsafe_b64encode(hashlib.sha256(der).digest()).decode().rstrip("=")


def test_with_no_oauth_a_delegate_can_do_nothing_and_nothing_is_loaded(site, gateway):
    gateway.start(backends={"b": gateway.backend()})
    bot = site.through(site.delegate(attributes={"delegate": "True"}))
    assert (bot.call("echo").status, bot.request("tools/list").reason) == (401, "token_required")
    assert present(bot, site.delegated()).call("echo").reason == "token_not_accepted"
    for unclear in ({"delegate": "yes"}, {"Delegate": "true"}):
        client = gateway.client("bot", tools=["*/*"], attributes=unclear)
        assert client.call("echo").reason == "malformed_grant"
    assert bot.http.get("/.well-known/oauth-protected-resource").status_code == 404
    assert not gateway.received()
    code = "import sys, mtlsgw.daemon.serve; print({'joserfc', 'httpx2'} & set(sys.modules))"
    assert subprocess.check_output([BIN / "python", "-c", code]).strip() == b"set()"


def test_a_delegate_needs_a_token_and_no_other_may_have_one(site, gateway):
    bot = site.start(listen=None, resource=None).through(site.delegate())
    answer = bot.call("echo")
    assert (answer.status, answer.reason) == (401, "token_required")
    assert "https://gateway.test/.well-known/" in answer.headers["www-authenticate"]
    metadata = bot.http.get("/.well-known/oauth-protected-resource/mcp").json()
    assert metadata["resource"] == DELEGATED
    assert metadata["tls_client_certificate_bound_access_tokens"] is True
    assert present(bot, site.delegated()).call("echo", text="hi").text == "hi"
    answer = present(gateway.client("carol"), site.delegated()).call("echo")
    assert (answer.status, answer.reason) == (403, "token_not_accepted")


def test_a_token_works_at_one_port_only(site, gateway):
    bot = site.start().through(site.delegate(), site.token())
    assert "audience" in bot.call("echo").error["message"]
    token = site.delegated()
    assert present(bot, token).call("echo").status == 200
    assert "audience" in site.client(token).call("echo").error["message"]
    site.url = gateway.url
    with pytest.raises((httpx2.TransportError, ssl.SSLError)):
        site.client(token).call("echo")
    assert len(gateway.received()) == 1 and gateway.audit(reason="no_certificate")


def test_a_token_for_both_ports_does_not_free_a_delegate_of_its_certificate(site):
    token = site.start().token(aud=[site.resource, DELEGATED])
    assert site.through(site.delegate(tools=["echo"]), token).tools() == ["echo"]
    answer = site.client(token).call("inspect")
    assert answer.status == 401 and "also for delegates" in answer.error["message"]


def test_rights_are_the_intersection_and_the_record_names_both(site, gateway):
    backend = gateway.backend(env={"WHO": "{{cert:name}} for {{token:sub}}"})
    site.start({"b": backend}, scopes={"all": {"tools": ["inspect", "echo"]}}, name_claim="email")
    bot = site.delegate(attributes={"agent": "claude"}, tools=["inspect", "remember"])
    client = site.through(bot, site.delegated("u1", email="al@x"))
    assert client.tools() == ["inspect"]
    assert client.call("echo").reason == client.call("remember").reason == "tool_not_allowed"
    assert client.call("inspect").json["env"]["WHO"] == "bot for u1"
    named = {"identity": "bot/token/u1", "delegate": "bot", "person": "al@x", "agent": "claude"}
    decision, result = gateway.audit(tool="inspect", **named)
    assert decision["serial"] and result["outcome"] == "ok"
    assert len(gateway.run("audit", "show", "--person", "al@x").stdout.splitlines()) == 4


def test_people_behind_one_delegate_share_nothing(site):
    site.start(limits={"rate": "4/h"})
    client = site.through(site.delegate(), site.delegated())
    alice = client.call("inspect").json
    assert [client.call("echo").reason for _ in range(4)][-1] == "rate_limited"
    others = [
        present(client, site.delegated("bob")),
        site.through(site.delegate("other"), site.delegated()),
        site.client(site.token()),
    ]
    children = [alice, *(each.call("inspect").json for each in others)]
    assert len({c["pid"] for c in children}) == len({c["cwd"] for c in children}) == 4


def test_a_bound_token_needs_its_certificate(site):
    site.start()
    bot, other = site.delegate(), site.delegate()
    binding = {"x5t#S256": thumbprint(bot)}
    token = site.delegated(cnf=binding)
    assert site.through(bot, token).call("echo", text="hi").text == "hi"
    for client in (site.through(other, token), site.client(site.token(cnf=binding))):
        answer = client.call("echo")
        assert answer.status == 401 and "bound" in answer.error["message"]


def test_a_delegate_loses_its_people_with_its_validity(site, gateway):
    site.start()
    admin, client = gateway.issue("root", roles=Role.ADMIN), site.through(site.delegate())
    assert present(client, site.delegated()).call("echo").status == 200
    gateway.run("block", "bot/token/bob", identity=admin)
    assert client.call("echo").status == 200
    for_bob = present(client.duplicate(), site.delegated("bob"))
    with closing(for_bob.http):
        assert for_bob.call("echo").reason == "blocked"
    gateway.run("block", "bot", identity=admin)
    assert present(client, site.delegated()).call("echo").reason == "blocked"
    revoked = site.through(site.delegate("other"), site.delegated())
    assert revoked.call("echo").status == 200
    assert gateway.run("revoke", "other", program="mtlsgw-ca").returncode == 0
    assert revoked.call("echo").reason == "revoked"


def test_a_delegate_administers_nothing(site):
    site.start()
    bot = site.delegate(roles=Role.ADMIN | Role.AUDITOR, approves=(Selector(Kind.TOOL, "*/*"),))
    for client in (site.through(bot), site.through(bot, site.delegated())):
        for path in ("status", "blocks", "publish", "approvals"):
            assert client.http.get(f"/api/v1/{path}", headers=client.headers).status_code == 403
        for path in ("whoami", "renewal"):
            assert client.http.get(f"/api/v1/{path}", headers=client.headers).status_code == 200


def test_forgetting_a_person_removes_every_home_of_theirs(site, gateway):
    site.start()
    admin, bot = gateway.issue("root", roles=Role.ADMIN), site.delegate()
    clients = site.client(site.token()), site.through(bot, site.delegated())
    clients += (site.through(bot, site.delegated("bob")),)
    homes = [Path(client.call("inspect").json["cwd"]) for client in clients]
    gateway.run("block", "token/alice", identity=admin)
    answer = gateway.connect(admin).http.post("/api/v1/forget", json={"name": "token/alice"})
    assert answer.json()["homes"] == 2
    assert [home.exists() for home in homes] == [False, False, True]


def test_commands_present_a_token_from_a_file(site, gateway, tmp_path):
    site.start()
    bot, file = site.delegate(), tmp_path / "token"

    def run(*arguments):
        done = gateway.run(*arguments, "--token-file", file, identity=bot)
        return done.stdout + done.stderr

    assert "token_required" in gateway.run("tools", identity=bot).stderr
    assert f"cannot read {file}" in run("tools")
    file.write_text(json.dumps({"access_token": site.delegated()}))
    assert "and nothing else" in run("tools")
    file.write_bytes(f"\ufeffBearer {site.delegated()} \r\n".encode())
    assert "echo" in run("tools") and "alice: all" in run("whoami")
    assert run("call", "echo", '{"text": "hi"}').strip() == "hi"


def test_connect_follows_the_file(site, gateway, tmp_path):
    site.start()
    (file := tmp_path / "token").write_text(site.delegated())
    command = [BIN / "mtlsgw", "connect", "--url", gateway.url, "--identity", site.delegate()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*command, "--token-file", file], **pipes) as relay:

        def ask(method, **params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            print(json.dumps(message), file=relay.stdin)
            return json.loads(relay.stdout.readline())

        ask("initialize", protocolVersion=LEGACY, capabilities={}, clientInfo={"name": "t"})
        assert "result" in ask("tools/call", name="echo")
        file.write_text(site.delegated(lifetime=-1))
        assert ask("tools/call", name="echo")["error"]["data"]["reason"] == "invalid_token"
        file.write_text(site.delegated())
        assert "result" in ask("tools/call", name="echo")


def test_neither_the_delegate_nor_its_person_approves_the_call(site, gateway):
    site.start({"b": gateway.backend(tools={"echo": {"approval": "always"}})}, name_claim="email")
    assert gateway.reload(approvals={"wait": "1s"})
    client = site.through(site.delegate(), site.delegated("u1", email="Al@x"))
    held = client.call("echo", text="hi").result["_meta"]["mtlsgw/approval"]

    def approve(name):
        approver = gateway.issue(name, approves=(Selector(Kind.TOOL, "*/*"),))
        return gateway.run("approvals", "approve", held, identity=approver, input="y\n")

    assert all("cannot_approve" in approve(name).stderr for name in ("bot", "al@x"))
    assert approve("carol").returncode == 0
    other = present(client, site.delegated("u2", email="bo@x"))
    assert other.call("echo", text="hi").reason == "approval_required"
    assert present(client, site.delegated("u1", email="Al@x")).call("echo", text="hi").text == "hi"


def test_a_block_behind_one_delegate_takes_its_name_in_any_case(site, gateway):
    admin, bot = gateway.issue("root", roles=Role.ADMIN), site.start().delegate("Bot")
    assert gateway.run("block", "BOT/token/al", identity=admin).returncode == 3  # Not yet seen.
    assert site.through(bot, site.delegated("al")).call("echo").reason == "blocked"
    assert site.through(bot, site.delegated("Al")).call("echo", text="other").text == "other"
    assert site.client(site.token("al")).call("echo", text="alone").text == "alone"
    assert "token/SUBJECT" in gateway.run("forget", "BOT/token/al", identity=admin).stderr


def test_with_no_token_a_command_names_its_option(site, gateway):
    assert "--token-file" in gateway.run("tools", identity=site.start().delegate()).stderr
