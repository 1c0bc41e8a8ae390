"""After a restore that could not keep all that was newer, only administrators are admitted.

The backup may let in people who were blocked or revoked since. So an administrator first checks
what may be missing, and then confirms.
"""

import msgspec

from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store import typed
from mtlsgw.store.records import Transaction
from pki.grant import Role

KIND = "restore-unconfirmed"  # One record, whose key is empty.
FORMAT = 1


class Unconfirmed(msgspec.Struct):
    """A restore that waits for an administrator."""

    format: int
    checks: list[str]  # What to do before confirming.

    def __str__(self) -> str:
        steps = "".join(f"{check}; " for check in self.checks)
        return f"only administrators are admitted after a restore: {steps}then run `mtlsgw confirm`"


def require_confirmation(records: Transaction, checks: list[str]) -> None:
    """Add to the checks of any earlier restore that is still unconfirmed."""
    earlier = read(records)
    checks = list(dict.fromkeys([*(earlier.checks if earlier else ()), *checks]))
    records.put(KIND, "", {"format": FORMAT, "checks": checks})


def read(records: Transaction) -> Unconfirmed | None:
    return typed.read(records, KIND, "", Unconfirmed, Unconfirmed(FORMAT, ["check the blocks"]))


def require_administrator(caller: Caller) -> None:
    if not caller.has_role(Role.ADMIN):
        raise Refused(
            Reason.RESTORE_UNCONFIRMED,
            "This gateway was restored from a backup, and admits only administrators until one"
            " runs `mtlsgw confirm`. Try again later.",
        )
