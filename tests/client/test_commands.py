"""`tools`, `call` and `whoami` against a real gateway."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from mtlsgw.client.api import request
from mtlsgw.client.failures import Failure
from mtlsgw.client.session import open_session
from mtlsgw.client.target import Target
from pki.authority import Authority
from pki.ca.keys import key_as_pem
from pki.errors import UserError
from pki.identity_folder import load_private_key
from pki.pem import read_certificates
from tests.client.stdio_client import enrol, mtlsgw
from tests.support.gateway import eventually, grant


@pytest.fixture
def alice(running):
    return enrol(running, "alice", tools=["echo", "raw"])


def whoami(identity, url=None, **options):
    return request(Target.of(identity, url, **options), "GET", "/api/v1/whoami")


def failure_of(identity, url=None, **options):
    with pytest.raises(Failure) as caught:
        whoami(identity, url, **options)
    return caught.value


def test_tools_lists_what_is_granted(alice):
    assert mtlsgw("tools", "--identity", alice).stdout.split() == ["echo", "raw"]
    listed = json.loads(mtlsgw("tools", "--identity", alice, "--json").stdout)
    assert listed[0]["x-unknown"] == {"kept": True}


def test_call_prints_text_unchanged_and_mirrors_arguments(running, alice):
    arguments = json.dumps({"text": "é \x1b[31m", "region": " Zürich"})
    files = [f"--{name}={alice / name}.pem" for name in ("cert", "key", "ca")]
    done = mtlsgw(
        "call", "echo", "-", *files, f"--url={running.url}/mcp", input="\ufeff" + arguments
    )
    assert (done.returncode, done.stdout) == (0, "é \x1b[31m\n")


def test_call_names_a_refusal(alice):
    done = mtlsgw("call", "blob", "--identity", alice, "--json")
    assert done.returncode == 1
    assert "[tool_not_allowed]" in done.stderr
    assert json.loads(done.stdout)["error"]["data"]["reason"] == "tool_not_allowed"


def test_call_fails_with_the_tool_and_keeps_its_escapes_from_the_terminal(alice):
    result = json.dumps({"isError": True, "content": [{"type": "text", "text": "no\x1b]0;x\x07"}]})
    line = f'{{"jsonrpc": "2.0", "id": $ID, "result": {result}}}\n'
    done = mtlsgw("call", "raw", json.dumps({"instead": line}), "--identity", alice)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "Error: no\\x1b]0;x\\x07 [tool_error]\n"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["{text: hi}"], "not valid JSON"),
        (["[1]"], "not a JSON object"),
        (['{"a": 1, "a": 2}'], "'a' twice"),
        (['{"a": NaN}'], "no NaN"),
        (["--idempotency-key", ""], "is empty"),
    ],
)
def test_call_explains_bad_arguments(alice, arguments, error):
    done = mtlsgw("call", "echo", *arguments, "--identity", alice)
    assert done.returncode == 1
    assert error in done.stderr


def test_the_idempotency_key_travels_in_meta(fake_gateway):
    with ThreadPoolExecutor() as threads:
        options = "--idempotency-key=order-7", "--identity", fake_gateway.identity
        calling = threads.submit(mtlsgw, "call", "echo", *options)
        fake_gateway.next().answer({"tools": []})  # From the list it learns what must be signed.
        seen = fake_gateway.next()
        seen.answer({"content": [], "structuredContent": {"a": 1}})
    assert seen.json["params"]["_meta"]["mtlsgw/idempotencyKey"] == "order-7"
    assert json.loads(calling.result().stdout) == {"a": 1}


def test_whoami_shows_the_grant_and_warns_only_near_the_end(running, alice):
    done = mtlsgw("whoami", "--identity", alice)
    assert "echo, raw" in done.stdout
    assert done.stderr == ""

    done = mtlsgw("whoami", "--json", "--identity", enrol(running, "Mia Moe", 13 * 86400))
    assert json.loads(done.stdout)["name"] == "Mia Moe"
    assert "expires in 13 days" in done.stderr
    assert "mtlsgw-ca renew 'Mia Moe'" in done.stderr


async def test_a_session_learns_of_revocation(running):
    async with open_session(Target.of(enrol(running, "bob"))) as session:
        for text in "ab":
            assert (await session.call("echo", {"text": text}))["content"][0]["text"] == text
        running.ca.revoke("bob")
        with pytest.raises(Failure, match=r"\[revoked\]"):
            await session.call("echo", {})


def test_a_key_with_a_passphrase(alice, tmp_path):
    key, file = alice / "key.pem", tmp_path / "passphrase"
    key.write_bytes(key_as_pem(load_private_key(key), "open sesamé"))
    assert "--passphrase-file" in failure_of(alice).message
    file.write_text("wrong")
    assert "is wrong" in failure_of(alice, passphrase_file=file).message
    file.write_bytes("\ufeffopen sesamé\r\n".encode())
    assert whoami(alice, passphrase_file=file)["name"] == "alice"


def test_files_in_der_or_saved_on_windows(alice):
    for name in ("cert.pem", "key.pem", "ca.pem", "url"):
        text = (alice / name).read_text().strip() + "\n"
        (alice / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert whoami(alice)["name"] == "alice"

    for path in (alice / "cert.pem", alice / "ca.pem"):
        path.write_bytes(read_certificates(path)[0].public_bytes(Encoding.DER))
    key = load_private_key(alice / "key.pem")
    der = key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
    (alice / "key.pem").write_bytes(der)
    assert whoami(alice)["name"] == "alice"


def test_unusable_files_are_named(running, alice, tmp_path):
    other = enrol(running, "other")
    assert "not the certificate of the key" in failure_of(alice, key=other / "key.pem").message
    assert "gone: No such file" in failure_of(alice, key=tmp_path / "gone").message
    assert "holds no certificate" in failure_of(alice, ca=alice / "key.pem").message
    with pytest.raises(UserError, match="no identity folder"):
        whoami(tmp_path / "nobody")
    assert "--identity DIR" in mtlsgw("whoami").stderr


def test_each_failed_handshake_has_its_own_reason(running, alice, tmp_path):
    elsewhere = Authority.create(tmp_path / "ca", "Elsewhere")
    elsewhere.issue("eve", grant(["echo"]), eve := tmp_path / "eve")
    assert failure_of(eve, running.url).reason == "untrusted_gateway"
    foreign = failure_of(eve, running.url, ca=alice / "ca.pem")
    assert (foreign.reason, "Elsewhere" in foreign.message) == ("unknown_ca", True)

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        refused = failure_of(alice, f"127.0.0.1:{unused.getsockname()[1]}")
    assert (refused.reason, "connection refused" in refused.message) == ("unreachable", True)


def test_a_wrong_host_name(fake_gateway):
    wrong = failure_of(fake_gateway.identity, fake_gateway.url.replace("127.0.0.1", "localhost"))
    assert wrong.reason == "wrong_host_name"
    assert "issue-server localhost" in wrong.message


def test_a_server_without_http2_is_no_gateway(fake_gateway):
    fake_gateway.context.set_alpn_protocols(["http/1.1"])
    assert failure_of(fake_gateway.identity).reason == "not_a_gateway"


def test_an_expired_certificate_is_told_its_date(running):
    brief = enrol(running, "brief", 1)
    end = read_certificates(brief / "cert.pem")[0].not_valid_after_utc
    eventually(lambda: time.time() > end.timestamp() + 1)
    expired = failure_of(brief)
    assert expired.reason == "expired"
    assert f"expired on {end:%Y-%m-%d}" in expired.message
    assert "mtlsgw-ca renew brief" in expired.message
