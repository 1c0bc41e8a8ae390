"""The CA's commands, start to exit, with a large ledger and an unencrypted key.

python -m benchmarks.ca [--certificates 10000] [--runs 7]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pki.authority import Authority
from pki.ca import issuing, revoking
from pki.ca.grants import parse_grant
from pki.ca.keys import new_key
from pki.durations import LEAF_SECONDS

REVOKED_SHARE = RENEWED_SHARE = 10  # One in so many.


def fill(folder: Path, certificates: int) -> None:
    """Every command signs the CRL and looks over renewed/, so both have their share."""
    grant = parse_grant({"tools": ["web_search,summarization"]})
    with Authority.create(folder).change() as change:
        renewals = certificates // RENEWED_SHARE
        people = [(f"user{n}", new_key().public_key()) for n in range(certificates - renewals)]
        for name, key in people + people[:renewals]:
            order = issuing.Order(
                name=name, grant=grant, lifetime=LEAF_SECONDS, delivery=None, public_key=key
            )
            issuing.issue_identity(change, order)
        for name, _ in people[renewals:][: certificates // REVOKED_SHARE]:
            revoking.revoke_name(change, name, "affiliation-changed")


def seconds_for(line: str, folder: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "pki.cli", *line.split()]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--certificates", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder, "ca"), options.certificates)
        print(f"{options.certificates:,} certificates; a tenth revoked, a tenth renewals")
        for line in ("issue new{} --tools a,b", "revoke new{}", "list --expiring 30d", "list"):
            times = [seconds_for(line.format(run), folder) for run in range(options.runs)]
            median, label = statistics.median(times), line.format("")
            print(f"{label:24} median {median:.3f} s, slowest {max(times):.3f} s")


if __name__ == "__main__":
    main()
