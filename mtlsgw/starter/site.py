"""A new gateway's folder: all of it, or nothing."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import trio

from mtlsgw.config import parse_config
from mtlsgw.secrets.broker import Secrets
from mtlsgw.secrets.storage import load_keys, open_store
from mtlsgw.settings.model import Config
from mtlsgw.settings.units import Address
from mtlsgw.starter.draft import BackendDraft
from pki.authority import Authority
from pki.ca.addresses import parse_host
from pki.ca.alerts import quoted
from pki.errors import UserError
from pki.files import replace_file
from pki.grant import Grant, Kind, Role, Selector
from pki.names import check_text, printable

# A new gateway's folder: all of it, or nothing.

CONFIG_FILE = "gateway.yaml"
FOLDERS = ("ca", "server", "admin", "state")
LOOPBACK = ("localhost", "127.0.0.1")
EVERY_ADDRESS = ("0.0.0.0", "::")
PORT = 8443


@dataclass(frozen=True)
class Site:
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
        """From the gateway's host, where its public name may not resolve yet."""
        host = "localhost" if self.listen.host in EVERY_ADDRESS else self.listen.host
        return f"https://{Address(host, self.listen.port)}"

    @property
    def backends(self) -> list[str]:
        return [draft.name for draft in self.drafts if draft.enabled]


def plan_site(
    folder: Path,
    name: str | None,
    listen: str | None,
    hosts: Sequence[str],
    drafts: list[BackendDraft],
) -> Site:
    """Whatever can be refused is refused here, before a passphrase is asked for."""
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
    return Site(folder, name, address, list(dict.fromkeys([*public, *own, *LOOPBACK])), drafts)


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


def config_text(site: Site) -> str:
    text = files(__package__).joinpath(CONFIG_FILE).read_text("utf-8")
    for key, value in (("listen", str(site.listen)), ("name", site.name)):
        if value is not None:
            shown = (
                value
                if re.fullmatch(r"\d[\d.:]*", value)
                else json.dumps(value, ensure_ascii=False)
            )
            old = re.findall(rf"^#?{key}: .*\n", text, re.MULTILINE)[0]
            text = text.replace(old, f"{key}: {shown}\n", 1)
    return text + "".join(f"\n{draft.as_yaml()}" for draft in site.drafts if draft.command)


def create_site(site: Site, passphrase: str | None) -> None:
    config = parse_config(site.folder / CONFIG_FILE, config_text(site).encode())
    site.folder.mkdir(parents=True, exist_ok=True)
    authority = Authority.create(site.folder / "ca", passphrase=passphrase)
    try:
        authority.issue_server(site.hosts, site.folder / "server")
        authority.issue("admin", _admin_grant(site), site.folder / "admin", url=site.own_url)
        if any(draft.secrets for draft in site.drafts):
            trio.run(_store_secrets, config, site.drafts)
        replace_file(config.path, config.source)
    except BaseException:
        for name in FOLDERS:  # None of them was there before.
            shutil.rmtree(site.folder / name, ignore_errors=True)
        raise


def _admin_grant(site: Site) -> Grant:
    """Today's backends only: one that is added later is open to nobody until it is granted."""
    kinds = (Kind.TAG, Kind.RESOURCES, Kind.PROMPTS)
    allow = tuple(Selector(kind, name) for kind in kinds for name in site.backends)
    return Grant(allow=allow, roles=Role.ADMIN | Role.AUDITOR)


async def _store_secrets(config: Config, drafts: list[BackendDraft]) -> None:
    store, keys = open_store(config), load_keys(config)
    try:
        secrets = Secrets(config, store, keys)
        for draft in drafts:
            for name, value in draft.secrets.items():
                if value is not None:
                    await secrets.set(name, value)
                await secrets.grant(name, draft.name)
    finally:
        store.close()


# What `mtlsgw init` made, and what to do next. No secret's value appears here.

CONTENTS = """\
  gateway.yaml  the configuration, with comments
  ca/           the CA. The gateway needs only ca.pem and crl.pem; keep the rest offline
  server/       the gateway's certificate, for {hosts}
  admin/        an identity with the admin and auditor roles, and today's backends"""


def site_as_json(site: Site) -> dict[str, Any]:
    backends = {
        draft.name: {
            "enabled": draft.enabled,
            "secrets": {
                name: "stored" if value else "unset" for name, value in draft.secrets.items()
            },
            "notes": draft.notes,
        }
        for draft in site.drafts
    }
    folder = str(site.folder.absolute())
    return {"folder": folder, "url": site.url, "backends": backends, "next": next_commands(site)}


def describe_site(site: Site) -> str:
    lines = [f"Set up a gateway in {site.folder.absolute()}:"]
    lines += CONTENTS.format(hosts=", ".join(site.hosts)).splitlines()
    lines += ["", "Backends, each tagged with its name:"]
    for draft in site.drafts:
        lines += [f"  {draft.name}", *(f"    - {note}" for note in _notes(draft))]
    if any(any(draft.secrets.values()) for draft in site.drafts):
        lines += [
            "",
            "Everyone who is granted a backend now acts with its tokens. For each person to bring",
            "their own, write {{user-secret:NAME}} in place of {{secret:NAME}}.",
            "The imported file still holds the tokens, and backends may read it: take them out.",
        ]
    if site.listen.host in LOOPBACK:
        lines += [
            "",
            "Only this machine can connect. To let others in, change `listen`, and name the",
            "address that they dial in a new certificate: mtlsgw-ca issue-server HOST",
        ]
    lines += ["", "Next:", *(f"  {command}" for command in next_commands(site))]
    return "\n".join(map(printable, lines))


def _notes(draft: BackendDraft) -> Iterator[str]:
    for name, value in draft.secrets.items():
        yield (
            f"a token moved into the secret {name}" if value else f"the secret {name} needs a value"
        )
    yield from draft.notes


def next_commands(site: Site) -> list[str]:
    unset = [name for draft in site.drafts for name, value in draft.secrets.items() if not value]
    tag = site.backends[0] if site.backends else "TAG"
    return [
        *([] if site.folder.absolute() == Path.cwd() else [f"cd {quoted(site.folder)}"]),
        *(f"mtlsgw secrets set {name}" for name in unset),
        "mtlsgw check",
        "mtlsgw serve",
        "mtlsgw tools --identity admin",
        f"mtlsgw-ca issue alice --tags {tag} --url {quoted(site.url)} --zip",
    ]
