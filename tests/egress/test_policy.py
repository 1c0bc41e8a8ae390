"""Address classes, host entries and the policy, as pure functions. Nothing here connects."""

from ipaddress import ip_address

import msgspec
import pytest

from mtlsgw.addresses import classify
from mtlsgw.egress.named import named_hosts
from mtlsgw.egress.policy import installer_policy, policy_for
from mtlsgw.settings.backend import Backend, Sandbox
from mtlsgw.settings.hosts import HostRule, parse_host

CLASSES = {
    "public": "1.1.1.1 100.128.0.1 172.32.0.1 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::101:101",
    "this host": "127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::",
    "private": "10.0.0.1 172.31.255.255 192.168.1.1 100.64.0.1 198.18.0.1 240.0.0.1 fd12::1"
    " fec0::1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:c0a8:101:: 2001::1 2001:db8::1",
    "link-local": "169.254.169.254 fe80::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe"
    " 2002:a9fe:a9fe:: fd00:ec2::254 100.100.100.200 168.63.129.16",
    "reserved": "0.0.0.0 0.1.2.3 224.0.0.1 255.255.255.255 :: ff02::1 ::127.0.0.1 ::ffff:0:a00:1",
}
PUBLIC, PRIVATE, METADATA = "1.1.1.1", "10.0.0.5", "169.254.169.254"


@pytest.mark.parametrize("kind", CLASSES)
def test_address_classes(kind):
    addresses = CLASSES[kind].split()
    assert {text: classify(ip_address(text)) for text in addresses} == dict.fromkeys(
        addresses, kind
    )


@pytest.mark.parametrize(
    ("entry", "rule"),
    [
        (" API.Example.com. ", ("api.example.com", None)),
        ("*.example.com:8443", ("*.example.com", 8443)),
        ("*", ("*", None)),
        ("default.", ("default", None)),
        ("bücher.example", ("xn--bcher-kva.example", None)),
        ("10.0.0.0/8:5432", ("10.0.0.0/8", 5432)),
        ("FD00::0:1", ("fd00::1", None)),
        ("[fd00::1]:443", ("fd00::1", 443)),
        ("[::ffff:10.0.0.1]:1", ("10.0.0.1", 1)),
    ],
)
def test_entries(entry, rule):
    assert parse_host(entry) == rule == parse_host(str(HostRule(*rule)))


@pytest.mark.parametrize(
    "entry",
    [
        *("", "https://a.example", "a.example/x", "a*.example", "*.*.example", "a:0", "a:65536"),
        *("a:b", "a b", "127.1", "0x7f000001", "0.0.0.0", "10.0.0.1/8", "fe80::1%eth0", "a..b"),
        "{{cert:name}}.example",
    ],
)
def test_a_bad_entry_is_a_load_error(entry):
    with pytest.raises(ValueError, match=r"is not a host|between 1 and"):
        Sandbox(hosts=(entry,))


def test_hosts_and_an_open_network_exclude_each_other():
    with pytest.raises(ValueError, match="allows every host"):
        Sandbox(hosts=(), network="open")


def backend(*arguments, env=None, **sandbox):
    return msgspec.convert(
        {"command": ["server", *arguments], "env": env or {}, "sandbox": sandbox}, Backend
    )


@pytest.mark.parametrize(
    ("arguments", "env", "hosts"),
    [
        (["postgresql://u:p@db.internal/x"], {}, "db.internal:5432"),
        (["--url=http://localhost:3000/api"], {}, "localhost:3000"),
        (["--host", "db", "--port", "3307", "--image", "node:20"], {}, "db:3307"),
        (["10.0.0.5:9092,b.internal:9093"], {}, "10.0.0.5:9092 b.internal:9093"),
        (["s3://bucket/x", "file:///x", "sqlite:///a.db", "server.py", "pkg@1.2"], {}, ""),
        ([], {"U": "mongodb://a:1,[fd00::1]:2,c/x"}, "a:1 [fd00::1]:2 c:27017"),
        ([], {"U": "mongodb+srv://c.x.example/"}, "c.x.example:27017 *.x.example:27017"),
        ([], {"U": "jdbc:sqlserver://db:14330;user=x"}, "db:14330"),
        ([], {"PGHOST": "db", "REDIS_HOST": "r", "REDIS_PORT": "7000"}, "db:5432 r:7000"),
        ([], {"GITLAB_HOST": "git.internal", "HOST": "localhost", "PORT": "80"}, "git.internal"),
        ([], {"A": "host=a port=6432 user=x", "B": "Server=tcp:b,1434;x=y"}, "a:6432 b:1434"),
        ([], {"DSN": "u:p@tcp(db:3306)/x"}, "db:3306"),
        (["git@git.internal:a/b.git", "git@2.0"], {}, "git.internal:22"),
        ([], {"J": '{"url": "https://a.internal"}'}, "a.internal:443"),
        ([], {"U": "{{secret:url}}"}, "vault.internal:8200"),
        # Named, but not as a place to go.
        (["--blocked-origins", "http://localhost:9090", "--listen=127.0.0.1:80"], {}, ""),
        ([], {"NO_PROXY": "a.internal:80", "OAUTH_REDIRECT_URI": "http://localhost:3000"}, ""),
        (["http://0.0.0.0:8000", "https://*.example.com"], {"A_HOST": "*", "B_HOST": "::/0"}, ""),
        # A caller's values never count, and do not hide what the operator wrote.
        (["https://{{cert:team}}.internal", "http://a.internal{{token:x}}"], {}, ""),
        ([], {"U": "{{user-secret:url}}", "V": "http://db:{{cert:port}}"}, ""),
        ([], {"DB_HOST": "db", "DB_PORT": "{{cert:port}}"}, ""),
        ([], {"U": "postgres://{{cert:name}}:{{user-secret:p}}@db/{{cert:name}}"}, "db:5432"),
    ],
)
def test_named_hosts(arguments, env, hosts):
    found = named_hosts(backend(*arguments, env=env), {"url": "https://vault.internal:8200\r\n"})
    assert list(map(str, found)) == hosts.split()


def allows(policy, name, address, port):
    return policy.allows(name, ip_address(address), classify(ip_address(address)), port)


def test_the_default_is_the_public_web_and_what_is_named():
    policy = policy_for(backend("postgres://db.internal"), {})
    assert allows(policy, "a.example", PUBLIC, 443) and allows(policy, None, PUBLIC, 80)
    assert allows(policy, "db.internal", PRIVATE, 5432)
    assert not allows(policy, "a.example", PUBLIC, 5432)
    assert not allows(policy, "db.internal", PRIVATE, 443)
    assert not allows(policy, "db.internal", METADATA, 5432)
    for kind in CLASSES.keys() - {"public"}:
        for address in CLASSES[kind].split():
            assert not allows(policy, "a.example", address, 443), address


def test_hosts_allow_only_those():
    hosts = ["api.example", "*.wild.example", "10.1.0.0/16:8080"]
    policy = policy_for(backend("https://named.example", hosts=hosts), {})
    names = ["api.example", "a.b.wild.example", "wild.example", "xwild.example", "named.example"]
    assert list(filter(policy.resolves, names)) == names[:2]
    assert allows(policy, "a.wild.example", PUBLIC, 443) and allows(policy, None, "10.1.2.3", 8080)
    assert not allows(policy, "a.wild.example", PRIVATE, 443)
    assert not allows(policy, None, PUBLIC, 443)
    assert policy_for(backend("https://named.example", hosts=[]), {}).rules == ()
    assert policy_for(backend(network="open"), {}) is None


def test_default_as_an_entry_adds_to_the_default():
    plain = policy_for(backend("redis://r"), {})
    more = policy_for(backend("redis://r", hosts=["default", "db:1"]), {})
    assert set(more.rules) == {*plain.rules, ("db", 1)}


def test_a_host_that_is_named_default_is_never_proposed_as_the_default():
    policy = policy_for(backend(hosts=[str(HostRule("default"))]), {})
    assert policy.resolves("default") and not policy.resolves("a.example")


def test_a_link_local_address_must_itself_be_written():
    assert not allows(policy_for(backend(hosts=["0.0.0.0/0"]), {}), None, METADATA, 80)
    assert allows(policy_for(backend(hosts=[METADATA]), {}), None, METADATA, 80)


def test_connect_opens_its_ports_anywhere_but_does_not_widen_the_web():
    policy = policy_for(backend("redis://r", connect=[443, 5432]), {})
    assert policy.ports() == (443, 5432)
    assert allows(policy, "db", PRIVATE, 5432) and allows(policy, None, "127.0.0.1", 5432)
    assert not allows(policy, "db", PRIVATE, 443) and not allows(policy, None, METADATA, 5432)
    assert policy_for(backend(connect=[]), {}).rules == ()
    assert policy_for(backend(connect=[5432], hosts=["db"]), {}).rules == (("db", 5432),)


def test_an_installer_reaches_private_servers_but_this_host_only_for_its_registry():
    policy = installer_policy([HostRule("localhost", 4873)])
    assert allows(policy, "mirror", PRIVATE, 443) and allows(policy, "localhost", "::1", 4873)
    assert not allows(policy, None, "127.0.0.1", 80) and not allows(policy, None, METADATA, 80)
