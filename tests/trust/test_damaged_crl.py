"""The store's copy of a CRL is rebuilt if it is damaged, but never at the cost of a revocation."""

import pytest

from mtlsgw.identity.crl_store import HEADERS, SERIALS
from mtlsgw.identity.publishing import RENEWALS
from mtlsgw.protocol.refusals import Reason, Refused

VALUES = [b"\xff", b"\xa0", b"\x41x"]


async def damage(site, value, *kinds):
    for kind in kinds:
        statement = "UPDATE records SET value = ? WHERE kind = ?", (value, kind)
        await site.store.transact(lambda records, it=statement: records.execute(*it))


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("kinds", [[HEADERS], [SERIALS], [HEADERS, SERIALS]])
async def test_it_is_rebuilt_from_its_file(site, kinds, value):
    alice, bob, old = site.ca.issue(), site.ca.issue("bob"), site.crl_file.read_bytes()
    site.put(site.ca.crl(bob))
    await site.start()
    await damage(site, value, *kinds)
    await site.restart()
    if value == b"\x41x" and len(kinds) == 2:  # What is left may be a serial that the file lacks.
        await site.trust.publish(site.crl_file.read_bytes(), b"")
    assert (await site.request(alice), site.warnings()) == (None, "")
    site.put(old)
    await site.restart()
    assert await site.request(bob) is Reason.REVOKED


@pytest.mark.parametrize("kind", [HEADERS, SERIALS])
async def test_an_older_file_does_not_take_its_place(site, kind):
    alice, bob = site.ca.issue(), site.ca.issue("bob")
    await site.start()
    await site.trust.publish(newest := site.ca.crl(bob), b"")
    await damage(site, b"\xff", kind)
    await site.restart()
    assert await site.request(bob) is Reason.CRL_MISSING
    assert "is damaged; run `mtlsgw publish" in site.warnings()
    await site.trust.publish(newest, b"")
    assert (await site.request(alice), await site.request(bob)) == (None, Reason.REVOKED)


async def test_a_damaged_renewal_is_not_offered_and_any_other_record_is_refused(site):
    alice = site.ca.issue()
    await site.start()
    await site.trust.publish(b"", site.ca.issue(key=alice.key).pem)
    await damage(site, b"\x5a", RENEWALS)
    assert await site.trust.renewal_for(site.caller(alice)) is None
    with pytest.raises(Refused, match="damaged"):
        await site.store.transact(lambda records: records.scan(RENEWALS))
