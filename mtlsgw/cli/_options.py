"""Options that the commands on the gateway's host share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

LOCAL_CONFIG, SERVICE_CONFIG = Path("gateway.yaml"), Path("/etc/mtlsgw/gateway.yaml")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _default_config() -> Path:
    installed = os.path.isdir(SERVICE_CONFIG.parent) and not os.path.lexists(LOCAL_CONFIG)
    return SERVICE_CONFIG if installed else LOCAL_CONFIG


# `--config` without a change of user, for a command that only reads the state or that calls
# `enter_state` itself.
bare_config_option = click.option(
    "--config",
    "-c",
    type=click.Path(dir_okay=False, path_type=Path),
    default=_default_config,
    envvar="MTLSGW_CONFIG",
    show_default=f"{LOCAL_CONFIG}, or else {SERVICE_CONFIG}",
    show_envvar=True,
    help="The gateway's configuration file.",
)


def config_option(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--config`, and run the command as the user who owns the gateway's state."""

    @functools.wraps(command)
    def entering(*arguments: Any, config: Path, **options: Any) -> Any:
        from mtlsgw.config import load_config
        from mtlsgw.daemon.state import enter_state

        loaded = load_config(config)
        enter_state(loaded)
        return command(*arguments, config=loaded.path, **options)

    return bare_config_option(entering)
