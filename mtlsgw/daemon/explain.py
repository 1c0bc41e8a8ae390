"""`mtlsgw explain`: a dry run of the gateway's own authentication and pipeline, put into words.

Nothing here decides anything. It cannot know the running gateway's load, or whether a child that
is properly configured would really start.
"""

import difflib
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from mtlsgw import symlinks
from mtlsgw.catalog.view import CallerView
from mtlsgw.controls.service import Controls
from mtlsgw.daemon.loading import (
    list_backends,
    load_lock,
    open_dry_store,
    read_certificate,
    read_config,
)
from mtlsgw.daemon.state import enter_state
from mtlsgw.gateway import routes
from mtlsgw.gateway.authentication import acting_caller
from mtlsgw.gateway.decide import granted_tool
from mtlsgw.gateway.pipeline import dry_run
from mtlsgw.identity.trust import Trust
from mtlsgw.policy.explanation import Fact, about_call, about_checked_call, about_tool
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import quoted
from mtlsgw.protocol.messages import Json, Request, count_values, encode, parse_body
from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets.storage import load_keys
from mtlsgw.settings.model import Config
from mtlsgw.shares import loop_shares
from mtlsgw.store.store import Store
from pki.errors import UserError


@dataclass
class Explanation:
    """The gateway's answer to a call, and the facts that led to it."""

    decision: str = "listed"  # Or allowed, held, refused.
    refusal: Refused | None = None
    rule: str | None = None  # That allows it.
    forwarded: Json | None = None
    facts: list[Fact] = field(default_factory=list)

    def as_rows(self) -> list[Fact]:
        if not (refusal := self.refusal):
            return [("Decision", self.decision), *self.facts]
        because = [("Because", refusal.detail)] if refusal.detail else []
        told = ("Caller reads", refusal.message)
        return [("Decision", f"refused: {refusal.reason}"), *because, told, *self.facts]

    def as_json(self) -> Json:
        refusal = self.refusal
        return {
            "decision": self.decision,
            "reason": refusal and refusal.reason,
            "message": refusal and refusal.message,
            "rule": refusal.detail if refusal else self.rule,
            "arguments": self.forwarded,
            "facts": [{"about": label.lower(), "text": text} for label, text in self.facts],
        }


async def explain(config_path: Path, identity: Path, name: str, text: str | None) -> Explanation:
    """With no arguments in `text`, the question is only whether the tool is listed."""
    arguments, leaf = None if text is None else _parse(text), read_certificate(identity)
    config, answer = read_config(config_path), Explanation()
    enter_state(config)  # After reading the certificate, which may be root's alone.
    with closing(open_dry_store(config)) as store:
        try:
            await _run(answer, config, store, leaf, name, arguments)
        except Refused as refusal:
            answer.decision, answer.refusal = "refused", refusal
    return answer


async def _run(
    answer: Explanation,
    config: Config,
    store: Store,
    leaf: bytes,
    name: str,
    arguments: Json | None,
) -> None:
    trust = await Trust.load(config.settings, store)
    holder = trust.identify(leaf, time.time())
    answer.facts.append(("Identity", f"{holder.name}, serial {holder.serial}"))
    trust.check(holder, time.time())
    caller = acting_caller(trust, holder, None, routes.CALLER)

    locked = await load_lock(config.settings, store)
    backends, failures = await list_backends(config, store, locked, fresh=False, caller=caller)
    for backend, why in failures.items():
        answer.facts.append(("Unknown", f"{backend} did not list its tools: {why}"))
    view = backends.views.of(caller)
    answer.facts += _about_name(view, name)
    if arguments is None:
        answer.rule = granted_tool(view, name)[1]
        return

    params = {"name": name, "arguments": arguments}
    message = {"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": params}
    body, limits = encode(message), config.settings.limits
    list(count_values(body, limits.values))
    parse_body(body, limits.nesting)
    loop_shares().limits = limits
    request = Request(0, "tools/call", params, {}, {}, None)
    controls = Controls(store, load_keys(config), lambda: trust, lambda *_: None)
    decision, outcome = await dry_run(view, request, backends, controls)
    if (tool := decision.tool) and tool in view.usable:
        judged = decision.arguments or arguments
        links = await symlinks.resolve(tool.paths(caller, judged))
        answer.facts += about_call(caller, tool, judged, links)
    if decision.checked:
        answer.facts += about_checked_call(arguments, decision.checked)
    if decision.refusal:
        raise decision.refusal
    assert decision.checked is not None
    if outcome == "held":
        cause = "its class or an entry asks" if decision.checked.hold else "a flow asks"
        answer.facts.append(("Approval", f"{cause} for a person's approval"))
    elif outcome == "duplicate":
        answer.facts.append(("Duplicate", "the same call has been made; this would get its result"))
    answer.decision = "held" if outcome == "held" else "allowed"
    answer.rule, answer.forwarded = decision.rule, decision.checked.arguments


def _about_name(view: CallerView, name: str) -> Iterator[Fact]:
    """The grant and the rules of the tool that a name stands for, or else similar names."""
    known = view.merged.tool_names.origins
    if isinstance(tool := view.merged.find(name), Tool):
        yield "Grant", view.grants.decide(tool)[1]
        yield from about_tool(tool, view.merged.settings.flows)
    elif name not in known:
        meant = [shown for shown, at in known.items() if name in (at.own_name, "/".join(at))]
        if close := meant or difflib.get_close_matches(name, known):
            yield "Similar", ", ".join(map(quoted, close))


def _parse(text: str) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f'the arguments are not a JSON object ({error}); write them as in \'{{"path": "/a"}}\''
        ) from None
