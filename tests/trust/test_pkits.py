"""NIST's path validation suite, as the cryptography_vectors package ships it. Run `make pkits`.

Every CA and CRL of the suite is offered at once. Its leaves are not client certificates, so this
covers all of verification but the client's usage, name and grant.
"""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest

from pki.chains import Authorities
from pki.errors import UserError
from pki.pem import read_certificates, read_crls
from pki.revocation import check_crls_current, check_not_revoked, verify_crl
from pki.verify import FailureReason, Unverified

pytestmark = [pytest.mark.outside, pytest.mark.filterwarnings("ignore:Parsed a", "ignore:DSA")]

SUITE = Path(__file__).parents[2] / ".tools/pkits/cryptography_vectors/x509/PKITS_data"
NOW = datetime(2020, 1, 1, tzinfo=UTC).timestamp()


@pytest.fixture(scope="module")
def faults():
    """For each test's name, why its path is refused, or None."""
    cas = []
    for path in sorted(SUITE.glob("certs/*.crt")):
        with suppress(UserError):
            cas += [] if path.stem.endswith("EE") else read_certificates(path)
    authorities = Authorities(cas)
    known = newest_crls(authorities)
    leaves = SUITE.glob("certs/*EE.crt")
    return {path.stem.removesuffix("EE"): judge(path, authorities, known) for path in leaves}


def newest_crls(authorities):
    known = {}
    for path in sorted(SUITE.glob("crls/*.crl")):
        with suppress(UserError):
            crl = verify_crl(read_crls(path)[0], authorities.certificates)
            crl.check_date(NOW)
            if crl.issuer not in known or crl.supersedes(known[crl.issuer]):
                known[crl.issuer] = crl
    return known


def judge(path, authorities, known):
    try:
        chain = authorities.chain_for(read_certificates(path)[0], NOW)
        check_not_revoked(chain, known)
        check_crls_current(chain, known, NOW)
    except Unverified as error:
        return error.fault
    except UserError:
        return FailureReason.BAD_CERTIFICATE
    return None


def test_no_invalid_path_is_accepted(faults):
    invalid = {name: fault for name, fault in faults.items() if name.startswith("Invalid")}
    assert len(invalid) == 115
    assert [name for name, fault in invalid.items() if fault is None] == []


def test_the_accepted_paths_are_pinned(faults):
    pinned = Path(__file__).with_name("pkits_accepted.txt").read_text().split()
    assert sorted(name for name, fault in faults.items() if fault is None) == pinned


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("InvalidRevokedCATest2", FailureReason.REVOKED),
        ("InvalidRevokedEETest3", FailureReason.REVOKED),
        ("InvalidLongSerialNumberTest18", FailureReason.REVOKED),
        ("InvalidMissingCRLTest1", FailureReason.CRL_MISSING),
        ("InvalidBadCRLSignatureTest4", FailureReason.CRL_MISSING),
        ("InvalidOldCRLnextUpdateTest11", FailureReason.CRL_STALE),
        ("InvalidCAnotAfterDateTest5", FailureReason.EXPIRED),
        ("InvalidEEnotBeforeDateTest2", FailureReason.NOT_YET_VALID),
        ("InvalidEESignatureTest3", FailureReason.UNKNOWN_CA),
        ("InvalidUnknownCriticalCertificateExtensionTest2", FailureReason.BAD_CERTIFICATE),
    ],
)
def test_refusals_are_for_the_right_cause(faults, name, fault):
    assert faults[name] is fault
