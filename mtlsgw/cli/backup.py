"""mtlsgw backup"""

import os
import tempfile
from pathlib import Path

import click

from mtlsgw.cli._shared import bare_config_option
from pki.errors import UserError
from pki.names import printable

PROBLEMS_SHOWN = 20


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@bare_config_option
def command(file: Path, config: Path) -> None:
    """Write the store, the audit log, their keys and the backends' homes to a new tar file.

    It is safe to run while the gateway runs. Anyone with the file can read every stored secret,
    so protect it. The configuration is not in it. `mtlsgw restore` brings it back.
    """
    from mtlsgw.backups.backup import exposure, write_backup
    from mtlsgw.config import load_config
    from mtlsgw.daemon.state import as_owner
    from pki.files import sync_folder

    loaded = load_config(config)
    if os.path.lexists(file):
        raise UserError(f"{file} already exists; move it away or choose another name")
    if not file.parent.is_dir():
        raise UserError(f"there is no folder {file.parent}; make it first")
    # Write under a temporary name, so that FILE is never a partial backup.
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=f".{file.name}.") as draft:
        problems = as_owner(loaded, lambda: write_backup(loaded, draft.file))
        os.fsync(draft.fileno())
        os.link(draft.name, file)
    sync_folder(file.parent)
    if more := len(problems[PROBLEMS_SHOWN:]):
        problems[PROBLEMS_SHOWN:] = [f"there are {more} more such files in homes"]
    for problem in filter(None, [*problems, exposure(loaded, file)]):
        click.echo(f"Warning: {printable(problem)}", err=True)
    click.echo(f"Wrote {file}. It holds keys and secrets; keep it as safe as the gateway.")
