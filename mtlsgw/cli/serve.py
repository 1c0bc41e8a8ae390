"""mtlsgw serve"""

from pathlib import Path

import click

from mtlsgw.cli._shared import config_option


@click.command()
@config_option
def command(config: Path) -> None:
    """Run the gateway. SIGHUP reloads it; SIGTERM lets calls finish and stops it."""
    import trio

    from mtlsgw.daemon.failure import exit_on_failure, keep_spare_threads
    from mtlsgw.daemon.logs import start_logging
    from mtlsgw.daemon.serve import serve
    from mtlsgw.sandbox.resources import divide_cgroup

    start_logging()
    divide_cgroup()
    keep_spare_threads()
    trio.run(exit_on_failure, serve, config)
