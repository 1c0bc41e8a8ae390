"""The parts that a request works with."""

import ssl
import time
from dataclasses import dataclass, field

from mtlsgw.audit.records import AuditEntry
from mtlsgw.audit.writer import AuditLog
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.gateway.accounts import Accounts
from mtlsgw.gateway.metrics import Metrics
from mtlsgw.gateway.vault import Vault
from mtlsgw.gateway.webhook import Webhook
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.trust import Trust
from mtlsgw.protocol.refusals import Refused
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
    time: float = field(default_factory=time.time)
    error: str | None = None  # Stays until a reload succeeds.


class Runtime:
    def __init__(
        self, snapshot: Snapshot, store: Store, keys: Keys, audit: AuditLog, supervisor: Supervisor
    ) -> None:
        self.store = store
        self.keys = keys
        self.audit = audit
        self.supervisor = supervisor
        self.sealer = keys.sealer("clients")
        self.vault = Vault(keys)
        self.webhook = Webhook(lambda: self.snapshot.config, store, keys)
        self.accounts = Accounts(snapshot.config.settings.limits)
        self.metrics = Metrics()
        self.started = time.time()
        self.reload = Reload()
        self.ready = False
        self.stopping = False
        self.adopt(snapshot)

    def adopt(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.settings: Settings = snapshot.config.settings
        self.accounts.limits = self.settings.limits
        self.audit.settings, self.audit.config_digest = self.settings.audit, snapshot.config.digest

    async def require_valid(self, caller: Caller) -> None:
        """The clock, the CRLs as they lie on disk now, and blocks."""
        trust = self.snapshot.trust
        await trust.refresh()
        trust.check(caller, time.time())

    def stands(self, caller: Caller) -> bool:
        try:
            self.snapshot.trust.check(caller, time.time())
        except Refused:
            return False
        return True

    def record_refusal(self, entry: AuditEntry, refusal: Refused) -> None:
        """For what is refused before it is a request that the gateway knows."""
        self.audit.refused(entry, refusal)
        self.metrics.refused(refusal.reason)
