"""The commands in docs/how-to/operations.md."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools" / "ops"
TEXT = (ROOT / "docs/how-to/operations.md").read_text()


def commands(heading):
    """Each shell block of that section."""
    section = TEXT.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


@contextmanager
def first_release(folder):
    """Within it, gateways and commands run the code of version 0.1.0."""
    source = subprocess.check_output(["git", "archive", "eb6d9c8", "mtlsgw", "pki"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
    with pytest.MonkeyPatch.context() as released:
        released.setenv("PYTHONPATH", str(folder))
        released.setenv("PYTHONWARNINGS", "")
        yield
