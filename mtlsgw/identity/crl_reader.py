"""Parsing and verifying CRLs without stalling the event loop.

`cryptography` holds the GIL while it parses, so a thread is not enough. And parsing a million
entries takes hundreds of megabytes, far more than the resulting table. So large input goes to a
subprocess, which runs this module as a program.

The subprocess reads the CA certificates and then the input. It writes a CBOR summary and then each
CRL's table of serials. Each part but the input has its length in front.
"""

import dataclasses
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, NamedTuple

import cbor2
import trio
from cryptography import x509

from pki.errors import UserError
from pki.pem import as_pem, load_certificates, load_crls
from pki.revocation import Revocations, verify_crl

MAX_BYTES = 128 * 2**20  # A million entries take 50 to 75 MB as PEM.
IN_PROCESS_BYTES = 64 * 2**10  # About a thousand entries.
READ_SECONDS = 300


class ParsedCrls(NamedTuple):
    """The CRLs in one input that a trusted CA signed, and what was wrong with the rest."""

    verified: list[Revocations]
    problems: list[str]


async def read_crls(source: IO[bytes], authorities: Sequence[x509.Certificate]) -> ParsedCrls:
    """Parse and verify all CRLs in `source`. Their dates are not checked.

    Bad data is reported in the result. OSError means that this machine failed, so a retry may work.
    """
    return await trio.to_thread.run_sync(_read, source, authorities, abandon_on_cancel=True)


def _read(source: IO[bytes], authorities: Sequence[x509.Certificate]) -> ParsedCrls:
    size = source.seek(0, os.SEEK_END)
    source.seek(0)
    if size > MAX_BYTES:
        problem = f"it is over {MAX_BYTES >> 20} MiB; check that it is the right file"
        return ParsedCrls([], [problem])
    if size > IN_PROCESS_BYTES:
        return _verify_in_child(source, authorities)
    return _verify(source.read(size), authorities)


def _verify(data: bytes, authorities: Sequence[x509.Certificate]) -> ParsedCrls:
    try:
        crls = load_crls(data)
    except UserError as error:
        return ParsedCrls([], [str(error)])
    result = ParsedCrls([], [])
    for crl in crls:  # One bad CRL in a bundle must not hide the others.
        try:
            result.verified.append(verify_crl(crl, authorities))
        except UserError as error:
            result.problems.append(str(error))
    return result


def _verify_in_child(source: IO[bytes], authorities: Sequence[x509.Certificate]) -> ParsedCrls:
    """The input is streamed and each table is read as one piece, so nothing is held twice."""
    command = [sys.executable, "-P", "-m", __name__]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as reader:
        assert reader.stdin and reader.stdout
        with suppress(BrokenPipeError), reader.stdin:
            _send(reader.stdin, as_pem(authorities))
            shutil.copyfileobj(source, reader.stdin)
        parts = list(iter(partial(_receive, reader.stdout), None))
    if reader.returncode or not parts:
        raise OSError(f"its reader ended with status {reader.returncode}, perhaps out of memory")
    headers, problems = cbor2.loads(parts[0])
    tables = zip(headers, parts[1:], strict=True)
    crls = [Revocations(**header | {"serials": table}) for header, table in tables]
    return ParsedCrls(crls, problems)


def _send(pipe: IO[bytes], part: bytes) -> None:
    pipe.writelines([len(part).to_bytes(4), part])


def _receive(pipe: IO[bytes]) -> bytes | None:
    length = pipe.read(4)
    return pipe.read(int.from_bytes(length)) if length else None


def _main() -> None:
    signal.alarm(READ_SECONDS)
    authorities = load_certificates(_receive(sys.stdin.buffer) or b"")
    verified, problems = _verify(sys.stdin.buffer.read(MAX_BYTES), authorities)
    headers = [dataclasses.asdict(crl) | {"serials": None} for crl in verified]
    for part in (cbor2.dumps([headers, problems]), *(crl.serials for crl in verified)):
        _send(sys.stdout.buffer, part)


if __name__ == "__main__":
    _main()
