"""What has no peer, at a usual size and at ten times it.

python -m benchmarks.scale [--seconds 3] [CASE ...]
"""

import argparse
import asyncio
import resource
import statistics
import subprocess
import time
from functools import partial
from types import SimpleNamespace

from benchmarks import harness, load
from tests.support.gateway import BIN

SMALL = ("--h2", "--modern", "-c", 4, "-m", 8)
SHARED = {"shared": True}


def row(case, **figures):
    shown = ", ".join(f"{value:,.4g} {unit.replace('_', ' ')}" for unit, value in figures.items())
    print(f"| {case} | {shown} |", flush=True)


def client_options(endpoint):
    files = {name: endpoint.identity / f"{name}.pem" for name in ("ca", "cert", "key")}
    call = {"list": False, "blob": None, "tool": "echo", "argument": "text", "also": {}, "size": 64}
    return SimpleNamespace(url=endpoint.url, h2=True, modern=True, header=[], **files, **call)


def usage(site):
    cpu, rss = load.usage([site.process.pid])
    return SimpleNamespace(cpu=cpu, megabytes=rss / 2**20)


def connections(seconds):
    async def run(site):
        options, count = client_options(harness.endpoint(site)), 0
        before, deadline = usage(site), time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            client = await load.connect(options)
            await load.call_once(client, options)
            client.http.writer.close()
            count += 1
        cpu = usage(site).cpu - before.cpu
        row(
            "A new connection and one call", ms_of_CPU=cpu / count * 1e3, per_CPU_second=count / cpu
        )

    with harness.gateway(backend=SHARED) as site:
        asyncio.run(run(site))


def identities(seconds):
    async def run(site, count):
        people = [client_options(harness.endpoint(site, f"person{n}")) for n in range(count)]
        clients = [await load.connect(each) for each in people]

        async def lane(own, until, calls):
            while time.perf_counter() < until:
                for client in own:
                    await load.call_once(client, people[0])
                calls += own

        for span in (1, seconds):  # The first pass warms up.
            before, calls, until = usage(site), [], time.perf_counter() + span
            await asyncio.gather(*(lane(clients[n::32], until, calls) for n in range(32)))
        after = usage(site)
        cost = (after.cpu - before.cpu) / len(calls) * 1e6
        row(f"{count:,} identities calling", us_a_call=cost, MB=after.megabytes)

    for count in (100, 1000):
        with harness.gateway(backend=SHARED) as site:
            asyncio.run(run(site, count))


def idle(seconds):
    async def run(site, count):
        endpoint = harness.endpoint(site)
        held = [await load.connect(client_options(endpoint)) for _ in range(count - 4)]
        figures = await asyncio.to_thread(endpoint.load, *SMALL, seconds=seconds)
        cost = figures["cpu_us_per_call"]
        row(f"{len(held) + 4:,} connections, nearly all idle", us_a_call=cost, MB=figures["rss_mb"])

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for count in (1000, 10_000):
        with harness.gateway(limits={"connections": 10_000}) as site:
            asyncio.run(run(site, count))


def tools(seconds):
    for count in (5, 500, 5000):
        with harness.gateway(count - 3) as site:
            endpoint = harness.endpoint(site)
            call = endpoint.load(*SMALL, seconds=seconds)
            listing = endpoint.load("--h2", "--modern", "-m", 4, "--list", seconds=seconds)
            row(
                f"{count:,} tools",
                us_a_call=call["cpu_us_per_call"],
                us_a_list=listing["cpu_us_per_call"],
                MB=listing["rss_mb"],
                ms_to_reload=_timed(site.reload),
                ms_to_start=site.stop() or _timed(site.start),
            )


def results(seconds):
    with harness.gateway() as site:
        for size in (4, 40):
            blob = ("--h2", "--modern", "--tool", "blob", "--blob", size * 10**6)
            figures = harness.endpoint(site).load(*blob, seconds=seconds)
            peak = _peak_megabytes(site.process.pid)
            row(f"A {size} MB result", ms_of_CPU=figures["cpu_us_per_call"] / 1e3, MB_at_peak=peak)


def rules(seconds):
    ruled = {
        "text": {"pattern": "^call-", "maxLength": 100},
        "count": {"maximum": 100},
        "status": {"enum": ["PAUSED", "DRAFT"]},
        "owner": {"const": "{{cert:name}}"},
        "page": {"hosts": ["example.com", "*.example.org"]},
    }
    also = '{"count": 3, "status": "DRAFT", "owner": "alice", "page": "https://example.com/a"}'
    with (
        harness.gateway() as plain,
        harness.gateway(backend={"tools": {"campaign": {"arguments": ruled}}}) as strict,
    ):
        call = (*SMALL, "--tool", "campaign", "--also", also)
        loads = [partial(harness.endpoint(s).load, *call, seconds=seconds) for s in (plain, strict)]
        none, five = (each["cpu_us_per_call"] for each in harness.alternately(loads, 5))
    row(
        "Argument rules", us_with_none=none, us_with_five=five, percent_more=100 * (five / none - 1)
    )


def fairness(seconds):
    neighbours = {
        "alone": None,
        "beside 40 MB results": ("--h2", "--tool", "blob", "--blob", 40 * 10**6),
        "beside 7 MB arguments": ("--h2", "--size", 7 * 10**6),
        "beside 32 small calls in flight": SMALL,
    }
    with harness.gateway() as site:
        alice, bob = harness.endpoint(site), harness.endpoint(site, "bob")
        for name, traffic in neighbours.items():
            command = bob.command(*traffic, seconds=seconds + 1) if traffic else ["true"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL):
                figures = alice.load("--h2", "--modern", seconds=seconds)
            row(f"One small call, {name}", ms_median=figures["p50_ms"], ms_p99=figures["p99_ms"])


def helps(_):
    times = {}
    for program in ("mtlsgw", "mtlsgw-ca"):
        page = subprocess.run([BIN / program, "--help"], capture_output=True, text=True).stdout
        names = [line.split()[0] for line in page.partition("Commands:\n")[2].splitlines()]
        for words in ([], *([name] for name in names)):
            run = partial(subprocess.run, [BIN / program, *words, "--help"], capture_output=True)
            times[" ".join([program, *words])] = statistics.median(_timed(run) for _ in range(5))
    slowest = max(times, key=times.get)
    row(f"`--help` of {len(times)} commands, `{slowest}` the slowest", ms=times[slowest])


def _timed(action):
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1e3


def _peak_megabytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**10


CASES = {
    f.__name__: f for f in (connections, identities, idle, tools, results, rules, fairness, helps)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    print("| Case | Figures |\n|---|---|")
    for case in options.cases or CASES:
        CASES[case](options.seconds)
