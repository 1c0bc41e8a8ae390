"""`mtlsgw audit`, as people run it."""

import csv
import io
import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

from mtlsgw.audit.format import stamp
from mtlsgw.cli import main
from mtlsgw.settings.model import Audit
from tests.audit.logs import NO, call, entry, lines

CONFIG = "tls: {cert: c.pem, key: k.pem}\ntrust: {ca: [ca.pem], crl: [crl.pem]}\n"
PROGRAM = [sys.executable, "-m", "mtlsgw", "audit"]


@pytest.fixture
def audit(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gateway.yaml").write_text(CONFIG)

    def run(*arguments, code=0, input=None):
        arguments = ["audit", *map(str, arguments)]
        result = CliRunner().invoke(main, arguments, input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.stderr if code else result.stdout

    return run


def test_show_puts_decision_and_result_on_one_line(audit, log, clock):
    log.event("start", version="1.0")
    call(log)
    log.refused(entry("carol", "sql", values={"query": "DROP TABLE t"}), NO)
    assert [" ".join(line.split()[1:]) for line in audit("show").splitlines()] == [
        "event start version=1.0",
        "allowed alice search ok 12.5ms agent=bot",
        'refused carol sql tool_not_allowed agent=bot values={"query":"DROP TABLE t"}',
    ]


def test_show_filters(audit, log, clock):
    call(log, "alice")
    clock.now += 7200
    call(log, "bob", outcome="error")
    log.refused(entry("carol"), NO)

    def names(*options, **more):
        shown = audit("show", "--json", *options, **more)
        return [json.loads(line)["identity"] for line in shown.splitlines()]

    assert names("--since", "1d") == ["alice", "bob", "carol"]
    assert names("--since", stamp(clock.now)) == names("-n", 2) == ["bob", "carol"]
    assert names("--until", stamp(clock.now)[:16]) == names("--identity", "a*") == ["alice"]
    assert names("--decision", "refused") == names("-n", 1, log.folder / "audit.jsonl") == ["carol"]
    assert names("--outcome", "error", "-", input=b"\r\n".join(lines(log))) == ["bob"]
    assert names("--tool", "other") == names("-n", 0) == []


HOSTILE = ["\x1b[2J\x9b0m", "a\nb\rc", "\u202eevil\u2028", "=1+1", " @A1", "-2", 'a";=1', "\t+1"]


@pytest.mark.parametrize("form", [[], ["--json"], ["--csv"]])
def test_callers_text_cannot_steer_a_terminal(audit, log, form):
    for text in HOSTILE:
        call(log, tool=text, values={text: text})
    shown = audit("show", *form).split("\n")[:-1]
    assert len(shown) == len(HOSTILE) + (form == ["--csv"]) and all(map(str.isprintable, shown))
    if form == ["--json"]:
        assert [json.loads(line)["tool"] for line in shown] == HOSTILE


@pytest.mark.parametrize("delimiter", ",;")
def test_csv_holds_no_formula(audit, log, delimiter):
    for text in [*HOSTILE, 'café, "x"']:
        call(log, tool=text)
    shown = audit("show", "--csv")
    cells = [cell for row in csv.reader(io.StringIO(shown), delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    last = list(csv.DictReader(io.StringIO(shown)))[-1]
    assert (last["tool"], last["outcome"], last["duration_ms"]) == ('café, "x"', "ok", "12.5")


async def test_a_third_party_needs_only_the_files_and_the_public_key(audit, log, tmp_path):
    log.settings = Audit(rotate=100)
    for _ in range(3):
        call(log)
        await log.maintain()
    log.close()
    (tmp_path / "key.pem").write_text(audit("key"), "utf-8-sig", newline="\r\n")
    files = sorted(shutil.copytree(log.folder, tmp_path / "copy").iterdir())
    shutil.rmtree(log.folder.parent)
    (tmp_path / "gateway.yaml").unlink()
    verify = ("verify", "--key", "key.pem", "--head", f"Jan 02 mtlsgw: audit head {log.head}")
    assert audit(*verify, "copy") == audit(*verify, *files)
    assert audit(*verify, "copy").startswith("OK: records 1 to 14")
    assert "its end was cut off" in audit(*verify, *files[:-1], code=1)
    assert "record 1 is missing" in audit(*verify, *files[1:], code=1)
    assert json.loads(audit(*verify, "--partial", "--json", *files[1:]))["first"] == 5


def test_verify_names_the_first_bad_record(audit, log):
    call(log)
    call(log, "bob")
    assert "The last 4 are chained, but not signed" in audit("verify")
    path = log.folder / "audit.jsonl"
    path.write_bytes(path.read_bytes().replace(b"bob", b"eve"))
    assert audit("verify", code=1).startswith("BAD: record 4 does not match its hash")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("show --since soon", "is not a time"),
        ("show --since 0001-01-01T00:00+05:00", "is not a time"),
        ("show --since 1h --until 2h", "is not before"),
        ("show --reason revokd", "is not a reason"),
        ("show -f state/audit/audit.jsonl", "needs the audit folder"),
        ("show state/keys", "there is no audit log"),
        ("show gateway.yaml", "2 lines are not records"),
        ("verify state/audit", "--key"),
        ("verify --key gateway.yaml", "not an Ed25519 public key"),
        ("verify --key nothing.pem", "nothing.pem"),
        ("verify --head 12", "is not a head"),
    ],
)
def test_mistakes_are_explained(audit, arguments, words):
    assert words in audit(*arguments.split(), code=1)


async def test_follow_goes_on_across_a_rotation(log):
    log.settings = Audit(rotate=100)
    call(log, "before")
    command = [*PROGRAM, "show", "--follow", "--json", log.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            assert json.loads(child.stdout.readline())["identity"] == "before"
            await log.maintain()
            call(log, "after")
            assert json.loads(child.stdout.readline())["identity"] == "after"
        finally:
            child.kill()


def test_progress_is_drawn_on_a_terminal(audit):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    done = subprocess.run(
        [*PROGRAM, "verify"], stdout=subprocess.PIPE, stderr=theirs, env=environment
    )
    os.close(theirs)
    drawn = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while more := terminal.read(4096):
            drawn += more
    assert done.stdout.startswith(b"OK") and b"Verifying" in drawn
