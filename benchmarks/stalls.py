"""How long a bystander waits, and how much memory the gateway takes, under each hostile load.

python -m benchmarks.stalls [--seconds 5] [SCENARIO ...]

Each scenario starts its own gateway on loopback, with default limits unless it says otherwise.
After the table, it says how the load itself was answered. `blocks` needs what `make fleet`
installs. Loads that come from a child's use of the machine are in benchmarks.children.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial

import psutil
import trio

from benchmarks import bystander, harness, load
from mtlsgw.config import load_config
from mtlsgw.identity import blocks as block_records
from mtlsgw.secrets.storage import open_store
from pki.grant import Role

KIB, MIB = 2**10, 2**20
LONGEST = 300  # Seconds that any scenario's load may take.
NESTED = "[" * 50 + "]" * 50
COSTLY = [sys.executable, str(harness.HERE / "costly_backend.py")]
RULES = {
    "rows": {"redact": {"fields": ["ssn"], "patterns": [r"\b\d{16}\b"]}},
    "take": {"audit": ["a"], "redact": {"patterns": ["a[ab]{200}c"]}},
}
notes = []


@contextmanager
def gateway(fillers=0, rules=RULES):
    """The bystander's backend, and the costly one beside it."""

    def add_costly(site):
        costly = {"command": COSTLY, "env": {"TOKEN": "{{secret:token}}"}, "tools": rules}
        site.settings["backends"]["costly"] = costly
        site.configure(**site.settings)

    with harness.gateway(fillers, limits={"rate": "100/s"}, prepare=add_costly) as site:
        yield site


def measure(site, name, work, **options):
    """Run `work(outcomes)` beside the bystander."""
    outcomes, daemon = Counter(), psutil.Process(site.process.pid)
    with bystander.beside(site, name, **options):
        before = sum(daemon.cpu_times()[:2])
        asyncio.run(asyncio.wait_for(work(outcomes), LONGEST))
        cpu = sum(daemon.cpu_times()[:2]) - before
    answers = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    notes.append(f"- {name}: {answers}; {cpu:.2f} s of the daemon's CPU")


async def connect(site, name, count=1, modern=False, h2=True, **granted):
    identity = site.issue(name, **(granted or {"tools": ["*/*"]}))
    return [await bystander.connect(site.url, identity, modern, h2) for _ in range(count)]


def body_of(tool, arguments="{}", key=None):
    meta = f',"_meta":{{"mtlsgw/idempotencyKey":"{key}"}}' if key else ""
    params = f'{{"name":"{tool}","arguments":{arguments}{meta}}}'
    return f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}'.encode()


def nested_arrays(size):
    return f'{{"a":[{",".join([NESTED] * (size // (len(NESTED) + 1)))}]}}'


async def outcome_of(reply):
    try:
        _, body = await reply
    except (OSError, EOFError):
        return "disconnected"
    found = re.search(rb'reason":"(\w+)"', body[:2000])
    return found[1].decode() if found else "served"


async def post(client, body, outcomes):
    headers = client.headers[:2] if body.startswith(b"[") else client.headers  # For a batch.
    outcomes[outcome := await outcome_of(client.http.post(headers, body))] += 1
    return outcome


async def repeat(clients, body, seconds, outcomes):
    """Each client sends the body again as soon as it has an answer."""

    async def lane(client, until):
        while time.perf_counter() < until and await post(client, body, outcomes) != "disconnected":
            pass

    await asyncio.gather(*(lane(client, time.perf_counter() + seconds) for client in clients))


def flood(name, body, connections=4, streams=1, identities=1):
    """A scenario in which one body is sent over and over. `body` makes it."""

    def scenario(seconds):
        async def work(outcomes):
            h2, clients = streams > 1, []
            for number in range(identities):
                clients += await connect(site, f"mallory{number}", connections, h2=h2)
            await repeat(clients * streams, body(), seconds, outcomes)

        with gateway() as site:
            measure(site, name, work)

    return scenario


def uploads(seconds):
    async def work(size, outcomes):
        clients, body = await connect(site, "mallory", 4), body_of("take", nested_arrays(size))
        ends = {client: [] for client in clients}
        for client in clients:
            client.http.frame = partial(_unended, ends[client])
        posts = [asyncio.create_task(post(c, body, outcomes)) for c in clients * 248]
        while sum(map(len, ends.values())) + sum(each.done() for each in posts) < len(posts):
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)  # For all but the end of each to arrive.
        for client in clients:
            client.http.writer.write(b"".join(ends[client]))
        await asyncio.gather(*posts)

    for size in (256, 192):  # The second has just under `limits.values`.
        with gateway() as site:
            name = f"992 HTTP/2 uploads of {size} KiB that finish together"
            measure(site, name, partial(work, size * KIB))


def _unended(ends, kind, flags, stream, payload):
    """A frame that does not end its stream. The one that would is added to `ends`."""
    if kind == load.DATA and flags:
        ends.append(load.Http2.frame(kind, flags, stream, b""))
    return load.Http2.frame(kind, 0 if kind == load.DATA else flags, stream, payload)


def listen(seconds):
    async def work(outcomes):
        streams = []
        for number in range(4):
            [client] = await connect(site, f"mallory{number}", modern=True)
            for _ in range(32):
                params = {"notifications": {}, "padding": "x" * (8 * MIB - 4 * KIB)}
                streams.append(asyncio.create_task(client.request("subscriptions/listen", params)))
                await asyncio.sleep(0.1)
        await asyncio.sleep(seconds)
        outcomes.update("ended" if stream.done() else "open" for stream in streams)
        [other] = await connect(site, "other")
        await post(other, body_of("take", json.dumps({"text": "x" * 7 * MIB})), outcomes)

    with gateway() as site:
        measure(site, "Four identities hold 128 idle streams, padded to 8 MiB", work)


async def leave_waiting(clients, bodies, seconds, outcomes, interval=0.011):
    """Send the bodies within the default rate, and leave them open for a while."""
    posts = []
    for number, body in enumerate(bodies):
        posts.append(asyncio.create_task(post(clients[number % len(clients)], body, outcomes)))
        await asyncio.sleep(interval)
    await asyncio.sleep(seconds)
    outcomes["still waiting"] = sum(not each.done() for each in posts)


def hoard(seconds):
    async def work(outcomes):
        clients = [(await connect(site, f"mallory{number}"))[0] for number in range(4)]
        body = body_of("wait", json.dumps({"text": "x" * (8 * MIB - 4 * KIB)}))
        await leave_waiting(clients, [body] * 128, seconds, outcomes, interval=0.2)

    with gateway() as site:
        measure(site, "Four identities leave 128 calls of 8 MiB open", work)


def repeats(seconds):
    async def work(outcomes):
        bodies = [body_of("wait", key="one")] * 251
        await leave_waiting(await connect(site, "mallory"), bodies, seconds, outcomes)

    with gateway() as site:
        measure(site, "250 repeats wait on one key; keyed calls", work, keyed=True)


def approvals(seconds):
    async def work(count, outcomes):
        clients = [(await connect(site, f"person{n}"))[0] for n in range(count // 20)]
        bodies = [body_of("take", f'{{"a":{n}}}') for n in range(count)]
        waiting = asyncio.create_task(leave_waiting(clients, bodies, seconds + 2, outcomes))
        await asyncio.sleep(0.012 * count + 1)
        daemon = psutil.Process(site.process.pid)
        before = sum(daemon.cpu_times()[:2])
        await asyncio.sleep(seconds)
        busy = (sum(daemon.cpu_times()[:2]) - before) / seconds
        notes.append(f"- While {count} calls wait for approval, the daemon is {busy:.0%} busy")
        await waiting

    for count in (40, 400):
        with gateway(rules={"take": {"approval": "always"}}) as site:
            name = f"{count} calls wait for approval; keyed calls"
            measure(site, name, partial(work, count), keyed=True)


def reload(seconds):
    async def work(selectors, outcomes):
        clients = [(await connect(site, f"person{n}", tools=selectors))[0] for n in range(20)]
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            await asyncio.to_thread(site.reload)
            lists = (outcome_of(client.request("tools/list", {})) for client in clients)
            outcomes.update(await asyncio.gather(*lists))

    for selectors in (["*/*"], [f"echo/tool_{n:03}*" for n in range(250)]):
        with gateway(4997) as site:
            name = (
                f"Reloads at 5,000 tools; 20 identities with {len(selectors)} selectors list them"
            )
            measure(site, name, partial(work, selectors))


def tool_list(seconds):
    async def work(outcomes):
        for number in range(int(seconds)):  # Each one's child lists its tools.
            [client] = await connect(site, f"person{number}")
            await post(client, body_of("echo", '{"text":""}'), outcomes)
            outcomes[await outcome_of(client.request("tools/list", {}))] += 1

    with gateway(45_000) as site:
        measure(site, "Children start that list 45,000 tools", work)


def blocks(seconds):
    from tests.fleet.rig import FLEET, give_secrets
    from tests.store.server import Server

    async def block_many(site):
        with closing(open_store(load_config(site.config))) as store:
            for number in range(1000):
                await block_records.block(store, name=f"leaver{number}", by="benchmark")

    def prepare(site):
        give_secrets(site, postgres.url(postgres.database()))
        trio.run(block_many, site)

    async def work(outcomes):
        admin = site.client("admin", roles=Role.ADMIN).http
        for number in range(int(seconds)):
            block = partial(admin.post, "/api/v1/block", json={"name": f"another{number}"})
            (await asyncio.to_thread(block)).raise_for_status()
            outcomes["blocked"] += 1
            await asyncio.sleep(1)

    with closing(Server()) as postgres, harness.gateway(prepare=prepare, **FLEET) as site:
        measure(site, "A fleet's node: one more block beside 1,000, each second", work)


def _text(size):
    return json.dumps("".join(random.Random(0).choices("ab", k=int(size))))


SCENARIOS = {
    "nested": flood(
        "256 KiB of nested arrays, on 48 connections",
        lambda: body_of("take", nested_arrays(256 * KIB)),
        connections=48,
    ),
    "uploads": uploads,
    "pattern": flood(
        "A slow pattern on 7.9 MiB", lambda: body_of("match", f'{{"text":{_text(7.9 * MIB)}}}'), 1
    ),
    "redact": flood(
        "`redact` on a 62 MiB result", lambda: body_of("rows", f'{{"size":{62 * MIB}}}'), 1
    ),
    "repeats": repeats,
    "approvals": approvals,
    "blocks": blocks,
    "reload": reload,
    "listen": listen,
    # The same kinds of load, in other forms.
    "hoard": hoard,
    "dense": flood(
        "Nested arrays just within `limits.values`, from four identities",
        lambda: body_of("take", nested_arrays(192 * KIB)),
        connections=12,
        identities=4,
    ),
    "densest": flood(
        "8 MiB of nested arrays", lambda: body_of("take", nested_arrays(8 * MIB - KIB))
    ),
    "keys": flood(
        "An object with 99,000 keys",
        lambda: body_of("take", json.dumps({f"k{n * 7919 % 99_000}": 0 for n in range(99_000)})),
    ),
    "string": flood("A string of 7.9 MiB", lambda: body_of("take", f'{{"b":{_text(7.9 * MIB)}}}')),
    "audited": flood(
        "A slow `redact` pattern on audited values",
        lambda: body_of("take", f'{{"a":{_text(30 * KIB)}}}'),
    ),
    "batches": flood(
        "Batches of 256 calls",
        lambda: b"[%b]" % b",".join([body_of("take")] * 256),
        connections=48,
    ),
    "streams": flood(
        "Small calls on 16 connections of 250 streams", partial(body_of, "take"), 16, 250
    ),
    "result": flood("Results of 62 MiB", lambda: body_of("blob", f'{{"size":{62 * MIB}}}'), 1),
    "scrub": flood(
        "4 MiB results full of a secret", lambda: body_of("leak", f'{{"size":{4 * MIB}}}'), 1
    ),
    "tools": tool_list,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"there is no scenario {unknown.pop()}")
    print(bystander.HEADING)
    for chosen in options.scenarios or SCENARIOS:
        SCENARIOS[chosen](options.seconds)
    print("", *notes, sep="\n")
