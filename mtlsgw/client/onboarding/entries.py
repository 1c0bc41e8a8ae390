"""Adds the gateway's entry to an MCP client's configuration file, in JSON or TOML."""

import codecs
import itertools
import re
import stat
import sys
import sysconfig
import tomllib
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from mtlsgw.client.onboarding import jsonc
from mtlsgw.client.onboarding.apps import ClientApp
from mtlsgw.protocol.messages import member
from pki.errors import UserError
from pki.files import replace_file, write_new_key

BOM = codecs.BOM_UTF8.decode()


def entry_for(app: ClientApp, identity: Path, passphrase_file: Path | None) -> dict[str, Any]:
    """The entry that starts `mtlsgw connect`.

    Its paths are absolute, because clients start it from any folder and with a bare environment.
    """
    command, *args = (*_program(), "connect", "--identity", str(identity))
    if passphrase_file:
        args += ["--passphrase-file", str(passphrase_file.absolute())]
    return ({"type": "stdio"} if app.states_type else {}) | {"command": command, "args": args}


def _program() -> list[str]:
    name = "mtlsgw.exe" if sys.platform == "win32" else "mtlsgw"
    script = Path(sysconfig.get_path("scripts"), name)
    # Without -P, Python would import from whatever folder the client has open.
    return [str(script)] if script.exists() else [sys.executable, "-P", "-m", "mtlsgw"]


def render(app: ClientApp, name: str, entry: dict[str, Any]) -> str:
    """The entry as text in the client's format, for the user to paste."""
    return _set(app, "", [app.section, name], entry)


class Configuration:
    """A client's configuration file. Only the gateway's entry changes; comments and layout stay."""

    def __init__(self, app: ClientApp, path: Path) -> None:
        self._app = app
        self.path = path.resolve()  # If it is a symbolic link, edit its target and keep the link.
        self._saved = self.path.read_bytes() if self.path.exists() else None
        try:
            text = (self._saved or b"").decode()
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        self._bom = BOM if text.startswith(BOM) else ""
        self._text = text.removeprefix(BOM)

    def merge(self, name: str, entry: dict[str, Any], identity: Path, replace: bool) -> None:
        """Add or update the entry, in memory. Raises UserError if that cannot be done safely.

        The edited text is parsed again, to check that nothing else has changed.
        """
        place = [self._app.section, name]
        expected = self._parse(self._text)
        existing = member(expected, *place)
        args = member(existing, "args")
        if isinstance(args, list) and str(identity) in args:
            # An earlier `setup` wrote this entry. Keep any keys that the user has added.
            changes = [
                ([*place, key], new) for key, new in entry.items() if existing.get(key) != new
            ]
            entry = existing | entry
        elif existing is None or replace:
            changes = [(place, entry)]
        else:
            raise UserError(
                f"{self.path} already has another server named {name!r}; "
                "choose a different --name, or pass --replace"
            )
        for path, value in changes:
            self._text = _set(self._app, self._text, path, value)
        expected[self._app.section] = (expected.get(self._app.section) or {}) | {name: entry}
        if self._parse(self._text) != expected:
            raise self._cannot_change("its layout is unusual")

    def save(self) -> Path | None:
        """Write the file if it has changed. Returns the path of the backup, if one was made."""
        content = (self._bom + self._text).encode()
        if content == self._saved:
            return None
        if self._saved is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self.path, content, 0o600)
            return None
        names = (f"{self.path.name}.{number}.bak" for number in itertools.count(1))
        backup = next(path for path in map(self.path.with_name, names) if not path.exists())
        write_new_key(backup, self._saved)  # Private, as other entries often hold tokens.
        replace_file(self.path, content, stat.S_IMODE(self.path.stat().st_mode))
        return backup

    def _parse(self, text: str) -> dict[str, Any]:
        try:
            document = tomllib.loads(text) if self._app.is_toml else jsonc.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._cannot_change(f"it has an error ({error})") from None
        section = member(document, self._app.section)
        if not isinstance(document, dict) or not isinstance(section, dict | None):
            raise self._cannot_change(f"it is not an object with {self._app.section} by name")
        return document

    def _cannot_change(self, why: str) -> UserError:
        return UserError(
            f"{self.path} was left alone, since {why}; fix it, or add what --print shows by hand"
        )


def _set(app: ClientApp, text: str, path: list[str], value: Any) -> str:
    if not app.is_toml:
        return jsonc.set_member(text, path, value)
    changed = _set_in_toml(text, path, value)
    return re.sub(r"\r?\n", "\r\n", changed) if "\r\n" in text else changed


def _set_in_toml(text: str, path: list[str], value: Any) -> str:
    document = tomlkit.parse(text)
    table = member(document, *path[:-1])
    if isinstance(table, InlineTable) and isinstance(value, dict):
        value, fields = tomlkit.inline_table(), value
        value.update(fields)
    elif len(path) == 2 and member(table, path[1]) is None:
        # Append the new table. Anywhere else, the keys that follow it would become part of it.
        addition = tomlkit.dumps({path[0]: {path[1]: value}})
        return f"{text.rstrip()}\n\n{addition}" if text.strip() else addition
    table[path[-1]] = value
    return tomlkit.dumps(document)
