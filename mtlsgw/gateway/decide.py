"""Deciding an MCP request: a pure function from a caller's view and a request to a `Decision`.

Nothing here reads the clock, the store, a file or a socket, or changes more than a cache. So the
same function can judge a live request, answer `mtlsgw explain`, or try a draft configuration.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from mtlsgw.catalog.backend import AdvertisedLists, BackendCatalog
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.prompts import check_prompt
from mtlsgw.catalog.resources import LONGEST_URI, own_uri
from mtlsgw.catalog.view import CallerView
from mtlsgw.policy.calls import CheckedCall, Prepared, finish_check
from mtlsgw.policy.grants import may_reach
from mtlsgw.policy.redact import Redactor
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.backend_side import LIST_CHANGES
from mtlsgw.protocol.client_side import check_mirrors
from mtlsgw.protocol.messages import Json, Request
from mtlsgw.protocol.refusals import Reason, Refused

MAX_URIS, LONGEST_ID = 1024, 1024  # For one `subscriptions/listen`.
ROOTS_CHANGED = "notifications/roots/list_changed"


class Decision(msgspec.Struct, frozen=True):
    """Whether policy allows a request, and by which rule. Its audit record is built from this."""

    subject: str | None = None  # The tool, prompt or URI, as the client named it.
    refusal: Refused | None = None  # None: allowed.
    rule: str | None = None  # What allows or refuses it, in words for the operator.
    backend: str | None = None  # None: the gateway answers it itself.
    params: Json = {}  # What was checked. The backend gets these in place of the client's.
    arguments: Json | None = None  # Of a tool or prompt, as the client sent them, or repaired.
    tool: Tool | None = None  # The tool that the subject stands for, allowed or not.
    checked: CheckedCall | None = None  # Of an allowed tool call: its class, and any hold.
    flow_tags: frozenset[str] = frozenset()  # The tags by which flows apply to it.
    redact: Redactor | None = None  # For whatever the backend sends back.

    def refused(self, refusal: Refused) -> "Decision":
        return msgspec.structs.replace(self, refusal=refusal, rule=refusal.detail)


class SubscribeRequest(Request, kw_only=True):
    """The part of a `subscriptions/listen` that is for one backend, or that is for none."""

    uris: list[str]


def decide(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    """Allow or refuse. Parsing has already refused each method that is not in `DECIDERS`."""
    try:
        return DECIDERS[request.method](view, request, prepared)
    except Refused as refusal:
        return Decision(request.subject).refused(refusal)


def requested_tool(view: CallerView, request: Request) -> Tool | None:
    """The granted tool that a request calls, or the tool whose rules its prompt takes."""
    try:
        if request.method == "tools/call":
            return view.granted(request.text("name"))[0]
        if request.method == "prompts/get":
            view.prompt(name := request.text("name"))
            tool = view.merged.namesake(view.merged.prompt_names.origins[name])
            return tool if isinstance(tool, Tool) and (tool.rules or tool.in_flow) else None
    except Refused:
        pass
    return None


def decides_alike(new: CallerView, old: CallerView, request: Request) -> bool:
    """Whether two views differ only in parts of the catalog that this request does not use."""
    tools = requested_tool(new, request), requested_tool(old, request)
    now, before = ((tool.backend, tool.definition) if tool else None for tool in tools)
    if request.method == "prompts/get" and new.prompts() != old.prompts():
        return False
    return new.caller is old.caller and new.merged.settings is old.merged.settings and now == before


def _call_tool(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    """The grant, then the schema, the argument rules and the access class."""
    arguments, name = request.mapping("arguments"), request.text("name")
    try:
        tool, rule = granted_tool(view, name)
        if request.headers is not None and tool.mirrors:
            # A modern request repeats some arguments in headers, which must agree with them.
            check_mirrors(request.headers, tool.mirrors, arguments)
        checked = finish_check(view.caller, tool, arguments, prepared)
    except Refused as refusal:
        if isinstance(found := view.merged.find(name), Tool):
            known = Decision(name, backend=found.backend, arguments=arguments, tool=found)
            return known.refused(refusal)
        return Decision(name, arguments=arguments).refused(refusal)
    return Decision(
        subject=name,
        rule=rule,
        backend=tool.backend,
        params={"name": tool.own_name, "arguments": checked.arguments},
        arguments=checked.repaired.arguments if checked.repaired else arguments,
        tool=tool,
        checked=checked,
        flow_tags=tool.tags if tool.in_flow else frozenset(),
        redact=tool.redact,
    )


def granted_tool(view: CallerView, name: str) -> tuple[Tool, str]:
    """`view.granted`, with a clearer refusal if the tool may be of a backend that has not listed.

    That refusal is the same whether or not another backend has a hidden tool of this name.
    """
    try:
        return view.granted(name)
    except Refused as refusal:
        if refusal.reason is Reason.TOOL_NOT_ALLOWED and (backend := _not_listed(view, name)):
            message = f"Backend {backend}, which may offer {name}, has not started yet."
            detail = f"{backend} has not listed its tools; `mtlsgw status` says why"
            raise Refused(Reason.BACKEND_UNAVAILABLE, message, detail=detail) from None
        raise


def _not_listed(view: CallerView, name: str) -> str | None:
    """A backend with no catalog yet, from which the caller would be allowed a tool of this name."""
    settings = view.merged.settings
    for backend, its in settings.backends.items():
        if backend not in view.merged.backends and name.startswith(its.prefix):
            tool = {"name": name.removeprefix(its.prefix), "inputSchema": {}}
            supposed = BackendCatalog(backend, its, AdvertisedLists(tools=[tool]))
            with suppress(Refused):
                return (
                    CallerView(view.caller, MergedCatalog(settings, [supposed])).tool(name).backend
                )
    return None


def _list(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    """Anyone may ask for a list, since it holds only what is in their view."""
    if request.params.get("cursor"):
        raise Refused(Reason.BAD_STATE, "This gateway gives no cursors: a list is one page.")
    return Decision(rule="a list holds only what the grant allows")


def _get_prompt(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    """The grant, then any rules of its namesake tool. With those, it takes the controls too."""
    arguments, name = request.mapping("arguments"), request.text("name")
    tool, checked = requested_tool(view, request), None
    try:
        catalog, own_name = view.prompt(name)
        if tool:
            prompt = catalog.prompts[own_name]
            checked = check_prompt(view.caller, tool, prompt, arguments, prepared)
    except Refused as refusal:
        return Decision(name, arguments=arguments, tool=tool).refused(refusal)
    params = {"name": own_name, "arguments": checked.arguments if checked else arguments}
    tags = tool.tags if tool and tool.in_flow else frozenset()
    ruled = {"tool": tool, "checked": checked, "flow_tags": tags}
    return _to(catalog, "prompts", name, params, arguments=arguments, **ruled)


def _complete(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    subject: Any = None
    try:
        match request.mapping("ref"):
            case {"type": "ref/prompt", "name": str(subject)}:
                catalog, own_name = view.prompt(subject)
                kind, ref = "prompts", {"type": "ref/prompt", "name": own_name}
            case {"type": "ref/resource", "uri": str(subject)}:
                catalog = view.resource(subject)
                uri = own_uri(catalog.backend, subject)
                kind, ref = "resources", {"type": "ref/resource", "uri": uri}
            case _:
                raise Refused(Reason.BAD_PARAMS, "params.ref must name a prompt or a resource.")
        if "completions" not in catalog.advertised.capabilities:
            return Decision(subject, rule="its backend has no completions, so there are none")
        params = {"ref": ref, "argument": request.mapping("argument")}
        if context := request.mapping("context"):
            params["context"] = context
    except Refused as refusal:
        return Decision(subject).refused(refusal)
    return _to(catalog, kind, subject, params)


def _read_resource(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    catalog = view.resource(uri := request.text("uri"))
    params = {"uri": own_uri(catalog.backend, uri)}
    return _to(catalog, "resources", uri, params, flow_tags=frozenset(catalog.settings.tags))


def _subscribe(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    uris = request.uris if isinstance(request, SubscribeRequest) else [request.text("uri")]
    try:
        catalogs = [_subscribable(view, uri) for uri in uris]
    except Refused as refusal:
        return Decision(" ".join(uris)).refused(refusal)
    uris = [uri for uri, catalog in zip(uris, catalogs, strict=True) if catalog is catalogs[0]]
    return _to(catalogs[0], "resources", " ".join(uris), {"uris": uris})


def _unsubscribe(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    uri = request.text("uri")
    return Decision(uri, rule="anyone may end their own subscription", params={"uri": uri})


def _listen(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    """Allow the stream, and group its URIs by backend. Each group is then decided by itself."""
    if isinstance(request, SubscribeRequest):
        return _subscribe(view, request, prepared)
    asked = request.mapping("notifications")
    uris = asked.get("resourceSubscriptions") or []
    if not isinstance(uris, list) or not all(isinstance(uri, str) for uri in uris):
        raise Refused(Reason.BAD_PARAMS, "resourceSubscriptions must be a list of URIs.")
    if len(uris) > MAX_URIS:
        raise Refused(Reason.BAD_PARAMS, f"A stream takes {MAX_URIS} URIs at most.")
    if len(str(request.id)) > LONGEST_ID:  # The stream keeps it, and repeats it in each message.
        raise Refused(Reason.BAD_PARAMS, f"A stream's id may have {LONGEST_ID} characters at most.")
    wanted = {m for m, kind in LIST_CHANGES.items() if asked.get(f"{kind}ListChanged") is True}
    groups: dict[str | None, list[str]] = {}
    for uri in dict.fromkeys(uris):
        backend = None
        with suppress(Refused):
            backend = _subscribable(view, uri).backend
        groups.setdefault(backend, []).append(uri)
    params = {"wanted": wanted, "groups": list(groups.values())}
    return Decision(rule="a stream tells only of what the grant allows", params=params)


def _subscribable(view: CallerView, uri: str) -> BackendCatalog:
    if len(uri) > LONGEST_URI:
        raise Refused(Reason.BAD_PARAMS, f"A URI may have {LONGEST_URI} characters at most.")
    return view.resource(uri)


def _roots_changed(view: CallerView, request: Request, prepared: Prepared) -> Decision:
    """The gateway makes one of these for each backend that is to be told."""
    backend = request.text("backend")
    its = view.merged.settings.backends.get(backend)
    if not (its and its.allow_roots and may_reach(view.caller, backend, its)):
        raise Refused(Reason.RESOURCE_NOT_ALLOWED, f"Backend {backend} may not have your roots.")
    return Decision(rule=f"backends.{backend}.allow_roots", backend=backend)


def _to(catalog: BackendCatalog, kind: str, subject: str, params: Json, **rest: Any) -> Decision:
    rule = f"the grant allows the {kind} of {catalog.backend}"
    return Decision(subject, None, rule, catalog.backend, params, redact=catalog.redact, **rest)


DECIDERS: dict[str, Callable[[CallerView, Request, Prepared], Decision]] = {
    "tools/call": _call_tool,
    "tools/list": _list,
    "prompts/list": _list,
    "resources/list": _list,
    "resources/templates/list": _list,
    "server/discover": _list,
    "prompts/get": _get_prompt,
    "completion/complete": _complete,
    "resources/read": _read_resource,
    "resources/subscribe": _subscribe,
    "resources/unsubscribe": _unsubscribe,
    "subscriptions/listen": _listen,
    ROOTS_CHANGED: _roots_changed,
}
