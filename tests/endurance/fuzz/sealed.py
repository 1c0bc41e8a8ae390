"""A seal opens to what went in, only unchanged, under its key and for what it was bound to.

An input is three lines: a JSON value, another, and bytes with which to damage the seal.
"""

from contextlib import suppress
from itertools import zip_longest

from mtlsgw.protocol.messages import Message, parse_body
from mtlsgw.protocol.refusals import Refused
from mtlsgw.protocol.sealing import BrokenSeal, Sealer
from tests.endurance.fuzz.oracle import same

SEALER, OTHER_KEY = Sealer(bytes(32)), Sealer(b"k" * 32)
SEEDS = [
    b'{"a":1,"b":[true,null]}\n{"b":[true,null],"a":1}\n\0\0\0',
    b"1\n1.0\n\1",
    b'["ab","c"]\n["a","bc"]\nAQ==',
    b"18446744073709551616\n0.1\n" + bytes(40),
]
WORDS = [b"-0.0", b"1e300", b"true", b"[]", b"{}", b'""', b"=", b"\0" * 8, b"9" * 20]


def _as_a_client_sends(text):
    body = b'{"jsonrpc":"2.0","method":"m","params":{"v":%b}}' % text
    with suppress(Refused):
        if isinstance(message := parse_body(body, 200), Message):
            return message.params


def _opened(open, *arguments):
    with suppress(BrokenSeal):
        return [open(*arguments)]


def check(data):
    *texts, damage = [*data.split(b"\n", 2), b"", b""][:3]
    value, other = map(_as_a_client_sends, texts)
    assert same(SEALER.open_text(SEALER.seal_text(value, other), other), value)
    sealed = SEALER.seal(other, value)
    assert bool(_opened(SEALER.open, sealed, other)) == same(value, other)
    assert not _opened(OTHER_KEY.open, sealed, value)
    changed = bytes(a ^ b for a, b in zip_longest(sealed, damage, fillvalue=0))
    for forged in (changed, sealed[: len(damage)]):
        assert bool(_opened(SEALER.open, forged, value)) == (forged == sealed)
    # Not under SEALER, whose true seals the fuzzer learns from the comparisons above.
    assert not _opened(OTHER_KEY.open, damage, value)
    for text in (damage, damage.decode(errors="replace")):
        assert not _opened(OTHER_KEY.open_text, text, value)
