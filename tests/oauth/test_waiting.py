"""A call that has waited, and a stream, follow their token's grants as they are now."""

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


def test_a_stream_ends_when_its_scope_loses_the_resource(site, gateway):
    wide, narrow = ({"use": {"tools": ["b/*"], "resources": named}} for named in (["b"], []))
    client = site.start(scopes=wide).client(site.token(scope="use"))
    with client.listening(["test://note"]) as notifications:
        client.call("touch", uri="test://note")
        assert notifications.get(timeout=30)["method"] == "notifications/resources/updated"
        assert gateway.reload(oauth=site.oauth(scopes=narrow))
        assert client.call("touch", uri="test://note").json == ["test://note"]
        assert "result" in notifications.get(timeout=30) and notifications.get(timeout=30) is None
