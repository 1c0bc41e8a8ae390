"""Five published servers, and what to ask each. Every script leaves things as it found them."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"
NODE = TOOLS / "node/bin/node"
NPM = TOOLS / "interop-npm"


@dataclass
class Server:
    folder: Path  # Its data.
    command: list[str]
    script: list[tuple[str, dict]]
    evidence: list[str]  # Words that the answers must hold, so that equal failures do not pass.
    env: dict[str, str] = field(default_factory=dict)


def from_npm(name, *arguments):
    return [str(NODE), str(NPM / f"node_modules/.bin/mcp-server-{name}"), *map(str, arguments)]


def from_pypi(name, *arguments):
    return [str(TOOLS / f"interop-pypi/bin/mcp-server-{name}"), *map(str, arguments)]


def call(tool, /, **arguments):
    return "tools/call", {"name": tool, "arguments": arguments}


LIST = ("tools/list", {})


def everything(folder):
    team = {"type": "ref/prompt", "name": "completable-prompt"}
    script = [
        LIST,
        call("echo", message='żółć 🙂 "quoted"\n\u2028'),
        call("get-sum", a=0.1, b=2**40),
        call("get-tiny-image"),
        call("get-annotated-message", messageType="error", includeImage=True),
        call("get-structured-content", location="Chicago"),
        call("get-resource-links", count=2),
        call("trigger-long-running-operation", duration=0.2, steps=2),
        call("trigger-sampling-request", prompt="Hello"),
        call("trigger-elicitation-request"),
        ("prompts/list", {}),
        ("prompts/get", {"name": "args-prompt", "arguments": {"city": "Porto"}}),
        ("completion/complete", {"ref": team, "argument": {"name": "department", "value": "E"}}),
        ("resources/list", {}),
        ("resources/templates/list", {}),
        ("resources/read", {"uri": "demo://resource/static/document/features.md"}),
    ]
    evidence = ["żółć", "a sampled answer", "Ada", "Engineering", "Porto", "Features"]
    return Server(folder, from_npm("everything"), script, evidence)


def filesystem(folder):
    (folder / "large.txt").write_text("A line of a large file.\n" * 15_000)
    note = str(folder / "nöte.txt")
    script = [
        LIST,
        call("write_file", path=note, content="one\ntwo\n"),
        call("edit_file", path=note, edits=[{"oldText": "two", "newText": "three"}]),
        call("read_text_file", path=note),
        call("read_text_file", path=str(folder / "large.txt")),
        call("read_text_file", path=str(folder / "absent.txt")),
        call("directory_tree", path=str(folder)),
        call("list_allowed_directories"),
    ]
    return Server(
        folder, from_npm("filesystem", folder), script, ["+three", "large file", "ENOENT"]
    )


def memory(folder):
    ada = {"name": "Ada", "entityType": "person", "observations": ["writes programs"]}
    script = [
        LIST,
        call("create_entities", entities=[ada]),
        call("search_nodes", query="programs"),
        call("delete_entities", entityNames=["Ada"]),
        call("read_graph"),
    ]
    env = {"MEMORY_FILE_PATH": str(folder / "memory.jsonl")}
    return Server(folder, from_npm("memory"), script, ["writes programs"], env)


def time(folder):
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    script = [
        LIST,
        call("convert_time", time="03:30", **zones),
        call("get_current_time", timezone="No/Where"),
    ]
    return Server(
        folder, from_pypi("time", "--local-timezone", "UTC"), script, ["12:30", "No/Where"]
    )


def git(folder):
    run = ["git", "-C", folder, "-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    (folder / "a.txt").write_text("before\n")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Plant a seed"]):
        subprocess.run([*run, *arguments], check=True)
    (folder / "a.txt").write_text("after\n")
    here = {"repo_path": str(folder)}
    script = [
        LIST,
        call("git_log", **here),
        call("git_add", files=["a.txt"], **here),
        call("git_diff_staged", **here),
        call("git_reset", **here),
        call("git_status", **here),
    ]
    command, env = from_pypi("git", "--repository", folder), {"PATH": str(TOOLS / "git/bin")}
    return Server(folder, command, script, ["Plant a seed", "+after"], env)


SERVERS = {make.__name__: make for make in (everything, filesystem, memory, time, git)}
