"""`mtlsgw init`, and the commands that it says come next."""

import json
import os
import pty
import re
import select
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from mtlsgw.cli import main
from mtlsgw.config import load_config, parse_config
from mtlsgw.sandbox import rules
from mtlsgw.settings.model import Limits
from pki.authority import Authority
from pki.identity_folder import PassphraseNeeded
from tests.sandbox.site import PROBE
from tests.support.gateway import PATIENCE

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


@pytest.mark.parametrize(("share", "secret"), [([], "api_token"), (["--share"], "notes.api_token")])
def test_an_imported_server_gets_its_token_and_its_folder(share, secret, adopt, gateway, tmp_path):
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
    report = adopt(*share, *importing(tmp_path, notes=server))

    assert report["backends"]["notes"]["secrets"] == {secret: "stored"}
    written = [path for path in gateway.site.rglob("*") if path.is_file()]
    assert [path for path in written if TOKEN.encode() in path.read_bytes()] == []
    gateway.start()
    assert gateway.connect(gateway.site / "admin").call("echo", text="hi").text == "hi"
    assert len(gateway.received()) == 1


def probe(**entry):
    return {"command": PROBE[0], "args": PROBE[1:], **entry}


def member(gateway, name, *options):
    """A client whom the new CA has granted every tool."""
    arguments = ("issue", name, "--tools", "*/*", "--url", "https://localhost", *options)
    done = gateway.run(*arguments, program="mtlsgw-ca")
    assert done.returncode == 0, done.stderr
    return gateway.connect(gateway.site / name)


def test_tokens_and_data_are_each_persons_own(adopt, gateway, tmp_path):
    (tmp_path / "memory.jsonl").write_text("mine")
    env = {"DB_PASSWORD": "root", "MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")}
    adopt(*importing(tmp_path, s=probe(env=env | {"JIRA_PROJECT_KEY": "PLATFORM"})))
    gateway.start()
    admin, alice = gateway.connect(gateway.site / "admin"), member(gateway, "alice")
    code = (
        "f = open(os.environ['MEMORY_FILE_PATH'], 'a+'); f.write('!'); f.seek(0);"
        "result = [f.read(), os.environ['DB_PASSWORD'], os.environ['JIRA_PROJECT_KEY'] + '-1']"
    )
    assert admin.call("run", code=code).json == ["mine!", "root", "PLATFORM-1"]
    assert alice.call("run", code=code).reason == "login_required"
    assert gateway.run("login", "s", identity=alice.identity, input="hers").returncode == 0
    assert alice.call("run", code=code).json == ["!", "hers", "PLATFORM-1"]
    assert (tmp_path / "memory.jsonl").read_text() == "mine"


@pytest.mark.parametrize("share", [[], ["--share"], ["--share", "s"]], ids=len)
def test_a_folder_is_the_admins_unless_it_is_shared(share, adopt, gateway, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/diary").touch()
    env = {"NOTES": str(tmp_path / "notes"), **({"API_TOKEN": TOKEN} if share else {})}
    adopt(*share, *importing(tmp_path, s=probe(env=env)))
    gateway.start()
    code = "result = os.listdir(os.environ['NOTES'])"
    assert gateway.connect(gateway.site / "admin").call("run", code=code).json == ["diary"]
    answer = member(gateway, "alice").call("run", code=code)
    if share:
        assert answer.json == ["diary"]
    else:
        assert answer.reason == "attribute_unusable"
        bob = member(gateway, "bob", "--attr", "imported_folders=yes")
        assert bob.call("run", code=code).json == ["diary"]


def test_a_projects_module_runs_with_the_tools_that_were_on(adopt, gateway, tmp_path):
    program, _, script, *arguments = gateway.backend()["command"]
    (project := tmp_path / "project").mkdir()
    (project / "pkg.py").write_text(Path(script).read_text())
    server = {"command": program, "args": ["-m", "pkg", *arguments]}
    server |= {"includeTools": ["echo", "inspect"], "excludeTools": ["inspect"]}
    adopt(*importing(project, s=server))
    gateway.start()
    admin = gateway.connect(gateway.site / "admin")
    assert admin.call("echo", text="hi").text == "hi"
    assert admin.call("blob", size=1).reason == "tool_not_allowed"
    assert member(gateway, "alice").call("inspect").reason == "tool_not_allowed"


@pytest.mark.skipif(bool(rules.why_unavailable()), reason="there is no sandbox to hide the folder")
def test_the_folder_cannot_lie_where_a_python_server_runs(tmp_path):
    (tmp_path / "pkg.py").touch()
    done = init(tmp_path / "site", *importing(tmp_path, s={"command": "python -m pkg"}))
    assert "name a folder outside it" in done.stderr and not (tmp_path / "site").exists()


def test_sharing_a_server_that_is_not_there_is_refused(tmp_path):
    done = init(tmp_path / "site", *importing(tmp_path, s={"command": "sh"}), "--share", "t")
    assert "has no server 't'" in done.stderr and not (tmp_path / "site").exists()


def test_doubts_are_asked_about_at_a_terminal(tmp_path):
    env = {"BOARD": "$BOARD", "X_KEY": "wiki-7", "PAT": "$PAT", "API_KEY": "YOUR_KEY_HERE"}
    options = importing(tmp_path, s={"command": "sh", "args": ["C:\\notes"], "env": env})
    dialogue = [
        ("The value of $BOARD (Enter to skip): ", "ops"),
        ("Is X_KEY a password, token or other credential? [Y/n]: ", "n"),
        ("Store the PAT that is in your environment? [y/N]: ", "y"),
        ("Your API_KEY (Enter to skip): ", TOKEN),
        ("The path in its place (Enter to skip): ", str(tmp_path)),
    ]
    ours, theirs = pty.openpty()
    command = [Path(sys.executable).with_name("mtlsgw"), "init", tmp_path / "site", *options]
    with (
        open(ours, "r+b", buffering=0) as terminal,
        subprocess.Popen(
            [*command, "--json"],
            stdin=theirs,
            stdout=subprocess.PIPE,
            stderr=theirs,
            env=os.environ | {"PAT": "from-the-environment"},
            start_new_session=True,  # So that /dev/tty is never the developer's own.
        ) as process,
    ):
        os.close(theirs)
        shown = ""
        try:
            for question, answer in dialogue:
                while question not in shown:
                    assert select.select([terminal], [], [], PATIENCE)[0], shown
                    shown += terminal.read(4096).decode()
                terminal.write(f"{answer}\n".encode())
            report = json.loads(process.communicate(timeout=PATIENCE)[0])["backends"]["s"]
        finally:
            process.kill()
    assert report["secrets"] == {"pat": "stored", "api_key": "stored"}
    assert TOKEN not in shown and "from-the-environment" not in shown
    backend = load_config(tmp_path / "site/gateway.yaml").settings.backends["s"]
    assert (backend.env["BOARD"], backend.env["X_KEY"]) == ("ops", "wiki-7")
    assert backend.command == ("sh", str(tmp_path))


def test_the_report_names_what_is_left_to_do_and_no_token(tmp_path):
    server = {"command": "sh", "env": {"API_TOKEN": TOKEN, "PAT": "${input:pat}"}}
    output = init(
        tmp_path, *importing(tmp_path, s=server, far={"url": "https://example.com"})
    ).output
    assert "mtlsgw login s --name pat --identity admin" in output
    assert "not imported: it is remote" in output
    assert TOKEN not in output
    assert (tmp_path / "gateway.yaml").stat().st_mode & 0o777 == 0o600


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
