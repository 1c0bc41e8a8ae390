"""The samples in config/, for two identities. `make samples` installs what they need."""

import http.server
import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.gateway import eventually

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]
ROOT = Path(__file__).parents[2]
TOOLS = [str(ROOT / ".tools" / name / "bin") for name in ("node", "samples", "git")]
OWN_TOKEN = "{{user-secret:token}}"
EACH_ITS_OWN = {("alice", "token-of-alice"), ("bob", "token-of-bob")}


def serve(gateway, sample, tool, hosts=(), **arguments):
    """Two clients that have logged in. `tool` is one that they were refused until then."""
    text = (ROOT / "config" / sample).read_text().replace("/srv/", f"{gateway.folder}/")
    path = os.pathsep.join([*TOOLS, os.environ["PATH"]])
    settings = yaml.safe_load(text)
    [(backend, entry)] = settings["backends"].items()
    # Only git has a use for a token, so the other samples do not make people log in.
    entry.setdefault("env", {}).setdefault("GIT_TOKEN" if backend == "git" else "TOKEN", OWN_TOKEN)
    entry.setdefault("sandbox", {})["hosts"] = list(hosts)  # No server reaches a real service.
    gateway.start({"PATH": path}, **settings)
    clients = {name: gateway.client(name) for name in ("alice", "bob")}
    for client in clients.values():
        client.http.timeout = 200
    eventually(clients["alice"].tools, 200)
    for name, client in clients.items():
        assert client.call(tool, **arguments).reason == "login_required"
        gateway.run("login", backend, identity=client.identity, input=f"token-of-{name}")
    return clients


def tokens(gateway):
    """Whose home each of the servers' processes has, and which token."""
    held = set()
    for process in psutil.Process(gateway.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            env = process.environ()
            whose = Path(env.get("HOME", "")).name.partition("-")[0]
            held |= {(whose, value) for value in env.values() if value.startswith("token-of-")}
    return held


def done(answer):
    assert answer.result and not answer.result.get("isError"), answer
    return answer.text


def test_filesystem(gateway):
    clients = serve(gateway, "filesystem.yaml", "list_allowed_directories")
    docs = gateway.folder / "docs"
    for name, client in clients.items():
        done(client.call("write_file", path=f"{docs}/{name}/note", content=name))
        assert done(client.call("read_text_file", path=f"{docs}/{name}/note")) == name
    assert clients["bob"].call("read_text_file", path=f"{docs}/alice/note").result["isError"]
    assert tokens(gateway) == EACH_ITS_OWN


def test_memory(gateway):
    clients = serve(gateway, "memory.yaml", "read_graph")
    for name, client in clients.items():
        entity = {"name": name, "entityType": "person", "observations": []}
        done(client.call("create_entities", entities=[entity]))
    for name, client in clients.items():
        assert [each["name"] for each in client.call("read_graph").json["entities"]] == [name]
    assert tokens(gateway) == EACH_ITS_OWN


def test_git(gateway):
    clients, repos = (
        serve(gateway, "git.yaml", "git_status", repo_path="."),
        gateway.folder / "repos",
    )
    for name, client in clients.items():
        repo = repos / name / "work"
        subprocess.run(["git", "init", "-q", repo], check=True)
        (repo / "file").write_text(name)
        hook = repo / ".git" / "hooks" / "pre-commit"
        hook.write_text('#!/bin/sh\nprintf %s "$GIT_TOKEN" > token\n')
        hook.chmod(0o755)
        done(client.call("git_add", repo_path=str(repo), files=["file"]))
        done(client.call("git_commit", repo_path=str(repo), message=f"By {name}"))
        assert f"By {name}" in done(client.call("git_log", repo_path=str(repo)))
        assert (repo / "token").read_text() == f"token-of-{name}"
    assert clients["bob"].call("git_log", repo_path=f"{repos}/alice/work").result["isError"]
    assert tokens(gateway) == EACH_ITS_OWN


class Page(http.server.BaseHTTPRequestHandler):
    """/set/NAME sets a cookie. Every page's title is the cookie that came with its request."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        if self.path.startswith("/set/"):
            self.send_header("Set-Cookie", f"token={self.path[5:]}; Path=/")
        self.end_headers()
        self.wfile.write(f"<title>[{self.headers.get('Cookie')}]</title>".encode())


def test_playwright(gateway):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        clients, url = serve(gateway, "playwright.yaml", "browser_close", [host]), f"http://{host}"
        for name, client in clients.items():
            assert "[None]" in done(client.call("browser_navigate", url=f"{url}/set/{name}"))
        for name, client in clients.items():
            assert f"[token={name}]" in done(client.call("browser_navigate", url=url))
        # Its schemas require `scale` and `level`, which have defaults.
        done(clients["alice"].call("browser_take_screenshot"))
        done(clients["alice"].call("browser_console_messages", all="true"))
        done(clients["alice"].call("browser_resize", width="800", height="600"))
        server.shutdown()
    assert tokens(gateway) == EACH_ITS_OWN
