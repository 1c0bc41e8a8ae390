"""mtlsgw lock"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mtlsgw.cli._shared import (
    as_option,
    bare_config_option,
    echo_differences,
    echo_json,
    json_option,
)
from pki.errors import UserError

if TYPE_CHECKING:
    from mtlsgw.catalog.lock import Difference, Locked, LockFile
    from mtlsgw.settings.model import Config


@click.command()
@click.argument("backends", metavar="[BACKEND]...", nargs=-1)
@click.option("--check", is_flag=True, help="Write nothing; exit with 1 if any tool differs.")
@click.option("--remove", is_flag=True, help="Take the named backends out of the lock.")
@as_option
@bare_config_option
@json_option
def command(
    backends: tuple[str, ...],
    check: bool,
    remove: bool,
    leaf: bytes | None,
    config: Path,
    as_json: bool,
) -> None:
    """Record the backends' tool definitions and packages' versions in a file to review.

    From then on the gateway withholds each tool that is new or has changed, until it is locked
    again. Without BACKEND, all backends are locked, or all locked ones are checked.
    """
    from msgspec import to_builtins

    from mtlsgw.catalog.lock import LockFile, differences, read_lock, render
    from mtlsgw.config import load_config
    from pki.files import replace_file

    if remove and (check or not backends):
        raise click.UsageError("--remove takes the names of backends, and no --check")
    loaded = load_config(config)
    path = loaded.settings.lock_file
    lock = read_lock(loaded.settings)
    old, packages = lock.backends, lock.packages
    if remove:
        _require_known(backends, list(old), f"locked in {path}")
        new, changes = {name: tools for name, tools in old.items() if name not in backends}, {}
        packages = {name: each for name, each in packages.items() if name in new}
    else:
        found = _advertised(loaded, backends or _default_backends(loaded, old, check), lock, leaf)
        changes = {n: differences(old.get(n, {}), tools) for n, tools in found.backends.items()}
        new = old | found.backends
        packages = {n: each for n, each in packages.items() if n not in changes} | found.packages
    for name in sorted(new.keys() - loaded.settings.backends.keys()):
        click.echo(f"Warning: {name!r} is locked, but is no backend; see --remove.", err=True)
    if not check:
        replace_file(path, render(LockFile(new, packages)))
    if as_json:
        echo_json({"file": str(path), "written": not check, "backends": to_builtins(changes)})
    else:
        _echo_changes(changes, old)
    if check and any(changes.values()):
        click.echo("New and changed tools are withheld until `mtlsgw lock`.", err=True)
        raise SystemExit(1)
    if not check and not as_json:
        click.echo(f"Wrote {path}. Review it, then reload the gateway.")


def _default_backends(config: "Config", old: "Locked", check: bool) -> tuple[str, ...]:
    names = tuple(name for name in config.settings.backends if name in old or not check)
    if check and not names:
        raise UserError(f"no backend is locked in {config.settings.lock_file}; run `mtlsgw lock`")
    return names


def _require_known(names: tuple[str, ...], known: list[str], where: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"{unknown[0]!r} is not {where}; there are: {', '.join(known) or 'none'}")


def _advertised(
    config: "Config", names: tuple[str, ...], old: "LockFile", leaf: bytes | None
) -> "LockFile":
    """The tools and versions of these backends, which are started to ask them."""
    from contextlib import closing

    import trio

    from mtlsgw.catalog.lock import LockFile
    from mtlsgw.daemon.loading import AS_ADVICE, list_backends, listing_caller, open_dry_store
    from mtlsgw.daemon.state import as_owner
    from mtlsgw.packages.spec import recognise

    async def ask() -> LockFile:
        lock = LockFile(packages=old.packages)  # Only `mtlsgw upgrade` changes a version.
        with closing(open_dry_store(config)) as store:
            caller = await listing_caller(config, store, leaf)
            supervisor, failures = await list_backends(
                config, store, lock, fresh=True, only=names, caller=caller
            )
        if failures:
            causes = "".join(f"{b} did not list its tools: {why}\n" for b, why in failures.items())
            if not caller and any(supervisor.pools[b].traits.needs_caller for b in failures):
                causes += f"If one needs a caller's own values, {AS_ADVICE}.\n"
            raise UserError(f"{causes}Nothing was written. Fix that, or name the other backends.")
        packages = {
            name: release.locked(spec)
            for name in names
            if (release := supervisor.package_of(name))
            if (spec := recognise(config.settings.backends[name]))
        }
        return LockFile({c.backend: c.definitions for c in supervisor.catalogs()}, packages)

    _require_known(names, list(config.settings.backends), f"a backend in {config.path}")
    return as_owner(config, lambda: trio.run(ask))


def _echo_changes(changes: "dict[str, list[Difference]]", old: "Locked") -> None:
    for backend, found in changes.items():
        if backend not in old:
            click.echo(f"{backend}: {len(found)} tools, not locked before")
            continue
        if not found:
            click.echo(f"{backend}: unchanged")
        echo_differences(backend, found)
