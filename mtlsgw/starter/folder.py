"""Creating a new gateway's folder, and reporting what was created and what to do next.

If any step fails, what was written is removed. The report never holds a secret's value.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import trio

from mtlsgw.config import parse_config
from mtlsgw.identity.caller import Caller
from mtlsgw.sandbox.homes import home_of
from mtlsgw.secrets.broker import Secrets
from mtlsgw.secrets.storage import load_keys, open_store
from mtlsgw.settings.model import Config
from mtlsgw.settings.units import Address
from mtlsgw.starter.draft import FOLDERS_ATTRIBUTE, SAMPLE_COMMAND, BackendDraft
from pki.authority import Authority
from pki.ca.addresses import parse_host
from pki.ca.alerts import quoted
from pki.errors import UserError
from pki.files import replace_file
from pki.grant import Grant, Kind, Role, Selector
from pki.names import check_text, printable

CONFIG_FILE = "gateway.yaml"
FOLDERS = ("ca", "server", "admin", "state")
LOOPBACK = ("localhost", "127.0.0.1")
EVERY_ADDRESS = ("0.0.0.0", "::")
PORT = 8443
ADMIN = "admin"
JOURNALS = ("-wal", "-journal", ".wal")  # Beside a database, with its latest changes.
# Programs that find a project's code without listing its folder.
NODE_PROGRAMS = ("node", "npx", "npm", "pnpm", "yarn")

CONTENTS = """\
  gateway.yaml  the configuration, with comments
  ca/           the CA. The gateway needs only ca.pem and crl.pem; keep the rest offline
  server/       the gateway's certificate, for {hosts}
  admin/        an identity with the admin and auditor roles, and today's backends"""


@dataclass(frozen=True)
class GatewayPlan:
    """What `mtlsgw init` is to create."""

    folder: Path
    name: str | None
    listen: Address
    hosts: list[str]  # As clients dial them; the usual one first.
    drafts: list[BackendDraft]

    @property
    def url(self) -> str:
        return f"https://{Address(self.hosts[0], self.listen.port)}"

    @property
    def own_url(self) -> str:
        """The URL to use on the gateway's host, where its public name may not resolve yet."""
        host = "localhost" if self.listen.host in EVERY_ADDRESS else self.listen.host
        return f"https://{Address(host, self.listen.port)}"


def plan_gateway(
    folder: Path,
    name: str | None,
    listen: str | None,
    hosts: Sequence[str],
) -> GatewayPlan:
    """Check the options and write nothing, so that errors come before any question."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file; name a folder")
    for path in (folder / each for each in (CONFIG_FILE, *FOLDERS)):
        if os.path.lexists(path):
            raise UserError(
                f"{path} already exists, and init overwrites nothing; name a new folder"
            )
    if name is not None:
        check_text(name, "the gateway's name")
    public = [str(parse_host(host).value) for each in hosts for host in each.split(",")]
    address = _address(listen, is_public=bool(set(public) - {*LOOPBACK}))
    own = [] if address.host in EVERY_ADDRESS else [str(parse_host(address.host).value)]
    all_hosts = list(dict.fromkeys([*public, *own, *LOOPBACK]))
    return GatewayPlan(folder, name, address, all_hosts, [])


def with_drafts(plan: GatewayPlan, drafts: list[BackendDraft]) -> GatewayPlan:
    """Add the backends, unless the sandbox that hides the new folder would break one of them."""
    folder = plan.folder.resolve()
    for draft in drafts:
        if not (draft.enabled and draft.cwd and draft.sandbox != "off"):
            continue
        cwd = Path(draft.cwd).resolve()
        if folder == cwd or (folder.is_relative_to(cwd) and draft.command[0] not in NODE_PROGRAMS):
            raise UserError(
                f"{draft.name} runs in {cwd}, and a backend cannot list a folder that holds the"
                f" gateway's keys; name a folder outside it, such as {cwd.parent / 'gateway'}"
            )
    return replace(plan, drafts=drafts)


def _address(listen: str | None, *, is_public: bool) -> Address:
    if listen is None:
        return Address("0.0.0.0" if is_public else "127.0.0.1", PORT)
    try:
        address = Address.parse(listen)
    except ValueError as error:
        raise UserError(f"--listen: {error}") from None
    if not address.port:
        raise UserError("--listen needs a fixed port, since identities remember it")
    return address


def config_text(plan: GatewayPlan) -> str:
    """The new gateway.yaml: the commented sample, with the plan's address, name and backends."""
    text = files(__package__).joinpath(CONFIG_FILE).read_text("utf-8")
    for key, value in (("listen", str(plan.listen)), ("name", plan.name)):
        if value is not None:
            is_plain = re.fullmatch(r"\d[\d.:]*", value)
            shown = value if is_plain else json.dumps(value, ensure_ascii=False)
            old = re.findall(rf"^#?{key}: .*\n", text, re.MULTILINE)[0]
            text = text.replace(old, f"{key}: {shown}\n", 1)
    return text + "".join(f"\n{draft.as_yaml()}" for draft in plan.drafts if draft.command)


def create_gateway(plan: GatewayPlan, passphrase: str | None) -> None:
    """Write the CA, the server's and the admin's certificates, the secrets and gateway.yaml."""
    config = parse_config(plan.folder / CONFIG_FILE, config_text(plan).encode())
    # A backend that is commented out gets its secrets too, for when it is turned on.
    all_on = replace(plan, drafts=[replace(draft, enabled=True) for draft in plan.drafts])
    whole = parse_config(config.path, config_text(all_on).encode())
    grant = _admin_grant(plan)
    admin = Caller(name=ADMIN, grants=(grant,), attributes=dict(grant.attributes))
    plan.folder.mkdir(parents=True, exist_ok=True)
    authority = Authority.create(plan.folder / "ca", passphrase=passphrase)
    try:
        authority.issue_server(plan.hosts, plan.folder / "server")
        authority.issue(ADMIN, grant, plan.folder / ADMIN, url=plan.own_url)
        if any(draft.secrets for draft in plan.drafts):
            trio.run(_store_secrets, whole, plan.drafts, admin)
        for draft in plan.drafts:
            _copy_data(draft, home_of(config.settings.state_dir, draft.name, admin))
        # An imported value may be a credential that was not recognised.
        is_private = any(draft.command not in ([], SAMPLE_COMMAND) for draft in plan.drafts)
        replace_file(config.path, config.source, 0o600 if is_private else 0o644)
    except BaseException:
        for name in FOLDERS:  # None of them was there before.
            shutil.rmtree(plan.folder / name, ignore_errors=True)
        raise


def _admin_grant(plan: GatewayPlan) -> Grant:
    """Both roles, and the planned backends. A backend that is added later is not included."""
    kinds = (Kind.TAG, Kind.RESOURCES, Kind.PROMPTS)
    names = [draft.name for draft in plan.drafts if draft.command]
    allow = tuple(Selector(kind, name) for kind in kinds for name in names)
    has_folders = any(draft.is_for_admin for draft in plan.drafts)
    attributes = ((FOLDERS_ATTRIBUTE, "yes"),) if has_folders else ()
    return Grant(allow=allow, attributes=attributes, roles=Role.ADMIN | Role.AUDITOR)


def _copy_data(draft: BackendDraft, home: Path) -> None:
    for name, source in draft.data_files.items():
        for suffix in ("", *JOURNALS):
            if os.path.isfile(file := f"{source}{suffix}"):
                for folder in [*reversed(home.parents[:3]), home]:
                    folder.mkdir(mode=0o700, exist_ok=True)
                shutil.copyfile(file, home / f"{name}{suffix}")


async def _store_secrets(config: Config, drafts: list[BackendDraft], admin: Caller) -> None:
    with closing(open_store(config)) as store:
        secrets = Secrets(config, store, load_keys(config))
        for draft in drafts:
            for name, value in draft.secrets.items():
                if draft.is_for_all:
                    await secrets.grant(name, draft.name)
                if value is not None and draft.is_for_all:
                    await secrets.set(name, value)
                elif value is not None:
                    await secrets.set_for_user(admin, name, value, draft.name)


# The report


def gateway_as_json(plan: GatewayPlan) -> dict[str, Any]:
    backends = {
        draft.name: {
            "enabled": draft.enabled,
            "admin_only": draft.is_for_admin,
            "secrets": {
                name: "stored" if value else "unset" for name, value in draft.secrets.items()
            },
            "notes": draft.notes,
        }
        for draft in plan.drafts
    }
    folder = str(plan.folder.absolute())
    return {"folder": folder, "url": plan.url, "backends": backends, "next": next_commands(plan)}


def describe_gateway(plan: GatewayPlan) -> str:
    lines = [f"Set up a gateway in {plan.folder.absolute()}:"]
    lines += CONTENTS.format(hosts=", ".join(plan.hosts)).splitlines()
    lines += ["", "Backends, each tagged with its name:"]
    for draft in plan.drafts:
        lines += [f"  {draft.name}", *(f"    - {note}" for note in _notes(draft))]
    lines += _advice(plan.drafts)
    if plan.listen.host in LOOPBACK:
        lines += [
            "",
            "Only this machine can connect. To let others in, change `listen`, and name the",
            "address that they dial in a new certificate: mtlsgw-ca issue-server HOST",
        ]
    lines += ["", "Next:", *(f"  {command}" for command in next_commands(plan))]
    return "\n".join(map(printable, lines))


def _advice(drafts: list[BackendDraft]) -> Iterator[str]:
    if any(draft.secrets and not draft.is_for_all for draft in drafts):
        yield from ("", "Each person brings their own tokens, with `mtlsgw login BACKEND`.")
    if any(any(draft.secrets.values()) for draft in drafts):
        yield from (
            "",
            "Take the tokens out of the imported file: backends may be able to read it.",
        )
    if any(draft.is_for_admin for draft in drafts):
        yield from (
            "",
            "A backend for the admin alone refuses a certificate that was issued without",
            f"`--attr {FOLDERS_ATTRIBUTE}=yes`. To open it to all who are granted it, remove",
            f"{FOLDERS_ATTRIBUTE.upper()} from its env.",
        )


def _notes(draft: BackendDraft) -> Iterator[str]:
    whose = "everyone's" if draft.is_for_all else "the admin's own"
    for name, value in draft.secrets.items():
        yield f"{whose} secret {name} {'is stored' if value else 'needs a value'}"
    yield from draft.notes


def next_commands(plan: GatewayPlan) -> list[str]:
    drafts = [draft for draft in plan.drafts if draft.enabled]
    unset = [
        (draft, name) for draft in drafts for name, value in draft.secrets.items() if not value
    ]
    tag = next((draft.name for draft in drafts if not draft.is_for_admin), "TAG")
    return [
        *([] if plan.folder.absolute() == Path.cwd() else [f"cd {quoted(plan.folder)}"]),
        *(f"mtlsgw secrets set {name}" for draft, name in unset if draft.is_for_all),
        "mtlsgw check",
        "mtlsgw serve",
        *(
            f"mtlsgw login {draft.name} --name {name} --identity {ADMIN}"
            for draft, name in unset
            if not draft.is_for_all
        ),
        "mtlsgw tools --identity admin",
        f"mtlsgw-ca issue alice --tags {tag} --url {quoted(plan.url)} --zip",
    ]
