"""A plain call at a node of a fleet, beside a lone gateway. Needs what `make fleet` installs.

python -m benchmarks.fleet [--rounds 11] [--seconds 2]
"""

import argparse
from contextlib import closing
from functools import partial

import psutil

from benchmarks import harness
from benchmarks.compare import H1, H2, NEW
from tests.fleet.rig import FLEET, give_secrets
from tests.store.server import Server
from tests.support.gateway import eventually

CASES = {"HTTP/2, 2026-07-28": (*H2, *NEW), "HTTP/1.1, 2025-11-25": H1}
FIGURES = {"cpu_us_per_call": "CPU per call (us)", "rss_mb": "memory (MB)"}


def main(options):
    with closing(Server()) as postgres:
        database = postgres.database()
        join = partial(give_secrets, url=postgres.url(database))
        with harness.gateway() as lone, harness.gateway(prepare=join, **FLEET) as node:
            print("| Case | Figure | Lone | Node | Node / lone |\n|---|---|--:|--:|--:|")
            for name, load in CASES.items():
                compare((harness.endpoint(lone), harness.endpoint(node)), name, load, options)
            report_shipping(postgres, database, node)


def compare(endpoints, name, load, options):
    loads = [partial(each.load, *load, seconds=options.seconds) for each in endpoints]
    lone, node = harness.alternately(loads, options.rounds)
    for figure, label in FIGURES.items():
        numbers = f"{lone[figure]:g} | {node[figure]:g} | {node[figure] / lone[figure]:.2f}"
        print(f"| {name} | {label} | {numbers} |", flush=True)


def report_shipping(postgres, database, node):
    """Also shows that the node paid for shipping while it was measured."""
    logs = (node.state / "audit").glob("audit*.jsonl")
    records = sum(log.read_bytes().count(b"\n") for log in logs)
    reach = "SELECT coalesce(max(last_seq), 0) FROM audit_blocks"
    eventually(lambda: postgres.sql(reach, database)[0][0] >= records, seconds=3)
    size = postgres.sql("SELECT pg_total_relation_size('audit_blocks')", database)[0][0]
    server = psutil.Process(postgres.process.pid)
    seconds = sum(sum(each.cpu_times()[:4]) for each in [server, *server.children()])
    calls = records / 2
    print(f"\nAll {records} records were shipped. For each call, PostgreSQL took")
    print(f"{seconds / calls * 1e6:.0f} us of CPU and {size / calls:.0f} bytes of disk.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=2)
    main(parser.parse_args())
