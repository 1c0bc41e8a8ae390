"""A draft's working folder and paths, and whom they are for.

A backend has its own home and working folder, so paths become absolute. A data file moves into each
person's home, since several processes that write one file lose each other's changes. A backend that
names any other folder or file of the importer's is kept for the admin.
"""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from mtlsgw.sandbox.advice import DATABASES, NEVER_WRITTEN
from mtlsgw.sandbox.paths import CERTIFICATE_VARIABLES, SCRIPTS, search_path, split_option, within
from mtlsgw.secrets.credentials import names_credential
from mtlsgw.starter.draft import BackendDraft, runs_container, unique
from mtlsgw.starter.importing.clients import as_text
from mtlsgw.starter.importing.commands import program_name, script_index
from mtlsgw.starter.importing.questions import Questions

# Commands that work only in a project, and a file that such a project has.
PROJECT_COMMANDS = {
    r"(npm|pnpm|yarn|bun)( -\S+)* (run|run-script|start)\b(?! \S*/)|yarn (?!dlx)": "package.json",
    r"(poetry|pdm|hatch|rye|pixi) run": "pyproject.toml",
    r"pipenv run": "Pipfile",
    r"go run (?!\S+@)": "go.mod",
    r"cargo run": "Cargo.toml",
    r"dotnet run": "*.*proj",
    r"deno task": "deno.json*",
    r"bundle exec": "Gemfile",
    r"php artisan": "artisan",
    r"mvn\b": "pom.xml",
    r"gradle\b": "build.gradle*",
    r"make\b": "[Mm]akefile",
    r"(docker|podman)[ -]compose(?! (-f|--file))": "*compose.y*ml",
}
NAMES_PROJECT = re.compile(r" (--prefix|--directory|--project|--cwd|--dir|--manifest-path|-C)[ =]")
# What finds programs on another system. A child gets the gateway's PATH, and a home of its own.
HOST_VARIABLES = re.compile(
    r"(?i)HOME|USERPROFILE|(LOCAL)?APPDATA|SYSTEM(ROOT|DRIVE)|PROGRAMFILES.*|WINDIR|COMSPEC|PATHEXT"
)
CODE_VARIABLES = ("PATH", "PYTHONPATH", "NODE_PATH", "JAVA_HOME", *CERTIFICATE_VARIABLES)
CODE_SUFFIXES = (*SCRIPTS, ".mts", ".jar", ".dll", ".php", ".whl", ".tgz")
ABSOLUTE = re.compile(r"/|[A-Za-z]:[\\/]|\\\\")
DATA_LABEL = re.compile(r"(?i)memory|(?<![a-z])(db|data|database|store|storage|state)(?![a-z])")
DATABASE_URL = re.compile(r"(?:sqlite|duckdb)[\w+]*:///|file:(?://)?(?=/)")
PATH_LABEL = re.compile(r"(?i)(path|(?<![a-z])(dir|directory|folder|root|file|cwd))s?=?$")
PROJECT_TOOLS = ("uv", "npm", "pnpm", "yarn", "bun", "poetry", "dotnet", "go", "make")
LIST_MARK = re.compile(r"([,:])(?!//)")
MOUNTS = ("-v", "--volume", "--mount", "--env-file")


def drop_host_variables(draft: BackendDraft) -> None:
    dropped = [name for name in draft.env if HOST_VARIABLES.fullmatch(name)]
    for name, path in draft.env.items():
        if name.upper() == "PATH" and not any(map(os.path.isdir, path.split(":"))):
            dropped.append(name)
    for name in dropped:
        del draft.env[name]
    if dropped:
        draft.notes.append(f"not carried over, since the gateway has its own: {', '.join(dropped)}")


def absolute(path: str, questions: Questions) -> str:
    """The path as it was meant, in the project if it is relative."""
    path = os.path.expanduser(path if ABSOLUTE.match(path) and path[0] != "/" else _slashes(path))
    if ABSOLUTE.match(path) or not (project := questions.project()):
        return path
    return os.path.normpath(project / path)


def _slashes(path: str) -> str:
    return path if os.path.exists(path) else path.replace("\\", "/")


def resolve_paths(draft: BackendDraft, questions: Questions) -> None:
    """Set the working folder if the command needs one, and make every path absolute."""
    if draft.cwd:
        draft.cwd = absolute(draft.cwd, questions)
    elif folder := _working_folder(draft.command, questions):
        draft.cwd = str(folder)
        draft.notes.append(f"it runs in {folder}, as it did for the client")
    base = Path(draft.cwd) if draft.cwd else questions.known_project

    def resolved(text: str, label: str = "") -> str:
        items = LIST_MARK.split(text)
        if items[1:] and all(_is_path_in(base, item, label) for item in items[::2]):
            return "".join(i if n % 2 else resolved(i, label) for n, i in enumerate(items))
        path = _slashes(text)
        if re.match(r"~(/|$)", path) or (text.startswith("/") and path != text):
            return os.path.expanduser(path)
        is_named = re.match(r"[\w.]" if PATH_LABEL.search(label) else r"[\w.].*[./]", path)
        is_here = base and is_named and os.path.exists(base / path)
        is_script = re.fullmatch(r"\w[\w./-]*", path) and path.endswith(SCRIPTS) and "/" in path
        if is_here or re.match(r"\.\.?(/|$)", path) or is_script:
            return os.path.normpath(base / path) if base else absolute(path, questions)
        return text

    script = script_index(draft.command)
    for index, word in enumerate(draft.command):
        option, value = split_option(word)
        if index == script:
            draft.command[index] = re.sub(r"(?<![^\s=])~(?=/)", lambda _: str(Path.home()), word)
        elif _is_mount(draft.command, index):
            host, colon, rest = value.partition(":")
            draft.command[index] = (
                option + resolved(host, _label(draft.command, index)) + colon + rest
            )
        elif not runs_container(draft.command) or not index:
            label = _label(draft.command, index)
            is_tool = program_name(draft.command[0]) in PROJECT_TOOLS
            label = "folder" if is_tool and NAMES_PROJECT.match(f" {label} ") else label
            draft.command[index] = option + resolved(value, label)
    if not runs_container(draft.command):
        draft.env = {name: resolved(value, name) for name, value in draft.env.items()}


def _is_path_in(base: Path | None, text: str, label: str) -> bool:
    """Whether an item of a list is a path, by its form or because it is in the project."""
    is_here = base and text and PATH_LABEL.search(label) and os.path.exists(base / text)
    return bool(is_here or re.match(r"/|(~|\.\.?)(/|$)", text))


def _label(words: list[str], index: int) -> str:
    """The option that a word holds the value of, if any."""
    before = words[index - 1] if index else ""
    return split_option(words[index])[0] or (before if before.startswith("-") else "")


def _working_folder(command: list[str], questions: Questions) -> Path | None:
    """The project, if the command would mean something else in another folder."""
    name, known = program_name(command[0]), questions.known_project
    line = " ".join([name, *command[1:]])
    if NAMES_PROJECT.search(line) and not name.startswith("python"):
        return None
    for pattern, marker in PROJECT_COMMANDS.items():
        if re.match(pattern, line):
            if known and not any(known.glob(marker)):
                questions.known_project = None
            return questions.project()
    if not known:
        return None
    signs = []
    if module := re.match(r"(?:python[\d.]*|uv run)(?: \S+)*? -m (\w+)", line):
        signs += [module[1], f"{module[1]}.py", f"src/{module[1]}"]
    if line.startswith("uv run "):
        signs += ["pyproject.toml"]
    if package := re.match(r"(?:npx|bunx|(?:npm|pnpm) exec)(?: -\S+)* (\w[\w.-]*)(?: |$)", line):
        signs += [f"node_modules/.bin/{package[1]}"]
    # A project's own script tends to read the files around it.
    signs += [w for w in map(_slashes, command) if w.endswith(SCRIPTS) and not ABSOLUTE.match(w)]
    signs += [w for w in command[2:] if re.fullmatch(r"\w[\w-]*", w) and os.path.isdir(known / w)]
    is_needed = script_index(command) or any(os.path.exists(known / sign) for sign in signs)
    return known if is_needed else None


def _is_mount(command: list[str], index: int) -> bool:
    option = split_option(command[index])[0].rstrip("=") or command[index - 1]
    return runs_container(command) and option in MOUNTS


# Whom the paths are for


def assign_paths(draft: BackendDraft, questions: Questions) -> None:
    """Give each person their own data files, and keep the importer's other paths for the admin."""
    own = [_checked(draft.cwd, questions)] if draft.cwd else []
    draft.cwd = own[0] if own else None
    if runs_container(draft.command):
        mounts = (w for index, w in enumerate(draft.command) if _is_mount(draft.command, index))
        own += [split_option(word)[1] for word in mounts]
    else:
        words = list(draft.command)
        for index, word in enumerate(words[1:], start=1):
            option, value = split_option(word)
            label = _label(words, index)
            if index != script_index(words):
                draft.command[index] = option + _assign(label, value, own, questions)
        draft.env = {name: _assign(name, text, own, questions) for name, text in draft.env.items()}
    own += ["whatever its script reaches"] if script_index(draft.command) else []
    if own and not draft.is_for_all:
        draft.keep_for_admin(list(dict.fromkeys(own)))
    _check_program(draft)


def _assign(label: str, text: str, own: list[str], questions: Questions) -> str:
    """Return the text to write for a value. If it names the importer's paths, add them to `own`."""
    draft = questions.draft
    scheme = found[0] if (found := DATABASE_URL.match(text)) else ""
    path = text.removeprefix(scheme).partition("?")[0] if scheme else text
    query = text.removeprefix(scheme + path)
    if label in CODE_VARIABLES or "{{" in text:
        return text
    if _is_data_file(label, path):
        return scheme + _data_file(draft, path, questions) + query
    listed = [p for p in _paths_within(text) if not within(Path(p), NEVER_WRITTEN)]
    if not ABSOLUTE.match(path) or (listed[1:] and not os.path.exists(path)):
        own += listed
        draft.inner_paths += listed
        return text
    path = _checked(path, questions)
    is_key = names_credential(re.sub(r"(?i)[-_]?(file|path)=?$", "", label))
    if is_key or not (path.endswith(CODE_SUFFIXES) or within(Path(path), NEVER_WRITTEN)):
        own.append(path)
        draft.inner_paths += [path] if scheme else []
    return scheme + path + query


def _is_data_file(label: str, path: str) -> bool:
    suffix = PureWindowsPath(path).suffix.lower()
    is_data = suffix in DATABASES or (suffix == ".json" and DATA_LABEL.search(label))
    # A bare name, such as `main.db`, may as well be a host's.
    is_path = ABSOLUTE.match(path) or (DATA_LABEL.search(label) and "host" not in label.lower())
    return bool(is_data and is_path and "://" not in path and "config" not in label.lower())


def _data_file(draft: BackendDraft, path: str, questions: Questions) -> str:
    if draft.is_for_all:
        draft.shared = True
        draft.notes.append(f"one process serves everyone, so that no write to {path} is lost")
        return _checked(path, questions) if not os.path.isdir(os.path.dirname(path)) else path
    name = PureWindowsPath(path).name
    source = Path(draft.cwd or questions.known_project or "/", path)
    stem, dot, suffix = name.rpartition(".")
    taken = [n.rpartition(".")[0] for n, other in draft.data_files.items() if other != source]
    name = unique(stem, taken) + dot + suffix
    draft.data_files[name] = source
    start = f"; the admin's starts as a copy of {source}" if os.path.isfile(source) else ""
    draft.notes.append(f"each person has their own {name}{start}")
    return "{{home}}/" + name


def _paths_within(text: str) -> Iterator[str]:
    """The existing paths in a list or in JSON."""
    candidates = re.findall(r"""(?<![^\s"',;=:])(?:/(?!/)|~/)[^\s"',;:]+""", text)
    return filter(os.path.exists, map(os.path.expanduser, candidates))


def _checked(path: str, questions: Questions) -> str:
    """The path, or the one that the operator puts in its place if it does not exist here."""
    if os.path.exists(re.split("[,:]", path)[0]) and path.startswith("/"):
        return path
    if answer := questions.text(f"{path} does not exist here. The path in its place"):
        return as_text(os.path.abspath(os.path.expanduser(answer)))
    questions.draft.assume(f"{path} is a path on the gateway's host, where it does not exist")
    return path


def _check_program(draft: BackendDraft) -> None:
    program = draft.command[0]
    if shutil.which(program, path=draft.env.get("PATH", search_path())):
        return
    if not shutil.which(program, path=search_path()):
        draft.notes.append(f"{program} is not installed on this host")
    else:
        del draft.env["PATH"]
        draft.notes.append(f"its PATH is not carried over, since it has no {program} on this host")
