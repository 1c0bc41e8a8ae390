"""Importing the servers in an MCP client's file as draft backends.

It reads `mcpServers`, VS Code's `servers` and Codex's TOML. Whatever looks like a token becomes a
secret, so that it is not written into the configuration. Each change leaves a note on the draft.
"""

import json
import os
import re
import shlex
import shutil
import tomllib
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

from mtlsgw.client.onboarding.jsonc import as_strict
from mtlsgw.sandbox.paths import search_path, split_option
from mtlsgw.secrets.values import clean_value
from mtlsgw.settings.templates import PLACEHOLDER, is_mistyped
from mtlsgw.starter.draft import BackendDraft, as_name, runs_container, unique
from pki.errors import UserError

SECTIONS = ("mcpServers", "servers", "mcp_servers")

CLIENT_FOLDERS = (".vscode", ".cursor", ".gemini", ".codex")
URL_KEYS = {"url", "serverUrl", "httpUrl"}
CARRIED_KEYS = {"command", "args", "env", "cwd", "type", "disabled", "enabled"}
FILTER_KEYS = {"includeTools", "excludeTools", "disabledTools", "enabled_tools", "disabled_tools"}

VARIABLE = re.compile(r"\$\{(?:env:|input:)?([^{}]+?)(?::-([^{}]*))?\}")
LOOPBACK = re.compile(
    r"\b(?:localhost|127\.0\.0\.1|host\.docker\.internal)\b(?::\d+)?|\[::1\](?::\d+)?"
)
PATH = re.compile(r"(?:--?[\w-]+=)?((?:/|[A-Za-z]:[\\/]).*)")


class NotImportable(Exception):
    """Nothing of an entry can be imported. The message says why."""


def import_servers(file: Path) -> list[BackendDraft]:
    """A draft for each server in the file. One that cannot be imported has only a note."""
    folder = file.absolute().parent
    workspace = folder.parent if folder.name in CLIENT_FOLDERS else folder
    drafts: list[BackendDraft] = []
    for title, entry in read_servers(file):
        draft = BackendDraft(unique(as_name(title), [other.name for other in drafts]))
        if draft.name != title:
            draft.notes.append(f"was named {title!r}")
        try:
            _fill(draft, entry, workspace)
        except NotImportable as why:
            draft = BackendDraft(draft.name, notes=[f"not imported: {why}"], enabled=False)
        drafts.append(draft)
    return drafts


# Reading the client's file


def read_servers(path: Path) -> list[tuple[str, Any]]:
    """Each server's name and entry. Claude Code's projects may repeat a name."""
    document = _parse(path)
    projects = _object(document.get("projects")).values()
    scopes = [document, _object(document.get("mcp")), *map(_object, projects)]
    servers: list[tuple[str, Any]] = []
    for section in (_object(scope.get(key)) for scope in scopes for key in SECTIONS):
        servers += [server for server in section.items() if server not in servers]
    if not servers:
        raise UserError(f"{path} has no servers; it needs an object named {' or '.join(SECTIONS)}")
    return servers


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _parse(path: Path) -> dict[str, Any]:
    is_toml = path.suffix.lower() == ".toml"
    try:
        text = path.read_text("utf-8-sig")
        return tomllib.loads(text) if is_toml else _object(_json(text))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8; save it with that encoding") from None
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


# From one entry to a draft


def _fill(draft: BackendDraft, entry: Any, workspace: Path) -> None:
    if not isinstance(entry, dict) or not entry.get("command"):
        is_remote = isinstance(entry, dict) and entry.keys() & URL_KEYS
        raise NotImportable(
            "it is remote, and a backend is a stdio program" if is_remote else "no command"
        )
    _copy(draft, entry)
    if entry.get("disabled") is True or entry.get("enabled") is False:
        draft.disable("it was turned off")
    _note_other_keys(draft, entry.keys() - CARRIED_KEYS)
    if runs_container(draft.command):
        _move_container_variables(draft)
    _fill_in_variables(draft, workspace)
    _move_tokens(draft)
    _make_paths_absolute(draft, workspace)
    _note_host(draft)


def _copy(draft: BackendDraft, entry: dict[str, Any]) -> None:
    arguments, env = entry.get("args") or [], entry.get("env") or {}
    if not (isinstance(arguments, list) and isinstance(env, dict)):
        raise NotImportable("its args must be a list, and its env an object")
    words = [*_program(_text(entry["command"]), alone=not arguments), *map(_text, arguments)]
    in_cmd = PureWindowsPath(words[0]).stem.lower() == "cmd" and words[1:2] in (["/c"], ["/C"])
    draft.command = words[2:] if in_cmd and words[2:] else words
    draft.env = {_text(name): _text(value) for name, value in env.items() if value is not None}
    draft.cwd = _text(entry["cwd"]) if entry.get("cwd") else None
    if not draft.command[0].strip() or not all(name and "=" not in name for name in draft.env):
        raise NotImportable("its command, or a name in its env, is blank or malformed")
    if "connect" in words and any(PureWindowsPath(word).stem == "mtlsgw" for word in words):
        raise NotImportable("it is this program's own way into a gateway")


def _program(command: str, *, alone: bool) -> list[str]:
    """Split `command` into words if it is a whole command line, as some clients allow."""
    if not alone or "\\" in command or os.path.exists(command):
        return [command.strip()]
    try:
        return shlex.split(command) or [""]
    except ValueError:
        raise NotImportable("its command has an unclosed quote") from None


def _text(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise NotImportable("its command, args and env must hold text")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search(r"[\0\ud800-\udfff]", text):
        raise NotImportable("it holds a NUL or a broken character")
    if PLACEHOLDER.search(text) or is_mistyped(text):
        raise NotImportable("it holds text in {{braces}}, which the gateway reads as a template")
    return text


def _note_other_keys(draft: BackendDraft, keys: set[str]) -> None:
    if keys:
        draft.notes.append(f"not carried over: {', '.join(sorted(keys))}")
    if keys & FILTER_KEYS:
        advice = f"`mtlsgw-ca issue NAME --deny {draft.name}/TOOL`"
        draft.notes.append(f"its tag grants all of its tools; withhold some with {advice}")


def _move_container_variables(draft: BackendDraft) -> None:
    """Turn `-e NAME=TOKEN` into `-e NAME` and an entry in env, which can hold a secret."""
    for index, before in enumerate(draft.command[:-1], start=1):
        name, _, value = draft.command[index].partition("=")
        is_variable = before in ("-e", "--env") and name and name not in draft.env
        if is_variable and (VARIABLE.search(value) or is_token(name, value)):
            draft.command[index], draft.env[name] = name, value


def _fill_in_variables(draft: BackendDraft, workspace: Path) -> None:
    """Expand the client's `${...}` variables whose values are known."""
    home = str(Path.home())
    known = {"userHome": home, "HOME": home, "pathSeparator": "/", "/": "/"}
    known |= dict.fromkeys(["workspaceFolder", "workspaceRoot"], str(workspace))
    known["workspaceFolderBasename"] = workspace.name

    def fill(text: str) -> str:
        return VARIABLE.sub(lambda v: known.get(v[1], v[0] if v[2] is None else v[2]), text)

    draft.command = [fill(word) for word in draft.command]
    draft.env = {name: fill(value) for name, value in draft.env.items()}
    draft.cwd = draft.cwd and fill(draft.cwd)
    for variable in VARIABLE.finditer(" ".join([*draft.command, draft.cwd or ""])):
        # Programs such as mcp-remote fill in ${NAME} from their own environment.
        if variable[0][2:-1] not in draft.env:
            draft.disable(
                f"write a value in place of ${{{variable[1]}}}, which the client filled in"
            )


def _move_tokens(draft: BackendDraft) -> None:
    for name, value in draft.env.items():
        if VARIABLE.search(value) and not is_token("", VARIABLE.sub("${}", value)):
            draft.env[name] = VARIABLE.sub(lambda v: as_secret(draft, v[1], None), value)
        elif is_token(name, value):
            draft.env[name] = as_secret(draft, name, None if VARIABLE.search(value) else value)
        _note_loopback(draft, value)
    _note_loopback(draft, " ".join(draft.command))
    remove_tokens_from_command(draft)


def _note_loopback(draft: BackendDraft, text: str) -> None:
    for address in dict.fromkeys(LOOPBACK.findall(text)):
        draft.notes.append(f"{address} now means the gateway's host")


def _make_paths_absolute(draft: BackendDraft, workspace: Path) -> None:
    """Resolve `~` and relative paths, since a backend has its own home and working folder."""
    base = workspace / os.path.expanduser(draft.cwd or "")
    draft.cwd = draft.cwd and os.path.normpath(base)

    def absolute(word: str) -> str:
        if word == "~" or word.startswith("~/"):
            return os.path.expanduser(word)
        is_relative = re.match(r"\.\.?(/|$)", word) or (
            re.match(r"\w.*[./]", word) and os.path.exists(base / word)
        )
        return os.path.normpath(base / word) if is_relative else word

    def absolute_value(word: str) -> str:
        option, value = split_option(word)
        return option + absolute(value)

    draft.command = [absolute_value(word) for word in draft.command]
    draft.env = {name: absolute(value) for name, value in draft.env.items()}


def _note_host(draft: BackendDraft) -> None:
    program, *arguments = draft.command
    if not shutil.which(program, path=search_path()):
        draft.notes.append(f"{program} is not installed on this host")
    words = [*arguments, *draft.env.values(), draft.cwd or ""]
    for path in dict.fromkeys(match[1] for word in words if (match := PATH.fullmatch(word))):
        absent = "" if os.path.exists(path.partition(":/")[0]) else ", where it does not exist"
        draft.notes.append(f"{path} is now a path on the gateway's host{absent}")


# Finding tokens

REMOVED = "TOKEN_REMOVED"

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credential|cookie|authorization|webhook)(?!s_)"
    r"|(api|access|private|license|signing|encryption|master|app)key"
    r"|(^|_)(keys?|pass|pwd?|pat|auth|bearer|jwt|dsn|headers?)(_|$)"
)
# Names such as TOKEN_FILE, whose value describes a secret and is not one.
_ABOUT_A_SECRET = re.compile(
    r"(file|path|dir|mode|type|method|name|limit|tokens|enabled|stdin)$"
    r"|(token|auth|authorization)_(url|uri|endpoint)$"
)
_SECRET_VALUE = re.compile(
    r"://[^/\s:@]*:(?!\$\{)[^\s]+@"  # A password in a URL
    r"|(?i:(token|key|secret|sig|password|pwd)\"?\s*[=:]\s*\"?|bearer\s+|basic\s+)[\w+%.-]{6}"
    r"|(?<![\w/.-])(gh[pousr]_|github_pat_|glpat-|xox[a-z]-|[sr]k[-_]|AKIA|AIza|eyJ)[\w-]{12}"
    r"|PRIVATE KEY-----"
)
# Twenty letters and digits in a row, unless they pin a commit or an image.
_RANDOM = re.compile(r"(?<![A-Za-z0-9@:#])[A-Za-z0-9]{20,}")
_SWITCHES = ("", "true", "false", "yes", "no", "on", "off", "none", "0", "1")


def is_token(name: str, value: str) -> bool:
    """Whether a value looks like a credential, by its name or by its shape."""
    if value.lower() in _SWITCHES or _is_file(value):
        return False
    words = name.lower().replace("-", "_")
    if _SECRET_NAME.search(words) and not _ABOUT_A_SECRET.search(words):
        return True
    runs = [] if value.startswith(("/", "~/")) else _RANDOM.findall(value)
    return bool(_SECRET_VALUE.search(value)) or any(not (r.isalpha() or r.isdigit()) for r in runs)


def _is_file(value: str) -> bool:
    """Whether the value is a path. A leading slash is not enough: base64 can have one too."""
    is_path = re.match(r"/|~/|\.\.?/|[A-Za-z]:\\", value)
    return bool(is_path and (re.search(r"\.\w{2,5}$", value) or os.path.exists(value)))


def as_secret(draft: BackendDraft, label: str, value: str | None) -> str:
    """Add `value` to the draft's secrets, and return the placeholder that replaces it.

    If the value is None, unusable or like `<your token>`, the secret is left for the operator to
    set.
    """
    try:
        is_placeholder = value is None or re.fullmatch(r"<[^<>]*>", value)
        value = None if is_placeholder else clean_value(value or "", f"the value of {label}")
    except UserError as error:
        draft.notes.append(str(error))
        value = None
    return f"{{{{secret:{draft.add_secret(label, value)}}}}}"


def remove_tokens_from_command(draft: BackendDraft) -> None:
    """Move tokens from the command into secrets, and disable the draft if there were any.

    Every user of a host can read a command line, so the gateway puts no secret in one.
    """
    for index, (before, word) in enumerate(pairwise(["", *draft.command])):
        if assignment := re.fullmatch(r"([\w-]+)=(.*)", word, re.DOTALL):
            label, value = assignment.groups()
        elif not word.startswith("-"):
            label, value = (before if re.fullmatch(r"-(?!-no-)[\w-]+", before) else ""), word
        else:
            continue
        if is_token("" if "${" in value else label, value):
            secret = as_secret(draft, label or "argument", value)
            draft.command[index] = word.removesuffix(value) + REMOVED
            draft.disable(
                f"argument {index} looks like a token, and anyone on this host can read a command"
                f" line. See whether the server takes it from env, as {secret}"
            )
