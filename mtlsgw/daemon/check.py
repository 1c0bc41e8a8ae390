"""`mtlsgw check`: everything that `serve` would do short of serving, with all problems at once."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from mtlsgw.admin.renames import rename_warnings
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.catalog.lint import errors, problems
from mtlsgw.catalog.lock import LockFile
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.config import load_config
from mtlsgw.daemon import exposure
from mtlsgw.daemon.loading import (
    AS_ADVICE,
    check_settings,
    list_backends,
    listing_caller,
    load_lock,
    open_dry_store,
    token_port,
)
from mtlsgw.daemon.state import SERVICE_STATE, STORE, enter_state, store_has_gone_back
from mtlsgw.egress.denials import describe
from mtlsgw.identity.trust import Trust
from mtlsgw.packages.spec import fetches_at_each_start
from mtlsgw.policy.lint import delegate_warnings
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Refused
from mtlsgw.sandbox import host
from mtlsgw.sandbox.advice import as_advice, check_backend, how_children_are_bounded, proposed_lines
from mtlsgw.settings.documents import ConfigError
from mtlsgw.settings.model import Config, Settings
from mtlsgw.settings.units import Address
from mtlsgw.store.store import Store
from mtlsgw.transport.server import open_listeners
from mtlsgw.transport.tls import server_context
from pki.errors import UserError

SERVICE_CONFIG_FOLDER = Path("/etc/mtlsgw")


@dataclass
class Findings:
    """What `check` has found. With an error, `serve` would fail, refuse everyone or miss a rule."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    backends: dict[str, int] = field(default_factory=dict)  # How many tools each one offers.
    held: list[str] = field(default_factory=list)  # Tools whose calls may need approval.
    # By backend: the keys of its `sandbox` that probably lack something, with their new values.
    proposals: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    denials: dict[str, list[Json]] = field(default_factory=dict)  # By backend, as in the status.

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError, Refused) as error:
            if str(error) not in self.errors:
                self.errors.append(str(error))


async def check(path: Path, leaf: bytes | None = None, *, only: str | None = None) -> Findings:
    """With `only`, no other backend is started."""
    findings = Findings()
    try:
        config = load_config(path)
        exposure.refuse_credentials(config)
    except ConfigError as error:
        return Findings(errors=list(error.problems))
    names = [name for name in config.settings.backends if only in (None, name)]
    if only is not None and not names:
        known = ", ".join(config.settings.backends) or "none"
        raise UserError(f"{path} has no backend {only!r} (it has {known})")
    findings.warnings += [*config.notes, *delegate_warnings(config.settings)]
    findings.warnings += exposure.probable_credentials(config)
    findings.warnings += exposure.ca_keys(config)  # Before root is dropped, so that it sees them.
    rule_errors = check_settings(config.settings)
    findings.errors += rule_errors
    with findings.catching(), ExitStack() as held:
        enter_state(config)
        _check_host(config, findings)
        store = held.enter_context(closing(open_dry_store(config)))
        if store_has_gone_back(state_dir := config.settings.state_dir):
            findings.warnings.append(
                f"{state_dir / STORE} is older than the audit log; put the newer one back, or the"
                " gateway repairs it, and admits only administrators until `mtlsgw confirm`"
            )
        await store.verify()
        await _check_trust(config.settings, store, findings)
        backends = await _check_backends(config, names, store, findings, leaf)
        findings.warnings += await rename_warnings(backends.history.current, store)
        if not rule_errors:
            merged = MergedCatalog(config.settings, backends.catalogs(), backends.history.current)
            findings.errors += (fatal := errors(merged))
            findings.warnings += [text for text in problems(merged) if text not in fatal]
            findings.held = merged.held()
    return findings


def _check_host(config: Config, findings: Findings) -> None:
    settings = config.settings
    ports = {"mcp": settings.listen, "monitor": settings.monitor, "oauth": token_port(settings)}
    for name, address in ports.items():
        if address:
            _check_address(name, address, findings)
    audit = settings.state_dir / "audit"
    if audit.exists() and not os.access(audit, os.W_OK):
        findings.errors.append(f"cannot write to {audit}; give it to the owner of its folder")
    findings.errors += exposure.readable_keys(config)
    findings.warnings += host.shortcomings(settings.backends.values())
    if settings.backends and (lacking := how_children_are_bounded(config)):
        findings.notes.append(lacking)
    for_service = config.path.parent == SERVICE_CONFIG_FOLDER
    if for_service and not settings.state_dir.is_relative_to(SERVICE_STATE):
        findings.warnings.append(
            f"the shipped unit cannot write to {settings.state_dir};"
            f" set `state_dir: {SERVICE_STATE}`"
        )


def _check_address(name: str, address: Address, findings: Findings) -> None:
    try:
        for listener in open_listeners(address, name):
            listener.close()
    except UserError as error:
        cause = getattr(error.__context__, "errno", None)
        if cause == errno.EADDRINUSE:
            findings.notes.append(f"{address} is in use, as it is when the gateway is running")
        else:  # systemd may open a low port that we cannot.
            (findings.warnings if cause == errno.EACCES else findings.errors).append(str(error))


async def _check_trust(settings: Settings, store: Store, findings: Findings) -> None:
    authorities = None
    with findings.catching():
        trust = await Trust.load(settings, store)
        authorities, now = trust.authorities, time.time()
        if trust.tokens:
            await trust.tokens.issuer.refresh()
        findings.warnings += [*trust.warnings(now), *store.warnings()]
        with suppress(Refused):  # `lockout` says why.
            await trust.refresh()
        if why := trust.lockout(time.time()):
            findings.errors.append(f"every caller would be refused: {why}")
    with findings.catching():
        server_context(settings.tls.cert, settings.tls.key, authorities)


async def _check_backends(
    config: Config, names: list[str], store: Store, findings: Findings, leaf: bytes | None
) -> Supervisor:
    startable = {}
    for name in names:
        backend, found = config.settings.backends[name], check_backend(config, name)
        for problem in found:
            into = findings.errors if problem.fatal else findings.warnings
            into.append(f"backend {name}: {problem.text}")
        if fetches_at_each_start(backend):
            findings.warnings.append(
                f"backend {name}: it fetches its package for each identity, so its version is not"
                " pinned and the host's registry settings do not apply; write the command as"
                " [npx, -y, PACKAGE, ...] or [uvx, PACKAGE, ...], or add `install: off`"
            )
        if not any(problem.fatal for problem in found):
            startable[name] = backend
    locked = LockFile()
    with findings.catching():
        locked = await load_lock(config.settings, store)
    caller = await listing_caller(config, store, leaf)
    supervisor, failures = await list_backends(
        config, store, locked, fresh=True, only=startable, caller=caller
    )
    for name, why in failures.items():
        if supervisor.pools[name].traits.needs_caller and not caller:
            unchecked = "is broken or needs a caller's own values, so its tools are unchecked"
            findings.warnings.append(f"backend {name} {unchecked} ({AS_ADVICE}): {why}")
        else:
            findings.errors.append(f"backend {name} does not start: {why}")
    for name in names:
        if lines := proposed_lines(config, name, failures.get(name, "")):
            findings.proposals[name] = lines
            findings.warnings.append(f"backend {name}: {as_advice(lines)}")
    supervisor.denials.load(config.settings.state_dir)
    for name, backend in startable.items():
        if denials := supervisor.denials.recent(name, backend):
            findings.denials[name] = denials
            findings.warnings += (f"backend {name} {describe(each)}" for each in denials)
    findings.backends = {c.backend: len(c.advertised.tools) for c in supervisor.catalogs()}
    return supervisor
