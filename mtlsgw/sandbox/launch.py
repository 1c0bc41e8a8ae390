"""Starting children: all that the supervisor needs to know of it."""

import os
import shlex
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import trio

from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.sandbox import homes, paths
from mtlsgw.sandbox.plan import Held, LaunchPlan, Planner
from mtlsgw.sandbox.process import Process, SpawnSpec, spawn
from mtlsgw.sandbox.rules import Rules, require_enforceable, system_call_filter
from mtlsgw.secrets.broker import REVISION, Secrets
from mtlsgw.settings.model import Config
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store
from pki.errors import UserError

POLL_SECONDS = 1.0  # How soon a watched file, or a change by `mtlsgw secrets`, is noticed.
UNSEEN = object()


class Launcher:
    def __init__(self, store: Store, keys: Keys) -> None:
        self._store, self._keys = store, keys
        self._fingerprint = UNSEEN
        self._cleared = False
        # Its own threads, so that copying caches holds up nothing else.
        self._threads = trio.CapacityLimiter(8)

    async def plan(self, config: Config, backend: str, caller: Caller | None) -> LaunchPlan:
        secrets = Secrets(config, self._store, self._keys)
        if self._fingerprint is UNSEEN:
            self._fingerprint = await secrets.fingerprint()
        with _unavailable(backend):
            held = await _gather(secrets, config, backend, caller)
            watched = await secrets.files()
            return await trio.to_thread.run_sync(
                lambda: Planner(config, backend, caller, held).plan(watched)
            )

    @asynccontextmanager
    async def launch(self, plan: LaunchPlan) -> AsyncIterator[Process]:
        async with AsyncExitStack() as stack:
            with _unavailable(plan.backend), ExitStack() as rules:
                scratch = await self._make_scratch(plan, stack)
                orders = await trio.to_thread.run_sync(
                    _prepare, plan, scratch, rules, limiter=self._threads
                )
                process = await stack.enter_async_context(spawn(orders))
            yield process

    async def secrets_changed(self, config: Config) -> None:
        """A change between two calls is not lost: the second returns at once."""
        secrets = Secrets(config, self._store, self._keys)
        while True:
            changed = self._store.next_change(REVISION)
            with suppress(Refused):  # The store is away; look again later.
                now = await secrets.fingerprint()
                before, self._fingerprint = self._fingerprint, now
                if before is not UNSEEN and before != now:
                    return
            with trio.move_on_after(POLL_SECONDS):
                await changed.wait()

    async def _make_scratch(self, plan: LaunchPlan, stack: AsyncExitStack) -> homes.Scratch:
        if not self._cleared:
            self._cleared = True
            await trio.to_thread.run_sync(homes.clear_leftovers, plan.state_dir)
        scratch = await trio.to_thread.run_sync(homes.make_scratch, plan.state_dir)
        stack.push_async_callback(self._remove, scratch)
        return scratch

    async def _remove(self, scratch: homes.Scratch) -> None:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(scratch.remove)


def _prepare(plan: LaunchPlan, scratch: homes.Scratch, cleanup: ExitStack) -> SpawnSpec:
    if plan.reach:
        require_enforceable(plan.reach, plan.command[0])
    homes.make_home(plan.home, plan.seed, scratch.path)
    env = {"TMPDIR": str(scratch.path), **dict(plan.env)}
    orders = SpawnSpec(command=plan.command, env=env, cwd=str(plan.cwd), mark=scratch.mark)
    if plan.reach is None:
        return orders
    rules = Rules(plan.reach)
    cleanup.callback(rules.ruleset.close)
    rules.fill(Path(plan.command[0]), env, (plan.home, scratch.path))
    if paths.is_ours(Path(plan.command[0])) and not rules.can_list(paths.SOURCE_ROOT):
        env = env | {"PYTHONPATH": _link_own_packages(scratch.path, env.get("PYTHONPATH"))}
    code = system_call_filter(plan.reach)
    return replace(orders, env=env, ruleset=rules.ruleset.descriptor, filter=code)


def _link_own_packages(scratch: Path, then: str | None) -> str:
    """Python finds a package by listing its folder, and that of an editable install is hidden."""
    folder = scratch / ".packages"
    folder.mkdir()
    for package in paths.OWN_PACKAGES:
        (folder / package.name).symlink_to(package)
    return os.pathsep.join(filter(None, [str(folder), then]))


async def _gather(secrets: Secrets, config: Config, backend: str, caller: Caller | None) -> Held:
    settings = config.settings.backends[backend]
    held = {("secret", n): await secrets.value(n, backend) for n in settings.uses("secret")}
    if caller is None:
        return held
    for name in settings.uses("user-secret"):
        value = await secrets.user_value(caller, name, backend)
        if value is None:
            login = f"mtlsgw login {shlex.quote(backend)}"
            message = f"The backend {backend} needs your own {name}. Run `{login}`, then try again."
            raise Refused(Reason.LOGIN_REQUIRED, message)
        held["user-secret", name] = value
    return held


@contextmanager
def _unavailable(backend: str) -> Iterator[None]:
    """The cause names paths and secrets on this host, so only the operator hears it."""
    try:
        yield
    except (UserError, OSError) as error:
        message = f"The backend {backend} cannot start. The gateway's operator can see why."
        raise Refused(Reason.BACKEND_UNAVAILABLE, message, detail=str(error)) from None
