"""The records of which backends each identity has used lately. They are only a hint."""

import hashlib

from mtlsgw.store import typed
from mtlsgw.store.records import AFTER_ALL_KEYS, Transaction

KIND, FORMAT = "recent-use", 1
KEEP_SECONDS = 7 * 24 * 3600


def note(records: Transaction, owner: str, identity: str, backend: str) -> None:
    record = {"format": FORMAT, "time": records.now}
    records.put(KIND, f"{_prefix(owner)}{identity}/{backend}", record, records.now + KEEP_SECONDS)


def backends(records: Transaction, owner: str, identity: str) -> list[str]:
    """The last used first. A record that is damaged, or of another format, is skipped."""
    prefix = f"{_prefix(owner)}{identity}/"
    found = typed.scan(records, KIND, prefix, dict[str, float], {})
    times = {
        key: each.get("time", 0) for key, each in found.items() if each.get("format") == FORMAT
    }
    return [key.removeprefix(prefix) for key in sorted(times, key=times.__getitem__, reverse=True)]


def forget(records: Transaction, owner: str) -> None:
    """Remove the records of every identity of this name."""
    keys = _prefix(owner), _prefix(owner) + AFTER_ALL_KEYS
    records.execute("DELETE FROM records WHERE kind = ? AND key >= ? AND key < ?", (KIND, *keys))


def _prefix(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:32] + "/"
