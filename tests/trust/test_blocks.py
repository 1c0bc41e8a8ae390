import sqlite3
import time
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.identity.blocks import KIND, SEEN, block, list_blocks, new_block, put_back, unblock
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from pki.authority import Authority
from pki.grant import Grant, Kind, Selector
from pki.pem import read_certificates
from tests.support.certs import DAY, HOUR


async def test_a_name_is_blocked_from_the_next_request_until_unblocked(site):
    zoe, bob = site.ca.issue("Zo\u00eb"), site.ca.issue("bob")
    await site.start()
    assert await site.request(zoe) is None
    await block(site.store, name=" Zoe\u0308 ", by="root", note="lost laptop")
    assert await site.request(zoe) is Reason.BLOCKED
    assert "mtlsgw unblock 'Zo\u00eb'" in site.refusal.message
    assert "lost laptop" in site.refusal.detail
    assert "lost laptop" not in site.refusal.message
    assert await site.request(site.ca.issue("Zo\u00eb", starts=0)) is Reason.BLOCKED
    assert await site.request(bob) is None
    await site.restart()
    assert await site.request(zoe) is Reason.BLOCKED
    assert [entry["by"] for entry in await list_blocks(site.store)] == ["root"]
    assert await unblock(site.store, name="Zo\u00eb")
    assert await site.request(zoe) is None
    assert await unblock(site.store, name="Zo\u00eb") is None


async def test_an_open_stream_learns_of_a_block_with_no_request(site):
    alice = site.ca.issue()
    await site.start()
    async with site.running():
        assert site.validity(alice) is None
        await block(site.store, name="alice", by="root")
        await site.until(lambda: site.validity(alice) is Reason.BLOCKED)


@pytest.mark.parametrize("typed", ["abc01", "0A:BC:01", "0x0ABC01", "serial=0ABC01\n"])
async def test_a_serial_however_it_is_typed(site, typed):
    await site.start()
    await block(site.store, serial=typed, by="root")
    assert await site.request(site.ca.issue(serial=0xABC01)) is Reason.BLOCKED
    assert await site.request(site.ca.issue()) is None


async def test_the_start_of_a_serial_as_list_shows_it(site):
    lost = site.ca.issue(serial=0x7311886C7B29B750A572766646F02C9B4EBC65F5)
    await site.start()
    await block(site.store, serial="7311886", by="root")
    assert await site.request(lost) is None
    await block(site.store, serial="7311886c7b29b750", by="root")
    assert await site.request(lost) is Reason.BLOCKED
    assert await site.request(site.ca.issue(key=lost.key)) is Reason.BLOCKED
    assert await site.request(site.ca.issue()) is None


@pytest.mark.parametrize(("issued", "typed"), [("alice", "Alice"), ("Alice", "alice")])
async def test_a_name_in_any_case_as_the_ca_takes_it(site, issued, typed):
    lost = site.ca.issue(issued, starts=-DAY)
    await site.start()
    assert await site.request(lost) is None
    await block(site.store, name=typed, issued_before=time.time() - 2 * HOUR, by="root")
    assert await site.request(lost) is Reason.BLOCKED
    assert await site.request(site.ca.issue(issued, key=lost.key)) is Reason.BLOCKED
    assert await unblock(site.store, name=issued)
    assert await site.request(lost) is None


@pytest.mark.parametrize(
    "order",
    [
        {},
        {"name": ""},
        {"name": "a/b"},
        {"serial": "alice"},
        {"name": "alice", "serial": "1"},
        {"serial": "1", "issued_before": 1e9},
        {"name": "alice", "issued_before": float("nan")},
        {"name": "alice", "note": "x" * 501},
    ],
)
async def test_a_block_that_could_match_nobody_is_refused(site, order):
    with pytest.raises(Refused) as refused:
        await block(site.store, by="root", **order)
    assert refused.value.reason is Reason.BAD_REQUEST
    assert await list_blocks(site.store) == []


async def test_issued_before_now_parts_our_cas_certificates_at_that_moment(site):
    ca = Authority.create(site.folder / "ca", "Ours")

    def issue(folder):
        ca.issue("alice", Grant(allow=(Selector(Kind.TOOL, "echo"),)), site.folder / folder)
        leaf = read_certificates(site.folder / folder / "cert.pem")[0]
        return SimpleNamespace(der=leaf.public_bytes(Encoding.DER))

    await site.start(ca=(site.folder / "ca/ca.pem",), crl=[site.folder / "ca/crl.pem"])
    lost = issue("lost")
    await block(site.store, name="alice", issued_before=time.time(), by="root")
    replacement = issue("replacement")
    assert await site.request(lost) is Reason.BLOCKED
    assert await site.request(replacement) is None


async def test_another_cas_certificate_gets_no_allowance_for_backdating(site):
    await site.start()
    lost = site.ca.issue(starts=0)
    await block(site.store, name="alice", issued_before=time.time(), by="root")
    assert await site.request(lost) is Reason.BLOCKED
    assert await site.request(site.ca.issue(starts=0)) is None


async def test_blocking_again_never_narrows(site):
    await site.start()
    await block(site.store, name="alice", by="root")
    kept = await block(site.store, name="alice", issued_before=time.time() - DAY, by="eve")
    assert (kept["by"], kept["issued_before"]) == ("root", None)
    assert await site.request(site.ca.issue()) is Reason.BLOCKED


@pytest.mark.parametrize("by_serial", [True, False])
async def test_a_renewal_does_not_free_a_blocked_key(site, by_serial):
    lost = site.ca.issue(starts=-DAY)
    target = {"serial": lost.serial} if by_serial else {"name": "alice"}
    limit = {} if by_serial else {"issued_before": time.time() - 2 * HOUR}
    await site.start()
    assert await site.request(lost) is None
    await block(site.store, by="root", **target, **limit)
    await site.trust.refresh()
    renewal = site.ca.issue(key=lost.key)
    assert await site.request(renewal) is Reason.BLOCKED
    await site.restart()
    assert await site.request(renewal) is Reason.BLOCKED
    assert "blocked" in (await site.trust.publish(b"", renewal.pem))["skipped"][0]
    assert await site.request(site.ca.issue()) is None
    await unblock(site.store, **target)
    assert await site.request(renewal) is None


async def test_a_published_renewal_of_an_unseen_key_counts_as_old(site):
    lost, replacement = site.ca.issue(starts=-DAY), site.ca.issue(starts=-2 * HOUR)
    of_lost, of_replacement = (site.ca.issue(key=each.key) for each in (lost, replacement))
    await site.start()
    await block(site.store, name="alice", issued_before=time.time() - 3 * HOUR, by="root")
    await site.trust.publish(b"", of_lost.pem + of_replacement.pem)
    assert await site.request(of_lost) is Reason.BLOCKED
    assert await site.request(replacement) is None
    assert await site.trust.renewal_for(site.caller(replacement)) == of_replacement.pem
    assert await site.request(of_replacement) is None
    assert await site.request(of_lost) is Reason.BLOCKED


async def test_a_caller_with_no_certificate_is_blocked_by_name(site):
    trust, caller = await site.start(), Caller(name="alice", grants=(Grant(),))
    trust.check(caller, time.time())
    await block(site.store, name="alice", by="root")
    await trust.refresh()
    with pytest.raises(Refused, match="blocked"):
        trust.check(caller, time.time())


async def test_changed_blocks_that_cannot_be_read_refuse_everyone(site, monkeypatch):
    def fail(lock):
        raise sqlite3.OperationalError("gone")

    await site.start()
    await block(site.store, name="alice", by="root")
    with monkeypatch.context() as patch:
        patch.setattr(site.store.database, "transaction", fail)
        for _ in range(2):
            with pytest.raises(Refused, match="cannot reach its store"):
                await site.trust.refresh()
    assert await site.request(site.ca.issue()) is Reason.BLOCKED


async def test_reading_the_blocks_takes_as_many_queries_however_many_there_are(site, monkeypatch):
    trust, queries, execute = await site.start(), [], site.store.database._execute
    monkeypatch.setattr(
        site.store.database, "_execute", lambda *query: queries.append(query) or execute(*query)
    )

    async def queries_after(count):
        more = [new_block(name=f"n{number}", by="root") for number in range(count)]
        await site.store.transact(lambda records: put_back(records, more))
        queries.clear()
        await trust.refresh()
        return len(queries)

    assert 0 < await queries_after(1) == await queries_after(1000)


@pytest.mark.parametrize("value", [b"", b"\xff\x00", b"\x01", b"\xa0", "text"])
async def test_a_damaged_record_never_lifts_a_block(site, value):
    lost, bob = site.ca.issue(starts=-DAY), site.ca.issue("bob", starts=-DAY)
    await site.start()
    assert await site.request(lost) is await site.request(bob) is None
    await block(site.store, name="alice", issued_before=time.time() - 2 * HOUR, by="root")
    await block(site.store, serial=bob.serial, by="root")
    await site.trust.refresh()
    damage = "UPDATE records SET value = ? WHERE kind IN (?, ?)"
    await site.store.transact(lambda records: records.execute(damage, (value, KIND, SEEN)))
    await site.restart()
    for holder in (lost, site.ca.issue(), bob, site.ca.issue("bob", key=bob.key)):
        assert await site.request(holder) is Reason.BLOCKED
    assert [entry["note"] for entry in await list_blocks(site.store)] == [
        "its record is damaged"
    ] * 2
    assert await unblock(site.store, name="alice")
    assert await site.request(lost) is None
