"""Configuration files as people write them: the clean result, or a message that names the cause."""

import json
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Any

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mtlsgw.config import load_config, parse_config
from mtlsgw.settings.backend import Sandbox
from mtlsgw.settings.documents import MAX_FILE_SIZE, ConfigError, parse_document
from mtlsgw.settings.rules import Redact
from mtlsgw.settings.units import Address, Rate, Section

HEAD = "tls: {cert: server/cert.pem, key: server/key.pem}\ntrust: {ca: ca.pem, crl: crl.pem}\n"
FULL = (
    HEAD
    + """\
name: café  # A comment.
limits:
  rate: 600/min

backends:
  files:
    command: [server, "/srv/{{cert:name}}"]
    env:
      GREETING: grüß dich
    timeout: 5m
"""
)


def parse(text):
    source = text if isinstance(text, bytes) else text.encode()
    return parse_config(Path("/etc/gw/gateway.yaml"), source).settings


def problems(text):
    with pytest.raises(ConfigError) as caught:
        parse(text)
    return [problem.removeprefix("/etc/gw/gateway.yaml, ") for problem in caught.value.problems]


def with_backend(lines):
    """The given lines start on line 6."""
    indented = "".join(f"    {line}\n" for line in lines.splitlines())
    return f"{HEAD}backends:\n  b:\n    command: [server]\n{indented}"


def backend(lines):
    return parse(with_backend(lines)).backends["b"]


def free_form(value):
    rule = backend(f"tools:\n  t:\n    arguments:\n      a:\n        const: {value}").tools["t"]
    return rule.arguments["a"]["const"]


def test_values_get_their_types():
    loaded = parse(FULL + "listen: '[::]:443'\n")
    assert (loaded.name, loaded.listen) == ("café", Address("::", 443))
    assert loaded.limits.rate == Rate(600, 60)
    assert loaded.backends["files"].timeout == 300


def test_paths_start_at_the_file_and_so_do_defaults(tmp_path, monkeypatch):
    (tmp_path / "etc").mkdir()
    text = HEAD.replace("crl.pem", "[crl.pem, HTTPS://pki.example/crl.der, ~/crl.pem]")
    (tmp_path / "etc/gateway.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    config = load_config(Path("etc/gateway.yaml"))
    assert (config.path, config.source) == (tmp_path / "etc/gateway.yaml", text.encode())
    assert config.settings.trust.ca == (tmp_path / "etc/ca.pem",)
    assert config.settings.state_dir == tmp_path / "etc/state"
    assert config.settings.trust.crl == (
        f"{tmp_path}/etc/crl.pem",
        "https://pki.example/crl.der",
        f"{Path.home()}/crl.pem",
    )


@pytest.mark.parametrize(
    "saved",
    [
        FULL.replace("\n", "\r\n"),
        FULL.replace("\n", "\r"),
        FULL.replace("\n", "  \n"),
        FULL.replace("\n", "\t\r\n"),
        FULL.replace(": ", ":\t"),
        FULL.replace(": ", ":\u00a0").replace("  ", "\u00a0 "),
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.rstrip(),
        f"---\n{FULL}---\n",
        FULL.replace('"', ""),
        json.dumps(yaml.safe_load(FULL), indent=2),
    ],
    ids=range(12),
)
def test_how_it_was_saved_changes_nothing(saved):
    assert parse(saved) == parse(FULL)


@pytest.mark.parametrize(
    "text",
    [
        *["no", "off", "true", "null", "~", "0123", "0x1F", "1:30", "1.10", "1e3", "2027-01-02"],
        *["{{home}}", "{{home}}/db", "{{ cert: name }}", "Bearer {{secret:token}}"],
    ],
)
def test_text_stays_as_typed(text):
    assert backend(f"env:\n  A: {text}").env == {"A": text}
    assert backend(f"env: {{A: {text}, 0123: b}}").env == {"A": text, "0123": "b"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(same, same) for same in ["no", "on", "0123", "1:30", "2027-01-02", "1_000", ".inf"]],
        *[("'5'", "5"), ("5", 5), ("-2.5", -2.5), ("True", True), ("null", None)],
        ("9007199254740993", 2**53 + 1),
        ("[NO, 1, {on: {{cert:name}}}]", ["NO", 1, {"on": "{{cert:name}}"}]),
    ],
)
def test_free_form_values_are_read_as_in_json(text, expected):
    assert repr(free_form(text)) == repr(expected)


def test_unions_follow_the_shape_of_the_value():
    assert backend("sandbox: off").sandbox == "off"
    assert backend("sandbox: {connect: 443}").sandbox == Sandbox(connect=(443,))
    assert backend("sandbox:").sandbox == Sandbox()
    assert backend("timeout: null").timeout is None
    tools = backend("tools: {a: {redact: x}, b: {redact: [x]}, c: {redact: {fields: x}}}").tools
    assert [rule.redact for rule in tools.values()] == [("x",), ("x",), Redact(fields=("x",))]


@pytest.mark.parametrize(
    ("lines", "line", "words"),
    [
        ("sharred: true", 6, "backends.b.sharred: unknown key; did you mean 'shared'?"),
        ("Shared: true", 6, "did you mean 'shared'?"),
        ("zzz: 1", 6, "the keys here are command"),
        ("sandbox:\nconnect: [443]", 7, "it belongs under 'sandbox'"),
        ("shared: true\nshared: false", 7, "'shared' is already set on line 6"),
        ("shared: maybe", 6, "neither true nor false"),
        ("timeout: 30", 6, "write a unit"),
        ("sandbox: false", 6, "write off"),
        ("sandbox:\n  connect:", 7, "has no value"),
        ("sandbox:\n  connect:\n    - 443\n    - 0443", 9, "connect[1]: '0443' is not a whole"),
        ("tools: {t: {access: raed}}", 6, "did you mean 'read'?"),
        ("tools: {t: {redact: 'a', access: }}", 6, "has no value"),
        ("tools:\n  t:\n    redact: password, token", 8, "write [first, second]"),
        ("tools:\n  *: {}", 7, "put quotes around a value that starts with *"),
        ("tools: {t: {arguments: {a: {maximum: 1e999}}}}", 6, "too large"),
        ("env: {PORT:8080}", 6, "after a colon and a space"),
        ("env: [A=1]", 6, "expected keys with values, found a list"),
        ("env: {A: {b: c}}", 6, "expected a single value"),
        ("env: {A: !secret token}", 6, "tags are not read"),
        ("env: {A: {{a b c}}}", 6, "put quotes around it"),
        ('prefix: "\\0"', 6, "NUL"),
        ('cwd: "C:\\data"', 6, "single quotes"),
        ("prefix: \u201cb_\u201d", 6, "U+201C"),
        ("prefix: b_\u200b", 6, "U+200B"),
        ("prefix: b\x1b", 6, "U+001B"),
        ("prefix: 'b_\nshared: true", 6, "closing quote"),
        ("tags: [a, b\nshared: true", 6, "brackets"),
        ("tags:\n  - a\n   - b", 7, "line its dash up"),
        ("env:\n\tA: b", 7, "not tabs"),
        ("tags: &loop [*loop]", 6, "no finished &loop"),
    ],
)
def test_a_mistake_is_named_with_its_line(lines, line, words):
    [problem] = problems(with_backend(lines))
    assert problem.startswith(f"line {line}: ")
    assert words in problem


def test_all_problems_come_at_once_in_order():
    text = HEAD + "limits: {children: 0}\nlisten: 80\nbackends:\n  a/b: {comand: x}\n  c: {}\n"
    assert [problem.split(": ")[:2] for problem in problems(text)] == [
        ["line 3", "limits.children"],
        ["line 4", "listen"],
        ["line 6", "backends.a/b.comand"],
        ["line 6", "backends.a/b"],
        ["line 7", "backends.c"],
    ]


def test_a_wrong_crl_address_is_one_of_them():
    first, second = problems(HEAD.replace("crl.pem", "ldap://pki") + "listen: 80\n")
    assert first.startswith("line 2: trust.crl: 'ldap://pki' is neither")
    assert second.startswith("line 3")


@pytest.mark.parametrize("name", ["..", "a*", "-a", "a b", "é", "", "x" * 65, "Files"])
def test_backend_names_fit_selectors_and_paths(name):
    [problem] = problems(f"{FULL}  '{name}': {{command: x}}\n")
    assert problem.startswith("line 13: backends")


def test_whole_file_mistakes():
    assert problems("") == ["line 1: 'tls' is missing", "line 1: 'trust' is missing"]
    assert problems(FULL.encode("cp1252"))[0].startswith("line 3: this is not UTF-8")
    assert problems(f"{HEAD}---\nname: x")[0].startswith("line 4: a second document")


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(ConfigError, match="mtlsgw init"):
        load_config(tmp_path / "gateway.yaml")
    (tmp_path / "big.yaml").write_bytes(b"#" * (MAX_FILE_SIZE + 1))
    with pytest.raises(ConfigError, match="larger than"):
        load_config(tmp_path / "big.yaml")


def test_anchors_and_merges():
    text = "backends:\n  a: &base {command: x, prefix: a_}\n  b: {prefix: b_, <<: *base}\n"
    merged = parse(HEAD + text).backends["b"]
    assert (merged.command, merged.prefix) == (("x",), "b_")


def test_aliases_and_nesting_are_bounded():
    doubling = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))
    assert "aliases repeat more than" in problems(f"a0: &a0 x\n{doubling}")[0]
    deepening = "".join(f"a{n + 1}: &a{n + 1} [[[[*a{n}]]]]\n" for n in range(50))
    assert "nested more than" in problems(f"a0: &a0 x\n{deepening}")[0]
    assert "nested more than" in problems("[" * 100_000)[0]


class Window(Section, frozen=True):
    low: int = 0
    high: int = 0
    log: Path = Path("window.log")

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("low is above high")


class Document(Section, frozen=True):
    window: Window = Window()
    optional: Window | None = None
    networks: tuple[IPv4Network | IPv6Network, ...] = ()
    anything: Any = None


def test_any_document_is_read_by_its_types(tmp_path):
    (tmp_path / "d.yaml").write_text("networks: [10.0.0.0/8, '::1/128']")
    document = parse_document(tmp_path / "d.yaml", (tmp_path / "d.yaml").read_bytes(), Document)
    assert document.networks == (IPv4Network("10.0.0.0/8"), IPv6Network("::1/128"))
    assert (document.window.log, document.optional) == (tmp_path / "window.log", None)


def test_a_sections_own_error_gets_the_sections_line(tmp_path):
    (tmp_path / "d.yaml").write_text("\noptional:\n  low: 2\n  high: 1\n")
    with pytest.raises(ConfigError, match="line 2: optional: low is above high"):
        parse_document(tmp_path / "d.yaml", (tmp_path / "d.yaml").read_bytes(), Document)


WORDS = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(JSON)
def test_json_means_what_it_says(value):
    assert free_form(json.dumps(value, ensure_ascii=False)) == value


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, len(FULL)), st.integers(0, 9), st.text("{}[]:,-&*!|>'\"#%?<\\U \t\nx0"))
def test_no_edit_gives_a_traceback(start, length, typed):
    try:
        assert parse(FULL[:start] + typed + FULL[start + length :]).tls
    except ConfigError as error:
        assert all(", line " in problem for problem in error.problems)


@pytest.mark.parametrize(
    "typed",
    ["{{cert:name}", "{cert:name}}", "{cert:name}", "{{cert.name}}", "{{secret:a b}}", "{{home}"],
)
def test_a_mistyped_template_is_not_taken_for_text(typed):
    [problem] = problems(with_backend(f"env: {{DB: '/srv/{typed}/db'}}"))
    assert problem.startswith("line 6: a template here is mistyped")


@pytest.mark.parametrize("text", ['{"token":"x"}', "${token:-x}", "{{.Name}}", "{{{cert:name}}}"])
def test_other_braces_are_left_alone(text):
    [backend] = parse(with_backend(f"env: {{A: '{text}'}}")).backends.values()
    assert backend.env == {"A": text}


@pytest.mark.parametrize(
    ("line", "words"), [("args: [-y]", "go in 'command'"), ("timeout: 0s", "timeout is zero")]
)
def test_habits_from_other_programs_get_advice(line, words):
    assert words in problems(with_backend(line))[0]


def test_keeping_the_audit_log_for_no_time_is_not_read_as_forever():
    assert "keep is zero" in problems(HEAD + "audit: {keep: 0d}")[0]
