"""A call taken through the gateway's own checks, in their order, up to where it would be sent."""

import difflib
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.catalog.backend import BackendCatalog
from mtlsgw.catalog.lock import read_lock
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.view import CallerView
from mtlsgw.daemon.loading import read_config, survey
from mtlsgw.daemon.state import enter_state
from mtlsgw.gateway import flows, rates, symlinks
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.trust import Trust
from mtlsgw.policy.calls import check_call
from mtlsgw.policy.explanation import Fact, about_call, about_tool, about_verdict
from mtlsgw.policy.tool import Tool
from mtlsgw.policy.values import quoted
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets.storage import open_store
from mtlsgw.settings.model import Config
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.identity_folder import CERT_FILE
from pki.pem import read_certificates


@dataclass
class Answer:
    decision: str = "listed"  # Or allowed, held, refused.
    refusal: Refused | None = None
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
            "rule": refusal and refusal.detail,
            "arguments": self.forwarded,
            "facts": [{"about": label.lower(), "text": text} for label, text in self.facts],
        }


async def explain(config_path: Path, cert: Path, name: str, text: str | None) -> Answer:
    arguments = None if text is None else _parse(text)
    leaf = read_certificates(cert / CERT_FILE if cert.is_dir() else cert)[0]
    config, answer = read_config(config_path), Answer()
    enter_state(config)  # After reading the certificate, which may be root's alone.
    with closing(open_store(config)) as store:
        try:
            caller = await _identify(answer, config, store, leaf.public_bytes(Encoding.DER))
            tool = await _find(answer, config, caller, name)
            if arguments is not None:
                await _judge(answer, config, store, caller, tool, arguments)
        except Refused as refusal:
            answer.decision, answer.refusal = "refused", refusal
    return answer


def _parse(text: str) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f'the arguments are not a JSON object ({error}); write them as in \'{{"path": "/a"}}\''
        ) from None


async def _identify(answer: Answer, config: Config, store: Store, leaf: bytes) -> Caller:
    trust = await Trust.load(config.settings, store)
    caller = trust.identify(leaf, time.time())
    answer.facts.append(("Identity", f"{caller.name}, serial {caller.serial}"))
    trust.check(caller, time.time())
    return caller


async def _find(answer: Answer, config: Config, caller: Caller, name: str) -> Tool:
    settings, locked = config.settings, read_lock(config.settings)
    offers, failures = await survey(config, False)
    answer.facts += [
        ("Unknown", f"{b} did not list its tools: {why}") for b, why in failures.items()
    ]
    shelves = [
        BackendCatalog(b, settings.backends[b], offer, locked.get(b)) for b, offer in offers.items()
    ]
    catalogue = MergedCatalog(settings, shelves)
    view = CallerView(caller, catalogue)
    if isinstance(found := catalogue.find(name), Tool):
        answer.facts += [("Grant", view.grants.judge(found)[1]), *about_tool(found, settings.flows)]
    elif name not in (known := catalogue.tool_names.origins):
        meant = [shown for shown, at in known.items() if name in (at.own_name, "/".join(at))]
        if close := meant or difflib.get_close_matches(name, known):
            answer.facts.append(("Similar", ", ".join(map(quoted, close))))
    return view.tool(name)


async def _judge(
    answer: Answer, config: Config, store: Store, caller: Caller, tool: Tool, arguments: Json
) -> None:
    resolved = await symlinks.resolve(tool.paths(caller, arguments))
    answer.facts += about_call(caller, tool, arguments, resolved)
    verdict = check_call(caller, tool, arguments, resolved)
    answer.facts += about_verdict(arguments, verdict)
    await rates.foresee(store, caller, tool)
    by_flow = await flows.foresee(store, config.settings.flows, caller, tool.tags)
    if verdict.hold or by_flow:
        cause = "its class or an entry asks" if verdict.hold else "a flow asks"
        answer.facts.append(("Approval", f"{cause} for a person's approval"))
    answer.decision = "held" if verdict.hold or by_flow else "allowed"
    answer.forwarded = verdict.arguments
