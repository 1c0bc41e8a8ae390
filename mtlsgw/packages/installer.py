"""Running npm or uv in the sandbox, to make an installation that children can only read.

An installation is the folder `state_dir/packages/ID`. It is complete once `ID.json` stands beside
it, where no installer can write. An installer runs the packages' own code, so what it leaves is
read with care, and it gets none of the backend's secrets but those in its registry settings.
"""

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import trio

from mtlsgw.egress.messages import Attachment
from mtlsgw.egress.policy import installer_policy
from mtlsgw.packages.pins import Files, Release, digest
from mtlsgw.packages.registry import (
    RegistrySettings,
    paths_in,
    registry_hosts,
    registry_settings,
    without_logins,
)
from mtlsgw.packages.spec import PackageSpec, without_login
from mtlsgw.sandbox import paths
from mtlsgw.sandbox.homes import remove_tree
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Process
from mtlsgw.sandbox.resources import Amount
from mtlsgw.settings.backend import Sandbox
from pki.errors import UserError
from pki.files import opened, replace_file

T = TypeVar("T")
Launch = Callable[[LaunchPlan], AbstractAsyncContextManager[Process]]

FORMAT = 1
SECONDS = 900  # For each run of an installer.
OUTPUT_BYTES, OUTPUT_LINES = 2**14, 12  # The end of its output is kept for an error.
LARGEST_FILE = 2**24
UNUSED_SECONDS = 24 * 3600  # Until then, a command may be about to pin it.
TRIAL = "trial-"  # Begins the name of a home in which `mtlsgw upgrade` tries a version.
NPM_FILES = ("package.json", "package-lock.json")
# With no name, npm would write the folder's into its lock file, and no two would be equal.
EMPTY = {"npm": {"package.json": '{"name": "mtlsgw-backend"}'}, "uv": {}}
NPM_OPTIONS = (
    *("--no-global", "--save", "--save-exact", "--package-lock", "--bin-links", "--no-audit"),
    *("--no-fund", "--no-update-notifier", "--omit-lockfile-registry-resolved", "--no-workspaces"),
)
KEEP_ENVIRONMENT = Path(__file__).with_name("keep_environment.py")


class Installation(msgspec.Struct, frozen=True):
    """A release on this host's disk. Paths are relative to its folder."""

    release: Release
    files: Files
    top: str  # The package that each home gets a copy of.
    programs: str  # It goes first on a child's PATH.
    entry: str | None  # What to run. None: the program is not the package's, such as `node`.
    needs: str  # Without this it cannot run, as when its Python has been removed.
    downloads: tuple[str, ...] = ()  # What install scripts have put into ~/.cache.
    format: int = FORMAT


class _Manifest(msgspec.Struct):
    version: str = "0"
    bin: str | dict[str, str] = {}
    dependencies: dict[str, str] = {}


class _Environment(msgspec.Struct):
    name: str
    version: str
    pins: str


def folder_of(state_dir: Path, release: Release) -> Path:
    return state_dir / "packages" / release.id


def installations(state_dir: Path) -> list[Installation]:
    """The usable ones, newest first."""
    markers = sorted(state_dir.glob("packages/*.json"), key=os.path.getmtime, reverse=True)
    found = []
    for marker in markers:
        with suppress(OSError, ValueError):
            each = msgspec.json.decode(marker.read_bytes(), type=Installation)
            if each.format == FORMAT and is_usable(state_dir, each):
                found.append(each)
    return found


def is_complete(state_dir: Path, release: Release) -> bool:
    return folder_of(state_dir, release).with_suffix(".json").exists()


def is_usable(state_dir: Path, installation: Installation) -> bool:
    return (folder_of(state_dir, installation.release) / installation.needs).exists()


def remove(folder: Path) -> None:
    folder.with_suffix(".json").unlink(missing_ok=True)
    if folder.exists():
        remove_tree(folder)


def remove_unused(state_dir: Path, used: Collection[str]) -> None:
    """Also remove what an interrupted installer has left, since that may hold a login."""
    for folder in filter(Path.is_dir, state_dir.glob("packages/*")):
        is_old = time.time() - folder.stat().st_mtime > UNUSED_SECONDS
        is_partial = not (folder.with_suffix(".json").exists() or folder.name.startswith(TRIAL))
        with opened(folder) as lock:
            if (is_partial or (is_old and folder.name not in used)) and _try_lock(lock):
                remove(folder)


class PackageInstaller:
    """Installs one backend's package. `plan` is that of the backend's command as it is written."""

    def __init__(self, launch: Launch, plan: LaunchPlan, spec: PackageSpec) -> None:
        self._launch, self._plan, self._spec = launch, plan, spec

    async def resolve(self, version: str | None = None) -> Installation:
        """Install the newest that the command allows, or this version, as a new release."""
        packages = self._spec.at(version) if version else self._spec.packages
        return await self._install(secrets.token_hex(8), packages, {})

    async def repeat(self, release: Release, files: Files) -> Installation:
        """Install a pinned release, unless it is here already."""
        (root := folder_of(self._plan.state_dir, release).parent).mkdir(0o700, exist_ok=True)
        with opened(root) as lock:
            while not _try_lock(lock):  # A command and the daemon may both want it.
                await trio.sleep(0.1)
            for each in await trio.to_thread.run_sync(installations, self._plan.state_dir):
                if each.release == release:
                    return each
            if release.key != self._spec.key:
                raise UserError(f"{release.name} {release.version} is not installed on this host")
            return await self._install(release.id, self._spec.at(release.version), files)

    async def _install(self, id: str, packages: Sequence[str], pinned: Files) -> Installation:
        plan, spec = self._plan, self._spec
        folder, cwd = plan.state_dir / "packages" / id, trusted_cwd(plan)
        settings = await _in_thread(registry_settings, spec, dict(plan.env), cwd)
        steps = self._with_npm if spec.installer == "npm" else self._with_uv
        try:
            await _in_thread(remove, folder)
            await _in_thread(_write_files, folder, pinned or EMPTY[spec.installer])
            with opened(folder) as lock:
                _try_lock(lock)  # Shows that it is not abandoned.
                done = await steps(folder, packages, pinned, settings)
                downloads = await _in_thread(_keep_downloads, folder)
                done = msgspec.structs.replace(done, downloads=downloads)
                await _in_thread(_mark_complete, folder, done)
        except BaseException as error:
            with trio.CancelScope(shield=True):
                await _in_thread(remove, folder)
            if isinstance(error, ValueError | LookupError | RecursionError):  # A package's files.
                raise UserError(f"what {spec.text} installed is malformed: {error!r}") from None
            raise
        return done

    async def _with_npm(
        self, folder: Path, packages: Sequence[str], pinned: Files, settings: RegistrySettings
    ) -> Installation:
        """The packages' scripts run in a second step, which has no login to a registry."""
        beside = os.path.dirname(self._plan.command[0])
        npm = shutil.which("npm", path=os.pathsep.join([beside, dict(self._plan.env)["PATH"]]))
        if npm is None:
            raise UserError(f"there is no npm beside {self._plan.command[0]}, or on PATH")
        options = [*self._spec.options, *NPM_OPTIONS, f"--cache={folder}/home/.npm"]
        verb = ["ci"] if pinned else ["install", *packages]
        await self._run(folder, [npm, *verb, *options, "--ignore-scripts"], settings)
        files = pinned or {name: _read(folder, name).decode() for name in NPM_FILES}
        await _in_thread(remove_tree, folder / "home")
        await self._run(folder, [npm, "rebuild", *options], without_logins(settings))
        return await _in_thread(_describe_npm, folder, self._spec, files)

    async def _with_uv(
        self, folder: Path, packages: Sequence[str], pinned: Files, settings: RegistrySettings
    ) -> Installation:
        """`uvx` itself makes the environment, so it picks a Python as it would for the command."""
        spec, (package,) = self._spec, packages
        launcher = self._plan.command[0]
        command = [launcher, "tool", "run"] if Path(launcher).name == "uv" else [launcher]
        command += [*spec.options, "--compile-bytecode", "--link-mode=hardlink", "--no-progress"]
        if pinned:
            command += ["--constraints=pins.txt"]
            package = _from_pinned_url(package, pinned["pins.txt"])
        script = KEEP_ENVIRONMENT.read_text()
        command += [f"--from={package}", "python", "-I", "-c", script]
        env = settings.env | {"UV_PYTHON_INSTALL_DIR": str(folder / "python")}
        arguments = [str(folder), package, spec.executable or ""]
        await self._run(folder, [*command, *arguments], settings._replace(env=env))
        found = _decode(folder, "environment.json", _Environment)
        entry = f"environment/bin/{spec.executable}"
        if not (folder / entry).exists():
            raise UserError(f"{found.name} has no program {spec.executable!r}")
        files, programs = pinned or {"pins.txt": found.pins}, "environment/bin"
        release = Release(folder.name, spec.key, found.name, found.version, digest(files))
        return Installation(release, files, "top", programs, entry, f"{programs}/python")

    async def _run(self, folder: Path, command: list[str], settings: RegistrySettings) -> None:
        """Run a program that can write only to `folder`. Raises UserError if it fails."""
        plan, own = self._plan, dict(self._plan.env)
        env = {name: own[name] for name in (*paths.INHERITED, "PATH") if name in own}
        env |= settings.env | {"HOME": str(folder / "home")}
        await _in_thread(_write_files, folder / "home", settings.files)
        named = tuple(paths_in(settings, self._spec))
        access = plan.access and replace(
            plan.access, write=(), named=named, create=(), connect=None
        )
        step = replace(
            plan,
            command=tuple(command),
            env=tuple(env.items()),
            cwd=folder,
            home=folder,
            access=access,
            bound=Amount(*map(max, plan.bound, (Sandbox().memory, Sandbox().processes))),
            network=plan.network and await _in_thread(_network, plan.network, command[0], settings),
        )
        output, status = bytearray(), f"it took over {SECONDS // 60} minutes"
        with trio.move_on_after(SECONDS):
            async with self._launch(step) as process, trio.open_nursery() as readers:
                for pipe in (process.stdout, process.stderr):
                    readers.start_soon(_collect, pipe, output)
                if not (code := await process.wait()):
                    return readers.cancel_scope.cancel()
                status = process.killed_because or f"it exited with code {code}"
                readers.cancel_scope.relative_deadline = 1
        said = _last_lines(output, plan.secrets)
        name = Path(command[0]).name
        raise UserError(f"{name} could not install {self._spec.text}: {status}{said}")


def _network(own: Attachment, program: str, settings: RegistrySettings) -> Attachment:
    """The backend's own hosts, and the installer's."""
    rules = [*own.policy.rules, *registry_hosts(settings, program)]
    return Attachment(installer_policy(rules), own.proxies)


def trusted_cwd(plan: LaunchPlan) -> Path | None:
    """The backend's working folder, unless a child could have put settings there."""
    unsafe = plan.access.unsafe if plan.access else [plan.state_dir]
    return None if paths.within(paths.real(plan.cwd), unsafe) else plan.cwd


def _from_pinned_url(package: str, pins: str) -> str:
    """For a repository's URL, that of the pinned commit: uv takes no two URLs for one package."""
    if found := re.search(r"\w+\+\w+://(?:[^/@]*@)?([^@#]+)", package):
        for pin in pins.splitlines():
            if commit := re.search(rf"{re.escape(found[1])}(@[0-9a-f]{{40,}})", pin):
                return package[: found.end()] + re.sub(r"^[^#]*", commit[1], package[found.end() :])
    return package


def _describe_npm(folder: Path, spec: PackageSpec, files: Files) -> Installation:
    """Choose the program as npx does: the one that is named, the only one, or the namesake."""
    names = list(msgspec.json.decode(files["package.json"], type=_Manifest).dependencies)
    manifests = {n: _decode(folder, f"node_modules/{n}/package.json", _Manifest) for n in names}
    programs = {
        name: {name.rpartition("/")[2]: each.bin} if isinstance(each.bin, str) else each.bin
        for name, each in manifests.items()
    }
    name = next((each for each in names if spec.executable in programs[each]), names[0])
    own, short = programs[name], name.rpartition("/")[2]
    if spec.executable:
        entry = own.get(spec.executable)
    elif not (entry := next(iter(own.values())) if len(set(own.values())) == 1 else own.get(short)):
        choice = f"name one of {', '.join(own)}, as in [npx, -p, {name}, NAME]"
        raise UserError(f"{name} has no program of its own name" + (f"; {choice}" if own else ""))
    top = f"node_modules/{name}"
    release = Release(folder.name, spec.key, name, manifests[name].version, digest(files))
    path = entry and os.path.normpath(f"{top}/{os.path.normpath('/' + entry)}")
    return Installation(release, files, top, "node_modules/.bin", path, top)


async def _collect(descriptor: int, output: bytearray) -> None:
    while True:
        await trio.lowlevel.wait_readable(descriptor)
        if not (more := os.read(descriptor, 2**16)):
            return
        output[:] = (output + more)[-OUTPUT_BYTES:]


def _last_lines(output: bytearray, hidden: Collection[str]) -> str:
    text = re.sub(r".*A complete log of.*", "", without_login(output.decode(errors="replace")))
    for secret in hidden:
        text = text.replace(secret, "[redacted]")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return "".join(f"\n  {line[:300]}" for line in lines[-OUTPUT_LINES:])


# An installer's files. Its processes have ended, so no link can be swapped meanwhile.


def _read(folder: Path, name: str) -> bytes:
    path = paths.real(folder / name)
    if not (path.is_relative_to(folder) and path.is_file()) or path.stat().st_size > LARGEST_FILE:
        raise UserError(f"the installer left no usable {name}")
    return path.read_bytes()


def _decode(folder: Path, name: str, shape: type[T]) -> T:
    return msgspec.json.decode(_read(folder, name).decode("utf-8-sig"), type=shape)


def _write_files(folder: Path, files: Files) -> None:
    """Make a new folder with these files."""
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    folder.mkdir(mode=0o700)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def _keep_downloads(folder: Path) -> tuple[str, ...]:
    """Remove the installer's home, but for what the packages' scripts have put into its cache."""
    home, kept = folder / "home", folder / "downloads"
    if paths.real(home / ".cache") != home / ".cache" or os.path.lexists(kept):
        raise UserError("the installer left a link in place of a folder")
    names = sorted({each.name for each in home.glob(".cache/*")} - {"uv", "node-gyp", "pip"})
    kept.mkdir()
    for name in names:
        (home / ".cache" / name).rename(kept / name)
    remove_tree(home)
    return tuple(names)


def _mark_complete(folder: Path, installation: Installation) -> None:
    os.sync()  # Or a power cut could leave a complete installation with empty files.
    replace_file(folder.with_suffix(".json"), msgspec.json.encode(installation))


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _in_thread(work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
    return trio.to_thread.run_sync(work, *arguments)
