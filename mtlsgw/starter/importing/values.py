"""Giving a draft's variables their values, and moving its credentials into secrets.

No credential stays in the command or in `env`. A credential is taken from the importer's own
environment only if they say so, since the client's file may be someone else's.
"""

import os
import re
from dataclasses import dataclass, field

from mtlsgw.secrets.credentials import (
    Verdict,
    is_example,
    is_example_credential,
    judge,
    names_credential,
)
from mtlsgw.secrets.values import COMMON_TEXT, clean_value, is_common_text
from mtlsgw.starter.draft import BackendDraft, as_name, unique
from mtlsgw.starter.importing.clients import ClientEntry, as_text
from mtlsgw.starter.importing.commands import program_name, script_index
from mtlsgw.starter.importing.questions import Questions
from mtlsgw.starter.importing.variables import (
    VARIABLE,
    Variable,
    names_project,
    substitute,
    variables_in,
)
from pki.errors import UserError

REMOVED = "TOKEN_REMOVED"
# Packages whose READMEs pass a token in an option, and the variable that they also read it from.
TOKEN_VARIABLES = {
    ("@upstash/context7-mcp", "--api-key"): "CONTEXT7_API_KEY",
    ("@supabase/mcp-server-supabase", "--access-token"): "SUPABASE_ACCESS_TOKEN",
    ("@stripe/mcp", "--api-key"): "STRIPE_SECRET_KEY",
    ("figma-developer-mcp", "--figma-api-key"): "FIGMA_API_KEY",
}
USER_OPTIONS = ("-u", "-U", "--user", "--username")
SUBSTITUTION = re.compile(r"\$\([^()]*\)|`[^`]*`|\$\w+")
SET_BY_THE_GATEWAY = ("PATH", "PWD", "TMPDIR", "USER", "LANG")


@dataclass
class ValueResolver:
    """Resolves the values of one draft."""

    draft: BackendDraft
    entry: ClientEntry
    questions: Questions
    _settings: dict[str, str | None] = field(default_factory=dict)  # So that each is asked once.
    _secrets: dict[str, str] = field(default_factory=dict)

    def inherit(self, names: list[str]) -> None:
        """Add variables that the client would pass on from its own environment."""
        for name in names:
            if name in self.draft.env or name in SET_BY_THE_GATEWAY:
                continue
            if name in os.environ or names_credential(name):
                self.draft.env[name] = f"${{{name}}}"
            else:
                self.draft.assume(f"it can do without {name}, which is not set here")

    def resolve(self) -> None:
        draft = self.draft
        hidden = self._resolve_command()
        draft.cwd = draft.cwd and self.with_settings("cwd", draft.cwd)
        for name, text in draft.env.items():
            text = self.with_settings(name, text)
            if name in hidden or self._is_credential(name, _literal(text), name):
                draft.env[name] = self._as_secret(name, text)
            else:
                draft.env[name] = substitute(self._without_example(name, text), self._secret_for)

    # Variables

    def with_settings(self, label: str, text: str) -> str:
        """Fill in the variables that are settings. Those that are credentials stay."""

        def value_of(variable: Variable) -> str | None:
            if self._holds_credential(label, variable) or names_project(variable):
                return None
            if variable.text not in self._settings:
                self._settings[variable.text] = self._setting(variable)
            return self._settings[variable.text]

        return substitute(text, value_of)

    def _holds_credential(self, label: str, variable: Variable) -> bool:
        described = self.entry.inputs.get(variable.name, {}) if variable.source == "input" else {}
        around = variable.before + variable.after
        by_place = judge(label, f"{variable.before}some-value{variable.after}").is_credential
        if not around:
            by_place = names_credential(label)
        by_place = by_place and not judge("", around).is_credential
        return by_place or described.get("password") is True or names_credential(variable.name)

    def _setting(self, variable: Variable) -> str | None:
        if value := variable.source == "env" and os.environ.get(variable.name):
            self.draft.assume(f"{variable.name} has the value that it has in your environment")
            return as_text(value)
        if (default := self._default(variable)) is not None:
            return self.with_settings("", default)
        if (answer := self.questions.text(f"The value of {variable.text}")) is None:
            self.draft.disable(f"write a value in place of {variable.text}")
        return answer and as_text(answer)

    def _default(self, variable: Variable) -> str | None:
        described = self.entry.inputs.get(variable.name, {}) if variable.source == "input" else {}
        return as_text(described["default"]) if "default" in described else variable.default

    def _secret_for(self, variable: Variable) -> str | None:
        """The template that stands for a variable. None for a setting that has no value."""
        if variable.text in self._settings or names_project(variable):
            return None
        if variable.text not in self._secrets:
            label = re.split(r"[/\\]", variable.name)[-1]
            self._secrets[variable.text] = self._store(label, self._credential(variable))
        return self._secrets[variable.text]

    def _credential(self, variable: Variable) -> str | None:
        name = variable.name
        if (value := variable.source == "env" and os.environ.get(name)) and self.questions.confirm(
            f"Store the {name} that is in your environment?",
            assume=False,
            assumption=f"the {name} in your environment is not to be stored",
        ):
            return value
        default = self._default(variable)
        return default if default and not VARIABLE.search(default) else None

    # Credentials

    def _is_credential(self, label: str, value: str, what: str, least: int = 0) -> bool:
        verdict = Verdict(max(judge(label, value), least))
        if verdict in (Verdict.SETTING, Verdict.CREDENTIAL):
            return verdict.is_credential
        kind = "a credential" if verdict.is_credential else "no credential, and can be written down"
        return self.questions.confirm(
            f"Is {what} a password, token or other credential?",
            assume=verdict.is_credential,
            assumption=f"{what} is {kind}",
        )

    def _as_secret(self, label: str, text: str) -> str:
        """The text with templates in place of its credentials."""
        if not VARIABLE.search(text):
            return self._store(label, text)
        if judge("", _literal(text)).is_credential:  # It holds a credential besides its variables.
            return self._store(label, None)
        return substitute(text, self._secret_for)

    def _store(self, label: str, value: str | None) -> str:
        if value is not None and is_example_credential(value):
            self.draft.assume(f"the value of {label} is an example, and not a real one")
            value = None
        elif (
            value
            and value.startswith("op://")
            and "op" not in map(program_name, self.draft.command)
        ):
            self.draft.notes.append(
                f"the value of {label} is a reference that only 1Password reads"
            )
            value = None
        value = value or self.questions.text(f"Your {label}", hide=True)
        try:
            value = value and clean_value(value, f"the value of {label}")
        except UserError as error:
            self.draft.notes.append(str(error))
            value = None
        if value and is_common_text(value):
            self.draft.notes.append(f"the value of {label} {COMMON_TEXT}")
        return self.draft.add_secret(label, value)

    def _without_example(self, label: str, text: str) -> str:
        """A setting, or what the operator puts in its place if it looks like a README's blank."""
        if not is_example(text) or text.startswith("/") or " " in re.sub("<.*>", "", text):
            return text
        if (answer := self.questions.text(f"The real value in place of {text}")) is None:
            self.draft.assume(f"{text} is meant as it stands, though it looks like an example")
        return as_text(answer or text)

    # The command

    def _resolve_command(self) -> set[str]:
        """Move its credentials into env, and return the names that they have there.

        Every user of a host can read a command line, so the gateway puts no secret in one.
        """
        draft, known = self.draft, set(self.draft.env)
        words, script = draft.command, script_index(draft.command)
        dropped: set[int] = set()
        for index, word in enumerate(words):
            if index == script:
                self._resolve_script(index)
                known |= {name for name in draft.env if draft.env[name] == f"${{{name}}}"}
                continue
            label, prefix = _label(words, index)
            text = word.removeprefix(prefix)
            if label == "--header" and _runs(words, "mcp-remote"):
                words[index] = prefix + self._header(text)
                continue
            text = self.with_settings(label, substitute(text, self._from_env))
            secret = any(self._holds_credential(label, each) for each in variables_in(text))
            least = Verdict.PROBABLY_CREDENTIAL if _follows_user(words, label, text) else 0
            what = f"the value of {label}" if label else f"argument {index}"
            if not secret and not self._is_credential(label, _literal(text), what, least):
                words[index] = prefix + self._without_example(label, text)
            elif name := _token_variable(words, label):
                draft.env[name] = text
                dropped |= {index} if prefix else {index - 1, index}
                draft.notes.append(f"its token goes by {name}, in place of {label}")
            else:
                words[index] = prefix + self._remove(index, label, text)
        draft.command = [word for index, word in enumerate(words) if index not in dropped]
        return draft.env.keys() - known

    def _from_env(self, variable: Variable) -> str | None:
        return self.draft.env.get(variable.name) if variable.source == "env" else None

    def _resolve_script(self, index: int) -> None:
        """Give a shell the variables that its script reads."""
        script = self.draft.command[index]
        own = re.findall(r"(?<![\w-])(\w+)=", script)
        self.inherit([n for n in re.findall(r"\$\{?([A-Z_][A-Z0-9_]+)", script) if n not in own])
        words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", SUBSTITUTION.sub("${x}", script))
        if any(_is_credential_at(words, number) for number in range(len(words))):
            self.draft.command[index] = REMOVED
            self.draft.disable("its script holds a token; write it again, with the token in env")

    def _header(self, text: str) -> str:
        """mcp-remote fills in ${NAME} in a header from its own environment."""
        header, _, value = (part.strip() for part in text.partition(":"))
        used = variables_in(value)
        if used and all(each.name in self.draft.env and "${" + each.name in value for each in used):
            return text
        if not used and not judge(header, value).is_credential:
            return text
        return f"{header}:${{{self._add_to_env(header, value)}}}"

    def _remove(self, index: int, label: str, text: str) -> str:
        name = self._add_to_env(label or "argument", text)
        self.draft.disable(
            f"argument {index} is a credential, and anyone on this host can read a command line."
            f" It is now {name} in env: rename that to the variable that the server reads, and take"
            f" {REMOVED} and its option out of the command"
        )
        return REMOVED

    def _add_to_env(self, label: str, text: str) -> str:
        taken = [name for name, value in self.draft.env.items() if value != text]
        name = unique(as_name(label).upper().replace("-", "_"), taken).replace("-", "_")
        self.draft.env[name] = text
        return name


def _literal(text: str) -> str:
    """The text without its variables. If little else is left, as of `Bearer ${TOKEN}`, nothing."""
    rest = VARIABLE.sub("", text)
    return "" if rest != text and not judge("", rest).is_credential else rest


def _label(words: list[str], index: int) -> tuple[str, str]:
    """The option or name that a word is the value of, and the part of the word before the value."""
    word, before = words[index], words[index - 1] if index else ""
    if assignment := re.match(r"([\w.-]+)=(?!=|$)", word):
        return assignment[1], assignment[0]
    if re.match(r"-p[^-=]", word) and _names_user(words):  # As MySQL's programs take a password.
        return "-p", "-p"
    is_value = re.fullmatch(r"--?\w[\w.-]*", before) and not word.startswith("-")
    return before if is_value else "", ""


def _is_credential_at(words: list[str], index: int) -> bool:
    label, prefix = _label(words, index)
    value = words[index].removeprefix(prefix).strip("\"'")
    value = _literal(substitute(value, lambda variable: variable.default))
    return judge(label, value).is_credential or _follows_user(words, label, value)


def _follows_user(words: list[str], label: str, value: str) -> bool:
    """Whether it is the password in `-u ada -p WORD` or `-u ada:WORD`."""
    if label in USER_OPTIONS:
        return bool(re.fullmatch(r"\D[^:]*:.+", value))
    return label in ("-p", "-P") and not re.fullmatch(r"[\d.:]*", value) and _names_user(words)


def _names_user(words: list[str]) -> bool:
    return any(re.fullmatch(r"-[uU]\w*|--user(name)?(=.*)?", word) for word in words)


def _runs(words: list[str], package: str) -> bool:
    return any(word == package or word.startswith(f"{package}@") for word in words)


def _token_variable(words: list[str], label: str) -> str | None:
    known = TOKEN_VARIABLES.items()
    return next((n for (name, option), n in known if option == label and _runs(words, name)), None)
