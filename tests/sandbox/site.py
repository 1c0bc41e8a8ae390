"""A configuration and a Launcher, with no daemon around them."""

import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import trio
import yaml

from mtlsgw.config import load_config
from mtlsgw.identity.caller import Caller
from mtlsgw.sandbox import host
from mtlsgw.sandbox.launch import Launcher
from mtlsgw.secrets.broker import Secrets
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store
from pki.grant import Grant

PROBE = [sys.executable, "-S", str(Path(__file__).with_name("probe.py"))]
DENIED = "EACCES"
# How a path that is not allowed looks: in a root of the child's own it does not exist.
HIDDEN = "ENOENT" if host.namespaces().files else DENIED


def caller(name, **attributes):
    return Caller(name=name, grants=(Grant(),), attributes=attributes)


def reading(path):
    return f"open({str(path)!r}, 'rb').read()"


def put(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def read_line(descriptor):
    line = b""
    with trio.fail_after(60):
        while not line.endswith(b"\n"):
            await trio.lowlevel.wait_readable(descriptor)
            if not (more := os.read(descriptor, 1)):
                break
            line += more
    return line.decode()


class Site:
    def __init__(self, root):
        self.root, self.folder = root, root / "site"
        self.key = put(self.folder / "server" / "key.pem")
        self.state = self.folder / "state"
        self.store, self.keys = Store.open(self.state), Keys.load(self.state)
        self.launcher = Launcher(self.store, self.keys)

    def configure(self, others=None, ca="ca/ca.pem", **backend):
        settings = {
            "tls": {"cert": "server/cert.pem", "key": "server/key.pem"},
            "trust": {"ca": [str(ca)], "crl": ["ca/crl.pem"]},
            "backends": {"b": {"command": PROBE, **backend}, **(others or {})},
        }
        self.config = load_config(put(self.folder / "gateway.yaml", yaml.safe_dump(settings)))
        self.secrets = Secrets(self.config, self.store, self.keys)

    async def plan(self, name="alice", backend="b", **attributes):
        return await self.launcher.plan(self.config, backend, name and caller(name, **attributes))

    @asynccontextmanager
    async def launch(self, *whose, **attributes):
        async with self.launcher.launch(await self.plan(*whose, **attributes)) as process:
            yield process

    async def output(self):
        async with self.launch() as process:
            return (await read_line(process.stdout) or await read_line(process.stderr)).strip()

    @asynccontextmanager
    async def probe(self, *whose):
        async def run(code):
            call = {"id": 1, "method": "tools/call", "params": {"arguments": {"code": code}}}
            os.write(process.stdin, json.dumps(call).encode() + b"\n")
            reply = await read_line(process.stdout)
            assert reply, os.read(process.stderr, 9999)
            return json.loads(json.loads(reply)["result"]["content"][0]["text"])

        async with self.launch(*whose) as process:
            yield run
