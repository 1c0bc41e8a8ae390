"""The manual describes the product as it is."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mtlsgw.daemon.loading import read_config
from mtlsgw.protocol.refusals import Reason
from mtlsgw.settings.backend import Backend
from mtlsgw.settings.documents import parse_document
from mtlsgw.settings.model import Limits, Settings
from tests.docs import command_reference
from tests.support.gateway import BIN, eventually, free_port

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


def page(name):
    return (ROOT / "docs" / "reference" / f"{name}.md").read_text()


def test_every_reason_can_be_looked_up():
    named = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]+", page("troubleshooting"))))
    assert {reason.value for reason in Reason} - set(named) == set()


@pytest.mark.parametrize("section", [Settings, Backend, Limits])
def test_every_key_is_in_the_reference(section):
    assert [
        key for key in section.__struct_fields__ if f"`{key}`" not in page("configuration")
    ] == []


def test_the_stated_limits_are_the_defaults():
    rows = re.findall(
        r"(?m)^\| `(\w+)` \| `(\S+)` \|", page("configuration").partition("## Limits")[2]
    )
    source = "".join(f"{key}: {value}\n" for key, value in rows).encode()
    assert len(rows) == len(Limits.__struct_fields__)
    assert parse_document(ROOT / "limits.yaml", source, Limits) == Limits()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a clone")
def test_every_page_that_a_tracked_file_mentions_exists():
    examples = {"docs/index.md"}  # A file in someone else's repository, in the Gitea pack.
    search = ["git", "grep", "-I", "--only-matching", "-E", r"docs/[[:alnum:]_/-]+\.md"]
    mentions = subprocess.check_output(search, cwd=ROOT, text=True).splitlines()
    pages = {str(path.relative_to(ROOT)) for path in MANUAL} | examples
    assert [line for line in mentions if line.rpartition(":")[2] not in pages] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in MANUAL if f"({p.relative_to(ROOT)})" not in readme] == []


def test_every_page_is_in_one_of_the_three_folders():
    assert {path.parent.name for path in MANUAL} == {"how-to", "reference", "internals"}


def test_the_command_reference_is_current():
    current = command_reference.PAGE.read_text("utf-8") == command_reference.render()
    assert current, "docs/reference/commands.md is stale; run `make docs`"


def test_the_command_reference_is_the_same_in_any_environment(tmp_path):
    script = "from tests.docs.command_reference import render; print(ascii(render()))"
    variables = re.findall(r"MTLSGW_\w+", command_reference.render())
    env = dict.fromkeys([*variables, "HOME"], str(tmp_path))
    env |= {"COLUMNS": "40", "LC_ALL": "C", "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env)
    assert printed.decode().strip() == ascii(command_reference.render())


def test_make_help_lists_every_target():
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("tests/*/*.mk")])
    listed = subprocess.check_output(["make", "--no-print-directory"], cwd=ROOT, text=True)
    targets = re.findall(r"(?m)^(\w[\w-]*):(?!=)", rules)
    assert sorted(re.findall(r"(?m)^(\S+) +\S", listed)) == sorted(targets)


@pytest.mark.parametrize("sample", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_every_sample_loads(sample, gateway):
    text = sample.read_text()
    if re.search("(?m)^agent:", text):
        gateway.configure(name="test", backends={"pack": {"bridge": str(sample)}})
        assert read_config(gateway.config).settings.backends["pack"].command
    elif re.search("(?m)^groups:", text):
        assert "mtlsgw_" in text  # Alert rules, which `make systemd` gives to promtool.
    else:
        assert read_config(Path(shutil.copy(sample, gateway.config))).settings.tls.cert


def test_the_quick_start_word_for_word(tmp_path):
    """But for the port, which something else on this machine may have."""
    address = f"127.0.0.1:{free_port()}"
    section = (ROOT / "README.md").read_text().partition("## Quick start")[2].partition("\n## ")[0]
    first, second = re.findall(r"(?s)```sh\n(.*?)```", section.replace("127.0.0.1:8443", address))
    first = first.replace("init gw", f"init gw --listen {address}").replace(
        "mtlsgw serve", "exec mtlsgw serve"
    )
    shell = {"env": os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}, "text": True}
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(
            ["sh", "-ec", first], cwd=tmp_path, stdout=log, stderr=log, **shell
        )
    try:
        eventually(lambda: server.poll() or "listening on" in (tmp_path / "log").read_text(), 90)
        for line in second.splitlines():
            done = subprocess.run(
                line, shell=True, cwd=tmp_path / "gw", capture_output=True, **shell
            )
            refusal = line.partition("# refused: ")[2]
            assert (done.returncode != 0) == bool(refusal), (line, done.stderr)
            assert refusal in done.stderr
    finally:
        server.terminate()
        server.wait()
    assert re.search(r"alice.*web_search.*revoked|alice.*revoked.*web_search", done.stdout)
