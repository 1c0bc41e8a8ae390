"""Each person's folders are closed to the host's other users."""

import stat

from mtlsgw.sandbox.homes import make_home, make_private


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_home_that_was_opened_is_closed_again(tmp_path):
    make_home(home := tmp_path / "homes" / "b" / "alice")
    home.chmod(0o755)
    make_home(home)
    assert mode(home) == 0o700


def test_missing_parents_are_private_and_a_links_target_is_left_alone(tmp_path):
    make_private(tmp_path / "alice" / "data")
    assert mode(tmp_path / "alice") == mode(tmp_path / "alice" / "data") == 0o700
    (tmp_path / "alice").chmod(0o755)
    (tmp_path / "bob").symlink_to("alice")
    make_private(tmp_path / "bob")
    assert mode(tmp_path / "alice") == 0o755
