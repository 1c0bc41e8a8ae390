"""A large CRL: what it costs a call, and what loading it does to the event loop.

python -m benchmarks.crl [--entries 1000000] [--calls 200000]
"""

import argparse
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import trio
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from mtlsgw.identity.trust import Trust
from mtlsgw.settings import model
from mtlsgw.store.store import Store
from pki.files import replace_file
from tests.support.certs import Issuer


def write_crl(folder, entries):
    """Run in another process, so that this one's memory is the gateway's alone."""
    ca = Issuer(key=load_pem_private_key((folder / "key.pem").read_bytes(), None))
    serials = random.Random(1)
    crl = ca.crl(*(serials.getrandbits(158) + 1 for _ in range(entries)), number=2)
    replace_file(folder / "large.pem", crl)


async def cost_of_a_call(trust, caller, calls):
    started = time.process_time()
    for _ in range(calls):
        await trust.refresh()
        trust.check(caller, time.time())
    return (time.process_time() - started) / calls * 1e6


async def watch(pauses):
    while True:
        wall, cpu = time.perf_counter(), time.process_time()
        await trio.sleep(0.001)
        pauses.append((time.perf_counter() - wall, time.process_time() - cpu))


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


async def measure(folder, leaf, options):
    files = model.TrustSettings(ca=(folder / "ca.pem",), crl=(str(folder / "crl.pem"),))
    settings = model.Settings(tls=model.Tls(folder / "cert.pem", folder / "key.pem"), trust=files)
    trust = await Trust.load(settings, Store.open(folder / "state"))
    caller = trust.identify(leaf, time.time())
    empty, before = await cost_of_a_call(trust, caller, options.calls), megabytes()

    (folder / "large.pem").replace(folder / "crl.pem")
    pauses, started = [], time.perf_counter()
    async with trio.open_nursery() as tasks:
        tasks.start_soon(watch, pauses)
        await trust.refresh()
        tasks.cancel_scope.cancel()
    loading = time.perf_counter() - started
    assert not trust.warnings(time.time())

    full = await cost_of_a_call(trust, caller, options.calls)
    wall, cpu = (max(column) * 1000 for column in zip(*pauses, strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"a call's checks: {empty:.2f} us with 0 entries, {full:.2f} us with {options.entries:,}")
    print(f"loading: {loading:.1f} s, in which the loop turned {len(pauses):,} times")
    print(f"its longest pause: {wall:.0f} ms ({cpu:.0f} ms of CPU)")
    print(f"memory: {before:.0f} MB before, {peak:.0f} MB at the peak, {megabytes():.0f} MB after")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--calls", type=int, default=200_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        ca = Issuer()
        folder = ca.save(Path(name))
        replace_file(folder / "crl.pem", ca.crl())
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_crl, folder, options.entries).result()
        trio.run(measure, folder, ca.issue().der, options)


if __name__ == "__main__":
    main()
