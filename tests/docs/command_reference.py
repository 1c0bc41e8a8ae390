"""Generates the command reference from each command's `--help`. `make docs` runs this."""

from pathlib import Path

import click

import mtlsgw.cli
import pki.cli

PAGE = Path(__file__).parents[2] / "docs/reference/commands.md"
PROGRAMS = {"mtlsgw": mtlsgw.cli.main, "mtlsgw-ca": pki.cli.main}
WIDTH = 100  # Fixed, since Click would otherwise ask the terminal.
HEAD = """\
# Commands

The `--help` of [`mtlsgw`](#mtlsgw), [`mtlsgw-ca`](#mtlsgw-ca) and all their commands.
`make docs` generates this page; do not edit it.
"""


def sections(name, command, parent=None):
    """Yield the Markdown for a command, and then for each command under it."""
    context = click.Context(command, parent, name, terminal_width=WIDTH, **command.context_settings)
    heading = "#" * (1 + len(context.command_path.split()))
    yield f"{heading} {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    if isinstance(command, click.Group):
        for child in sorted(command.list_commands(context)):
            yield from sections(child, command.get_command(context, child), context)


def render():
    parts = [part for name, program in PROGRAMS.items() for part in sections(name, program)]
    return "\n".join([HEAD, *parts])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
