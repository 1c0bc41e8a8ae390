import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.protocol.visible import visible, visible_value


@pytest.mark.parametrize("hidden", "\u202e\u2066\u200b\u00ad\u00a0\ufe0f\u3164\U000e0041\r\t\x7f⟦")
def test_what_would_not_show_is_numbered(hidden):
    assert visible_value(f"a{hidden}b") == f"a⟦U+{ord(hidden):04X}⟧b"
    assert hidden not in visible_value({hidden: [hidden]}).replace("⟦U+", "")


def test_ordinary_text_stays():
    assert visible_value("Grüße, 世界 <b>\nسلم") == "Grüße, 世界 <b>\nسلم"
    assert visible("a\nb") == "a⟦U+000A⟧b"


def test_a_string_cannot_pass_for_another_value():
    values = [1, "1", None, "null", "", '""', [], "[]", "a", "a ", '"a "', True, "true"]
    assert len(set(map(visible_value, values))) == len(values)


@settings(derandomize=True)
@given(st.text())
def test_all_that_is_shown_prints(text):
    assert visible(text).isprintable()
    assert visible_value(text).replace("\n", "").isprintable()
