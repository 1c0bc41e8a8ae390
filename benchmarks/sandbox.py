"""What the sandbox costs: a child's start and memory, its downloads, and a bystander meanwhile.

    python -m benchmarks.sandbox [--children 40] [--seconds 10]

Run it on a quiet machine: the kernel's memory is measured for the whole host. Children connect
only to a server that this program starts on loopback, through the relay like any other.
"""

import argparse
import gc
import os
import re
import socket
import socketserver
import statistics
import sys
import tempfile
import threading
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path

import psutil
import trio

from benchmarks import harness
from benchmarks.bystander import HEADING, beside
from mtlsgw.sandbox import host
from tests.sandbox.site import PROBE, Site, read_line

SANDBOXES = {"off": "off", "default": {}}
KERNEL = ("SUnreclaim", "Percpu", "PageTables", "KernelStack", "VmallocUsed")
# Says that it has started. At a line of input it connects, so that the relay serves it.
CHILD = "echo; read -r; exec 3<>/dev/tcp/127.0.0.1/{port}; echo; read -r"
DOWNLOAD = """
import time
buffer, size, began = bytearray(2**20), 0, time.monotonic()
with socket.create_connection(("127.0.0.1", {port})) as server:
    server.send(b"x")
    while (seconds := time.monotonic() - began) < {seconds}:
        size += server.recv_into(buffer)
result = size / seconds / 1e6
"""


class Source(socketserver.ThreadingTCPServer):
    """Sends without end to a client that sends a byte."""

    daemon_threads = True
    block = bytes(2**22)  # One for all, since this process is measured too.

    def finish_request(self, connection: socket.socket, _):
        # It stands for another machine, so it takes only time that this one has to spare.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        if connection.recv(1):
            while True:
                connection.sendall(self.block)

    def handle_error(self, *_):
        """The client has had enough."""


def configure(site, sandbox, port):
    command = ["bash", "-c", CHILD.format(port=port)]
    site.configure(command=command, env={"URL": f"http://localhost:{port}"}, sandbox=sandbox)


async def start_ms(site):
    began = time.perf_counter()
    async with site.launch() as process:
        assert await read_line(process.stdout) == "\n"
        return (time.perf_counter() - began) * 1000


def memory_mb():
    """This process and all below it, by their proportional share, and the kernel."""
    gc.collect()
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    figures = dict(re.findall(r"(\w+):\s*(\d+)", Path("/proc/meminfo").read_text()))
    kernel = sum(int(figures[name]) for name in KERNEL) * 1024
    return (sum(each.memory_full_info().pss for each in processes) + kernel) / 1e6


async def memory_of_children(site, count):
    """For the first child, which also starts the relay, and for each further one."""
    await trio.sleep(2)  # The kernel frees earlier namespaces in the background.
    sizes = [memory_mb()]
    async with AsyncExitStack() as children:
        for number in range(count + 1):
            process = await children.enter_async_context(site.launch())
            os.write(process.stdin, b"\n")
            assert [await read_line(process.stdout) for _ in range(2)] == ["\n", "\n"]
            if number in (0, count):
                await trio.sleep(1)
                sizes.append(memory_mb())
    return sizes[1] - sizes[0], (sizes[2] - sizes[1]) / count


async def children(port, count):
    with tempfile.TemporaryDirectory() as folder, closing((site := Site(Path(folder))).store):
        starts = {name: [] for name in SANDBOXES}
        for _ in range(count):
            for name, sandbox in SANDBOXES.items():
                configure(site, sandbox, port)
                starts[name].append(await start_ms(site))
        rows = {}
        for name, sandbox in SANDBOXES.items():
            configure(site, sandbox, port)
            rows[name] = statistics.median(starts[name]), *await memory_of_children(site, count)
    rows["added"] = tuple(b - a for a, b in zip(*rows.values(), strict=True))
    print("| Sandbox | Start (ms) | First child, with the relay (MB) | Each further child (MB) |")
    print("|---|--:|--:|--:|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in row)} |", flush=True)


def download(port, seconds):
    def add_downloader(site):
        downloader = {"command": PROBE, "env": {"URL": f"http://localhost:{port}"}}
        site.configure(
            **site.settings | {"backends": site.settings["backends"] | {"d": downloader}}
        )

    with harness.gateway(prepare=add_downloader) as site:
        alice = site.client("alice")
        alice.call("run", code=DOWNLOAD.format(port=port, seconds=0.5))
        print(f"\n{HEADING}")
        with beside(site, "None"):
            time.sleep(seconds / 2)
        with beside(site, "A child downloads"):
            speed = alice.call("run", code=DOWNLOAD.format(port=port, seconds=seconds)).json
    print(f"\nThe child downloaded at {speed:,.0f} MB/s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--children", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    if why := host.namespaces().why:
        sys.exit(f"this host cannot give a child the whole sandbox: {why}")
    with Source(("127.0.0.1", 0), None) as source:
        threading.Thread(target=source.serve_forever, daemon=True).start()
        trio.run(children, source.server_address[1], options.children)
        download(source.server_address[1], options.seconds)
        source.shutdown()


if __name__ == "__main__":
    main()
