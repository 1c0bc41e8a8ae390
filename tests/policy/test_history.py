"""Names keep their owners, and rules and denies their reach, while backends change."""

import json
import sys
from contextlib import closing
from pathlib import Path

import pytest

from mtlsgw import recorder
from mtlsgw.catalog import lint
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.history import History
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.store.store import Store
from pki.grant import Role
from tests.policy.parts import definition, grant, issue, settings
from tests.support.gateway import eventually

UNDER = {"arguments": {"path": {"under": "/srv/open"}}}


class Site:
    """A gateway whose backends offer what `offer` last said."""

    def __init__(self, gateway):
        self.gateway, self.admin = gateway, gateway.issue("root", roles=Role.ADMIN)

    def offer(self, name, *tools):
        file = self.gateway.records / f"{name}.json"
        file.write_text(json.dumps([definition(tool, "path") for tool in tools]))
        return file

    def backend(self, name, *offered, **more):
        command = [sys.executable, "-S", str(Path(__file__).with_name("server.py"))]
        command.append(str(self.offer(name, *offered)))
        return self.gateway.backend(record=name, **more) | {"command": command}

    def run(self, *arguments):
        return self.gateway.run(*arguments, identity=self.admin)

    def api(self, path, body=None):
        http = self.gateway.connect(self.admin).http
        return http.request("POST" if body else "GET", f"/api/v1/{path}", json=body).json()

    def upgrade(self, name, *tools):
        self.offer(name, *tools)
        self.api("restart", {"backend": name})
        eventually(lambda: self.api("status")["backends"][0]["state"] in ("ready", "degraded"))

    def warnings(self):
        return "\n".join(self.api("status")["warnings"])

    def person(self, name, *allow, deny=()):
        return issue(self.gateway, name, grant(*allow or ["*/*"], deny=deny))

    def edit_store(self, work):
        with closing(Store.open(self.gateway.state)) as store:
            store.transact_here(work)

    def forget_history(self):
        """Leave the store as 0.1.0 did."""
        self.edit_store(lambda r: r.execute("DELETE FROM records WHERE kind = ?", [recorder.KIND]))


@pytest.fixture
def site(gateway):
    return Site(gateway)


@pytest.mark.parametrize("before", ["plain", "locked", "0.1.0"])
def test_a_name_stays_with_a_backend_that_is_away(gateway, site, before):
    staging, prod = site.backend("staging", "delete"), site.backend("prod", "delete")
    gateway.configure(backends={"staging": staging, "prod": prod})
    if before == "locked":
        assert gateway.run("lock").returncode == 0
    gateway.start()
    eventually(lambda: site.person("alice").tools() == ["delete", "prod_delete"])
    gateway.stop()
    if before == "0.1.0":
        site.forget_history()
    (gateway.records / "staging.json").write_text("null")  # So it exits.
    gateway.start(
        backends={"staging": staging | {"env": staging["env"] | {"A": "1"}}, "prod": prod}
    )
    alice = site.person("alice")
    assert alice.tools() == ["prod_delete"]
    assert alice.call("delete").reason == "backend_unavailable"
    assert gateway.received("prod") == []
    if before == "plain":
        told = json.loads(gateway.run("explain", alice.identity, "delete", "{}", "--json").stdout)
        assert told["reason"] == "backend_unavailable"


def test_a_name_moves_only_when_it_is_released(gateway, site):
    staging, prod = site.backend("staging", "delete"), site.backend("prod", "delete")
    gateway.start(backends={"staging": staging, "prod": prod})
    alice = site.person("alice")
    eventually(lambda: alice.tools() == ["delete", "prod_delete"])
    assert gateway.reload(backends={"prod": prod, "staging": staging})
    alice.call("delete")
    assert (len(gateway.received("staging")), gateway.received("prod")) == (1, [])
    assert "first give it a prefix" in json.dumps(site.api("tools/release", {"backend": "staging"}))
    assert gateway.reload(backends={"prod": prod})
    assert alice.tools() == ["prod_delete"]
    assert alice.call("delete").reason == "tool_not_allowed"
    assert "`mtlsgw release staging`" in site.warnings()
    assert site.run("release", "staging").stdout == "staging no longer owns delete.\n"
    assert alice.tools() == ["delete"]
    assert gateway.audit(method="admin/release", tool="staging")
    assert gateway.reload(backends={"staging": staging, "prod": prod})
    eventually(lambda: alice.tools() == ["staging_delete", "delete"])


def test_a_new_tool_beside_a_ruled_one_waits_to_be_accepted(gateway, site):
    gateway.start(backends={"files": site.backend("files", "read", tools={"read": UNDER})})
    alice = site.person("alice")
    site.upgrade("files", "read", "read_text")
    assert alice.tools() == ["read"]
    assert alice.call("read_text", path="/etc/passwd").reason == "tool_not_allowed"
    command = "`mtlsgw accept files/read_text`"
    assert command in site.run("status").stdout
    assert command in gateway.run("explain", alice.identity, "read_text", "{}").stdout
    assert command in gateway.run("check").stderr
    assert "files/read_text: withheld from everyone" in site.run("accept").stdout
    assert "is no new tool" in site.run("accept", "files/read_txt").stderr
    with alice.listening(toolsListChanged=True) as news:
        assert site.run("accept", "files").stdout == "Accepted files/read_text.\n"
        assert news.get(timeout=30)["method"] == "notifications/tools/list_changed"
    assert alice.tools() == ["read", "read_text"]
    assert gateway.audit(method="admin/accept", tool="files/read_text", identity="root")
    assert site.api("status")["backends"][0]["state"] == "ready"


@pytest.mark.parametrize("at_first", [[], ["help"]])
@pytest.mark.parametrize("rules", [{"read": UNDER}, {}], ids=["rules", "deny"])
def test_a_new_prompt_waits_to_be_accepted_too(gateway, site, rules, at_first):
    def offer(*prompts):
        lists = {"tools": [definition("read", "path")], "prompts": [{"name": n} for n in prompts]}
        site.offer("b").write_text(json.dumps(lists))

    def prompts(client):
        return [each["name"] for each in client.request("prompts/list").result["prompts"]]

    settings = site.backend("b", tools=rules)
    offer(*at_first)
    gateway.start(backends={"b": settings})
    alice = site.person("alice", "*/*", "prompts:b", deny=[] if rules else ["b/read"])
    eventually(lambda: prompts(alice) == at_first)
    offer(*at_first, "show")
    site.api("restart", {"backend": "b"})
    eventually(lambda: "b/prompt:show: withheld" in site.run("accept").stdout)
    assert alice.request("prompts/get", {"name": "show"}).reason == "prompt_not_allowed"
    assert prompts(alice) == at_first
    eventually(lambda: "accept b/prompt:show" in json.dumps(site.api("status")))
    assert ("accept b/prompt:show" in gateway.run("check").stderr) == bool(rules)
    assert ("show" in prompts(site.person("bob", "prompts:b"))) != bool(rules)
    assert site.run("accept", "b").returncode == 0
    assert alice.request("prompts/get", {"name": "show"}).reason is None


def test_first_prompts_that_come_late_are_not_new():
    configured = settings({"b": {"tools": {"read": UNDER}}})
    lists = {"capabilities": {"prompts": {}}, "tools": [definition("read", "path")]}
    early, late = (
        BackendCatalog("b", configured.backends["b"], AdvertisedLists(**lists, prompts=prompts))
        for prompts in ([], [{"name": "help"}])
    )
    history = History(configured).listed(early)
    assert history.listed(late).is_withheld(late, "prompt:help")
    assert not history.listed(late, first_child=True).is_withheld(late, "prompt:help")


def test_a_backup_keeps_what_is_accepted_and_what_is_not(gateway, site):
    gateway.start(backends={"files": site.backend("files", "read", tools={"read": UNDER})})
    site.upgrade("files", "read", "good", "bad")
    site.api("tools/accept", {"backend": "files", "tools": ["good"]})
    gateway.stop()
    assert gateway.run("backup", gateway.folder / "backup.tar").returncode == 0
    gateway.state.rename(gateway.folder / "lost")
    assert gateway.run("restore", gateway.folder / "backup.tar", input="y\n").returncode == 0
    gateway.start()
    site.run("confirm")
    assert site.person("alice").tools() == ["read", "good"]


def test_a_renamed_tool_does_not_escape_its_hold(gateway, site):
    held = {"drop": {"approval": "always"}}
    gateway.start(backends={"db": site.backend("db", "drop", "look", tools=held)})
    site.upgrade("db", "remove", "look")
    assert site.person("alice").call("remove").reason == "tool_not_allowed"
    assert "backends.db.tools.drop matches no tool" in site.warnings()
    checked = gateway.run("check")
    assert checked.returncode == 1 and "error: backends.db.tools.drop matches no" in checked.stderr
    assert gateway.reload(backends={"db": site.backend("db", "remove", tools={"remove": {}})})
    assert site.person("alice").call("remove").reason is None
    assert site.warnings() == ""


def test_a_child_from_before_an_upgrade_does_not_hide_an_entry_that_has_lapsed():
    loaded = settings({"db": {"tools": {"drop": {"approval": "always"}}}})
    old, new = (
        BackendCatalog("db", loaded.backends["db"], AdvertisedLists(tools=[definition(name)]))
        for name in ("drop", "remove")
    )
    history = History(loaded).listed(old).listed(new).listed(old, "alice")
    [error] = lint.errors(MergedCatalog(loaded, [new], history))
    assert "tools.drop matches no tool" in error
    # The same, for a backend that only people's own children can list.
    assert lint.errors(MergedCatalog(loaded, [], History(loaded).listed(new, "alice"))) == [error]


def test_without_rules_only_those_with_a_deny_on_the_backend_wait(gateway, site):
    files = site.backend("files", "read", "list")
    gateway.start(backends={"files": files, "other": site.backend("other", "ping")})
    site.upgrade("files", "read_text", "list")
    for number, deny in enumerate(["files/read", "read", "*/read", "resources:files"]):
        assert site.person(f"bound{number}", deny=[deny]).tools() == ["list", "ping"]
    free = site.person("free", deny=["other/ping"])
    assert free.tools() == ["read_text", "list"]
    eventually(
        lambda: "read_text is withheld from bound0, bound1, bound2, bound3" in site.warnings()
    )
    assert "bound0: the deny of files/read matches nothing" in site.warnings()
    assert "free" not in site.warnings()
    # Rules that are written now were written with the tool in sight.
    assert gateway.reload(backends={"files": files | {"tools": {"list": UNDER}}})
    assert free.tools() == ["read_text", "list"]
    site.api("tools/accept", {"backend": "files", "tools": ["read_text"]})
    assert site.person("bound0", deny=["files/read"]).tools() == ["read_text", "list"]


def test_a_tool_that_only_one_persons_child_lists_waits_too(gateway, site):
    gateway.start(backends={"b": gateway.backend(tools={"echo": {"access": "read"}})})
    alice = site.person("alice")
    alice.call("add_tool", name="extra")
    [new] = eventually(lambda: site.api("tools/new"))
    assert (new["tool"], new["identity"]) == ("extra", "alice")
    assert alice.call("extra").reason == "tool_not_allowed"
    assert gateway.reload(backends={"b": gateway.backend(tools={"extra": {"access": "read"}})})
    assert alice.call("extra").reason is None
    assert gateway.run("check").returncode == 0


def test_the_first_list_of_a_backend_that_needs_a_caller_is_a_callers(gateway, site):
    files = site.backend("_catalogue", tools={"read": UNDER})
    files["command"][-1] = files["command"][-1].replace("_catalogue", "{{cert:name}}")
    site.offer("alice", "read", "list")
    site.offer("bob", "read", "list", "more")
    gateway.start(backends={"files": files})
    assert gateway.run("check").returncode == 0
    for name in ("alice", "bob"):
        assert eventually(site.person(name).tools) == ["read", "list"]


def test_all_that_0_1_0_served_is_still_served_and_no_more(gateway, site):
    gateway.start(backends={"b": gateway.backend()})
    site.person("alice").call("add_tool", name="old")
    eventually(lambda: gateway.audit(event="catalogue", added=["old"]))
    gateway.stop()
    site.forget_history()
    gateway.start(backends={"b": gateway.backend(tools={"echo": {"access": "read"}})})
    alice = site.person("alice")
    for name in ("new", "old"):
        alice.call("add_tool", name=name)
    eventually(lambda: "old" in alice.tools())
    assert "new" not in alice.tools()


@pytest.mark.parametrize("change", [{}, {"env": {"A": "1"}, "prefix": "d_"}], ids=["alone", "more"])
def test_renaming_a_backend_lifts_no_deny(gateway, site, change):
    def tool_of(name):
        return name if not change else f"d_{name}"

    files = gateway.backend("--tools", "read,write", prefix="" if not change else "f_")
    gateway.start(backends={"files": files})
    docs = gateway.backend("--tools", "read,write,write_text", **change) if change else files
    assert gateway.reload(backends={"docs": docs})
    eventually(lambda: tool_of("write") in site.person("free").tools())
    everything = ["*/*", "resources:*", "prompts:*"]
    bob = site.person("bob", *everything, deny=["files/write", "resources:files", "prompts:files"])
    assert bob.tools() == [tool_of("read")]
    assert site.person("carol", deny=["f_write" if change else "write"]).tools() == [
        tool_of("read")
    ]
    assert bob.request("resources/read", {"uri": "test://note"}).reason == "resource_not_allowed"
    assert bob.request("prompts/list").result["prompts"] == []
    eventually(lambda: "files/write names a backend that is gone" in site.warnings())
    assert "docs was files" in gateway.run("explain", bob.identity, tool_of("write")).stdout
    assert gateway.reload(backends={"files": files})
    eventually(lambda: site.person("free").tools()[:1] == ["f_read" if change else "read"])


def test_a_store_that_loses_the_history_accepts_nothing_by_that(gateway, site):
    gateway.start(backends={"b": site.backend("b", "read", tools={"read": UNDER})})
    site.upgrade("b", "read", "more")
    site.forget_history()
    assert gateway.reload()
    assert site.person("alice").tools() == ["read"]


def test_a_history_from_a_newer_version_stops_the_start(gateway, site):
    gateway.start(backends={"b": site.backend("b", "read")}).stop()
    site.edit_store(lambda records: records.put(recorder.KIND, "b", {"format": 2}))
    assert "newer mtlsgw" in gateway.run("serve").stderr


def test_a_damaged_history_accepts_nothing(gateway, site):
    gateway.start(backends={"b": site.backend("b", "read", "more", tools={"read": UNDER})}).stop()
    site.edit_store(lambda records: records.put(recorder.KIND, "b", "damaged"))
    gateway.start()
    assert site.person("alice").tools() == ["read"]
