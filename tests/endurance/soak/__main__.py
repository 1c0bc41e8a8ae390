"""Calls from many identities to a gateway on loopback, while everything around it goes wrong."""

import argparse
import shutil
import sys
import tempfile
import time

from tests.endurance.soak.ledger import Check
from tests.endurance.soak.run import Run


def show_rest(run):
    memory, descriptors, processes = run.rests[-1]
    print(
        f"{len(run.ledger):>10,} calls; at rest: {memory / 1e6:.1f} MB,"
        f" {descriptors} descriptors, {processes} processes",
        flush=True,
    )


def show_counts(title, counts):
    print(f"\n{title}")
    for name, count in counts:
        print(f"{count:>10,}  {name}")


def report(run, seconds):
    ledger = run.ledger
    print(f"\n{len(ledger):,} calls from {len(set(ledger.callers))} identities in {seconds:.0f} s")
    print(f"{run.ran:,} reached a backend; {len(ledger.must_not_run):,} were bound not to")
    print(f"{len(ledger.after_block):,} were made, or approved, after their caller was blocked")
    print(f"{run.records:,} audit records, across {run.kills} kills of the gateway under load")
    warm, last = (usage.memory / 1e6 for usage in (run.warm, run.rests[-1]))
    print(f"memory: {warm:.1f} MB once warm, {last:.1f} MB at the end")
    show_counts("Outcomes", ledger.outcomes.most_common())
    show_counts(f"Faults ({ledger.faults.total():,})", ledger.faults.items())
    show_counts("Checks", [(check, ledger.broken[check]) for check in Check])
    for check, examples in ledger.examples.items():
        print(f"\n{check}:", *examples, sep="\n  ")


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--identities", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=3600, help="fail if it takes longer")
    options, started = parser.parse_args(), time.monotonic()
    folder = tempfile.mkdtemp(prefix="mtlsgw-soak-")
    print(f"Working in {folder}, which is kept if the soak fails.", flush=True)
    run = Run(folder, options.identities)
    run.soak(
        options.calls,
        options.rounds,
        options.seconds,
        on_rest=lambda: show_rest(run),
        kills=options.kills,
    )
    report(run, time.monotonic() - started)
    if run.ledger.broken:
        sys.exit(1)
    shutil.rmtree(folder)


main()
