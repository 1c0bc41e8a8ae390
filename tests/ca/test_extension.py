import base64
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pki.ca.grants import losses
from pki.errors import UserError
from pki.extension import MalformedGrant, decode, encode
from pki.grant import Access, Grant, Kind, Role, Selector, grant_as_json, grant_from_json
from pki.names import check_name
from tests.ca import oracle

VECTORS = json.loads((oracle.ASN1 / "vectors.json").read_text("utf-8"))
VALID = {vector["name"]: vector for vector in VECTORS["valid"]}
EVERY_FIELD = bytes.fromhex(VALID["every field"]["der"])

seeded = settings(derandomize=True, deadline=None, database=None)
words = st.text("abtag:_é字", min_size=1, max_size=40)
selectors = st.lists(st.builds(Selector, st.sampled_from(Kind), words), max_size=4).map(tuple)
grants = st.builds(
    Grant,
    allow=selectors,
    deny=selectors,
    access=st.none() | st.integers(0, 15).map(Access),
    attributes=st.dictionaries(st.sampled_from("abc"), words).map(lambda d: tuple(d.items())),
    gateways=st.lists(words, max_size=2).map(tuple),
    approves=selectors,
    roles=st.integers(0, 3).map(Role),
)


@pytest.mark.parametrize("name", VALID)
def test_valid_vector(name):
    grant, der = grant_from_json(VALID[name]["grant"]), bytes.fromhex(VALID[name]["der"])
    assert encode(grant) == oracle.encode(grant) == der
    assert decode(der) == grant


@pytest.mark.parametrize("vector", VECTORS["malformed"], ids=lambda vector: vector["name"])
def test_malformed_vector(vector):
    with pytest.raises(MalformedGrant):
        decode(bytes.fromhex(vector["der"]))


def test_openssl_writes_the_same_bytes(cli):
    recipe = oracle.ASN1 / "openssl.cnf"
    cli.openssl(f"asn1parse -genconf '{recipe}' -genstr SEQUENCE:grant -out grant.der")
    assert Path("grant.der").read_bytes() == EVERY_FIELD


def test_a_later_version_is_named_even_with_fields_that_we_cannot_parse():
    with pytest.raises(MalformedGrant, match="version 2"):
        decode(bytes.fromhex("30060201020101ff"))


def test_a_grant_too_large_for_a_handshake_is_refused():
    grant = Grant(allow=tuple(Selector(Kind.TOOL, f"tool_{n}") for n in range(4000)))
    with pytest.raises(UserError, match="limit is 32,768"):
        encode(grant)
    with pytest.raises(MalformedGrant, match="limit is 32,768"):
        decode(oracle.encode(grant))


@seeded
@given(grants)
def test_any_grant_survives_der_and_json(grant):
    assert encode(grant) == oracle.encode(grant)
    assert decode(encode(grant)) == grant == grant_from_json(grant_as_json(grant))
    assert losses(grant, grant) == []


@settings(seeded, max_examples=500)
@given(st.integers(0, len(EVERY_FIELD) - 1), st.binary(max_size=2))
def test_damage_is_refused_or_means_what_it_says(position, replacement):
    der = EVERY_FIELD[:position] + replacement + EVERY_FIELD[position + 1 :]
    try:
        grant = decode(der)
    except MalformedGrant:
        return
    assert encode(grant) == der


def test_the_command_prints_every_form(cli):
    options = (
        "--tools web_search --tools 'files/read_*' --tags storage --resources docs --prompts '*'"
        " --deny 'files/read_secrets, tag:payments' --access write,read --attr office=Zürich"
        " --gateway prod --approves tag:storage --role auditor"
    )
    assert cli.run(f"extension {options} --format hex").strip() == EVERY_FIELD.hex()
    everything = cli.run(f"extension {options}")
    assert base64.b64encode(EVERY_FIELD).decode() in everything
    assert f" = DER:{EVERY_FIELD.hex()}" in everything


@pytest.mark.parametrize("name", ["alice", "a@example.com", "Mary O'Neil", "José", "字", "x" * 64])
def test_good_names(name):
    assert check_name(name) is None


@pytest.mark.parametrize(
    "name",
    ["", "..", "a/b", "a\\b", "-rf", "~x", " a", "a\n", "a\u202e", "a\xa0b", "e\u0301", "é" * 33],
)
def test_bad_names(name):
    with pytest.raises(UserError):
        check_name(name)


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ({"allow": ["a", "b"]}, {"allow": ["b"]}, ["a"]),
        ({"allow": ["a", "tag:t", "f/x*"]}, {"allow": ["*/*"]}, []),
        ({"allow": ["resources:d"]}, {"allow": ["*/*"]}, ["resources:d"]),
        ({"allow": ["resources:d", "prompts:d"]}, {"allow": ["resources:*"]}, ["prompts:d"]),
        ({"allow": ["f/read_*", "g/read"]}, {"allow": ["f/r*"]}, ["g/read"]),
        ({"allow": ["f/*"]}, {"allow": ["f/r*"]}, ["f/*"]),
        ({"allow": ["f/ab"]}, {"allow": ["f/?*", "f/[a]*"]}, ["f/ab"]),
        ({"allow": ["a"]}, {"allow": ["f/*"]}, ["a"]),
        ({}, {"deny": ["a"]}, ["a (now denied)"]),
        ({"deny": ["f/*"]}, {"deny": ["f/a"]}, []),
        ({}, {"access": ["read"]}, ["access without a ceiling"]),
        ({"access": ["read", "write"]}, {"access": ["read"]}, ["write access"]),
        ({"access": ["read"]}, {}, []),
        ({}, {"gateways": ["p"]}, ["other gateways"]),
        ({"gateways": ["p", "q"]}, {"gateways": ["p"]}, ["gateway q"]),
        ({"roles": ["admin"], "approves": ["a"]}, {}, ["approving a", "role admin"]),
        ({"attributes": {"t": "1"}}, {"attributes": {"t": "2"}}, ["t=1"]),
    ],
)
def test_what_a_new_grant_takes_away(old, new, lost):
    assert losses(grant_from_json(old), grant_from_json(new)) == lost
