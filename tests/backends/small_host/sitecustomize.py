"""On a daemon's PYTHONPATH, this has it read /proc and /sys under the folder $SMALL_HOST."""

import os
from pathlib import Path

if "SMALL_HOST" in os.environ:
    from mtlsgw.sandbox import resources

    resources.ROOT = Path(os.environ["SMALL_HOST"])
