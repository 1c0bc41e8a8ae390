import json
import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from pki.cli import main
from pki.pem import read_certificates, read_crls


class CaCli:
    """Runs mtlsgw-ca in an empty folder, and reads what it wrote."""

    def attempt(self, line, answers=None):
        return CliRunner().invoke(main, shlex.split(line), input=answers, catch_exceptions=False)

    def run(self, line, answers=None):
        result = self.attempt(line, answers)
        assert result.exit_code == 0, result.output
        return result.output

    def json(self, line):
        return json.loads(self.attempt(f"{line} --json").stdout)

    def refused(self, line, answers=None):
        result = self.attempt(line, answers)
        assert result.exit_code != 0, result.output
        return result.stderr

    def openssl(self, line, check=True):
        command = ["openssl", *shlex.split(line)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    def certificate(self, folder):
        return read_certificates(Path(folder, "cert.pem"))[0]

    def serial(self, folder):
        return f"{self.certificate(folder).serial_number:x}"

    def crl(self, folder="ca"):
        return read_crls(Path(folder, "crl.pem"))[0]

    def on_crl(self, folder="ca"):
        return {f"{listed.serial_number:x}" for listed in self.crl(folder)}

    def statuses(self, name=""):
        return [each["status"] for each in self.json(f"list --all {name}")["certificates"]]

    def renewals(self):
        return [read_certificates(path)[0] for path in Path("ca/renewed").glob("*.pem")]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("MTLSGW_")]:
        monkeypatch.delenv(name)
    return CaCli()


@pytest.fixture
def ca(cli):
    """The same, with a CA in ./ca."""
    cli.run("init --name root --no-passphrase")
    return cli


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)


@pytest.fixture
def pass_days(monkeypatch):
    """Moves the clock of the commands in this process. Their sleeps take no time."""
    real_time, ahead = time.time, [0.0]
    monkeypatch.setattr(time, "time", lambda: real_time() + sum(ahead))
    monkeypatch.setattr(time, "sleep", ahead.append)
    return lambda days: ahead.append(days * 86400)
