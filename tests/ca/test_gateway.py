"""What the runbook and the OpenSSL recipe promise, at a real gateway."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.ca.oracle import ASN1


@pytest.fixture
def ca(gateway, cli, monkeypatch):
    """Runs mtlsgw-ca in the gateway's folder, beside its CA."""
    monkeypatch.chdir(gateway.site)
    return cli


def start(gateway, trust):
    gateway.start(name="prod", trust=trust, backends={"b": gateway.backend(tags=["payments"])})


def reason_for(gateway, folder):
    return gateway.connect(Path(folder).resolve()).call("echo", text="hi").reason


def test_the_printed_trust_settings_serve_an_intermediate_until_it_is_revoked(gateway, ca):
    start(gateway, ca.json("init --dir team --name team --parent ca --no-passphrase")["trust"])
    ca.run("issue alice --tools echo --dir team")
    ca.run("issue bob --tools echo")
    assert reason_for(gateway, "alice") is None
    ca.run("revoke team")
    assert (reason_for(gateway, "alice"), reason_for(gateway, "bob")) == ("revoked", None)


def test_a_root_is_replaced_with_no_outage(gateway, ca):
    ca.run("issue alice --tools echo --out old-alice")
    start(gateway, ca.json("init --dir ca2 --replaces ca --no-passphrase")["trust"])
    ca.run("issue alice --tools echo --dir ca2")
    assert (reason_for(gateway, "old-alice"), reason_for(gateway, "alice")) == (None, None)
    ca.run("issue-server localhost 127.0.0.1 --dir ca2 --out server2")
    assert gateway.reload(
        tls={"cert": "server2/cert.pem", "key": "server2/key.pem"},
        trust={"ca": ["ca2/ca.pem"], "crl": ["ca2/crl.pem"]},
    )
    assert reason_for(gateway, "alice") is None


def test_the_openssl_recipe_word_for_word(gateway, ca):
    page = (ASN1.parent / "docs/how-to/ca.md").read_text("utf-8")
    issuing, revoking = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[-2:]
    Path("other").mkdir()
    shutil.copy(ASN1 / "openssl.cnf", "other")
    subprocess.run(["sh", "-ec", issuing], cwd="other", check=True)
    shutil.copy("ca/ca.pem", "other/alice")
    start(gateway, {"ca": ["other/ca.pem"], "crl": ["other/crl.pem"]})
    alice = gateway.connect(Path("other/alice").resolve())
    assert alice.request("tools/list").error is None
    subprocess.run(["sh", "-ec", revoking], cwd="other", check=True)
    assert alice.request("tools/list").reason == "revoked"


def test_publish_delivers_what_renew_and_revoke_leave(gateway, ca):
    ca.run("init --dir team --parent ca --no-passphrase")
    for line in ("admin --role admin", "alice --tools echo", "bob --tools echo"):
        ca.run(f"issue {line} --dir team")
    shutil.copy("team/crl.pem", "copy.pem")
    start(gateway, {"ca": ["team/ca.pem"], "crl": ["copy.pem", "ca/crl.pem"]})
    (renewed,) = ca.json("renew alice --dir team")["renewed"]
    publish = ca.json("revoke bob --dir team")["publish"]
    assert reason_for(gateway, "bob") is None
    assert gateway.run(*publish.split()[1:], identity="admin").returncode == 0
    assert reason_for(gateway, "bob") == "revoked"
    offered = gateway.connect(Path("alice").resolve()).http.get("/api/v1/renewal").json()
    assert offered["certificate"] == Path(renewed["path"]).read_text()
