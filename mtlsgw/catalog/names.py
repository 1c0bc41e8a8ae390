"""Gives each tool, or each prompt, the name that clients see."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mtlsgw.policy.selectors import qualified


class Origin(NamedTuple):
    """The backend behind a name that clients see, and that backend's own name for the thing."""

    backend: str
    own_name: str


class Names:
    """Unique names. One that has an owner goes to no other backend, even if its owner is away.

    A name without an owner goes to the first backend that is added. The others get their backend's
    name as a prefix. A name that more than one backend wanted is `contested`.
    """

    def __init__(self, owners: Mapping[str, str]) -> None:
        self.owners = owners
        self.origins: dict[str, Origin] = {}
        self.contested: set[str] = set()
        self.renamed: list[tuple[str, str]] = []  # The name wanted, and the name given.

    def add(self, backend: str, prefix: str, own_names: Iterable[str]) -> None:
        taken = []
        for own_name in own_names:
            if self._is_taken(prefix + own_name, backend):
                taken.append(own_name)
            else:
                self.origins[prefix + own_name] = Origin(backend, own_name)
        for own_name in sorted(taken):
            self._rename(prefix + own_name, Origin(backend, own_name))

    def _is_taken(self, name: str, backend: str) -> bool:
        return name in self.origins or self.owners.get(name, backend) != backend

    def _rename(self, wanted: str, origin: Origin) -> None:
        shown = wanted
        while self._is_taken(shown, origin.backend):
            self.contested.add(shown)
            shown = qualified(origin.backend, shown)
        self.origins[shown] = origin
        self.renamed.append((wanted, shown))
