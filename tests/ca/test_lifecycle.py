import shutil
from pathlib import Path

import pytest
from cryptography import x509

from pki.ca.folder import crl_number
from pki.ca.reasons import REASONS
from pki.durations import BACKDATE_SECONDS, DAY
from pki.extension import read_grant
from pki.grant import DEFAULT_OID

pytestmark = pytest.mark.usefixtures("pass_days")


def lifetime(certificate):
    span = certificate.not_valid_after_utc - certificate.not_valid_before_utc
    return span.total_seconds() - BACKDATE_SECONDS


def test_revoking_a_name_takes_all_that_it_holds(ca):
    for line in ("alice --out one", "alice --out two", "bob"):
        ca.run(f"issue {line} --tools a")
    assert "mtlsgw publish ca" in ca.run("revoke alice")
    assert ca.on_crl() == {ca.serial("one"), ca.serial("two")}
    assert "already revoked" in ca.run("revoke alice")
    assert "did you mean 'bob'?" in ca.refused("revoke bop")
    assert "either" in ca.refused("revoke")


def test_revoking_a_serial_takes_the_renewals_of_its_key(ca):
    ca.run("issue alice --tools a --out laptop")
    ca.run("issue alice --tools a --out desktop")
    ca.run("renew alice")
    ca.run(f"revoke --serial {ca.serial('laptop')[:16]}")
    assert ca.statuses() == ["revoked", "renewed", "revoked", "valid"]
    assert [each.public_key() for each in ca.renewals()] == [ca.certificate("desktop").public_key()]
    ca.run(f"revoke --serial {ca.serial('desktop')} --reason superseded")
    assert ca.statuses() == ["revoked", "revoked", "revoked", "valid"]


def test_a_serial_may_be_pasted_from_openssl(ca):
    ca.run("issue alice --tools a")
    ca.run(f"revoke --serial {ca.openssl('x509 -in alice/cert.pem -noout -serial')}")
    assert ca.on_crl() == {ca.serial("alice")}
    assert "not a serial" in ca.refused("revoke --serial alice")
    assert "8 digits" in ca.refused("revoke --serial 4")


@pytest.mark.parametrize("reason", REASONS)
def test_the_reason_reaches_the_crl(ca, reason):
    ca.run("issue alice --tools a")
    ca.run(f"revoke alice --reason {reason}")
    expected = (
        [] if reason == "unspecified" else [x509.CRLReason(x509.ReasonFlags(REASONS[reason]))]
    )
    assert [extension.value for extension in ca.crl()[0].extensions] == expected


def test_a_suspect_key_is_never_certified_again(ca):
    ca.run("request alice")
    ca.run("issue alice --tools a --csr alice/request.csr")
    ca.run("revoke alice")
    assert "other hands" in ca.refused("issue alice --tools a --csr alice/request.csr --reuse-name")


def test_every_signing_command_makes_a_newer_crl(ca):
    numbers = [crl_number(ca.crl())]
    for line in ("issue a --tools a", "issue-server gw", "renew a", "revoke a", "crl"):
        ca.run(line)
        numbers.append(crl_number(ca.crl()))
    assert numbers == sorted(set(numbers))
    assert (ca.crl().next_update_utc - ca.crl().last_update_utc).days == 180


def test_a_crl_lifetime_is_for_once_or_for_good(ca):
    days = []
    for options in ("--days 2", "", "--crl-days 30", ""):
        ca.run(f"crl {options}")
        days.append((ca.crl().next_update_utc - ca.crl().last_update_utc).days)
    assert days == [2, 180, 30, 30]


def test_an_entry_leaves_after_one_crl_beyond_its_expiry(ca, pass_days):
    ca.run("issue alice --tools a --days 1")
    ca.run("revoke alice")
    listed = []
    for days in (0.5, 1, 0, -1):  # The last: the clock was wrong, and is put right.
        pass_days(days)
        ca.run("crl")
        listed.append(len(ca.crl()))
    assert listed == [1, 1, 0, 1]


def test_a_renewal_keeps_grant_key_and_lifetime(ca):
    ca.run("issue alice --tools a --deny tag:b --attr c=d --valid-for 8h")
    assert "mtlsgw publish ca" in ca.run("renew alice")
    old, (new,) = ca.certificate("alice"), ca.renewals()
    assert (new.subject, new.public_key()) == (old.subject, old.public_key())
    assert read_grant(new, DEFAULT_OID) == read_grant(old, DEFAULT_OID)
    assert new.not_valid_before_utc > old.not_valid_before_utc
    assert lifetime(new) == lifetime(old) == 8 * 3600
    ca.run("renew alice --days 30 --out alice")
    assert ca.renewals() == [ca.certificate("alice")]
    assert lifetime(ca.certificate("alice")) == 30 * DAY


def test_renewing_what_is_due(ca, pass_days):
    for name, days in {"due": 90, "revoked": 90, "later": 200, "lapsed": 10}.items():
        ca.run(f"issue {name} --tools a --days {days}")
    ca.run("issue-server gw.example.com")
    ca.run("revoke revoked")
    pass_days(70)
    renewed = ca.json("renew --expiring 30d")["renewed"]
    assert [each["name"] for each in renewed] == ["due", "gw.example.com"]
    assert [each.subject.rfc4514_string() for each in ca.renewals()] == ["CN=due"]
    assert ca.json(f"inspect {renewed[1]['path']}")["hosts"] == ["gw.example.com"]
    assert ca.json("renew --expiring 30d")["renewed"] == []
    ca.run("renew lapsed")
    assert ca.statuses("lapsed") == ["expired", "valid"]


@pytest.mark.parametrize("days_before_revoking", [0, 100])
def test_the_revoked_are_never_renewed(ca, pass_days, days_before_revoking):
    ca.run("issue alice --tools a")
    ca.run("renew alice")
    pass_days(days_before_revoking)
    ca.run("revoke alice")
    assert "never renewed" in ca.refused("renew alice")
    assert "never renewed" in ca.refused("issue alice --tools a --same-key")
    assert ca.renewals() == []


def test_an_expired_older_key_is_not_renewed(ca, pass_days):
    ca.run("issue alice --tools a --out old")
    pass_days(100)
    ca.run("issue alice --tools a --out new")
    ca.run("renew alice")
    assert [each.public_key() for each in ca.renewals()] == [ca.certificate("new").public_key()]


def test_the_alarm_for_cron(ca, pass_days):
    def alarm():
        return [(each["name"], each["mend"]) for each in ca.json("list --expiring 30d")["expiring"]]

    ca.run("issue alice --tools a")
    assert ca.run("list --expiring 30d") == ""
    pass_days(61)
    assert ca.attempt("list --expiring 30d").exit_code == 1
    pass_days(30)
    assert alarm() == [("alice", "mtlsgw-ca renew alice")]
    assert "expired" in ca.run("list")
    ca.run("renew alice")
    assert alarm() == []
    ca.run("revoke alice")
    pass_days(151)
    assert alarm() == [("ca/crl.pem", "mtlsgw-ca crl")]
    pass_days(3400)
    assert ("root", "mtlsgw-ca init --dir NEW --replaces ca") in alarm()


def test_a_restored_ledger_learns_from_the_crl_beside_it(ca):
    ca.run("issue alice --tools a")
    shutil.copy("ca/ledger.sqlite", "backup")
    ca.run("issue bob --tools a")
    ca.run("revoke alice")
    ca.run("revoke bob")
    shutil.copy("backup", "ca/ledger.sqlite")
    ca.run("list")
    assert "never renewed" in ca.refused("renew alice")
    ca.run("crl")
    assert ca.on_crl() == {ca.serial("alice"), ca.serial("bob")}


def test_a_restored_folder_signs_newer_crls_and_can_catch_up(ca):
    shutil.copytree("ca", "backup")
    for line in ("issue alice --tools a", "issue bob --tools a", "revoke alice"):
        ca.run(line)
    assert ca.json("crl --dir backup --merge ca/crl.pem")["merged"] == 1
    assert crl_number(ca.crl("backup")) > crl_number(ca.crl())
    assert "--unlisted" in ca.refused(f"revoke --dir backup --serial {ca.serial('bob')}")
    ca.run(f"revoke --dir backup --serial {ca.serial('bob')} --unlisted")
    assert ca.on_crl("backup") == {ca.serial("alice"), ca.serial("bob")}
    ca.run("init --dir other --name root --no-passphrase")
    assert "not signed by" in ca.refused("crl --merge other/crl.pem")


@pytest.mark.parametrize("damage", ["older", "cut", "gone"])
def test_any_command_repairs_the_public_files(ca, damage):
    older = Path("ca/crl.pem").read_bytes()
    for line in ("issue a --tools a", "issue b --tools a", "revoke a", "renew b"):
        ca.run(line)
    Path("ca/crl.pem").unlink()
    shutil.rmtree("ca/renewed")
    if damage != "gone":
        Path("ca/crl.pem").write_bytes(older if damage == "older" else older[:100])
    ca.run("list")
    assert ca.on_crl() == {ca.serial("a")}
    assert len(ca.renewals()) == 1


def test_installing_a_renewal_leaves_the_holders_trust_alone(ca):
    ca.run("issue alice --tools a")
    ca.run("init --dir gateways --no-passphrase")
    shutil.copy("gateways/ca.pem", "alice")
    ca.run("renew alice --out alice")
    assert ca.renewals() == [ca.certificate("alice")]
    assert Path("alice/ca.pem").read_bytes() == Path("gateways/ca.pem").read_bytes()


def test_a_key_becomes_suspect_even_after_it_was_superseded(ca):
    ca.run("request alice")
    ca.run("issue alice --tools a,b --csr alice/request.csr")
    ca.run("issue alice --tools a --out new --replace")
    ca.run(f"revoke --serial {ca.serial('alice')} --reason key-compromise")
    assert "other hands" in ca.refused("issue alice --tools a --csr alice/request.csr")


def test_a_key_stays_suspect_under_the_next_root(ca):
    ca.run("request alice")
    ca.run("issue alice --tools a --csr alice/request.csr")
    ca.run("revoke alice --reason key-compromise")
    ca.run("issue alice --tools a --reuse-name --out new")
    ca.run("init --dir ca2 --replaces ca --no-passphrase")
    assert "other hands" in ca.refused("issue alice --tools a --csr alice/request.csr --dir ca2")


def test_a_certificate_whose_renewal_was_superseded_is_still_watched(ca):
    ca.run("issue alice --tools a --days 10")
    (mistake,) = ca.json("renew alice --days 900")["renewed"]
    ca.run(f"revoke --serial {mistake['serial']} --reason superseded")
    assert [each["name"] for each in ca.json("list --expiring 30d")["expiring"]] == ["alice"]
    ca.run("renew alice")
    assert ca.statuses() == ["renewed", "revoked", "valid"]
