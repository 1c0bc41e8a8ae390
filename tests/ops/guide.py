"""The commands in docs/how-to/operations.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools" / "ops"
TEXT = (ROOT / "docs/how-to/operations.md").read_text()


def commands(heading):
    """Each shell block of that section."""
    section = TEXT.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
