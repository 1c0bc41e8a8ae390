"""mtlsgw publish"""

import base64
from pathlib import Path

import click

from mtlsgw.cli._shared import Api, api_options, echo_columns, echo_json, json_option


@click.command()
@click.argument("ca_dir", type=click.Path(exists=True, path_type=Path))
@api_options
@json_option
def command(api: Api, ca_dir: Path, as_json: bool) -> None:
    """Upload a CA's CRL and renewed certificates to the gateway (role admin).

    Only crl.pem and renewed/*.pem are read, and both are public, so a copy of just those will do.
    CA_DIR may also be a CRL file. The command returns once they are in force.
    """
    crl = ca_dir / "crl.pem" if ca_dir.is_dir() else ca_dir
    if not crl.exists():
        raise click.ClickException(f"{ca_dir} has no crl.pem; name the CA's folder, or a CRL file")
    renewed = b"\n".join(path.read_bytes() for path in sorted(ca_dir.glob("renewed/*.pem")))
    files = {"crls": crl.read_bytes(), "certificates": renewed}
    if any(b"PRIVATE KEY" in content for content in files.values()):
        raise click.ClickException(f"{ca_dir} has a private key where only public files belong")
    upload = {kind: base64.b64encode(content).decode() for kind, content in files.items()}
    report = api("POST", "publish", upload)
    if as_json:
        return echo_json(report)
    crls = "{issuer}: {revoked} revoked, good until {next_update:.10}"
    echo_columns(
        [
            *(("CRL in force", crls.format(**each)) for each in report["crls"]),
            *(("Renewal", "{name}, until {not_after:.16}".format(**r)) for r in report["renewals"]),
            *(("Skipped", why) for why in report["skipped"]),
        ]
    )
