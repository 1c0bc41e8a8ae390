"""What each person costs: real servers behind the gateway, and run by their READMEs' commands.

python -m benchmarks.people [--people 20]

It needs npx and uvx on PATH, and a registry. Both sides get the same command. The READMEs' commands
share one warm cache, which is the best case for them. People start one after another.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.gateway import LEGACY, Gateway, eventually

NPX, SCOPE = ["npx", "-y"], "@modelcontextprotocol"
SERVERS = {
    "server-memory": ([*NPX, f"{SCOPE}/server-memory"], "read_graph", {}),
    "server-filesystem": (
        [*NPX, f"{SCOPE}/server-filesystem", "/usr/share/doc"],
        "list_allowed_directories",
        {},
    ),
    "mcp-server-time": (["uvx", "mcp-server-time"], "get_current_time", {"timezone": "UTC"}),
}
PAUSE_SECONDS = 3
# Node gives back a third of its memory about 8 s after it starts. Both sides are measured after
# that, or the side whose processes start sooner would be measured at a younger age.
SETTLE_SECONDS = 30


def pss(pids):
    """Megabytes, of these processes and all their descendants."""
    total, tops = 0, list(map(psutil.Process, pids))
    for process in (each for top in tops for each in (top, *top.children(recursive=True))):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def ask(child, method, params):
    request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
    print(json.dumps(request), file=child.stdin, flush=True)
    reply = next(each for each in map(json.loads, child.stdout) if each.get("id") == method)
    assert not reply["result"].get("isError"), reply


def directly(folder, people, command, tool, arguments):
    """The median wait for a first call, and the memory for each person."""
    env = os.environ | {"npm_config_cache": f"{folder}/npm", "UV_CACHE_DIR": f"{folder}/uv"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    hello = {"protocolVersion": LEGACY, "capabilities": {}}
    hello["clientInfo"] = {"name": "benchmark", "version": "1"}
    for count in (1, people):  # The first fills the cache.
        waits, pids = [], []
        with ExitStack() as children:
            for _ in range(count):
                began = time.perf_counter()
                child = subprocess.Popen(command, env=env, cwd=folder, text=True, **pipes)
                pids.append(children.enter_context(child).pid)
                ask(child, "initialize", hello)
                print('{"jsonrpc":"2.0","method":"notifications/initialized"}', file=child.stdin)
                ask(child, "tools/call", {"name": tool, "arguments": arguments})
                waits.append(time.perf_counter() - began)
            if count == people:
                time.sleep(SETTLE_SECONDS)
                memory = pss(pids) / count
    return statistics.median(waits), memory


def behind_gateway(folder, people, command, tool, arguments):
    """The same with the daemon's own memory; each person's disk; a returning person's wait."""

    def first_call(identity, pause=0):
        began = time.perf_counter()
        client = site.connect(identity, LEGACY)
        if pause:
            client.tools()
            time.sleep(pause)
            began = time.perf_counter()
        answer = client.call(tool, **arguments)
        assert answer.result and not answer.result.get("isError"), answer
        return time.perf_counter() - began

    site = Gateway(Path(folder) / "gateway").start(backends={"b": {"command": command}})
    try:
        identities = [site.issue(f"person{n}", tools=["*/*"]) for n in range(people)]
        eventually(lambda: "its catalog is read" in site.log, 300)
        waits = list(map(first_call, identities))
        time.sleep(SETTLE_SECONDS)
        memory = pss([site.process.pid]) / people
        homes = list(site.state.glob("homes/b/person*"))
        disk = sum(f.lstat().st_blocks for home in homes for f in home.rglob("*")) / 2048 / people
        site.stop()
        site.start()
        time.sleep(PAUSE_SECONDS)
        returning = [first_call(each, PAUSE_SECONDS) for each in identities[:5]]
    finally:
        site.cleanup.close()
        site.stop()
    return statistics.median(waits), memory, disk, statistics.median(returning)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--people", type=int, default=20)
    people = parser.parse_args().people
    print(
        "| Server | First call (s) | Directly | Ratio | Memory (MB) | Directly | Ratio"
        " | Disk (MB) | Returning (ms) |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    for name, server in SERVERS.items():
        with tempfile.TemporaryDirectory() as folder:
            their_wait, their_memory = directly(folder, people, *server)
            wait, memory, disk, returning = behind_gateway(folder, people, *server)
        print(
            f"| {name} | {wait:.2f} | {their_wait:.2f} | {their_wait / wait:.1f} | {memory:.1f}"
            f" | {their_memory:.1f} | {their_memory / memory:.1f} | {disk:.2f}"
            f" | {returning * 1e3:.1f} |",
            flush=True,
        )
