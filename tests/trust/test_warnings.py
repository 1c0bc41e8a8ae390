import pytest

from tests.support.certs import DAY, HOUR


@pytest.mark.parametrize(
    ("kind", "days", "command"),
    [
        ("server", 90 - 30, "mtlsgw-ca renew HOST"),
        ("crl", 180 - 30, "mtlsgw-ca crl"),
        ("ca", 3650 - 180, "mtlsgw-ca init --dir NEW --replaces"),
    ],
)
async def test_each_expiry_is_announced_with_its_remedy(site, kind, days, command):
    trust = await site.start()
    [expiry] = (expiry for expiry in trust.expiries() if expiry.kind == kind)
    assert command in expiry.mend
    assert command not in site.warnings(later=days * DAY - HOUR)
    assert command in site.warnings(later=days * DAY + HOUR)


async def test_what_is_short_lived_does_not_warn_from_its_first_day(site):
    site.put(site.ca.crl(ends=3 * DAY))
    await site.start()
    assert site.warnings(later=DAY) == ""
    assert 'CRL of "Test CA" expires' in site.warnings(later=2 * DAY + HOUR)
    assert 'CRL of "Test CA" expired' in site.warnings(later=4 * DAY)


async def test_a_warning_is_logged_once_across_reloads(site, caplog):
    site.put(site.ca.crl(starts=-100 * DAY, ends=DAY))
    await site.start()
    async with site.running():
        await site.until(lambda: "expires" in caplog.text)
    site.put(b"")
    await site.start(previous=site.trust)
    async with site.running():
        await site.until(lambda: "holds no CRL" in caplog.text)
    assert caplog.text.count("expires") == 1
