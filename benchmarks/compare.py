"""mtlsgw beside the peer, nginx + mcp-proxy: `make bench`.

python -m benchmarks.compare [--rounds 3] [--seconds 3] [--only WORDS]
"""

import argparse
from functools import partial

from benchmarks import harness

H2, H1 = ("--h2", "-c", 4, "-m", 8), ("-c", 32)
NEW = ("--modern",)
CPU = {"cpu_us_per_call": "CPU per call (us)"}
LATENCY = {"p50_ms": "median (ms)", "p99_ms": "99th percentile (ms)"}

# By how many filler tools the backend has: the case, its load, and the figures that it is about.
CASES = {
    0: [
        ("Small call, HTTP/2, 2026-07-28", (*H2, *NEW), CPU | {"rss_mb": "memory (MB)"}),
        ("Small call, HTTP/2, 2025-11-25", H2, CPU),
        ("Small call, HTTP/1.1, 2026-07-28", (*H1, *NEW), CPU),
        ("Small call, HTTP/1.1, 2025-11-25", H1, CPU),
        ("One at a time, HTTP/2, 2026-07-28", ("--h2", *NEW), LATENCY),
        ("One at a time, HTTP/1.1, 2025-11-25", (), LATENCY),
        ("1 MB result", ("--h2", "-m", 4, *NEW, "--tool", "blob", "--blob", 10**6), CPU),
        (
            "200 KB argument",
            ("--h2", "-m", 4, *NEW, "--size", 200_000),
            CPU | {"rss_mb": "memory (MB)"},
        ),
    ],
    504: [("tools/list of 507 tools", ("--h2", "-m", 4, *NEW, "--list"), CPU)],
}


def main(options):
    print("| Case | Figure | mtlsgw | Peer | Peer / mtlsgw |\n|---|---|--:|--:|--:|")
    for fillers, cases in CASES.items():
        if chosen := [case for case in cases if options.only in case[0]]:
            with harness.gateway(fillers) as site, harness.peer(site, fillers) as peer:
                for case in chosen:
                    compare((harness.endpoint(site), peer), *case, options)


def compare(endpoints, name, load, figures, options):
    loads = [partial(each.load, *load, seconds=options.seconds) for each in endpoints]
    ours, theirs = harness.alternately(loads, options.rounds)
    for figure, label in figures.items():
        numbers = f"{ours[figure]:g} | {theirs[figure]:g} | {theirs[figure] / ours[figure]:.1f}"
        print(f"| {name} | {label} | {numbers} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--only", default="", help="cases whose name holds these words")
    main(parser.parse_args())
