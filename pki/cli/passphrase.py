from pathlib import Path

import click

from pki.cli._options import EXISTING_FILE, dir_option, passphrase_option


@click.command("passphrase")
@click.option("--new-passphrase-file", type=EXISTING_FILE, help="Read the new one from this file.")
@click.option("--no-passphrase", is_flag=True, help="Leave the CA's key unencrypted.")
@dir_option
@passphrase_option
def command(
    new_passphrase_file: Path | None,
    no_passphrase: bool,
    folder: Path,
    passphrase_file: Path | None,
) -> None:
    """Set, change or remove the CA key's passphrase."""
    from pki.cli._prompts import new_passphrase, unlock

    authority = unlock(folder, passphrase_file)
    passphrase = new_passphrase(new_passphrase_file, no_passphrase, "--new-passphrase-file")
    authority.set_passphrase(passphrase)
    state = "has its new passphrase" if passphrase else "is now unencrypted"
    click.echo(f"The key in {folder} {state}. Backups of it are as they were.")
