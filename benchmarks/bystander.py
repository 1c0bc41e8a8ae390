"""How long an identity waits for its small calls while the gateway is under another's load.

    print(HEADING)
    with beside(site, "a load's name"):
        ...  # The load. A row of the table is printed when it ends.

The bystander is a process of its own. It starts a call every `INTERVAL`, whether or not the last
one has ended, and times each from when it was due. So a stall counts for every call that it delays.
"""

import asyncio
import itertools
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks import load

INTERVAL = 0.02  # Half of the default `limits.rate`.
PATIENCE = 120  # Seconds after which a call counts as failed.
HEADING = (
    "| Load | Calls | Failed | Median (ms) | 99th percentile (ms) | Longest (ms) | Peak (MB) |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)


@contextmanager
def beside(site, name, tool="echo", keyed=False):
    """`tool` must echo its `text`. The peak is the memory of the daemon and its workers."""
    identity = site.issue("bystander", tools=["*/*"])
    arguments = [site.url, identity, site.process.pid, tool, int(keyed)]
    command = [sys.executable, "-m", __spec__.name, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        if child.stdout.readline() != b"ready\n":
            sys.exit("the bystander's first call failed")
        yield
        figures = json.loads(child.communicate()[0])
    print(f"| {name} | {' | '.join(f'{figure:g}' for figure in figures)} |", flush=True)


async def connect(url, identity, modern=True, h2=True):
    files = {name: f"{identity}/{name}.pem" for name in ("ca", "cert", "key")}
    options = SimpleNamespace(url=f"{url}/mcp", h2=h2, modern=modern, header=[], **files)
    return await load.connect(options)


class PeakMemory:
    """The kernel's figure for the daemon alone, or the most seen of it and its workers together."""

    def __init__(self, pid):
        self._daemon, self._workers, self._seen = psutil.Process(pid), [], 0
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets VmHWM: see proc(5).

    def sample(self, find_workers):
        with suppress(psutil.Error, OSError):
            if find_workers:  # Not by `children()`, which reads every process of the machine.
                lists = Path(f"/proc/{self._daemon.pid}/task").glob("*/children")
                children = [psutil.Process(int(p)) for f in lists for p in f.read_text().split()]
                self._workers = [each for each in children if "mtlsgw.workers" in each.cmdline()]
            together = sum(each.memory_info().rss for each in (self._daemon, *self._workers))
            self._seen = max(self._seen, together)

    def megabytes(self):
        status = Path(f"/proc/{self._daemon.pid}/status").read_text()
        return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10, self._seen >> 20)


async def call(client, tool, keyed, due):
    """Seconds from `due` to the answer, and whether that was the right one."""
    text = f"call-{time.time_ns()}"
    params = {"name": tool, "arguments": {"text": text}}
    params |= {"_meta": {"mtlsgw/idempotencyKey": text}} if keyed else {}
    try:
        _, body = await asyncio.wait_for(client.request("tools/call", params), PATIENCE)
    except OSError:
        body = b""
    return time.perf_counter() - due, text.encode() in body and b'"isError":true' not in body


async def main(url, identity, pid, tool, keyed):
    client, keyed = await connect(url, identity), int(keyed)
    if not (await call(client, tool, keyed, 0))[1]:
        return
    memory, calls, start = PeakMemory(int(pid)), [], time.perf_counter()
    ended = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    print("ready", flush=True)
    for number in itertools.count():
        due = start + number * INTERVAL
        await asyncio.sleep(due - time.perf_counter())
        if calls and ended.done():
            break
        calls.append(asyncio.create_task(call(client, tool, keyed, due)))
        await asyncio.sleep(INTERVAL / 2)
        memory.sample(find_workers=number % 10 == 0)
    waits, good = zip(*sorted(await asyncio.gather(*calls)), strict=True)
    marks = waits[len(waits) // 2], waits[len(waits) * 99 // 100], waits[-1]
    milliseconds = [round(each * 1e3, 1) for each in marks]
    print(json.dumps([len(waits), good.count(False), *milliseconds, memory.megabytes()]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
