"""Checking a backend's sandbox without starting it, and suggesting what it probably needs.

`mtlsgw check` and `mtlsgw init` use this. Nothing here affects what is enforced.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mtlsgw.egress.policy import policy_for
from mtlsgw.egress.proxies import read_proxies
from mtlsgw.sandbox import host, kernel, paths, resources, rules
from mtlsgw.sandbox.paths import SandboxAccess, real, split_option, within
from mtlsgw.sandbox.plan import LaunchPlan, Planner
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.model import Config
from mtlsgw.settings.templates import is_personal, references
from pki.errors import UserError

DROP_IN = "/etc/systemd/system/mtlsgw.service.d/backends.conf"
# What the shipped unit hides from the service, and the one place where it lets it write.
HOMES = (Path("/home"), Path("/root"), Path("/run/user"))
SERVICE_STATE = Path("/var/lib/mtlsgw")
SERVICE_CGROUP = Path("/sys/fs/cgroup/system.slice/mtlsgw.service")
NEVER_WRITTEN = tuple(map(Path, ("/usr", "/bin", "/lib", "/etc", "/proc", "/sys", "/dev")))
# Files that are written through a journal or a temporary file beside them.
DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".jsonl")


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
    warnings += _network_warnings(config.settings.backends[backend], plan)
    return [Problem(False, text) for text in (*warnings, *_proposed(config, backend))]


def _network_warnings(backend: Backend, plan: LaunchPlan) -> Iterator[str]:
    if plan.access is None or plan.network or policy_for(backend, {}) is None:
        return
    proxies = read_proxies(os.environ)
    if any(each and each.login for each in (proxies.http, proxies.https)):
        yield (
            "without a network namespace it would need the proxy's password, which it is not given;"
            " `sandbox: {network: open}` passes that on"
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
    for path in map(real, access.write):
        if inner := sorted(p for p in denied if p != path and p.is_relative_to(path)):
            yield (
                f"{path} holds the protected {inner[0]}, so the backend can neither list it nor add"
                " to it; give the backend a folder of its own"
            )
        if path.is_socket() and kernel.abi() < kernel.UNIX_ABI and not access.unix_sockets:
            yield f"this kernel cannot allow {path} alone; `sandbox.unix_sockets: true` allows all"


def _proposed(config: Config, backend: str) -> Iterator[str]:
    settings = config.settings.backends[backend]
    proposal, logins = propose(settings), paths.login_paths()
    if files := [path for path in proposal.read if within(real(path), logins)]:
        yield f"it cannot read {', '.join(files)}; add `sandbox: {{read: {json.dumps(files)}}}`"
    if folders := proposal.write:
        yield (
            f"it cannot write to {', '.join(folders)}; add"
            f" `sandbox: {{write: {json.dumps(folders)}}}`,"
            " or list that under sandbox.read if reading is enough"
        )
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


# Paths to allow.


def propose(backend: Backend) -> Proposal:
    """Guess from a backend's command and environment which paths it needs.

    Folders and databases are taken to be for writing, and other files for reading.
    """
    if not isinstance(box := backend.sandbox, Sandbox):
        return Proposal()
    arguments = [split_option(word)[1] for word in backend.command[1:]]
    words = dict.fromkeys(filter(_is_path, [*arguments, *backend.env.values()]))
    stated = [Path(path) for path in (*box.read, *box.write)]
    unstated = [word for word in words if not within(Path(word), stated)]
    writable = {path: _path_to_write(path) for path in unstated}
    files = (path for path in unstated if os.path.isfile(path) and not writable[path])
    return Proposal(
        read=tuple(path for path in files if path not in arguments),
        write=tuple(dict.fromkeys(filter(None, writable.values()))),
    )


def _is_path(word: str) -> bool:
    return os.path.isabs(word) and (is_personal(word) or not references(word))


def _path_to_write(path: str) -> str | None:
    """The path to allow so that the backend can write this one. None if it probably does not."""
    if within(Path(path), NEVER_WRITTEN) or path == "/":
        return None
    if os.path.isdir(path):
        return path
    folder, suffix = os.path.dirname(path), Path(path).suffix
    if is_personal(path):
        return folder if suffix and is_personal(folder) else path
    if suffix not in DATABASES:
        return None
    is_too_wide = folder in paths.PUBLIC or Path(os.path.expanduser("~")).is_relative_to(folder)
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
