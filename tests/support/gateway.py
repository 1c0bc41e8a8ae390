"""A real CA, a real `mtlsgw serve` on loopback, and plain clients of both protocol versions.

def test_echo(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice", tools=["echo"])
    assert alice.call("echo", text="hi").text == "hi"
"""

import itertools
import json
import os
import queue
import random
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import yaml

from pki.authority import Authority
from pki.grant import Grant, Kind, Selector

BACKEND = Path(__file__).with_name("backend.py")
BIN = Path(sys.executable).parent
MODERN, LEGACY = "2026-07-28", "2025-11-25"
META = "io.modelcontextprotocol/"
PATIENCE = 30
UNDER_COVERAGE = "COVERAGE_PROCESS_CONFIG" in os.environ


def eventually(condition, seconds=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def assert_no_crash(stderr):
    """Python reports an error in a finalizer, such as a ResourceWarning, as "Exception ignored"."""
    assert not re.search("(?m)Traceback|^Exception ignored", stderr), stderr[-8000:]


def let_coverage_save(process, ask_to_exit):
    """Call this before a kill that only saves time: a killed process records no coverage."""
    if UNDER_COVERAGE:
        with suppress(subprocess.TimeoutExpired, BrokenPipeError):
            ask_to_exit()
            process.wait(10)


def host_pid(pid):
    """Our id for the running process that a sandboxed backend knows by this one."""
    for process in sorted(psutil.Process().children(recursive=True), key=lambda each: -each.pid):
        with suppress(OSError):
            ids = re.search(r"NSpid:(.*)", Path(f"/proc/{process.pid}/status").read_text())[1]
            if str(pid) in ids.split()[1:]:
                return process.pid
    return pid


# Below the range that Linux gives to outgoing connections, and in another order in each process.
_ports = itertools.cycle(random.SystemRandom().sample(range(10_000, 32_768), 20_000))


def free_port():
    """A different one each time. The kernel's own choice can repeat, or go to a connection."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port


def grant(tools=(), tags=(), resources=(), prompts=(), attributes=None, **rest):
    groups = zip(Kind, (tools, tags, resources, prompts), strict=True)
    allow = tuple(Selector(kind, value) for kind, values in groups for value in values)
    return Grant(allow=allow, attributes=tuple((attributes or {}).items()), **rest)


class Gateway:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.site = self.folder / "site"  # The configuration's folder.
        self.config = self.site / "gateway.yaml"
        self.state = self.site / "state"
        self.records = self.folder / "records"
        for each in (self.site, self.records):
            each.mkdir(parents=True)
        self.ca = Authority.create(self.site / "ca", "Test CA")
        self.ca.issue_server(["localhost", "127.0.0.1"], self.site / "server")
        self.process = None
        self.cleanup = ExitStack()
        self._log = self.folder / "gateway.log"
        self._issued = itertools.count()

    def backend(self, *arguments, record="b", **settings):
        """Settings for tests/support/backend.py. `received(record)` is what it then got."""
        env = {"RECORD": str(self.records / record), **settings.pop("env", {})}
        sandbox = {"write": [str(self.records)]}
        command = [sys.executable, "-S", str(BACKEND), *arguments]
        return {"command": command, "env": env, "sandbox": sandbox, **settings}

    def received(self, record="b", method="tools/call"):
        path = self.records / record
        messages = map(json.loads, path.read_bytes().splitlines()) if path.exists() else []
        return [message for message in messages if message.get("method") == method]

    def configure(self, **settings):
        self.settings = {
            "listen": "127.0.0.1:0",
            "tls": {"cert": "server/cert.pem", "key": "server/key.pem"},
            "trust": {"ca": ["ca/ca.pem"], "crl": ["ca/crl.pem"]},
            **settings,
        }
        self.config.write_text(yaml.safe_dump(self.settings, sort_keys=False))

    def start(self, environment=None, **settings):
        if settings or not self.config.exists():
            self.configure(**settings)
        seen = len(self.log)
        with self._log.open("ab") as log:
            command = [BIN / "mtlsgw", "serve", "--config", self.config]
            env = os.environ | (environment or {})
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, env=env)

        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on (https://[\d.]+:(\d+))/mcp", self.log[seen:])

        found = eventually(listening, 60)
        self.url, self.port = found[1], int(found[2])
        return self

    def reload(self, **settings):
        """With those settings changed. Returns whether it succeeded."""
        if settings:
            self.configure(**self.settings | settings)
        seen = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        return eventually(lambda: re.search("reload(ed| failed)", self.log[seen:]))[1] == "ed"

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def close(self):
        self.cleanup.close()
        if self.process and self.process.poll() is None:
            let_coverage_save(self.process, self.process.terminate)
            self.stop(signal.SIGKILL)
        print(self.log[-8000:])
        assert_no_crash(self.log)

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def audit(self, **wanted):
        lines = (self.state / "audit" / "audit.jsonl").read_bytes().split(b"\n")[:-1]
        return [r for r in map(json.loads, lines) if wanted.items() <= r.items()]

    def issue(self, name, lifetime=3600, **granted):
        """A new identity folder. `granted` is as for `grant`."""
        out = self.folder / "people" / str(next(self._issued))
        out.parent.mkdir(exist_ok=True)
        self.ca.issue(name, grant(**granted), out, lifetime)
        return out

    def client(self, name, version=MODERN, capabilities=None, http2=True, **granted):
        identity = self.issue(name, **(granted or {"tools": ["*/*"]}))
        return self.connect(identity, version, capabilities, http2)

    def connect(self, identity, version=MODERN, capabilities=None, http2=True):
        client = Client(self.url, identity, version, capabilities or {}, http2)
        self.cleanup.callback(client.http.close)
        if version != MODERN:
            client.initialize()
        return client

    def run(self, *arguments, identity=None, input=None, program="mtlsgw"):
        """A command, in the configuration's folder; with `identity`, as that client."""
        env = {"MTLSGW_URL": self.url, "MTLSGW_IDENTITY": str(identity)} if identity else {}
        options = {"capture_output": True, "text": True, "timeout": 100, "cwd": self.site}
        command = [BIN / program, *map(str, arguments)]
        done = subprocess.run(command, input=input or "", env=os.environ | env, **options)
        assert_no_crash(done.stderr)
        return done


def tls_context(identity):
    context = ssl.create_default_context(cafile=identity / "ca.pem")
    context.load_cert_chain(identity / "cert.pem", identity / "key.pem")
    return context


class Answer:
    def __init__(self, response, messages):
        self.status, self.headers = response.status_code, response.headers
        *self.notifications, self.message = messages or [{}]
        last = self.message if isinstance(self.message, dict) else {}
        self.result, self.error = last.get("result"), last.get("error")

    @property
    def reason(self):
        if self.error:
            return self.error.get("data", {}).get("reason")
        return self.result.get("_meta", {}).get("mtlsgw/reason")

    @property
    def text(self):
        assert self.result and "content" in self.result, self.message
        return self.result["content"][0]["text"]

    @property
    def json(self):
        return json.loads(self.text)

    def __repr__(self):
        return f"Answer({self.status}, {self.message})"[:2000]


class Client:
    """Speaks the wire protocol itself, so that tests can bend it."""

    def __init__(self, url, identity, version, capabilities, http2):
        self.identity, self.version, self.capabilities = identity, version, capabilities
        verify = tls_context(identity)
        self.http = httpx2.Client(base_url=url, verify=verify, http2=http2, timeout=PATIENCE)
        self.headers = {
            "accept": "application/json, text/event-stream",
            "content-type": "application/json",
            "mcp-protocol-version": version,
        }
        self.ids = itertools.count(1)
        self.on_request = lambda request: {"result": {"action": "accept", "content": {}}}

    def initialize(self):
        info = {"name": "test", "version": "1"}
        params = {"protocolVersion": self.version, "capabilities": self.capabilities}
        self.handshake = self.request("initialize", params | {"clientInfo": info})
        self.headers["mcp-session-id"] = self.handshake.headers["mcp-session-id"]
        self.post({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def compose(self, method, params=None, meta=None):
        params, meta, headers = dict(params or {}), dict(meta or {}), {}
        if self.version == MODERN:
            meta |= {
                META + "protocolVersion": MODERN,
                META + "clientCapabilities": self.capabilities,
            }
            name = params.get("name") or params.get("uri")
            headers = {"mcp-method": method} | ({"mcp-name": name} if name else {})
        params |= {"_meta": meta} if meta else {}
        return {"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params}, headers

    def request(self, method, params=None, meta=None, headers=None):
        body, routing = self.compose(method, params, meta)
        return self.post(body, routing | (headers or {}))

    def call(self, tool, /, meta=None, **arguments):
        return self.request("tools/call", {"name": tool, "arguments": arguments}, meta)

    def tools(self):
        return [tool["name"] for tool in self.request("tools/list").result["tools"]]

    def post(self, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {k: v for k, v in (self.headers | (headers or {})).items() if v is not None}
        with self.http.stream("POST", "/mcp", content=content, headers=headers) as response:
            return Answer(response, list(self._messages(response)))

    def _messages(self, response):
        if "event-stream" not in response.headers.get("content-type", ""):
            yield from [response.json()] if response.read() else []
            return
        for line in response.iter_lines():
            if line.startswith("data:"):
                message = json.loads(line[5:])
                if "method" in message and "id" in message:
                    self.post({"jsonrpc": "2.0", "id": message["id"], **self.on_request(message)})
                yield message

    def duplicate(self):
        """The same session on a second connection, for another thread. The caller closes it."""
        other = Client(self.http.base_url, self.identity, self.version, self.capabilities, True)
        other.headers, other.ids, other.on_request = self.headers, self.ids, self.on_request
        return other

    def in_background(self, work):
        """A future for `work(client)`, which runs in a thread with a duplicate of this client."""
        duplicate = self.duplicate()

        def run():
            with closing(duplicate.http):
                return work(duplicate)

        return ThreadPoolExecutor().submit(run)

    @contextmanager
    def listening(self, uris=(), **wanted):
        """A queue of the messages on the notification stream. None marks the stream's end."""
        notifications, opened, duplicate = queue.Queue(), threading.Event(), self.duplicate()
        request = {"method": "GET", "headers": self.headers}
        if self.version == MODERN:
            wanted |= {"resourceSubscriptions": list(uris)}
            body, routing = self.compose("subscriptions/listen", {"notifications": wanted})
            request = {"method": "POST", "json": body, "headers": self.headers | routing}
        for uri in uris if self.version != MODERN else ():
            self.request("resources/subscribe", {"uri": uri})

        def read():
            with (
                suppress(httpx2.HTTPError),
                duplicate.http.stream(url="/mcp", **request) as response,
            ):
                opened.set()
                for message in duplicate._messages(response):
                    notifications.put(message)
            notifications.put(None)
            duplicate.http.close()

        threading.Thread(target=read, daemon=True).start()
        assert opened.wait(PATIENCE)
        if self.version == MODERN:
            self.acknowledged = notifications.get(timeout=PATIENCE)["params"]["notifications"]
        yield notifications
