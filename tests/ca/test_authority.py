import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from pki.pem import read_certificates


def test_the_key_is_encrypted_with_600_000_rounds(cli):
    Path("secret").write_bytes("\ufeffopen sésame\r\n".encode())
    Path("wrong").write_text("open barley")
    assert "--no-passphrase" in cli.refused("init")
    assert not Path("ca").exists()
    cli.run("init --passphrase-file secret")
    structure = cli.openssl("asn1parse -in ca/ca-key.pem")
    assert int(re.search(r"INTEGER +:(\w+)", structure)[1], 16) >= 600_000
    cli.openssl("pkey -in ca/ca-key.pem -noout -passin 'pass:open sésame'")
    assert "--passphrase-file" in cli.refused("issue alice --tools a")
    assert "is wrong" in cli.refused("issue alice --tools a --passphrase-file wrong")
    cli.run("issue alice --tools a --passphrase-file secret")
    assert cli.statuses() == ["valid"]


def test_the_passphrase_is_asked_for_and_can_change(ca, terminal):
    ca.run("passphrase", answers="one\none\n")
    assert "is wrong" in ca.refused("crl", answers="two\n")
    ca.run("passphrase --no-passphrase", answers="one\n")
    ca.run("crl")
    assert os.stat("ca/ca-key.pem").st_mode & 0o777 == 0o600


def test_a_ca_may_move_into_a_folder_that_exists(cli):
    Path("notes.txt").write_text("mine")
    cli.run("init --dir . --no-passphrase")
    assert set(os.listdir()) == {"ca-key.pem", "ca.pem", "crl.pem", "ledger.sqlite", "notes.txt"}


def test_an_intermediate(ca):
    trust = ca.json("init --dir team --name team --parent ca --no-passphrase")["trust"]
    assert trust["crl"] == [str(Path(name, "crl.pem").resolve()) for name in ("team", "ca")]
    ca.run("issue alice --tools a --dir team")
    assert len(read_certificates(Path("alice/cert.pem"))) == 2
    verify = "verify -crl_check_all -CAfile team/ca.pem -CRLfile ca/crl.pem -CRLfile team/crl.pem"
    ca.openssl(f"{verify} alice/cert.pem")
    assert "replaced rather than renewed" in ca.refused("renew team")
    assert "all that it issued" in ca.run("revoke team --reason ca-compromise")
    assert "certificate revoked" in ca.openssl(f"{verify} alice/cert.pem", check=False)
    assert "revokes this CA" in ca.run("crl --dir team")


def test_an_intermediate_watches_its_parents_crl(ca, pass_days):
    ca.run("init --dir team --parent ca --no-passphrase")
    pass_days(160)
    ca.run("crl --dir team")
    (due,) = ca.json("list --dir team --expiring 30d")["expiring"]
    assert due["mend"] == f"mtlsgw-ca crl --dir {Path('ca').resolve()}"
    Path("ca").rename("in-the-safe")
    ca.run("issue alice --tools a --dir team")


def test_an_intermediate_needs_a_name_of_its_own(ca):
    ca.run("issue alice --tools a")
    for name in ("root", "alice"):
        assert "another --name" in ca.refused(
            f"init --dir t --parent ca --no-passphrase --name {name}"
        )
    assert sorted(os.listdir()) == ["alice", "ca"]


def test_an_oid_of_ones_own_is_inherited(cli):
    oid = "1.3.6.1.4.1.32473.1"
    assert "not an OID" in cli.refused("init --no-passphrase --oid mine")
    assert "standard" in cli.refused("init --no-passphrase --oid 2.5.29.19")
    cli.run(f"init --no-passphrase --oid {oid}")
    assert cli.json("init --dir sub --parent ca --no-passphrase")["trust"]["oid"] == oid
    cli.run("issue alice --tools a --dir sub")
    assert cli.json("inspect alice")["grant"]["allow"] == ["a"]
    assert "add --oid" in cli.run("inspect alice --dir nowhere")
    assert cli.json("extension --tools a")["oid"] == oid


def test_a_successor_trusts_the_old_root_and_remembers_names(ca):
    for line in ("issue-server gw", "issue alice --tools a", "issue bob --tools a", "revoke bob"):
        ca.run(line)
    assert len(ca.json("init --dir new --replaces ca --no-passphrase")["trust"]["ca"]) == 2
    ca.run("issue alice --tools a --dir new --out alice2")
    ca.openssl("verify -CAfile alice2/ca.pem server/cert.pem alice2/cert.pem")
    assert "--reuse-name" in ca.refused("issue bob --tools a --dir new --out bob2")
    assert "another CA still has alice in force" in ca.run("revoke alice")
    Path("new/previous-root.pem").unlink()
    ca.run("issue carol --tools a --dir new")
    assert len(read_certificates(Path("carol/ca.pem"))) == 1


def test_a_damaged_folder_is_explained(ca):
    ca.run("init --dir other --no-passphrase")
    os.replace("other/ca-key.pem", "ca/ca-key.pem")
    assert "is not the key of" in ca.refused("crl")
    assert "other/ca-key.pem" in ca.refused("crl --dir other")
    with closing(sqlite3.connect("ca/ledger.sqlite")) as ledger:
        ledger.execute("PRAGMA user_version = 2")
    assert "newer release" in ca.refused("list")
    Path("ca/ledger.sqlite").write_text("not a database, and long enough to be seen as none" * 9)
    assert "from a backup" in ca.refused("list")


@pytest.mark.parametrize(
    ("tool", "path", "kind"),
    [
        ("x509", "ca/ca.pem", "ca"),
        ("crl", "ca/crl.pem", "crl"),
        ("req", "a/request.csr", "request"),
    ],
)
def test_inspect_reads_pem_and_der(ca, tool, path, kind):
    ca.run("request a")
    ca.openssl(f"{tool} -in {path} -outform DER -out der")
    Path("windows").write_bytes(b"\xef\xbb\xbf" + Path(path).read_bytes().replace(b"\n", b"\r\n"))
    assert ca.json(f"inspect {path}") == ca.json("inspect der") == ca.json("inspect windows")
    assert re.search(f"Kind +{kind}", ca.run("inspect der"))


def test_inspect_shows_no_key_and_no_control_character(ca):
    assert "only PRIVATE KEY" in ca.refused("inspect ca/ca-key.pem")
    ca.openssl("req -x509 -newkey ed25519 -noenc -keyout k -out odd.pem -subj '/CN=a\x1b[2J'")
    assert r"a\x1b[2J" in ca.run("inspect odd.pem")


def test_help_imports_nothing_slow(monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # coverage.py imports sqlite3.
    command = [sys.executable, "-X", "importtime", "-m", "pki.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "issue-server" in result.stdout
    assert not re.search("cryptography|yaml|sqlite3", result.stderr)


def test_a_stray_space_in_a_passphrase_file_is_named(cli):
    Path("spaced").write_text("secret \n")  # As cmd.exe writes `echo secret > spaced`.
    Path("plain").write_text("secret\n")
    assert "space" in cli.refused("init --passphrase-file spaced")
    cli.run("init --passphrase-file plain")
    assert "ends with a space" in cli.refused("crl --passphrase-file spaced")


def test_list_says_that_the_ca_itself_is_revoked(ca):
    ca.run("init --dir team --name team --parent ca --no-passphrase")
    ca.run("revoke team")
    assert "revokes this CA" in ca.attempt("list --dir team").stderr


def test_the_successor_that_is_suggested_would_last_longer(cli):
    root = Path("ca").resolve()
    cli.run("init --no-passphrase --days 20")
    cli.run("init --dir brief --parent ca --no-passphrase --days 10")
    cli.run("init --dir capped --parent ca --no-passphrase")
    assert f"NEW --parent {root} --replaces brief`" in cli.run("issue a --tools a --dir brief")
    assert f"NEW --replaces {root}`" in cli.run("issue b --tools a --dir capped")
