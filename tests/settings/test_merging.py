"""Anchors and `<<` follow one rule in the configuration, a bridge file and a team file."""

from pathlib import Path

import pytest

from mtlsgw.bridge.load import parse_bridge
from mtlsgw.config import parse_config
from pki.ca.team import read_team
from pki.errors import UserError

# Each reader puts a mapping on line 2 of its kind of file, and returns what was read there.


def in_configuration(mapping):
    head = "{tls: {cert: c, key: k}, trust: {ca: c, crl: c}, backends: {b: {command: x, env:"
    source = f"{head}\n{mapping}}}}}}}".encode()
    return parse_config(Path("gateway.yaml"), source).settings.backends["b"].env


def in_bridge_file(mapping):
    head = "{agent: {name: n, exposes: {name: t}, http_bridge: {tool_name: t, url: 'http://api'"
    source = f"{head}, headers:\n{mapping}}}}}}}".encode()
    return parse_bridge(Path("api.yaml"), source).agent.http_bridge[0].headers


def in_team_file(mapping):
    Path("people.yaml").write_text(f"{{people: {{alice: {{tools: t, attr:\n{mapping}}}}}}}")
    return dict(read_team(Path("people.yaml"))[0].grant.attributes)


@pytest.fixture(params=[in_configuration, in_bridge_file, in_team_file])
def read(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ("{<<: {a: x, b: x}, b: y}", {"b": "y", "a": "x"}),
        ("{<<: [{a: x}, {b: y}]}", {"a": "x", "b": "y"}),
        ("{<<: [{a: x}, {a: y}], a: z}", {"a": "z"}),
        ("{<<: [{<<: &base {a: x}}, {<<: *base, b: y}]}", {"a": "x", "b": "y"}),
        ("{<<: [{a: &value x}, {a: *value}]}", {"a": "x"}),
    ],
)
def test_a_merge_that_drops_nothing_by_accident_is_read(read, mapping, expected):
    assert list(read(mapping).items()) == list(expected.items())


@pytest.mark.parametrize(
    "mapping",
    [
        "{<<: [{a: x},\n{a: y}]}",
        "{<<: [{a: x},\n{a: x}]}",
        "{<<: [&base {a: x},\n{<<: *base, a: y}]}",
        "{<<: {<<: [{a: x},\n{a: y}]}, a: z}",
    ],
)
def test_a_key_from_two_merged_mappings_must_be_written_out(read, mapping):
    message = "line 2: << brings in 'a' from both line 2 and line 3; write 'a' next to the <<"
    with pytest.raises(UserError, match=message):
        read(mapping)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ("{a: &value x, b: &value y, c: *value}", "&value is defined twice; rename one"),
        ("{<<: {a: x}, <<: {b: y}}", "'<<' is already set"),
        ("{<<: [x]}", "<< takes a mapping"),
    ],
)
def test_other_unclear_merges_are_refused(read, mapping, message):
    with pytest.raises(UserError, match=f"line 2: {message}"):
        read(mapping)
