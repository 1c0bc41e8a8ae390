"""Questions at the terminal. Without one, a command stops and names the option to give."""

import sys
from pathlib import Path

import click

from pki.authority import Authority
from pki.cli._output import warn_if_revoked
from pki.errors import UserError
from pki.identity_folder import PassphraseNeeded, read_passphrase


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def unlock(
    folder: Path, passphrase_file: Path | None, flag: str = "--passphrase-file"
) -> Authority:
    """Open the CA, and ask for its passphrase if it needs one and no file gives it."""
    passphrase = read_passphrase(passphrase_file) if passphrase_file else None
    try:
        authority = Authority.open(folder, passphrase)
    except PassphraseNeeded:
        if not can_ask():
            message = f"the key of the CA in {folder} has a passphrase; give it with {flag}"
            raise UserError(message) from None
        passphrase = click.prompt(f"Passphrase of the CA in {folder}", hide_input=True, err=True)
        authority = Authority.open(folder, passphrase)
    warn_if_revoked(authority.folder)
    return authority


def new_passphrase(file: Path | None, refused: bool, flag: str = "--passphrase-file") -> str | None:
    """A new key's passphrase, from `file` or the terminal. None if `refused` (--no-passphrase)."""
    if file and refused:
        raise UserError(f"{flag} and --no-passphrase contradict each other; give one of them")
    if refused:
        return None
    if file:
        passphrase = read_passphrase(file)
        if passphrase != passphrase.strip():  # Whoever types it later would be locked out.
            raise UserError(f"the passphrase in {file} starts or ends with a space; remove it")
        return passphrase
    if not can_ask():
        raise UserError(f"the key needs a passphrase; give {flag} FILE, or --no-passphrase")
    return str(click.prompt("New passphrase", hide_input=True, confirmation_prompt=True, err=True))


def replace_or_keep(replace: bool, keep: bool) -> bool | None:
    """True for --replace, False for --keep, None for neither."""
    if replace and keep:
        raise UserError("--replace and --keep contradict each other; give one of them")
    return replace if replace or keep else None


def ask_replace_or_keep(situation: str) -> bool:
    choices = click.Choice(["replace", "keep"])
    question = f"{situation}.\nRevoke and replace it, or keep it in force?"
    return bool(click.prompt(question, type=choices, err=True) == "replace")
