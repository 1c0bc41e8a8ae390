"""Checking a backend's sandbox without starting it, and suggesting what it probably needs.

`mtlsgw check` and `mtlsgw init` use this. Nothing here affects what is enforced.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mtlsgw.addresses import AddressClass, classify, parse_address
from mtlsgw.egress.named import hosts_in, named_hosts, options
from mtlsgw.egress.policy import WEB_PORTS, NetworkPolicy, policy_for
from mtlsgw.egress.proxies import read_proxies
from mtlsgw.sandbox import host, kernel, paths, resources, rules
from mtlsgw.sandbox.paths import SandboxAccess, real, split_option, within
from mtlsgw.sandbox.plan import LaunchPlan, Planner
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.hosts import ANY, DEFAULT, HostRule
from mtlsgw.settings.model import Config
from mtlsgw.settings.templates import PLACEHOLDER, is_personal, references
from mtlsgw.settings.units import MIB
from pki.errors import UserError

DROP_IN = "/etc/systemd/system/mtlsgw.service.d/backends.conf"
# What the shipped unit hides from the service, and the one place where it lets it write.
HOMES = (Path("/home"), Path("/root"), Path("/run/user"))
SERVICE_STATE = Path("/var/lib/mtlsgw")
SERVICE_CGROUP = Path("/sys/fs/cgroup/system.slice/mtlsgw.service")
NEVER_WRITTEN = tuple(map(Path, ("/usr", "/bin", "/lib", "/etc", "/proc", "/sys", "/dev")))
# Files that are written through a journal or a temporary file beside them.
DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".jsonl")
DATABASE_SETTING = re.compile(r"(?i)memory|database|(?<![a-z])db(?![a-z])")  # Its JSON file is one.
ABOUT_DATABASE = re.compile(r"(?i)conf|setting|option|schema|cred|secret|auth|key")  # Unless so.
# Options and variables whose folder a server only reads.
ONLY_READ = re.compile(r"(?i)browsers_path|java_home|dotnet_root|plugin|template|cert|font")
FILE_URL = re.compile(r"(?:file|sqlite[\w+]*|duckdb):/+")
URL = re.compile(r"\w://\S*")
PATH_IN_TEXT = re.compile(r"""(?<![^\s:,;='"(])/(?:\{\{[^}]*\}\}|[^\s:,;'"?])+""")
READ_ONLY = re.compile(r"(?i)EROFS|read-only file system")
NOT_OPENED = re.compile(
    rf"{READ_ONLY.pattern}|ENOENT|EACCES|no such file|permission denied"
    r"|not found|not exist|cannot find"
)
SETTINGS_FILE = re.compile(r"(?i)(?:config|\.(?:ya?ml|json|toml|ini|conf|cfg|env|properties))$")
INTERNAL_DOMAINS = (".internal", ".local", ".localhost", ".lan", ".corp", ".home.arpa", ".svc")
PUBLIC_WEB = NetworkPolicy(tuple(HostRule(ANY, port) for port in WEB_PORTS))


@dataclass(frozen=True)
class Proposal:
    """Paths to add under `sandbox:`, as they would be written there."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()


@dataclass(frozen=True)
class Problem:
    """Something wrong with a backend's settings. If it is fatal, the backend cannot start."""

    fatal: bool
    text: str


def check_backend(config: Config, backend: str) -> list[Problem]:
    """Return the reason why a backend cannot start, or else any warnings about its sandbox."""
    try:
        plan = Planner(config, backend, None, {}).plan()
        if plan.access:
            rules.require_enforceable(plan.access, plan.command[0])
    except UserError as error:
        return [Problem(True, str(error))]
    warnings = [*_path_warnings(plan, plan.access)] if plan.access else []
    warnings += _personal_file_warnings(config, config.settings.backends[backend])
    warnings += _network_warnings(config.settings.backends[backend], plan)
    return [Problem(False, text) for text in (*warnings, *_unit_warnings(config, backend))]


def _network_warnings(backend: Backend, plan: LaunchPlan) -> Iterator[str]:
    if plan.access is None or plan.network or policy_for(backend, {}) is None:
        return
    proxies = read_proxies(os.environ)
    if any(each and each.login for each in (proxies.http, proxies.https)):
        yield (
            "without a network namespace it would need the proxy's password, which it is not given;"
            " `sandbox: {network: open}` passes that on"
        )


def _personal_file_warnings(config: Config, backend: Backend) -> Iterator[str]:
    if not isinstance(box := backend.sandbox, Sandbox):
        return
    folder = config.path.parent
    named = (p.text for p in _paths_named(backend, folder) if not _covers(box.read, p.text, folder))
    for path in filter(_is_personal_file, dict.fromkeys((*named, *box.write))):
        if not _covers(box.write, os.path.dirname(path), folder):
            stem, suffix = os.path.splitext(path)
            yield (
                f"{path} is a file for each identity, and sandbox.write would make a missing one as"
                f" a folder; move it to {{{{home}}}}, or to {stem}/data{suffix} and allow {stem}"
            )


def _path_warnings(plan: LaunchPlan, access: SandboxAccess) -> Iterator[str]:
    denied = access.protected | access.hidden
    for path in dict.fromkeys((*access.read, *access.write, *access.named)):
        if path.is_relative_to(plan.home) or path in access.create:
            continue
        if real(path) in denied or within(real(path), access.protected):
            yield f"{path} is protected and stays hidden; give the backend a folder of its own"
        elif path not in access.named and not os.path.exists(path):
            yield f"{path} in its sandbox does not exist; make it, or correct the path"
    stated, home = set(map(real, (*access.read, *access.write))), real(os.path.expanduser("~"))
    for path in sorted(set(map(real, access.named)) - denied):
        if within(home, [path]) and not within(path, stated):
            yield (
                f"its command or `cwd` lets it read all of {path}, with any backups and copies of"
                " keys there; name a folder further inside, or confirm it in sandbox.read"
            )
    for path in map(real, access.write):
        is_file = not path.is_dir() and path not in map(real, access.create)
        if path.suffix in DATABASES and is_file and not within(path.parent, stated):
            yield (
                f"it cannot make a journal or a temporary file beside {path}, as most servers"
                " must; move the file to {{home}}, or to a folder of its own in sandbox.write"
            )
        if inner := sorted(p for p in denied if p != path and p.is_relative_to(path)):
            verbs = "add, replace or delete" if host.namespaces().files else "list, add or delete"
            yield (
                f"{path} holds the protected {inner[0]}, so the backend cannot {verbs}"
                " anything directly in it; give the backend a folder of its own"
            )
        if path.is_socket() and kernel.abi() < kernel.UNIX_ABI and not access.unix_sockets:
            yield f"this kernel cannot allow {path} alone; `sandbox.unix_sockets: true` allows all"


def _unit_warnings(config: Config, backend: str) -> Iterator[str]:
    settings = config.settings.backends[backend]
    installed = config.settings.state_dir.is_relative_to(SERVICE_STATE)
    lines = drop_in(config, settings) if installed else []
    if missing := [line for line in lines if line not in _drop_ins()]:
        yield f"under systemd, {DROP_IN} needs, below [Service]: {'  '.join(missing)}"


def how_children_are_bounded(config: Config) -> str | None:
    """What the bounds on memory and processes lack on this host, and why. None: nothing."""
    if not resources.has_controllers(SERVICE_CGROUP.parents[1]):
        why = "this host has no cgroups of version 2 for memory and processes"
    elif not config.settings.state_dir.is_relative_to(SERVICE_STATE):
        why = "that holds unless the gateway runs under a systemd unit with `Delegate=yes`"
    elif SERVICE_CGROUP.exists() and not resources.is_divided(SERVICE_CGROUP):
        why = "install this version's systemd unit, which has `Delegate=yes`, and restart"
    else:
        return None
    has_rlimit = os.geteuid() != 0 and host.namespaces().user
    what = "memory is" if has_rlimit else "memory and processes are"
    return (
        f"children's {what} only measured, so a fast one gets past its bound before it is"
        f" stopped; {why}"
    )


# Lines to paste.


def proposed_lines(config: Config, backend: str, error: str = "") -> dict[str, list[str]]:
    """The keys of `sandbox` that probably lack something, each with its whole new value.

    `error` is why the backend did not start, with its last output.
    """
    settings = config.settings.backends[backend]
    if not isinstance(box := settings.sandbox, Sandbox):
        return {}
    folder = config.path.parent
    protected, hidden = paths.protected_paths(config, ()), paths.hidden_paths(config, ())
    found, told = propose(settings, folder, protected), _paths_in_error(settings, error)

    def new(wanted: Iterable[str], have: Iterable[str]) -> list[str]:
        allowable = (p for p in wanted if real(p) not in hidden and not within(real(p), protected))
        return [path for path in dict.fromkeys(allowable) if not _covers(have, path, folder)]

    write = new((*found.write, *told.write), box.write)
    own = _untrusted_installation(config, backend) if error else []
    read = new((*own, *found.read, *told.read), (*box.read, *box.write, *write))
    hosts = _hosts_to_allow(settings, new((p.text for p in _paths_named(settings, folder)), ()))
    lines = {
        "read": (box.read, read),
        "write": (box.write, write),
        "hosts": ((DEFAULT,) if box.hosts is None else box.hosts, hosts),
    }
    return {key: [*stated, *more] for key, (stated, more) in lines.items() if more}


def as_advice(lines: dict[str, list[str]]) -> str:
    text = "it may need more than its sandbox allows. If so, write under its `sandbox:`"
    if "write" in lines:
        text += " (a folder that it only reads goes under `read`)"
    shown = (f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in lines.items())
    return "\n      ".join([text, *shown])


# Hosts to allow.


def _hosts_to_allow(backend: Backend, files: Iterable[str]) -> list[str]:
    """The hosts in its settings and in these files that it cannot reach. No name is looked up."""
    if (policy := policy_for(backend, {})) is None:
        return []
    urls = hosts_in(("", line) for file in files for line in _settings_in(file))
    wanted = named_hosts(backend, {})
    wanted += (rule for rule in urls if not _reaches(PUBLIC_WEB, rule))
    lacking = (rule for rule in wanted if not _reaches(policy, rule))
    return [str(rule) for rule in dict.fromkeys(lacking) if _class_of(rule) != "link-local"]


def _reaches(policy: NetworkPolicy, rule: HostRule) -> bool:
    def on(port: int) -> bool:
        if kind := _class_of(rule):
            return policy.allows(None, parse_address(rule.host), kind, port)
        is_outside = not rule.host.endswith(INTERNAL_DOMAINS)
        is_stated = HostRule(rule.host, port) in policy.rules
        return is_stated or (is_outside and policy.allows_unresolved(rule.host, port))

    return any(map(on, [rule.port] if rule.port else policy.ports()))


def _class_of(rule: HostRule) -> AddressClass | None:
    """None for a name."""
    try:
        return classify(parse_address(rule.host))
    except ValueError:
        return None


def _settings_in(path: str) -> list[str]:
    """The lines of a file of settings, such as a kubeconfig, without its comments."""
    with suppress(OSError):
        file = Path(path)
        if SETTINGS_FILE.search(file.name) and file.is_file() and file.stat().st_size < MIB:
            lines = file.read_text(errors="replace").splitlines()
            return [line for line in lines if not line.lstrip().startswith(("#", "//", ";"))]
    return []


# Paths to allow.


class NamedPath(NamedTuple):
    """A path in a backend's command or environment."""

    setting: str  # The option or the variable, if any.
    text: str
    is_readable: bool  # Without any entry under `sandbox`.


def propose(
    backend: Backend, folder: Path | None = None, protected: Collection[Path] = ()
) -> Proposal:
    """Guess from a backend's command and environment which paths it needs.

    Folders and databases are taken to be for writing, and other files for reading. Relative paths
    count if `folder`, the configuration's, is given.
    """
    if not isinstance(box := backend.sandbox, Sandbox):
        return Proposal()
    read, write = [], []
    for setting, path, is_readable in _paths_named(backend, folder):
        if _covers((*box.read, *box.write), path, folder or Path()):
            continue
        if not ONLY_READ.search(setting) and (writable := _path_to_write(setting, path, protected)):
            write.append(writable)
        elif not is_readable and _can_be_allowed(path):
            read.append(path)
    return Proposal(tuple(dict.fromkeys(read)), tuple(dict.fromkeys(write)))


def _covers(stated: Iterable[str], path: str, folder: Path) -> bool:
    """Whether these entries of `sandbox` allow the path. The home does not cover its logins."""
    entries = [Path(os.path.normpath(folder / os.path.expanduser(text))) for text in stated]
    if logins := [login for login in paths.login_paths() if within(real(path), [login])]:
        entries = [entry for entry in entries if within(real(entry), logins)]
    return within(Path(path), entries)


def _paths_named(backend: Backend, folder: Path | None) -> Iterator[NamedPath]:
    """Also those within a list, a `file:` or `sqlite:` URL, or a shell's script."""
    for option, word in options(backend.command):
        if folder and word.startswith(("./", "../")):
            word = os.path.normpath(folder / os.path.expanduser(backend.cwd or "") / word)
        yield from (NamedPath(option, path, path == word) for path in _paths_in(word))
    implied = ("PATH", *paths.CERTIFICATE_VARIABLES, *paths.LIBRARY_VARIABLES)
    for name, value in backend.env.items():
        yield from (
            NamedPath(name, path, False) for path in _paths_in(value) if name not in implied
        )


def _paths_in(text: str) -> list[str]:
    fixed = PLACEHOLDER.sub("", text)
    if _is_path(text) and (os.path.exists(text) or not re.search(r"[:,;]| [-/]", fixed)):
        return [text]
    return list(filter(_is_path, PATH_IN_TEXT.findall(URL.sub("", FILE_URL.sub(" /", text)))))


def _paths_in_error(backend: Backend, error: str) -> Proposal:
    """The paths that a backend says it could not open, although they are there.

    That is the backend's own word, so the logins of the gateway's user are left out.
    """
    read, write, logins = [], [], paths.login_paths()
    for line in filter(NOT_OPENED.search, error.splitlines()):
        for path in (os.path.normpath(each.rstrip(".)")) for each in _paths_in(line)):
            if within(real(path), logins) or any(real(path) in each.parents for each in logins):
                continue
            if READ_ONLY.search(line) and not within(Path(path), NEVER_WRITTEN):
                folder = path if os.path.isdir(path) else os.path.dirname(path)
                write += [folder] if _can_be_allowed(folder) else []
            elif _can_be_allowed(path) and path not in backend.command:
                read.append(path)
    return Proposal(tuple(read), tuple(write))


def _untrusted_installation(config: Config, backend: str) -> list[str]:
    """The folders of a program or script that lies where backends write, and so gets none."""
    try:
        plan = Planner(config, backend, None, {}).plan()
    except UserError:
        return []
    assert plan.access
    unsafe, program = plan.access.unsafe, Path(plan.command[0])
    found: list[Path] = []
    for file in (program, *plan.access.named):
        if within(real(file.parent), unsafe) and file.is_file():
            found += (path for path in paths.script_files(file) if path.is_dir())
    if within(real(program.parent), unsafe) and paths.is_program(program):
        folders = (program.parent, real(program).parent)
        found += (folder.parent if folder.name == "bin" else folder for folder in folders)
    logins = paths.login_paths()
    wanted = [p for p in found if _can_be_allowed(str(p)) and not within(real(p), logins)]
    return [str(path) for path in wanted if not within(path, set(wanted) - {path})]


def _can_be_allowed(path: str) -> bool:
    """Whether it exists, and is neither readable anyway nor as wide as the home."""
    is_given = within(real(path), [*paths.system_files(), Path("/dev")])
    return os.path.exists(path) and not is_given and not paths.is_general(real(path))


def _is_path(word: str) -> bool:
    return os.path.isabs(word) and (is_personal(word) or not references(word))


def _is_personal_file(path: str) -> bool:
    """Whether it is one identity's data file, in a folder that holds everyone's."""
    folder, suffix = os.path.dirname(path), Path(path).suffix
    is_own = is_personal(path) and not is_personal(folder) and not paths.in_home(path)
    return is_own and suffix in (*DATABASES, ".json")


def _path_to_write(setting: str, path: str, protected: Collection[Path]) -> str | None:
    """The path to allow so that the backend can write this one. None if it probably does not."""
    if within(Path(path), NEVER_WRITTEN) or path == "/" or _is_personal_file(path):
        return None
    if os.path.isdir(path):
        return path
    folder, suffix = os.path.dirname(path), Path(path).suffix
    if is_personal(path):
        return folder if suffix and is_personal(folder) else path
    names_data = DATABASE_SETTING.search(setting) and not ABOUT_DATABASE.search(setting)
    if suffix not in DATABASES and not (suffix == ".json" and names_data):
        return None
    private = (real(os.path.expanduser("~")), *protected)
    is_too_wide = folder in paths.PUBLIC or any(p.is_relative_to(real(folder)) for p in private)
    return path if is_too_wide else folder


# The systemd drop-in.


def drop_in(config: Config, backend: Backend) -> list[str]:
    """The lines for DROP_IN, under [Service], that the shipped unit needs for this backend."""
    box = backend.sandbox if isinstance(backend.sandbox, Sandbox) else Sandbox()
    words = [split_option(word)[1] for word in backend.command]
    read = _real_paths(config, [*box.read, *filter(os.path.isabs, words)])
    write = [path for path in _real_paths(config, box.write) if not within(path, [SERVICE_STATE])]
    lines = [
        f"{'BindPaths' if within(path, HOMES) else 'ReadWritePaths'}={_quoted(path)}"
        for path in write
    ]
    hidden = [path for path in read if within(path, HOMES) and not within(path, write)]
    lines += [f"BindReadOnlyPaths={_quoted(path)}" for path in hidden]
    binds = any(line.startswith("Bind") for line in lines)
    return ["ProtectHome=tmpfs", *lines] if binds else lines


def _drop_ins() -> list[str]:
    """The lines of the drop-in files that are installed."""
    folder = real(DROP_IN).parent
    files = (file for file in folder.glob("*.conf") if os.access(file, os.R_OK))
    return [line.strip() for f in files for line in f.read_text(errors="replace").splitlines()]


def _real_paths(config: Config, texts: list[str] | tuple[str, ...]) -> list[Path]:
    outside = (text for text in texts if not paths.in_home(text))
    return sorted({real(paths.fixed_part(config, text)) for text in outside})


def _quoted(path: Path) -> str:
    text = str(path).replace("%", "%%")
    if not any(char in text for char in " \"'\\:\n"):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
