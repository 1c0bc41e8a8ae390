"""Starting children from installed packages, and following changes to their pins."""

import hashlib
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import trio

from mtlsgw.catalog.lock import LockedPackage, LockFile
from mtlsgw.identity.caller import Caller
from mtlsgw.packages import installer, pins
from mtlsgw.packages.installer import TRIAL, Installation, PackageInstaller, folder_of
from mtlsgw.packages.pins import Pins, Release
from mtlsgw.packages.registry import is_login
from mtlsgw.packages.spec import PackageSpec, fetches, is_local, recognise
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.sandbox.homes import CATALOG, remove_tree
from mtlsgw.sandbox.launch import Launcher, unavailable
from mtlsgw.sandbox.plan import InstalledProgram, LaunchPlan
from mtlsgw.settings.model import Config
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS = 1, 60
HOME_COPY = str(Path(__file__).with_name("home_copy.py"))
# The folder in a home for its copy. A command such as `check` must not touch the gateway's.
COPY, DRY_COPY = ".package", ".package-check"


@dataclass
class _Job:
    done: trio.Event = field(default_factory=trio.Event)
    error: UserError | OSError | Refused | None = None


class PackageLauncher(Launcher):
    """A Launcher that starts a recognised command's package from its installation."""

    def __init__(self, store: Store, keys: Keys) -> None:
        super().__init__(store, keys)
        self.in_use: dict[str, Installation] = {}  # By backend.
        self.trial: Installation | None = None  # If set, it runs whatever is pinned.
        self.on_use: Callable[[str, Release], None] = lambda backend, release: None
        self.errors: dict[str, str] = {}  # By backend: why its newest release is not here.
        self._lock = LockFile()
        self._jobs: dict[tuple[str, str], _Job] = {}  # By backend and PackageSpec.key.
        self._cleared_homes: set[str] = set()  # Backends.

    async def plan(
        self, config: Config, backend: str, caller: Caller | None, *, wait: bool = True
    ) -> LaunchPlan:
        """Installs the package first if need be. Without `wait`, that is refused instead."""
        while True:
            plan = await super().plan(config, backend, caller)
            if (spec := package_of(config, plan)) is None:
                with unavailable(backend):
                    _require_no_copy(config, plan)
                return plan
            found = self.trial or self.in_use.get(backend)
            fits = found and (found.release.key == spec.key or found is self.trial)
            if found and fits and installer.is_usable(plan.state_dir, found):
                with unavailable(backend):
                    return _from_installation(plan, spec, found, self._store.dry_run)
            patience = config.settings.limits.backend_start if caller else float("inf")
            await self._await_installation(config, backend, spec, patience if wait else 0)

    @contextmanager
    def in_empty_home(self, config: Config) -> Iterator[None]:
        """Give the children that start meanwhile a new home, which is then deleted."""
        home = config.settings.state_dir.resolve() / "packages" / f"{TRIAL}{secrets.token_hex(8)}"
        before, self.trial_home = self.trial_home, home
        try:
            yield
        finally:
            self.trial_home = before
            if home.exists():
                remove_tree(home)

    async def await_installations(self, config: Config, backends: Iterable[str]) -> None:
        """Wait until each one's package is installed, or has failed to be."""

        async def install(backend: str) -> None:
            with suppress(Refused):  # Its session says why.
                await self.plan(config, backend, None)

        async with trio.open_nursery() as tasks:
            for backend in backends:
                if recognise(config.settings.backends[backend]):
                    tasks.start_soon(install, backend)

    async def installer_for(
        self, config: Config, backend: str
    ) -> tuple[PackageSpec, PackageInstaller]:
        """Raises UserError if the backend has no package to install."""
        if backend in config.settings.backends:
            plan = await super().plan(config, backend, None)
            if spec := package_of(config, plan):
                return spec, PackageInstaller(self.launch, plan, spec)
        raise UserError(f"{backend} runs its command as it is written, and has no pinned package")

    def lock(self, lock: LockFile, config: Config) -> list[str]:
        """Put a lock file's versions in force. Returns the backends that must start anew."""
        before, self._lock, outdated = self._lock.packages, lock, []
        for name, settings in config.settings.backends.items():
            spec, locked, old = recognise(settings), lock.packages.get(name), self.in_use.get(name)
            if spec and old and locked not in (None, before.get(name), old.release.locked(spec)):
                del self.in_use[name]
                outdated.append(name)
        return outdated

    def _use(self, backend: str, installation: Installation) -> None:
        self.in_use[backend], release = installation, installation.release
        log.info("backend %s: using %s %s", backend, release.name, release.version)
        self.on_use(backend, release)

    # The first installation

    async def _await_installation(
        self, config: Config, backend: str, spec: PackageSpec, seconds: float
    ) -> None:
        """Join the backend's installation, or begin it. It goes on if this is cancelled."""

        async def work() -> None:
            try:
                self._use(backend, await self._choose(config, backend))
            except (UserError, OSError, Refused) as error:
                job.error = error
            finally:
                del self._jobs[backend, spec.key]
                job.done.set()

        if (backend, spec.key) not in self._jobs:
            self._jobs[backend, spec.key] = _Job()
            trio.lowlevel.spawn_system_task(work)
        job = self._jobs[backend, spec.key]
        with trio.move_on_after(seconds), unavailable(backend):
            await job.done.wait()
            if isinstance(job.error, Refused):  # Each waiter needs one of its own.
                raise Refused(job.error.reason, job.error.message, detail=job.error.detail)
            if job.error:
                raise UserError(str(job.error))
            return
        message = f"The backend {backend} is being installed; try again soon."
        raise Refused(Reason.BACKEND_UNAVAILABLE, message, detail=f"installing {spec.text}")

    async def _choose(self, config: Config, backend: str) -> Installation:
        """Install the backend's pinned release. If it has none, pin one."""
        spec, install = await self.installer_for(config, backend)
        locked, settings = self._lock.packages.get(backend), config.settings
        claim = partial(pins.claim, settings=settings, backend=backend, spec=spec)
        required = pins.required_version(await self._store.transact(claim, pins.PINS), spec, locked)
        found: Installation | None = None

        def pin(records: Transaction) -> Release | None:  # Another node may have been first.
            own = claim(records)
            if (release := pins.choose(own.releases, spec, required)) or not found:
                return release
            return pins.put_first(records, backend, own, found.release, found.files).releases[0]

        while (pinned := await self._store.transact(pin, pins.PINS)) is None:
            found = await self._find_or_resolve(config, spec, install, required)
        if locked != self._lock.packages.get(backend):  # A reload came meanwhile.
            return await self._choose(config, backend)
        return found if found and found.release == pinned else await self.repeat(install, pinned)

    async def _find_or_resolve(
        self,
        config: Config,
        spec: PackageSpec,
        install: PackageInstaller,
        required: LockedPackage | None,
    ) -> Installation:
        """A first release: one that another backend runs or `check` has tried, or a new one."""
        here = await trio.to_thread.run_sync(installer.installations, config.settings.state_dir)
        by_release = {each.release: each for each in here}
        in_use = [each.release for each in self.in_use.values() if each.release in by_release]
        if release := pins.choose([*in_use, *by_release], spec, required):
            return by_release[release]
        log.info("installing %s", spec.text)
        new = await install.resolve(required.version if required else None)
        if required and required.version != new.release.version:
            await self.discard(config, new)
            raise UserError(f"{spec.text} is no longer {required.version}, as the lock file says")
        return new

    async def repeat(self, install: PackageInstaller, release: Release) -> Installation:
        files = await self._store.transact(lambda records: pins.read_files(records, release))
        return await install.repeat(release, files)

    async def discard(self, config: Config, installation: Installation) -> None:
        folder = folder_of(config.settings.state_dir, installation.release)
        await trio.to_thread.run_sync(installer.remove, folder)

    # For the daemon

    async def follow(self, config: Callable[[], Config], switched: Callable[[str], None]) -> None:
        """Install each newly pinned release beside the one in use, and then switch to it."""
        known: dict[str, Pins] = {}
        while not self._store.dry_run:
            await trio.sleep(POLL_SECONDS)
            if not self.in_use:
                continue
            with suppress(Refused, UserError, OSError):
                before, known = known, await self._store.transact(pins.read_all)
                self.errors = {k: v for k, v in self.errors.items() if k in self.in_use}
                for backend in list(self.in_use):
                    if await self._catch_up(config, backend, known.get(backend, Pins()).releases):
                        switched(backend)
                if known != before:
                    await self._remove_unused(config(), known)
            if self.errors:
                await self._await_retry(known)

    async def _catch_up(
        self, config: Callable[[], Config], backend: str, releases: Iterable[Release]
    ) -> bool:
        """Returns whether the backend now has another release in use."""
        settings, locked = config().settings.backends.get(backend), self._lock.packages.get(backend)
        spec, old = settings and recognise(settings), self.in_use.get(backend)
        if not (spec and old and old.release.key == spec.key):
            self.in_use.pop(backend, None)
            return False
        if backend not in self._cleared_homes:
            self._cleared_homes.add(backend)
            trio.lowlevel.spawn_system_task(self._clear_homes, config(), backend, spec, old)
        wanted = pins.choose(releases, spec, locked) or old.release
        if backend in self._lock.backends and not (locked and locked.package == spec.text):
            wanted = old.release  # The lock names no version, and would withhold another's tools.
        newest = pins.choose(releases, spec) or wanted  # A lock may name it next.
        new = old
        try:
            if wanted != old.release:
                new = await self._fetch(config(), backend, wanted)
            elif not installer.is_complete(config().settings.state_dir, newest):
                await self._fetch(config(), backend, newest)
            self.errors.pop(backend, None)
        except (UserError, OSError) as error:
            self.errors[backend] = str(error)
            log.warning("backend %s: %s", backend, error)
        unchanged = self.in_use.get(backend) is old and self._lock.packages.get(backend) == locked
        if is_switch := unchanged and new is not old:
            self._use(backend, new)
        return is_switch

    async def _fetch(self, config: Config, backend: str, release: Release) -> Installation:
        return await self.repeat((await self.installer_for(config, backend))[1], release)

    async def _await_retry(self, known: dict[str, Pins]) -> None:
        with trio.move_on_after(RETRY_SECONDS), suppress(Refused, UserError):
            while await self._store.transact(pins.read_all) == known:
                await trio.sleep(POLL_SECONDS)

    async def _remove_unused(self, config: Config, known: dict[str, Pins]) -> None:
        used = {
            each.id
            for name in known.keys() & config.settings.backends
            for each in known[name].releases
        }
        used.update(each.release.id for each in self.in_use.values())
        await trio.to_thread.run_sync(installer.remove_unused, config.settings.state_dir, used)

    async def _clear_homes(
        self, config: Config, backend: str, spec: PackageSpec, installation: Installation
    ) -> None:
        """Clear launchers' caches also from the homes of people who do not come back soon."""
        with suppress(Refused, UserError, OSError):
            plan = await super().plan(config, backend, None)
            access = plan.access and replace(plan.access, write=(), named=(), create=())
            for home in await trio.to_thread.run_sync(_with_caches, plan.home.parent):
                if self.in_use.get(backend) is installation and home.exists():
                    theirs = replace(plan, home=home, cwd=home, access=access, home_size=None)
                    copy = _from_installation(theirs, spec, installation, False)
                    with suppress(Refused):  # Its next child tries again.
                        async with self.launch(replace(copy, command=(), env=_path_only(plan))):
                            pass


def package_of(config: Config, plan: LaunchPlan) -> PackageSpec | None:
    """What to install for a plan whose command is still as it is written."""
    settings = config.settings.backends[plan.backend]
    spec = recognise(settings)
    cwd = plan.cwd if settings.cwd and not plan.cwd.is_relative_to(plan.state_dir) else None
    return None if spec is None or is_local(spec, Path(plan.command[0]), cwd) else spec


def _require_no_copy(config: Config, plan: LaunchPlan) -> None:
    """A launcher that runs as it is written would not see the data in the home's copy."""
    copy, is_catalogs = plan.home / COPY, plan.home.name == CATALOG
    if not is_catalogs and fetches(config.settings.backends[plan.backend]) and copy.exists():
        raise UserError(
            f"its package is no longer installed once, and so would not find any data in {copy};"
            " undo that change, or move what is needed out of that folder and delete it"
        )


def _from_installation(
    plan: LaunchPlan, spec: PackageSpec, installation: Installation, dry: bool
) -> LaunchPlan:
    """The plan with the package's program in place of its launcher."""
    release = installation.release
    env = {name: value for name, value in plan.env if not is_login(name, value)}
    folder, copies = folder_of(plan.state_dir, release), plan.home / (DRY_COPY if dry else COPY)
    top, copy = folder / installation.top, copies / "top" / release.name
    links = {plan.home / ".cache" / n: folder / "downloads" / n for n in installation.downloads}
    env["PATH"] = os.pathsep.join([str(folder / installation.programs), env["PATH"]])
    if spec.installer == "npm":  # Node looks for dependencies in each folder above a file.
        links |= {copies / "node_modules": folder / "node_modules"}
        links |= {copy / "node_modules": top / "node_modules"}
    else:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(copy)]))
    if installation.entry:
        entry = folder / installation.entry
        program = str(copy / entry.relative_to(top) if entry.is_relative_to(top) else entry)
    elif not (program := shutil.which(spec.executable or "", path=env["PATH"]) or ""):
        raise UserError(f"{release.name} has no program {spec.executable!r}")
    cache_name = hashlib.sha512("\n".join(sorted(spec.packages)).encode()).hexdigest()[:16]
    arguments = {
        "release": release.id,
        "source": str(top),
        "target": str(copy),
        "links": {str(link): str(to) for link, to in links.items()},
        "legacy": None if dry else [str(plan.home), release.name, cache_name],
    }
    return replace(
        plan,
        command=(program, *plan.command[spec.arguments_from :]),
        env=tuple(sorted(env.items())),
        installed=InstalledProgram(folder, plan.command[0], (HOME_COPY, arguments)),
    )


def _with_caches(homes: Path) -> list[Path]:
    caches = (*homes.glob("*/.npm/_npx"), *homes.glob("*/.cache/uv"))
    return sorted({each.parents[1] for each in caches if not (each.parents[1] / COPY).exists()})


def _path_only(plan: LaunchPlan) -> tuple[tuple[str, str], ...]:
    return (("PATH", dict(plan.env)["PATH"]),)
