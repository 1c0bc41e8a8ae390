"""What one decision costs, without the rest of the gateway: python -m benchmarks.policy"""

import json
import tempfile
import time
from pathlib import Path

import click
import trio

from mtlsgw import symlinks
from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.view import CallerView
from mtlsgw.config import parse_config
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.calls import check_call
from pki.grant import Grant, Kind, Selector

FOLDER = Path(tempfile.gettempdir()).resolve()
ARGUMENTS = {
    "status": "PAUSED",
    "tenant": "acme",
    "budget": 50,
    "title": "Spring sale",
    "page": "https://shop.example.org/spring",
    "report": f"{FOLDER}/report.csv",
}
FOUR_RULES = {
    "status": {"default": "PAUSED", "enum": ["PAUSED"]},
    "tenant": {"const": "{{cert:tenant}}"},
    "budget": {"maximum": 100},
    "page": {"hosts": ["example.com", "*.example.org"]},
}
FIVE_RULES = FOUR_RULES | {"title": {"pattern": "^[A-Za-z ]+$"}}
SCENARIOS = {
    "no rules, 5 tools": (5, {}),
    "no rules, 5000 tools": (5000, {}),
    "five rules, 5 tools": (5, FIVE_RULES),
    "five rules, 5000 tools": (5000, FIVE_RULES),
    "five rules, one of them under": (5, FOUR_RULES | {"report": {"under": str(FOLDER)}}),
}


def view_of(count, rules):
    types = {name: {"type": "integer" if name == "budget" else "string"} for name in ARGUMENTS}
    schema = {"type": "object", "properties": types, "required": ["tenant"]}
    lists = AdvertisedLists(
        tools=[{"name": f"tool{n}", "inputSchema": schema} for n in range(count)]
    )
    document = {
        "tls": {"cert": "-", "key": "-"},
        "trust": {"ca": "-", "crl": "-"},
        "backends": {"b": {"command": "-", "tools": {"*": {"arguments": rules}}}},
    }
    settings = parse_config(Path("gateway.yaml"), json.dumps(document).encode()).settings
    grant = Grant(allow=(Selector(Kind.TOOL, "b/*"),))
    caller = Caller(name="alice", grants=(grant,), attributes={"tenant": "acme"})
    return CallerView(
        caller, MergedCatalog(settings, [BackendCatalog("b", settings.backends["b"], lists)])
    )


async def seconds_for(view, calls):
    caller, start = view.caller, time.process_time()
    for _ in range(calls):
        tool = view.tool("tool3")
        resolved = await symlinks.resolve(tool.paths(caller, ARGUMENTS)) if tool.has_paths else None
        check_call(caller, tool, ARGUMENTS, resolved)
    return time.process_time() - start


@click.command()
@click.option("--calls", default=200_000, show_default=True)
@click.option("--only", type=click.Choice(list(SCENARIOS)))
def main(calls, only):
    for name in [only] if only else SCENARIOS:
        view = view_of(*SCENARIOS[name])
        trio.run(seconds_for, view, 100)
        print(f"{name:32}{trio.run(seconds_for, view, calls) / calls * 1e6:6.2f} us of CPU a call")


if __name__ == "__main__":
    main()
