"""Several real gateways on one database, and the sample HAProxy in front of them."""

import json
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx2

from pki.grant import Role
from tests.store.server import PASSWORD
from tests.support.gateway import Gateway, eventually, free_port

SAMPLE = Path(__file__).parents[2] / "config" / "haproxy.cfg"
KEY = "5e" * 32
FLEET = {"store": "{{secret:store-url}}", "store_key": "{{secret:store-key}}"}


def give_secrets(gateway, url, key=KEY):
    (keys := gateway.state / "keys").mkdir(parents=True, exist_ok=True)
    (keys / "store-url.secret").write_text(url + "\n")
    (keys / "store-key.secret").write_text(key + "\n")


class Node(Gateway):
    """It has its own folder, so its own copy of the CRL too."""

    def __init__(self, folder, first):
        super().__init__(folder)
        self.name, self.port, self.monitor = folder.name, free_port(), free_port()
        self.environment = {}
        if first:
            self.ca, self.records = first.ca, first.records
            shutil.copytree(first.site / "server", self.site / "server", dirs_exist_ok=True)
            for public in ("ca.pem", "crl.pem"):
                shutil.copy(first.site / "ca" / public, self.site / "ca")

    def start(self):
        return super().start({"MTLSGW_NODE": self.name, **self.environment})

    def set_clock(self, seconds):
        """Put its wall clock so far ahead. The first use must come before a start."""
        offset, draft = self.folder / "clock", self.folder / "clock.new"
        draft.write_text(f"{seconds:+}\n")
        draft.rename(offset)
        self.environment = {
            "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
            "FAKETIME_TIMESTAMP_FILE": str(offset),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def is_ready(self):
        return self.monitored("/readyz").status_code == 200

    def monitored(self, path):
        return httpx2.get(f"http://127.0.0.1:{self.monitor}{path}", trust_env=False)

    def lines(self):
        files = sorted((self.state / "audit").glob("audit*.jsonl"))
        return [line for file in files for line in file.read_bytes().split(b"\n")[:-1]]

    def close(self):
        super().close()
        assert PASSWORD[:4] not in self.log and "w0rd" not in self.log


class Fleet:
    def __init__(self, folder, postgres):
        self.folder, self.postgres, self.database = folder, postgres, postgres.database()
        self.nodes, self.cleanup = [], ExitStack()

    def add(self):
        node = Node(self.folder / f"node{len(self.nodes)}", self.nodes and self.nodes[0])
        self.nodes.append(self.cleanup.enter_context(closing(node)))
        give_secrets(node, self.postgres.url(self.database))
        return node

    def start(self, size=3, backend=None, limits=None, **settings):
        """All at once, on an empty database. `backend` may be a function of the node."""
        for node in [self.add() for _ in range(size)]:
            node.configure(
                listen=f"127.0.0.1:{node.port}",
                monitor=f"127.0.0.1:{node.monitor}",
                backends={
                    "b": backend(node) if callable(backend) else node.backend(**backend or {})
                },
                limits={"rate": "100000/s", **(limits or {})},
                **FLEET | settings,
            )
        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(Node.start, self.nodes))

    def everywhere(self, name, *arguments, **granted):
        """One identity's clients, one at each node."""
        identity = self.nodes[0].issue(name, **(granted or {"tools": ["*/*"]}))
        return [node.connect(identity, *arguments) for node in self.nodes]

    def admins(self):
        return self.everywhere("root", roles=Role.ADMIN | Role.AUDITOR)

    def runs(self):
        """The arguments of every call that any node's backend has received."""
        return [message["params"]["arguments"] for message in self.nodes[0].received()]

    def shipped(self, node):
        chain = json.loads(node.lines()[0])["chain"]
        query = "SELECT lines FROM audit_blocks WHERE chain = %s ORDER BY last_seq"
        blocks = self.postgres.sql(query, self.database, [chain])
        return [line for (block,) in blocks for line in block.split(b"\n")]

    def balance(self, by="source"):
        """The URL of an HAProxy that runs the sample, with only its addresses changed."""
        port = free_port()
        text = SAMPLE.read_text().replace("bind :8443", f"bind 127.0.0.1:{port}")
        text = text.replace("balance source", f"balance {by}").replace("8000", "400")
        for n, node in enumerate(self.nodes):
            sample = f"10.0.0.1{n + 1}:8443 port 9464"
            text = text.replace(sample, f"127.0.0.1:{node.port} port {node.monitor}")
        assert "server gateway3 127.0.0.1" in text  # So none of the sample's addresses is left.
        (config := self.folder / "haproxy.cfg").write_text(text)
        balancer = self.cleanup.enter_context(subprocess.Popen(["/usr/sbin/haproxy", "-f", config]))
        self.cleanup.callback(balancer.send_signal, signal.SIGKILL)
        eventually(lambda: _is_open(port))
        return f"https://127.0.0.1:{port}"

    def close(self):
        self.cleanup.close()


def _is_open(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
