"""`mtlsgw demo`, as a newcomer runs it."""

import os
import re
import signal
import subprocess

import psutil
import pytest
from mcp.server.mcpserver.exceptions import ToolError

from mtlsgw.demo import backend, tour
from tests.support.gateway import BIN, eventually


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "tmp").mkdir()
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"TMPDIR": str(tmp_path / "tmp"), "PATH": path, "COLUMNS": "200"}


def test_it_shows_who_got_what_and_leaves_nothing(environment, tmp_path):
    output = subprocess.check_output(["mtlsgw", "demo"], env=environment, text=True)
    _, calls, revocation, audit = re.split(r"\n\n", output)[1:5]
    assert re.findall(r"(\w+) +(\w+) +allowed +\[sample data\]", calls) == [
        ("alice", "web_search"),
        ("alice", "summarization"),
        ("bob", "web_search"),
        ("bob", "summarization"),
        ("bob", "database_query"),
        ("bob", "file_operations"),
        ("carol", "summarization"),
    ]
    assert calls.count("tool_not_allowed") == 5
    assert re.search(r"bob.*allowed.*\n.*revoke bob.*\n.*bob.*refused +revoked", revocation)
    assert re.search(
        r"bob +allowed +SELECT name FROM customers *\n.*carol +refused +tool_not_allowed +SELECT",
        audit,
    )
    assert "verify: OK" in audit
    assert list((tmp_path / "tmp").iterdir()) == []


def test_with_serve_its_suggestions_work_until_it_is_stopped(environment, tmp_path):
    shown = tmp_path / "shown"
    with shown.open("w") as file:
        demo = subprocess.Popen(["mtlsgw", "demo", "--serve"], env=environment, stdout=file)
    try:
        script = eventually(lambda: re.search(r"try\n(.*curl.*\n)", shown.read_text(), re.S), 90)[1]
        output = subprocess.check_output(["sh", "-ec", script], env=environment, text=True)
        family = psutil.Process(demo.pid).children(recursive=True)
    finally:
        demo.send_signal(signal.SIGINT)
    assert demo.wait(60) == 0
    assert "[sample data]" in output
    assert '"name":"web_search"' in output
    eventually(lambda: not any(map(is_running, family)))
    assert list((tmp_path / "tmp").iterdir()) == []


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_without_landlock_it_runs_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr("mtlsgw.sandbox.kernel.abi", lambda: 0)
    await tour.run_demo(keep_serving=False)
    output = " ".join(capsys.readouterr().out.split())
    assert "`sandbox: off`: this system offers no Landlock" in output
    assert "verify: OK" in output


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM customers",
        "ATTACH ':memory:' AS other",
        "SELECT zeroblob(1000000)",
        "SELECT count(*) FROM " + ", ".join(["customers"] * 30),
    ],
)
def test_the_sample_database_only_reads_and_only_a_little(sql):
    with pytest.raises(ToolError):
        backend.database_query(sql)
