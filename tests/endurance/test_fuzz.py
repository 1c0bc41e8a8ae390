"""The fuzzers' checks as ordinary tests: on their seeds, and on each input that found a fault."""

import pytest

from mtlsgw.protocol.backend_side import parse_line
from mtlsgw.protocol.messages import decoded
from tests.endurance.fuzz import targets

FINDINGS = {
    "a result that is not UTF-8": ("backend_lines", b'{"id":1,"result":{"a":"\xe9"}}'),
    "half an emoji": ("backend_lines", rb'{"jsonrpc":"2.0","id":1,"result":{"a":"\ud83d"}}'),
    "true as an error's code": ("backend_lines", b'{"id":1,"error":{"code":true,"message":""}}'),
    "true as the progress token 1": (
        "backend_lines",
        b'{"method":"notifications/progress","params":{"progressToken":true}}',
    ),
    "a long line that ends in small reads": ("framing", b"\x01" + bytes(range(11, 162)) * 2),
}


@pytest.mark.parametrize("name", targets.NAMES)
def test_seeds(name):
    target = targets.load(name)
    for seed in (b"", *target.SEEDS):
        target.check(seed)


@pytest.mark.parametrize(("name", "data"), FINDINGS.values(), ids=FINDINGS)
def test_findings(name, data):
    targets.load(name).check(data)


def test_only_the_broken_characters_of_a_result_are_replaced():
    line = parse_line(
        rb'{"id":1,"result":{"a":"\uD83D\uDE00 \\ud83d \ude00\ud83d ' b'\xff\xc3\xa9"}}'
    )
    assert decoded(line.result["a"]) == "😀 \\ud83d \ufffd\ufffd \ufffdé"
