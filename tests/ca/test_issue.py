import os
import time
import zipfile
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import pkcs12

from pki.durations import BACKDATE_SECONDS, DAY
from pki.identity_folder import load_private_key


def test_an_identity_folder(ca):
    before = int(time.time())
    ca.run("issue alice --tools a,b")
    certificate = ca.certificate("alice")
    issued_at = certificate.not_valid_before_utc.timestamp() + BACKDATE_SECONDS
    assert before <= issued_at <= time.time()
    assert certificate.not_valid_after_utc.timestamp() == issued_at + 90 * DAY
    assert certificate.public_key() == load_private_key(Path("alice/key.pem")).public_key()
    assert certificate.public_key().curve.name == "secp256r1"
    assert sorted(os.listdir("alice")) == ["ca.pem", "cert.pem", "key.pem"]
    assert {os.stat(key).st_mode & 0o777 for key in ("alice/key.pem", "ca/ca-key.pem")} == {0o600}
    assert ca.json("inspect alice")["grant"]["allow"] == ["a", "b"]


def test_a_leaf_never_outlasts_its_ca(cli):
    cli.run("init --no-passphrase --days 10")
    assert "cut short" in cli.run("issue alice --tools a")
    assert cli.json("inspect alice")["not_after"] == cli.json("inspect ca")["not_after"]


def test_an_expired_ca_issues_nothing(ca, pass_days):
    pass_days(3651)
    assert "has expired" in ca.refused("issue alice --tools a")


def test_no_key_is_overwritten(ca):
    ca.run("issue alice --tools a")
    ca.run("issue bob --tools a --zip")
    ca.run("request carol")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "already exists" in ca.refused("issue alice --tools a")
    assert "already exists" in ca.refused("issue bob --tools a --zip")
    assert "already exists" in ca.refused("issue-server gw.example.com --out alice")
    assert "already exists" in ca.refused("request alice")
    assert "already exists" in ca.refused("init --no-passphrase")
    assert "a CA's folder" in ca.refused("issue dave --tools a --out ca")
    assert "another key" in ca.refused("issue carol --tools a --csr carol/request.csr --out alice")
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_keys_are_written_where_there_are_no_hard_links(ca, monkeypatch):
    def link(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    ca.run("request alice")
    assert "already exists" in ca.refused("request alice")
    assert load_private_key(Path("alice/key.pem"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("alice", "allows nothing"),
        ("--tools a", "give a NAME"),
        ("../alice --tools a", "slash"),
        ("alice --tools 'read_*'", "*/read_*"),
        ("alice --tools a --deny ''", "empty"),
        ("alice --tools a --access ''", "empty"),
        ("alice --tools a --deny 'b c'", "commas"),
        ("alice --tools a --deny tags:b", "tag:NAME"),
        ("alice --tools a --access reed", "choose from read"),
        ("alice --role root", "choose from auditor"),
        ("alice --tools a --attr tenant", "tenant=acme"),
        ("alice --tools a --attr name=bob", "own name"),
        ("alice --tools a --attr t=1 --attr t=2", "twice"),
        ("alice --tools a --days 0", "out of range"),
        ("alice --tools a --days 999999999", "out of range"),
        ("alice --tools a --days -1", "whole number"),
        ("alice --tools a --valid-for 8", "unit"),
        ("alice --tools a --valid-for 8h --days 1", "one of them"),
        ("alice --tools a --url http://gw", "https://"),
        ("alice --tools a --url https://gw:port", "https://"),
        ("alice --tools a --out ca/ca.pem/x", "not a folder"),
        ("alice --tools a --dir nowhere", "mtlsgw-ca init"),
    ],
)
def test_bad_options_issue_nothing(ca, options, cause):
    assert cause in ca.refused(f"issue {options}")
    assert ca.statuses() == []


def test_attributes_take_commas_and_may_hold_them(ca):
    attributes = ca.json("issue alice --tools a --attr 'a=1, b=x,y'")["grant"]["attributes"]
    assert attributes == {"a": "1", "b": "x,y"}


def test_one_name_has_one_spelling_and_one_kind(ca):
    ca.run("issue alice --tools a")
    assert "knows 'Alice' as 'alice'" in ca.refused("issue Alice --tools a --out other")
    assert "kind identity" in ca.refused("issue-server alice")


def test_a_zip_is_the_only_copy(ca):
    ca.run("issue alice --tools a --url https://gw.example.com:8443 --zip")
    with zipfile.ZipFile("alice.zip") as archive:
        assert sorted(archive.namelist()) == ["ca.pem", "cert.pem", "key.pem", "url"]
        assert archive.read("url") == b"https://gw.example.com:8443\n"
        assert archive.getinfo("key.pem").external_attr >> 16 & 0o777 == 0o600
    assert sorted(os.listdir()) == ["alice.zip", "ca"]
    assert os.stat("alice.zip").st_mode & 0o777 == 0o600
    assert ca.json("inspect alice.zip")["status"] == "valid"


def test_a_p12_opens_with_the_printed_password(ca):
    password = ca.json("issue alice --tools a --p12")["p12_password"]
    bundle = pkcs12.load_pkcs12(Path("alice/identity.p12").read_bytes(), password.encode())
    assert bundle.cert.certificate == ca.certificate("alice")
    assert "PRIVATE KEY" in ca.openssl(
        f"pkcs12 -in alice/identity.p12 -noenc -passin pass:{password}"
    )


def test_a_requested_key_stays_with_its_holder(ca):
    Path("secret").write_text("open sesame\n")
    ca.run("request alice --passphrase-file secret")
    ca.run("issue alice --csr alice/request.csr --tools a --out reply")
    assert sorted(os.listdir("reply")) == ["ca.pem", "cert.pem"]
    key = load_private_key(Path("alice/key.pem"), "open sesame")
    assert ca.certificate("reply").public_key() == key.public_key()
    assert "belongs to alice" in ca.refused("issue bob --csr alice/request.csr --tools a")
    assert "drop --p12" in ca.refused("issue alice --csr alice/request.csr --tools a --p12")


@pytest.mark.parametrize("key", ["rsa:2048", "ed25519", "ec -pkeyopt ec_paramgen_curve:P-384"])
@pytest.mark.parametrize("form", ["-outform DER", "-text -newhdr"])
def test_only_the_key_is_taken_from_an_openssl_request(ca, key, form):
    claims = "-subj /CN=root -addext basicConstraints=CA:TRUE -addext subjectAltName=DNS:a.example"
    ca.openssl(f"req -new -newkey {key} -noenc -keyout key.pem -out r.csr {form} {claims}")
    ca.run("issue alice --csr r.csr --tools a")
    certificate = ca.certificate("alice")
    assert certificate.public_key() == load_private_key(Path("key.pem")).public_key()
    assert certificate.subject.rfc4514_string() == "CN=alice"
    assert not certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    assert ca.json("inspect alice")["hosts"] == []


def test_weak_altered_and_wrong_requests_are_refused(ca):
    ca.openssl("req -new -newkey rsa:1024 -noenc -keyout key.pem -out weak.csr -subj /CN=a")
    assert "too weak" in ca.refused("issue alice --csr weak.csr --tools a")
    ca.run("request alice")
    ca.openssl("req -in alice/request.csr -outform DER -out r.der")
    Path("r.der").write_bytes(Path("r.der").read_bytes().replace(b"alice", b"alicE"))
    assert "signature" in ca.refused("issue alice --csr r.der --tools a")
    assert "not a certificate request" in ca.refused("issue alice --csr ca/ca.pem --tools a")


def test_a_narrower_grant_needs_a_decision(ca):
    ca.run("issue alice --tools a,b")
    ca.run("issue alice --tools a,b,c --out wider")
    assert "does not: b, c. Add --replace" in ca.refused("issue alice --tools a --out narrow")
    wide = {ca.serial("alice"), ca.serial("wider")}
    assert set(ca.json("issue alice --tools a --out kept --keep")["wider_in_force"]) == wide
    assert ca.on_crl() == set()
    assert "mtlsgw publish ca" in ca.run("issue alice --tools a --out narrow --replace")
    assert ca.on_crl() == wide
    ca.run("issue alice --tools a --out again")  # Being replaced is not being revoked as a person.


def test_a_revoked_name_needs_a_decision_once(ca):
    ca.run("issue alice --tools a")
    ca.run("revoke alice")
    assert "--reuse-name" in ca.refused("issue alice --tools a --out second")
    ca.run("issue alice --tools a --out second --reuse-name")
    ca.run("issue alice --tools a --out third")


def test_a_terminal_is_asked(ca, terminal):
    ca.run("issue alice --tools a,b")
    ca.run("issue alice --tools a --out second", answers="replace\n")
    ca.run("revoke alice")
    assert "same person?" in ca.refused("issue alice --tools a --out third", answers="\n")
    ca.run("issue alice --tools a --out third", answers="y\n")
    assert ca.statuses() == ["revoked", "revoked", "valid"]


def test_a_grant_changes_without_a_new_key(ca, pass_days):
    ca.run("issue alice --tools a --out elsewhere")
    assert "mtlsgw publish ca" in ca.run("issue alice --tools a,b --same-key")
    (renewal,) = ca.renewals()
    assert renewal.public_key() == ca.certificate("elsewhere").public_key()
    assert not Path("alice").exists()
    ca.run("issue alice --tools b --same-key --replace --out elsewhere")
    assert ca.json("inspect elsewhere")["grant"]["allow"] == ["b"]
    assert ca.statuses() == ["revoked", "revoked", "valid"]


def test_a_server_has_each_name_in_its_right_form(ca):
    ca.run("issue-server GW.example.com.,10.0.0.1 [::1] '*.example.com' gw.example.com")
    hosts = ["gw.example.com", "10.0.0.1", "::1", "*.example.com"]
    assert ca.json("inspect server/cert.pem")["hosts"] == hosts


@pytest.mark.parametrize("host", ["gw:8443", "https://gw", "0.0.0.0", "10.0.0.256", "bü.de", ","])
def test_a_bad_host_is_refused(ca, host):
    ca.refused(f"issue-server {host}")
    assert ca.statuses() == []


def test_a_folder_without_a_key_keeps_anothers_certificate(ca):
    ca.run("request alice")
    ca.run("issue alice --tools a --csr alice/request.csr --out reply")
    assert "holds alice's certificate" in ca.refused("issue bob --tools a --out reply")


def test_other_keys_in_force_are_named(ca):
    ca.run("issue alice --tools a")
    said = ca.run("issue alice --tools a --out second --replace")
    assert f"for another key: serial {ca.serial('alice')}" in said


@pytest.mark.parametrize("deny", ["'tag:b'", "[b,c]", "\u201cb\u201d", "b\u00a0c", "tag=b"])
def test_a_deny_that_could_refuse_nothing_is_refused(ca, deny):
    assert "looks like a typo" in ca.refused(f'issue alice --tools a --deny "{deny}"')
