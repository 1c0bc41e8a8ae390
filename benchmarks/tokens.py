"""A call with a token that the gateway has seen, beside one with a certificate alone.

python -m benchmarks.tokens [--rounds 5] [--seconds 3]
"""

import argparse
from contextlib import closing
from functools import partial

from benchmarks import harness
from benchmarks.compare import H1, H2, NEW
from tests.oauth.issuer import DELEGATED, EVERYTHING, MockIssuer, new_key
from tests.support.gateway import free_port

FIGURE = "cpu_us_per_call"


def main(options):
    address = f"127.0.0.1:{free_port()}"
    oauth = {"listen": address, "resource": f"https://{address}/mcp", "scopes": EVERYTHING}
    with closing(MockIssuer()) as issuer:
        issuer.publish(new_key("RSA", 2048))  # The commonest kind, and a long signature.
        oauth |= {"issuer": issuer.url, "delegate_resource": DELEGATED}
        with harness.gateway(oauth=oauth) as site:
            callers = loads(site, issuer, oauth["resource"])
            print("| HTTP | Caller | CPU per call (us) | Over a certificate alone |")
            print("|---|---|--:|--:|")
            for version, shape in (("2", H2), ("1.1", H1)):
                compare(version, callers, shape, options)


def loads(site, issuer, resource):
    def bearing(url, identity, audience):
        token = issuer.sign(audience, header={"alg": "RS256"}, lifetime=86400)
        load = harness.Endpoint(url, site.process.pid, identity).load
        return partial(load, "--header", f"authorization: Bearer {token}")

    plain = harness.endpoint(site)
    bot = site.issue("bot", tools=["*/*"], attributes={"delegate": "true"})
    return {
        "Certificate alone": plain.load,
        "Token alone": bearing(resource, plain.identity, resource),  # It asks for no certificate.
        "Delegate and token": bearing(plain.url, bot, DELEGATED),
    }


def compare(version, callers, shape, options):
    runs = [partial(load, *shape, *NEW, seconds=options.seconds) for load in callers.values()]
    costs = [figures[FIGURE] for figures in harness.alternately(runs, options.rounds)]
    for name, cost in zip(callers, costs, strict=True):
        print(f"| {version} | {name} | {cost:g} | {cost / costs[0] - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    main(parser.parse_args())
