"""The bundled sample MCP server. It uses no network and no files: all its data is made up."""

import re
import sqlite3
from contextlib import closing
from itertools import count
from typing import Literal

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

PAGES = {
    "https://example.com/mtls": "In mutual TLS, the client shows a certificate too.",
    "https://example.com/crl": "A CRL lists each certificate that its CA has revoked.",
    "https://example.com/mcp": "MCP lets an agent list and call the tools of a server.",
}

DATABASE = """
CREATE TABLE customers (name TEXT, city TEXT, balance INTEGER);
INSERT INTO customers VALUES
    ('Fernhill Bakery', 'Leeds', 1200),
    ('Orbit Cycles', 'Utrecht', 5400),
    ('Quay Books', 'Porto', 310);
"""

FILES = {
    "plan.txt": "Open the Porto shop in spring.",
    "rota.txt": "Monday: Alice. Tuesday: Bob. Wednesday: Carol.",
}


LABEL = "[sample data]"
MAX_ROWS = 50
MAX_VALUE_BYTES = 10_000
MAX_STEPS = 1_000_000  # Of SQLite's virtual machine, for one query.
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}

server = MCPServer("mtlsgw-sample", log_level="WARNING")
tool = server.tool(structured_output=False)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


@tool
def web_search(query: str) -> str:
    """Search a few made-up web pages (sample data)."""
    scores = {url: len(_words(query) & _words(text)) for url, text in PAGES.items()}
    found = sorted((url for url in scores if scores[url]), key=lambda url: -scores[url])
    lines = [f"{url}: {PAGES[url]}" for url in found]
    return f"{LABEL} " + ("\n".join(lines) or "No page matches; try 'certificate'.")


@tool
def summarization(text: str) -> str:
    """Shorten a text to its first sentence (a sample: no model is involved)."""
    first = re.split(r"(?<=[.!?])\s", text.strip(), maxsplit=1)[0]
    return f"{LABEL} {first}"


@tool
def database_query(sql: str) -> str:
    """Run a SELECT on the made-up table customers(name, city, balance) (sample data)."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(DATABASE)
        _confine(database)
        try:
            rows = database.execute(sql).fetchmany(MAX_ROWS)
        except sqlite3.Error as error:
            raise ToolError(f"{error}. Try: SELECT name, city FROM customers") from None
    return f"{LABEL} " + ("\n".join(", ".join(map(str, row)) for row in rows) or "No rows.")


def _confine(database: sqlite3.Connection) -> None:
    """Allow only reads, limited in steps and size. Even in memory, SQLite can attach files."""
    thousands = count()
    database.set_progress_handler(lambda: next(thousands) * 1000 > MAX_STEPS, 1000)
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    database.set_authorizer(
        lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY
    )


@tool
def file_operations(operation: Literal["list", "read"], path: str = "") -> str:
    """List or read a few made-up files (sample data)."""
    if operation == "list":
        return f"{LABEL} {', '.join(FILES)}"
    if path not in FILES:
        raise ToolError(f"There is no file {path!r}. The files are {', '.join(FILES)}.")
    return f"{LABEL} {FILES[path]}"


if __name__ == "__main__":
    server.run()
