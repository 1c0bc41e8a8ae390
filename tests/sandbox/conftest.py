import pytest

from mtlsgw.sandbox import kernel, process
from tests.sandbox.site import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.3)
    site = Site(tmp_path.resolve())
    yield site
    site.store.close()


@pytest.fixture
def use_abi(monkeypatch):
    """Act as on a kernel that offers only that version of Landlock."""
    offered = kernel.abi()

    def use(version):
        if version > offered:
            pytest.skip(f"this kernel offers Landlock ABI {offered}")
        monkeypatch.setattr(kernel, "abi", lambda: version)

    return use
