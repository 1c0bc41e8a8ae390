"""Working out exactly what to start for a backend and a caller.

This fills in the templates in the command, environment and sandbox paths. A caller's value that
becomes part of a path or an argument must be one safe path segment, or the caller is refused.
"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from mtlsgw.egress.messages import Attachment
from mtlsgw.egress.policy import NetworkPolicy, policy_for
from mtlsgw.egress.proxies import proxy_variables, read_proxies, without_proxies
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.sandbox import homes, host, kernel, paths
from mtlsgw.sandbox.paths import SandboxAccess, base_environment, split_option
from mtlsgw.sandbox.resources import UNBOUNDED, Amount
from mtlsgw.settings.backend import Sandbox
from mtlsgw.settings.model import Config
from mtlsgw.settings.templates import CREDENTIALS, as_segment, expand, is_personal
from pki.errors import UserError

# Stands in for a caller's values in the catalog child, which serves no caller.
PLACEHOLDER = "_catalogue"

SecretValues = Mapping[tuple[str, str], str]  # Secrets, by source and name.


class InstalledProgram(NamedTuple):
    """What a child needs to run a package that the gateway has installed."""

    folder: Path  # It may read this.
    launcher: str  # The program of the command as it is written. It leads to the interpreter.
    setup: tuple[str, Mapping[str, object]]  # See `SpawnSpec`.


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """All that is needed to start one child. Equal plans start equivalent children."""

    backend: str
    command: tuple[str, ...]
    env: tuple[tuple[str, str], ...] = field(repr=False)
    secrets: frozenset[str] = field(repr=False)
    cwd: Path
    state_dir: Path
    owner: str | None  # The identity whose home it is.
    home: Path
    home_size: int | None  # None: no bound.
    bound: Amount
    access: SandboxAccess | None  # None: `sandbox: off`.
    installed: InstalledProgram | None = None
    network: Attachment | None = None  # None: it shares the host's network.


class Planner:
    """Builds the LaunchPlan for one backend and one caller. The catalog child's caller is None.

    It looks at the file system, so the daemon runs it in a thread.
    """

    def __init__(
        self,
        config: Config,
        backend: str,
        caller: Caller | None,
        held: SecretValues,
        home: Path | None = None,
    ) -> None:
        self.config, self.backend, self.caller, self.held = config, backend, caller, held
        self.settings = config.settings.backends[backend]
        self.state_dir = config.settings.state_dir.resolve()
        unowned = homes.SHARED if self.settings.shared else homes.CATALOG
        whose = unowned if caller is None or self.settings.shared else caller
        self.owner = None if isinstance(whose, str) else whose.owner
        self.home = home or homes.home_of(self.state_dir, backend, whose)

    def plan(self, watched: Sequence[Path] = ()) -> LaunchPlan:
        """Raises UserError for bad settings, and Refused if the caller's values are unusable.

        `watched` are the files that secrets come from, which the sandbox must protect.
        """
        env, box = self.environment(), self.settings.sandbox
        plan = LaunchPlan(
            backend=self.backend,
            command=(self.program(env["PATH"]), *map(self.argument, self.settings.command[1:])),
            env=tuple(sorted(env.items())),
            secrets=frozenset(self.held.values()),
            cwd=self.cwd(),
            state_dir=self.state_dir,
            owner=self.owner,
            home=self.home,
            home_size=box.home_size if isinstance(box, Sandbox) else None,
            bound=Amount(box.memory, box.processes) if isinstance(box, Sandbox) else UNBOUNDED,
            access=self.access(box, watched) if isinstance(box, Sandbox) else None,
        )
        own = {name: value for (source, name), value in self.held.items() if source == "secret"}
        policy = policy_for(self.settings, own)
        return self._with_network(plan, policy) if policy else plan

    def _with_network(self, plan: LaunchPlan, policy: NetworkPolicy) -> LaunchPlan:
        """In a namespace, the relay enforces the policy. Without one, Landlock holds its ports."""
        assert plan.access
        proxies, ports, env = read_proxies(os.environ), plan.access.connect, dict(plan.env)
        stated = {name: env[name] for name in self.settings.env}
        if (found := host.namespaces()).network:
            network, ports, env = Attachment(policy, proxies), None, without_proxies(env) | stated
        elif policy.listed is None:
            network, env = None, env | proxy_variables(env) | stated
            if ports is None and kernel.abi() >= kernel.TCP_ABI and kernel.supported():
                ports = (*policy.ports(), *proxies.ports())
        else:
            raise UserError(
                f"sandbox.hosts needs a network namespace, which this host refuses ({found.why});"
                f" {host.REMEDY}, or limit only its ports, with sandbox.connect"
            )
        access = replace(plan.access, connect=ports)
        return replace(plan, env=tuple(sorted(env.items())), access=access, network=network)

    def cwd(self) -> Path:
        return self.path(self.settings.cwd) if self.settings.cwd else self.home

    def access(self, box: Sandbox, watched: Sequence[Path]) -> SandboxAccess:
        stated = [*box.read, *box.write]
        folders = [*stated, *filter(None, [self.settings.cwd])]
        logins = paths.login_paths() - self._allowed(stated)
        parents = self._per_identity_parents(stated)
        return SandboxAccess(
            protected=paths.protected_paths(self.config, watched),
            hidden=paths.hidden_paths(self.config, watched) | parents | logins,
            unsafe=paths.writable_roots(self.config),
            read=tuple(self.path(text) for text in box.read if not paths.in_home(text)),
            write=tuple(self.path(text) for text in box.write if not paths.in_home(text)),
            named=(self.cwd(), *self._named(self.settings.command[1:])),
            libraries=tuple(self._libraries()),
            create=tuple(self.path(t) for t in folders if is_personal(t) or paths.in_home(t)),
            connect=box.connect,
            unix_sockets=box.unix_sockets,
        )

    def _libraries(self) -> Iterator[Path]:
        """Templates are left as they are, so that no caller's value can make a path readable."""
        return paths.named_in({**base_environment(self.home), **self.settings.env})

    def _named(self, words: Sequence[str]) -> list[Path]:
        """The words of the command that may be paths. A caller's value alone never counts."""
        values = (split_option(word)[1] for word in words)
        candidates = (v for v in values if "/" in v or ("." in v and not is_personal(v)))
        if self.settings.cwd:
            return [self.cwd() / self.word(text) for text in candidates]
        return [self.path(t) for t in candidates if os.path.isabs(t) or self._is_relative_path(t)]

    def _per_identity_parents(self, stated: Sequence[str]) -> set[Path]:
        """The parents of per-identity folders to hide from this backend.

        Another backend's is left visible if this one's command or sandbox names it. Its own is left
        visible only if its sandbox does.
        """
        backends = self.config.settings.backends.values()
        everyones = {f for each in backends for f in paths.per_identity_parents(self.config, each)}
        named = self._named([word for word in self.settings.command[1:] if not is_personal(word)])
        own = set(paths.per_identity_parents(self.config, self.settings))
        return (everyones - set(map(paths.real, named)) | own) - self._allowed(stated)

    def _allowed(self, stated: Sequence[str]) -> set[Path]:
        """The sandbox paths that are the same for every caller, with links resolved."""
        return {paths.real(self.path(text)) for text in stated if not is_personal(text)}

    def environment(self) -> dict[str, str]:
        own = {name: self.variable(text) for name, text in self.settings.env.items()}
        return base_environment(self.home) | own

    def variable(self, text: str) -> str:
        """Expand an `env` value. A caller's value is restricted only within a path or a URL."""
        return self.word(text) if "/" in text or "{{home" in text else expand(text, self._value)

    def word(self, text: str) -> str:
        """Expand templates, requiring each caller's value to be one safe path segment."""
        return expand(text, self._segment)

    def path(self, text: str) -> Path:
        """Expand a path, which may be relative to the configuration file."""
        return self.config.path.parent / os.path.expanduser(self.word(text))

    def program(self, search_path: str) -> str:
        text = self.settings.command[0]
        name = self.word(text)
        if "/" in name:
            return str(self.path(text))
        if found := shutil.which(name, path=search_path):
            return os.path.abspath(found)
        advice = "install it, or give its whole path"
        if " " in name:
            advice = "write the command as a list, as in [npx, -y, some-server]"
        elif os.path.isfile(self.path(text)):
            advice = f"write ./{name} for the file beside the configuration"
        raise UserError(f"there is no program {name!r} on PATH ({search_path}); {advice}")

    def argument(self, text: str) -> str:
        """Expand an argument. Without `cwd`, a relative path is made absolute.

        It is meant relative to the configuration file, but the child starts in its home.
        """
        option, value = split_option(text)
        if self.settings.cwd is None and self._is_relative_path(value):
            return self.word(option) + str(self.path(value))
        return self.word(text)

    def _is_relative_path(self, text: str) -> bool:
        if text in (".", "..") or text.startswith(("./", "../")):
            return True
        if self.word(text).startswith(("/", "~")):
            return False
        if "/" in text:
            return os.path.exists(self.path(text))
        # A bare word is a path only if it is a file's name: `server` may well be a subcommand.
        return "." in text and not is_personal(text) and os.path.isfile(self.path(text))

    def _segment(self, source: str, name: str) -> str:
        value = self._value(source, name)
        if source not in CREDENTIALS or self.caller is None:
            return value
        if value == PLACEHOLDER:
            message = f"Your {name} ({value!r}) is reserved. Ask for another value."
            raise Refused(Reason.ATTRIBUTE_UNUSABLE, message)
        return as_segment(value, name)

    def _value(self, source: str, name: str) -> str:
        if source == "home":
            return str(self.home)
        if source not in CREDENTIALS or self.caller is None:
            return self.held.get((source, name), PLACEHOLDER)
        if (source, name) not in self.caller.values:
            credential, part = CREDENTIALS[source]
            message = (
                f"The backend {self.backend} needs the {part} {name!r}, which your {credential}"
                f" lacks. Ask for a {credential} that has it."
            )
            raise Refused(Reason.ATTRIBUTE_UNUSABLE, message)
        return self.caller.values[source, name]
