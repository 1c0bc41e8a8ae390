"""`mtlsgw upgrade`: installing another version of a backend's package, and comparing the two.

Nothing that the gateway uses changes before `commit`. Both versions are tried in an empty home, so
that one which is then declined has not touched anyone's data.
"""

from contextlib import closing
from dataclasses import dataclass

from mtlsgw.catalog.lint import problems
from mtlsgw.catalog.lock import LockFile
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.daemon.loading import (
    AS_ADVICE,
    list_backends,
    listing_caller,
    load_lock,
    open_dry_store,
)
from mtlsgw.identity.caller import Caller
from mtlsgw.packages import pins
from mtlsgw.packages.installer import Installation, PackageInstaller
from mtlsgw.packages.launcher import PackageLauncher
from mtlsgw.packages.pins import Pins, Release
from mtlsgw.packages.spec import PackageSpec
from mtlsgw.protocol.messages import Json
from mtlsgw.secrets.storage import load_keys, open_store
from mtlsgw.settings.model import Config
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError


@dataclass(frozen=True)
class Trial:
    """What one version offers."""

    tools: dict[str, Json]
    problems: list[str]  # As `mtlsgw check` would warn.
    failure: str | None  # Why it gave no list.
    advice: str  # Lines to follow the failure.


@dataclass(frozen=True)
class UpgradePlan:
    """A change of version, to show to the operator."""

    spec: PackageSpec
    old: Release
    new: Installation
    pinned: Pins  # The backend's, when the plan was made.
    before: Trial
    after: Trial

    @property
    def new_problems(self) -> list[str]:
        return [each for each in self.after.problems if each not in self.before.problems]


async def plan_upgrade(
    config: Config, backend: str, version: str | None, back: bool, leaf: bytes | None, untried: bool
) -> UpgradePlan | str:
    """The plan, or else why there is nothing to do. `leaf` is the certificate of `--as`.

    A new version that was not seen to start is refused, unless the old one fails too and `untried`.
    """
    with closing(open_dry_store(config)) as store:
        caller = await listing_caller(config, store, leaf)
        launcher = PackageLauncher(store, load_keys(config))
        spec, install = await launcher.installer_for(config, backend)
        lock = await load_lock(config.settings, store)
        pinned = (await store.transact(pins.read_all)).get(backend)
        if not pinned:
            raise UserError(f"{backend} has no version yet; the gateway pins one when it starts")
        # If the command was edited and the gateway not yet reloaded, the newest pin still runs.
        old = pins.choose(pinned.releases, spec, lock.packages.get(backend)) or pinned.releases[0]
        if back:
            new = await launcher.repeat(install, _earlier(pinned.releases, old, spec))
        else:
            new = await _resolve(install, spec, version)
        if (new.release.key, new.release.dependencies) == (old.key, old.dependencies):
            if not back:
                await launcher.discard(config, new)
            return _nothing_newer(spec, old)
        try:
            before = await _try(config, store, backend, await launcher.repeat(install, old), caller)
            after = await _try(config, store, backend, new, caller)
            if after.failure and not before.failure:
                raise UserError(f"{new.release.version} does not start: {after.failure}")
            if after.failure and not (back or untried):
                raise UserError(
                    f"neither {old.version} nor {new.release.version} starts here, so nobody knows"
                    f" whether it works: {after.failure}{after.advice}\n"
                    "To switch all the same, give --untried."
                )
        except BaseException:
            if not back:
                await launcher.discard(config, new)
            raise
        return UpgradePlan(spec, old, new, pinned, before, after)


async def commit(config: Config, backend: str, plan: UpgradePlan) -> None:
    """Pin the new version. Each gateway then installs it and switches, unless it is locked."""

    def pin(records: Transaction) -> None:
        if pins.read_all(records).get(backend) != plan.pinned:
            raise UserError(f"someone else has changed {backend}'s version meanwhile; try again")
        own = pins.put_first(
            records, backend, plan.pinned, plan.old, pins.read_files(records, plan.old)
        )
        pins.put_first(records, backend, own, plan.new.release, plan.new.files)

    with closing(open_store(config)) as store:
        await store.transact(pin, lock=pins.PINS)


async def _resolve(
    install: PackageInstaller, spec: PackageSpec, version: str | None
) -> Installation:
    if version and not spec.floats:
        raise UserError(f"the command names {spec.text}; write the version there, not in --to")
    return await install.resolve(version)


def _earlier(pinned: tuple[Release, ...], current: Release, spec: PackageSpec) -> Release:
    others = [each for each in pinned if each != current]
    if not others:
        raise UserError(f"{current.version} is the only version so far; --to names another")
    if others[0].key != spec.key:
        raise UserError(
            f"{others[0].version} came from another command; put that command back, and reload"
        )
    return others[0]


def _nothing_newer(spec: PackageSpec, old: Release) -> str:
    said = f"{old.name} stays at {old.version}: nothing would change."
    if spec.floats:
        return said
    return f"{said} Its command allows only {spec.text}; edit that, and run this before you reload."


async def _try(
    config: Config, store: Store, backend: str, installation: Installation, caller: Caller | None
) -> Trial:
    launcher = PackageLauncher(store, load_keys(config))
    launcher.trial = installation
    with launcher.in_empty_home(config):
        supervisor, failures = await list_backends(
            config, store, LockFile(), fresh=True, only=[backend], launcher=launcher, caller=caller
        )
    catalogs = supervisor.catalogs()
    tools = catalogs[0].definitions if catalogs else {}
    merged = MergedCatalog(config.settings, catalogs, supervisor.history.current)
    lacks_caller = supervisor.pools[backend].traits.needs_caller and not caller
    advice = f"\nIf it needs a caller's own values, {AS_ADVICE}." if lacks_caller else ""
    return Trial(tools, problems(merged), failures.get(backend), advice)
