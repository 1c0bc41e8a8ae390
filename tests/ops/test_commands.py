"""What an operator reads when something is wrong."""

import json
import logging
import socket
import sys

from mtlsgw.daemon import systemd
from mtlsgw.daemon.logs import OneLine
from pki.grant import Role
from tests.support.gateway import eventually, free_port


def checked(gateway):
    return json.loads(gateway.run("check", "--json").stdout)


def test_check_beside_a_running_gateway_finds_nothing_wrong(gateway):
    (gateway.site / "ca" / "ca-key.pem").unlink()
    found = checked(gateway.start(listen=f"127.0.0.1:{free_port()}"))
    assert (found["errors"], found["warnings"]) == ([], [])
    assert "in use" in found["notes"][0]


def test_check_fails_an_address_that_serve_could_not_bind(gateway):
    gateway.configure(listen="192.0.2.1:8443")
    assert "an address of this machine" in checked(gateway)["errors"][0]


def test_status_shows_last_words_and_blocks(gateway):
    gateway.start(backends={"quits": {"command": ["sh", "-c", "echo boom >&2; exit 3"]}})
    admin = gateway.issue("admin", roles=Role.ADMIN)
    gateway.run("block", "bob", "--issued-before", "2026-01-31", "--note", "lost", identity=admin)
    eventually(lambda: "boom" in gateway.log)
    shown = gateway.run("status", identity=admin).stdout
    for words in ("failing", "code 3", "stderr: boom", "issued before 2026-01-31T00:00:00Z"):
        assert words in shown
    lifted = gateway.run("unblock", "bob", "--json", identity=admin).stdout
    assert json.loads(lifted)["note"] == "lost"


def test_no_text_begins_a_log_line_of_its_own():
    try:
        raise ValueError("bad\n<6>forged\x1b[0m")
    except ValueError:
        record = logging.makeLogRecord({"msg": "a\nb", "levelno": 40, "exc_info": sys.exc_info()})
    first, *rest = OneLine(journal=True).format(record).split("\n")
    assert first == "<3>a\\nb"
    assert rest and all(line.startswith("<3>  ") and line.isprintable() for line in rest)


def test_a_long_error_does_not_cost_the_readiness_notification(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("notify")
        systemd.reloaded("listening", "é\n" * 10_000)
        message = manager.recv(65536)
    assert message.startswith(b"READY=1\nSTATUS=") and message.count(b"\n") == 1
    assert len(message) < 4096


def test_check_fails_when_a_lost_crl_file_would_refuse_everyone(gateway):
    gateway.configure(name="test")
    assert gateway.run("check").returncode == 0
    (gateway.site / "ca" / "crl.pem").unlink()
    done = gateway.run("check")
    assert (done.returncode, "every caller would be refused" in done.stderr) == (1, True)
