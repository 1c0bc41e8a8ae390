"""Every change to a log is found, and the first bad record named."""

import hashlib
import json

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtlsgw.audit.format import MAX_UNSIGNED
from mtlsgw.audit.verify import verify
from tests.audit.logs import call, events, lines, open_log, records, verified

DAY = 86400


@pytest.fixture
async def chain(log):
    """Records 1, 6, 11, 16 and 17 are checkpoints."""
    for _ in range(3):
        call(log)
        call(log, "bob")
        await log.maintain()
    log.close()
    return lines(log)


def bad(log, lines, *heads, **options):
    return [problem.seq for problem in verify(lines, log.public_key, heads, **options).problems]


def rehashed(lines):
    """What someone without the key can do, written from docs/reference/audit-format.md alone."""
    previous, result = "0" * 64, []
    for seq, line in enumerate(lines, 1):
        record = json.loads(line) | {"seq": seq}
        del record["hash"]
        if "prev" in record:
            record["prev"] = previous
        content = json.dumps(record, separators=(",", ":"))[:-1]
        previous = hashlib.sha256((previous + content).encode()).hexdigest()
        result.append(f'{content},"hash":"{previous}"}}'.encode())
    return result


async def test_the_documented_format_is_the_real_one(log, chain):
    assert rehashed(chain) == chain
    content = chain[-1][: chain[-1].rindex(b',"signature":"')]
    signature = bytes.fromhex(json.loads(chain[-1])["signature"])
    log.public_key.verify(signature, b"mtlsgw audit checkpoint\n" + content)
    report = verify(iter(chain), log.public_key)
    assert (report.ok, report.first, report.signed_through, report.closed) == (True, 1, 17, True)


@settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_any_changed_byte_names_its_record(tmp_path, data):
    log = open_log(tmp_path)
    if log.head.seq == 1:
        call(log)
        log.event("reload")
    log.close()
    chain = lines(log)[:6]
    index = data.draw(st.integers(0, 3))
    line = bytearray(chain[index])
    line[data.draw(st.integers(0, 10_000)) % len(line)] ^= data.draw(st.integers(1, 255))
    chain[index] = bytes(line)
    assert bad(log, chain)[0] == index + 1 or (index == 0 and bad(log, chain))


async def test_removed_repeated_and_swapped_records(log, chain):
    assert bad(log, chain[:7] + chain[8:]) == [8]
    assert bad(log, chain[:8] + chain[7:]) == [9]
    assert bad(log, [*chain[:7], chain[8], chain[7], *chain[9:]]) == [8]
    assert bad(log, [*chain[:7], b"junk", *chain[7:]]) == [8]
    assert bad(log, chain[5:]) == [1]
    assert bad(log, chain + chain)[0] == 18
    assert bad(log, []) == [1]


async def test_checking_goes_on_after_a_bad_record(log, chain):
    assert bad(log, chain[:2] + chain[3:12] + chain[13:]) == [3, 13]


async def test_rewriting_the_hashes_fails_at_the_signature(log, chain):
    chain[8] = chain[8].replace(b"bob", b"eve")
    report = verify(rehashed(chain), log.public_key)
    assert [(p.seq, "checkpoint 11" in p.text) for p in report.problems] == [(7, True)]


def test_stripping_the_checkpoints_does_not_make_a_long_unsigned_end(log):
    for _ in range(MAX_UNSIGNED):
        call(log)
    assert verified(log).ok
    first, *rest = lines(log)
    assert bad(log, rehashed([first, *(line for line in rest if b"signature" not in line)])) == [2]


async def test_another_key_is_one_clear_problem(chain):
    (problem,) = verify(chain, Ed25519PrivateKey.generate().public_key()).problems
    assert "wrong key" in problem.text


async def test_a_head_shows_a_cut_off_end(log, chain):
    assert bad(log, chain[:11]) == []
    assert bad(log, chain[:11], log.head) == [12]
    assert bad(log, chain, log.head) == []
    assert bad(log, chain, log.head._replace(hash="0" * 64)) == [17]
    assert bad(log, chain, log.head._replace(chain="0" * 16)) == [1]


async def test_an_unfinished_last_line_is_only_noted(log, chain):
    report = verify([*chain[:12], chain[12][:90]], log.public_key)
    assert (report.ok, report.last, report.signed_through) == (True, 12, 11)
    assert report.notes[0].seq == 13


async def test_a_stretch_can_be_checked_alone(log, chain):
    assert verify(chain[3:], log.public_key, partial=True).first == 6
    assert bad(log, chain[3:], partial=True) == []
    assert bad(log, chain[3:8] + chain[9:], partial=True) == [9]


async def test_line_ends_and_a_bom_change_nothing(log, chain):
    saved = [b"\xef\xbb\xbf" + chain[0], *chain[1:], b""]
    assert verify((line + b"\r\n" for line in saved), log.public_key).signed_through == 17


async def test_lines_can_be_examined_further(log, chain):
    assert bad(log, chain[:6], examine=lambda line: b"bob" in line and "is Bob's") == [4, 5]


@pytest.fixture
async def month(tmp_path, clock):
    log = open_log(tmp_path / "month", keep=10 * DAY)
    for _ in range(30):
        call(log)
        clock.now += DAY + 1
        await log.maintain()
    yield log
    log.close()


async def test_pruning_keeps_what_was_asked_and_stays_verifiable(month):
    report = verified(month)
    assert report.ok and report.first > 1 and "audit_pruned" in events(month)
    assert len(records(month, "decision")) == 10
    assert records(month, "checkpoint")[-1]["totals"]["allowed"] == 30


async def test_removing_the_oldest_file_is_not_taken_for_pruning(month):
    first = verified(month).first
    min(month.folder.glob("audit-*")).unlink()
    assert [problem.seq for problem in verified(month).problems] == [first]


async def test_rotation_keeps_the_chain_and_an_idle_log_still(tmp_path, clock):
    log = open_log(tmp_path, rotate=100)
    for _ in range(5):
        call(log)
        clock.now += 1000 * DAY
        await log.maintain()
        await log.maintain()
    files = sorted(log.folder.glob("audit*"))
    assert len(files) == 6 and verified(log).ok and verified(log).first == 1
    files[2].unlink()
    assert [problem.seq for problem in verified(log).problems] == [9]
    log.close()
