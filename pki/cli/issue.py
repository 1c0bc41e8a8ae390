from pathlib import Path

import click

from pki.cli._options import (
    ANY_PATH,
    EXISTING_FILE,
    csr_option,
    grant_options,
    lifetime_options,
    signing_options,
)
from pki.errors import UserError


@click.command("issue")
@click.argument("name", required=False)
@grant_options
@lifetime_options("90")
@click.option("--out", type=ANY_PATH, metavar="DIR", help="Where to write.  [default: ./NAME]")
@click.option("--url", metavar="URL", help="The gateway's address, for the identity to remember.")
@click.option("--zip", "as_zip", is_flag=True, help="Write one file, for `mtlsgw setup`.")
@click.option("--p12", is_flag=True, help="Also write identity.p12, which browsers import.")
@csr_option
@click.option("--same-key", is_flag=True, help="Change the grant of the key that NAME has now.")
@click.option("--replace", is_flag=True, help="Revoke NAME's certificates that allow more.")
@click.option("--keep", is_flag=True, help="Leave those certificates in force.")
@click.option("--reuse-name", is_flag=True, help="NAME was revoked, and this is the same person.")
@click.option("--from", "team", type=EXISTING_FILE, help="Issue for everyone in this YAML file.")
@click.option("--dry-run", is_flag=True, help="With --from: only show the plan.")
@click.option("--yes", "-y", is_flag=True, help="With --from: carry out the plan unasked.")
@signing_options
def command(
    name: str | None,
    days: str | None,
    valid_for: str | None,
    out: Path | None,
    url: str | None,
    as_zip: bool,
    p12: bool,
    csr: Path | None,
    same_key: bool,
    replace: bool,
    keep: bool,
    reuse_name: bool,
    team: Path | None,
    dry_run: bool,
    yes: bool,
    folder: Path,
    passphrase_file: Path | None,
    as_json: bool,
    **words: tuple[str, ...],
) -> None:
    """Issue a certificate to a person or an agent.

    Writes an identity folder: cert.pem, key.pem and ca.pem. Lists take commas or repeats.

    \b
      mtlsgw-ca issue alice --tools web_search,summarization
      mtlsgw-ca issue bob --tags docs --url https://gw.example.com --zip
      mtlsgw-ca issue --from people.yaml
    """
    from pki.ca.folder import CaFolder
    from pki.ca.grants import parse_grant
    from pki.ca.keys import requested_key
    from pki.ca.team import Person, read_team
    from pki.cli._issue import IssueOptions, issue_one, issue_team
    from pki.cli._prompts import replace_or_keep
    from pki.durations import parse_lifetime
    from pki.names import normalize_name

    options = IssueOptions(
        ca=CaFolder(folder),
        passphrase_file=passphrase_file,
        lifetime=parse_lifetime(days, valid_for),
        url=url,
        as_zip=as_zip,
        reuse_name=reuse_name,
        replace_wider=replace_or_keep(replace, keep),
        as_json=as_json,
    )
    if team:
        if name or csr or p12 or same_key or any(words.values()):
            raise UserError(f"with --from, names, grants and keys come from {team} alone")
        issue_team(options, read_team(team), out or Path(), dry_run=dry_run, yes=yes)
    elif name is None:
        raise UserError("give a NAME, or a team's file with --from")
    elif dry_run:
        raise UserError("--dry-run goes with --from; `mtlsgw-ca extension` shows a single grant")
    else:
        public_key = requested_key(csr) if csr else None
        person = Person(normalize_name(name), parse_grant(words), public_key=public_key)
        issue_one(options, person, out, p12=p12, same_key=same_key)
