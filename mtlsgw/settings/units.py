"""The building blocks of settings: a section, and values with a unit or a format.

Each `parse` raises ValueError with a message for the operator.
"""

import re
from dataclasses import dataclass
from typing import Self

import msgspec

from pki.durations import UNIT_SECONDS, parse_duration

KIB, MIB, GIB = 2**10, 2**20, 2**30
UNIT_BYTES = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": KIB, "MiB": MIB, "GiB": GIB}


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A part of the configuration file. `__post_init__` raises ValueError for invalid values."""


class Duration(float):
    """Seconds."""

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(parse_duration(text))


class Size(int):
    """Bytes."""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([A-Za-z]*)\s*", text)
        if not match or (match[2] or "B") not in UNIT_BYTES:
            raise ValueError(f"{text!r} is not a size; write it as in 512KiB, 8MiB or 1GiB")
        return cls(float(match[1]) * UNIT_BYTES[match[2] or "B"])


@dataclass(frozen=True, slots=True)
class Rate:
    """At most `count` in each period of `seconds`."""

    count: int
    seconds: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([1-9]\d*)\s*/\s*([a-z]+)\s*", text)
        if not match or match[2] not in UNIT_SECONDS:
            raise ValueError(f"{text!r} is not a rate; write it as in 100/s, 600/min or 5/h")
        return cls(int(match[1]), UNIT_SECONDS[match[2]])


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a TCP port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(?:\[([^\]]+)\]|([^:\s]+)):(\d{1,5})\s*", text)
        if not match or int(match[3]) > 65535:
            raise ValueError(f"{text!r} is not an address; write 127.0.0.1:8443 or '[::]:8443'")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
