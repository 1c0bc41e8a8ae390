"""The backends' own notes and the audit log, held against what the clients know."""

import msgspec

from tests.endurance.soak.ledger import Check


class Record(msgspec.Struct):
    type: str
    request: str = ""
    identity: str | None = None
    decision: str = ""
    values: dict[str, object] = {}


def compare(site, ledger, crashed_at):
    """Returns how many calls ran and how many records there are.

    The gateway was killed under the calls from `crashed_at` on, so those may lack a result.
    """
    allowed, unfinished, records = _read_audit(site, ledger)
    for n in unfinished:
        if n < crashed_at:
            ledger.fail(Check.UNFINISHED, f"call {n}")
    ran = bytearray(len(ledger))
    for n, caller, owner in _notes(site):
        if caller != ledger.callers[n] or owner not in (caller, "everyone"):
            ledger.fail(Check.MISROUTED, f"call {n} of {ledger.callers[n]}: {caller}, {owner}")
        if n in ledger.must_not_run:
            ledger.fail(Check.REFUSED_RAN, f"call {n}")
        if n in ledger.after_block:
            ledger.fail(Check.BLOCKED_RAN, f"call {n}")
        if not allowed[n]:
            ledger.fail(Check.UNRECORDED, f"call {n}")
        if ran[n]:
            ledger.fail(Check.RAN_TWICE, f"call {n}")
        ran[n] = 1
    if sum(ran) < ledger.outcomes["answered"]:  # Else lost notes would pass every check above.
        ledger.fail(Check.MISDELIVERED, f"only {sum(ran)} calls ran, and more were answered")
    return sum(ran), records


def _notes(site):
    for path in site.records.iterdir():
        for line in path.read_text().splitlines():
            n, caller, owner = line.split()
            yield int(n), caller, owner


def _read_audit(site, ledger):
    allowed, unfinished, count = bytearray(len(ledger)), {}, 0
    for record in _records(site):
        count += 1
        if record.decision == "allowed" and "n" in record.values:
            n = unfinished[record.request] = record.values["n"]
            allowed[n] = record.identity == ledger.callers[n]
        elif record.type == "result":
            unfinished.pop(record.request, None)
    return allowed, unfinished.values(), count


def _records(site):
    decode = msgspec.json.Decoder(Record).decode
    for path in sorted((site.state / "audit").glob("audit*.jsonl")):
        with path.open("rb") as lines:
            yield from map(decode, lines)
