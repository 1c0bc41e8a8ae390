import sys

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.identity import crl_reader, crl_store
from mtlsgw.identity.crl_store import SERIALS
from mtlsgw.protocol.refusals import Reason
from pki.pem import load_crls
from pki.revocation import Revocations, verify_crl
from tests.support.certs import Issuer, new_key

MANY = range(1, 5000)
serials = st.integers(1, 300) | st.integers(1, 2**159 - 1)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(serials), serials)
def test_the_table_holds_exactly_what_was_listed(listed, other):
    ca = Issuer()
    crl = verify_crl(load_crls(ca.crl(*listed))[0], [ca.certificate])
    assert all(map(crl.lists, listed))
    assert crl.lists(other) == (other in listed)


async def test_requests_wait_for_a_large_crl_that_another_process_reads(site, monkeypatch):
    alice, bob = site.ca.issue("alice"), site.ca.issue("bob")
    await site.start()
    monkeypatch.delattr(crl_reader, "load_crls")
    site.put(site.ca.crl(*MANY, bob))
    answers, turns = [], 0

    async def ask():
        answers.append(await site.request(bob))

    async with trio.open_nursery() as tasks:
        for _ in range(3):
            tasks.start_soon(ask)
        while not answers:
            turns += 1
            assert site.validity(alice) is None
            await trio.lowlevel.checkpoint()
    assert answers == [Reason.REVOKED] * 3
    assert turns > 10


async def test_a_large_crl_is_verified_like_any_other(site):
    await site.start()
    site.put(site.ca.crl(*MANY, key=new_key()))
    assert await site.request(site.ca.issue(serial=7)) is None
    assert "not signed by the trusted CA" in site.warnings()


async def test_no_work_is_done_twice(site, monkeypatch):
    alice, crl = site.ca.issue(), site.ca.crl(*MANY)
    site.put(crl)
    await site.start()
    written = site.store.next_change(SERIALS)
    await site.start()
    await site.trust.publish(crl, b"")
    with monkeypatch.context() as patch:
        patch.delattr(crl_reader, "Popen")
        await site.start(previous=site.trust)
    assert not written.is_set()
    assert await site.request(alice) is None
    monkeypatch.delattr(Revocations, "lists")
    assert await site.request(alice) is None


async def test_the_store_keeps_a_crl_in_parts_and_none_left_over(site, monkeypatch):
    monkeypatch.setattr(crl_store, "PART_BYTES", 64)
    await site.start()
    for listed, parts in ((range(1, 20), 6), (range(15, 20), 2)):
        await site.trust.publish(site.ca.crl(*listed), b"")
        await site.restart()
        assert len(await site.store.transact(lambda records: records.scan(SERIALS))) == parts
        assert [n for n in range(1, 22) if site.validity(site.ca.issue(serial=n))] == list(listed)


async def test_a_reader_that_dies_refuses_until_it_works(site, monkeypatch):
    alice = site.ca.issue()
    await site.start()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/bin/false")
        site.put(site.ca.crl(*MANY))
        assert await site.request(alice) is Reason.CRL_MISSING
        assert "ended with status 1" in site.warnings()
    async with site.running():
        await site.until(lambda: site.validity(alice) is None)


@pytest.mark.parametrize("size", [crl_reader.MAX_BYTES + 1, 2**40])
async def test_a_file_past_the_limit_is_reported(site, size):
    await site.start()
    with site.crl_file.open("wb") as file:
        file.truncate(size)
    assert await site.request(site.ca.issue()) is None
    assert "over 128 MiB" in site.warnings()
