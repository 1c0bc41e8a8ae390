"""Clients' files as they really are, and what becomes of their servers."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtlsgw.config import parse_config
from mtlsgw.sandbox import rules
from mtlsgw.starter.draft import choose_sandboxes
from mtlsgw.starter.folder import config_text, plan_gateway
from mtlsgw.starter.importing import import_servers
from pki.errors import UserError

TOKEN = "made-up-value"
RANDOM = "a1B2" * 8


@pytest.fixture
def imported(tmp_path):
    def run(**entry):
        (tmp_path / "mcp.json").write_text(
            json.dumps({"mcpServers": {"s": {"command": "sh", **entry}}})
        )
        [draft] = import_servers(tmp_path / "mcp.json")
        return draft

    return run


def loaded(drafts, folder):
    text = config_text(plan_gateway(folder / "site", None, None, [], drafts))
    return parse_config(folder / "gateway.yaml", text.encode()).settings.backends


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "claude.json",
            '\ufeff{"mcpServers": {"s": {"command": "sh",\r\n"args": ["a//b", 1.10]}}}',
        ),
        (
            "mcp.json",
            '{"servers": {/* a */ "s": {"command": "sh", "args": ["a//b", "1.10",]},}} // b',
        ),
        ("settings.json", '{"mcp": {"servers": {"s": {"command": "sh a//b 1.10"}}}}'),
        ("c.json", '{"projects": {"/p": {"mcpServers": {"s": {"command": "sh a//b 1.10"}}}}}'),
        ("w.json", '{"mcpServers": {"s": {"command": "cmd", "args": ["/c", "sh", "a//b", 1.10]}}}'),
        ("config.toml", '[mcp_servers.s]\ncommand = "sh"\nargs = ["a//b", "1.10"]'),
    ],
)
def test_each_clients_form(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    backend = loaded(import_servers(tmp_path / name), tmp_path)["s"]
    assert (backend.command, backend.tags) == (("sh", "a//b", "1.10"), ("s",))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"mcpServers":\n {"a" 1}}', "line 2"),
        (b'{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' appears twice"),
        (b"[]", "has no servers"),
        (b"", "has no servers"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(content, words, tmp_path):
    (tmp_path / "mcp.json").write_bytes(content)
    with pytest.raises(UserError, match=words):
        import_servers(tmp_path / "mcp.json")


def test_names_become_usable_and_stay_distinct(tmp_path):
    servers = {name: {"command": "sh"} for name in ("My Files", "my/files", "日本", "no")}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    backends = loaded(import_servers(tmp_path / "mcp.json"), tmp_path)
    assert list(backends) == ["My-Files", "my-files-2", "server", "no"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[
            (name, TOKEN)
            for name in ("GITHUB_TOKEN", "API_KEY", "apiKey", "PGPASSWORD", "MYSQL_PWD")
        ],
        *[(name, TOKEN) for name in ("PRIVATEKEY", "accessKey", "SLACK_WEBHOOK_URL")],
        ("TOKEN_URL", "https://example.com/token?client_secret=letmein"),
        ("AWS_SECRET_ACCESS_KEY", f"/{RANDOM}"),
        ("DATABASE_URL", "postgres://ada:letmein@db.example/main"),
        ("ENDPOINT", "https://example.com/?token=letmein"),
        ("EXTRA", '{"Authorization": "Bearer letmein"}'),
        ("ANYTHING", RANDOM),
    ],
)
def test_tokens_move_into_secrets(name, value, imported):
    draft = imported(env={name: value})
    secret = f"s.{name.lower()}"
    assert (draft.env, draft.secrets) == ({name: "{{secret:" + secret + "}}"}, {secret: value})
    assert value not in draft.as_yaml() + str(draft.notes)


def test_plain_settings_stay(imported):
    env = {"MAX_TOKENS": "100000", "AUTH_MODE": "browser", "USE_AUTH": "true", "PORT": "0123"}
    env |= {"GOOGLE_APPLICATION_CREDENTIALS": "/etc/g.json", "URL": "https://example.com:8443/a"}
    env |= {"AUTH_URL": "https://example.com/login", "OAUTH_TOKEN_ENDPOINT": "https://example.com"}
    arguments = [
        "-y",
        "@scope/mcp-server-k8s@1.2.3",
        f"image@sha256:{RANDOM}",
        "--no-auth",
        "stdio",
    ]
    draft = imported(env=env, args=arguments)
    assert (draft.env, draft.command[1:], draft.secrets) == (env, arguments, {})


@pytest.mark.parametrize("value", ["${input:pat}", "${env:PAT}", "${PAT}", "<YOUR_TOKEN>", "abc"])
def test_a_token_that_is_missing_is_left_to_be_set(value, imported):
    draft = imported(env={"PAT": value})
    assert (draft.env, draft.secrets) == ({"PAT": "{{secret:s.pat}}"}, {"s.pat": None})


@pytest.mark.parametrize(
    "arguments",
    [
        ["--api-key", TOKEN],
        [f"--token={TOKEN}"],
        [f"postgres://ada:{TOKEN}@db.example/main"],
        ["--header", f"Authorization: Bearer {TOKEN}"],
        ["-c", f"API_TOKEN={TOKEN} server"],
        [f"https://example.com/mcp?api_key={TOKEN}"],
    ],
)
def test_a_token_in_a_command_is_never_written(arguments, imported, tmp_path):
    draft = imported(args=arguments)
    assert TOKEN not in draft.as_yaml() + str(draft.notes)
    assert TOKEN in str(draft.secrets)
    assert loaded([draft], tmp_path) == {}


def test_a_token_before_the_program_is_never_written(imported):
    draft = imported(command=f"API_KEY={TOKEN} server")
    assert not draft.enabled and TOKEN not in draft.as_yaml()


@pytest.mark.skipif(bool(rules.why_unavailable()), reason="there is no sandbox to propose")
def test_a_database_can_be_written_but_never_opens_the_whole_home(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "settings.ini").touch()
    env = {"MEMORY_FILE_PATH": "~/graph/memory.jsonl", "SETTINGS": "~/settings.ini"}
    draft = imported(args=["--db-path", "~/test.db"], env=env)
    choose_sandboxes([draft])
    write = [f"{tmp_path}/test.db", f"{tmp_path}/graph"]
    assert draft.sandbox == {"read": [f"{tmp_path}/settings.ini"], "write": write}


def test_a_containers_token_goes_by_the_environment(imported):
    draft = imported(command="docker", args=["run", "-i", "-e", f"API_KEY={TOKEN}", "image"])
    assert draft.command == ["docker", "run", "-i", "-e", "API_KEY", "image"]
    assert (draft.enabled, draft.secrets) == (True, {"s.api_key": TOKEN})


def test_variables_that_the_program_itself_fills_in_stay(imported):
    arguments = ["--header", "Authorization:${AUTH}"]
    draft = imported(args=arguments, env={"AUTH": f"Bearer {TOKEN}"})
    assert (draft.enabled, draft.command[1:]) == (True, arguments)


def test_paths_keep_their_meaning(tmp_path):
    (tmp_path / ".vscode").mkdir()
    (tmp_path / "server.js").touch()
    arguments = ["server.js", ".", "--db=./x.db", "${workspaceFolder}/docs", "~/notes", "a/b"]
    file = tmp_path / ".vscode/mcp.json"
    file.write_text(json.dumps({"servers": {"s": {"command": "sh", "args": arguments}}}))
    [draft] = import_servers(file)
    here = [f"{tmp_path}/server.js", str(tmp_path), f"--db={tmp_path}/x.db", f"{tmp_path}/docs"]
    assert draft.command[1:] == [*here, f"{Path.home()}/notes", "a/b"]


@pytest.mark.parametrize(
    ("entry", "enabled", "words"),
    [
        ({"args": ["/no/where"]}, True, "/no/where is now a path on the gateway's host, where it"),
        ({"args": ["C:\\Users\\ada"]}, True, "is now a path on the gateway's host, where it"),
        ({"env": {"API": "http://localhost:3000"}}, True, "localhost:3000 now means"),
        ({"command": "no-such-program"}, True, "is not installed"),
        ({"envFile": ".env", "autoApprove": []}, True, "not carried over: autoApprove, envFile"),
        ({"disabledTools": ["delete"]}, True, "--deny s/TOOL"),
        ({"disabled": True}, False, "turned off"),
        ({"args": ["${input:folder}"]}, False, "in place of ${folder}"),
        ({"command": None, "url": "https://example.com/mcp"}, False, "it is remote"),
        ({"command": "/bin/mtlsgw", "args": ["connect"]}, False, "own way into a gateway"),
        ({"args": "-y"}, False, "must be a list"),
        ({"env": {"A": "{{secret:other}}"}}, False, "reads as a template"),
        ({"args": ["{{secret.other}}"]}, False, "reads as a template"),
    ],
)
def test_it_says_what_changes(entry, enabled, words, imported, tmp_path):
    draft = imported(**entry)
    assert words in "\n".join(draft.notes)
    assert ("s" in loaded([draft], tmp_path)) == enabled


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    words=st.lists(st.text() | st.text("\n\r\u2028\x85#:'\"\\ -&*[]\u00a0\tab"), max_size=3),
    off=st.booleans(),
)
def test_text_stays_text_in_the_configuration(words, off, imported, tmp_path):
    draft = imported(args=["x", *words], env={f"N{word}": word for word in words}, disabled=off)
    backends = loaded([draft], tmp_path)
    written = [(list(backend.command), backend.env) for backend in backends.values()]
    assert written == ([(draft.command, draft.env)] if draft.enabled else [])
