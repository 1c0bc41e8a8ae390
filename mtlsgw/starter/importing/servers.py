"""From each server in a client's file to a draft backend, with a note for each change."""

import re
from collections.abc import Sequence
from pathlib import Path

from mtlsgw.starter.draft import BackendDraft, as_name, unique
from mtlsgw.starter.importing import commands, locations
from mtlsgw.starter.importing.clients import (
    ClientEntry,
    ClientServer,
    NotImportable,
    read_entries,
    read_env_file,
    read_server,
)
from mtlsgw.starter.importing.questions import Questions
from mtlsgw.starter.importing.values import ValueResolver
from mtlsgw.starter.importing.variables import with_places
from pki.errors import UserError

EVERY_SERVER = "*"
LOOPBACK = re.compile(
    r"\b(?:localhost|127\.0\.0\.1|host\.docker\.internal)\b(?::\d+)?|\[::1\](?::\d+)?"
)


def import_servers(
    file: Path, share: Sequence[str] = (), *, at_terminal: bool = False
) -> list[BackendDraft]:
    """A draft for each server in the file. One that cannot be imported has only a note.

    `share` names the servers whose tokens, folders and data are for everyone who is granted them.
    """
    entries = read_entries(file)
    names: list[str] = []
    for entry in entries:
        names.append(unique(as_name(entry.title), names))
    if unknown := {*share} - {EVERY_SERVER, *names, *(entry.title for entry in entries)}:
        raise UserError(
            f"--share: {file} has no server {min(unknown)!r}; it has {', '.join(names)}"
        )
    drafts = []
    for name, entry in zip(names, entries, strict=True):
        draft = BackendDraft(name, is_for_all=bool({*share} & {EVERY_SERVER, name, entry.title}))
        if name != entry.title:
            draft.notes.append(f"was named {entry.title!r}")
        try:
            _fill(draft, entry, at_terminal)
        except NotImportable as why:
            draft = BackendDraft(name, notes=[f"not imported: {why}"], enabled=False)
        drafts.append(draft)
    return drafts


def _fill(draft: BackendDraft, entry: ClientEntry, at_terminal: bool) -> None:
    server = read_server(entry)
    questions = Questions(draft, at_terminal and not server.is_off, entry.project)
    values = ValueResolver(draft, entry, questions)
    draft.command, draft.env, draft.cwd = list(server.words), dict(server.env), server.cwd
    if server.is_off:
        draft.disable("it was turned off")
    if server.other_keys:
        draft.notes.append(f"not carried over: {', '.join(server.other_keys)}")
    _filter_tools(draft, server)
    if entry.excluded_anywhere:
        draft.assume(
            f"it has no tool {' or '.join(entry.excluded_anywhere)}, which the file turns off for"
            " all servers. If it has, give that tool `disabled: true`"
        )
    if server.env_file:
        text = values.with_settings("envFile", with_places(server.env_file, entry, questions))
        _add_env_file(draft, Path(locations.absolute(text, questions)))

    commands.unwrap(draft)
    if "connect" in draft.command and "mtlsgw" in map(commands.program_name, draft.command):
        raise NotImportable("it is this program's own way into a gateway")
    commands.split_options(draft, questions)
    commands.unquote_values(draft, questions)
    if not all(name and "=" not in name for name in draft.env):
        raise NotImportable("a name in its env is blank or malformed")
    values.inherit([*server.inherited, *commands.move_container_variables(draft)])
    locations.drop_host_variables(draft)
    script = commands.script_index(draft.command)
    draft.command = [
        with_places(word, entry, questions, is_script=index == script)
        for index, word in enumerate(draft.command)
    ]
    draft.env = {name: with_places(text, entry, questions) for name, text in draft.env.items()}
    draft.cwd = draft.cwd and with_places(draft.cwd, entry, questions)
    for address in dict.fromkeys(LOOPBACK.findall(" ".join([*draft.command, *draft.env.values()]))):
        draft.notes.append(f"{address} now means the gateway's host")

    values.resolve()
    if not draft.command[0].strip():
        raise NotImportable("its command is blank")
    locations.resolve_paths(draft, questions)
    commands.use_standard_program(draft)
    locations.assign_paths(draft, questions)


def _add_env_file(draft: BackendDraft, file: Path) -> None:
    try:
        draft.env = read_env_file(file) | draft.env
        draft.notes.append(f"the variables in {file} are copied into its env")
    except UserError as error:
        draft.disable(f"its envFile is missing from its env: {error}")


def _filter_tools(draft: BackendDraft, server: ClientServer) -> None:
    included, excluded = server.included_tools, server.excluded_tools
    if included == [] or "*" in excluded:
        draft.disable("all of its tools were turned off")
        return
    draft.disabled_tools = excluded
    if included is not None and "*" not in included:
        draft.tagged_tools = [name for name in included if name not in excluded]
        draft.notes.append("its tag grants only the tools that the client had turned on")
