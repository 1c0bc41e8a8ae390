import pytest

from mtlsgw.secrets.scrub import STEP, Matcher


@pytest.mark.parametrize("before", range(STEP - 7, STEP + 2))
def test_a_needle_is_found_across_the_seam_between_pieces(before):
    needles = Matcher([b"secret", b"absent"])
    assert needles.any_in(b"." * before + b"secret" + b"." * STEP)
    assert not needles.any_in(b"." * before + b"se.cret" + b"." * STEP)


def test_an_empty_needle_is_everywhere_and_no_needle_nowhere():
    assert Matcher([b""]).any_in(b"text")
    assert not Matcher([]).any_in(b"text")
