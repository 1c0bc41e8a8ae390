"""An API on loopback that records what it gets, and bridge files for it."""

import json
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import trio

from mtlsgw.bridge.load import parse_bridge
from mtlsgw.config import load_config
from mtlsgw.secrets.broker import Secrets
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store

ROOT = Path(__file__).parents[2]
PROMETHEUS = """\
agent:
  name: prometheus-bridge
  exposes:
    - name: query_prometheus
      access: read
      description: Run a PromQL query
      parameters: {query: {type: string, required: true}}
  http_bridge:
    - {tool_name: query_prometheus, method: GET, url: "http://localhost:9090/api/v1/query", \
query_params: {query: query}}
  runtime: {trust_tier: 1}
"""


@dataclass
class Seen:
    method: str
    target: str
    headers: object
    body: bytes

    @property
    def query(self):
        return parse_qsl(urlsplit(self.target).query, keep_blank_values=True)

    @property
    def json(self):
        return json.loads(self.body)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(seen := Seen(self.command, self.path, self.headers, body))
        if (answer := self.server.answer(seen)) is None:
            self.close_connection = True
            return
        status, headers, content = answer
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(OSError):
            self.send_response(status)
            for name, value in {"content-length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_OPTIONS = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def log_message(self, *_):
        pass


class Api(ThreadingHTTPServer):
    """`answer(seen)` gives a status, headers and a body, or None to hang up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.reply({"ok": True})

    def reply(self, content, status=200, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.answer = lambda seen: (status, headers, content)


@contextmanager
def serving(tls=None):
    with Api() as api:
        if tls:
            api.socket = tls.wrap_socket(api.socket, server_side=True)
        threading.Thread(target=api.serve_forever, args=[0.01], daemon=True).start()
        yield api
        api.shutdown()


def document(url, parameters=None, access=None, runtime=None, agent=None, **endpoint):
    """A file with one tool, `t`."""
    tool = {"name": "t", "parameters": parameters or {}} | ({"access": access} if access else {})
    return json.dumps(
        {
            "agent": {
                "name": "test",
                "exposes": [tool],
                "http_bridge": [{"tool_name": "t", "url": url, **endpoint}],
                "runtime": {"trust_tier": 3, **(runtime or {})},
                **(agent or {}),
            }
        },
        indent=1,
    )


def parsed(text):
    return parse_bridge(Path("api.yaml"), text.encode())


def pack(name, url):
    """A shipped pack, pointed at a server of the test's own."""
    text = (ROOT / "config" / f"{name}.yaml").read_text()
    port = {"prometheus": 9090, "ollama": 11434}.get(name, 3000)
    moved = text.replace(f"http://localhost:{port}", url)
    assert all(each.url.startswith(f"{url}/") for each in parsed(moved).agent.http_bridge)
    return moved


def store_secret(gateway, name, value, backend):
    with closing(Store.open(gateway.state)) as store:
        secrets = Secrets(load_config(gateway.config), store, Keys.load(gateway.state))
        trio.run(secrets.set, name, value)
        trio.run(secrets.grant, name, backend)
