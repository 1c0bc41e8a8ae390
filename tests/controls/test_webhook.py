import json
import queue
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trio

from mtlsgw.config import load_config
from mtlsgw.secrets.broker import WEBHOOK, Secrets
from mtlsgw.store.keys import Keys
from mtlsgw.store.store import Store
from tests.controls.scenario import HELD, held
from tests.support.gateway import PATIENCE, eventually


@pytest.fixture
def hook():
    """Answers each post with the next of `statuses`, and until there is one, not at all."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.heard.put((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(server.statuses.get(timeout=PATIENCE))
            self.send_header("location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.statuses = queue.Queue(), queue.Queue()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_each_request_is_announced_once_without_arguments_and_no_call_waits(scenario, hook):
    alice = scenario.open({"echo": HELD}, approvals={"webhook": f"{hook.url}/new"})
    ids = [held(alice.call("echo", text=text)) for text in ("marzipan", "marzipan", "nougat")]
    for id in ids[1:]:
        path, body = hook.heard.get(timeout=PATIENCE)
        hook.statuses.put(204)
        assert path == "/new" and b"marzipan" not in body and b"nougat" not in body
        assert {"id": id, "identity": "alice", "tool": "echo"}.items() <= json.loads(body).items()


def test_failures_are_retried_and_logged_without_the_secret_url(gateway, scenario, hook):
    alice = scenario.open({"echo": HELD}, approvals={"webhook": hook.url + "/{{secret:hook}}"})

    async def store_secret():
        with closing(Store.open(gateway.state)) as store:
            secrets = Secrets(load_config(gateway.config), store, Keys.load(gateway.state))
            await secrets.set("hook", "marzipan")
            await secrets.grant("hook", WEBHOOK)

    trio.run(store_secret)
    for status in (500, 307, 503):
        hook.statuses.put(status)
    id = held(alice.call("echo"))
    eventually(lambda: f"not told of request {id}: it answered with status 503" in gateway.log)
    assert [path for path, _ in hook.heard.queue] == ["/marzipan"] * 3
    assert "marzipan" not in gateway.log
