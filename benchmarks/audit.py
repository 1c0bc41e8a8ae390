"""The audit log: what a call costs, and how quick and small its readers are on a large log.

python -m benchmarks.audit [--records 1000000]
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from pathlib import Path

import trio

from mtlsgw.audit.format import parse_stamp, public_pem
from mtlsgw.audit.query import Filter
from mtlsgw.audit.reader import Reader
from mtlsgw.audit.records import AuditEntry, digest
from mtlsgw.audit.writer import AuditLog
from mtlsgw.identity.caller import Caller
from mtlsgw.settings.model import Audit
from pki.grant import Access, Grant

KEY = bytes(32)
ARGUMENTS = {"query": "mutual TLS", "limit": 5}
CALLERS = [Caller(name=f"user{n}", grants=(Grant(),), serial=f"{n:032x}") for n in range(50)]
# A child's peak memory starts at its parent's, so a small process launches the command.
MEASURE = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""


def write(log: AuditLog, calls: int) -> float:
    """CPU seconds for each call's two records."""
    spent = 0.0
    for first in range(0, calls, 10_000):
        began = time.thread_time()
        for number in range(first, min(first + 10_000, calls)):
            caller = CALLERS[number % len(CALLERS)]
            entry = AuditEntry(
                caller, "10.0.0.1", "tools/call", "search", "web", Access.READ, ARGUMENTS
            )
            log.allowed(entry)
            log.finished(entry, "ok", 0.002)
        spent += time.thread_time() - began
        trio.run(log.maintain)
    return spent / calls


def time_digest() -> None:
    text = "x" * 200_000
    data = text.encode()
    ours = min(timeit.repeat(lambda: digest(KEY, {"text": text}), number=1, repeat=200))
    bare = min(timeit.repeat(lambda: hashlib.sha256(data).digest(), number=1, repeat=200))
    print(f"{'digest of 200 KB':36}{ours * 1e6:8.1f} us   (SHA-256 alone: {bare * 1e6:.1f} us)")


def time_command(label: str, *arguments: str | Path) -> None:
    command = [sys.executable, "-S", "-c", MEASURE, sys.executable, "-m", "mtlsgw", "audit"]
    began = time.perf_counter()
    kilobytes = int(subprocess.check_output([*command, *arguments]))
    print(f"{label:36}{time.perf_counter() - began:8.2f} s    {kilobytes / 1024:.0f} MB")


def time_in_thread(label: str, work) -> None:
    """Also how late a 1 ms timer on this thread ran meanwhile, as the event loop's would."""
    thread, delay, began = threading.Thread(target=work), 0.0, time.perf_counter()
    thread.start()
    while thread.is_alive():
        slept = time.perf_counter()
        time.sleep(0.001)
        delay = max(delay, time.perf_counter() - slept - 0.001)
    took = time.perf_counter() - began
    print(f"{label:36}{took * 1e3:8.0f} ms   longest delay to calls: {delay * 1e3:.1f} ms")


def time_console(reader: Reader) -> None:
    summary = reader.summary()
    start, stop = parse_stamp(summary.first.time), parse_stamp(summary.last.time)
    edges = [start + (stop - start) * step / 96 for step in range(97)]
    time_in_thread("summary", reader.summary)
    time_in_thread("counts in 96 spans", lambda: reader.counts(edges))
    for label, wanted in {
        "newest": Filter(),
        "one identity": Filter(identity="user7"),
        "half way back": Filter(until=edges[48]),
        "an absent identity": Filter(identity="nobody"),
        "an absent outcome": Filter(outcome="replayed"),
    }.items():
        time_in_thread(f"page of 100: {label}", lambda wanted=wanted: reader.page(wanted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        log, key = AuditLog(Path(folder), Audit(), KEY), Path(folder, "public.pem")
        log.config_digest = "0123456789abcdef"
        key.write_text(public_pem(log.public_key))
        print(f"{'allowed + finished':36}{write(log, records // 2) * 1e6:8.1f} us of CPU")
        log.close()
        time_digest()
        print(f"\n{log.head.seq:,} records, {Reader(log.folder).size() / 1e6:.0f} MB")
        time_command("verify", "verify", log.folder, "--key", key)
        for options in ("", "--json", "--csv", "--identity user7", "--decision refused", "-n 20"):
            time_command(f"show {options}", "show", log.folder, *options.split())
        time_console(Reader(log.folder))


if __name__ == "__main__":
    main()
