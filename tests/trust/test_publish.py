import json
import time

import pytest

from mtlsgw.protocol.refusals import Reason, Refused
from tests.support.certs import DAY, HOUR, Issuer, new_key


async def test_a_published_crl_is_in_force_on_return_and_after_a_restart(site):
    bob = site.ca.issue("bob")
    await site.start()
    assert await site.request(bob) is None
    crl = site.ca.crl(bob, number=2**150)
    report = await site.trust.publish(crl, b"")
    assert site.validity(bob) is Reason.REVOKED
    assert json.loads(json.dumps(report))["crls"][0]["revoked"] == 1
    assert await site.trust.publish(crl, b"") == report
    await site.restart()
    assert await site.request(bob) is Reason.REVOKED
    assert site.warnings() == ""


async def test_publishing_alone_is_enough_and_replaces_a_stale_crl(site):
    admin = site.ca.issue("admin")
    trust = await site.start(crl=[])
    assert await site.request(admin) is Reason.CRL_MISSING
    trust.check_as_known(site.caller(admin), time.time())
    await trust.publish(site.ca.crl(ends=HOUR), b"")
    assert await site.request(admin) is None
    assert await site.request(admin, later=DAY) is Reason.CRL_STALE
    trust.check_as_known(site.caller(admin), time.time() + DAY)
    await trust.publish(site.ca.crl(admin, ends=HOUR), b"")
    with pytest.raises(Refused, match="revoked"):
        trust.check_as_known(site.caller(admin), time.time() + DAY)


async def test_publishing_stands_in_for_a_file_that_has_gone(site):
    alice, crl = site.ca.issue(), site.crl_file.read_bytes()
    await site.start()
    site.crl_file.unlink()
    assert await site.request(alice) is Reason.CRL_MISSING
    await site.trust.publish(crl, b"")
    assert await site.request(alice) is None
    await site.restart()
    assert await site.request(alice) is None


async def test_a_bad_item_fails_the_upload_but_holds_up_no_revocation(site):
    bob, foreign = site.ca.issue("bob"), Issuer("Foreign CA")
    await site.start()
    with pytest.raises(Refused, match="The rest is in force") as refused:
        await site.trust.publish(foreign.crl() + site.ca.crl(bob), foreign.issue().pem)
    assert refused.value.reason is Reason.BAD_REQUEST
    assert site.validity(bob) is Reason.REVOKED
    with pytest.raises(Refused, match="holds no certificate"):
        await site.trust.publish(b"", b"nonsense")


async def test_a_renewal_goes_to_its_own_name_and_key_with_its_chain(site):
    branch = Issuer("Branch", site.ca)
    site.trusts(site.ca, branch)
    alice = branch.issue(starts=-DAY)
    renewal = branch.issue(key=alice.key)
    await site.start()
    assert await site.trust.renewal_for(site.caller(alice)) is None
    report = await site.trust.publish(b"", renewal.pem + branch.pem)
    assert [entry["serial"] for entry in report["renewals"]] == [renewal.serial]
    trust = await site.restart()
    assert await trust.renewal_for(site.caller(alice)) == renewal.pem + branch.pem
    for other in (renewal, branch.issue(starts=-DAY), branch.issue("bob", key=alice.key)):
        assert await trust.renewal_for(site.caller(other)) is None


async def test_the_newest_renewal_that_is_still_valid_is_given(site):
    key = new_key()
    alice, first, second = (site.ca.issue(key=key, starts=-days * DAY) for days in (3, 2, 1))
    trust = await site.start()
    await trust.publish(b"", second.pem)
    await trust.publish(b"", first.pem)
    assert await trust.renewal_for(site.caller(alice)) == second.pem
    assert await trust.renewal_for(site.caller(second)) is None
    await trust.publish(site.ca.crl(second), b"")
    assert await trust.renewal_for(site.caller(alice)) == first.pem


async def test_what_is_valid_but_of_no_use_here_is_skipped(site):
    revoked, expired = site.ca.issue(), site.ca.issue(starts=-2 * DAY, ends=-DAY)
    await site.start()
    upload = revoked.pem + expired.pem + site.ca.issue_server().pem
    report = await site.trust.publish(site.ca.crl(revoked), upload)
    assert (report["renewals"], len(report["skipped"])) == ([], 3)
