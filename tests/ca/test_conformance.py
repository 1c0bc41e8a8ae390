"""Every kind of certificate and CRL that we issue, before others' checkers."""

import subprocess
from pathlib import Path

import pytest

from pki.ca.reasons import REASONS

PKILINT = Path(__file__).parents[2] / ".tools/pkilint/bin"
EVERY_OPTION = (
    "--tools a,f/* --tags t --resources d --prompts d --deny b --access read --attr k=v"
    " --gateway g --approves a --role admin"
)


@pytest.fixture
def issued(ca):
    """The file of each certificate, with its issuer's file and its purpose."""
    ca.run("init --dir sub --parent ca --no-passphrase")
    ca.run("init --dir century --no-passphrase --days 36500")
    ca.openssl("req -new -newkey rsa:2048 -noenc -keyout rsa.key -out rsa.csr -subj /CN=x")
    ca.openssl("req -new -newkey ed25519 -noenc -keyout ed.key -out ed.csr -subj /CN=x")
    orders = {
        "sslclient": [
            f"issue alice {EVERY_OPTION}",
            "issue 'José Ñ@example.com' --tools a --valid-for 8h",
            "issue rsa --tools a --csr rsa.csr",
            "issue ed --tools a --csr ed.csr",
        ],
        "sslserver": [
            "issue-server gateway.example.com 192.0.2.1 2001:db8::1",
            "issue-server 192.0.2.2 --out by-address",
            f"issue-server {'a' * 60}.example.com --out long",
        ],
    }
    found = [(f"{name}/ca.pem", f"{name}/ca.pem", "any") for name in ("ca", "century")]
    found.append(("sub/ca.pem", "ca/ca.pem", "any"))
    for purpose, lines in orders.items():
        paths = [ca.json(f"{line} --dir sub")["path"] for line in lines]
        found += [(f"{path}/cert.pem", "sub/ca.pem", purpose) for path in paths]
    found.append((ca.json("issue bob --tools a")["path"] + "/cert.pem", "ca/ca.pem", "sslclient"))
    for each in ca.json("renew alice gateway.example.com --dir sub")["renewed"]:
        found.append((each["path"], "sub/ca.pem", "any"))
    for reason in REASONS:
        ca.run(f"issue {reason} --tools a --dir sub")
        ca.run(f"revoke {reason} --reason {reason} --dir sub")
    ca.run("init --dir lost --name lost --parent ca --no-passphrase")
    ca.run("revoke lost --reason ca-compromise")
    return found


def test_openssl_accepts_them_strictly(ca, issued):
    crls = "-CRLfile ca/crl.pem -CRLfile sub/crl.pem -CRLfile century/crl.pem"
    verify = f"verify -x509_strict -crl_check_all -auth_level 2 {crls}"
    for path, issuer, purpose in issued:
        assert ": OK" in ca.openssl(f"{verify} -CAfile {issuer} -purpose {purpose} '{path}'")
    revoked = ca.openssl(f"{verify} -CAfile sub/ca.pem key-compromise/cert.pem", check=False)
    assert "certificate revoked" in revoked


@pytest.mark.outside
@pytest.mark.timeout(600)
def test_pkilint_finds_nothing(ca, issued, monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS")  # pkilint itself uses the deprecated DSA interface.

    def findings(tool, *arguments):
        command = [PKILINT / tool, "lint", "--severity", "WARNING", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return result.returncode, result.stdout.strip()

    results = {}
    for path, issuer, _ in issued:
        ca.openssl(f"x509 -in '{path}' -out first.pem")
        ca.openssl(f"x509 -in {issuer} -out issuer.pem")
        results[path] = findings("lint_pkix_cert", "first.pem")
        chain = findings("lint_pkix_signer_signee_cert_chain", "issuer.pem", "first.pem")
        results[f"{path} under {issuer}"] = chain
    for path in ("ca/crl.pem", "sub/crl.pem", "century/crl.pem"):
        results[path] = findings("lint_crl", "--type", "CRL", "--profile", "PKIX", path)
    assert {path: result for path, result in results.items() if result != (0, "")} == {}
    ca.run("issue-server localhost --out control")  # Not a real host name, so it must be flagged.
    assert "invalid_domain_name" in findings("lint_pkix_cert", "control/cert.pem")[1]
