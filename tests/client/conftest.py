from contextlib import ExitStack, closing

import pytest

from pki.authority import Authority
from tests.client.fake_gateway import FakeGateway
from tests.client.stdio_client import Connect
from tests.support.gateway import Gateway, grant


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test reads or writes the configuration of whoever runs it."""
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    for name in ("XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("URL", "IDENTITY", "PASSPHRASE_FILE"):
        monkeypatch.delenv(f"MTLSGW_{name}", raising=False)
    return folder


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """One gateway for a module's tests, each of which has identities of its own."""
    with closing(Gateway(tmp_path_factory.mktemp("running"))) as gateway:
        yield gateway.start(backends={"b": gateway.backend()}, limits={"rate": "10000/s"})


@pytest.fixture
def connect():
    with ExitStack() as started:
        yield lambda *arguments: started.enter_context(closing(Connect(*arguments)))


@pytest.fixture
def fake_gateway_ca(tmp_path):
    return Authority.create(tmp_path / "fake-ca")


@pytest.fixture
def fake_gateway(fake_gateway_ca, tmp_path):
    """Its `identity` is a folder that it accepts."""
    fake_gateway_ca.issue_server(["127.0.0.1"], tmp_path / "fake")
    with closing(FakeGateway(tmp_path / "fake")) as server:
        server.identity = tmp_path / "pat"
        fake_gateway_ca.issue("pat", grant(["echo"]), server.identity, url=server.url)
        yield server


@pytest.fixture
def relay(fake_gateway, connect):
    return connect("--identity", fake_gateway.identity)
