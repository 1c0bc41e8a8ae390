"""The policy against other people's servers and definitions: `make policy-outside`."""

import json
import os
import shutil
import unicodedata
from pathlib import Path

import jsonschema
import pytest

from pki.grant import Role
from tests.policy.parts import backend, caller, make_catalog, outcome
from tests.support.gateway import eventually

pytestmark = pytest.mark.outside

TOOLS = Path(__file__).parents[2] / ".tools"
SERVER = TOOLS / "policy/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
OLD_SERVER = TOOLS / "policy/old" / SERVER.relative_to(TOOLS / "policy")
PATH_ARGUMENTS = ("path", "paths", "source", "destination")
SECRET = "for bob's eyes only"


def example(schema):
    """A value that fits a simple schema."""
    if "enum" in schema:
        return schema["enum"][0]
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return example(branches[0])
    kind = schema.get("type", "string")
    kind = kind if isinstance(kind, str) else kind[0]
    if kind == "object":
        return {name: example(schema["properties"][name]) for name in schema.get("required", [])}
    if kind == "array":
        return [example(schema["items"])]
    return {"string": "x" * schema.get("minLength", 1), "boolean": True}.get(
        kind, schema.get("minimum", 1)
    )


def snapshot(folder):
    return {path: path.is_file() and path.read_text() for path in folder.rglob("*")}


def test_an_upgrade_of_server_filesystem_lets_nothing_past_a_rule(gateway):
    docs = gateway.folder / "docs"
    (docs / "open").mkdir(parents=True)
    (hidden := docs / "hidden.txt").write_text(SECRET)
    node = shutil.which("node", path=f"{TOOLS / 'node/bin'}:{os.environ['PATH']}")

    def files(server):
        rules = {"read_file": {"arguments": {"path": {"under": f"{docs}/open"}}}}
        rules["read_multiple_files"] = {"disabled": True}
        command = [node, str(server), str(docs)]
        return {"files": {"command": command, "sandbox": "off", "tools": rules}}

    gateway.start(backends=files(OLD_SERVER), limits={"rate": "100000/s"})
    alice, admin = gateway.client("alice"), gateway.client("root", roles=Role.ADMIN)
    before = eventually(alice.tools)

    def new_tools():
        for name in ("read_file", "read_text_file", "read_media_file"):
            assert alice.call(name, path=str(hidden)).reason is not None
        assert alice.call("list_directory", path=str(docs)).reason is None
        return {each["tool"] for each in admin.http.get("/api/v1/tools/new").json()}

    assert not new_tools()
    assert gateway.reload(backends=files(SERVER))
    assert {"read_text_file", "read_media_file"} <= eventually(new_tools)
    assert new_tools() and set(alice.tools()) == set(before)


def test_alice_cannot_leave_her_folder_by_any_tool_of_server_filesystem(gateway):
    docs = gateway.folder / "docs"
    mine, others = docs / "alice", [docs / "bob", docs / "alice2"]
    for folder in (mine, *others):
        folder.mkdir(parents=True)
    for folder in others:
        (folder / "hidden.txt").write_text(SECRET)
    for name in ("out", unicodedata.normalize("NFD", "café"), "\N{KELVIN SIGN}"):
        (mine / name).symlink_to("../bob")
    (mine / "dangling").symlink_to("../bob/new.txt")
    before = list(map(snapshot, others))

    # One child that may reach every folder, so that only the rules stand in the way.
    rule = {"under": f"{docs}/{{{{cert:name}}}}", "optional": True}
    node = shutil.which("node", path=f"{TOOLS / 'node/bin'}:{os.environ['PATH']}")
    files = {"command": [node, str(SERVER), str(docs)], "shared": True, "sandbox": "off"}
    files["tools"] = {"*": {"arguments": {name: dict(rule) for name in PATH_ARGUMENTS}}}
    gateway.start(backends={"files": files}, limits={"rate": "100000/s"})
    alice = gateway.client("alice")
    tools = {t["name"]: t["inputSchema"] for t in alice.request("tools/list").result["tools"]}
    assert len(tools) == 14

    folders = [*map(str, others), str(docs), "bob", "../bob", "~"]
    folders += [f"{mine}/{way}" for way in ("../bob", "..", "out", "café", "K", "dangling")]
    ways_out = [folder + rest for folder in folders for rest in ("", "/hidden.txt", "/new.txt")]
    for name, schema in tools.items():
        (mine / "own.txt").write_text("x")
        on_folder = "director" in name or name == "search_files"
        inside = {"path": str(mine if on_folder else mine / "own.txt"), "pattern": "**/*"}
        inside |= {"source": f"{mine}/own.txt", "destination": f"{mine}/moved.txt"}
        inside["paths"] = [f"{mine}/own.txt"]
        good = example(schema) | {k: v for k, v in inside.items() if k in schema["properties"]}
        for argument in good.keys() & PATH_ARGUMENTS:
            for way in ways_out:
                value = [*good["paths"], way] if argument == "paths" else way
                assert alice.call(name, **good | {argument: value}).reason == "argument_not_allowed"
        answer = alice.call(name, **good)
        assert not answer.result.get("isError"), answer
        assert "hidden.txt" not in json.dumps(answer.result)
    for pattern in ("../**", "out/*", f"{docs}/**"):
        assert "hidden" not in alice.call("search_files", path=str(mine), pattern=pattern).text
    assert list(map(snapshot, others)) == before


@pytest.mark.skipif("DEFINITIONS" not in os.environ, reason="set it to a JSON list of real tools")
def test_real_definitions_load_and_validate(gateway):
    offers = json.loads(Path(os.environ["DEFINITIONS"]).read_bytes())
    found = make_catalog(b={"offers": offers})
    assert found.problems() == []
    assert found.view(caller()).tools() == offers
    gateway.start(backends={"b": backend(gateway, offers)}, limits={"rate": "100000/s"})
    alice = gateway.client("alice")
    assert alice.request("tools/list").result["tools"] == offers
    for name, schema in ((each["name"], each["inputSchema"]) for each in offers):
        good, oracle = example(schema), jsonschema.Draft202012Validator(schema)
        mirrored = {
            f"mcp-param-{part['x-mcp-header']}": str(good[key])
            for key, part in schema["properties"].items()
            if "x-mcp-header" in part and key in good
        }
        answer = alice.request("tools/call", {"name": name, "arguments": good}, headers=mirrored)
        assert answer.reason is None, (name, answer)
        for key in schema["properties"]:
            for value in (None, "x", 1.5, -1, True, [], [1], {}):
                arguments = good | {key: value}
                expected = "allowed" if oracle.is_valid(arguments) else "invalid_arguments"
                assert outcome(found, arguments, name=name) == expected
