"""Asking the operator about what a client's file leaves in doubt.

With no terminal, each question takes its safe answer, and a note on the draft says so. A question
never shows a value that may be a credential.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import click

from mtlsgw.starter.draft import BackendDraft
from pki.names import printable


@dataclass
class Questions:
    """The questions about one server."""

    draft: BackendDraft
    at_terminal: bool
    known_project: Path | None
    _asked_project: bool = False

    def confirm(self, question: str, *, assume: bool, assumption: str) -> bool:
        if self.at_terminal:
            return click.confirm(self._about(question), default=assume, err=True)
        self.draft.assume(assumption)
        return assume

    def text(self, question: str, *, hide: bool = False) -> str | None:
        """The answer, or None if there is none."""
        if not self.at_terminal:
            return None
        prompt = self._about(f"{question} (Enter to skip)")
        answer = click.prompt(prompt, default="", show_default=False, hide_input=hide, err=True)
        return str(answer).strip() or None

    def project(self) -> Path | None:
        """The folder in which the client ran the server. Without one, the draft is disabled."""
        while self.known_project is None and not self._asked_project:
            answer = self.text("The project folder in which it runs")
            if answer is None:
                self._asked_project = True
                self.draft.disable("it ran in the client's open project; write in that folder")
            elif os.path.isdir(folder := os.path.abspath(os.path.expanduser(answer))):
                self.known_project = Path(folder)
            else:
                click.echo(f"{printable(folder)} is not a folder.", err=True)
        return self.known_project

    def _about(self, question: str) -> str:
        return printable(f"{self.draft.name}: {question}")
