"""The real server-filesystem gained `read_text_file`, which does what `read_file` does."""

import pytest

from tests.packages.test_install import upgrade
from tests.support.gateway import eventually

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]
PACKAGE = "@modelcontextprotocol/server-filesystem"


@pytest.mark.parametrize("how", ["upgrade", "upgrade under a lock", "edit and reload"])
def test_nothing_gets_past_a_rule_at_any_moment(gateway, launchers, how):
    (public := gateway.folder / "docs" / "public").mkdir(parents=True)
    (public / "note").write_text("welcome")
    (private := public.with_name("salaries")).write_text("marzipan")
    rules = {"read_file": {"arguments": {"path": {"under": str(public)}}}}

    def backends(package):
        return {"b": {"command": ["npx", "-y", package, str(public.parent)], "tools": rules}}

    if "upgrade" in how:  # A lock's version is the first pin, though the command names none.
        lock = f'{{"package": "{PACKAGE}", "version": "2025.3.28"}}'
        content = f'{{"version": 2, "backends": {{}}, "packages": {{"b": {lock}}}}}'
        (gateway.site / "tools.lock").write_text(content)
    # With today's dependencies, the old version's schemas are empty.
    first = backends(PACKAGE if "upgrade" in how else f"{PACKAGE}@2025.3.28")
    first["b"]["env"] = {"npm_config_before": "2025-04-15"}
    gateway.start(backends=first)
    alice, answers, is_over = gateway.client("alice"), [], []
    eventually(alice.tools, 300)
    (gateway.site / "tools.lock").unlink(missing_ok=True)
    del first["b"]["env"]
    assert "lock" not in how or gateway.run("lock").returncode == 0
    assert gateway.reload(backends=first, limits={"rate": "100000/s"})
    assert "read_text_file" not in alice.tools()

    def pry(client):
        client.http.timeout = 200
        while not is_over:
            for tool in ("read_file", "read_text_file", "read_media_file"):
                answers.append(client.call(tool, path=str(private)))
            assert client.call("read_file", path=str(public / "note")).text == "welcome"

    prying = alice.in_background(pry)
    try:
        if "upgrade" in how:
            status, said = upgrade(gateway)
            assert status == 0 and "b/read_text_file: added" in said and "mtlsgw accept" in said
            assert gateway.reload()
        else:
            assert gateway.reload(backends=backends(f"{PACKAGE}@2026.8.31"))
        eventually(lambda: "read_text_file" in str(gateway.audit(event="catalogue")[1:]), 300)
        assert gateway.client("bob").call("read_text_file", path=str(private)).reason
    finally:
        is_over.append(True)
        prying.result(200)
    assert answers and all(answer.reason for answer in answers)
