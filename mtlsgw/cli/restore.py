"""mtlsgw restore"""

from pathlib import Path

import click

from mtlsgw.cli._shared import bare_config_option
from pki.errors import UserError
from pki.names import printable


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--yes", is_flag=True, help="Go ahead without being asked.")
@bare_config_option
def command(file: Path, yes: bool, config: Path) -> None:
    """Restore a backup, and keep what is newer and safer from the present state.

    That is blocks, revocations, forgotten names, used idempotency keys and the audit log's newer
    records. Where those are lost, the gateway admits only administrators until `mtlsgw confirm`.

    Stop the gateway first. The command checks the backup, shows its plan and asks. If it is
    interrupted, run it again.
    """
    from mtlsgw.backups.restore import restore
    from mtlsgw.config import load_config

    def agree(plan: list[str]) -> None:
        click.echo("\n".join(map(printable, plan)))
        if not yes and not _confirmed():
            raise UserError("nothing was changed; to restore, answer y or pass --yes")

    with file.open("rb") as backup:  # Before root is dropped, since only root may read it.
        restore(load_config(config), backup, agree, click.echo)


def _confirmed() -> bool:
    try:
        return click.confirm("Restore it?")
    except click.Abort:  # Ctrl-C, or no input.
        click.echo()
        return False
