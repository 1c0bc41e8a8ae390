"""The long-lived parts of a running gateway."""

import ssl
import time
from dataclasses import dataclass, field

from mtlsgw.audit.background import BackgroundVerifier
from mtlsgw.audit.writer import AuditLog
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.controls.approvals import Approval
from mtlsgw.controls.service import Controls
from mtlsgw.controls.webhook import Webhook
from mtlsgw.gateway.limits import Accounts
from mtlsgw.gateway.observer import Observer
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.trust import Trust
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Config, Settings
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store


@dataclass(frozen=True)
class Snapshot:
    """What a reload replaces, in one step."""

    config: Config
    trust: Trust
    tls: ssl.SSLContext
    token_tls: ssl.SSLContext | None = None


@dataclass
class Reload:
    """How the last reload went."""

    time: float = field(default_factory=time.time)
    error: str | None = None  # Stays until a reload succeeds.


class Runtime:
    """The parts that the app, the API and the daemon use. The pipeline gets only some."""

    def __init__(
        self, snapshot: Snapshot, store: Store, keys: Keys, audit: AuditLog, supervisor: Supervisor
    ) -> None:
        self.store, self.keys, self.audit, self.supervisor = store, keys, audit, supervisor
        self.sealer = keys.sealer("clients")
        self.observer = Observer(audit, keys.derive("audit"), supervisor)
        self.verifier = BackgroundVerifier(audit, store, keys)
        self.webhook = Webhook(lambda: self.snapshot.config, store, keys)
        self.controls = Controls(store, keys, lambda: self.snapshot.trust, self._announce)
        self.accounts = Accounts(snapshot.config.settings.limits)
        self.started = time.time()
        self.reload = Reload()
        self.ready = self.stopping = False
        self.adopt(snapshot)

    def adopt(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.settings: Settings = snapshot.config.settings
        self.accounts.limits = self.settings.limits
        self.audit.settings, self.audit.config_digest = self.settings.audit, snapshot.config.digest

    def stop_waiting(self) -> None:
        """End streams and waits for approval, so that a stop has to wait only for running calls."""
        self.stopping = True
        self.controls.stop_waiting()
        self.supervisor.listeners.close()

    def is_valid(self, caller: Caller) -> bool:
        try:
            self.snapshot.trust.check(caller, time.time())
        except Refused:
            return False
        return True

    def is_blocked(self, caller: Caller) -> bool:
        try:
            self.snapshot.trust.check_as_known(caller, time.time())
        except Refused as refusal:
            return refusal.reason is Reason.BLOCKED
        return False

    def _announce(self, event: str, approval: Approval) -> None:
        subject = approval.subject
        about = {"identity": subject.identity, "backend": subject.backend, "tool": subject.tool}
        self.audit.event(event, approval=approval.id, **about)
        self.webhook.announce(event, approval)
