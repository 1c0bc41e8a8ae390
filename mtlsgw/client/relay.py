"""`mtlsgw connect`: a stdio MCP server that relays every message to the gateway.

Each call runs in its own task, so a slow one delays no other. A request that fails gets an
error as its answer, and the process keeps running.
"""

import codecs
import logging
import os
import select
import sys
from collections.abc import Callable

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

READ_BUFFER_BYTES = 1 << 16
ONE_LINE = bytes.maketrans(b"\r\n", b"  ")  # In JSON they can only be white space.
RETRY_SECONDS = 5  # Long enough for a load balancer to switch to another gateway.
MAX_IN_FLIGHT = 200  # Safely under a gateway's default limit. Further requests wait here.
WATCH_SECONDS = 0.05
LISTEN = "subscriptions/listen"

log = logging.getLogger(__name__)


async def relay_stdio(target: Target) -> None:
    """Relay until standard input ends, or standard output is closed."""
    async with open_pool(target, RETRY_SECONDS) as pool:
        session, renewer = ClientSession(pool), Renewer(pool)
        async with trio.open_nursery() as background:
            stdio = Stdio(on_closed=background.cancel_scope.cancel)
            background.start_soon(renewer.run)
            background.start_soon(listen_legacy, session.legacy, stdio.deliver)
            await Relay(session, stdio, background).run()
            background.cancel_scope.cancel()
        await session.legacy.close()
        await renewer.finish()


class Stdio:
    """Lines on standard input and output. It blocks in threads, which also works on Windows.

    `on_closed` is called if the output can no longer be written.
    """

    def __init__(self, on_closed: Callable[[], None]) -> None:
        # Both stay open until the process exits, since an abandoned thread may still be reading.
        self._input = os.fdopen(os.dup(0), "rb", READ_BUFFER_BYTES, closefd=False)
        self._output = os.fdopen(os.dup(1), "wb", closefd=False)
        sys.stdout = sys.stderr  # A stray print would break the protocol.
        self._writing = trio.StrictFIFOLock()
        self._on_closed = on_closed

    async def read_line(self) -> bytes:
        """The next line, or empty at the end of the input."""
        try:
            return await trio.to_thread.run_sync(self._input.readline, abandon_on_cancel=True)
        except OSError:
            return b""

    async def write_line(self, message: bytes) -> None:
        """Write one line. A write that has begun is not cancelled, so lines stay whole."""
        async with self._writing:
            try:
                await trio.to_thread.run_sync(self._write, message)
            except OSError:
                self._on_closed()

    async def deliver(self, message: Incoming) -> None:
        await self.write_line(message.raw)

    async def watch_output(self) -> None:
        """Call `on_closed` once nobody reads the output. On Windows, only a write shows that.

        An MCP client that has quit must not leave a call behind that an approval could still run.
        """
        if sys.platform != "win32":
            poller = select.poll()
            poller.register(self._output, select.POLLERR | select.POLLHUP)
            while not any(events & ~select.POLLNVAL for _, events in poller.poll(0)):
                await trio.sleep(WATCH_SECONDS)
            self._on_closed()

    def _write(self, message: bytes) -> None:
        self._output.write(message.translate(ONE_LINE) + b"\n")
        self._output.flush()


class Relay:
    """Reads the MCP client's messages, forwards them, and writes the answers."""

    def __init__(self, session: ClientSession, stdio: Stdio, background: trio.Nursery) -> None:
        self._session = session
        self._stdio = stdio
        self._background = background
        self._open: dict[RequestId, tuple[Outgoing, trio.CancelScope]] = {}
        self._slots = trio.Semaphore(MAX_IN_FLIGHT)

    async def run(self) -> None:
        """Run until the input has ended and every request has been answered."""
        async with trio.open_nursery() as tasks:
            while line := await self._stdio.read_line():
                if line := line.removeprefix(codecs.BOM_UTF8).strip():
                    await self._dispatch(line, tasks)
            self._background.start_soon(self._stdio.watch_output)

    async def _dispatch(self, line: bytes, tasks: trio.Nursery) -> None:
        try:
            message = parse_line(line)
        except Refused as refusal:
            await self._stdio.write_line(encode(id=None, error=refusal.as_error()))
            return
        if isinstance(message, list):
            tasks.start_soon(self._serve_batch, [(each, self._register(each)) for each in message])
        elif message.method in ("initialize", "notifications/initialized"):
            await self._serve(message, self._register(message))  # No later message may go first.
        else:
            # A listen never ends, so `run` must not wait for it.
            owner = self._background if message.method == LISTEN else tasks
            owner.start_soon(self._serve, message, self._register(message))

    def _register(self, message: Outgoing) -> trio.CancelScope:
        """Return a cancel scope for the message, and apply the message if it is a cancellation.

        This runs in the order of the input, so a cancellation always finds its request.
        """
        scope = trio.CancelScope()
        if message.request_id is not None:
            self._open[message.request_id] = message, scope
        elif message.method == "notifications/cancelled":
            request = self._cancel(as_id(message.param("requestId")))
            if request is None or request.modern_version:
                # Do not forward it. Closing its stream is enough to cancel a modern request.
                scope.cancel()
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
        """Forward each member separately, and write their answers as one batch."""
        answers: dict[int, bytes] = {}

        async def collect(index: int) -> None:
            if answer := await self._answer(*batch[index]):
                answers[index] = answer

        async with trio.open_nursery() as members:
            for index in range(len(batch)):
                members.start_soon(collect, index)
        if answers:
            in_order = (answers[index] for index in sorted(answers))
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
    """Turn a bug into a failure of one request, so that it does not end the others."""
    return Failure(Reason.INTERNAL_ERROR, f"mtlsgw connect failed: {error!r:.200}", INTERNAL_ERROR)


def _failure_answer(request: Outgoing, failure: Failure) -> bytes:
    if request.method == "tools/call" and failure.reason == Reason.OUTCOME_UNKNOWN:
        # Send a tool result, which the model reads, so that it does not blindly repeat the call.
        result = Refused(Reason.OUTCOME_UNKNOWN, failure.message).as_tool_result()
        kind = {"resultType": "complete"} if request.modern_version else {}
        return encode(id=request.request_id, result=result | kind)
    return encode(id=request.request_id, error=failure.as_error())
