"""A gateway with no sweep, callers who can lose their validity, and ways to make a request wait."""

import http.client
import itertools
import json
import os
import signal
import sqlite3
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

from tests.console.parts import GRANTS
from tests.controls.scenario import EVERY_TOOL, HELD
from tests.support.gateway import MODERN, PATIENCE, Answer, eventually, tls_context

HERE = Path(__file__).parent
SHORT_LIFETIME = 4  # Seconds, in which a test must get its request to the point where it waits.
EVERYTHING = {"tools": ["*/*"], "resources": ["b"], "prompts": ["b"]}
BARRIER = "barrier"


class Site:
    """One daemon for many tests. Each caller has its own name, child processes and records."""

    def __init__(self, gateway):
        self.gateway = gateway
        self.files = gateway.folder / "files"
        self.files.mkdir()
        self.names = (f"person{n}" for n in itertools.count())
        tools = {
            "destroy": HELD,
            "rated": {"rate": "100/s"},
            "write": {"read_back": {"tool": "echo", "arguments": {"text": "read back"}}},
            "read_files": {"arguments": {"paths": {"under": str(self.files)}}},
        }
        pausing = [sys.executable, "-S", str(HERE / "pausing_backend.py")]
        own = {"record": "{{cert:name}}"}
        backends = {
            "b": gateway.backend(**own, command=pausing, tools=tools, allow_roots=True),
            "legacy": gateway.backend(**own, prefix="legacy_"),
            "modern": gateway.backend("--modern", **own, prefix="modern_"),
        }
        path = filter(None, [str(HERE / "no_sweep"), os.environ.get("PYTHONPATH")])
        gateway.start(
            {"PYTHONPATH": os.pathsep.join(path)},
            backends=backends,
            approvals={"wait": "0s"},
            limits={"rate": "10000/s", "total_children": 12},
        )
        self.admin = gateway.client("admin", **GRANTS["admin"])
        self.approver = gateway.client("approver", approves=EVERY_TOOL)

    def api(self, client, path, **body):
        response = client.http.request(
            "POST" if body else "GET", f"/api/v1/{path}", json=body or None
        )
        assert response.status_code == 200, response.text
        return response.json()

    def approve(self, approval, by=None):
        ruled = self.api(by or self.approver, "approvals/decide", id=approval, approve=True)
        assert ruled["decided_by"]

    def state_of(self, approval):
        return self.api(self.approver, "approvals/show", id=approval)["state"]

    def catch_up(self):
        """Return when the daemon has acted on all that it was sent.

        It has one event loop, which serves every readable socket in each pass. Each round trip
        takes it several passes.
        """
        for _ in range(5):
            self.api(self.admin, "whoami")

    @contextmanager
    def suspended(self):
        """Stop the daemon's process, so that a wait with a time limit cannot end early."""
        self.gateway.process.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(self.gateway.process.pid, os.WUNTRACED)
            yield
        finally:
            self.gateway.process.send_signal(signal.SIGCONT)

    @contextmanager
    def store_locked(self):
        store = sqlite3.connect(self.gateway.state / "store.db", PATIENCE, isolation_level=None)
        with closing(store):
            store.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def slow_paths(self, name):
        """Paths that would take minutes to resolve, until the block ends and shortens them."""
        folder = self.files / name
        (folder / "d").mkdir(parents=True)
        for step in range(50):
            (folder / f"step{step}").symlink_to("d/../" * 200 + f"step{step + 1}")
        (folder / "step50").symlink_to("d")
        (folder / "link").symlink_to("step0")
        (folder / "shortcut").symlink_to("d")
        try:
            yield [f"{folder}/link/{n}" for n in range(1000)]
        finally:
            (folder / "shortcut").replace(folder / "link")


class Person:
    """A caller who is to lose validity for `reason`: "revoked", "blocked", "expired" or None."""

    def __init__(self, site, reason, version=MODERN, capabilities=None, **granted):
        self.site, self.gateway, self.reason = site, site.gateway, reason
        self.name = next(site.names)
        self.cleanup = ExitStack()
        self._granted = granted or EVERYTHING
        lifetime = SHORT_LIFETIME if reason == "expired" else 3600
        identity = self.gateway.issue(self.name, lifetime, **self._granted)
        self.client = self.gateway.connect(identity, version, capabilities)
        self._certificate = site.api(self.client, "whoami")

    def lose_validity(self):
        """Only this certificate does: the name can get another."""
        if self.reason == "revoked":
            self.gateway.ca.revoke(self.name)
        elif self.reason == "blocked":
            self.site.api(self.site.admin, "block", serial=self.serial)
        else:
            end = datetime.fromisoformat(self._certificate["not_after"]).timestamp()
            assert time.time() < end, "the certificate expired before the request began to wait"
            eventually(lambda: time.time() > end + 0.01)

    @property
    def serial(self):
        return self._certificate["serial"]

    def with_new_certificate(self):
        """A valid client of the same name, and so of the same child processes."""
        return self.gateway.client(self.name, **self._granted)

    def regain_validity(self):
        """Returns a client that is valid again."""
        if self.reason != "blocked":
            return self.with_new_certificate()
        self.site.api(self.site.admin, "unblock", serial=self.serial)
        return self.client

    def start_child(self):
        assert self.client.call("echo", text=BARRIER).reason is None
        assert self.client.tools()  # The child has now been asked for its lists, too.

    @contextmanager
    def backend_paused_at(self, method):
        """Gives a function that returns when this person's child has got there."""
        pause = self.gateway.records / f"{self.name}.pause"
        before = len(self.gateway.received(self.name, method))
        pause.write_text(method)
        try:
            yield lambda: eventually(lambda: self.gateway.received(self.name, method)[before:])
        finally:
            pause.unlink()

    def received(self, method="tools/call", prefix=""):
        """All that the child was sent. A call of our own goes last, so none is still on its way."""
        assert self.with_new_certificate().call(f"{prefix}echo", text=BARRIER).reason is None
        assert self.gateway.received(self.name), "the child keeps no record"
        messages = self.gateway.received(self.name, method)
        return [m for m in messages if m.get("params", {}).get("arguments") != {"text": BARRIER}]

    def begin(self, method, params, meta=None, finish=True):
        body, routing = self.client.compose(method, params, meta)
        return self.post(body, routing, finish=finish)

    def begin_call(self, tool, meta=None, **arguments):
        return self.begin("tools/call", {"name": tool, "arguments": arguments}, meta)

    def post(self, body, headers=None, path="/mcp", finish=True):
        """Send a request, or all but its last byte, and let the daemon take it as far as it can."""
        request = OpenRequest(self.gateway.port, self.client.identity)
        self.cleanup.callback(request.close)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        request.start(path, self.client.headers | (headers or {}), content)
        if finish:
            request.finish()
        self.site.catch_up()
        return request


class OpenRequest:
    """An HTTP/1.1 request on a connection of its own, whose reply is read later."""

    def __init__(self, port, identity):
        self._connection = http.client.HTTPSConnection(
            "127.0.0.1", port, context=tls_context(identity), timeout=PATIENCE
        )
        # After this, the daemon has done with the handshake and waits for the next request.
        self._connection.request("GET", "/api/v1/whoami")
        self._response = self._connection.getresponse()
        reply = self._response.read()
        assert self._response.status == 200, reply
        self._response = None

    def start(self, path, headers, content):
        headers = headers | {"content-length": str(len(content))}
        self._connection.request("POST", path, content[:-1], headers)
        self._last_byte = content[-1:]

    def finish(self):
        self._connection.send(self._last_byte)

    def fileno(self):
        return self._connection.sock.fileno()

    @property
    def response(self):
        self._response = self._response or self._connection.getresponse()
        return self._response

    def next_message(self):
        if "event-stream" not in self.response.headers.get("content-type", ""):
            return json.loads(self.response.read() or "{}")
        return next(json.loads(line[5:]) for line in self.response if line.startswith(b"data:"))

    def answer(self):
        """The next message that is no progress report. Of a batch's replies, the last."""
        while True:
            message = self.next_message()
            message = message[-1] if isinstance(message, list) else message
            if message.get("method") != "notifications/progress":
                head = SimpleNamespace(status_code=self.response.status, headers={})
                return Answer(head, [message])

    def close(self):
        if self._response:
            self._response.close()
        self._connection.close()
