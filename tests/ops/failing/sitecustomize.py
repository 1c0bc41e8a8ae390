"""On a daemon's PYTHONPATH, this makes the method $FAILING raise once the file $TRIGGER exists."""

import os
import pkgutil

owner_name, _, name = os.environ["FAILING"].rpartition(".")
owner = pkgutil.resolve_name(owner_name)
original = getattr(owner, name)


def failing(*arguments):
    if os.path.exists(os.environ["TRIGGER"]):
        raise RuntimeError("a fault for the test")
    return original(*arguments)


setattr(owner, name, failing)
