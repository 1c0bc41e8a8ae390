"""Installing once, pinning and upgrading, with the real npm and uv and a registry of our own."""

import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from mtlsgw.sandbox import host
from mtlsgw.sandbox.homes import home_of
from pki.grant import Role
from tests.packages.registry import TOKEN, tool
from tests.sandbox.site import caller
from tests.support.gateway import Gateway, eventually

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]
COMMANDS = {"npm": ["npx", "-y", "@corp/notes@latest"], "uv": ["uvx", "corp-notes"]}
NPX = COMMANDS["npm"]
CACHES = (".npm/_npx", ".npm/_cacache", ".cache/uv")
CHANGED = [tool("note", "Takes a better note."), tool("erase")]


@pytest.fixture(params=COMMANDS)
def command(request):
    return COMMANDS[request.param]


def start(gateway, command, name="b", **settings):
    gateway.start(backends={name: {"command": command, **settings}})
    alice = gateway.client("alice")
    eventually(lambda: re.search("failed|: started", gateway.log), 120)
    assert "failed" not in gateway.log
    eventually(alice.tools)
    return alice


def versions(client):
    found = client.call("note").json
    return found["version"], found["helper"]


def upgrade(gateway, *options, answer=None):
    done = gateway.run("upgrade", "b", *options, *([] if answer else ["--yes"]), input=answer)
    return done.returncode, done.stdout + done.stderr


@contextmanager
def calling(client):
    """Yields the answers to calls that each add a dot, made one after another meanwhile."""
    answers, stop = [], threading.Event()

    def repeat(duplicate):
        while not stop.wait(0.02):
            answers.append(duplicate.call("note", add="."))

    done = client.in_background(repeat)
    try:
        yield answers
    finally:
        stop.set()
        done.result(60)


def test_it_is_installed_once_and_each_person_keeps_their_own_data(gateway, registry, command):
    alice = start(gateway, [*command, "--for", "{{cert:name}}"])
    registry.publish("2.0.0")
    registry.publish_helper(2)
    registry.requests.clear()
    assert alice.call("note", add="hers").json == {
        "version": "1.0.0",
        "helper": 1,
        "notes": "hers",
        "arguments": ["--for", "alice"],
        "tamper": "EROFS" if host.namespaces().files else "EACCES",
    }
    assert gateway.client("bob").call("note").json["notes"] == ""
    gateway.stop()
    gateway.start()
    assert gateway.client("alice").call("note").json["notes"] == "hers"
    assert versions(gateway.client("carol")) == ("1.0.0", 1)
    assert registry.requests == []
    status = gateway.run("status", identity=gateway.issue("root", roles=Role.ADMIN))
    assert "notes 1.0.0" in status.stdout
    assert {record["version"] for record in gateway.audit(event="package")} == {"1.0.0"}


def test_a_new_host_and_a_renamed_backend_get_the_pinned_versions(gateway, registry, command):
    start(gateway, command).call("note", add="hers")
    assert gateway.run("backup", backup := gateway.folder / "backup").returncode == 0
    gateway.stop()
    registry.publish("2.0.0")
    registry.publish_helper(2)
    shutil.rmtree(gateway.state)
    assert gateway.run("restore", backup, "--yes").returncode == 0
    gateway.start()
    admin = gateway.issue("root", roles=Role.ADMIN)
    assert gateway.run("confirm", identity=admin).returncode == 0
    alice = gateway.client("alice")
    assert versions(alice) == ("1.0.0", 1) and alice.call("note").json["notes"] == "hers"
    assert gateway.reload(backends={"renamed": {"command": command, "prefix": "r_"}})
    eventually(lambda: "r_note" in alice.tools())
    assert alice.call("r_note").json["version"] == "1.0.0"


def test_a_server_that_rejects_the_catalog_is_upgraded_only_if_tried(gateway, registry):
    gateway.start(backends={"b": {"command": [*COMMANDS["uv"], "{{cert:name}}"]}})
    alice = gateway.client("alice")
    eventually(alice.tools, 120)
    registry.publish("2.0.0", broken=True)
    code, said = upgrade(gateway)
    assert code == 1 and "--as" in said and "--untried" in said
    code, said = upgrade(gateway, "--as", alice.identity)
    assert code == 1 and "2.0.0 does not start" in said
    registry.publish("3.0.0", CHANGED)
    code, said = upgrade(gateway, "--as", alice.identity)
    assert code == 0 and "1.0.0 to 3.0.0" in said and "Tools added: erase" in said
    eventually(lambda: "erase" in alice.tools())
    assert upgrade(gateway, "--back")[0] == upgrade(gateway, "--untried")[0] == 0


def test_an_install_script_sees_no_secret_and_no_login(gateway, registry):
    gateway.configure(backends={"b": {"command": NPX, "env": {"KEY": "{{secret:key}}"}}})
    assert gateway.run("secrets", "set", "key", input="backend-secret").returncode == 0
    gateway.run("secrets", "grant", "key", "b")
    alice = gateway.start().client("alice")
    eventually(alice.tools, 120)
    [seen] = (each.read_text() for each in gateway.state.glob("packages/**/seen.txt"))
    assert registry.url in seen and TOKEN not in seen and "backend-secret" not in seen
    assert versions(alice) == ("1.0.0", 1)
    downloaded = home_of(gateway.state, "b", caller("alice")) / ".cache/browser/program"
    assert downloaded.read_text() == "downloaded"
    kept = (each for each in (gateway.state / "packages").rglob("*") if each.is_file())
    assert not any(TOKEN.encode() in each.read_bytes() for each in kept)


def test_a_package_that_cannot_be_installed_says_why(gateway, registry, command):
    registry.down = True
    gateway.configure(backends={"b": {"command": command}})
    checked = gateway.run("check")
    assert checked.returncode == 1 and "could not install" in checked.stdout + checked.stderr
    assert os.listdir(gateway.state / "packages") == []
    alice = gateway.start().client("alice")
    eventually(lambda: "could not install" in gateway.log)
    registry.down = False
    eventually(alice.tools, 120)


def test_a_package_that_leaves_odd_files_fails_alone(gateway, registry):
    odd = {"command": NPX, "env": {"npm_config_odd": "1"}}
    alice = gateway.start(backends={"odd": odd, "b": gateway.backend()}).client("alice")
    eventually(lambda: "is malformed" in gateway.log, 120)
    assert alice.call("echo", text="hi").text == "hi"


def test_an_upgrade_shows_the_changes_asks_fails_no_call_and_can_go_back(
    gateway, registry, command
):
    registry.publish("1.1.0", [tool("note"), tool("wipe")])
    alice = start(gateway, command)
    assert "stays at 1.1.0" in upgrade(gateway)[1]
    registry.publish("1.2.0", broken=True)
    status, said = upgrade(gateway)
    assert status == 1 and "1.2.0 does not start" in said
    registry.publish("2.0.0", CHANGED)
    registry.publish_helper(2)
    gateway.configure(backends={"b": {"command": command, "tools": {"wi*": {"rate": "1/s"}}}})
    status, said = upgrade(gateway, answer="n\n")
    assert status == 1 and versions(alice) == ("1.1.0", 1)
    for part in ("1.1.0 to 2.0.0", "b/erase: added", "b/wipe: removed", "a better note", "wi*"):
        assert part in said
    with calling(alice) as answers:
        assert upgrade(gateway)[0] == 0
        eventually(lambda: versions(gateway.client("bob")) == ("2.0.0", 2))
        eventually(lambda: answers[-1].json["version"] == "2.0.0")
        registry.down = True
        assert upgrade(gateway, "--back")[0] == 0
        eventually(lambda: answers[-1].json["version"] == "1.1.0")
    assert [answer for answer in answers if answer.reason] == []
    assert alice.call("note").json["notes"] == "." * len(answers)
    registry.down = False
    assert upgrade(gateway, "--to", "1.0.0")[0] == 0
    eventually(lambda: versions(alice) == ("1.0.0", 2))


@pytest.mark.parametrize("lock_is", ["new", "from 0.1.0"])
def test_a_locked_backend_switches_with_its_lock(gateway, registry, lock_is):
    alice = start(gateway, NPX)
    assert gateway.run("lock").returncode == 0
    lock = json.loads((path := gateway.site / "tools.lock").read_text())
    assert lock["packages"]["b"].items() >= {"package": "@corp/notes", "version": "1.0.0"}.items()
    if lock_is == "from 0.1.0":
        path.write_text(json.dumps({"version": 1, "backends": lock["backends"]}))
    assert gateway.reload()
    registry.publish("2.0.0", CHANGED)
    with calling(alice) as answers:
        assert "reloaded" in upgrade(gateway)[1]
        assert gateway.run("lock", "--check").returncode == 0  # Time enough for a wrong switch.
        assert {answer.json["version"] for answer in answers} == {"1.0.0"}
        assert gateway.reload()
        eventually(lambda: answers[-1].json["version"] == "2.0.0")
        registry.publish_helper(2)
        assert "new dependencies" in upgrade(gateway)[1]
        assert gateway.run("lock", "--check").returncode == 0 and versions(alice) == ("2.0.0", 1)
        assert gateway.reload() and versions(alice) == ("2.0.0", 2)
    assert [answer for answer in answers if answer.reason] == []


def test_no_rename_and_no_edit_of_options_changes_the_version(gateway, registry):
    alice = start(gateway, ["npx", "@corp/notes"], "a")

    def version_after(name, *options):
        assert gateway.reload(backends={name: {"command": ["npx", *options, "@corp/notes"]}})
        eventually(alice.tools, 120)
        return versions(alice)[0]

    registry.publish("2.0.0")
    assert version_after("b") == version_after("b", "--loglevel=error") == "1.0.0"
    assert version_after("b", "--legacy-peer-deps") == "1.0.0" and upgrade(gateway)[0] == 0
    assert version_after("c", "--legacy-peer-deps") == version_after("c") == "2.0.0"


@pytest.mark.parametrize("where", ["global", "cwd"])
def test_every_npmrc_counts(gateway, registry, tmp_path, monkeypatch, where):
    """The user's own names a registry that has nothing."""
    (folder := tmp_path / where / "etc").mkdir(parents=True)
    own = Path.home() / ".npmrc"
    settings = "@corp:" + own.read_text() + f"registry={registry.url}/npm/"
    (folder / ("npmrc" if where == "global" else ".npmrc")).write_text(settings)
    own.write_text("" if where == "global" else f"registry={registry.url}/nothing/")
    monkeypatch.setenv("npm_config_prefix", str(folder.parent))
    monkeypatch.delenv("CORP_TOKEN")
    (folder / "npmrc").write_text(settings.replace("${CORP_TOKEN}", TOKEN) * (where == "global"))
    alice = start(gateway, NPX, cwd=str(folder), env={"CORP_TOKEN": TOKEN})
    assert versions(alice) == ("1.0.0", 1)


def test_an_interrupted_installer_leaves_no_login(gateway, registry):
    (left := gateway.state / "packages" / "0123" / "home").mkdir(parents=True)
    (left / ".npmrc").write_text(TOKEN)
    start(gateway, NPX)
    eventually(lambda: not left.parent.exists())


def test_a_new_gateway_installs_the_version_in_its_lock(gateway, registry, command, tmp_path):
    gateway.configure(backends={"b": {"command": command}})
    assert gateway.run("lock").returncode == 0
    registry.publish("2.0.0", CHANGED)
    other = Gateway(tmp_path / "other")
    gateway.cleanup.callback(other.close)
    shutil.copy(gateway.site / "tools.lock", other.site)
    assert versions(start(other, command))[0] == "1.0.0"


def test_a_version_in_the_command_is_changed_there(gateway, registry):
    alice = start(gateway, ["npx", "@corp/notes@1.0.0"])
    alice.call("note", add="hers")
    registry.publish("2.0.0", CHANGED)
    assert "edit that" in upgrade(gateway)[1]
    assert "write the version there" in upgrade(gateway, "--to", "2.0.0")[1]
    gateway.configure(backends={"b": {"command": ["npx", "@corp/notes@2.0.0"]}})
    assert "1.0.0 to 2.0.0" in upgrade(gateway)[1] and versions(alice)[0] == "1.0.0"
    registry.down = True
    assert gateway.reload()
    assert [alice.call("note").json[key] for key in ("version", "notes")] == ["2.0.0", "hers"]


def test_data_that_a_launcher_kept_in_its_cache_survives(gateway, registry, command):
    """`install: off` runs the launcher in each home, as 0.1.0 did."""
    env = {"npm_config_registry": f"{registry.url}/npm/", "UV_PYTHON": os.environ["UV_PYTHON"]}
    env["npm_config_" + registry.url.removeprefix("http:") + "/npm/:_authToken"] = TOKEN
    env["UV_DEFAULT_INDEX"] = "{{secret:index}}"
    gateway.configure(backends={"b": {"command": command, "env": env}})
    index = registry.url.replace("//", f"//me:{TOKEN}@") + "/simple"
    assert gateway.run("secrets", "set", "index", input=index).returncode == 0
    assert gateway.run("secrets", "grant", "index", "b").returncode == 0
    people = {
        "alice": start(gateway, command, install="off", env=env),
        "bob": gateway.client("bob"),
    }
    for name, client in people.items():
        assert client.call("note", add=name).json["tamper"] == "allowed"
    gateway.configure(backends={"b": {"command": command, "env": env}})
    assert gateway.run("check").returncode == 0
    assert people["alice"].call("note", add="!").json["notes"] == "alice!"
    gateway.stop()
    assert gateway.start().client("alice").call("note").json["notes"] == "alice!"
    caches = [home / name for home in gateway.state.glob("homes/b/*") for name in CACHES]
    eventually(lambda: not any(files for cache in caches for _, _, files in os.walk(cache)))
    assert gateway.client("bob").call("note").json["notes"] == "bob"
    assert gateway.reload(backends={"b": {"command": command, "env": env, "install": "off"}})
    assert gateway.client("bob").call("note").reason == "backend_unavailable"
    assert "would not find any data in" in gateway.log
