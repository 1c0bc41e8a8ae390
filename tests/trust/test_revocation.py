import os
import sqlite3
import time

import pytest
import trio
import trio.testing
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.store import Store
from pki.revocation import CLOCK_SKEW_SECONDS
from tests.support.certs import DAY, HOUR, Issuer, new_key, unknown_extension

SCOPE = x509.IssuingDistributionPoint(None, None, True, False, None, False, False)
DELTAS = x509.FreshestCRL([x509.DistributionPoint([x509.DNSName("example.org")], None, None, None)])
INDIRECT = x509.CertificateIssuer([x509.DNSName("example.org")])

# Each would clear everyone if it were believed.
BAD_CRLS = {
    "empty": (lambda ca: b"", "holds no CRL"),
    "a certificate": (lambda ca: ca.pem, "only CERTIFICATE"),
    "truncated PEM": (lambda ca: ca.crl()[:-60], "cut short"),
    "truncated DER": (lambda ca: ca.crl(encoding=Encoding.DER)[:-9], "cut short"),
    "older": (lambda ca: ca.crl(number=1), "older than the one in force"),
    "same number": (lambda ca: ca.crl(number=2, starts=0), "older than the one in force"),
    "older, unnumbered": (lambda ca: ca.crl(number=None, starts=-DAY), "older than"),
    "forged": (lambda ca: ca.crl(key=new_key()), "not signed by the trusted CA"),
    "another issuer": (lambda ca: Issuer("Foreign CA").crl(number=99), "not in `trust.ca`"),
    "in the future": (lambda ca: ca.crl(starts=HOUR), "dated in the future"),
    "delta": (lambda ca: ca.crl(extensions=[x509.DeltaCRLIndicator(1)]), "delta"),
    "base of deltas": (lambda ca: ca.crl(extensions=[DELTAS]), "delta"),
    "scoped": (lambda ca: ca.crl(extensions=[SCOPE]), "scoped"),
    "indirect": (lambda ca: ca.crl(7, entry_extensions=[INDIRECT]), "indirect"),
    "critical": (lambda ca: ca.crl(critical=[unknown_extension()]), "2.999.1"),
    "critical entry": (lambda ca: ca.crl(7, entry_critical=[unknown_extension()]), "2.999.1"),
}


@pytest.fixture
def alice(site):
    return site.ca.issue("alice")


@pytest.fixture
def bob(site):
    return site.ca.issue("bob")


async def test_the_very_next_request_is_judged_by_a_new_crl(site, alice, bob):
    await site.start()
    assert await site.request(bob) is None
    site.put(site.ca.crl(bob))
    assert await site.request(bob) is Reason.REVOKED
    assert await site.request(alice) is None


async def test_a_quiet_request_has_no_checkpoint(site, alice):
    trust = await site.start()
    await site.request(alice)
    with trio.testing.assert_no_checkpoints():
        await trust.refresh()


async def test_a_rewrite_in_place_that_keeps_size_and_time_is_seen(site):
    holders = [site.ca.issue(serial=100 + n) for n in range(10)]
    crls = [site.ca.crl(holder).ljust(1000) for holder in holders]
    await site.start()
    for holder, crl in zip(holders, crls, strict=True):
        site.crl_file.write_bytes(crl)
        os.utime(site.crl_file, (0, 0))
        assert await site.request(holder) is Reason.REVOKED


async def test_an_open_stream_learns_of_it_with_no_request(site, bob):
    await site.start()
    async with site.running():
        assert site.validity(bob) is None
        site.put(site.ca.crl(bob))
        await site.until(lambda: site.validity(bob) is Reason.REVOKED)


@pytest.mark.parametrize("defect", BAD_CRLS)
async def test_a_bad_crl_never_unrevokes_and_is_reported(site, alice, bob, defect):
    make, report = BAD_CRLS[defect]
    site.put(site.ca.crl(bob))
    await site.start()
    bad = make(site.ca)
    site.put(bad)

    async def nothing_changed():
        assert await site.request(bob) is Reason.REVOKED
        assert await site.request(alice) is None
        assert report in site.warnings()
        assert str(site.crl_file) in site.warnings()

    await nothing_changed()
    await site.start(previous=site.trust)
    await nothing_changed()
    await site.restart()
    await nothing_changed()
    with pytest.raises(Refused, match=report if bad else "empty") as refused:
        await site.trust.publish(bad, b"")
    assert refused.value.reason is Reason.BAD_REQUEST
    await nothing_changed()
    site.put(site.ca.crl(bob, alice))
    assert await site.request(alice) is Reason.REVOKED
    assert site.warnings() == ""


async def test_a_stale_crl_refuses(site, alice, bob):
    site.put(site.ca.crl(bob, ends=DAY))
    await site.start()
    assert await site.request(alice) is None
    assert await site.request(alice, later=2 * DAY) is Reason.CRL_STALE
    assert "mtlsgw-ca crl" in site.refusal.message
    assert await site.request(bob, later=2 * DAY) is Reason.REVOKED


async def test_with_no_good_crl_everyone_is_refused(site, alice):
    site.put(b"nonsense")
    await site.start()
    assert await site.request(alice) is Reason.CRL_MISSING
    assert 'no CRL of the CA "Test CA"' in site.warnings()


async def test_a_deleted_file_refuses_until_it_is_back(site, alice, bob):
    older, current = site.ca.crl(), site.ca.crl(bob)
    site.put(current)
    await site.start()
    assert await site.request(alice) is None
    site.crl_file.unlink()
    assert await site.request(alice) is Reason.CRL_MISSING
    assert str(site.folder) not in site.refusal.message
    await site.restart()
    assert await site.request(alice) is Reason.CRL_MISSING
    assert "No such file" in site.warnings()
    site.put(older)
    assert await site.request(alice) is None
    assert await site.request(bob) is Reason.REVOKED


async def test_a_mistyped_path_refuses_though_the_store_has_a_crl(site, alice):
    await site.start()
    await site.restart(crl=[site.folder / "clr.pem"])
    assert await site.request(alice) is Reason.CRL_MISSING


async def test_a_file_that_has_moved_is_missed_at_its_new_place(site, alice):
    await site.start()
    moved = site.crl_file.rename(site.folder / "moved.pem")
    await site.start(crl=[moved], previous=site.trust)
    assert await site.request(alice) is None
    moved.unlink()
    assert await site.request(alice) is Reason.CRL_MISSING


async def test_a_deleted_file_harms_nobody_who_does_not_depend_on_it(site, alice):
    other, other_file, copy = Issuer("Other"), site.folder / "other.crl", site.folder / "copy.crl"
    site.ca_file.write_bytes(site.ca.pem + other.pem)
    other_file.write_bytes(other.crl())
    copy.write_bytes(site.crl_file.read_bytes())
    await site.start(crl=[site.crl_file, other_file, copy])
    site.crl_file.unlink()
    other_file.unlink()
    assert await site.request(alice) is None
    assert await site.request(other.issue()) is Reason.CRL_MISSING


async def test_revoking_an_intermediate_refuses_all_beneath_it(site, alice):
    branch = Issuer("Branch", site.ca)
    twig = Issuer("Twig", branch)
    site.trusts(twig, site.ca, branch)
    await site.start()
    carol = twig.issue("carol")
    assert await site.request(carol) is None
    site.put(site.ca.crl(branch))
    assert await site.request(carol) is Reason.REVOKED
    assert 'CA "Branch"' in site.refusal.message
    assert await site.request(alice) is None


async def test_every_ca_in_the_chain_needs_a_current_crl(site):
    branch = Issuer("Branch", site.ca)
    site.trusts(site.ca, branch)
    site.put(branch.crl())
    await site.start()
    assert await site.request(branch.issue()) is Reason.CRL_MISSING
    site.put(site.ca.crl(starts=-2 * DAY, ends=-DAY))
    assert await site.request(branch.issue()) is Reason.CRL_STALE


async def test_serials_belong_to_their_issuer_even_among_namesakes(site):
    successor = Issuer()
    site.trusts(site.ca, successor)
    await site.start()
    site.put(Issuer("Foreign CA").crl() + successor.crl(7))
    assert await site.request(successor.issue(serial=7)) is Reason.REVOKED
    assert await site.request(site.ca.issue(serial=7)) is None


async def test_a_hold_counts_while_it_is_listed(site, bob):
    hold = x509.CRLReason(x509.ReasonFlags.certificate_hold)
    site.put(site.ca.crl(bob, entry_extensions=[hold]))
    await site.start()
    assert await site.request(bob) is Reason.REVOKED
    site.put(site.ca.crl())
    assert await site.request(bob) is None


async def test_of_crls_that_cannot_be_ordered_one_may_only_add(site, alice, bob):
    site.put(site.ca.crl(bob, number=5))
    await site.start()
    site.put(site.ca.crl(alice, 8, 9, number=5))
    assert await site.request(bob) is Reason.REVOKED
    site.put(site.ca.crl(alice, bob, number=5))
    assert await site.request(alice) is Reason.REVOKED


async def test_a_crl_from_a_fast_clock_counts_once_its_time_comes(site, alice, bob):
    await site.start()
    site.put(site.ca.crl(bob, starts=60))
    assert await site.request(bob) is Reason.REVOKED
    site.put(site.ca.crl(alice, bob, starts=CLOCK_SKEW_SECONDS + 2))
    async with site.running():
        await site.until(lambda: site.validity(alice) is Reason.REVOKED)


async def test_gateways_that_share_a_store_share_the_newest_crl(site, alice, bob):
    first = await site.start()
    await site.start(crl=[])
    assert await site.request(bob) is None
    site.put(site.ca.crl(bob))
    await first.refresh()
    await first._crls.save()  # As its `run` does.
    assert await site.request(bob) is Reason.REVOKED


async def test_a_gateway_that_is_behind_cannot_set_the_store_back(site, alice, bob):
    older, newer = site.ca.crl(), site.ca.crl(bob)
    slow = await site.start()
    site.store, unheard = Store.open(site.folder / "state"), site.store
    await (await site.start(crl=[])).publish(newer, b"")
    site.put(older)
    await slow.refresh()
    await slow._crls.save()
    with pytest.raises(Refused, match="revoked"):
        slow.check(slow.identify(bob.der, time.time()), time.time())
    unheard.database.close()
    await site.restart()
    assert await site.request(bob) is Reason.REVOKED


async def test_a_store_that_is_down_delays_no_revocation(site, bob, monkeypatch):
    def fail(lock):
        raise sqlite3.OperationalError("disk full")

    await site.start()
    await site.request(bob)
    async with site.running():
        with monkeypatch.context() as patch:
            patch.setattr(site.store.database, "transaction", fail)
            site.put(site.ca.crl(bob))
            assert await site.request(bob) is Reason.REVOKED
            await site.until(lambda: "not yet in the store" in site.warnings())
        await site.until(lambda: site.warnings() == "")
    await site.restart(crl=[])
    assert await site.request(bob) is Reason.REVOKED


async def test_a_store_that_is_silent_delays_no_request(site, bob, monkeypatch):
    asked = trio.Event()

    async def never_answer(work, lock=None):
        asked.set()
        await trio.sleep_forever()

    carol = site.ca.issue("carol")
    await site.start()
    assert await site.request(bob) is await site.request(carol) is None
    monkeypatch.setattr(site.store, "transact", never_answer)
    async with site.running():
        with trio.fail_after(60):
            site.put(site.ca.crl(bob))
            assert await site.request(bob) is Reason.REVOKED
            await asked.wait()
            site.put(site.ca.crl(bob, carol))
            assert await site.request(carol) is Reason.REVOKED


async def test_a_clock_before_the_cas_start_locks_everyone_out(site):
    trust = await site.start()
    start = site.ca.certificate.not_valid_before_utc.timestamp()
    assert trust.lockout(time.time()) is None
    assert "the CA is not valid before" in trust.lockout(start - 1)


async def test_blocks_that_cannot_be_read_lock_everyone_out(site, bob, monkeypatch):
    def fail(lock):
        raise sqlite3.OperationalError("disk I/O error")

    trust = await site.start()
    with monkeypatch.context() as patch:
        patch.setattr(site.store.database, "transaction", fail)
        site.store.announce(["block"])
        with pytest.raises(Refused):
            await site.request(bob)
        assert "disk I/O error" in trust.lockout(time.time())
    assert await site.request(bob) is trust.lockout(time.time()) is None
