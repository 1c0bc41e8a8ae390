"""The one list of other libraries' private or undocumented names that `mtlsgw` relies on.

Before raising a library's cap in pyproject.toml, read what it changed about these names.
"""

import ast
import importlib.metadata
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest
from hypercorn.config import Config
from hypercorn.trio.worker_context import WorkerContext

ROOT = Path(__file__).parents[2]

# By library: a module or class, then the names in it that we use or override. Classes in
# `INSTANCES` are looked at through an instance, as their constructors set some of the names.
PRIVATE_NAMES = {
    "hypercorn": {  # The transport.
        "hypercorn.app_wrappers": "ASGIWrapper",
        "hypercorn.events": "Closed Event RawData",
        "hypercorn.protocol.h2:H2Protocol": (
            "_close_stream _flush _priority_updated _window_updated"
            " closed connection handle initiate priority streams"
        ),
        "hypercorn.trio.task_group": "_handle",
        "hypercorn.trio.worker_context": "WorkerContext",
        "hypercorn.utils": "suppress_body",
    },
    "h2": {  # The transport; and the client, which overrides `_receive_goaway_frame`.
        "h2.connection:H2Connection": (
            "_receive_frame _receive_goaway_frame incoming_buffer outbound_flow_control_window"
            " highest_inbound_stream_id highest_outbound_stream_id"
        ),
        "h2.frame_buffer:FrameBuffer": "_data _headers_buffer __iter__ __next__",
        "h2.utilities": "HeaderValidationFlags validate_headers",
    },
    "jh2": {"jh2._hazmat": "Decoder Encoder"},  # The transport's HPACK.
    "psycopg": {"psycopg:Connection": "wait"},  # The store's deadline for a silent server.
    "trio": {  # Spare threads. tests/ops/test_failure.py also pins `_pending_excs`.
        "trio._core": "_thread_cache",
        "trio._core._thread_cache": "THREAD_CACHE",
    },
    "pyyaml": {"yaml:BaseLoader": "buffer line peek pointer"},  # The configuration's parser.
    "python": {"ssl:SSLContext": "_msg_callback"},  # The name in a refused certificate.
}
INSTANCES = {
    "hypercorn.protocol.h2:H2Protocol": lambda cls: cls(
        None, Config(), WorkerContext(None), *[None] * 6
    ),
    "h2.connection:H2Connection": lambda cls: cls(),
    "h2.frame_buffer:FrameBuffer": lambda cls: cls(),
    "yaml:BaseLoader": lambda cls: cls(b""),
}
OWNERS = {owner: names for used in PRIVATE_NAMES.values() for owner, names in used.items()}


@pytest.mark.parametrize("owner", OWNERS)
def test_the_names_exist(owner):
    found = pkgutil.resolve_name(owner)
    if owner in INSTANCES:
        found = INSTANCES[owner](found)
    assert [name for name in OWNERS[owner].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize("library", sorted(PRIVATE_NAMES.keys() - {"python"}))
def test_the_library_is_capped_at_its_minor_version(library):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["postgresql"]
    (requirement,) = [line for line in declared if re.match(r"[\w-]+", line)[0] == library]
    major, minor = importlib.metadata.version(library).split(".")[:2]
    assert requirement.endswith(f",<{major}.{int(minor) + 1}")


def imported_names():
    for path in (ROOT / "mtlsgw").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


def test_every_private_import_is_listed():
    listed = {f"{owner}.{name}" for owner, names in OWNERS.items() for name in names.split()}
    ours = ("mtlsgw.", "pki.")
    private = {n for n in imported_names() if re.search(r"\._(?!_)", n) and not n.startswith(ours)}
    assert "jh2._hazmat.Decoder" in private
    assert private - listed == set()
