"""The gateway's master key, and the keys derived from it. A fleet's nodes share one."""

import hmac
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Self

from mtlsgw.protocol.sealing import Sealer
from pki.errors import UserError
from pki.files import write_new_key

HEADER = b"mtlsgw-key-v1 "


def master_path(state_dir: Path) -> Path:
    return state_dir / "keys" / "master.key"


class Keys:
    """Derives an independent key for each purpose from the master key."""

    def __init__(self, master: bytes) -> None:
        self._master = master

    @classmethod
    def load(cls, state_dir: Path) -> Self:
        """Read the master key, making it on first use."""
        path = master_path(state_dir)
        if not path.exists():
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with suppress(UserError):  # Another command made it first.
                write_new_key(path, HEADER + os.urandom(32).hex().encode() + b"\n")
        content = path.read_bytes().strip()
        if not re.fullmatch(HEADER + rb"[0-9a-fA-F]{64}", content):
            raise UserError(f"{path} is damaged or from a newer mtlsgw; restore it or upgrade")
        return cls(content.removeprefix(HEADER))

    @classmethod
    def parse(cls, text: str, what: str) -> Self:
        """Parse what `export` returns, or bare hex digits. `what` names the source in an error."""
        master = text.encode().removeprefix(HEADER).lower()
        if not re.fullmatch(rb"[0-9a-f]{64}", master):
            raise UserError(
                f"{what} is not a key; take it from `mtlsgw store key`,"
                " or make one for a new fleet with `openssl rand -hex 32`"
            )
        return cls(master)

    def export(self) -> str:
        return (HEADER + self._master).decode()

    @property
    def fingerprint(self) -> bytes:
        """A value that identifies the master key without revealing it."""
        return self.derive("fingerprint")

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self._master, purpose.encode(), "sha256")

    def sealer(self, purpose: str) -> Sealer:
        return Sealer(self.derive(purpose))
