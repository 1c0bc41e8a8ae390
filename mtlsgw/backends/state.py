"""The state that slots and sessions share: that of one backend, and that of all backends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from mtlsgw.backends.connection import BackendConnection
from mtlsgw.backends.health import CallHealth
from mtlsgw.backends.listeners import Listener, Listeners
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.cache import ViewCache
from mtlsgw.catalog.lock import Locked
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.grants import may_reach
from mtlsgw.protocol.messages import notification
from mtlsgw.recorder import HistoryRecorder
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.model import Config, Limits
from mtlsgw.store.store import Store


class Relisting(NamedTuple):
    """A list that its backend has changed, and that is being read again."""

    backend: "BackendState"
    caller: Caller | None  # None: everyone's list.
    done: trio.Event
    due: float  # On trio's clock. After this, requests no longer wait for it.


@dataclass
class Services:
    """What the supervisor provides to every backend."""

    config: Config
    store: Store
    views: ViewCache
    history: HistoryRecorder
    connect: Callable[[str, Caller | None], BackendConnection]  # Makes one, not yet open.
    report: Callable[..., None]  # Writes an event to the audit log.
    locked: Locked = field(default_factory=dict)
    listeners: Listeners = field(default_factory=Listeners)
    relisting: dict[tuple[object, str], Relisting] = field(default_factory=dict)  # By slot, kind.


@dataclass(frozen=True)
class LastError:
    """A backend's latest failure, as `mtlsgw status` shows it."""

    time: float
    why: str
    stderr: list[str]


class BackendState:
    """One configured backend's settings, common catalog and health."""

    def __init__(self, services: Services, name: str, settings: Backend) -> None:
        self.services, self.name, self.settings = services, name, settings
        self.catalog: BackendCatalog | None = None  # For each identity that has none of its own.
        self.listed = False  # The catalog came from a session started as now configured.
        self.first_listing = trio.Event()  # Set once it has a catalog, or has failed to give one.
        self.removed = False  # It is no longer configured, so no session may start.
        self.pause = trio.Lock()  # While it is held, no session may start.
        self.starts = trio.CapacityLimiter(self.limits.starts)
        self.health = CallHealth()
        self.restarted = 0.0  # When an administrator last restarted it.
        self.is_down = False  # The base slot's last session did not start.
        self.failures = 0
        self.last_error: LastError | None = None
        # When an identity's session last failed to start, and when the base slot's last good one
        # started. Both are on the monotonic clock.
        self.start_failed = self.start_succeeded = 0.0

    @property
    def in_doubt(self) -> bool:
        """Whether the base slot must show that it still starts, since an identity's did not."""
        return self.start_failed > self.start_succeeded

    @property
    def limits(self) -> Limits:
        return self.services.config.settings.limits

    @property
    def timeout(self) -> float:
        return self.settings.timeout or self.limits.call

    def make_catalog(self, advertised: AdvertisedLists) -> BackendCatalog:
        locked = self.services.locked.get(self.name)
        return BackendCatalog(self.name, self.settings, advertised, locked)

    def audience(self, caller: Caller | None) -> Iterator[Listener]:
        """The listeners of one identity, or of all, whose grants reach this backend."""
        listeners = self.services.listeners.of(caller) if caller else self.services.listeners
        return (each for each in listeners if may_reach(each.caller, self.name, self.settings))

    def announce(self, caller: Caller | None, kinds: set[str]) -> None:
        """Tell that audience that these kinds of list have changed."""
        for method in sorted(f"notifications/{kind}/list_changed" for kind in kinds):
            message = notification(method, {})
            for listener in self.audience(caller):
                if method in listener.wanted and message not in listener.items:
                    listener.put(message)
