"""Published clients get from published servers, through the gateway, what they get without it."""

import json
import re
import subprocess

import pytest

from tests.interop.clients import CLIENTS
from tests.interop.servers import SERVERS
from tests.support.gateway import BIN, LEGACY, META, MODERN, Gateway

pytestmark = pytest.mark.outside

# What tells of the version, of caching or of who answered, and so has to differ.
ENVELOPE = {"resultType", "ttlMs", "cacheScope", META + "serverInfo"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    return {name: make(tmp_path_factory.mktemp(name)) for name, make in SERVERS.items()}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, servers):
    """All five at once, each in its sandbox."""
    gateway = Gateway(tmp_path_factory.mktemp("gateway"))
    backends = {
        name: {"command": s.command, "env": s.env, "sandbox": {"write": [str(s.folder)]}}
        for name, s in servers.items()
    }
    try:
        yield gateway.start(backends=backends)
    finally:
        gateway.close()


def identity_for(gateway, name):
    return gateway.issue("ada", tools=[f"{name}/*"], resources=[name], prompts=[name])


def substance(played):
    def bare(message):
        meta = {k: v for k, v in message.get("_meta", {}).items() if k not in ENVELOPE}
        return {k: v for k, v in message.items() if k not in ENVELOPE} | {"_meta": meta}

    text = json.dumps([*map(bare, played["answers"]), *played["asked"]], ensure_ascii=False)
    return json.loads(re.sub(r"\d{4}-\d\d-\d\dT|\w{3,6}day\b", "", text))  # Midnight may pass.


# The Python SDK leaves an event stream without closing the generators that read it.
@pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")
@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("name", SERVERS)
def test_lists_and_results_equal_the_servers_own(name, client, servers, gateway):
    (play, version), server = CLIENTS[client], servers[name]
    expected = substance(play({"command": server.command, "env": server.env}, server.script))
    assert [words for words in server.evidence if words not in str(expected)] == []
    if client == "typescript-modern":
        # It drops this field when it speaks the version that lacks it.
        for tool in expected[0]["tools"]:
            tool.pop("execution", None)

    identity, url = str(identity_for(gateway, name)), f"{gateway.url}/mcp"
    connect = [str(BIN / "mtlsgw"), "connect", "--url", url, "--identity", identity]
    for route in ({"url": url, "identity": identity}, {"command": connect, "env": {}}):
        played = play(route, server.script)
        assert played["version"] == version
        assert substance(played) == expected, route


class Curl:
    def __init__(self, gateway, identity):
        self.command = [
            "curl",
            "--http2",
            "--silent",
            "--show-error",
            "--include",
            "--noproxy",
            "*",
        ]
        self.command += ["--cacert", identity / "ca.pem", "--cert", identity / "cert.pem"]
        self.command += ["--key", identity / "key.pem", f"{gateway.url}/mcp"]

    def post(self, method, params, **headers):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        options = [f"-H{name.replace('_', '-')}: {value}" for name, value in headers.items()]
        output = subprocess.check_output([*self.command, *options, "--json", body], text=True)
        head, _, body = output.partition("\n\n")
        assert head.startswith("HTTP/2 200"), output
        return head, json.loads(body)["result"]

    def call(self, version, params):
        if version == MODERN:
            meta = {META + "protocolVersion": MODERN, META + "clientCapabilities": {}}
            params, headers = (
                params | {"_meta": meta},
                {"mcp_method": "tools/call", "mcp_name": params["name"]},
            )
        else:
            hello = {
                "protocolVersion": version,
                "capabilities": {},
                "clientInfo": {"name": "curl", "version": "1"},
            }
            head, _ = self.post("initialize", hello)
            headers = {"mcp_session_id": re.search(r"mcp-session-id: (\S+)", head)[1]}
        return self.post("tools/call", params, mcp_protocol_version=version, **headers)[1]


@pytest.mark.parametrize("version", [MODERN, LEGACY])
@pytest.mark.parametrize("name", ["everything", "time"])
def test_curl_over_http2(name, version, servers, gateway):
    _, first_call = servers[name].script[1]
    result = Curl(gateway, identity_for(gateway, name)).call(version, first_call)
    assert servers[name].evidence[0] in result["content"][0]["text"]
