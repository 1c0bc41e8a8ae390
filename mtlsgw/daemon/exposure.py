"""Finding credentials and keys that lie where others can read them. No message quotes one.

The configuration is archived with the audit log and in backups, and what is in it is not scrubbed.
So a credential there keeps it from being served. It still loads for the commands that mend or save
it, such as `secrets set`, `backup` and `restore`.
"""

import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mtlsgw.audit.format import key_path
from mtlsgw.sandbox.paths import CA_KEY
from mtlsgw.secrets.credentials import (
    Verdict,
    is_example,
    judge,
    reference_pattern,
    tokens_in,
    unmistakable,
)
from mtlsgw.settings.documents import DIALECT, ConfigError, read_path
from mtlsgw.settings.model import Config
from mtlsgw.settings.templates import references
from mtlsgw.store.keys import master_path
from pki.yaml_tree import Mapping, Node, Scalar, Sequence, read_tree

COMMENT = re.compile(r"(?<!\S)#.*")
REVOKE = "If a gateway has run with it, get a new one: the audit log's archive has the old."


class WrittenValue(NamedTuple):
    """One text in a backend's command, `env` or bridge file."""

    backend: str
    file: Path
    keys: tuple[str | int, ...]  # The keys and list indexes that lead to it.
    node: Scalar

    @property
    def where(self) -> str:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys)
        return f"{self.file}, line {self.node.line}: {name[1:]}"

    @property
    def name(self) -> str:
        """The variable's or the header's."""
        return next(key for key in reversed(self.keys) if isinstance(key, str))

    @property
    def is_argument(self) -> bool:
        return self.keys[:3] == ("backends", self.backend, "command")

    @property
    def is_sent(self) -> bool:
        """Whether it is for the server. The rest of a bridge file takes no secret."""
        return self.keys[0] == "backends" or self.keys[1] == "http_bridge"


# Credentials in the configuration.


def refuse_credentials(config: Config) -> None:
    """Raise ConfigError for each unmistakable credential, with the commands that store it."""
    taken = {name for each in config.settings.backends.values() for name in each.uses("secret")}
    problems, reported = [], set()
    for value in _written_values(config):
        text = value.node.text
        if value.is_sent:
            remedies = [f"{what}. {_remedy(config, value, taken)}" for what in unmistakable(text)]
        else:
            remedies = [f"a token. Delete it. {REVOKE}" for _ in tokens_in(text)]
        problems += [f"{value.where} holds {remedy}" for remedy in remedies]
        reported.update(tokens_in(text))
    for file, source in dict([(config.path, config.source), *_bridges(config).values()]).items():
        for number, line in enumerate(source.decode(errors="replace").split("\n"), 1):
            if set(tokens_in(" ".join(COMMENT.findall(line)))) - reported:
                problems.append(f"{file}, line {number}: a comment holds a token. Delete it.")
    if problems:
        raise ConfigError(problems)


def probable_credentials(config: Config) -> Iterator[str]:
    """A warning for each value that its name or its shape shows to be a credential."""
    for value in _written_values(config):
        text = value.node.text
        is_literal = not (
            references(text) or reference_pattern(text).search(text) or is_example(text)
        )
        if value.is_sent and is_literal and judge(value.name, text) == Verdict.CREDENTIAL:
            yield (
                f"{value.where} looks like a credential, and is archived and not scrubbed;"
                " if it is one, store it with `mtlsgw secrets set`"
            )


def _remedy(config: Config, value: WrittenValue, taken: set[str]) -> str:
    """How to move a credential into a secret, under a name that is not yet `taken`."""
    label = "credential" if value.is_argument or tokens_in(value.name) else value.name
    base = name = re.sub(r"[^a-z0-9]+", "-", f"{value.backend}-{label}".lower())[:100]
    number = 1
    while name in taken:
        name = f"{base}-{(number := number + 1)}"
    taken.add(name)
    template, option = f"{{{{secret:{name}}}}}", f"--config {shlex.quote(str(config.path))}"
    edit = f"Then write {template} in its place."
    if value.is_argument:
        edit = (
            "Then take it out of the command, which every process can read, and set the variable"
            f" that the server reads it from: `env: {{VARIABLE: {template}}}`."
        )
    steps = [
        "Store it:",
        f"mtlsgw secrets set {name} {option}",
        f"mtlsgw secrets grant {name} {value.backend} {option}",
        f"{edit} {REVOKE}",
    ]
    return "\n    ".join(steps)


def _written_values(config: Config) -> Iterator[WrittenValue]:
    for backend, entry in _backends(config).items():
        for key in ("command", "env"):
            if key in entry.entries:
                for keys, node in _scalars(entry.entries[key].value, ("backends", backend, key)):
                    yield WrittenValue(backend, config.path, keys, node)
    for backend, (file, source) in _bridges(config).items():
        for keys, node in _scalars(read_tree(source, [], DIALECT), ()):
            yield WrittenValue(backend, file, keys, node)


def _backends(config: Config) -> dict[str, Mapping]:
    """Each backend as it is written."""
    tree = read_tree(config.source, [], DIALECT)
    section = tree.entries.get("backends") if isinstance(tree, Mapping) else None
    entries = section.value.entries if section and isinstance(section.value, Mapping) else {}
    return {name: node for name, (_, node) in entries.items() if isinstance(node, Mapping)}


def _bridges(config: Config) -> dict[str, tuple[Path, bytes]]:
    """By backend: the path and the content of its bridge file."""
    found = {}
    for name, entry in _backends(config).items() if config.included else ():
        if source := config.included.get(f"backends.{name}.bridge"):
            written = entry.entries["bridge"].value
            assert isinstance(written, Scalar)
            found[name] = read_path(written.text, config.path.parent), source
    return found


def _scalars(
    node: Node, keys: tuple[str | int, ...]
) -> Iterator[tuple[tuple[str | int, ...], Scalar]]:
    if isinstance(node, Scalar):
        yield keys, node
    elif isinstance(node, Sequence):
        for index, item in enumerate(node.items):
            yield from _scalars(item, (*keys, index))
    else:
        for key, entry in node.entries.items():
            yield from _scalars(entry.value, (*keys, key))


# Keys on this host.


def readable_keys(config: Config) -> Iterator[str]:
    """An error for each private key whose mode lets every user read it."""
    settings = config.settings
    own = (settings.tls.key, master_path(settings.state_dir), key_path(settings.state_dir))
    for key in (*own, *_ca_key_files(config)):
        with suppress(OSError):  # One that is missing is reported by what needs it.
            if key.stat().st_mode & stat.S_IROTH:
                yield f"everyone may read {key}; run `chmod o-r {shlex.quote(str(key))}`"


def ca_keys(config: Config) -> Iterator[str]:
    """A warning for each CA's key that lies beside the gateway's files."""
    for key in _ca_key_files(config):
        yield (
            f"{key} is a CA's key, so whoever breaks into this host can issue any certificate;"
            " move the CA's folder to another machine, and keep copies of ca.pem and crl.pem here"
        )


def _ca_key_files(config: Config) -> list[Path]:
    trust = config.settings.trust
    files = [config.path, *trust.ca, *(Path(crl) for crl in trust.crl if os.path.isabs(crl))]
    folders = [config.path.parent / "ca", *(Path(os.path.realpath(file)).parent for file in files)]
    keys = {Path(os.path.realpath(folder / CA_KEY)) for folder in folders}
    return sorted(filter(os.path.isfile, keys))
