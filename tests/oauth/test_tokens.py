"""Which tokens are believed, and whom they name."""

import base64
import json
import os
import ssl
import sys
import time
import warnings
from contextlib import closing

import msgspec
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from joserfc import jwk

from mtlsgw.identity import jwks as issuers
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.download import client_for
from mtlsgw.identity.oauth import Tokens, read_person
from mtlsgw.identity.resource import UnknownKey
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.oauth import OAuth, Scope
from mtlsgw.settings.units import Address
from pki.authority import Authority
from pki.grant import Grant, Kind, Role, Selector
from tests.oauth.issuer import MockIssuer, new_key

URL = "https://gateway.test/mcp"


def trusting(issuer, **options):
    place = {"listen": Address("127.0.0.1", 0), "resource": URL}
    scopes = {"all": Scope(tools=("*/*",))}
    return Tokens(OAuth(issuer=issuer.url, scopes=scopes, **place, **options), None)


def fetched(issuer, **options):
    tokens = trusting(issuer, **options)
    trio.run(tokens.issuer.refresh)
    return tokens


def identify(tokens, token, later=0):
    return tokens.identify(f"Bearer {token}".encode(), None, time.time() + later)


def refusal(tokens, token, later=0):
    with pytest.raises(Refused) as caught:
        identify(tokens, token, later)
    return caught.value


def segment(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


@pytest.fixture(scope="module")
def known():
    with closing(MockIssuer()) as issuer:
        yield issuer, fetched(issuer)


@pytest.mark.parametrize(
    ("defect", "words"),
    [
        ({"aud": "https://other.test/mcp"}, "audience"),
        ({"aud": "https://gateway.test"}, "audience"),
        ({"aud": "https://gateway.test/MCP"}, "audience"),
        ({"aud": f"other {URL}"}, "audience"),
        ({"aud": []}, "audience"),
        ({"aud": None}, "audience"),
        ({"iss": "https://other.test"}, "issuer"),
        ({"iss": None}, "issuer"),
        ({"lifetime": -1}, "expired"),
        ({"exp": None}, "no expiry"),
        ({"exp": "99999999999"}, "malformed"),
        ({"exp": True}, "malformed"),
        ({"exp": 1e300}, "malformed"),
        ({"nbf": time.time() + 86400}, "not valid before"),
        ({"iat": time.time() + 86400}, "not valid before"),
        ({"sub": None}, "names nobody"),
        ({"sub": "alice\nbob"}, "names nobody"),
        ({"sub": "a" * 256}, "names nobody"),
        ({"cnf": {"x5t#S256": "AAAA"}}, "bound"),
        ({"cnf": {"jkt": "AAAA"}}, "bound"),
        ({"header": {"typ": "logout+jwt"}}, "not that of an access token"),
        ({"key": new_key()}, "key is not one of"),
        ({"key": new_key(), "header": {"kid": None}}, "signature"),
        ({"padding": "x" * 20_000}, "bytes long"),
    ],
)
def test_one_defect_is_enough(known, defect, words):
    issuer, tokens = known
    refused = refusal(tokens, issuer.sign(**{"aud": URL} | defect))
    assert refused.reason is Reason.INVALID_TOKEN and words in refused.message


@pytest.mark.parametrize(
    "variant",
    [
        {"aud": ["https://other.test", URL]},
        {"aud": "HTTPS://Gateway.Test:443/mcp/"},
        {"header": {"typ": "JWT", "nonce": "x" * 2000}},
        {"header": {"typ": "application/at+jwt"}},
        {"header": {"typ": None, "kid": None}},
        {"scope": None, "scp": ["openid", "all"]},
        {"scope": None, "scp": "openid all"},
    ],
)
def test_tokens_as_issuers_write_them(known, variant):
    issuer, tokens = known
    assert identify(tokens, issuer.sign(**{"aud": URL} | variant)).token.scopes == {"all"}


def test_only_the_issuers_own_signature_counts(known):
    issuer, tokens = known
    head, body, signature = issuer.sign(URL).split(".")
    other = issuer.sign(URL, "root").split(".")[1]
    assert "signature" in refusal(tokens, f"{head}.{other}.{signature}").message
    assert "algorithm" in refusal(tokens, f"{segment({'alg': 'none'})}.{body}.").message
    shared = jwk.OctKey.import_key(json.dumps(issuer.documents["/keys"]))
    hmac = issuer.sign(URL, key=shared, header={"alg": "HS256", "kid": issuer.keys[0].kid})
    assert "algorithm" in refusal(tokens, hmac).message
    own = new_key()
    brought = {"jwk": own.as_dict(private=False), "kid": issuer.keys[0].kid}
    assert "signature" in refusal(tokens, issuer.sign(URL, key=own, header=brought)).message


@pytest.mark.filterwarnings("ignore:EdDSA")
def test_each_family_of_algorithm_unless_it_is_left_out(issuer):
    rsa, edwards = new_key("RSA", 2048), new_key("OKP", "Ed25519")
    keys = {"RS256": rsa, "PS512": rsa, "EdDSA": edwards, "Ed25519": edwards}
    issuer.publish(rsa, edwards, keys.setdefault("ES384", new_key("EC", "P-384")))
    tokens, narrow = fetched(issuer), fetched(issuer, algorithms=("ES256",))
    for algorithm, key in keys.items():
        token = issuer.sign(URL, key=key, header={"alg": algorithm})
        assert identify(tokens, token).name == "token/alice"
        assert "algorithm" in refusal(narrow, token).message


def test_unfit_keys_are_passed_over(issuer):
    good, leaked, for_encryption = issuer.keys[0], new_key(), new_key()
    with warnings.catch_warnings(action="ignore"):
        weak = new_key("RSA", 1024)
    issuer.publish(good, weak)
    odd = [None, "x", {}, {"kty": "RSA"}, {"kty": "EC", "crv": "?", "x": 1, "y": 2}]
    odd += [leaked.as_dict(private=True), for_encryption.as_dict(private=False, use="enc")]
    issuer.documents["/keys"]["keys"] += odd
    tokens = fetched(issuer)
    assert identify(tokens, issuer.sign(URL))
    for key, algorithm in ((weak, "RS256"), (leaked, "ES256"), (for_encryption, "ES256")):
        assert refusal(tokens, issuer.sign(URL, key=key, header={"alg": algorithm}))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
HEADERS = st.dictionaries(st.sampled_from(["alg", "typ", "kid", "crit", "b64", "jwk"]), JSON)
CLAIMS = ["aud", "exp", "nbf", "iat", "auth_time", "cnf", "scope", "scp", "client_id", "groups"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(HEADERS | JSON, st.binary(max_size=20))
def test_any_malformed_token_is_refused_in_words(known, header, junk):
    issuer, tokens = known
    header = {"alg": "ES256"} | header if isinstance(header, dict) else header
    body = issuer.sign(URL).split(".")[1]
    for token in (f"{segment(header)}.{body}.AAAA".encode(), junk, b"e30.e30." + junk):
        with pytest.raises(Refused) as caught:
            tokens.identify(b"Bearer " + token, None, time.time())
        assert tokens.alone.challenge(caught.value).decode().isprintable()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.dictionaries(st.sampled_from([*CLAIMS, "sub", "roles"]), JSON, max_size=2))
def test_no_claim_gives_a_role_or_a_certificates_name(known, claims):
    issuer, tokens = known
    try:
        caller = identify(tokens, issuer.sign(**{"aud": URL} | claims))
    except Refused as refused:
        assert refused.reason is Reason.INVALID_TOKEN
    else:
        assert caller.name.count("/") == 1 and {source for source, _ in caller.values} == {"token"}
        assert not any(map(caller.has_role, Role)) and not caller.grants[0].approves


def test_a_seen_token_still_expires(known):
    issuer, tokens = known
    token = issuer.sign(URL)
    caller = identify(tokens, token)
    assert identify(tokens, token) is caller
    assert "expired" in refusal(tokens, token, later=601).message


def test_the_key_follows_issuer_subject_and_listed_claims_alone(issuer):
    tokens = fetched(issuer, claims=("org",), name_claim="email")

    def key(**claims):
        return identify(tokens, issuer.sign(URL, **{"org": "a", "email": "a@x"} | claims)).key

    assert key() == key(email="new@x", scope="other", client_id="other", lifetime=5)
    assert len({key(), key(sub="bob"), key(org="b"), key(org=None)}) == 4


def test_the_person_is_named_by_the_claim(issuer):
    tokens = fetched(issuer, name_claim="email")
    assert "al@x" in identify(tokens, issuer.sign(URL, "u1", email="Al@x")).names
    assert identify(tokens, issuer.sign(URL, "app")).token.person == "app"  # It acts for itself.
    assert identify(tokens, issuer.sign(URL, "u1", email="al@x", email_verified="True"))
    unverified = [{"email": "al@x", "email_verified": no} for no in (False, "false", "False", 0)]
    for claims in ({}, *unverified, {"email": ["al@x"]}):
        assert "its email is" in refusal(tokens, issuer.sign(URL, "u1", **claims)).message


@pytest.mark.parametrize(
    "place",
    [
        "/.well-known/oauth-authorization-server/tenant",
        "/.well-known/openid-configuration/tenant",
        "/tenant/.well-known/openid-configuration",
    ],
)
def test_discovery_looks_in_each_place(place):
    with closing(MockIssuer("/tenant/", place)) as issuer:
        assert identify(fetched(issuer), issuer.sign(URL))


@pytest.mark.parametrize(
    ("metadata", "keys", "words"),
    [
        ({"issuer": "https://other.test"}, None, "names the issuer 'https://other.test'"),
        ({"jwks_uri": None}, None, "no https:// jwks_uri"),
        ({}, {"keys": "x" * 2**21}, "over 1 MiB"),
        ({}, {"keys": [{}] * 257}, "up to 256 keys"),
        ({}, [], "Expected `object`"),
    ],
)
def test_an_issuer_at_fault_is_named(issuer, metadata, keys, words):
    issuer.metadata.update(metadata)
    issuer.documents |= {} if keys is None else {"/keys": keys}
    refused = refusal(fetched(issuer), issuer.sign(URL))
    assert refused.reason is Reason.ISSUER_UNAVAILABLE and words in refused.detail


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with closing(MockIssuer()) as proxy:
        yield proxy


def test_keys_on_loopback_never_come_through_a_proxy(issuer, proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert identify(fetched(issuer), issuer.sign(URL))
    assert not proxy.asked


@pytest.mark.parametrize("scheme", ["socks5", "ftp"])
def test_a_proxy_that_cannot_be_used_is_a_problem_and_no_crash(proxy, monkeypatch, scheme):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http://", f"{scheme}://al:hunter2@"))
    with pytest.raises(OSError, match="ALL_PROXY cannot be used") as caught:
        client_for("https://login.test")  # It sends nothing.
    assert "hunter2" not in str(caught.value)


def test_an_issuers_https_is_verified(tmp_path):
    Authority.create(tmp_path / "ca", "CA").issue_server(["127.0.0.1"], tmp_path / "server")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server/cert.pem", tmp_path / "server/key.pem")
    with closing(MockIssuer(tls=tls)) as issuer:
        assert fetched(issuer).issuer.problem and not issuer.asked
        assert identify(fetched(issuer, ca=(tmp_path / "ca/ca.pem",)), issuer.sign(URL))
        issuer.metadata["jwks_uri"] = issuer.metadata["jwks_uri"].replace("https", "http")
        assert "plain HTTP" in fetched(issuer, ca=(tmp_path / "ca/ca.pem",)).issuer.problem


def test_keys_outlast_an_outage_and_a_reload_but_not_for_ever(issuer):
    tokens, token = fetched(issuer), issuer.sign(URL, lifetime=10**6)
    issuer.documents.clear()
    trio.run(tokens.issuer.refresh)
    assert "404" in tokens.issuer.problem and identify(tokens, token)
    assert identify(Tokens(tokens.settings, tokens), token)
    assert refusal(tokens, token, issuers.USABLE_SECONDS + 1).reason is Reason.ISSUER_UNAVAILABLE
    moved = Tokens(msgspec.structs.replace(tokens.settings, issuer=f"{issuer.url}/new"), tokens)
    assert isinstance(refusal(moved, issuer.sign(URL, iss=f"{issuer.url}/new")), UnknownKey)


async def test_unknown_keys_prompt_one_fetch_between_them(issuer, nursery, monkeypatch):
    monkeypatch.setattr(issuers, "PAUSE_SECONDS", 1000)
    monkeypatch.setattr(issuers, "WAIT_SECONDS", 60)
    tokens = trusting(issuer)
    nursery.start_soon(tokens.issuer.run)
    while tokens.issuer.usable_until < 0:
        await trio.sleep(0.01)
    issuer.publish(new_key())
    for _ in range(3):
        async with trio.open_nursery() as crowd:
            for _ in range(50):
                crowd.start_soon(tokens.issuer.catch_up)
    assert issuer.asked.count("/keys") == 2 and identify(tokens, issuer.sign(URL))


def test_both_delegate_and_person_count_as_the_caller(issuer):
    settings = trusting(issuer, name_claim="email").settings
    powerful = Grant(roles=Role.ADMIN, approves=(Selector(Kind.TOOL, "*/*"),))
    bot = Caller(name="Bot", grants=(powerful,), attributes={"delegate": "true"})
    caller = read_person({"sub": "u1", "email": "Al@x", "exp": 1}, settings, bot)
    for name, counts in (("bot", True), ("AL@X", True), ("carol", False)):
        assert bool(caller.names & Caller(name=name, grants=(powerful,)).names) is counts
    assert not caller.has_role(Role.ADMIN) and not all(each.approves for each in caller.grants)
