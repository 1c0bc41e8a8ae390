"""Starting a child: gathering its secrets, planning it, and launching it in its sandbox."""

import os
import shlex
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

from mtlsgw.egress.denials import DenialLog
from mtlsgw.egress.network import INSIDE, ChildNetwork, RelayProcess
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.sandbox import homes, host, paths, root
from mtlsgw.sandbox.plan import LaunchPlan, Planner, SecretValues
from mtlsgw.sandbox.process import NetworkStep, Process, SpawnSpec, spawn
from mtlsgw.sandbox.rules import Inodes, Rules, replaced, require_enforceable
from mtlsgw.sandbox.usage.bounds import rlimits
from mtlsgw.sandbox.usage.monitor import UsageMonitor
from mtlsgw.secrets.broker import REVISION, Secrets
from mtlsgw.settings.model import Config
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store
from pki.errors import UserError

POLL_SECONDS = 1.0  # How soon a watched file, or a change by `mtlsgw secrets`, is noticed.
UNSEEN = object()


class Launcher:
    """The sandbox package's entry point. Each failure is a refusal that a caller may read."""

    def __init__(self, store: Store, keys: Keys) -> None:
        self._store, self._keys = store, keys
        self._fingerprint = UNSEEN
        self._cleared = False
        self.trial_home: Path | None = None  # If set, every child gets this home.
        self.monitor = UsageMonitor()  # Whoever launches children runs it.
        self.denials, self._relay = DenialLog(), RelayProcess()
        self.networks: dict[Process, ChildNetwork] = {}  # Of the children that have their own.
        self._pinned: dict[Process, Inodes] = {}
        # Its own threads, so that many starts at once hold up nothing else.
        self._threads = trio.CapacityLimiter(8)

    async def plan(self, config: Config, backend: str, caller: Caller | None) -> LaunchPlan:
        """Exactly what would be started for this caller, or for none. Starts nothing."""
        secrets = Secrets(config, self._store, self._keys)
        if self._fingerprint is UNSEEN:
            self._fingerprint = await secrets.fingerprint()
        with unavailable(backend):
            values = await _gather(secrets, config, backend, caller)
            watched = await secrets.files()
            return await trio.to_thread.run_sync(
                lambda: Planner(config, backend, caller, values, self.trial_home).plan(watched)
            )

    @asynccontextmanager
    async def launch(self, plan: LaunchPlan) -> AsyncIterator[Process]:
        """Leaving the block ends the child and all that it started."""
        async with AsyncExitStack() as stack:
            with unavailable(plan.backend), ExitStack() as rules:
                await self.monitor.admit(plan)
                scratch = await self._make_scratch(plan, stack)
                network, step = self._make_network(plan, stack)
                spec, pinned = await trio.to_thread.run_sync(
                    _prepare, plan, scratch, step, rules, limiter=self._threads
                )
                child = await stack.enter_async_context(self.monitor.watching(plan, scratch))
                spec = replace(spec, cgroup=str(child.cgroup.folder) if child.cgroup else None)
                process = child.process = await stack.enter_async_context(spawn(spec))
                if network:
                    network.start()
                    self.networks[process] = network
                    stack.callback(self.networks.pop, process)
                if pinned:
                    self._pinned[process] = pinned
                    stack.callback(self._pinned.pop, process)
            yield process

    async def find_replaced_paths(self) -> None:
        """Set `replaced_path` of each child that needs it."""

        def look(children: dict[Process, Inodes]) -> None:
            for process, pinned in children.items():
                process.replaced_path = replaced(pinned)

        if self._pinned:  # A network file system may never answer.
            await trio.to_thread.run_sync(look, dict(self._pinned), abandon_on_cancel=True)

    async def secrets_changed(self, config: Config) -> None:
        """Wait until a secret changes. If one has since the last call, return at once."""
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

    def _make_network(
        self, plan: LaunchPlan, stack: AsyncExitStack
    ) -> tuple[ChildNetwork, NetworkStep] | tuple[None, None]:
        if plan.network is None:
            return None, None
        on_denial = partial(self.denials.add, plan.backend, plan.owner, plan.secrets)
        network = ChildNetwork(self._relay, plan.network, on_denial)
        stack.push_async_callback(network.aclose)
        ports = list(plan.network.policy.ports())
        return network, NetworkStep(INSIDE, {"ports": ports}, network.descriptor)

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


def _prepare(
    plan: LaunchPlan, scratch: homes.Scratch, network: NetworkStep | None, cleanup: ExitStack
) -> tuple[SpawnSpec, Inodes]:
    installed = plan.installed
    program = Path(installed.launcher if installed else plan.command[0])
    if plan.access:
        require_enforceable(plan.access, str(program))
    homes.make_home(plan.home)
    has_root = plan.access is not None and host.namespaces().files
    env = {"TMPDIR": root.TMPDIR if has_root else str(scratch.short_path()), **dict(plan.env)}
    setup = installed.setup if installed else None
    spec = SpawnSpec(
        command=plan.command,
        env=env,
        cwd=str(plan.cwd),
        mark=scratch.mark,
        setup=setup,
        network=network,
        limits=(limits := rlimits(plan)),
        user_namespace=bool(limits),
    )
    if plan.access is None:
        return spec, {}
    rules = Rules(plan.access, spec)
    cleanup.callback(rules.ruleset.close)
    rules.fill(program, plan.home, scratch.path)
    if installed:
        rules.allow_installation(installed.folder)
    elif not has_root and paths.is_ours(program) and not rules.can_list(paths.SOURCE_ROOT):
        env = env | {"PYTHONPATH": _link_own_packages(scratch.path, env.get("PYTHONPATH"))}
    return rules.apply(replace(spec, env=env)), rules.pinned


def _link_own_packages(scratch: Path, then: str | None) -> str:
    """A PYTHONPATH with links to our packages, for when the sandbox hides their parent folder."""
    folder = scratch / ".packages"
    folder.mkdir()
    for package in paths.OWN_PACKAGES:
        (folder / package.name).symlink_to(package)
    return os.pathsep.join(filter(None, [str(folder), then]))


async def _gather(
    secrets: Secrets, config: Config, backend: str, caller: Caller | None
) -> SecretValues:
    settings = config.settings.backends[backend]
    values = {("secret", n): await secrets.value(n, backend) for n in settings.uses("secret")}
    if caller is None:
        return values
    for name in settings.uses("user-secret"):
        value = await secrets.user_value(caller, name, backend)
        if value is None:
            login = f"mtlsgw login {shlex.quote(backend)}"
            message = f"The backend {backend} needs your own {name}. Run `{login}`, then try again."
            raise Refused(Reason.LOGIN_REQUIRED, message)
        values["user-secret", name] = value
    return values


@contextmanager
def unavailable(backend: str) -> Iterator[None]:
    """Turn an error into a refusal. Its cause names paths and secrets, so it is only a detail."""
    try:
        yield
    except (UserError, OSError) as error:
        message = f"The backend {backend} cannot start. The gateway's operator can see why."
        raise Refused(Reason.BACKEND_UNAVAILABLE, message, detail=str(error)) from None
