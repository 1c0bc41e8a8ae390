"""What goes wrong during a soak. Each fault takes the run, and ends by itself."""

import asyncio
import random
import socket
import struct
from contextlib import asynccontextmanager, suppress

import psutil

from benchmarks.load import DATA, END_HEADERS, END_STREAM, HEADERS, RST_STREAM
from tests.endurance.soak.callers import DROPPED, Caller
from tests.endurance.soak.effects import make_effect
from tests.endurance.soak.harness import CALL_SECONDS, SHARED
from tests.endurance.soak.ledger import Check
from tests.support.gateway import MODERN, Client, eventually

CANCEL = struct.pack(">I", 8)

# Backends


async def _some_children(run, shared):
    children = await asyncio.to_thread(run.site.children, shared)
    return random.sample(children, min(len(children), 1 if shared else 2))


async def kill_children(run):
    for child in await _some_children(run, False) + await _some_children(run, True):
        with suppress(psutil.NoSuchProcess):
            child.kill()


async def crash_in_mid_reply(run):
    async with _extra_caller(run) as caller:
        await caller.call("die")


async def hang_children_for_good(run):
    for child in await _some_children(run, shared=False):
        with suppress(psutil.NoSuchProcess):
            child.suspend()


async def hang_a_shared_child(run):
    """It wakes after its calls have run out of time, and answers them late."""
    for child in await _some_children(run, shared=True):
        with suppress(psutil.NoSuchProcess):
            child.suspend()
            await asyncio.sleep(CALL_SECONDS + 0.3)
            child.resume()


# Files


async def revoke_a_busy_caller(run):
    """Then an older or a broken CRL is put in place, which must not bring the caller back."""
    site = run.site
    async with run.crl_lock:
        person = await asyncio.to_thread(site.person, f"leaver-{len(run.ledger)}")
        async with _extra_caller(run, person, http2=True) as caller:
            busy = asyncio.create_task(caller.keep_calling(lambda: not person.revoked))
            await asyncio.to_thread(site.ca.revoke, person.name)
            person.revoking = True
            site.place_crl(site.newest_crl())
            person.revoked = True
            await caller.call("echo")
            site.place_crl(random.choice([site.first_crl, site.newest_crl()[:200]]))
            await asyncio.gather(busy, *(caller.call("echo") for _ in range(20)))


async def block_a_busy_caller(run):
    """One of its calls waits for approval, which comes only after the block."""
    site = run.site
    async with run.crl_lock:  # For the CA's folder.
        person = await asyncio.to_thread(site.person, f"blocked-{len(run.ledger)}")
    site.left_waiting.add(person.name)
    run.ledger.after_block.add(n := run.ledger.number(person.name))
    with Client(site.url, site.boss, MODERN, {}, False).http as boss:

        def its_requests():
            listed = boss.get("/api/v1/approvals").json()
            return [each["id"] for each in listed if each["identity"] == person.name]

        def block_and_approve():
            waiting = eventually(its_requests)
            person.revoking = True
            boss.post("/api/v1/block", json={"name": person.name}).raise_for_status()
            person.blocked = True
            for id in waiting:
                boss.post("/api/v1/approvals/decide", json={"id": id, "approve": True})

        async with _extra_caller(run, person, http2=True) as caller:
            held = asyncio.create_task(make_effect(run, person, "held", n, hang_ups=0))
            busy = asyncio.create_task(caller.keep_calling(lambda: not person.blocked))
            await asyncio.to_thread(block_and_approve)
            await asyncio.gather(held, busy, *(caller.call("echo") for _ in range(20)))


async def swap_the_configuration(run):
    site = run.site
    async with run.config_lock:
        site.generation += 1
        site.gate_closed = not site.gate_closed
        renewed = random.choices([*SHARED, "own-modern", "own-legacy"], [10, 10, 1, 1])
        if not await asyncio.to_thread(site.reload, backends=site.backends(renewed)):
            run.ledger.fail(Check.CRASHED, "a good configuration was refused")
        site.generation += 1


async def break_the_configuration(run):
    async with run.config_lock:
        run.site.config.write_text("backends: [")
        await asyncio.to_thread(run.site.reload)
        run.site.configure(**run.site.settings)


# Clients. They borrow real identities, so that whatever they leak counts against those.


@asynccontextmanager
async def _extra_caller(run, person=None, http2=None):
    http2 = random.random() < 0.5 if http2 is None else http2
    caller = Caller(run, person or random.choice(run.people), http2, random.random() < 0.5)
    await caller.connect()
    try:
        with suppress(*DROPPED):
            yield caller
    finally:
        caller.vanish()


def _unheeded(caller, act, whole=True, reset=False):
    """The bytes of a call whose reply will not be read."""
    _, _, (headers, body) = caller.compose(act)
    caller.ledger.outcomes["abandoned"] += 1
    headers, http = (*headers, ("content-length", str(len(body)))), caller.http
    body = body if whole else body[:-5]
    if not caller.http2:
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        return f"POST /mcp HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n".encode() + body
    http.task.cancel()
    stream = next(http.stream_ids)
    frames = http.frame(HEADERS, END_HEADERS, stream, http.encode(headers))
    frames += http.frame(DATA, END_STREAM if whole else 0, stream, body)
    return frames + (http.frame(RST_STREAM, 0, stream, CANCEL) if reset else b"")


async def vanish_in_mid_call(run):
    async def one():
        async with _extra_caller(run) as caller:
            if random.random() < 0.5:  # A TCP reset, rather than an orderly close.
                linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                caller.writer.get_extra_info("socket").setsockopt(*linger)
            caller.writer.write(b"".join(_unheeded(caller, "late") for _ in range(5)))
            await asyncio.sleep(random.uniform(0, 0.05))

    await asyncio.gather(*(one() for _ in range(8)))


async def stall(run):
    """In the handshake, and in the body of a request."""
    _, silent = await asyncio.open_connection("127.0.0.1", run.site.port)
    silent.write(b"\x16\x03\x01")
    async with _extra_caller(run) as caller:
        run.ledger.must_not_run.add(len(run.ledger))
        caller.writer.write(_unheeded(caller, "echo", whole=False))
        await run.round_over.wait()
    silent.transport.abort()


async def stop_reading(run):
    async with _extra_caller(run) as caller:
        caller.writer.transport.pause_reading()
        caller.writer.write(b"".join(_unheeded(caller, "large") for _ in range(12)))
        await run.round_over.wait()


async def reset_streams(run):
    """At once, and then once the calls are with their backends."""
    async with _extra_caller(run, http2=True) as caller:
        http = caller.http
        caller.writer.write(b"".join(_unheeded(caller, "late", reset=True) for _ in range(40)))
        first = next(http.stream_ids) + 2
        caller.writer.write(b"".join(_unheeded(caller, "late") for _ in range(40)))
        await asyncio.sleep(0.02)
        streams = range(first, first + 80, 2)
        caller.writer.write(b"".join(http.frame(RST_STREAM, 0, s, CANCEL) for s in streams))
        await asyncio.sleep(0.5)


async def leave_a_notification_stream(run):
    async with _extra_caller(run, http2=False) as caller:
        if caller.modern:
            wanted = {"notifications": {"toolsListChanged": True}}
            listening = caller.client.request("subscriptions/listen", wanted)
            await asyncio.wait_for(listening, 0.5)
        else:
            lines = "".join(f"{name}: {value}\r\n" for name, value in caller.client.headers)
            caller.writer.write(f"GET /mcp HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n".encode())
            await asyncio.sleep(0.5)


FAULTS = [
    hang_children_for_good,
    stall,
    stop_reading,
    kill_children,
    swap_the_configuration,
    vanish_in_mid_call,
    revoke_a_busy_caller,
    block_a_busy_caller,
    reset_streams,
    crash_in_mid_reply,
    break_the_configuration,
    leave_a_notification_stream,
    hang_a_shared_child,
]
