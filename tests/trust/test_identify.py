import time
from contextlib import suppress

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.identity.trust import RECENT_CALLERS
from mtlsgw.protocol.refusals import Reason, Refused
from pki.errors import UserError
from pki.grant import Grant, Kind, Selector
from pki.verify import FailureReason
from tests.support.certs import DAY, DEFECTS, SERVER, Issuer, unknown_extension


async def test_a_valid_certificate_becomes_a_caller(site):
    grant = Grant(allow=(Selector(Kind.TAG, "pay"),), attributes=(("tenant", "acme"),))
    alice = site.ca.issue("Zoë", grant=grant)
    await site.start()
    caller = site.caller(alice)
    assert (caller.name, caller.grants, caller.serial) == ("Zoë", (grant,), alice.serial)
    assert caller.attributes == {"tenant": "acme"}
    assert caller.chain == (alice.certificate, site.ca.certificate)
    assert await site.request(alice) is None
    assert site.warnings() == ""


@pytest.mark.parametrize("defect", DEFECTS)
async def test_each_defect_has_its_reason(site, defect):
    make, reason = DEFECTS[defect]
    await site.start()
    with pytest.raises(Refused) as refused:
        site.caller(make(site.ca))
    assert refused.value.reason is reason
    assert refused.value.message.isprintable()


def test_every_fault_is_a_reason():
    assert {fault.value for fault in FailureReason} <= {reason.value for reason in Reason}


@pytest.mark.parametrize(
    "make_key",
    [
        lambda: rsa.generate_private_key(65537, 2048),
        lambda: ec.generate_private_key(ec.SECP384R1()),
        ed25519.Ed25519PrivateKey.generate,
    ],
)
async def test_other_kinds_of_key(site, make_key):
    ca = Issuer(key=make_key())
    site.trusts(ca)
    await site.start()
    alice = ca.issue(key=make_key())
    assert await site.request(alice) is None
    site.put(ca.crl(alice))
    assert await site.request(alice) is Reason.REVOKED


async def test_one_caller_for_one_certificate_while_it_is_held(site):
    await site.start()
    alice = site.ca.issue()
    held = site.caller(alice)
    for _ in range(RECENT_CALLERS + 1):
        site.caller(site.ca.issue(key=alice.key))
    assert site.caller(alice) is held


async def test_the_clock_is_read_on_every_request(site):
    await site.start()
    alice = site.ca.issue(ends=DAY)
    assert await site.request(alice) is None
    assert await site.request(alice, later=2 * DAY) is Reason.EXPIRED
    assert f"{alice.certificate.not_valid_after_utc:%F %T}" in site.refusal.message
    assert "mtlsgw-ca renew" in site.refusal.message
    assert await site.request(alice, later=-DAY) is Reason.NOT_YET_VALID
    with pytest.raises(Refused, match="expired"):
        site.trust.identify(alice.der, time.time() + 2 * DAY)


async def test_a_leaf_ends_with_its_ca(site):
    branch = Issuer("Branch", site.ca, ends=DAY)
    site.trusts(site.ca, branch)
    await site.start()
    alice = branch.issue()
    assert await site.request(alice) is None
    assert await site.request(alice, later=2 * DAY) is Reason.EXPIRED
    assert 'The CA "Branch" expired' in site.refusal.message


async def test_of_two_certificates_for_one_ca_the_valid_one_counts(site):
    lapsed = Issuer(key=site.ca.key, starts=-9 * DAY, ends=-DAY)
    site.ca_file.write_bytes(lapsed.pem + site.ca.pem)
    await site.start()
    assert await site.request(lapsed.issue()) is None
    assert site.warnings() == ""


async def test_gateway_names(site):
    alice = site.ca.issue(grant=Grant(gateways=("prod", "test")))
    await site.start(name="prod")
    assert await site.request(alice) is None
    await site.start(name="Prod")
    assert await site.request(alice) is Reason.WRONG_GATEWAY


async def test_an_organisations_own_oid(site):
    await site.start(oid="2.999.7")
    assert await site.request(site.ca.issue(oid="2.999.7")) is None
    assert await site.request(site.ca.issue()) is Reason.NO_GRANT


async def test_a_reload_judges_callers_from_before_it(site):
    new_root = Issuer("New")
    site.trusts(site.ca, new_root)
    await site.start(name="prod")
    old, new = site.caller(site.ca.issue()), site.caller(new_root.issue())
    bound = site.caller(new_root.issue(grant=Grant(gateways=("prod",))))
    site.trusts(new_root)
    trust = await site.start(name="test", previous=site.trust)
    trust.check(new, time.time())
    for caller, reason in ((old, Reason.UNKNOWN_CA), (bound, Reason.WRONG_GATEWAY)):
        with pytest.raises(Refused) as refused:
            trust.check(caller, time.time())
        assert refused.value.reason is reason


CONSTRAINED = x509.NameConstraints([x509.DNSName("example.org")], None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"is_ca": False}, "not a CA"),
        ({"usage": ["key_cert_sign"]}, "cRLSign"),
        ({"usage": ["crl_sign"]}, "keyCertSign"),
        ({"extensions": [x509.ExtendedKeyUsage([SERVER])]}, "clientAuth"),
        ({"extensions": [CONSTRAINED]}, "name constraints"),
        ({"critical": [unknown_extension()]}, "2.999.1"),
        ({"key": ec.generate_private_key(ec.SECP224R1())}, "too weak"),
    ],
)
async def test_an_unusable_ca_is_named_at_the_start(site, options, cause):
    site.ca_file.write_bytes(site.ca.pem + Issuer("Branch", site.ca, **options).pem)
    with pytest.raises(UserError, match=rf'ca\.pem: "Branch".*{cause}'):
        await site.start()


async def test_an_intermediate_is_not_trusted_without_its_root(site):
    site.trusts(Issuer("Branch", site.ca))
    with pytest.raises(UserError, match='add the certificate of its issuer, "Test CA"'):
        await site.start()


async def test_path_lengths(site):
    root = Issuer(path_length=1)
    branch = Issuer("Branch", root)
    site.trusts(branch, root)
    await site.start()
    assert await site.request(branch.issue()) is None
    site.trusts(root, branch, Issuer("Twig", branch))
    with pytest.raises(UserError, match='"Twig" has no valid path'):
        await site.start()


@pytest.mark.filterwarnings("ignore:Parsed a")
def test_a_changed_byte_is_refused_and_never_crashes(site):
    trust, der = trio.run(site.start), site.ca.issue().der

    @settings(derandomize=True, database=None, deadline=None, max_examples=1000)
    @given(st.integers(0, len(der) - 1), st.integers(1, 255))
    def refused(position, flip):
        changed = bytearray(der)
        changed[position] ^= flip
        with suppress(Refused):
            leaf = trust.identify(bytes(changed), time.time()).chain[0]
            # Only the signature's count of unused bits can differ, and nothing goes by the bytes.
            assert position == len(der) - len(leaf.signature) - 1

    refused()
