"""Finds the backend behind a URI. A URI itself names none, and two backends may list the same one.

`mtlsgw:BACKEND/URI` is the *qualified* form, which always reaches that backend. A resource is
listed, and linked to in a result, in that form if its plain URI would lead elsewhere.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec import Raw

from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.policy.formats.pieces import kind_of, read_items
from mtlsgw.protocol.messages import Json, encode
from mtlsgw.protocol.refusals import Reason, Refused

QUALIFIER = "mtlsgw:"
LONGEST_URI = 8192
ENTRIES_PER_TURN = 64
BLOCK_LISTS = ("content", "contents", "messages")  # Of a tool, a resource and a prompt.
URI_KEY = re.compile(rb'"uri"')
DEEPEST_LINK = 2  # Objects below a block, as in a message's `content.resource`.


class _Block(msgspec.Struct):
    """The members of a content block that can lead to a URI. The rest is skipped unparsed."""

    uri: Raw = Raw()
    resource: Raw = Raw()
    content: Raw = Raw()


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
        all_catalogs: Mapping[str, BackendCatalog],
    ) -> None:
        self._readable = {
            c.backend: c for c in catalogs if "resources" in c.advertised.capabilities
        }
        self._away, self._order, self._all = away, order, all_catalogs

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

    def qualify_links(self, backend: str | None, result: Json | None) -> Iterator[None]:
        """In a backend's result, qualify each URI that would lead to another backend.

        Yields now and then, so that other work can run in between.
        """
        has_rivals = self._away or len(self._readable) > (backend in self._readable)
        catalog = self._all.get(backend or "")
        if not (
            result and has_rivals and catalog and "resources" in catalog.advertised.capabilities
        ):
            return
        for key in result.keys() & BLOCK_LISTS:
            blocks = result[key] if isinstance(result[key], Raw) else Raw(encode(result[key]))
            if kind_of(blocks) != "[" or not URI_KEY.search(blocks):
                continue
            out, changed = bytearray(), False
            for number, block in enumerate(read_items(blocks), 1):
                linked = self._linked(catalog, block, DEEPEST_LINK)
                changed |= linked is not block
                out += b"," if out else b"["
                out += linked
                if number % ENTRIES_PER_TURN == 0:
                    yield
            if changed:
                result[key] = Raw(out + b"]")

    def _linked(self, catalog: BackendCatalog, block: Raw, depth: int) -> Raw:
        """The block with its URI qualified, or else the block itself."""
        if not len(block) or kind_of(block) != "{" or not URI_KEY.search(block):
            return block
        parts, changed = msgspec.json.decode(block, type=_Block), {}
        if 0 < len(parts.uri) <= LONGEST_URI and kind_of(parts.uri) == '"':
            uri = msgspec.json.decode(parts.uri)
            if self._misleads(catalog, uri):
                changed["uri"] = Raw(encode(qualified_uri(catalog.backend, uri)))
        for key, inner in (("resource", parts.resource), ("content", parts.content)):
            if depth and (linked := self._linked(catalog, inner, depth - 1)) is not inner:
                changed[key] = linked
        if not changed:
            return block
        return Raw(encode(msgspec.json.decode(block, type=dict[str, Raw]) | changed))

    def _misleads(self, catalog: BackendCatalog, uri: str) -> bool:
        """A web link stays unless another backend lists it, since clients follow it themselves."""
        if uri.startswith(qualified_uri(catalog.backend, "")):
            return False
        if uri.lower().startswith(("http:", "https:")):
            best = self._best(uri)
            return best is not None and best.backend != catalog.backend and best.uris.score(uri) > 1
        try:
            return self.find(uri).backend != catalog.backend
        except Refused as refusal:
            return refusal.reason is Reason.BACKEND_UNAVAILABLE or catalog.backend in self._readable

    def _leads_to(self, catalog: BackendCatalog, uri: str) -> bool:
        try:
            return self.find(uri) is catalog and not uri.startswith(QUALIFIER)
        except Refused:
            return False
