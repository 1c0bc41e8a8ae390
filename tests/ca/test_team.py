import os
from pathlib import Path

import pytest

from pki.ca.delivery import Delivery
from pki.ca.team import read_team

pytestmark = pytest.mark.usefixtures("pass_days")

TEAM = """\
url: https://gw.example.com
groups:
  staff: &staff {tools: [a, b], deny: tag:payments}
people:
  alice: {<<: *staff, role: admin}
  bob:
    tools: a, c
    attr: {desk: 0123, contractor: no}
    valid-for: 8h
"""


def write(text):
    Path("people.yaml").write_text(text)


def actions(ca, options=""):
    plan = ca.json(f"issue --from people.yaml {options}")["plan"]
    return {step["name"]: step["action"] for step in plan}


def test_the_plan_comes_first_and_a_second_run_does_nothing(ca):
    write(TEAM)
    assert actions(ca, "--dry-run") == {"alice": "issue", "bob": "issue"}
    assert "tools a, b; denied tag:payments" in ca.run("issue --from people.yaml --dry-run")
    assert "--yes" in ca.refused("issue --from people.yaml")
    assert ca.statuses() == []
    ca.run("issue --from people.yaml --yes")
    assert ca.json("inspect alice")["grant"]["deny"] == ["tag:payments"]
    assert ca.json("inspect bob")["grant"]["attributes"] == {"desk": "0123", "contractor": "no"}
    assert Path("bob/url").read_text() == "https://gw.example.com\n"
    assert actions(ca) == {"alice": "unchanged", "bob": "unchanged"}
    assert ca.statuses() == ["valid", "valid"]


def test_no_group_loses_its_deny_to_another(ca):
    groups = "groups: [&a {tools: a, deny: b}, &b {deny: c}]\n"
    write(groups + "people: {alice: {<<: [*a, *b]}}")
    refusal = ca.refused("issue --from people.yaml --yes")
    assert "line 2: << brings in 'deny' from both" in refusal
    assert "write 'deny' next to the <<" in refusal
    write(groups + "people: {alice: {<<: [*a, *b], deny: [b, c]}}")
    ca.run("issue --from people.yaml --yes")
    assert ca.json("inspect alice")["grant"]["deny"] == ["b", "c"]


@pytest.mark.parametrize(
    "saved",
    [TEAM.replace("\n", "\r\n").encode(), TEAM.encode("utf-8-sig"), TEAM.encode("utf-16")],
    ids=["crlf", "bom", "utf-16"],
)
def test_how_the_file_was_saved_changes_nothing(cli, saved):
    write(TEAM)
    Path("saved.yaml").write_bytes(saved)
    assert read_team(Path("saved.yaml")) == read_team(Path("people.yaml"))


def test_a_file_in_another_encoding_is_named(ca):
    Path("people.yaml").write_bytes("people:\n  zoë: {tools: a}\n".encode("cp1252"))
    assert "line 2: this is not UTF-8" in ca.refused("issue --from people.yaml --yes")


def test_a_large_team_may_share_one_group(cli):
    """Its aliases add more text than those of a gateway's configuration may."""
    people = "".join(f"  user{n}: {{<<: *all}}\n" for n in range(600))
    write(f"groups: [&all {{tools: {'a' * 2000}}}]\npeople:\n{people}")
    assert len(read_team(Path("people.yaml"))) == 600


def test_an_attributes_value_never_becomes_another_attribute(ca):
    write('people: {alice: {tools: a, attr: {unit: "sales, tenant=other"}}}')
    ca.run("issue --from people.yaml --yes")
    assert ca.json("inspect alice")["grant"]["attributes"] == {"unit": "sales, tenant=other"}


def test_a_terminal_confirms(ca, terminal):
    write(TEAM)
    ca.refused("issue --from people.yaml --zip --out new", answers="n\n")
    ca.run("issue --from people.yaml --zip --out new", answers="y\n")
    assert sorted(os.listdir("new")) == ["alice.zip", "bob.zip"]


def test_a_changed_grant_keeps_the_key(ca):
    write("people: {alice: {tools: [a, b]}, bob: {tools: a}}")
    ca.run("issue --from people.yaml --yes")
    key, wide = Path("alice/key.pem").read_bytes(), ca.serial("alice")
    write("people: {alice: {tools: a}, bob: {tools: [a, b]}}")
    assert "held by alice. Add --replace" in ca.refused("issue --from people.yaml --yes")
    assert actions(ca, "--yes --keep") == {"alice": "change", "bob": "change"}
    assert (len(ca.renewals()), ca.on_crl()) == (2, set())
    assert "is to lose b, once --replace" in ca.run("issue --from people.yaml")
    ca.run("issue --from people.yaml --yes --replace")
    assert ca.on_crl() == {wide}
    assert ca.json("inspect alice")["grant"]["allow"] == ["a"]
    assert Path("alice/key.pem").read_bytes() == key


def test_nobody_comes_back_or_goes_by_accident(ca, pass_days):
    write(TEAM)
    for line in ("issue --from people.yaml --yes", "issue carol --tools a", "revoke alice"):
        ca.run(line)
    pass_days(1)
    assert actions(ca, "--yes") == {"alice": "skip", "bob": "skip", "carol": "skip"}
    assert ca.statuses() == ["revoked", "expired", "valid"]
    assert actions(ca, "--yes --reuse-name --out again")["alice"] == "issue"


def test_requests_are_found_beside_the_file(ca):
    ca.run("request alice --out team/inbox")
    Path("team/people.yaml").write_text("people: {alice: {tools: a, csr: inbox/request.csr}}")
    ca.run("issue --from team/people.yaml --yes")
    assert sorted(os.listdir("alice")) == ["ca.pem", "cert.pem"]
    assert "Nothing was changed" in ca.run("issue --from team/people.yaml")


def test_one_error_stops_everything(ca):
    write(TEAM)
    ca.run("request bob")
    assert "bob/key.pem already exists" in ca.refused("issue --from people.yaml --yes")
    assert ca.statuses() == []


def test_a_run_that_died_is_finished_by_the_next(ca, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    write(TEAM)
    with monkeypatch.context() as patch:
        patch.setattr(Delivery, "write", full_disk)
        assert "No space" in ca.refused("issue --from people.yaml --yes")
    assert actions(ca, "--yes") == {"alice": "issue", "bob": "issue"}
    assert Path("bob/key.pem").exists()
    assert actions(ca) == {"alice": "unchanged", "bob": "unchanged"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("people: [", "not valid YAML"),
        ("people:\n  a: {tools: [*/*]}", "line 2: this is not valid YAML"),
        ("people:\n  a: {tools: [*/*]}", "put quotes around a value that starts with *"),
        ("people: \0", "remove the control character U+0000"),
        ("people:\n  a: {tools: a, attr: {delegate: yes}}", "write delegate=true"),
        ("alice: {tools: a}", "unknown key 'alice'"),
        ("people: [alice]", "expected `key: value`"),
        ("people:\n  a: {tools: a}\n  a: {tools: b}", "line 3: 'a' is already set on line 2"),
        ("people:\n  a: {tools: a}\n  A: {tools: b}", "too like 'a'"),
        ("people:\n  a:\n    tools: a\n    denny: b", "line 4: unknown key 'denny'; did you mean"),
        ("people:\n  a:\n    tools: a\n    deny:", "deny is given but empty"),
        ("people:\n  a: {tools: a, access: []}", "all or none"),
        ("people:\n  a: {tools: a, deny: [tag: b]}", "tag:NAME"),
        ("people:\n  a: {tools: a, days: soon}", "line 2: 'a': days must be"),
        ("people:\n  a: &a {<<: *a}", "no finished &a"),
        ("people:\n  a: {tools: a, deny: null}", "deny is given but empty"),
        ("people:\n  a: {tools: a, gateway: }", "all or none"),
        ("people:\n  a: {tools: a}\n  ' a': {tools: b}", "too like 'a'"),
        ("groups: [&g {denny: b}]\npeople:\n  a: {<<: *g, tools: a}", "line 1: unknown key"),
    ],
)
def test_mistakes_are_named(ca, text, cause):
    write(text)
    assert cause in ca.refused("issue --from people.yaml --yes")
