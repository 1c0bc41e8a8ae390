"""`mtlsgw connect` as an MCP client runs it, and the messages that such a client sends."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading

from mtlsgw.protocol.messages import CAPABILITIES_KEY, MODERN, VERSION_KEY
from tests.support.gateway import PATIENCE, assert_no_crash, let_coverage_save

MTLSGW = [sys.executable, "-m", "mtlsgw"]
# An MCP client may pass no environment, so `connect` gets only what the test run itself needs.
INHERITED = ("PYTHONWARNINGS", "COVERAGE_PROCESS_CONFIG")


def mtlsgw(*arguments, **options):
    command = [*MTLSGW, *map(str, arguments)]
    options.setdefault("input", "")
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert_no_crash(done.stderr)
    return done


def enrol(gateway, name, lifetime=90 * 86400, **granted):
    """An identity folder that remembers the gateway."""
    identity = gateway.issue(name, lifetime, **(granted or {"tools": ["*/*"]}))
    (identity / "url").write_text(gateway.url)
    return identity


def legacy(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def modern(id, method, **params):
    meta = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}, **params.pop("_meta", {})}
    return legacy(id, method, **params, _meta=meta)


def notice(name, **params):
    return {"jsonrpc": "2.0", "method": f"notifications/{name}", "params": params}


def initialize(version="2025-11-25", **capabilities):
    client = {"name": "tests", "version": "1"}
    return legacy(
        "hello", "initialize", protocolVersion=version, capabilities=capabilities, clientInfo=client
    )


def text_of(answer):
    assert not answer.get("error") and not answer["result"].get("isError"), answer
    return answer["result"]["content"][0]["text"]


def reason_of(answer):
    if "error" in answer:
        return answer["error"]["data"]["reason"]
    return answer["result"]["_meta"]["mtlsgw/reason"]


class Connect:
    """A running `mtlsgw connect`, driven through its standard input and output."""

    def __init__(self, *arguments):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*MTLSGW, "connect", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: os.environ[name] for name in INHERITED if name in os.environ},
        )
        self._lines = queue.Queue()
        self.passed_over = []
        self._reader = threading.Thread(target=lambda: [*map(self._lines.put, self.process.stdout)])
        self._reader.start()

    @property
    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def send(self, *messages):
        lines = (m if isinstance(m, bytes) else json.dumps(m).encode() + b"\n" for m in messages)
        self.process.stdin.write(b"".join(lines))
        self.process.stdin.flush()

    def receive(self):
        return json.loads(self._lines.get(timeout=PATIENCE))

    def expect(self, **fields):
        """The first message with these fields, whether it has come already or not."""
        while True:
            for message in self.passed_over:
                if fields.items() <= message.items():
                    self.passed_over.remove(message)
                    return message
            self.passed_over.append(self.receive())

    def ask(self, request):
        self.send(request)
        return self.expect(id=request["id"])

    def shake_hands(self, *arguments, **capabilities):
        answer = self.ask(initialize(*arguments, **capabilities))
        self.send(notice("initialized"))
        return answer

    def finish(self):
        """Close its input. Returns the messages that nothing has looked at."""
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0, self.log
        self._reader.join()
        return self.passed_over + [self.receive() for _ in range(self._lines.qsize())]

    def close(self):
        let_coverage_save(self.process, self.process.stdin.close)
        self.process.kill()
        self.process.wait()
        self._reader.join()
        log = self.log
        for file in (self.process.stdin, self.process.stdout, self._log):
            file.close()
        assert_no_crash(log)
