"""A call that has waited is decided with its token's grants as they are then."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.gateway import eventually


def test_a_scope_that_is_narrowed_while_the_child_starts(site, gateway):
    wide, narrow = ({"use": {"tools": tools}} for tools in (["b/*"], ["b/inspect"]))
    site.start({"b": gateway.backend("--delay", "2")}, scopes=wide)
    client = site.client(site.token(scope="use"))
    eventually(client.tools)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(client.call, "echo")
        eventually(lambda: len(list(gateway.state.glob("*/b/*"))) > 1)  # Its home is made.
        assert gateway.reload(oauth=site.oauth(scopes=narrow))
        assert call.result().reason == "tool_not_allowed"
    assert not gateway.received()
