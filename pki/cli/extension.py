from pathlib import Path

import click

from pki.cli._options import dir_option, grant_options, json_option


@click.command("extension")
@grant_options
@click.option("--oid", metavar="OID", help="Your own OID.  [default: the CA's, or the usual one]")
@click.option(
    "--format", "form", type=click.Choice(["hex", "base64", "openssl"]), help="Print only this."
)
@dir_option
@json_option
def command(
    oid: str | None, form: str | None, folder: Path, as_json: bool, **words: tuple[str, ...]
) -> None:
    """Print a grant as an extension, for another CA to sign.

    \b
      mtlsgw-ca extension --tools a,b --format openssl > alice.ext
      openssl x509 -req -in alice.csr -CA ca.pem -CAkey ca.key -extfile alice.ext
    """
    import base64

    from pki.ca.folder import LEDGER_FILE, CaFolder, parse_oid
    from pki.ca.grants import parse_grant
    from pki.cli._output import print_json, print_rows
    from pki.extension import encode
    from pki.grant import DEFAULT_OID, grant_as_lines

    grant = parse_grant(words)
    der = encode(grant)
    if oid is None:
        oid = CaFolder(folder).oid if (folder / LEDGER_FILE).exists() else DEFAULT_OID
    oid = parse_oid(oid)
    forms = {
        "hex": der.hex(),
        "base64": base64.b64encode(der).decode(),
        "openssl": _openssl(oid, der),
    }
    if as_json:
        print_json({"oid": oid, "critical": False, **forms})
    elif form:
        click.echo(forms[form])
    else:
        encoded = [("Hex", forms["hex"]), ("Base64", forms["base64"])]
        print_rows([*grant_as_lines(grant), ("OID", oid), ("Critical", "no"), *encoded])
        click.echo(f"\nOpenSSL configuration:\n{forms['openssl']}")


def _openssl(oid: str, der: bytes) -> str:
    """Every extension that a gateway looks for in a client's certificate."""
    return "\n".join(
        [
            "basicConstraints = critical, CA:FALSE",
            "keyUsage = critical, digitalSignature",
            "extendedKeyUsage = clientAuth",
            "subjectKeyIdentifier = hash",
            "authorityKeyIdentifier = keyid",
            f"{oid} = DER:{der.hex()}",
        ]
    )
