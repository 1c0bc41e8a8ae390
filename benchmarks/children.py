"""A bystander's waits while another identity's child takes the disk or the task limit.

usage: python -m benchmarks.children

It needs root, and 8 GB free in the temporary folder. Each load gets a gateway with default
settings: on that folder's own disk, on an ext4 image, or in a cgroup of its own. The bystander's
calls are plain, then keyed.
"""

import sys
import tempfile
import time
from contextlib import closing, nullcontext
from functools import partial

from benchmarks.bystander import HEADING, beside
from benchmarks.harness import echo_command
from tests.sandbox.limited import forking, making_files, small_disk, task_limit, writing
from tests.sandbox.site import PROBE
from tests.support.gateway import Gateway

SECONDS = 10  # The load's caller tries again for so long.
EXT4 = partial(small_disk, inodes=200_000, ext4=True)
LOADS = {
    "A child writes past `home_size`": (nullcontext, writing("'big'", 6000)),
    "A child fills a disk of 2 GB": (partial(EXT4, megabytes=2000), writing("'big'", 2000)),
    "A child uses up the inodes": (partial(EXT4, megabytes=2000), making_files("'.'", 200_000)),
    "A child forks up to a limit of 2,000": (partial(task_limit, count=2000), forking(cap=2100)),
}


def run(name, limited, code, keyed):
    with tempfile.TemporaryDirectory() as folder:
        site = Gateway(folder)
        backends = {"echo": {"command": echo_command()}, "probe": {"command": PROBE}}
        with limited(site), closing(site.cleanup):
            site.start(backends=backends, state_dir=str(site.folder / "disk" / "state"))
            site.cleanup.callback(site.stop)
            client = site.client("alice")
            client.http.timeout = 300
            with beside(site, name + ("; keyed calls" if keyed else ""), keyed=keyed):
                until, answer = time.monotonic() + SECONDS, client.call("run", code=code)
                while time.monotonic() < until:
                    client.call("run", code=code)
                    time.sleep(0.1)
            if "was stopped because" not in answer.text:
                sys.exit(f"the child was not stopped: {answer}")


if __name__ == "__main__":
    print(HEADING)
    for name, (limited, code) in LOADS.items():
        for keyed in (False, True):
            run(name, limited, code, keyed)
