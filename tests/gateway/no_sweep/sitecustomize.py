"""On a daemon's PYTHONPATH, this turns off the sweep that ends the requests of invalid callers."""

import math
import pkgutil

INTERVAL = "mtlsgw.gateway.app.SWEEP_SECONDS"

try:
    module_name, _, name = INTERVAL.rpartition(".")
    module = pkgutil.resolve_name(module_name)
    getattr(module, name)
    setattr(module, name, math.inf)
except Exception as error:
    # Python reports any other exception from this file, and then carries on.
    raise SystemExit(f"cannot turn off the sweep through {INTERVAL}: {error!r}") from None
