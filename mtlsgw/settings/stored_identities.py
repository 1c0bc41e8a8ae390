"""Where `mtlsgw setup` keeps this user's identities. The client reads it; the sandbox hides it."""

from pathlib import Path

import click


def identities_folder() -> Path:
    return Path(click.get_app_dir("mtlsgw"), "identities").absolute()
