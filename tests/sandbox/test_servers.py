"""Popular servers, unmodified, each with no more in its sandbox than `check` proposes.

Each begins with `hosts: []`, so that none can reach a real service, and is given only the test's
own API on loopback. `make samples` installs what they need.
"""

import http.server
import json
import os
import sqlite3
import subprocess
import threading
from contextlib import closing
from typing import NamedTuple

import pytest
import yaml

from tests.sandbox.site import put
from tests.sandbox.test_samples import TOOLS
from tests.support.gateway import BIN

pytestmark = [pytest.mark.outside, pytest.mark.timeout(900)]
WORD = "marmalade"  # In each answer that comes from a file or from the API.


class Api(http.server.BaseHTTPRequestHandler):
    """One reply that each server accepts as its service's."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        library = {"id": f"/{WORD}/docs", "title": WORD, "description": WORD, "versions": []}
        reply = {"name": WORD, "results": [library], "success": True, "data": {"markdown": WORD}}
        is_page = self.path == "/page"
        body = f"<title>{WORD}</title><p>{WORD}</p>" if is_page else json.dumps(reply)
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if is_page else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"localhost:{server.server_port}"
        server.shutdown()


class Server(NamedTuple):
    command: str
    tool: str
    arguments: dict
    env: dict | None = None
    answer: str = WORD


def servers(data, api):
    url, official = f"http://{api}", "npx -y @modelcontextprotocol/server"
    thought = {"thought": "x", "thoughtNumber": 1, "totalThoughts": 1, "nextThoughtNeeded": False}
    return {
        "filesystem": Server(
            f"{official}-filesystem@2026.8.31 {data}/docs",
            "write_file",
            {"path": f"{data}/docs/{WORD}", "content": "text"},
        ),
        "memory": Server(
            f"{official}-memory@2026.8.31",
            "create_entities",
            {"entities": [{"name": WORD, "entityType": "food", "observations": []}]},
            {"MEMORY_FILE_PATH": f"{data}/graph/memory.jsonl"},
        ),
        "everything": Server(f"{official}-everything@2026.8.31", "echo", {"message": WORD}),
        "thinking": Server(
            f"{official}-sequential-thinking@2026.8.31",
            "sequentialthinking",
            thought,
            answer="thoughtHistoryLength",
        ),
        "playwright": Server(
            "npx -y @playwright/mcp@0.0.88 --headless --no-sandbox"
            " --executable-path=/usr/bin/chromium",
            "browser_navigate",
            {"url": f"{url}/page"},
        ),
        "context7": Server(
            "npx -y @upstash/context7-mcp@4.7.1",
            "resolve-library-id",
            {"libraryName": "x", "query": "x"},
            {"CONTEXT7_API_URL": url},
        ),
        "notion": Server(
            "npx -y @notionhq/notion-mcp-server@2.5.2", "API-get-self", {}, {"BASE_URL": url}
        ),
        "firecrawl": Server(
            "npx -y firecrawl-mcp@3.26.0",
            "firecrawl_scrape",
            {"url": f"{url}/page"},
            {"FIRECRAWL_API_URL": url},
        ),
        "dbhub": Server(
            f"npx -y @bytebase/dbhub@2.1.0 --transport stdio --dsn sqlite://{data}/db/shop.db",
            "execute_sql",
            {"sql": "select name from food"},
        ),
        "git": Server(
            f"uvx mcp-server-git==2026.10.19 --repository {data}/repo",
            "git_status",
            {"repo_path": f"{data}/repo"},
        ),
        "time": Server(
            "uvx mcp-server-time==2026.10.19",
            "get_current_time",
            {"timezone": "Europe/Oslo"},
            answer="Europe/Oslo",
        ),
        "fetch": Server(
            "uvx mcp-server-fetch==2026.10.24 --allow-private-ips",
            "fetch",
            {"url": f"{url}/page", "raw": True},
        ),
        "markitdown": Server(
            "uvx markitdown-mcp==0.0.1a8", "convert_to_markdown", {"uri": f"{url}/page"}
        ),
    }


def make_data(data):
    for folder in ("docs", "graph", "db"):
        (data / folder).mkdir(parents=True)
    subprocess.run(["git", "init", "-q", put(data / "repo" / WORD).parent], check=True)
    with closing(sqlite3.connect(data / "db" / "shop.db")) as database:
        database.execute(f"create table food as select '{WORD}' as name")
    return data


def test_popular_servers_answer_with_what_check_proposes(gateway, api, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([*TOOLS, os.environ["PATH"]]))
    monkeypatch.setenv("PYTHONWARNINGS", "")
    table = servers(make_data(gateway.folder / "data"), api)
    backends = {
        name: {"command": server.command.split(), "env": server.env or {}, "prefix": f"{name}_"}
        | {"sandbox": {"hosts": []}}
        for name, server in table.items()
    }

    def paste_proposals(*names):
        command = [BIN / "mtlsgw", "check", "--json", "--config", gateway.config, *names]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
        print(yaml.safe_dump(found))
        for name, lines in found["proposals"].items():
            backends[name]["sandbox"] |= lines
        for name, denials in found["denials"].items():
            for denial in denials:
                if denial["target"] == api:  # Real services stay refused.
                    backends[name]["sandbox"] |= yaml.safe_load(denial["allow"])
        assert {host for each in backends.values() for host in each["sandbox"]["hosts"]} == {api}
        gateway.configure(backends=backends)

    def failures(names):
        answers = {n: alice.call(f"{n}_{table[n].tool}", **table[n].arguments) for n in names}
        return {
            name: answer
            for name, answer in answers.items()
            if not answer.result
            or answer.result.get("isError")
            or table[name].answer not in str(answer.result)
        }

    gateway.configure(backends=backends)
    paste_proposals()
    alice = gateway.start().client("alice")
    alice.http.timeout = 200
    # These learn their host only from the call, so `check` knows it once it has been refused.
    refused = failures(table)
    assert refused.keys() == {"playwright", "fetch", "markitdown"}, refused
    for name in refused:
        paste_proposals(name)
    assert gateway.reload()
    assert failures(refused) == {}
