"""Loading the gateway's configuration: from a YAML file to a checked `Config`.

mtlsgw.settings has the types and reads them. This module adds the checks that the types cannot
make, and turns each `bridge:` into an ordinary backend.
"""

import re
from pathlib import Path

from msgspec.structs import replace

from mtlsgw.settings.documents import Location, parse_document, read_file, read_path
from mtlsgw.settings.model import Config, Settings
from pki.yaml_tree import Mapping, MappingEntry, Node, Scalar, as_items, is_blank

# A backend's name is part of selectors (files/read_*), tool names (files_read) and paths.
BACKEND_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


def load_config(path: Path) -> Config:
    """Read and check the file. Raises ConfigError."""
    source = read_file(path, "name the file with --config, or make one with `mtlsgw init`")
    return parse_config(path, source)


def parse_config(path: Path, source: bytes) -> Config:
    """The configuration that `source` would give if it were the file at `path`."""
    settings = parse_document(path, source, Settings, _check_backend_names, _check_crl_sources)
    crls = tuple(_crl_source(text, path.absolute().parent) for text in settings.trust.crl)
    settings = replace(settings, trust=replace(settings.trust, crl=crls))
    config = Config(path.absolute(), source, settings)
    if any(backend.bridge for backend in settings.backends.values()):
        from mtlsgw.bridge.load import with_bridges

        return with_bridges(config)
    return config


def _entry(node: Node, key: str) -> MappingEntry | None:
    return node.entries.get(key) if isinstance(node, Mapping) else None


def _check_backend_names(tree: Node, location: Location) -> None:
    section = _entry(tree, "backends")
    if not section or not isinstance(section.value, Mapping):
        return
    spellings: dict[str, str] = {}
    for name, entry in section.value.entries.items():
        here = location.key("backends", section.line).key(name, entry.line)
        if not BACKEND_NAME.fullmatch(name):
            here.add_error(
                "a backend's name is 1 to 64 of A-Z, a-z, 0-9, _ and -,"
                " and starts with a letter or a digit"
            )
        elif (other := spellings.setdefault(name.lower(), name)) != name:
            here.add_error(f"differs from {other!r} only in case, so they could share a folder")


def _check_crl_sources(tree: Node, location: Location) -> None:
    if (trust := _entry(tree, "trust")) and (crl := _entry(trust.value, "crl")):
        for node in as_items(crl.value):
            try:
                if isinstance(node, Scalar) and not is_blank(node):
                    _crl_source(node.text, location.folder)
            except ValueError as error:
                location.key("trust.crl", node.line).add_error(str(error))


def _crl_source(text: str, folder: Path) -> str:
    """An entry of `trust.crl` as an absolute path or an http(s) URL. Raises ValueError."""
    scheme, separator, rest = text.partition("://")
    if not separator:
        return str(read_path(text, folder))
    if scheme.lower() not in ("http", "https"):
        raise ValueError(f"{text!r} is neither a path nor an http(s) URL")
    return f"{scheme.lower()}://{rest}"
