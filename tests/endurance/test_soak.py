"""A small soak passes, and one against a sabotaged gateway fails every check."""

import os
from pathlib import Path

import pytest

from tests.endurance.soak.faults import FAULTS, block_a_busy_caller
from tests.endurance.soak.ledger import Check
from tests.endurance.soak.run import Run

ROOT = Path(__file__).parents[2]
SABOTAGE = Path(__file__).with_name("sabotage")


@pytest.mark.timeout(300)
def test_every_fault_once_breaks_no_promise(tmp_path):
    run = Run(tmp_path, identities=8, calls_per_fault=200)
    run.soak(calls=200 * len(FAULTS), rounds=1, seconds=280)
    assert not run.ledger.examples
    assert len(run.ledger.faults) == len(FAULTS)
    assert run.ran > 1000 and run.ledger.outcomes["revoked"] and run.ledger.after_block
    assert run.ledger.outcomes["held: answered"] and run.ledger.outcomes["keyed: answered"]


@pytest.mark.timeout(300)
def test_each_check_can_fail(tmp_path):
    run = Run(tmp_path / "soak", 4, [block_a_busy_caller], calls_per_fault=10**6, settling=3)
    struck = tmp_path / "struck"
    struck.mkdir()
    environment = {
        "PYTHONPATH": os.pathsep.join([str(SABOTAGE), str(ROOT)]),
        "SABOTAGE": str(struck),
        "AUDIT_LOG": str(run.site.state / "audit" / "audit.jsonl"),
    }
    run.soak(calls=1400, rounds=2, seconds=280, environment=environment)
    assert set(run.ledger.broken) == set(Check)
    for note in struck.iterdir():
        if note.name != "DESCRIPTORS":
            examples = run.ledger.examples[Check[note.name]]
            assert any(each.split()[1] == note.read_text() for each in examples), examples
