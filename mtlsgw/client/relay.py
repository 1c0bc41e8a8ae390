"""`mtlsgw connect`: a stdio MCP server that relays everything to the gateway."""

import codecs
import logging
import os
import sys

import trio

from mtlsgw.client.failures import Failure
from mtlsgw.client.listening import listen_legacy, listen_modern
from mtlsgw.client.messages import Incoming, Outgoing, as_id, encode, parse_line
from mtlsgw.client.pool import open_pool
from mtlsgw.client.renewal import Renewer
from mtlsgw.client.session import ClientSession
from mtlsgw.client.target import Target
from mtlsgw.protocol.messages import RequestId
from mtlsgw.protocol.refusals import INTERNAL_ERROR, Reason, Refused

# Lines on standard input and output. Threads do the waiting, since that works on Windows too.

READ_BUFFER_BYTES = 1 << 16
ONE_LINE = bytes.maketrans(b"\r\n", b"  ")  # In JSON they can only be white space.


class Stdio:
    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb", READ_BUFFER_BYTES)
        self._output = os.fdopen(os.dup(1), "wb")
        sys.stdout = sys.stderr  # A stray print would break the protocol.
        self._writing = trio.StrictFIFOLock()
        self.reader_gone = trio.Event()

    async def read_line(self) -> bytes:
        """Empty at the end of the input."""
        try:
            return await trio.to_thread.run_sync(self._input.readline, abandon_on_cancel=True)
        except OSError:
            return b""

    async def write_line(self, message: bytes) -> None:
        """Whole lines only: once begun, a write is not cancelled."""
        async with self._writing:
            try:
                await trio.to_thread.run_sync(self._write, message)
            except OSError:
                self.reader_gone.set()

    async def deliver(self, message: Incoming) -> None:
        await self.write_line(message.raw)

    def _write(self, message: bytes) -> None:
        self._output.write(message.translate(ONE_LINE) + b"\n")
        self._output.flush()


# `mtlsgw connect`: a stdio MCP server that relays everything to the gateway.

PATIENCE_SECONDS = 5  # Long enough for a load balancer to turn to another gateway.
MAX_IN_FLIGHT = 200  # Safely under a gateway's default limit. Further requests wait here.
LISTEN = "subscriptions/listen"

log = logging.getLogger(__name__)


async def relay_stdio(target: Target) -> None:
    stdio = Stdio()
    async with open_pool(target, PATIENCE_SECONDS) as pool:
        session, renewer = ClientSession(pool), Renewer(pool)
        async with trio.open_nursery() as background:
            background.start_soon(renewer.run)
            background.start_soon(_stop_on, stdio.reader_gone, background.cancel_scope)
            background.start_soon(listen_legacy, session.legacy, stdio.deliver)
            await Relay(session, stdio, background).run()
            background.cancel_scope.cancel()
        await session.legacy.close()
        await renewer.finish()


async def _stop_on(event: trio.Event, scope: trio.CancelScope) -> None:
    await event.wait()
    scope.cancel()


class Relay:
    def __init__(self, session: ClientSession, stdio: Stdio, background: trio.Nursery) -> None:
        self._session = session
        self._stdio = stdio
        self._background = background
        self._open: dict[RequestId, tuple[Outgoing, trio.CancelScope]] = {}
        self._slots = trio.Semaphore(MAX_IN_FLIGHT)

    async def run(self) -> None:
        """Until the input has ended and every request in it has been answered."""
        async with trio.open_nursery() as tasks:
            while line := await self._stdio.read_line():
                if line := line.removeprefix(codecs.BOM_UTF8).strip():
                    await self._take(line, tasks)

    async def _take(self, line: bytes, tasks: trio.Nursery) -> None:
        try:
            message = parse_line(line)
        except Refused as refusal:
            await self._stdio.write_line(encode(id=None, error=refusal.as_error()))
            return
        if isinstance(message, list):
            tasks.start_soon(self._serve_batch, [(each, self._admit(each)) for each in message])
        elif message.method in ("initialize", "notifications/initialized"):
            await self._serve(message, self._admit(message))  # Nothing may overtake these.
        else:
            owner = self._background if message.method == LISTEN else tasks
            owner.start_soon(self._serve, message, self._admit(message))

    def _admit(self, message: Outgoing) -> trio.CancelScope:
        """In the order of the input, so that a cancellation finds the request before it."""
        scope = trio.CancelScope()
        if message.request_id is not None:
            self._open[message.request_id] = message, scope
        elif message.method == "notifications/cancelled":
            request = self._cancel(as_id(message.param("requestId")))
            if request is None or request.modern_version:
                scope.cancel()  # Only the older era needs more than the closing of the stream.
        return scope

    def _cancel(self, request_id: RequestId | None) -> Outgoing | None:
        if request_id is None or request_id not in self._open:
            return None
        request, scope = self._open[request_id]
        scope.cancel()
        return request

    async def _serve(self, message: Outgoing, scope: trio.CancelScope) -> None:
        if answer := await self._answer(message, scope):
            await self._stdio.write_line(answer)

    async def _serve_batch(self, batch: list[tuple[Outgoing, trio.CancelScope]]) -> None:
        """Each member goes on its own, the way that every other message does."""
        answers: dict[int, bytes] = {}

        async def collect(place: int) -> None:
            if answer := await self._answer(*batch[place]):
                answers[place] = answer

        async with trio.open_nursery() as members:
            for place in range(len(batch)):
                members.start_soon(collect, place)
        if answers:
            in_order = (answers[place] for place in sorted(answers))
            await self._stdio.write_line(b"[%s]" % b",".join(in_order))

    async def _answer(self, message: Outgoing, scope: trio.CancelScope) -> bytes | None:
        try:
            with scope:
                return await self._forward(message)
        except Exception as error:
            failure = error if isinstance(error, Failure) else _internal(error)
            log.warning("%s", failure)
            return None if message.request_id is None else _failure_answer(message, failure)
        finally:
            # After a cancellation, a later request may have taken the id.
            if (id := message.request_id) is not None and self._open.get(id) == (message, scope):
                del self._open[id]
        return None

    async def _forward(self, message: Outgoing) -> bytes | None:
        if message.request_id is None:
            await self._session.notify(message)
            return None
        if message.method == LISTEN:
            return (await listen_modern(self._session, message, self._stdio.deliver)).raw
        async with self._slots:
            answer = await self._session.request(message, self._stdio.deliver)
        return answer.raw


def _internal(error: Exception) -> Failure:
    """A fault in one request must not end the others."""
    return Failure(Reason.INTERNAL_ERROR, f"mtlsgw connect failed: {error!r:.200}", INTERNAL_ERROR)


def _failure_answer(request: Outgoing, failure: Failure) -> bytes:
    if request.method == "tools/call" and failure.reason == Reason.OUTCOME_UNKNOWN:
        # As a result the model reads it, and knows not to repeat the call blindly.
        result = Refused(Reason.OUTCOME_UNKNOWN, failure.message).as_tool_result()
        kind = {"resultType": "complete"} if request.modern_version else {}
        return encode(id=request.request_id, result=result | kind)
    return encode(id=request.request_id, error=failure.as_error())
