"""No value from a certificate changes the structure of the text, path, pattern or host around it.

An input is three lines: a value, a text to try against the rule that holds it, and a template.
"""

import posixpath
from contextlib import suppress
from urllib.parse import urlsplit

import jsonschema_rs

from mtlsgw.policy.arguments import bind
from mtlsgw.policy.locations import Hosts
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.templates import expand, references
from pki.errors import UserError
from pki.names import check_text
from tests.endurance.fuzz.oracle import fields

SEEDS = [
    b"alice\nhttps://alice.example.com/a?b\n/srv/{{cert:name}}/{{ home }}",
    b"a.c|d\nabc\n{{{secret:a}}}{{token : sub}}",
    b"{{secret:key}}\n..\n{{cert:a}}{{cert:b}}",
    b"-12.5\nhttp://x.example.com:80@evil.test\n{{",
]
WORDS = [b"{{", b"}}", b"cert:", b"..", b"/", b"\\", b"(?i)", b"[^a]", b".example.com", b"@", b"#"]


def check(data):
    value, probe, template = fields(data, 3)
    _check_expansion(template, value)
    with suppress(UserError):
        check_text(value, "the value")
        for rule in (_check_path, _check_pattern, _check_host, _check_number):
            with suppress(Refused):
                rule(lambda schema: bind(schema, {("cert", "v"): value}), value, probe)


def _check_expansion(template, value):
    asked = []
    expanded = expand(template, lambda *reference: asked.append(reference) or value)
    assert asked == references(template)
    assert expanded == expand(template, lambda *_: "\ud800").replace("\ud800", value)


def _check_path(bound, value, probe):
    path = bound({"under": "/srv/{{cert:v}}/drafts"})["under"]
    assert posixpath.normpath(path).split("/") == ["", "srv", value, "drafts"]
    assert not value.startswith(("-", "~"))


def _check_pattern(bound, value, probe):
    matches = jsonschema_rs.validator_for(bound({"pattern": "^{{cert:v}}$"})).is_valid
    assert matches(value)
    assert matches(probe) == (probe == value)


def _check_host(bound, value, probe):
    hosts = Hosts(bound({"hosts": ["{{cert:v}}.example.com"]})["hosts"])
    assert hosts.admit(f"https://{value}.example.com/", {})
    if hosts.admit(probe, {}):
        assert urlsplit(probe).hostname.split(".") == [value.lower(), "example", "com"]


def _check_number(bound, value, probe):
    assert float(bound({"maximum": "{{cert:v}}"})["maximum"]) == float(value)
