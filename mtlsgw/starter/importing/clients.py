"""Reading an MCP client's file into one form, whichever client wrote it."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mtlsgw.client.onboarding.jsonc import as_strict
from mtlsgw.settings.templates import PLACEHOLDER, is_mistyped
from pki.errors import UserError

SECTIONS = (
    "mcpServers",
    "servers",  # VS Code
    "mcp_servers",  # Codex
    "context_servers",  # Zed
    "mcp.servers",
    "amp.mcpServers",
)
# Clients keep a project's file in one of these, or else at the top of the project.
IN_A_PROJECT = (".vscode", ".cursor", ".gemini", ".codex", ".opencode", ".zed", ".roo", ".claude")
# A file below one of these, in a home, is for all projects.
IN_A_HOME = (".config", ".codeium", ".copilot", "Library", "AppData")

URL_KEYS = {"url", "serverUrl", "httpUrl"}
INCLUDE_KEYS = ("includeTools", "enabled_tools", "tools")
EXCLUDE_KEYS = ("excludeTools", "disabledTools", "disabled_tools")
BARE_TOOL = r"(?!mcp_)(?!.*__)[\w-]+"  # With no server's name in front.
CARRIED_KEYS = {"command", "args", "env", "environment", "envFile", "env_vars", "cwd", "type"}
CARRIED_KEYS |= {"disabled", "enabled", *INCLUDE_KEYS[:2], *EXCLUDE_KEYS}

ENV_LINE = re.compile(
    r"""[ \t]*(?:(?:export[ \t]+)?(?P<name>[\w.-]+)[ \t]*=[ \t]*
                 (?:"(?P<double>(?:\\.|[^"\\])*)"|'(?P<single>[^']*)'|(?P<bare>(?!["'\s])[^\n]*?|)))?
        [ \t]*(?:(?<!\S)\#[^\n]*)?(?:\n|\Z)""",
    re.VERBOSE,
)


class NotImportable(Exception):
    """Nothing of an entry can be imported. The message says why."""


@dataclass(frozen=True)
class ClientEntry:
    """One server in a client's file, with what the rest of the file says about it."""

    title: str
    members: Any  # As in the file.
    file: Path
    project: Path | None  # None: the client runs it in whichever project is open.
    inputs: dict[str, dict[str, Any]]  # VS Code's, by id.
    is_off: bool
    excluded_tools: list[str]
    excluded_anywhere: list[str]  # Tools that are turned off with no server's name.


@dataclass(frozen=True, kw_only=True)
class ClientServer:
    """An entry's checked settings, under one set of names."""

    words: list[str]
    env: dict[str, str]
    env_file: str | None
    inherited: list[str]  # Variables that the client passes on, if it has them.
    cwd: str | None
    is_off: bool
    included_tools: list[str] | None  # None: all.
    excluded_tools: list[str]
    other_keys: list[str]


def read_entries(path: Path) -> list[ClientEntry]:
    """Each server in the file. Claude Code's projects may repeat a name."""
    document, file = _parse(path), path.absolute()
    scopes = [(_project_of(file), document)]
    scopes += [(Path(name), _object(s)) for name, s in _object(document.get("projects")).items()]
    entries: list[ClientEntry] = []
    for project, scope in scopes:
        inputs = [*_list(scope.get("inputs")), *_list(_object(scope.get("mcp")).get("inputs"))]
        by_id = {str(each.get("id")): each for each in map(_object, inputs)}
        bare = [name for name in map(str, _exclusions(scope)) if re.fullmatch(BARE_TOOL, name)]
        for title, members in _servers(scope):
            off, excluded = _is_turned_off(scope, title), [*_excluded_tools(scope, title)]
            entry = ClientEntry(title, members, file, project, by_id, off, excluded, bare)
            entries += [] if entry in entries else [entry]
    if not entries:
        raise UserError(f"{path} has no servers; it needs an object such as mcpServers or servers")
    return entries


def _servers(scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    under_mcp = _object(scope.get("mcp"))
    for key in SECTIONS:
        yield from [*_object(scope.get(key)).items(), *_object(under_mcp.get(key)).items()]
    for title, members in under_mcp.items():  # As opencode has them.
        if _object(members).get("type") in ("local", "remote"):
            yield title, members


def _project_of(file: Path) -> Path | None:
    folder = file.parent.parent if file.parent.name in IN_A_PROJECT else file.parent
    is_for_all = any(folder.is_relative_to(Path.home() / name) for name in IN_A_HOME)
    return None if is_for_all or folder == Path.home() else folder


def _is_turned_off(scope: dict[str, Any], title: str) -> bool:
    """Whether Gemini CLI's or Claude Code's lists of servers leave this one out."""
    mcp = _object(scope.get("mcp"))
    allowed = mcp.get("allowed", scope.get("allowMCPServers"))
    lists = [mcp.get("excluded"), scope.get("excludeMCPServers"), scope.get("disabledMcpServers")]
    is_excluded = any(title in _list(each) for each in lists)
    return is_excluded or (isinstance(allowed, list) and bool(allowed) and title not in allowed)


def _exclusions(scope: dict[str, Any]) -> list[Any]:
    """Gemini CLI's lists of tools to turn off."""
    return [*_list(scope.get("excludeTools")), *_list(_object(scope.get("tools")).get("exclude"))]


def _excluded_tools(scope: dict[str, Any], title: str) -> Iterator[str]:
    """The server's tools in the file's own lists, and in the profile that Zed starts with."""
    agent = _object(scope.get("agent"))
    profile = _at(agent, "profiles", str(agent.get("default_profile", "write")))
    yield from (n for n, on in _at(profile, "context_servers", title, "tools").items() if not on)
    names = [*_exclusions(scope), *_list(_at(scope, "permissions").get("deny"))]
    names += [name for name, is_on in _at(scope, "tools").items() if is_on is False]
    names += [name for name, action in _at(scope, "permission").items() if action == "deny"]
    for name in map(str, names):
        if found := re.fullmatch(rf"(?:mcp__?)?{re.escape(title)}__?(.+)", name):
            yield found[1]
        elif name.endswith("*") and fnmatchcase(title, name):
            yield "*"


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _at(members: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        members = _object(members.get(key))
    return members


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


# One entry


def read_server(entry: ClientEntry) -> ClientServer:
    members = _with_usual_spelling(_object(entry.members))
    if isinstance(nested := members.get("command"), dict):  # As Zed has had it.
        members = {**members, **nested, "command": nested.get("path")}
        members.pop("path", None)
    if not members.get("command"):
        remote = "it is remote, and a backend is a stdio program"
        raise NotImportable(remote if members.keys() & URL_KEYS else "no command")
    arguments = members.get("args") or []
    env = members.get("env") or members.get("environment") or {}
    if not (isinstance(arguments, list) and isinstance(env, dict)):
        raise NotImportable("its args must be a list, and its env an object")
    includes = [members[key] for key in INCLUDE_KEYS if isinstance(members.get(key), list | str)]
    excludes = [name for key in EXCLUDE_KEYS for name in _list(members.get(key))]
    switches = (str(members.get("disabled")).lower(), str(members.get("enabled")).lower())
    carried = CARRIED_KEYS | ({"tools"} if isinstance(members.get("tools"), list) else set())
    return ClientServer(
        words=[as_text(word) for word in [*_list(members["command"]), *arguments]],
        env={as_text(name): as_text(value) for name, value in env.items() if value is not None},
        env_file=as_text(members["envFile"]) if members.get("envFile") else None,
        inherited=[as_text(_object(n).get("name", n)) for n in _list(members.get("env_vars"))],
        cwd=as_text(members["cwd"]) if members.get("cwd") else None,
        is_off=entry.is_off or switches[0] == "true" or switches[1] == "false",
        included_tools=_tool_names(_list(includes[0])) if includes else None,
        excluded_tools=_tool_names([*excludes, *entry.excluded_tools]),
        other_keys=sorted(members.keys() - carried),
    )


def _with_usual_spelling(members: dict[str, Any]) -> dict[str, Any]:
    """Read `exclude_tools` as `excludeTools`, and so on, so that no restriction is missed."""
    usual = {key.lower().replace("_", ""): key for key in sorted(CARRIED_KEYS)}
    spelled = {k: usual.get(re.sub(r"[\s_-]", "", k.lower()), k) for k in members}
    return {k if spelled[k] in members else spelled[k]: value for k, value in members.items()}


def _tool_names(items: list[Any]) -> list[str]:
    """Gemini CLI allows `name(arguments)`, and a list may be typed as one text with commas."""
    texts = (as_text(item).partition("(")[0] for item in items)
    return [*dict.fromkeys(n.strip() for text in texts for n in text.split(",") if n.strip())]


def as_text(value: object) -> str:
    """The value as text that means the same in the gateway's configuration."""
    if not isinstance(value, str | int | float):
        raise NotImportable("its command, args and env must hold text")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    text = re.sub(r"\{\{\s*([A-Z][A-Z0-9_]*)\s*\}\}", r"<\1>", text)  # An example's blank.
    if re.search(r"[\0\ud800-\udfff]", text):
        raise NotImportable("it holds a NUL or a broken character")
    if PLACEHOLDER.search(text) or is_mistyped(text):
        raise NotImportable("it holds text in {{braces}}, which the gateway reads as a template")
    return text


# Parsing


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8; save it with that encoding") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _parse(path: Path) -> dict[str, Any]:
    is_toml, text = path.suffix.lower() == ".toml", _read(path)
    try:
        return tomllib.loads(text) if is_toml else _object(_json(text))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid {'TOML' if is_toml else 'JSON'}: {error}") from None


def _json(text: str) -> Any:
    # Numbers become arguments and variables, so they stay as they were typed.
    return json.loads(
        as_strict(text).rstrip() or "{}",
        object_pairs_hook=_without_repeats,
        parse_int=str,
        parse_float=str,
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value:
            raise ValueError(f"{key!r} appears twice in one object; keep one")
    return members


def read_env_file(path: Path) -> dict[str, str]:
    """The variables in a `.env` file. Raises UserError unless every line can be read."""
    text, position, env = _read(path), 0, {}
    while position < len(text):
        if not (line := ENV_LINE.match(text, position)):
            number = text.count("\n", 0, position) + 1
            raise UserError(f"line {number} of {path} is not NAME=VALUE")
        if line["name"]:
            double = re.sub(r'\\([n"\\])', lambda e: e[1].replace("n", "\n"), line["double"] or "")
            env[line["name"]] = as_text(double or line["single"] or line["bare"] or "")
        position = line.end()
    return env
