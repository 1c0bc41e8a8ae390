"""Finding the program that a command means, under the wrappers that people put around it.

`cmd /c`, `powershell -Command`, `wsl`, `env` and `sh -c` are taken off. The variables and working
folder that they set go into the draft. A script that does more stays a script.
"""

import os
import re
import shlex
import shutil
from itertools import groupby, takewhile
from pathlib import PureWindowsPath

from mtlsgw.sandbox.paths import search_path
from mtlsgw.starter.draft import BackendDraft, runs_container
from mtlsgw.starter.importing.clients import NotImportable
from mtlsgw.starter.importing.questions import Questions

SHELLS = ("sh", "bash", "zsh", "dash")
WINDOWS_SHELLS = ("cmd", "powershell", "pwsh")
# Programs that mean the same wherever they are installed.
STANDARD = re.compile(
    r"npx|npm|node|uvx?|pipx|pnpm|yarn|bunx?|deno|docker|podman|java|python[\d.]*"
)
WINDOWS_SUFFIX = re.compile(r"(?i)(?<=\S)\.(exe|cmd|bat|ps1)$")
WSL_OPTIONS = ("-d", "--distribution", "-u", "--user", "--cd", "--shell-type")  # With a value.
ASSIGNMENT = re.compile(r"(?:\$env:)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
OPERATOR = re.compile(r"[&;|<>()]+")
# Steps that only find the program or set up a console.
NO_EFFECT = re.compile(r"(source|\.) \S*/nvm\.sh|nvm use [\w./]+( --silent)?|chcp \d+|set -e\w*")
DISCARDED_OUTPUT = re.compile(
    r"\s+2?>\s*(?:/dev/null|nul)\s*(?=&&|;)|\s+2>\s*(?:/dev/null|nul)\s*$"
)
# What only a shell can do: substitution, its own variables, patterns and a quoted or escaped `$`.
NEEDS_SHELL = re.compile(r"`|\$[(@*#?$!\d]|\$\{?[a-z]|\\\$|'[^']*\$|\*|\n|(?<!\S)#")


def program_name(word: str) -> str:
    """`npx`, for any of `npx`, `npx.cmd` and `/usr/bin/npx`."""
    return WINDOWS_SUFFIX.sub("", PureWindowsPath(word).name).lower()


def script_index(command: list[str]) -> int | None:
    """The place of the script in a command such as `sh -c SCRIPT`."""
    options = list(takewhile(lambda word: word.startswith("-"), command[1:]))
    has_script = any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in options)
    is_shell = program_name(command[0]) in SHELLS and len(command) > len(options) + 1
    return len(options) + 1 if is_shell and has_script else None


def unwrap(draft: BackendDraft) -> None:
    """Take the wrappers off the draft's command."""
    while True:
        words = _split_program(draft.command)
        inner = _run_steps(draft, words) or words
        inner = _inside_wrapper(draft, inner) or inner
        if inner == draft.command:
            break
        draft.command = inner
    if not draft.command[0]:
        raise NotImportable("its command is blank")
    if program_name(draft.command[0]) in WINDOWS_SHELLS and "-File" not in draft.command:
        draft.disable("it needs a Windows shell; write the command as a program and its arguments")


def _split_program(words: list[str]) -> list[str]:
    """Split the first word if it is a command line, and not a path that holds a space."""
    first = words[0].strip()
    head, _, tail = first.partition(" ")
    has_folder = bool(re.search(r"[/\\]", head)) and not head.startswith(('"', "'"))
    ends_path = STANDARD.fullmatch(program_name(head)) or WINDOWS_SUFFIX.search(head)
    is_path = has_folder and not (ends_path or os.path.isfile(head) or tail.startswith("-"))
    if os.path.exists(os.path.expanduser(first)) or (is_path and "=" not in head):
        return [first, *words[1:]]
    split = _split(first, escapes="\\" not in first) or [""]
    needs_shell = len(words) == 1 and any(word in ("|", "||") for word in split)
    return ["sh", "-c", first] if needs_shell else [*split, *words[1:]]


def _split(line: str, *, escapes: bool, operators: str = "") -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=operators)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", "\\" if escapes else ""
    try:
        return list(lexer)
    except ValueError:
        raise NotImportable("its command has an unclosed quote") from None


def _inside_wrapper(draft: BackendDraft, words: list[str]) -> list[str] | None:
    """The command that a wrapper runs. None if it is no wrapper, or does more than that."""
    name, rest = program_name(words[0]), words[1:]
    if name in WINDOWS_SHELLS:
        switches = [word.lower() in ("/c", "/k", "-c", "-command") for word in rest]
        rest = rest[switches.index(True) + 1 :] if any(switches) else []
        if len(rest) == 1:
            rest = _split(DISCARDED_OUTPUT.sub("", rest[0]), escapes=False, operators="&;|<>")
        return _run_steps(draft, rest, in_shell=True)
    if name == "wsl":
        return _inside_wsl(draft, rest)
    if name in ("env", "cross-env", "exec", "call") and rest and not rest[0].startswith("-"):
        return rest
    if script_index(words) == len(rest) and not _needs_shell(draft, rest[-1]):
        script = _split(DISCARDED_OUTPUT.sub("", rest[-1]), escapes=True, operators="&;|<>()")
        return _run_steps(draft, script, in_shell=True)
    return None


def _needs_shell(draft: BackendDraft, script: str) -> bool:
    """A script that reads its `env` stays one, since a secret can reach it in no other way."""
    names = {*draft.env, *re.findall(r"(\w+)=", script)} - {"PATH"}
    return bool(NEEDS_SHELL.search(script) or names & {*re.findall(r"\$\{?(\w+)", script)})


def _inside_wsl(draft: BackendDraft, words: list[str]) -> list[str]:
    while words[1:] and words[0].startswith("-"):
        draft.cwd = words[1] if words[0] == "--cd" else draft.cwd
        words = words[2:] if words[0] in WSL_OPTIONS else words[1:]
    return words


def _run_steps(
    draft: BackendDraft, words: list[str], *, in_shell: bool = False
) -> list[str] | None:
    """Apply steps such as `cd DIR &&` and `A=b` to the draft, and return the command after them.

    Returns None, and changes nothing, if a step does anything else.
    """
    groups = groupby(words, lambda word: word in ("&&", ";", "&"))
    *steps, last = [list(step) for is_separator, step in groups if not is_separator] or [[]]
    assignments = list(takewhile(ASSIGNMENT.fullmatch, last))
    command, cwd, env = last[len(assignments) :], draft.cwd, dict(draft.env)
    for step in filter(None, [*steps, assignments]):
        values = step[1:] if step[0].lower() in ("cd", "export", "set") else step
        found = [ASSIGNMENT.fullmatch(word) for word in values]
        if step[0].lower() == "cd" and values[:-1] in ([], ["/d"], ["/D"]) and values:
            is_relative = not re.match(r"[/~$%]|[A-Za-z]:", values[-1])
            cwd = f"{cwd}/{values[-1]}" if cwd and is_relative else values[-1]
        elif found and all(found):
            env |= {match[1]: match[2] for match in found if match}
        elif not NO_EFFECT.fullmatch(" ".join(step)):
            return None
    if not command or (in_shell and any(map(OPERATOR.fullmatch, command))):
        return None
    draft.cwd, draft.env = cwd, env
    return command


def split_options(draft: BackendDraft, questions: Questions) -> None:
    """Split an argument such as `--port 3000`, which only a client that uses a shell would."""
    words: list[str] = []
    for word in draft.command:
        found = re.fullmatch(r"(--[\w-]+|-y) +[^\s-].*", word)
        is_joined = found and questions.confirm(
            f"Are {found[1]} and the text after it separate arguments?",
            assume=True,
            assumption=f"{found[1]} and the text after it are separate arguments",
        )
        words += _split(word, escapes=False) if is_joined else [word]
    draft.command = words


def unquote_values(draft: BackendDraft, questions: Questions) -> None:
    """Take off quotes that were typed around a whole value, as for a shell."""

    def unquoted(text: str, what: str) -> str:
        found = re.fullmatch(r"""(--[\w-]+=|)(["'])([^"']+)\2""", text)
        is_habit = found and questions.confirm(
            f"Take off the quotes around {what}?",
            assume=True,
            assumption=f"the quotes around {what} are no part of it",
        )
        return found[1] + found[3] if found and is_habit else text

    script = script_index(draft.command)
    draft.command = [
        word if index == script else unquoted(word, f"argument {index}")
        for index, word in enumerate(draft.command)
    ]
    draft.env = {name: unquoted(text, f"the value of {name}") for name, text in draft.env.items()}


def use_standard_program(draft: BackendDraft) -> None:
    """Write `npx` for `npx.cmd` or for another machine's `/opt/homebrew/bin/npx`, and so on.

    A path that exists here stays, unless it is the one on PATH: it may pick a version.
    """
    program, *rest = draft.command
    name = program_name(program)
    in_venv = re.sub(r"/Scripts/([^/]+)\.exe$", r"/bin/\1", program)
    program = draft.command[0] = in_venv if os.path.isfile(in_venv) else program
    is_another = os.path.isfile(program) and program != shutil.which(name, path=search_path())
    if is_another or (name.startswith("python") and "/" in program and os.path.isfile(program)):
        return
    if name == "node" and rest and program_name(rest[0]) == "npx-cli.js":
        name, rest = "npx", rest[1:]
    elif name == "uv" and rest[:2] == ["tool", "run"]:
        name, rest = "uvx", rest[2:]
    elif name == "py":
        name, rest = "python3", rest[1:] if rest and re.fullmatch(r"-3[\d.]*", rest[0]) else rest
    elif not STANDARD.fullmatch(name) and name not in SHELLS:
        name = program if re.search(r"[/\\]", program) else WINDOWS_SUFFIX.sub("", program)
    if name != program and re.search(r"[/\\]", program) and not os.path.isfile(program):
        draft.assume(f"{name} on this host can stand in for {program}")
    draft.command = [name, *rest]


def move_container_variables(draft: BackendDraft) -> list[str]:
    """Turn `-e NAME=VALUE` into `-e NAME` and an entry in env, which can hold a secret.

    Returns the names of the variables that the container takes from the client's environment.
    """
    if not runs_container(draft.command):
        return []
    inherited = []
    for index, before in enumerate(draft.command[:-1], start=1):
        pattern = "()" if before in ("-e", "--env") else "(--env=|-e)"
        found = re.fullmatch(rf"{pattern}([A-Za-z_]\w*)(?:=(.*))?", draft.command[index], re.DOTALL)
        option, name, value = found.groups() if found else ("", "", None)
        if not name or name in ("PATH", "HOME") or name.startswith("DOCKER_"):
            continue  # In env, these would change the engine's own client.
        if value is None:
            inherited += [name] if option != "-e" or name.isupper() else []
        else:
            draft.command[index] = option + name
            if name not in draft.env or not re.fullmatch(rf"\$\{{?{name}\}}?|%{name}%", value):
                draft.env[name] = value
    return inherited
