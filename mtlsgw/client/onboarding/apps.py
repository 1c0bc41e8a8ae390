"""The MCP clients that `mtlsgw setup` supports, and where each keeps its configuration."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ClientApp:
    """An MCP client, and the format of its configuration file."""

    title: str
    locate: Callable[[], Path]  # Returns the file's path on this machine.
    section: str = "mcpServers"  # The key under which it lists servers.
    states_type: bool = False  # Whether an entry needs `type: stdio`.
    is_toml: bool = False


def _folder(variable: str, default: str = "") -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def _app_data() -> Path:
    """Where Electron applications keep their settings."""
    if sys.platform == "win32":
        return _folder("APPDATA", "AppData/Roaming")
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support"
    return _folder("XDG_CONFIG_HOME", ".config")


def _claude_desktop() -> Path:
    usual = _app_data() / "Claude/claude_desktop_config.json"
    if sys.platform == "win32":
        # An MSIX install has a private copy of the file, and reads the usual one only without it.
        packages = _folder("LOCALAPPDATA", "AppData/Local") / "Packages"
        for folder in packages.glob("Claude_*/LocalCache/Roaming/Claude"):
            if (folder / usual.name).exists() or not usual.exists():
                return folder / usual.name
    return usual


APPS = {
    "claude-desktop": ClientApp("Claude Desktop", _claude_desktop),
    "claude-code": ClientApp(
        "Claude Code", lambda: _folder("CLAUDE_CONFIG_DIR") / ".claude.json", states_type=True
    ),
    "cursor": ClientApp("Cursor", lambda: Path.home() / ".cursor/mcp.json"),
    "vscode": ClientApp(
        "VS Code", lambda: _app_data() / "Code/User/mcp.json", "servers", states_type=True
    ),
    "codex": ClientApp(
        "Codex",
        lambda: _folder("CODEX_HOME", ".codex") / "config.toml",
        "mcp_servers",
        is_toml=True,
    ),
    "gemini": ClientApp("Gemini CLI", lambda: _folder("GEMINI_CLI_HOME") / ".gemini/settings.json"),
}
