"""Clients' files as they really are, and what becomes of their servers."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtlsgw.config import parse_config
from mtlsgw.sandbox import rules
from mtlsgw.starter.draft import choose_sandboxes
from mtlsgw.starter.folder import config_text, plan_gateway, with_drafts
from mtlsgw.starter.importing.servers import import_servers
from pki.errors import UserError

TOKEN = "made-up-value"
RANDOM = "a1B2" * 8
ZED_TOOLS = {"tools": {"rm": False, "ls": True}}
UUID = "12345678-abcd-4bcd-8bcd-1234567890ab"


@pytest.fixture
def imported(tmp_path):
    def run(rest=None, share=(), **entry):
        (tmp_path / "mcp.json").write_text(
            json.dumps({"mcpServers": {"s": {"command": "sh", **entry}}, **(rest or {})})
        )
        [draft] = import_servers(tmp_path / "mcp.json", share)
        return draft

    return run


def loaded(drafts, folder):
    text = config_text(with_drafts(plan_gateway(folder.parent / "site", None, None, []), drafts))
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
        ("opencode.json", '{"mcp": {"s": {"type": "local", "command": ["sh", "a//b", "1.10"]}}}'),
        (
            "zed.json",
            '{"context_servers": {"s": {"command": {"path": "sh", "args": ["a//b", "1.10"]}}}}',
        ),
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


# Commands


@pytest.mark.parametrize(
    "command",
    [
        "npx -y pkg",
        ["npx -y", "pkg"],
        ["npx", "-y pkg"],
        [" npx ", "-y", "pkg"],
        ["npx.cmd", "-y", "pkg"],
        ["C:\\Program Files\\nodejs\\npx.cmd", "-y", "pkg"],
        '"C:\\Program Files\\nodejs\\npx.cmd" -y pkg',
        ["C:\\nodejs\\node.exe", "C:\\nodejs\\node_modules\\npm\\bin\\npx-cli.js", "-y", "pkg"],
        ["/Users/ada/.nvm/versions/node/v22.1.0/bin/npx", "-y", "pkg"],
        "/Users/ada/bin/npx -y pkg",
        "cmd /c npx -y pkg",
        ["cmd", "/c", "npx -y pkg"],
        ["C:\\Windows\\System32\\CMD.EXE", "/d", "/s", "/C", "npx.cmd", "-y", "pkg"],
        ["cmd", "/k", "chcp 65001 >nul && npx -y pkg"],
        ["powershell.exe", "-NoProfile", "-Command", "npx -y pkg"],
        ["wsl", "npx", "-y", "pkg"],
        ["wsl.exe", "-d", "Ubuntu", "--", "bash", "-c", "source ~/.nvm/nvm.sh && npx -y pkg"],
        ["/bin/zsh", "-lc", "exec npx -y 'pkg' 2>/dev/null"],
        ["bash", "-l", "-c", "npx -y pkg"],
        ["/usr/bin/env", "npx", "-y", "pkg"],
    ],
)
def test_wrappers_come_off(command, imported):
    draft = imported(command=command)
    assert (draft.command, draft.env, draft.enabled) == (["npx", "-y", "pkg"], {}, True)


@pytest.mark.parametrize(
    "command",
    [
        f"API_KEY={TOKEN} MODE=b uvx pkg",
        ["env", f"API_KEY={TOKEN}", "MODE=b", "uv", "tool", "run", "pkg"],
        ["sh", "-c", f"export API_KEY='{TOKEN}'; MODE=b uvx pkg"],
        ["cmd", "/c", f'set API_KEY={TOKEN}&& set "MODE=b" && uvx.exe pkg'],
        ["cmd", "/c", "set", f"API_KEY={TOKEN}", "&&", "set", "MODE=b", "&&", "uvx", "pkg"],
        ["pwsh", "-c", f"$env:API_KEY='{TOKEN}'; $env:MODE='b'; uvx pkg"],
    ],
)
def test_variables_that_a_wrapper_sets_go_into_env(command, imported):
    draft = imported(command=command)
    assert (draft.command, draft.secrets) == (["uvx", "pkg"], {"api_key": TOKEN})
    assert draft.env == {"API_KEY": "{{user-secret:api_key}}", "MODE": "b"}


@pytest.mark.parametrize(
    "script",
    ["server | tee log", "server $(date)", ". ./env.sh && server", "server *.md", "a || b"],
)
def test_a_script_that_does_more_stays_and_is_the_admins(script, imported, tmp_path):
    draft = imported(args=["-c", script])
    assert (draft.command, draft.cwd) == (["sh", "-c", script], str(tmp_path))
    assert draft.enabled and draft.is_for_admin


def test_a_script_keeps_reading_its_secret_from_env(imported):
    draft = imported(args=["-c", 'server "$DB_PASSWORD"'], env={"DB_PASSWORD": TOKEN})
    assert (draft.command[2], draft.secrets) == ('server "$DB_PASSWORD"', {"db_password": TOKEN})


def test_a_windows_virtual_environment_is_found_in_its_linux_form(imported, tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").touch()
    draft = imported(command="${workspaceFolder}\\.venv\\Scripts\\python.exe")
    assert draft.command == [f"{tmp_path}/.venv/bin/python"]


def test_a_path_with_a_space_is_one_word(imported):
    for path in ("/opt/My Tools/server", "C:\\My Tools\\server.exe"):
        assert imported(command=path).command == [path]


# Credentials


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(n, TOKEN) for n in ("GITHUB_TOKEN", "API_KEY", "apiKey", "PGPASSWORD", "MYSQL_PWD")],
        *[(n, TOKEN) for n in ("PRIVATEKEY", "accessKey", "SLACK_WEBHOOK_URL", "OPENAI_KEY")],
        *[(n, TOKEN) for n in ("DBPASS", "NEO4J_PW", "TOKEN_PROD", "SECRET_KEY_BASE", "X_SESSION")],
        *[("DB_PASSWORD", v) for v in ("root", "123", "postgres", "pa$word", "$2b$10$a", "%41%42")],
        *[("DB_PASSWORD", v) for v in ("Xy!$AB#9k", "YourMom", "a<b", "$ecret")],
        ("TOKEN_URL", "https://example.com/token?client_secret=letmein"),
        ("AWS_SECRET_ACCESS_KEY", f"/{RANDOM}"),
        ("DATABASE_URL", "postgres://ada:letmein@db.example/main"),
        ("REDIS", "redis://:p%C3%A9@cache"),
        ("SQL", "Server=db;User Id=sa;Password=abc;"),
        ("SQL", "ada:letmein@tcp(db:3306)/main"),
        ("ORACLE", "scott/tiger@db:1521/main"),
        ("ENDPOINT", "https://example.com/?token=letmein"),
        ("NOTIFY", "https://hooks.example/services/T01/B02/abcdef"),
        ("EXTRA", '{"Authorization": "Bearer letmein"}'),
        ("EXTRA", "X-Api-Key: letmein"),
        ("ANYTHING", RANDOM),
        ("ANYTHING", f"/{RANDOM}"),
        ("ANYTHING", "Xk9#mP2$vL"),
        ("ANYTHING", "Zq7-x_Lm2Pw9-Kd3_Vb8Nc4-Ht6y"),
        ("ANYTHING", UUID),
    ],
)
def test_tokens_move_into_secrets(name, value, imported):
    draft = imported(env={name: value})
    secret = name.lower()
    assert (draft.env, draft.secrets) == ({name: "{{user-secret:" + secret + "}}"}, {secret: value})
    assert value not in draft.as_yaml() + str(draft.notes)


def test_plain_settings_stay(imported):
    env = {"MAX_TOKENS": "100000", "AUTH_MODE": "browser", "USE_AUTH": "true", "PORT": "0123"}
    env |= {"AUTH_PROVIDER": "google", "JIRA_PROJECT_KEY": "PLATFORM", "SPACE_KEYS": "ENG2,OPS"}
    env |= {"AUTH": "basic", "TOKEN_TTL": "3600", "API_KEY_HEADER": "X-Api-Key", "API_KEY": ""}
    env |= {"URL": "https://example.com:8443/a", "BASE": f"https://{RANDOM}.example.com"}
    env |= {"AUTH_URL": "https://example.com/login", "OAUTH_TOKEN_ENDPOINT": "https://example.com"}
    env |= {"TENANT_ID": UUID, "MODEL": "Qwen2.5-VL-72B-Instruct", "PRICE": "$5 or 10%"}
    env |= {"PROMPT": "Use basic language in your answers", "DB_HOST": "main.db"}
    arguments = ["-y", "@scope/mcp-server-k8s@1.2.3", f"image@sha256:{'a1' * 32}", "--no-auth"]
    arguments += ["stdio", "--project-key", "PLATFORM", "-p", "8080", "mcp/vault-token:latest"]
    arguments += ["git+ssh://git@example.com/a/b", "postgresql://ada@db:5432/main"]
    draft = imported(env=env, args=arguments)
    assert (draft.env, draft.command[1:], draft.secrets) == (env, arguments, {})


@pytest.mark.parametrize(
    "value",
    [
        *("${input:pat}", "${env:PAT}", "${PAT}", "$PAT", "%PAT%", "$env:PAT", "{env:PAT}"),
        *("${PAT:-}", "${PAT-}", "${PAT:?unset}", "${PAT:-${OTHER}}", "${{ secrets.PAT }}"),
        *("<YOUR_TOKEN>", "YOUR_KEY_HERE", "your-api-key", "ghp_xxxxxxxx", "sk-...", "{{PAT}}"),
        *("xoxb-your-bot-token", "GITHUB_TOKEN", "[token]", "Bearer ntn_****", "REPLACE_ME"),
        *("$pat", "$GitHubToken", "my-api-key", "api_key", "你的密钥", "op://vault/item/field"),
    ],
)
def test_a_token_that_is_missing_is_left_to_be_set(value, imported, monkeypatch):
    monkeypatch.setenv("PAT", TOKEN)  # Nobody can be asked whether to take it.
    draft = imported(env={"PAT": value})
    assert (draft.env, draft.secrets) == ({"PAT": "{{user-secret:pat}}"}, {"pat": None})
    assert draft.enabled


@pytest.mark.parametrize(
    ("value", "written", "secrets"),
    [
        ("${REGION}", "eu", {}),
        ("https://$REGION.example/%REGION%", "https://eu.example/eu", {}),
        ("${REGION:-us}/${UNSET:-${REGION}}/${UNSET:-}", "eu/eu/", {}),
        ("${input:site-name}", "wiki", {}),
        ("${input:code}", "{{user-secret:code}}", {"code": None}),
        ("Bearer ${X}", "Bearer {{user-secret:x}}", {"x": None}),
        ("db://ada:${X}@${REGION}/a", "db://ada:{{user-secret:x}}@eu/a", {"x": None}),
        ("db://ada:letmein@${REGION}/a", "{{user-secret:v}}", {"v": "db://ada:letmein@eu/a"}),
        (
            '{"Authorization": "Bearer ${X}"}',
            '{"Authorization": "Bearer {{user-secret:x}}"}',
            {"x": None},
        ),
        ("$(gh auth token)", "{{user-secret:gh-auth-token}}", {"gh-auth-token": None}),
        ("`gh auth token`", "{{user-secret:gh-auth-token}}", {"gh-auth-token": None}),
        (f'"ghp_{RANDOM}"', "{{user-secret:v}}", {"v": f"ghp_{RANDOM}"}),
        ("Run `ls` first", "Run `ls` first", {}),
        ("${DATABASE_URL}", "{{user-secret:database_url}}", {"database_url": None}),
        ("${API_KEY:-letmein}", "{{user-secret:api_key}}", {"api_key": "letmein"}),
    ],
)
def test_only_a_variable_that_is_a_credential_becomes_a_secret(
    value, written, secrets, imported, monkeypatch
):
    monkeypatch.setenv("REGION", "eu")
    inputs = [{"id": "site-name", "default": "wiki"}, {"id": "code", "password": True}]
    draft = imported({"inputs": inputs}, env={"V": value})
    assert (draft.env, draft.secrets, draft.enabled) == ({"V": written}, secrets, True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--api-key", TOKEN],
        [f"--token={TOKEN}"],
        [f"--token {TOKEN}"],
        ["--stdio", f"npx pkg --api-key {TOKEN}"],
        [f"postgres://ada:{TOKEN}@db.example/main"],
        ["--header", f"Authorization: Bearer {TOKEN}"],
        ["-u", "ada", "-p", TOKEN],
        ["-u", "ada", f"-p{TOKEN}"],
        ["-uada", f"-p{TOKEN}"],
        ["--user", f"ada:{TOKEN}"],
        ["--config", json.dumps({"exaApiKey": TOKEN})],
        [f"https://example.com/mcp?api_key={TOKEN}"],
        ["--token", f"${{X:-{TOKEN}}}"],
    ],
)
def test_a_token_in_a_command_is_never_written(arguments, imported, tmp_path):
    draft = imported(command="server", args=arguments)
    assert TOKEN not in draft.as_yaml() + str(draft.notes)
    assert TOKEN in str(draft.secrets)
    assert loaded([draft], tmp_path) == {}


@pytest.mark.parametrize(
    "script",
    [
        f"API_KEY={TOKEN} a | b",
        f"a --token '{TOKEN}' | b",
        f"a -H 'Bearer {TOKEN}' | b",
        f"a --token ${{X:-{TOKEN}}} | b",
    ],
)
def test_a_token_in_a_script_is_never_written(script, imported):
    draft = imported(args=["-c", script])
    assert not draft.enabled and TOKEN not in draft.as_yaml()


@pytest.mark.parametrize("option", [["--api-key", TOKEN], [f"--api-key={TOKEN}"]])
def test_a_known_servers_token_goes_by_its_variable(option, imported):
    draft = imported(command="npx", args=["@upstash/context7-mcp@latest", *option, "-v"])
    assert (draft.command, draft.enabled) == (["npx", "@upstash/context7-mcp@latest", "-v"], True)
    assert draft.env == {"CONTEXT7_API_KEY": "{{user-secret:context7_api_key}}"}


@pytest.mark.parametrize(
    ("header", "env"),
    [
        ("Authorization:${AUTHORIZATION}", {"AUTHORIZATION": f"Bearer {TOKEN}"}),
        (f"Authorization: Bearer {TOKEN}", {}),
    ],
)
def test_mcp_remote_fills_in_its_headers_from_env(header, env, imported):
    draft = imported(command="npx", args=["mcp-remote", "--header", header], env=env)
    assert (draft.enabled, draft.command[3]) == (True, "Authorization:${AUTHORIZATION}")
    assert draft.secrets == {"authorization": f"Bearer {TOKEN}"}


@pytest.mark.parametrize("option", [["-e", "{}"], ["--env", "{}"], ["--env={}"], ["-e{}"]])
def test_a_containers_token_goes_by_the_environment(option, imported):
    given, kept = ([w.format(v) for w in option] for v in (f"API_KEY={TOKEN}", "API_KEY"))
    draft = imported(command="docker", args=["run", *given, "-e", "PAT", "-e", "UNSET", "image"])
    assert draft.command == ["docker", "run", *kept, "-e", "PAT", "-e", "UNSET", "image"]
    assert (draft.enabled, draft.secrets) == (True, {"api_key": TOKEN, "pat": None})


def test_an_env_file_is_read(imported, tmp_path):
    lines = ["\ufeff# A", "", f"export PAT = {TOKEN} # b", "A='x # y'", 'B="1\\n2"', "C=", "D=a#b"]
    (tmp_path / ".env").write_bytes("\r\n".join([*lines, "E=old"]).encode())
    draft = imported(envFile="${workspaceFolder}/.env", env={"E": "new"})
    assert draft.secrets == {"pat": TOKEN}
    assert [draft.env[name] for name in "ABCDE"] == ["x # y", "1\n2", "", "a#b", "new"]


def test_codex_passes_on_the_variables_that_it_names(imported, monkeypatch):
    monkeypatch.setenv("REGION", "eu")
    draft = imported(env_vars=["REGION", {"name": "PAT"}, "UNSET", "HOME"])
    assert draft.env == {"REGION": "eu", "PAT": "{{user-secret:pat}}"}


def test_a_password_managers_reference_is_kept_for_its_own_program(imported):
    draft = imported(command="op run -- server", env={"PAT": "op://vault/item/field"})
    assert draft.secrets == {"pat": "op://vault/item/field"}


# Folders and files


def test_a_bare_name_is_a_path_where_its_option_or_variable_says_so(imported, tmp_path):
    (source := tmp_path / "src").mkdir()
    env = {"PYTHONPATH": "src", "NODE_PATH": ".:./src", "DATA_DIR": "src", "PROFILE": "src"}
    draft = imported(command="uv --directory src run x --root=src", env=env, share=["s"])
    assert draft.command == ["uv", "--directory", str(source), "run", "x", f"--root={source}"]
    assert list(draft.env.values()) == [str(source), f"{tmp_path}:{source}", str(source), "src"]
    assert imported(command="npm --prefix src start").command[2] == str(source)
    assert imported(command="server --project=src").command[1] == "--project=src"


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        ("~/a,~/b", "H/a,H/b"),
        ("H/a:H/b", "H/a:H/b"),
        ('["H/a", "H/b"]', '["H/a", "H/b"]'),
        ("file://H/a", "file://H/a"),
        ('"H/a"', "H/a"),
    ],
)
def test_folders_in_any_notation_can_be_reached(typed, written, imported, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", home := str(tmp_path / "home"))
    monkeypatch.setattr(rules, "why_unavailable", lambda: None)
    folders = [f"{home}/{name}" for name in "ab" if f"/{name}" in typed]
    for folder in folders:
        Path(folder).mkdir(parents=True)
    choose_sandboxes([draft := imported(args=["--in", typed.replace("H", home)])])
    assert draft.command[2] == written.replace("H", home)
    assert draft.is_for_admin and draft.sandbox == {"write": folders}


def test_paths_keep_their_meaning(tmp_path):
    (tmp_path / ".vscode").mkdir()
    (tmp_path / "server.js").touch()
    arguments = ["server.js", ".", "--in=.\\x", "$(pwd)/docs", "a/b"]
    arguments += ["~/notes", "$HOME/notes", "%USERPROFILE%\\notes", "${userHome}${/}notes"]
    file = tmp_path / ".vscode/mcp.json"
    file.write_text(json.dumps({"servers": {"s": {"command": "sh", "args": arguments}}}))
    [draft] = import_servers(file)
    here = [f"{tmp_path}/server.js", str(tmp_path), f"--in={tmp_path}/x", f"{tmp_path}/docs"]
    assert draft.command[1:] == [*here, "a/b", *[f"{Path.home()}/notes"] * 4]


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("python -m pkg.server", "pkg"),
        ("npm run mcp", "package.json"),
        ("npm --silent start", "package.json"),
        ("uv run server", "pyproject.toml"),
        ("go run .", "go.mod"),
        ("npx tsx main.ts", "main.ts"),
    ],
)
def test_a_projects_command_runs_in_the_project(command, file, imported, tmp_path):
    assert imported(command=command).cwd is None
    (tmp_path / file).touch()
    draft = imported(command=command)
    assert (draft.cwd, draft.enabled) == (str(tmp_path), True)
    assert imported(command="npx -y pkg").cwd is None


def test_claude_code_says_which_project_a_server_is_for(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "package.json").touch()
    scope = {"mcpServers": {"s": {"command": "npm run mcp"}}}
    projects = {str(tmp_path / name): scope for name in "ab"}
    (tmp_path / ".claude.json").write_text(json.dumps({"projects": projects}))
    assert [draft.cwd for draft in import_servers(tmp_path / ".claude.json")] == list(projects)


def test_cd_sets_the_working_folder(imported, tmp_path):
    draft = imported(args=["-c", f"cd {tmp_path} && npm run mcp"])
    assert (draft.command, draft.cwd) == (["npm", "run", "mcp"], str(tmp_path))


@pytest.mark.parametrize("command", ["server ${workspaceFolder}", "server .", "npm run mcp"])
def test_a_home_is_never_taken_for_the_project(command, imported, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    draft = imported(command=command)
    assert not draft.enabled and str(tmp_path) not in draft.as_yaml()


@pytest.mark.parametrize(
    ("name", "value", "written"),
    [
        ("MEMORY_FILE_PATH", "~/graph/memory.jsonl", "{{home}}/memory.jsonl"),
        ("MEMORY_FILE_PATH", "memory.json", "{{home}}/memory.json"),
        ("MEMORY_FILE_PATH", "C:\\Users\\ada\\memory.json", "{{home}}/memory.json"),
        ("MEMORY_FILE_PATH", "%APPDATA%\\mcp\\memory.json", "{{home}}/memory.json"),
        ("URL", "sqlite:////srv/a.db?mode=rwc", "sqlite:///{{home}}/a.db?mode=rwc"),
    ],
)
def test_a_data_file_is_each_persons_own(name, value, written, imported):
    draft = imported(env={name: value})
    assert (draft.env, draft.is_for_admin, draft.shared) == ({name: written}, False, False)


@pytest.mark.parametrize(
    ("entry", "is_for_admin"),
    [
        ({"args": ["~"]}, True),
        ({"args": ["--root=/srv/notes"]}, True),
        ({"env": {"ROOTS": '["/tmp"]'}}, True),
        ({"env": {"GOOGLE_APPLICATION_CREDENTIALS": "/etc/g.json"}}, True),
        ({"cwd": "/tmp"}, True),
        ({"command": "docker run -v notes:/data image"}, True),
        ({"command": "docker run --mount type=bind,src=/srv,dst=/a image /a"}, True),
        ({"command": "docker run image /a"}, False),
        ({"env": {"Path": "C:\\Windows"}}, False),
        ({"args": ["/opt/server/index.js", "/usr/bin/chromium"]}, False),
        ({"env": {"HOME": "/home/ada", "PATH": "/usr/bin:/bin", "URL": "http://a/tmp"}}, False),
    ],
)
def test_the_importers_folders_are_the_admins_unless_shared(entry, is_for_admin, imported):
    assert imported(**entry).is_for_admin == is_for_admin
    assert not imported(share=["s"], **entry).is_for_admin


@pytest.mark.skipif(bool(rules.why_unavailable()), reason="there is no sandbox to propose")
def test_a_shared_database_has_one_writer_and_never_opens_the_whole_home(
    imported, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "settings.ini").touch()
    env = {"MEMORY_FILE_PATH": "~/graph/memory.jsonl", "SETTINGS": "~/settings.ini", "PAT": TOKEN}
    draft = imported(share=["*"], args=["--db-path", "~/test.db"], env=env)
    choose_sandboxes([draft])
    write = [f"{tmp_path}/test.db", f"{tmp_path}/graph"]
    assert draft.sandbox == {"read": [f"{tmp_path}/settings.ini"], "write": write}
    backend = loaded([draft], tmp_path)["s"]
    assert (backend.shared, backend.env["PAT"]) == (True, "{{secret:s.pat}}")


# What is turned off


@pytest.mark.parametrize(
    ("rest", "entry"),
    [
        *[({}, {key: ["rm"]}) for key in ("excludeTools", "disabledTools", "disabled_tools")],
        ({}, {"exclude_tools": "rm"}),
        ({"tools": {"exclude": ["s__rm", "other__ls"]}}, {}),
        ({"tools": {"s_rm": False, "s_ls": True}}, {}),
        ({"permission": {"s_rm": "deny", "s_ls": "allow"}}, {}),
        ({"permissions": {"deny": ["mcp__s__rm", "Bash(rm:*)"]}}, {}),
        ({"agent": {"profiles": {"write": {"context_servers": {"s": ZED_TOOLS}}}}}, {}),
    ],
)
def test_an_excluded_tool_is_disabled(rest, entry, imported):
    assert imported(rest, **entry).disabled_tools == ["rm"]


def test_an_excluded_tool_of_no_named_server_is_reported(imported):
    draft = imported({"tools": {"exclude": ["drop", "s__rm", "other__ls"]}})
    assert any(note.startswith("assumed: it has no tool drop,") for note in draft.notes)


@pytest.mark.parametrize("key", ["includeTools", "enabled_tools", "tools"])
def test_only_included_tools_get_the_tag(key, imported, tmp_path):
    backend = loaded([imported(**{key: ["ls", "cat(path)"]})], tmp_path)["s"]
    tagged = {name: rule.tags for name, rule in backend.tools.items()}
    assert (backend.tags, tagged) == ((), {"ls": ("s",), "cat": ("s",)})


@pytest.mark.parametrize(
    "rest",
    [
        {"mcp": {"excluded": ["s"]}},
        {"mcp": {"allowed": ["other"]}},
        {"disabledMcpServers": ["s"]},
        {"tools": {"s*": False}},
    ],
)
def test_a_server_that_the_file_turns_off_stays_off(rest, imported):
    assert not imported(rest).enabled


@pytest.mark.parametrize(
    ("entry", "enabled", "words"),
    [
        (
            {"args": ["/no/where"]},
            True,
            "assumed: /no/where is a path on the gateway's host, where it",
        ),
        ({"args": ["C:\\Users\\ada"]}, True, "is a path on the gateway's host, where it"),
        ({"env": {"API": "http://localhost:3000"}}, True, "localhost:3000 now means"),
        ({"command": "no-such-program"}, True, "is not installed"),
        ({"args": ["--token", TOKEN]}, False, "take TOKEN_REMOVED and its option out"),
        ({"autoApprove": []}, True, "not carried over: autoApprove"),
        ({"envFile": ".env"}, False, "cannot read"),
        ({"env": {"SERVICE_KEY_2": TOKEN, "X_KEY": TOKEN}}, True, "assumed: X_KEY is a credential"),
        ({"env": {"AUTH": "google"}}, True, "assumed: AUTH is no credential"),
        ({"env": {"URL": "https://your-site.example"}}, True, "looks like an example"),
        ({"env": {"URL": "${UNSET}"}}, False, "in place of ${UNSET}"),
        ({"command": "cmd /c", "args": ["a | b"]}, False, "needs a Windows shell"),
        ({"includeTools": []}, False, "all of its tools"),
        ({"disabled": "true"}, False, "turned off"),
        ({"disabled": True}, False, "turned off"),
        ({"args": ["${input:folder}"]}, False, "in place of ${input:folder}"),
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


PIECES = ["cmd /c", "sh -c", "wsl", "env", "npx", "docker run", "cd", "set", "A=b", "&&", "|", "'"]
PIECES += [
    '"',
    " ",
    " ",
    " ",
    "$A_B",
    "${X:-",
    "}",
    "{",
    "%X_Y%",
    "-e",
    "-v",
    "--token",
    "~",
    "\\",
    ".",
]
PIECES += ["/a.db", "${PWD}", "$(pwd)", "=", ":", "mcp-remote", "--header", "{{", "sqlite:///"]
TYPED = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(words=st.lists(st.sampled_from(PIECES) | TYPED, min_size=1, max_size=5), value=TYPED)
def test_whatever_is_typed_gives_a_configuration_that_loads(words, value, imported, tmp_path):
    draft = imported(command=words, env={"V": value, "API_KEY": TOKEN})
    draft.enabled = bool(draft.command)
    choose_sandboxes([draft])
    assert TOKEN not in draft.as_yaml()
    draft.cwd = None  # It may hold the new folder.
    assert ("s" in loaded([draft], tmp_path)) == draft.enabled
