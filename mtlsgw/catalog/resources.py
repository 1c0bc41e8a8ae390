"""Finds the backend behind a URI. A URI itself names none, and two backends may list the same one.

`mtlsgw:BACKEND/URI` is the *qualified* form, which always reaches that backend. A resource is
listed in that form if its plain URI would lead elsewhere.
"""

from collections.abc import Iterator, Sequence

from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused

QUALIFIER = "mtlsgw:"
LONGEST_URI = 8192
ENTRIES_PER_TURN = 64


def qualified_uri(backend: str, uri: str) -> str:
    return f"{QUALIFIER}{backend}/{uri}"


def own_uri(backend: str, uri: str) -> str:
    """A URI as its backend knows it."""
    return uri.removeprefix(qualified_uri(backend, ""))


class ResourceRouter:
    """Chooses among the backends whose resources one caller may read.

    `away` has the URI schemes of each such backend that has not listed yet, and `order` is the
    configuration's. An earlier backend keeps its URIs while it is away.
    """

    def __init__(
        self,
        catalogs: Sequence[BackendCatalog],
        away: dict[str, frozenset[str]],
        order: list[str],
    ) -> None:
        self._readable = {
            c.backend: c for c in catalogs if "resources" in c.advertised.capabilities
        }
        self._away, self._order = away, order

    def find(self, uri: str) -> BackendCatalog:
        """The backend that a URI most likely belongs to. Raises Refused if there is none."""
        named = uri.removeprefix(QUALIFIER).partition("/")[0] if uri.startswith(QUALIFIER) else ""
        if named in self._readable:
            return self._readable[named]
        best = None if named else self._best(uri)
        earlier = self._order[: self._order.index(best.backend)] if best else self._order
        for backend in earlier if self._away else ():
            if backend in self._away and (
                backend == named or uri.partition(":")[0] in self._away[backend]
            ):
                message = f"Backend {backend}, which may have this resource, has not started yet."
                raise Refused(Reason.BACKEND_UNAVAILABLE, message)
        if best is None:
            message = "There is no such resource, or your certificate does not allow it."
            raise Refused(Reason.RESOURCE_NOT_ALLOWED, message, data={"uri": uri[:LONGEST_URI]})
        return best

    def _best(self, uri: str) -> BackendCatalog | None:
        best = max(self._readable.values(), key=lambda c: c.uris.score(uri), default=None)
        return best if best and (len(self._readable) == 1 or best.uris.score(uri)) else None

    def listed(
        self, catalog: BackendCatalog, entries: list[Json], key: str, into: list[Json]
    ) -> Iterator[None]:
        """Copy a backend's resources or templates, each under a URI that leads to that backend.

        Yields now and then, so that other work can run in between.
        """
        for number, entry in enumerate(entries):
            if not self._leads_to(catalog, entry[key]):
                entry = entry | {key: qualified_uri(catalog.backend, entry[key])}
            into.append(entry)
            if number % ENTRIES_PER_TURN == 0:
                yield

    def _leads_to(self, catalog: BackendCatalog, uri: str) -> bool:
        try:
            return self.find(uri) is catalog and not uri.startswith(QUALIFIER)
        except Refused:
            return False
