"""A request's memory is freed when it ends, without the garbage collector's help."""

import os

import psutil
import pytest

MB = 2**20
RULES = {
    "refused": {"arguments": {"text": {"maxLength": 1}}},
    "controlled": {"rate": "1000/s", "arguments": {"text": {"minLength": 1}}},
}


@pytest.mark.parametrize("rule", RULES)
def test_large_requests_leave_nothing_behind(gateway, tmp_path, rule):
    (tmp_path / "sitecustomize.py").write_text("import gc\ngc.disable()\n")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    backends = {"b": gateway.backend(tools={"echo": RULES[rule]})}
    alice = gateway.start({"PYTHONPATH": path}, backends=backends).client("alice")

    def memory_after(calls):
        for _ in range(calls):
            answer = alice.call("echo", text="x" * 4 * MB)
            assert answer.reason == ("argument_not_allowed" if rule == "refused" else None)
        return psutil.Process(gateway.process.pid).memory_info().rss

    before = memory_after(3)
    assert memory_after(20) - before < 40 * MB
