"""Runs enclosed.py in namespaces of its own, where its addresses lead nowhere but to itself."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.egress.world import enclosed


@pytest.mark.timeout(600)
def test_networks_in_a_world_of_their_own(tmp_path):
    if not shutil.which("ip") or subprocess.run(enclosed(["true"])).returncode:
        pytest.skip("this needs user namespaces, and the program ip")
    tests = Path(__file__).with_name("enclosed.py")
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t"]
    command = enclosed([sys.executable, "-m", "pytest", *options, tests])
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr
