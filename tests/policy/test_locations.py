"""`under` on a real file system, and `hosts` as pure decisions."""

import unicodedata
from urllib.parse import urlsplit

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw import symlinks
from mtlsgw.policy.calls import check_call
from mtlsgw.policy.locations import Hosts
from mtlsgw.protocol.refusals import Refused
from tests.policy.parts import caller, one_tool, outcome

NFD = unicodedata.normalize("NFD", "café")


@pytest.fixture
def docs(tmp_path):
    docs = tmp_path.resolve() / "docs"
    for folder in ("alice/sub", "alice2", "bob", f"alice/plain-{NFD}"):
        (docs / folder).mkdir(parents=True)
    (docs / "alice/mine").write_text("mine")
    links = {
        "alice/out": "../bob",
        "alice/in": "sub",
        "alice/dangling": "../bob/new",
        "alice/loop": "loop",
        f"alice/{NFD}": "../bob",
        "alice/\N{KELVIN SIGN}": "../bob",
        "bob/back": "../alice/mine",
        "../alias": "docs",
    }
    for name, target in links.items():
        (docs / name).symlink_to(target)
    return docs


async def admits(root, value):
    who = caller()
    tool = one_tool({"arguments": {"p": {"under": root}}}, "p").view(who).tool("t")
    try:
        return bool(
            check_call(
                who, tool, {"p": value}, await symlinks.resolve(tool.paths(who, {"p": value}))
            )
        )
    except Refused:
        return False


@pytest.mark.parametrize(
    "path",
    ["", "/", "/mine", "//./mine", "/new/deep/file", "/in/x", "/..a", "/100%", "/plain-café/x"],
)
async def test_paths_inside(docs, path):
    for _ in range(2):  # The second time, the kernel has it cached.
        assert await admits(f"{docs}/{{{{cert:name}}}}", f"{docs}/alice{path}")


@pytest.mark.parametrize(
    "path",
    [
        *("", "/bob", "/alice2/x", "/alice/..", "/alice/../bob", "/alice/sub/../mine"),
        *("/alice/out", "/alice/out/", "/alice/out/new/x", "/alice/dangling", "/alice/loop/x"),
        *("/bob/back", "/alice/out/back", "/alice/café/x", "/alice/K/x"),
        *("/alice/.. ", '/alice/.."', "/alice/out ", "/alice/..\\bob", "/alice/%2e%2e/bob"),
        *("/alice/a\0", "/alice/" + "a/" * 3000, "/alice/" + "a" * 300),
    ],
    ids=lambda path: ascii(path[:24]),
)
async def test_paths_outside(docs, path):
    for _ in range(2):
        assert not await admits(f"{docs}/alice", f"{docs}{path}")


@pytest.mark.parametrize("value", ["mine", "./mine", "~", "~/x", "", None, 5, [], [[]], {}])
async def test_only_absolute_paths_pass(value):
    assert not await admits("/", value)


async def test_every_path_of_a_list_counts(docs):
    both = [f"{docs}/alice/mine", f"{docs}/bob/x"]
    assert not await admits(f"{docs}/alice", both)
    assert await admits([f"{docs}/alice", f"{docs}/bob"], both)
    assert await admits(f"{docs}/alice", both[:1] * 1000)
    assert not await admits(f"{docs}/alice", both[:1] * 1001)


async def test_the_folder_itself_may_lie_behind_a_link(docs):
    alias = docs.with_name("alias")
    assert await admits(f"{alias}/alice", [f"{alias}/alice/mine", f"{docs}/alice/mine"])
    assert not await admits(f"{alias}/alice", f"{alias}/alice/out")


async def test_a_link_made_later_is_seen(docs):
    assert await admits(f"{docs}/alice", f"{docs}/alice/later/x")
    assert await admits(f"{docs}/alice", f"{docs}/alice/later/x")
    (docs / "alice/later").symlink_to(docs / "bob")
    assert not await admits(f"{docs}/alice", f"{docs}/alice/later/x")


def test_a_path_that_was_not_resolved_is_outside():
    tool = one_tool({"arguments": {"p": {"under": "/srv"}}}, "p").view(caller()).tool("t")
    with pytest.raises(Refused, match="inside /srv"):
        check_call(caller(), tool, {"p": "/srv/a"})


@pytest.mark.parametrize("value", ["..", ".", "", "a/b", "-a", "a\\b"])
def test_a_value_stays_one_segment_of_a_path(value):
    found = one_tool({"arguments": {"p": {"under": "/srv/{{cert:v}}"}}}, "p")
    who = caller(attributes={"v": value})
    assert outcome(found, {"p": "/srv/a/b"}, who) == "attribute_unusable"


def test_a_relative_folder_starts_at_the_configuration():
    found = one_tool({"arguments": {"p": {"under": "../docs"}}}, "p")
    assert outcome(found, {"p": "/etc/docs/a"}) == "allowed"
    assert outcome(found, {"p": "/etc/mtlsgw/a"}) == "argument_not_allowed"


HOSTS = Hosts(["example.com", "*.example.org", "https://example.net:8443", "192.0.2.1"])


@pytest.mark.parametrize(
    "url",
    [
        *("https://example.com", "HTTP://Example.COM:80/a?b=c@d#e", "https://example.com/@user/é"),
        *("https://a.b.example.org/", "https://example.net:8443", "http://192.0.2.1/"),
    ],
)
def test_urls_on_the_hosts(url):
    assert HOSTS.admit(url, {})
    assert HOSTS.admit([url], {})


@pytest.mark.parametrize(
    "url",
    [
        *("https://example.com@other.test", "https://user@example.com", "https://example.com#@x"),
        *("https://example.com:8080", "https://example.com:80", "https://example.com:0443"),
        *("ftp://example.com", "//example.com", "example.com", "https:example.com"),
        *("https://example.com\\@other.test", "https://example.com/\\x", " https://example.com"),
        *("https://example.com.other.test", "https://notexample.com", "https://a.example.com"),
        *("https://example.org", "https://.example.org", "https://badexample.org"),
        *("https://other.test/.example.org", "https://other.test%2f.example.org"),
        *("https://\N{KELVIN SIGN}.example.org", "https://example.com\n", "https://example.com."),
        *("http://3221225985", "http://0xc0.0.2.1", "http://192.0.513", "http://192.0.02.1"),
        *("http://example.net:8443", "https://example.net", "http://[::ffff:c000:201]"),
        *(None, 5, [], ["https://example.com", "https://other.test"]),
    ],
    ids=ascii,
)
def test_urls_elsewhere(url):
    assert not HOSTS.admit(url, {})


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from([*"/\\@#?:.;% \t[]", "example.com", "other.test", "443"])))
def test_other_parsers_read_the_same_host(parts):
    for url in ("https://" + "".join(parts), "https://example.com" + "".join(parts)):
        if HOSTS.admit(url, {}):
            assert urlsplit(url).hostname == httpx2.URL(url).host == "example.com"


@pytest.mark.parametrize(
    ("entry", "value", "expected"),
    [
        ("{{cert:v}}.example.com", "acme", "allowed"),
        ("{{cert:v}}.example.com", "rival", "argument_not_allowed"),
        ("{{cert:v}}.example.com", "*", "attribute_unusable"),
        ("{{cert:v}}.com", "acme.example", "attribute_unusable"),
        ("{{cert:v}}", "acme.example.com", "allowed"),
        ("{{cert:v}}", "*.example.com", "attribute_unusable"),
        ("{{cert:v}}", "192.0.2.1", "attribute_unusable"),
    ],
)
def test_a_value_cannot_widen_a_host(entry, value, expected):
    found = one_tool({"arguments": {"u": {"hosts": [entry]}}}, "u")
    who = caller(attributes={"v": value})
    assert outcome(found, {"u": "https://acme.example.com"}, who) == expected
