"""Callers, settings and catalogs, built from plain values."""

import dataclasses
import json
import sys
import uuid
from pathlib import Path

import pytest

from mtlsgw.catalog import lint
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.view import CallerView
from mtlsgw.config import parse_config
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.calls import check_call
from mtlsgw.policy.lint import check_rules
from mtlsgw.protocol.refusals import Refused
from pki.grant import Grant, parse_selector


def selectors(texts):
    return tuple(map(parse_selector, texts))


def grant(*allow, deny=(), approves=(), access=None):
    return Grant(
        allow=selectors(allow), deny=selectors(deny), approves=selectors(approves), access=access
    )


def caller(*allow, name="alice", attributes=None, **more):
    return Caller(
        name=name, grants=(grant(*allow or ["*/*"], **more),), attributes=attributes or {}
    )


def settings(backends, flows=()):
    document = {
        "tls": {"cert": "cert.pem", "key": "key.pem"},
        "trust": {"ca": ["ca.pem"], "crl": ["crl.pem"]},
        "backends": {name: {"command": ["server"], **each} for name, each in backends.items()},
        "flows": flows,
    }
    return parse_config(Path("/etc/mtlsgw/gateway.yaml"), json.dumps(document).encode()).settings


def definition(name, *arguments, **schemas):
    properties = {argument: {} for argument in arguments} | schemas
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


class Catalog(MergedCatalog):
    def view(self, caller):
        return CallerView(caller, self)

    def problems(self):
        return lint.problems(self)


def make_catalog(flows=(), **backends):
    """Each backend is its settings, plus `offers` (names or definitions), `prompts`, `locked`."""
    ours = ("offers", "prompts", "locked")
    own = {name: {k: v for k, v in b.items() if k not in ours} for name, b in backends.items()}
    loaded = settings(own, flows)
    assert check_rules(loaded) == []
    catalogs = [
        BackendCatalog(name, loaded.backends[name], _advertised(each), each.get("locked"))
        for name, each in backends.items()
    ]
    return Catalog(loaded, catalogs)


def _advertised(backend):
    tools = [definition(t) if isinstance(t, str) else t for t in backend.get("offers", [])]
    return AdvertisedLists(
        tools=tools, prompts=[{"name": name} for name in backend.get("prompts", [])]
    )


def one_tool(rule, *arguments, **schemas):
    return make_catalog(
        b={"offers": [definition("t", *arguments, **schemas)], "tools": {"t": rule}}
    )


def names(catalog, who):
    return [tool["name"] for tool in catalog.view(who).tools()]


def call(catalog, arguments, who=None, name="t"):
    """The verdict, in a file system without links."""
    who = who or caller()
    tool = catalog.view(who).tool(name)
    return check_call(who, tool, arguments, {path: path for path in tool.paths(who, arguments)})


def outcome(*args, **kwargs):
    try:
        return "held" if call(*args, **kwargs).hold else "allowed"
    except Refused as refusal:
        return refusal.reason.value


def refusal(*args, **kwargs):
    with pytest.raises(Refused) as raised:
        call(*args, **kwargs)
    return raised.value


def backend(gateway, offers, record="b", **more):
    """Settings that make a real gateway run server.py with those definitions."""
    file = gateway.folder / f"lists-{uuid.uuid4()}.json"
    file.write_text(json.dumps(offers))
    command = [sys.executable, "-S", str(Path(__file__).with_name("server.py")), str(file)]
    return gateway.backend(record=record, **more) | {"command": command}


def issue(gateway, name, granted, attributes=None):
    """A client whose certificate holds that grant."""
    folder = gateway.folder / str(uuid.uuid4())
    granted = dataclasses.replace(granted, attributes=tuple((attributes or {}).items()))
    gateway.ca.issue(name, granted, folder, 3600)
    return gateway.connect(folder)
