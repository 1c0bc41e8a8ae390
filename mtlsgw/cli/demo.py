"""mtlsgw demo"""

import click

from pki.errors import UserError


@click.command()
@click.option("--serve", is_flag=True, help="Keep the gateway up, and print commands to try.")
def command(serve: bool) -> None:
    """See it work, with a throwaway CA and sample tools.

    Starts a real gateway on loopback, calls it as three people, revokes one, and shows the audit
    log. It leaves nothing behind.
    """
    import os

    if os.name != "posix":
        raise UserError("the gateway runs on Linux and macOS; on Windows, try the demo under WSL")
    import trio

    from mtlsgw.demo.tour import run_demo

    trio.run(run_demo, serve)
