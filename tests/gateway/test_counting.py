"""Values are counted without parsing, however the text is written and wherever it is cut."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.policy.values import nested
from mtlsgw.protocol import counting
from mtlsgw.protocol.counting import counts, has_more_values

TEXT = st.text('\\",[]{}: a1e\né', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.just(-1.5e-7) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(VALUES, st.integers(1, 12), st.booleans())
def test_the_count_is_that_of_the_parsed_values(value, step, spaced):
    text = json.dumps(value, indent=1 if spaced else None).encode()
    with patch.object(counting, "STEP", step):
        *earlier, last = counts(text)
    parts = list(nested(value))
    assert last == (len(parts), sum(isinstance(part, dict | list) for part in parts))
    assert all(each.values <= last.values for each in earlier)


@pytest.mark.parametrize("number", ["1e300", "1E+23", "9" * 24, "1.0000000000000000280e-99"])
def test_a_number_that_is_slow_to_read_counts_as_many(number):
    assert has_more_values(f"[{number}]".encode(), 50)
    assert not has_more_values(f'["{number}"]'.encode(), 2)


def test_usual_numbers_count_as_one():
    numbers = [2**64, -0.00012345678901234567, 1.2345678901234567e-300, 1.0, True, False]
    assert not has_more_values(json.dumps(numbers).encode(), 7)
