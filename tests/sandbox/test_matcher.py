import pytest

from mtlsgw.secrets.scrub import STEP, Matcher


@pytest.mark.parametrize("before", range(STEP - 7, STEP + 2))
def test_a_pattern_is_found_across_the_boundary_between_pieces(before):
    matcher = Matcher([b"secret", b"absent"])
    assert matcher.any_in(b"." * before + b"secret" + b"." * STEP)
    assert not matcher.any_in(b"." * before + b"se.cret" + b"." * STEP)


def test_an_empty_pattern_is_everywhere_and_no_pattern_nowhere():
    assert Matcher([b""]).any_in(b"text")
    assert not Matcher([]).any_in(b"text")
