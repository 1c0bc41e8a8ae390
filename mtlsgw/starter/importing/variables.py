"""The variables in clients' files, in the syntax of any client or shell.

People also type a syntax that their client does not expand, so all of them are read in every file.
A bare `$NAME` or `%NAME%` counts only where it stands apart, since passwords hold those signs too.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mtlsgw.starter.importing.clients import ClientEntry
from mtlsgw.starter.importing.questions import Questions

_START, _END = r"""(?<![^\s=:;,/\\"'])""", r"""(?![^\s:;,/\\"'@&.?])"""
VARIABLE = re.compile(
    r"\$\{\{\s*(?P<action>[\w.]+)\s*\}\}"  # Continue and GitHub
    r"|\$\{(?P<braced>(?:[^{}]|\{[^{}]*\})+)\}"
    r"|\{(?P<opencode>(?:env|file):[^{}]+)\}"
    r"|\$(?P<powershell>env:\w+)"
    rf"|{_START}\$(?P<bare>[A-Z_][A-Z0-9_]+|[a-z]+(?:_[a-z]+)+){_END}"
    rf"|{_START}\$\((?P<command>[^()]+)\){_END}"
    r"|(?:^|(?<=[=:])|(?<=Bearer ))`(?P<backquoted>[^`]+ [^`]+)`$"
    rf"|{_START}%(?P<windows>CD|[A-Za-z_]\w{{2,}})%{_END}"
)
PARTS = re.compile(
    r"(?:(?P<source>[A-Za-z]+)(?::(?![-=?+])|\.))?(?P<name>.+?)"
    r"(?:(?::[-=]|(?<=[A-Z0-9_]{2})-(?![A-Z]))(?P<default>.*)|:\?.*)?",
    re.DOTALL,
)
PROJECT_NAME = re.compile(
    r"(?i)workspace(folder(basename)?|root|path)|claude_project_dir|pwd|cwd|cd"
)


@dataclass(frozen=True)
class Variable:
    """One use of a variable."""

    text: str
    source: str  # "env", "input", "file" and so on.
    name: str
    default: str | None
    before: str  # The text around it, without any other variable.
    after: str


def substitute(text: str, value_of: Callable[[Variable], str | None]) -> str:
    """Replace each variable with its value. One whose value is None stays."""

    def replace(match: re.Match[str]) -> str:
        parts = PARTS.fullmatch(match[match.lastgroup or 0])
        assert parts
        before, after = (VARIABLE.sub("", t) for t in (text[: match.start()], text[match.end() :]))
        usual = "command" if match["command"] or match["backquoted"] else "env"
        source = (parts["source"] or usual).lower().removeprefix("local")
        value = value_of(Variable(match[0], source, parts["name"], parts["default"], before, after))
        return match[0] if value is None else value

    return VARIABLE.sub(replace, text)


def variables_in(text: str) -> list[Variable]:
    found: list[Variable] = []
    substitute(text, found.append)
    return found


def with_places(
    text: str, entry: ClientEntry, questions: Questions, *, is_script: bool = False
) -> str:
    """Fill in the variables that name the importer's home and project. A script keeps its $PWD."""
    home = Path.home()
    places = dict.fromkeys(["userhome", "home", "userprofile"], home)
    places |= {"appdata": home / ".config", "localappdata": home / ".local/share"}
    places |= dict.fromkeys(["extensionpath", "claude_plugin_root"], entry.file.parent)
    places |= dict.fromkeys(["pathseparator", "/"], Path("/"))

    def place(variable: Variable) -> str | None:
        name = variable.name.lower()
        if not names_project(variable):
            return str(places[name]) if variable.source == "env" and name in places else None
        if (is_script and name == "pwd") or not (project := questions.project()):
            return None
        return project.name if name.endswith("basename") else str(project)

    return substitute(text, place)


def names_project(variable: Variable) -> bool:
    """VS Code puts a folder's name after the variable's, as in ${workspaceFolder:api}."""
    is_plain = variable.source in ("env", "command")
    return bool(PROJECT_NAME.fullmatch(variable.name if is_plain else variable.source))
