import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.packages.registry import TOKEN, Registry

TOOLS = [str(Path(__file__).parents[2] / ".tools" / name / "bin") for name in ("node", "samples")]


@pytest.fixture
def launchers(monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([*TOOLS, os.environ["PATH"]]))


@pytest.fixture
def registry(launchers, tmp_path, monkeypatch):
    """A registry that this host's user has settings and a login for, as in a company."""
    with closing(Registry()) as registry:
        (home := tmp_path / "user").mkdir()
        (home / ".npmrc").write_text(
            f"registry={registry.url}/npm/\r\n"
            f"{registry.url.removeprefix('http:')}/npm/:_authToken=${{CORP_TOKEN}}\r\n"
        )
        logins = f"machine 127.0.0.1 login me password {TOKEN}\nmachine other login a password b\n"
        (home / ".netrc").write_text(logins)
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "npm_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("CORP_TOKEN", TOKEN)
        monkeypatch.setenv("PIP_INDEX_URL", f"{registry.url}/simple")
        monkeypatch.setenv("UV_PYTHON", os.path.realpath(sys.executable))
        registry.publish_helper(1)
        registry.publish("1.0.0")
        yield registry
