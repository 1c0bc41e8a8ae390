"""The `under` and `hosts` rules, which limit the paths and URLs that arguments may name.

The gateway checks a value, but the backend interprets it. So both rules accept only plain forms
that every parser reads alike, and refuse the rest.

Nothing here reads the file system. The caller resolves the paths that `Folders.to_resolve` lists,
and passes the results to `Folders.admit`.
"""

import ipaddress
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mtlsgw.policy.values import as_list, quoted

# The `under` rule

MAX_LENGTH = 4095
MAX_PATHS = 1000

# What a backend may interpret differently from the kernel: control characters, backslashes, `..`
# (removed before or after links are followed), and blanks or quotes at the end, which some trim.
AMBIGUOUS = re.compile(r"""[\x00-\x1f\x7f\\]|/\.\.(?:/|\Z)|[\s\ufeff"'][/.]*\Z""")


class Folders:
    """An `under` rule. A relative root starts at `base`. Raises ValueError for an unusable root."""

    def __init__(self, roots: Sequence[Any], base: Path) -> None:
        if not roots or not all(isinstance(root, str) and root[:1] not in "~" for root in roots):
            raise ValueError("under takes a folder or a list of them, such as /srv/docs; no ~")
        self._roots = [posixpath.normpath(base / root).replace("//", "/") for root in roots]
        if unusable := [root for root in self._roots if not _is_plain(root)]:
            raise ValueError(
                f"under cannot use {quoted(unusable[0])}; name a plain, absolute folder"
            )
        self.expected = f"an absolute path inside {' or '.join(self._roots)}, without '..'"

    def to_resolve(self, value: Any) -> list[str]:
        """The paths that `admit` needs resolved: the roots, the value's paths and their parents."""
        paths = _plain_paths(value)
        return [*self._roots, *paths, *map(_parent, paths)] if paths else []

    def admit(self, value: Any, resolved: Mapping[str, str]) -> bool:
        """Whether the value is a path, or a non-empty list of paths, each inside some root."""
        paths = _plain_paths(value)
        return bool(paths) and all(
            any(_contains(root, path, resolved) for root in self._roots) for path in paths
        )


def _contains(root: str, path: str, resolved: Mapping[str, str]) -> bool:
    """Whether a path is inside the root, both as written and resolved. False if not resolved."""
    real_root = resolved.get(root)
    if real_root is None:
        return False
    if path in (root, real_root):
        return True
    # The parent must be inside too, because moving or deleting a link changes the link's folder.
    return (
        (_inside(path, root) or _inside(path, real_root))
        and _inside(resolved.get(path), real_root)
        and _inside(resolved.get(_parent(path)), real_root)
    )


def _inside(path: str | None, folder: str) -> bool:
    return path is not None and (path == folder or path.startswith(folder.rstrip("/") + "/"))


def _plain_paths(value: Any) -> list[str]:
    """The value's paths, normalized. Empty unless it is one plain path or a list of them."""
    paths = as_list(value)
    if len(paths) > MAX_PATHS or not all(isinstance(p, str) and _is_plain(p) for p in paths):
        return []
    return [_normalize(path) for path in paths]


def _is_plain(path: str) -> bool:
    if len(path) > MAX_LENGTH or not path.startswith("/") or AMBIGUOUS.search(path):
        return False
    return "%" not in path or ".." not in re.split(r"[/\\]", unquote(path))


def _normalize(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def _parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


# The `hosts` rule

MAX_URLS = 1000
DEFAULT_PORTS = {"http": "80", "https": "443"}

LABEL = r"[a-z0-9_-]{1,63}"
# A last label that starts with a digit would make parsers read the whole name as an address.
DOMAIN = rf"(?:{LABEL}\.){{0,126}}[a-z][a-z0-9_-]{{0,62}}"
ADDRESS = r"[0-9.]{7,15}|\[[0-9a-f:]{2,39}\]"
PORT = r"(?::([1-9][0-9]{0,4}))?"
# Some parsers look for user-info beyond a ? or # that follows the host directly.
AFTER_HOST = r"(?:/[^\x00-\x20\x7f\\]*+|[?#][^\x00-\x20\x7f\\@]*+)?"
URL = re.compile(rf"(https?)://({DOMAIN}|{ADDRESS}){PORT}{AFTER_HOST}", re.ASCII | re.IGNORECASE)
ENTRY = re.compile(rf"(?:(https?)://)?((?:\*\.)?{DOMAIN}|{ADDRESS}){PORT}/?", re.ASCII)


class Hosts:
    """A `hosts` rule. Raises ValueError for an entry that is not a host."""

    def __init__(self, entries: Sequence[str]) -> None:
        if not entries:
            raise ValueError("hosts is empty; name at least one host")
        self._origins = {origin for entry in entries for origin in _origins(entry)}
        self._wildcards = [(s, host[1:], p) for s, host, p in self._origins if host[0] == "*"]
        self.expected = f"an http(s) URL on {' or '.join(entries)}, with no user name or other port"

    def admit(self, value: Any, resolved: Mapping[str, str]) -> bool:
        """Whether the value is a URL, or a non-empty list of URLs, each on an allowed host.

        `resolved` is unused. It is there so that this can be called like `Folders.admit`.
        """
        urls = as_list(value)
        return 0 < len(urls) <= MAX_URLS and all(map(self._admits, urls))

    def _admits(self, url: Any) -> bool:
        if not isinstance(url, str) or not (match := URL.fullmatch(url)):
            return False
        scheme, host = match[1].lower(), match[2].lower()
        port = match[3] or DEFAULT_PORTS[scheme]
        return (scheme, host, port) in self._origins or any(
            s == scheme and p == port and host.endswith(suffix) for s, suffix, p in self._wildcards
        )


def _origins(entry: Any) -> list[tuple[str, str, str]]:
    """Each scheme, host and port that an entry allows."""
    match = ENTRY.fullmatch(entry.lower()) if isinstance(entry, str) and entry.isascii() else None
    if not match or int(match[3] or 0) > 65535:
        raise ValueError(
            f"{quoted(entry)} is not a host; write it in ASCII, as in example.com,"
            " '*.example.com', example.com:8443 or https://example.com"
        )
    if re.fullmatch(ADDRESS, match[2]):
        ipaddress.ip_address(match[2].strip("[]"))
    schemes = [match[1]] if match[1] else list(DEFAULT_PORTS)
    return [(scheme, match[2], match[3] or DEFAULT_PORTS[scheme]) for scheme in schemes]
