from dataclasses import replace

import pytest

from mtlsgw.sandbox import host, kernel, process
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


@pytest.fixture(params=["namespaces", "no own /proc", "no namespaces"])
def namespaces(request, monkeypatch):
    """Act as on each kind of host."""
    found = host.namespaces()
    if request.param == "no namespaces":
        found = host.Namespaces(why="they are forbidden")
    elif found.why:
        pytest.skip(found.why)
    elif request.param == "no own /proc":
        found = replace(found, processes=False, why="/proc is covered")
    monkeypatch.setattr(host, "namespaces", lambda: found)
    return found


@pytest.fixture
def hidden(namespaces):
    """The error for a path that is not allowed, on each kind of host."""
    return "ENOENT" if namespaces.files else "EACCES"
