"""Real children and the real relay, in the world of world.py. test_enclosed.py runs this file."""

import base64
import os
import shutil
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import trio
import yaml

from mtlsgw.egress import dns, names, relay
from mtlsgw.sandbox import launch
from tests.egress.world import (
    METADATA,
    OWN_PUBLIC,
    PRIVATE,
    PRIVATE_6,
    PROXY_PORT,
    PUBLIC,
    PUBLIC_6,
    World,
)
from tests.sandbox.conftest import site  # noqa: F401
from tests.sandbox.site import PROBE, put
from tests.support.gateway import eventually

UNKNOWN, REFUSED = "unknown", "refused"
GET = """
try:
    with socket.create_connection(({!r}, {}), 20) as s:
        s.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        result = s.makefile().read().split()[-1]
except socket.gaierror:
    result = "unknown"
except ConnectionError:
    result = "refused"
"""
FETCH = "import urllib.request as u; result = u.urlopen({!r}).read().decode()"


@pytest.fixture(scope="session")
def whole_world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture(autouse=True)
def world(whole_world, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for seen in (whole_world.reached, whole_world.asked, whole_world.proxied):
        seen.clear()
    return whole_world


@pytest.fixture
def child(site):  # noqa: F811
    @asynccontextmanager
    async def start(*arguments, env=None, **sandbox):
        site.configure(command=[*PROBE, *arguments], env=env or {}, sandbox=sandbox)
        async with site.probe() as run:
            yield Child(site, run)

    return start


class Child:
    def __init__(self, at, run):
        self.site, self.run = at, run

    async def get(self, host, port=443):
        """The address at which the server was reached, or else UNKNOWN or REFUSED."""
        return await self.run(GET.format(host, port))

    async def gets(self, table):
        assert {target: await self.get(*target) for target in table} == table

    async def denials(self):
        for network in self.site.launcher.networks.values():
            await network.refused_since(0)
        found = self.site.launcher.denials.recent("b", self.site.config.settings.backends["b"])
        return {each["target"]: each["allow"] or each["why"] for each in found}


def relays():
    return [each for each in psutil.Process().children() if "relay" in each.cmdline()[-1]]


async def test_by_default_a_child_reaches_the_public_web(child):
    async with child() as it:
        await it.gets(
            {
                ("web.example", 80): PUBLIC,
                ("WEB.example.", 443): PUBLIC,
                ("six.example", 443): PUBLIC_6,
                ("mixed.example", 443): PUBLIC,
                (PUBLIC, 443): PUBLIC,
                (PUBLIC_6, 443): PUBLIC_6,
                ("missing.example", 443): UNKNOWN,
            }
        )
        assert await it.denials() == {}


async def test_by_default_nothing_else_is_reached_however_it_is_named(child, world):
    hosts = ["db.internal", "pinned.internal", "localhost", "db"]
    hosts += [f"{n}.example" for n in ("inner6", "loop", "zero", "mapped", "own", "metadata")]
    addresses = [
        PRIVATE,
        PRIVATE_6,
        METADATA,
        OWN_PUBLIC,
        "2600::1",
        "127.0.0.1",
        "127.0.0.2",
        "::1",
    ]
    addresses += ["0.0.0.0", f"::ffff:{PRIVATE}", "2130706433"]
    async with child() as it:
        await it.gets({(host, port): REFUSED for host in hosts + addresses for port in (80, 9090)})
        assert await it.get("web.example", 9090) == REFUSED
    assert world.reached == []


async def test_a_redirect_leads_no_further(child, world):
    async with child() as it:
        assert await it.run(FETCH.format("http://web.example/to/six.example")) == PUBLIC_6
        code = (
            f"try: {FETCH.format(f'http://web.example/to/{METADATA}')}\nexcept OSError: result = 0"
        )
        assert await it.run(code) == 0
    assert METADATA not in dict(world.reached)


async def test_no_udp_leaves(child, world):
    send = f"s = socket.socket(type=2); s.connect(({PUBLIC!r}, 443)); s.send(b'x'); s.recv(1)"
    async with child() as it:
        assert await it.run(send) == "ECONNREFUSED"


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
async def test_it_holds_for_node(child):
    script = "for (const h of ['web.example', 'db.internal']) await fetch(`http://${h}`)"
    script += ".then(r => r.text(), e => 'failed').then(console.log)"
    command = [shutil.which("node"), "--input-type=module", "-e", script]
    async with child(read=[os.path.dirname(os.path.dirname(command[0]))]) as it:
        output = await it.run(f"result = subprocess.check_output({command}, text=True)")
    assert output.split() == [PUBLIC, "failed"]


async def test_what_the_operator_wrote_is_reached_and_what_a_caller_supplies_is_not(child):
    env = {"DB": "postgres://db.internal/x", "PGHOST": "db", "U": "http://{{cert:name}}:9090"}
    async with child("http://localhost:9090", f"--to=[{PRIVATE_6}]:80", env=env) as it:
        await it.gets(
            {
                ("db.internal", 5432): PRIVATE,
                ("db", 5432): PRIVATE,
                ("127.0.0.1", 9090): "127.0.0.1",
                ("::1", 9090): "::1",
                (PRIVATE_6, 80): PRIVATE_6,
                ("db.internal", 9090): REFUSED,
                ("localhost", 5432): REFUSED,
                ("inner.wild.example", 5432): REFUSED,
            }
        )
        assert "alice" not in {rule.host for rule in (await it.site.plan()).network.policy.rules}


async def test_hosts_allow_only_those_and_other_names_are_not_even_asked(child, world):
    hosts = ["*.wild.example", "db.internal:5432", "pinned.internal:80", "metadata.example"]
    async with child("https://web.example", hosts=hosts) as it:
        await it.gets(
            {
                (PUBLIC, 443): REFUSED,
                ("a.wild.example", 443): PUBLIC,
                ("inner.wild.example", 443): REFUSED,
                ("db.internal", 5432): PRIVATE,
                ("db.internal", 443): REFUSED,
                ("pinned.internal", 80): PRIVATE,
                ("metadata.example", 80): REFUSED,
                ("web.example", 443): UNKNOWN,
            }
        )
    assert not any(name.startswith("web.example") for name in world.asked)


async def test_no_hosts_allow_nothing_and_an_open_network_everything(child, world):
    async with child(hosts=[]) as it:
        await it.gets({("web.example", 443): UNKNOWN, (PUBLIC, 443): REFUSED})
    assert world.asked == world.reached == []
    async with child(network="open") as it:
        await it.gets({("db.internal", 9090): PRIVATE, ("127.0.0.1", 80): "127.0.0.1"})


async def test_connect_keeps_working(child):
    async with child(connect=[443, 5432]) as it:
        await it.gets(
            {
                ("web.example", 443): PUBLIC,
                ("db.internal", 5432): PRIVATE,
                ("127.0.0.1", 5432): "127.0.0.1",
                ("web.example", 80): REFUSED,
                (METADATA, 5432): REFUSED,
            }
        )


async def test_other_records_are_passed_on_only_for_allowed_names(child, world):
    code = """
labels = b"".join(bytes([len(each)]) + each for each in {!r}.split(b"."))
s = socket.socket(type=socket.SOCK_DGRAM); s.connect(("11.9.9.9", 53))
for junk in (b"", b"x" * 600, bytes(12) + b"\\xc0\\x0c"): s.send(junk)
s.send(b"id\\1\\0\\0\\1" + bytes(6) + labels + b"\\0\\0\\x10\\0\\1")
result = s.recv(512).endswith(b"text")
"""
    async with child(hosts=["web.example"]) as it:
        assert await it.run(code.format(b"_x._tcp.web.example")) is True
        assert await it.run(code.format(b"secret.other.example")) is False
    assert world.asked == ["_x._tcp.web.example"]


async def test_a_child_has_a_loopback_of_its_own(child, world):
    code = """
for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
    with socket.create_server((host, 9090), family=family) as server:
        socket.create_connection((host, 9090)).send(b"x")
        assert server.accept()[0].recv(1) == b"x"
"""
    async with child() as it:
        assert await it.run(code) == "ok"
        assert not relays()
        assert await it.get("localhost", 9222) == REFUSED  # Nothing of the host's listens there.
        assert await it.denials() == {}
    assert world.reached == []


@pytest.mark.parametrize("hosts", [None, ["six.example"]])
async def test_each_denial_has_the_line_that_allows_it(child, hosts):
    targets = [("localhost", 9090), ("db.internal", 443), (PRIVATE_6, 5432), (METADATA, 80)]
    for target in targets:
        async with child(hosts=hosts) as it:
            assert await it.get(*target) in (REFUSED, UNKNOWN)
            line = next(iter((await it.denials()).values()))
        async with child(**yaml.safe_load(line)) as it:
            assert await it.get(*target) not in (REFUSED, UNKNOWN), line
            assert await it.get("six.example") == PUBLIC_6


async def test_the_line_also_works_where_no_port_was_allowed(child):
    async with child(connect=[]) as it:
        assert await it.get("web.example") == UNKNOWN
        (line,) = (await it.denials()).values()
    async with child(connect=[], **yaml.safe_load(line)) as it:
        assert await it.get("web.example") == PUBLIC


async def test_it_works_where_ipv6_is_turned_off(child, tmp_path, monkeypatch):
    turn_off = "os.system('echo 1 >/proc/sys/net/ipv6/conf/lo/disable_ipv6')"
    changed = f"import os; {turn_off}\n{Path(launch.INSIDE).read_text()}"
    script = put(tmp_path / "inside.py", changed)
    monkeypatch.setattr(launch, "INSIDE", str(script))
    async with child() as it:
        assert await it.run("socket.socket(socket.AF_INET6).bind(('::1', 0))") == "EADDRNOTAVAIL"
        await it.gets({("web.example", 443): PUBLIC, ("db.internal", 5432): REFUSED})
        assert list(await it.denials()) == ["db.internal:5432"]


async def test_bytes_arrive_whole_both_ways_and_a_reset_stays_a_reset(child):
    code = """
import random, threading
data, s = random.Random(1).randbytes(20_000_000), socket.create_connection(("web.example", 443))
threading.Thread(target=lambda: (s.sendall(data), s.shutdown(socket.SHUT_WR))).start()
result = s.makefile("rb").read() == data
"""
    async with child() as it:
        assert await it.run(code) is True
        cut = "s = socket.create_connection(('web.example', 443)); s.send(b'reset'); s.recv(1)"
        assert await it.run(cut) == "ECONNRESET"


async def test_a_child_has_a_bound_on_connections_and_takes_none_of_the_gateways(child):
    code = f"""
sys.held, result = [], 0
for _ in range({relay.MOST_CONNECTIONS + 20}):
    try:
        s = socket.create_connection(({PUBLIC!r}, 443)); s.send(b"x")
        result += len(s.recv(1)); sys.held.append(s)
    except ConnectionError: pass
"""
    async with child() as greedy, child() as other:
        assert await greedy.run(code) == relay.MOST_CONNECTIONS
        assert "too many" in (await greedy.denials())[f"{PUBLIC}:443"]
        assert await other.get("web.example") == PUBLIC
        (process,) = relays()
        await greedy.run("sys.held.clear()")
        await trio.to_thread.run_sync(eventually, lambda: process.num_fds() < 40)
    assert not relays()


async def test_a_relay_that_dies_is_replaced(child):
    async with child() as it:
        assert await it.get(PUBLIC) == PUBLIC
        (process,) = relays()
        process.kill()
        await trio.to_thread.run_sync(eventually, lambda: not psutil.pid_exists(process.pid))
        await it.gets({("web.example", 443): PUBLIC, (PRIVATE, 443): REFUSED})


async def test_a_relay_that_dies_leaves_no_clean_end_and_no_address_for_another_host(child):
    hold = "sys.old = socket.gethostbyname('six.example')\n"
    hold += "sys.s = socket.create_connection((sys.old, 443)); sys.s.send(b'x'); sys.s.recv(1)"
    async with child() as it:
        assert await it.run(hold) == "ok"
        relays()[0].kill()
        assert await it.run("sys.s.recv(1)") == "ECONNRESET"
        assert await it.get("other6.example") == PUBLIC_6
        assert await it.get(await it.run("result = sys.old")) == REFUSED
        assert list((await it.denials()).values()) == [names.FORGOTTEN]


async def test_a_childs_own_check_of_addresses_sees_their_class(child, monkeypatch):
    """mcp-server-fetch, for one, refuses a name whose address is not public."""
    monkeypatch.setenv("HTTPS_PROXY", f"http://{PRIVATE}:{PROXY_PORT}")
    public = ["web.example", "six.example", "only.the.proxy.knows"]
    async with child("https://inner6.example") as it:
        for name in (*public, "inner6.example", "db.internal", "mixed.example", "intranet"):
            given = await it.run(f"result = socket.gethostbyname({name!r})")
            assert ip_address(given).is_global == (name in public), name


async def test_thousands_of_hosts_can_be_listed(child):
    hosts = [f"host-{number}.partners.example" for number in range(5000)]
    async with child(hosts=[*hosts, "web.example"]) as it:
        assert await it.get("web.example") == PUBLIC


async def test_the_line_for_a_name_has_the_port_that_the_settings_give_it(child):
    env = {"A": "postgres://db.internal/x", "B": "postgres://db/x"}
    for name in ("db.internal", "db"):
        async with child(env=env, hosts=[]) as it:
            assert await it.get(name, 5432) == UNKNOWN
            line = (await it.denials())[name]
        async with child(env=env, **yaml.safe_load(line)) as it:
            await it.gets({(name, 5432): PRIVATE, (name, 443): REFUSED})


async def test_a_name_that_is_tried_with_search_domains_first_is_one_denial(child):
    settings = Path("/etc/resolv.conf")
    usual = settings.read_text()
    settings.write_text(f"nameserver {PRIVATE}\nsearch a.svc.k8s svc.k8s k8s\noptions ndots:5\n")
    try:
        async with child(hosts=["six.example"]) as it:
            await it.gets({("web.example", 443): UNKNOWN, ("six.example", 443): PUBLIC_6})
            assert list(await it.denials()) == ["web.example"]
    finally:
        settings.write_text(usual)


async def test_a_name_under_a_search_domain_is_a_denial_if_it_is_asked_as_such(child):
    async with child(hosts=["db:5432"]) as it:
        await it.gets({("db", 5432): PRIVATE, ("other", 5432): UNKNOWN})
        assert list(await it.denials()) == ["other"]
        assert await it.get("db.corp.example", 5432) == UNKNOWN
        log, backend = it.site.launcher.denials, it.site.config.settings.backends["b"]
        await trio.to_thread.run_sync(eventually, lambda: len(log.recent("b", backend)) == 2)
        assert list(await it.denials()) == ["db.corp.example", "other"]


async def test_an_allowed_host_that_is_down_is_logged_and_is_no_denial(child, caplog, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{PRIVATE}:{PROXY_PORT}")
    async with child("postgres://db.internal:1") as it:
        await it.gets({("db.internal", 1): REFUSED, ("down.example", 443): REFUSED})
        assert await it.denials() == {}
        assert [await each.refused_since(0) for each in it.site.launcher.networks.values()] == [[]]
    assert "backend b: cannot reach db.internal:1: Connection refused" in caplog.text
    assert "cannot reach down.example:443: the gateway's proxy answered" in caplog.text


async def test_the_gateways_proxy_is_used_and_its_password_stays_unseen(child, world, monkeypatch):
    for name in ("HTTPS_PROXY", "http_proxy"):
        monkeypatch.setenv(name, f"http://me:p%40ssword@{PRIVATE}:{PROXY_PORT}")
    monkeypatch.setenv("NO_PROXY", "localhost, .wild.example")
    token = base64.b64encode(b"me:p@ssword").decode()
    async with child("postgres://db.internal") as it:
        assert "ssword" not in await it.run("result = str(os.environ)")
        await it.gets(
            {
                ("web.example", 443): "proxy",
                ("only.the.proxy.knows", 443): "proxy",
                (PUBLIC, 443): "proxy",
                ("a.wild.example", 443): PUBLIC,
                ("db.internal", 5432): PRIVATE,
                ("mixed.example", 443): PUBLIC,
                ("metadata.example", 443): REFUSED,
                ("intranet", 443): REFUSED,
                ("only.the.proxy.internal", 443): REFUSED,
                (PRIVATE, PROXY_PORT): REFUSED,
                ("forbidden.example", 443): REFUSED,
            }
        )
        why = (await it.denials())["forbidden.example:443"]
        assert "status 403" in why and "NO_PROXY" in why
    targets = ["web.example", "only.the.proxy.knows", PUBLIC, "forbidden.example"]
    assert [head.split()[1] for head in world.proxied] == [f"{each}:443" for each in targets]
    assert all(f"Proxy-Authorization: Basic {token}\r\n" in head for head in world.proxied)


async def test_plain_http_goes_through_a_proxy_that_makes_no_tunnel(child, world, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://me:password@{PRIVATE}:{PROXY_PORT}")
    ask = """
s = socket.create_connection(("web.example", 80)); s.sendall({!r})
try: result = s.makefile().read()
except ConnectionError: result = "refused"
"""
    rest = b" HTTP/1.1\r\nHost: db.internal\r\nMax-Forwards: 0\r\n\r\n"
    async with child() as it:
        assert await it.run(FETCH.format("http://web.example/a?b")) == "proxy"
        assert "503" in (answer := await it.run(ask.format(b"GET /quote" + rest)))
        assert "Basic" not in answer
        for start in (b"TRACE /", b"GET http://db.internal/", b"CONNECT db.internal:443"):
            assert await it.run(ask.format(start + rest)) == REFUSED
    heads = [head for head in world.proxied if head and not head.startswith("CONNECT web.example")]
    assert [h.split()[1] for h in heads] == ["http://web.example/a?b", "http://web.example/quote"]
    assert not any("db.internal" in head or "forwards" in head.lower() for head in heads)


async def test_a_flood_of_names_takes_few_threads_and_only_the_newest_are_kept(child, monkeypatch):
    flood = """
s = socket.socket(type=socket.SOCK_DGRAM); s.connect(("11.9.9.9", 53))
for n in range(20000): s.send(b"id\\1\\0\\0\\1" + bytes(6) + b"\\6n%05d\\1x\\0\\0\\1\\0\\1" % n)
"""
    async with child() as greedy, child() as other:
        assert await other.get("web.example") == PUBLIC
        assert await greedy.run(flood) == "ok"
        assert await other.get("six.example") == PUBLIC_6
        assert relays()[0].num_threads() < 3 * names.THREADS
        attachment = (await other.site.plan()).network
    monkeypatch.setattr(names, "MOST_LOOKUPS", 1)
    own, given = names.ChildNames(attachment, print), []
    for name in ("six.example", "web.example"):
        answer = await own.answer(dns.DnsQuestion(1, name, dns.A, b""))
        given.append(ip_address(answer[-4:]))
    assert [own.decide(each, 443).host for each in given] == [str(given[0]), "web.example"]
    assert own.decide(given[0], 443).entry is None
