from pathlib import Path

import click

from pki.cli._options import ANY_PATH, EXISTING_FILE, json_option


@click.command("request")
@click.argument("name")
@click.option("--out", type=ANY_PATH, metavar="DIR", help="Where to write.  [default: ./NAME]")
@click.option("--encrypt", is_flag=True, help="Ask for a passphrase to protect the key.")
@click.option("--passphrase-file", type=EXISTING_FILE, help="Protect the key with this one.")
@json_option
def command(
    name: str, out: Path | None, encrypt: bool, passphrase_file: Path | None, as_json: bool
) -> None:
    """Make a key here, and a request to send to the CA.

    Run this on the machine that will use the certificate, so that the key never travels.
    """
    from pki.ca.alerts import quoted
    from pki.ca.keys import key_id, make_request
    from pki.cli._output import print_json
    from pki.cli._prompts import new_passphrase
    from pki.identity_folder import KEY_FILE, REQUEST_FILE
    from pki.names import as_file_name, normalize_name

    name = normalize_name(name)
    out = out or Path(as_file_name(name))
    passphrase = new_passphrase(passphrase_file, refused=not (encrypt or passphrase_file))
    identifier = key_id(make_request(name, out, passphrase).public_key())
    key, request = out / KEY_FILE, out / REQUEST_FILE
    if as_json:
        print_json({"name": name, "key": str(key), "request": str(request), "key_id": identifier})
        return
    click.echo(f"Wrote {key}, which stays here. Its key id is\n  {identifier}")
    click.echo(f"\nSend {request} to the CA's operator, who runs:")
    click.echo(f"  mtlsgw-ca issue {quoted(name)} --csr {REQUEST_FILE} --tools a,b")
    click.echo(f"Put the files that come back in {out}, beside the key.")
