"""Selectors match what a plain reading of them says, and never a backend thought out of reach.

An input is lines: a backend, a tool, a tag, and then selectors.
"""

import re
from fnmatch import fnmatchcase

from mtlsgw.policy.selectors import Selection, SelectorTarget
from pki.errors import UserError
from pki.extension import check_grant
from pki.grant import Grant, Kind, parse_selector, selector_as_text
from tests.endurance.fuzz.oracle import fields

SEEDS = [
    b"files\nread_file\nops\nfiles/read_*\nweb_search",
    b"db\naba\nops\nd*/ab*ba\n*/a*b*a\ntag:ops",
    b"docs\na/b\nx\nresources:docs\nprompts:*\n*/a/b\ntool:tag:x",
]
WORDS = [b"*", b"/", b"\n", b"tag:", b"tool:", b"resources:", b"prompts:", b"?", b"[a-z]"]


def _like(pattern, text):
    return fnmatchcase(text, re.sub(r"[?[]", r"[\g<0>]", pattern))


def _matches(selector, backend, tool, tag):
    if selector.kind is not Kind.TOOL:
        return selector.kind is Kind.TAG and selector.value == tag
    if "/" not in selector.value:
        return selector.value == tool
    backends, tools = selector.value.split("/", 1)
    return _like(backends, backend) and _like(tools, tool)


def check(data):
    backend, tool, tag, rest = fields(data, 4)
    selectors = tuple(map(parse_selector, rest.split("\n")))
    try:
        check_grant(Grant(allow=selectors))
    except UserError:
        return
    assert all(parse_selector(selector_as_text(each)) == each for each in selectors)
    selection = Selection(selectors)
    wanted = [each for each in selectors if _matches(each, backend, tool, tag)]
    assert selection.tool(SelectorTarget(backend, tool, (tool,), {tag})) in (wanted or [None])
    for kind in (Kind.RESOURCES, Kind.PROMPTS):
        whole = [each for each in selectors if each.kind is kind and each.value in ("*", backend)]
        assert selection.whole(kind, backend) in (whole or [None])
        wanted += whole
    assert selection.may_match(backend, (tool[:1],), {tag}) or not wanted
