"""Which gateway a client command connects to, and with which identity files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pki.errors import UserError

MCP_PATH = "/mcp"


@dataclass(frozen=True, slots=True)
class GatewayAddress:
    """A gateway's host, in ASCII, and its port."""

    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> Self:
        """Read `https://host:port`, with or without the scheme and `/mcp`."""
        text = url.strip()
        try:
            parts = urlsplit(text if "://" in text else f"https://{text}")
            host = (parts.hostname or "").encode("idna").decode()
            port = 443 if parts.port is None else parts.port
        except ValueError:
            host = ""
        if not host or not host.isprintable() or " " in host:
            raise UserError(f"{url!r:.200} is not a URL; write it as https://HOST:PORT")
        address = cls(host, port)
        if parts.scheme != "https":
            raise UserError(f"{text}: a gateway speaks only HTTPS; use {address}")
        if parts.path.rstrip("/") not in ("", MCP_PATH) or parts.query or parts.username:
            raise UserError(f"a gateway's URL has no user, query or other path; use {address}")
        return address

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"https://{self.authority}"


@dataclass(frozen=True, slots=True)
class Target:
    """A gateway's address and the files to connect with. `may_prompt` is for a passphrase."""

    address: GatewayAddress
    cert: Path
    key: Path
    ca: Path
    passphrase_file: Path | None = None
    token_file: Path | None = None
    may_prompt: bool = False

    @classmethod
    def of(
        cls,
        identity: Path | None = None,
        url: str | None = None,
        *,
        cert: Path | None = None,
        key: Path | None = None,
        ca: Path | None = None,
        passphrase_file: Path | None = None,
        token_file: Path | None = None,
        may_prompt: bool = False,
    ) -> Self:
        """Build a target from options. The `identity` folder supplies whatever is not given."""
        if identity is not None:
            _require_folder(identity)
            cert, key = cert or identity / "cert.pem", key or identity / "key.pem"
            ca, url = ca or identity / "ca.pem", url or remembered_url(identity)
        if not (cert and key and ca):
            raise UserError("say who you are: pass --identity DIR, or --cert, --key and --ca")
        if not url:
            raise UserError("say where the gateway is: pass --url https://HOST:PORT")
        address = GatewayAddress.parse(url)
        return cls(address, cert, key, ca, passphrase_file, token_file, may_prompt)


def remembered_url(identity: Path) -> str | None:
    """The URL that is stored in an identity folder, or None."""
    try:
        return (identity / "url").read_text("utf-8-sig", "replace").strip()
    except FileNotFoundError:
        return None


def _require_folder(identity: Path) -> None:
    if identity.suffix == ".zip" and identity.is_file():
        raise UserError(f"{identity} is not a folder; unpack it with `mtlsgw setup {identity}`")
    if not identity.is_dir():
        raise UserError(f"there is no identity folder at {identity}; check --identity")
