"""A large audit log: what verifying it, and reading it in the console, cost the calls meanwhile.

python -m benchmarks.console [--records 1000000] [--seconds 5]
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import psutil

from benchmarks import audit, harness
from mtlsgw.audit.writer import AuditLog
from mtlsgw.settings.model import Audit
from pki.grant import Role

DAY = 86400
AT_REST_SECONDS = 20
PAGES = {
    "newest": "",
    "one identity": "identity=user7",
    "half a day back": "until=12h",
    "an absent identity": "identity=nobody",
    "an absent outcome": "outcome=replayed",
}
ONE_CALLER = ("--h2", "--modern", "--connections", 1)


def write_log(site, records):
    """Spread over a day, so that each bar of the chart has records to count."""
    clock = [time.time() - DAY]

    def tick():
        clock[0] += DAY / records / 1.1
        return clock[0]

    with mock.patch("time.time", tick), closing(AuditLog(site.state, Audit(), audit.KEY)) as log:
        audit.write(log, records // 2)


def open_page(http, query):
    """Milliseconds."""
    began = time.perf_counter()
    http.get(f"/console/audit?{query}").raise_for_status()
    return (time.perf_counter() - began) * 1e3


def while_reading(http, query, load):
    """The load's figures, and the times of the page, which is opened again and again."""
    with ThreadPoolExecutor() as pool:
        figures, times = pool.submit(load), [open_page(http, query)]
        while not figures.done():
            times.append(open_page(http, query))
    return figures.result(), times


def calls(figures):
    return f"{figures['p50_ms']:10.2f}{figures['p99_ms']:10.2f}"


def report_verification(site, http, load):
    """The first pass, under calls and then alone; and the CPU time at rest after it."""
    daemon = psutil.Process(site.process.pid)

    def is_verified():
        return http.get("/api/v1/audit/chain").json()["verification"]["verified"]

    figures, began = load(), time.monotonic()
    overlap = "part of" if is_verified() else "all of"
    print(f"call p50, p99 in ms, with the first pass for {overlap} the time:{calls(figures)}")
    while not is_verified():
        time.sleep(1)
    print(f"the rest of the first pass: {time.monotonic() - began:.0f} s")
    time.sleep(AT_REST_SECONDS)
    used = sum(daemon.cpu_times()[:2])
    time.sleep(AT_REST_SECONDS)
    share = (sum(daemon.cpu_times()[:2]) - used) / AT_REST_SECONDS
    print(f"the whole daemon at rest: {share:.1%} of a core")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    with harness.gateway() as site:
        site.stop()
        (site.state / "audit").rename(site.folder / "first-audit")
        write_log(site, options.records)
        site.start()
        http, endpoint = site.client("auditor", roles=Role.AUDITOR).http, harness.endpoint(site)

        def load():
            return endpoint.load(*ONE_CALLER, seconds=options.seconds)

        print(f"{http.get('/api/v1/audit/chain').json()['last']:,} records")
        report_verification(site, http, load)
        print(f"the first page of all: {open_page(http, ''):.0f} ms")
        alone = {
            label: statistics.median(open_page(http, query) for _ in range(5))
            for label, query in PAGES.items()
        }
        headings = ("page", "loaded", "call p50", "call p99")
        print(f"\n{'ms':20}" + "".join(f"{each:>10}" for each in headings))
        print(f"{'no page':40}{calls(load())}")
        for label, query in PAGES.items():
            figures, times = while_reading(http, query, load)
            print(f"{label:20}{alone[label]:10.0f}{statistics.median(times):10.0f}{calls(figures)}")
        print(f"\nthe daemon: {psutil.Process(site.process.pid).memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
