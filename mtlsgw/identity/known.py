"""Whether a block's target is anyone that the gateway knows, so that a typing mistake shows.

Known are the certificates that have connected or were published, and the people who have shown a
token. `blocks` records them.
"""

from difflib import get_close_matches

from mtlsgw.identity.blocks import LONG_AGO, SEEN, Block, covers_until, fold_name, target_of
from mtlsgw.store import typed
from mtlsgw.store.records import AFTER_ALL_KEYS, Transaction
from pki.names import serial_prefixes

NEAREST = 3
# The records of names, each with the number of parts that follow the name in its key.
NAMED = {"name": 1, "renewal": 2, "person": 1}
KEYS = "SELECT key FROM records WHERE kind = ? AND key >= ? AND key < ?"


def is_known(records: Transaction, entry: Block) -> bool:
    if not entry["name"]:
        seen = (key.split("/")[1] for key in _keys(records, target_of(entry)))
        return any(entry["serial"] in serial_prefixes(serial) for serial in seen)
    name = fold_name(entry["name"])
    return any(name in _names(records, group, f"{name}/") for group in NAMED)


def covers_any(records: Transaction, entry: Block) -> bool:
    """Whether a block on a known name may cover a credential that was seen."""
    if not entry["issued_before"]:
        return True
    name = fold_name(entry["name"])
    issued = typed.scan(records, SEEN, f"name/{name}/", float, LONG_AGO)
    # Neither a token's age is recorded, nor that of a key that was only seen in a renewal.
    renewed = {key.split("/")[-2] for key in _keys(records, f"renewal/{name}/")}
    undated = renewed - {key.rpartition("/")[2] for key in issued}
    is_person = name in _names(records, "person", f"{name}/")
    return bool(is_person or undated) or any(at <= covers_until(entry) for at in issued.values())


def spellings(records: Transaction, name: str) -> set[str]:
    """The spellings of a name that a block on it covers: the folded one, and those seen."""
    prefix = f"spelling/{fold_name(name)}/"
    return {fold_name(name), *(key.removeprefix(prefix) for key in _keys(records, prefix))}


def all_names(records: Transaction) -> set[str]:
    return {name for group in NAMED for name in _names(records, group)}


def nearest(name: str, names: set[str]) -> list[str]:
    """The names that are spelled most like this one, then those that contain it."""
    name = fold_name(name)
    containing = sorted((each for each in names if name in each), key=lambda n: (len(n), n))
    return list(dict.fromkeys(get_close_matches(name, names, NEAREST) + containing))[:NEAREST]


def _names(records: Transaction, group: str, start: str = "") -> set[str]:
    keys = _keys(records, f"{group}/{start}")
    return {key.removeprefix(f"{group}/").rsplit("/", NAMED[group])[0] for key in keys}


def _keys(records: Transaction, prefix: str) -> list[str]:
    return [key for (key,) in records.execute(KEYS, (SEEN, prefix, prefix + AFTER_ALL_KEYS))]
