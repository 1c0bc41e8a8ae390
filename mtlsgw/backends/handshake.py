"""The gateway's own requests that differ by protocol version: handshake, probe, subscriptions."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import trio

from mtlsgw.backends.rpc import Call, RpcClient
from mtlsgw.protocol import backend_side
from mtlsgw.protocol.messages import LEGACY, MODERN, Json, Reply, decoded
from mtlsgw.protocol.refusals import METHOD_NOT_FOUND, Reason, Refused

PROBE_SECONDS = 2  # Some servers say nothing to a method that they do not know.
POLL_SECONDS = 0.02
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 30  # Before a stream that the backend ended is opened again.


class ServerInfo(msgspec.Struct, rename="camel"):
    """What a backend says of itself in the handshake."""

    capabilities: Json = {}
    instructions: str | None = None
    protocol_version: str | None = None
    supported_versions: list[str] = []


@dataclass
class Traits:
    """What a backend's sessions have shown of its program. None: not known yet."""

    modern: bool | None = None  # It speaks the modern version, perhaps beside a legacy one.
    answers_ping: bool | None = None
    answers_notifications: bool = False
    needs_caller: bool = False  # It lists nothing without a caller's own values.
    listed_for_caller: bool = False


async def handshake(
    rpc: RpcClient, seconds: float, traits: Traits, *, modern_first: bool, pinned: str | None
) -> ServerInfo:
    """Agree on a protocol version, and leave the backend ready for calls.

    A modern server answers `server/discover`, a legacy one `initialize`, and one that speaks both
    keeps to the version of the first request. A server may fail or ignore the request that it does
    not know, or be slow to start, so each request can follow the other.
    """
    if pinned:
        return await _pinned(rpc, seconds, pinned)
    probe = _discover(rpc, seconds) if modern_first else None
    if probe and await _answered(probe) and _is_modern(probe):
        return await _as_modern(rpc, probe, traits)
    hello = _initialize(rpc, seconds, LEGACY[0])
    if traits.modern and not probe and not await _answered(hello):
        probe = _discover(rpc, seconds)
        while not hello.items:
            if _is_modern(probe):
                rpc.calls.pop(hello.id, None)
                return await _as_modern(rpc, probe, traits)
            await trio.sleep(POLL_SECONDS)
    reply = await hello.reply()
    if (info := _read(reply)).protocol_version in backend_side.BACKEND_VERSIONS:
        if probe:
            traits.modern = traits.modern or _is_modern(probe)
            rpc.calls.pop(probe.id, None)
        return _as_legacy(rpc, info)
    if reply.error:
        await (probe := probe or _discover(rpc, seconds)).wait()
        if _is_modern(probe):
            return await _as_modern(rpc, probe, traits)
    raise _unsupported("it speaks no version of MCP that this gateway does", reply)


async def _pinned(rpc: RpcClient, seconds: float, version: str) -> ServerInfo:
    call = _discover(rpc, seconds) if version == MODERN else _initialize(rpc, seconds, version)
    await call.wait()
    if version == MODERN and _is_modern(call):
        return await _as_modern(rpc, call, Traits())
    reply = await call.reply()
    if version != MODERN and (info := _read(reply)).protocol_version == version:
        return _as_legacy(rpc, info)
    raise _unsupported(f"it does not speak MCP {version}, which its `protocol` names", reply)


def _discover(rpc: RpcClient, seconds: float) -> Call:
    rpc.modern = True
    return rpc.request("server/discover", {}, seconds)


def _initialize(rpc: RpcClient, seconds: float, version: str) -> Call:
    rpc.modern = False
    return rpc.request("initialize", backend_side.initialize_params(rpc.offered, version), seconds)


async def _answered(call: Call) -> bool:
    with trio.move_on_after(PROBE_SECONDS):
        await call.wait()
    return bool(call.items)


def _is_modern(probe: Call) -> bool:
    reply = probe.items[0] if probe.items else None
    return isinstance(reply, Reply) and MODERN in _read(reply).supported_versions


def _read(reply: Reply) -> ServerInfo:
    try:
        # Some servers write null, or an empty array, for an object with no members.
        said = {name: value for name, value in decoded(reply.result or {}).items() if value}
        return msgspec.convert(said, ServerInfo)
    except (ValueError, RecursionError):
        return ServerInfo()


def _unsupported(what: str, reply: Reply) -> Refused:
    said = reply.error["message"] if reply.error else f"version {_read(reply).protocol_version}"
    why = f"{what} ({said[:200]})"
    return Refused(Reason.BACKEND_UNAVAILABLE, why, detail=why)


async def _as_modern(rpc: RpcClient, probe: Call, traits: Traits) -> ServerInfo:
    rpc.modern = traits.modern = True
    return _read(await probe.reply())


def _as_legacy(rpc: RpcClient, info: ServerInfo) -> ServerInfo:
    rpc.modern = False
    rpc.notify("notifications/initialized", {})
    if rpc.offered and "logging" in info.capabilities:
        # The level holds for the whole session, so take everything and filter for each client.
        rpc.request("logging/setLevel", {"level": "debug"}, PROBE_SECONDS)
    return info


def liveness_probe(rpc: RpcClient, info: ServerInfo, traits: Traits) -> Call:
    """Send a request that a working backend is known to answer. Many ignore `ping`."""
    method = "server/discover" if rpc.modern else "ping"
    if not (rpc.modern or traits.answers_ping) and (
        not info.capabilities or "tools" in info.capabilities
    ):
        method = "tools/list"
    return rpc.request(method, {}, float("inf"))


@dataclass
class _Stream:
    wanted: Json  # Its filter.
    missed: list[tuple[str, Json]]  # The notifications that stand for all that a gap can lose.
    id: int = 0
    opened: float = 0
    pause: float = 0
    has_gap: bool = False


class ChangeWatcher:
    """The resources and lists that one session watches.

    A modern backend may end a `subscriptions/listen` at any time, as the SDKs do after a burst.
    The stream is then opened again, and all that it covers is reported as changed.
    """

    def __init__(self, rpc: RpcClient, on_notification: Callable[[str, Json, int], None]) -> None:
        self._rpc, self._on_notification = rpc, on_notification
        self._by_uri: dict[str, _Stream] = {}
        self._open: dict[int, _Stream] = {}  # By request id.
        self._ended: list[tuple[float, _Stream]] = []  # Each with when it is opened again.
        rpc.on_stream = self._on_stream

    def watch_lists(self, capabilities: Json) -> None:
        if self._rpc.modern and (wanted := backend_side.list_change_filter(capabilities)):
            changes = backend_side.LIST_CHANGES.items()
            methods = [method for method, kind in changes if f"{kind}ListChanged" in wanted]
            self._listen(_Stream(wanted, [(method, {}) for method in methods]))

    async def add(self, uri: str, capabilities: Json, seconds: float) -> Reply:
        if not self._rpc.modern:
            return await self._rpc.request("resources/subscribe", {"uri": uri}, seconds).reply()
        if not backend_side.has_feature(capabilities, "resources", "subscribe"):
            return Reply(error={"code": METHOD_NOT_FOUND, "message": "No subscriptions here."})
        if uri not in self._by_uri:
            update = "notifications/resources/updated", {"uri": uri}
            self._listen(stream := _Stream({"resourceSubscriptions": [uri]}, [update]))
            self._by_uri[uri] = stream
        return Reply(result={})

    def remove(self, uri: str, seconds: float) -> None:
        if not self._rpc.modern:
            with suppress(Refused):
                self._rpc.request("resources/unsubscribe", {"uri": uri}, seconds)
        elif stream := self._by_uri.pop(uri, None):
            if self._open.pop(stream.id, None):
                self._rpc.notify("notifications/cancelled", {"requestId": stream.id})
            else:
                self._ended = [each for each in self._ended if each[1] is not stream]

    def tick(self, now: float) -> None:
        """Open again the streams that the backend has ended."""
        ended, self._ended = self._ended, []
        for due, stream in ended:
            with suppress(Refused):
                if due <= now:
                    self._listen(stream)
                    continue
            self._ended.append((due, stream))

    def _listen(self, stream: _Stream) -> None:
        stream.id, stream.opened = self._rpc.listen(stream.wanted), time.monotonic()
        self._open[stream.id] = stream

    def _on_stream(self, id: int, ended: bool) -> None:
        if (stream := self._open.get(id)) is None:
            return
        if ended:
            now, longer = time.monotonic(), min(2 * stream.pause, LONGEST_PAUSE)
            lasted = now - stream.opened > 2 * stream.pause
            stream.pause, stream.has_gap = FIRST_PAUSE if lasted else longer, True
            self._ended.append((now + stream.pause, self._open.pop(id)))
        elif stream.has_gap:
            stream.has_gap = False
            for method, params in stream.missed:
                self._on_notification(method, params, 0)
