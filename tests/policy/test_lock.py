import pytest

from mtlsgw.catalog import lock
from pki.errors import UserError
from tests.policy.parts import caller, definition, make_catalog, names, refusal

REVIEWED = {name: definition(name, x={"default": 1}) for name in ("same", "changed", "gone")}
OFFERED = [REVIEWED["same"], definition("changed", x={"default": True}), definition("new")]


def test_new_and_changed_tools_are_withheld():
    found = make_catalog(b={"offers": OFFERED, "locked": REVIEWED})
    assert names(found, caller()) == ["same"]
    assert "has changed since" in refusal(found, {}, name="changed").detail
    assert len(found.problems()) == 2
    assert names(make_catalog(b={"offers": OFFERED, "locked": {}}), caller()) == []


def test_a_lock_fixes_which_names_a_backend_holds():
    other = {"offers": ["changed", "new", "gone"]}
    found = make_catalog(a={"offers": OFFERED, "locked": REVIEWED}, b=other)
    assert names(found, caller()) == ["same", "new", "b_changed", "b_gone"]


def test_differences():
    found = lock.differences(REVIEWED, {each["name"]: each for each in OFFERED})
    changes = [(each.tool, each.change) for each in found]
    assert changes == [("changed", "changed"), ("gone", "removed"), ("new", "added")]
    assert [line[1:].strip() for line in found[0].lines() if line[0] in "+-"] == [
        '"default": 1',
        '"default": true',
    ]


def test_the_file_hides_no_character_and_survives_an_editor():
    locked = {"b": {"t": {"name": "t", "description": "a\u202e\U000e0041", "n": [2**70, 1.0]}}}
    content = lock.render(lock.LockFile(locked))
    assert content.isascii()
    assert lock.render(lock.parse(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))) == content


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "damaged"),
        (b"\xff", "damaged"),
        (b'{"version": 1}', "damaged"),
        (b'{"version": 3}', "newer"),
    ],
)
def test_a_file_that_cannot_be_read_is_an_error(content, words):
    with pytest.raises(UserError, match=words):
        lock.parse(content)
