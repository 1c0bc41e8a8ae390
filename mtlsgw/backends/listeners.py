"""Clients that wait for notifications which belong to no call."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mtlsgw.backends.mailbox import Mailbox
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.messages import Json

END: Json = {}  # Put in a listener's queue to end its stream cleanly.


class Subscription(NamedTuple):
    """A listener's subscription to one URI."""

    backend: str
    cancel: Callable[[], None]


class Listener(Mailbox[Json]):
    """The queue of notifications for one `subscriptions/listen` request or one legacy session."""

    def __init__(self, caller: Caller, wanted: set[str], *, modern: bool = True) -> None:
        super().__init__()
        self.caller, self.modern = caller, modern
        self.wanted = wanted  # The list-changed methods.
        self.log_level: str | None = None
        self.attached = False  # A stream is open to the client.
        self.subscriptions: dict[str, Subscription] = {}  # By URI.

    def keep_only_list_changes(self) -> None:
        self.items = deque(item for item in self.items if item.get("method") in self.wanted)

    def unsubscribe(self, uri: str) -> None:
        if subscription := self.subscriptions.pop(uri, None):
            subscription.cancel()


class Listeners:
    """All listeners, by identity."""

    def __init__(self) -> None:
        self._by_key: dict[str, set[Listener]] = {}
        self.closed = False

    def __iter__(self) -> Iterator[Listener]:
        return (listener for group in self._by_key.values() for listener in group)

    def of(self, caller: Caller) -> set[Listener]:
        return self._by_key.get(caller.key, set())

    def add(self, listener: Listener) -> None:
        self._by_key.setdefault(listener.caller.key, set()).add(listener)

    def remove(self, listener: Listener) -> None:
        """Also ends its subscriptions."""
        for uri in list(listener.subscriptions):
            listener.unsubscribe(uri)
        with suppress(KeyError):
            self._by_key[listener.caller.key].remove(listener)
            if not self._by_key[listener.caller.key]:
                del self._by_key[listener.caller.key]

    def close(self) -> None:
        """End every stream, and each later one at once."""
        self.closed = True
        for listener in self:
            listener.put(END)
