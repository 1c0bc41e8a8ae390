"""`mtlsgw init`, and the commands that it says come next."""

import json
import re
import shlex
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from mtlsgw.cli import main
from mtlsgw.config import load_config, parse_config
from mtlsgw.settings.model import Limits
from pki.authority import Authority
from pki.identity_folder import PassphraseNeeded

TOKEN = "made-up-value"
SAMPLE = Path(__file__).parents[2] / "config/gateway.yaml"


def init(*arguments):
    return CliRunner().invoke(main, ["init", *map(str, arguments)], catch_exceptions=False)


def importing(folder, **servers):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return ["--import", folder / "mcp.json", "--no-passphrase"]


@pytest.fixture
def adopt(gateway):
    """Runs init, and has the gateway fixture serve the folder that it made."""

    def run(*arguments):
        gateway.site = gateway.folder / "new site"
        gateway.config = gateway.site / "gateway.yaml"
        with socket.create_server(("127.0.0.1", 0)) as free:
            listen = f"127.0.0.1:{free.getsockname()[1]}"
        done = init(gateway.site, "--listen", listen, "--json", *arguments)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return run


def test_the_next_commands_work(adopt, gateway):
    outputs = []
    for program, *arguments in map(shlex.split, adopt("--no-passphrase")["next"]):
        if program == "cd":
            assert arguments == [str(gateway.site)]
        elif arguments == ["serve"]:
            gateway.start()
        else:
            done = gateway.run(*arguments, program=program)
            assert done.returncode == 0, done.stdout + done.stderr
            outputs.append(done.stdout)
    assert "web_search" in outputs[1]
    assert (gateway.site / "alice.zip").is_file()
    assert gateway.run("status", "--identity", "admin").returncode == 0


def test_an_imported_server_gets_its_token_and_its_folder(adopt, gateway, tmp_path):
    program, *arguments = gateway.backend()["command"]
    env = {"API_TOKEN": TOKEN, "RECORD": str(gateway.records / "b")}
    env["DATA"] = str(gateway.records)
    check = f'test "$API_TOKEN" = "$(echo {TOKEN[::-1]} | rev)" && exec "$@"'
    (tmp_path / "start.sh").write_text(check)
    server = {
        "command": "sh",
        "args": [str(tmp_path / "start.sh"), program, *arguments],
        "env": env,
    }
    report = adopt(*importing(tmp_path, notes=server))

    assert report["backends"]["notes"]["secrets"] == {"notes.api_token": "stored"}
    written = [path for path in gateway.site.rglob("*") if path.is_file()]
    assert [path for path in written if TOKEN.encode() in path.read_bytes()] == []
    gateway.start()
    assert gateway.connect(gateway.site / "admin").call("echo", text="hi").text == "hi"
    assert len(gateway.received()) == 1


def test_the_report_names_what_is_left_to_do_and_no_token(tmp_path):
    server = {"command": "sh", "env": {"API_TOKEN": TOKEN, "PAT": "${input:pat}"}}
    output = init(
        tmp_path, *importing(tmp_path, s=server, far={"url": "https://example.com"})
    ).output
    assert "mtlsgw secrets set s.pat" in output
    assert "not imported: it is remote" in output
    assert TOKEN not in output


def test_a_container_runs_without_the_sandbox(tmp_path):
    output = init(tmp_path, *importing(tmp_path, s={"command": "docker run -i image"})).output
    assert load_config(tmp_path / "gateway.yaml").settings.backends["s"].sandbox == "off"
    assert "sandbox: off" in output


def test_without_landlock_it_writes_sandbox_off_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("mtlsgw.sandbox.kernel.abi", lambda: 0)
    assert "no Landlock" in init(tmp_path, "--no-passphrase").output
    assert load_config(tmp_path / "gateway.yaml").settings.backends["sample"].sandbox == "off"


def test_a_public_host_a_name_and_a_passphrase(tmp_path):
    (tmp_path / "words").write_text("correct horse\n")
    options = [
        "--host",
        "gw.example.com",
        "--name",
        "no: #1",
        "--passphrase-file",
        tmp_path / "words",
    ]
    assert "--url https://gw.example.com:8443" in init(tmp_path / "site", *options).output
    settings = load_config(tmp_path / "site/gateway.yaml").settings
    assert (settings.name, str(settings.listen)) == ("no: #1", "0.0.0.0:8443")
    with pytest.raises(PassphraseNeeded):
        Authority.open(tmp_path / "site/ca")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "--no-passphrase"),
        (["--host", "https://gw"], "without a scheme"),
        (["--listen", "8443"], "not an address"),
        (["--listen", "127.0.0.1:0"], "fixed port"),
    ],
)
def test_a_refusal_leaves_nothing(options, words, tmp_path):
    done = init(tmp_path / "site", *options)
    assert (done.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert words in done.stderr


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "server").mkdir()
    assert "already exists" in init(tmp_path, "--no-passphrase").stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "server"]


def test_a_failure_halfway_leaves_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("mtlsgw.starter.folder.replace_file", full)
    assert "No space" in init(tmp_path, "--no-passphrase").stderr
    assert list(tmp_path.iterdir()) == []


def test_the_sample_loads_as_it_is_and_with_every_example_switched_on():
    assert load_config(SAMPLE).settings.backends == {}
    text = re.sub(r"^#(?=\w|  \w|    |$)", "", SAMPLE.read_text(), flags=re.MULTILINE)
    settings = parse_config(SAMPLE, text.encode()).settings
    assert list(settings.backends) == ["time", "files", "memory"]
    assert (settings.name, settings.limits) == ("prod", Limits())
