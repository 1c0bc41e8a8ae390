"""A gateway with every default on, the peer beside it, and load for either."""

import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from mtlsgw.config import load_config
from mtlsgw.secrets.broker import Secrets
from mtlsgw.secrets.storage import load_keys, open_store
from tests.support.gateway import Gateway, free_port

HERE = Path(__file__).parent
PEER_PREFIX = HERE.parent / ".tools" / "peer"
UNREACHED_RATE = "1000000/s"  # Above any load, with the limiter still on the path.


@dataclass
class Endpoint:
    url: str
    pid: int
    identity: Path

    def command(self, *options, seconds, warmup=1):
        files = [f"--{name}={self.identity / name}.pem" for name in ("ca", "cert", "key")]
        timing = ["--seconds", seconds, "--warmup", warmup, "--pid", self.pid]
        return [sys.executable, HERE / "load.py", self.url, *files, *map(str, [*timing, *options])]

    def load(self, *options, seconds, warmup=1):
        command = self.command(*options, seconds=seconds, warmup=warmup)
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def echo_command(fillers=0):
    return [sys.executable, str(HERE / "echo_backend.py"), str(fillers)]


@contextmanager
def gateway(fillers=0, backend=None, limits=None, prepare=None, **settings):
    """Its backend is sandboxed and holds a secret, so that replies are scrubbed."""
    with tempfile.TemporaryDirectory() as folder:
        site = Gateway(folder)
        echo = {"command": echo_command(fillers), "env": {"TOKEN": "{{secret:token}}"}}
        limits = {"rate": UNREACHED_RATE, **(limits or {})}
        site.configure(backends={"echo": echo | (backend or {})}, limits=limits, **settings)
        if prepare:
            prepare(site)
        trio.run(_grant_secret, site)
        site.start()
        try:
            yield site
        finally:
            site.cleanup.close()
            site.stop()


async def _grant_secret(site):
    config = load_config(site.config)
    with closing(open_store(config)) as store:
        secrets = Secrets(config, store, load_keys(config))
        await secrets.set("token", "tok_4f9a1c0be27d45568a13c9d07b")
        for backend in config.settings.backends:
            await secrets.grant("token", backend)


def endpoint(site, name="alice"):
    return Endpoint(f"{site.url}/mcp", site.process.pid, site.issue(name, tools=["*/*"]))


@contextmanager
def peer(site, fillers=0):
    port, folder = free_port(), site.site
    files = {
        "cert": "server/cert.pem",
        "key": "server/key.pem",
        "ca": "ca/ca.pem",
        "crl": "ca/crl.pem",
    }
    command = [sys.executable, HERE / "peer.py", f"--port={port}", f"--npm-prefix={PEER_PREFIX}"]
    command += [f"--{flag}={folder / path}" for flag, path in files.items()]
    with subprocess.Popen(
        [*command, "--", *echo_command(fillers)], stdout=subprocess.PIPE
    ) as child:
        try:
            if child.stdout.readline() != b"ready\n":
                sys.exit("the peer did not start; it needs nginx and `make .tools/peer/installed`")
            yield Endpoint(
                f"https://127.0.0.1:{port}/mcp", child.pid, site.issue("peer", tools=["*/*"])
            )
        finally:
            child.terminate()


def alternately(loads, rounds):
    """Each load's median figures, taking turns so that drift in the machine falls on all."""
    runs = [[load() for load in loads] for _ in range(rounds)]
    return [
        {figure: statistics.median(run[figure] for run in own) for figure in own[0]}
        for own in zip(*runs, strict=True)
    ]
