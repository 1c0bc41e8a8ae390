from mtlsgw.audit.query import as_text

CALL = {"time": "t", "type": "decision", "method": "tools/call", "tool": "pay", "outcome": "ok"}


def test_neither_a_denial_nor_a_replay_reads_as_a_run():
    assert as_text(CALL).endswith(" ok")
    assert as_text(CALL | {"method": "admin/deny"}).endswith(" ok method=admin/deny")
    assert as_text(CALL | {"replay_of": "1f"}).endswith(" ok replay_of=1f")
