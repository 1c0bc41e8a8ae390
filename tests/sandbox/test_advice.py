"""What `check` proposes for a backend's sandbox, and checking one backend alone."""

import json
import sys
import venv
from pathlib import Path

import pytest
import yaml

from mtlsgw.sandbox.advice import check_backend, proposed_lines
from tests.sandbox.site import PROBE, put


def lines(site, error="", **backend):
    site.configure(**backend)
    return proposed_lines(site.config, "b", error)


def test_paths_are_found_in_lists_urls_and_scripts(site):
    a, b, c = (put(site.root / name / "file").parent for name in ("a", "b", "with space"))
    script = f'. {a}/file; exec server --url https://example.com{b} 2>/dev/null "$@"'
    assert lines(site, command=["sh", "-c", script]) == {"read": [f"{a}/file"]}
    assert lines(site, env={"DIRS": f"{a},{b}", "MORE": str(c)}) == {
        "write": [*map(str, (a, b, c))]
    }
    assert lines(site, command=[*PROBE, f"--dsn=sqlite:///{a}/new.db"]) == {"write": [str(a)]}
    assert lines(site, command=[*PROBE, "../b"]) == {"write": [str(b)]}
    assert lines(site, env={"PLAYWRIGHT_BROWSERS_PATH": str(a)}) == {"read": [str(a)]}


def test_nothing_is_proposed_that_it_has_or_can_never_have(site):
    data = put(site.root / "data" / "file").parent
    env = {"PYTHONPATH": str(data), "SHELL": "/bin/sh", "KEY": str(site.key), "API": "/v1/things"}
    assert lines(site, env=env | {"STATE": str(site.state), "SITE": str(site.folder)}) == {}
    assert lines(site, env={"DATA": str(data)}, sandbox={"read": ["../data"]}) == {}
    assert lines(site, env={"DATA": str(data)}, sandbox="off") == {}


def test_a_line_keeps_what_is_stated(site):
    data = put(site.root / "data" / "file").parent
    env = {"DATA": str(data), "API": "https://api.example.com", "DB": "postgres://db.example/x"}
    box = {"write": ["/srv/x"], "hosts": ["*.example.com"]}
    assert lines(site, env=env, sandbox=box) == {
        "write": ["/srv/x", str(data)],
        "hosts": ["*.example.com", "db.example:5432"],
    }


def test_hosts_that_the_default_leaves_out_are_proposed(site):
    urls = ["https://10.0.0.1:6443", "https://jira.corp", "https://example.com", "http://[fe80::1]"]
    text = "\n".join([*(f"server: {url}" for url in urls), "# http://localhost:1"])
    command = [*PROBE, str(put(site.root / "kube" / "config", text))]
    hosts = ["default", "10.0.0.1:6443", "jira.corp:443"]
    assert lines(site, command=command, env={"API": "http://localhost:3000"}) == {"hosts": hosts}
    assert lines(site, command=command, sandbox={"hosts": hosts}) == {}
    assert lines(site, command=command, sandbox={"network": "open"}) == {}


def test_a_backend_cannot_ask_for_logins_in_its_error(site, monkeypatch):
    monkeypatch.setenv("HOME", str(home := site.root / "users" / "home"))
    wanted = (put(home / ".ssh" / "id"), home, home.parent, site.key, "/")
    assert lines(site, "\n".join(f"ENOENT: open '{path}'" for path in wanted)) == {}


def test_pasting_what_check_prints_lets_a_backend_start(gateway):
    table, data = put(gateway.folder / "share" / "table"), put(gateway.folder / "data" / "a").parent
    code = f"""import os, sys
sys.tracebacklimit = 0
open({str(table)!r})
open(os.environ["DATA"] + "/b", "w")
"""
    server = put(gateway.folder / "code" / "server.py", code + Path(PROBE[-1]).read_text())
    backend = {"command": [sys.executable, "-S", str(server)], "env": {"DATA": str(data)}}
    gateway.configure(backends={"b": backend})
    done = gateway.run("check")
    pasted = [line for line in done.stderr.splitlines() if line.startswith(" " * 6)]
    box = yaml.safe_load("\n".join(line for line in pasted if "[" in line))
    assert done.returncode == 1 and box == {"read": [str(table)], "write": [str(data)]}
    gateway.configure(backends={"b": backend | {"sandbox": box}})
    found = json.loads(gateway.run("check", "--json").stdout)
    assert (found["errors"], found["proposals"], found["backends"]) == ([], {}, {"b": 1})


def test_one_backend_is_checked_alone(gateway):
    gateway.configure(backends={"a": gateway.backend(record="a"), "b": {"command": PROBE}})
    gateway.configure(backends=gateway.settings["backends"] | {"bad": {"command": ["missing"]}})
    done = gateway.run("check", "b")
    assert done.returncode == 0 and "backend b: started" in done.stdout
    assert "backend b is ready" in done.stdout and not (gateway.records / "a").exists()
    assert gateway.run("check", "bad").returncode == 1
    assert "no backend 'c' (it has a, b, bad)" in gateway.run("check", "c").stderr


async def test_a_project_in_a_folder_that_another_backend_writes_is_proposed(site):
    project = site.root / "code" / "server"
    venv.create(project / ".venv", symlinks=True)
    put(project / "helper.py", "print('found')")
    script = put(project / "main.py", "import helper")
    backend = {"command": [str(project / ".venv" / "bin" / "python"), str(script)]}
    backend["others"] = {"files": {"command": PROBE, "sandbox": {"write": [str(project.parent)]}}}
    box = lines(site, "cannot run it", **backend)
    assert box["read"][0] == str(project) and list(box) == ["read"]
    assert lines(site, "another failure", sandbox=box, **backend) == {}
    assert await site.output() == "found"


def warnings(site, **backend):
    site.configure(**backend)
    return " ".join(problem.text for problem in check_backend(site.config, "b"))


def test_a_data_file_needs_its_folder(site, monkeypatch):
    monkeypatch.setenv("HOME", str(home := site.root / "home"))
    data = put(site.root / "data" / "memory.json")
    assert lines(site, env={"MEMORY_FILE_PATH": str(data)}) == {"write": [str(data.parent)]}
    assert lines(site, env={"SETTINGS": str(data)}) == {"read": [str(data)]}
    assert "{{home}}" in warnings(site, sandbox={"write": [str(put(home / "memory.jsonl"))]})


def test_a_data_file_does_not_get_a_folder_that_holds_the_gateways_own(site):
    file = str(put(site.root / "shop.db"))
    assert (box := lines(site, command=[*PROBE, "--db", file])) == {"write": [file]}
    assert "move the file" in warnings(site, sandbox=box)


@pytest.mark.parametrize("name", ["DB_CONFIG", "DATABASE_CREDENTIALS", "DB_KEY_FILE", "DB_SCHEMA"])
def test_a_databases_settings_are_only_read(site, name):
    file = str(put(site.root / "settings" / "db.json"))
    assert lines(site, env={name: file}) == {"read": [file]}


def test_a_file_for_each_identity_is_not_proposed_as_a_folder(site):
    folder = f"{site.root}/data"
    env = {"MEMORY_FILE_PATH": (file := folder + "/{{cert:name}}.jsonl")}
    inside = folder + "/{{cert:name}}/data.jsonl"
    assert lines(site, env=env) == {}
    assert inside in warnings(site, env=env)
    assert inside in (text := warnings(site, sandbox={"write": [file]})) and "journal" not in text
    assert inside not in warnings(site, env=env, sandbox={"write": [folder]})
    assert inside not in warnings(site, env=env, sandbox={"read": [file]})
    assert lines(site, env={"MEMORY_FILE_PATH": inside}) == {"write": [folder + "/{{cert:name}}"]}


def test_check_says_when_a_word_of_the_command_gives_the_whole_disk_or_home(site, monkeypatch):
    monkeypatch.setenv("HOME", str(home := put(site.root / "home" / "notes").parent))
    assert "read all of /," in warnings(site, command=[*PROBE, "--base-path=/"])
    assert f"read all of {home}," in warnings(site, cwd="~")
    assert not warnings(site, cwd="~", sandbox={"read": ["~"]})


def test_check_says_whether_a_folder_around_the_keys_can_be_listed(site, namespaces):
    assert ("cannot list" in warnings(site, sandbox={"write": [".."]})) != namespaces.files
