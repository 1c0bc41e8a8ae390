"""Asking the client for something in mid-call, written once for both protocol versions."""

import json

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.shared.message import ServerMessageMetadata

MODERN = "2026-07-28"
CAPABILITY_MISSING = -32021
KINDS = {
    "elicitation/create": ("elicitation", types.ElicitRequest, types.ElicitResult),
    "sampling/createMessage": ("sampling", types.CreateMessageRequest, types.CreateMessageResult),
    "roots/list": ("roots", types.ListRootsRequest, types.ListRootsResult),
}
ROOTS = {"method": "roots/list", "params": {}}


def form(message, **properties):
    required = [name for name, schema in properties.items() if "default" not in schema]
    schema = {"type": "object", "properties": properties, "required": required}
    params = {"message": message, "requestedSchema": schema}
    return {"method": "elicitation/create", "params": params}


def sample(prompt):
    messages = [{"role": "user", "content": {"type": "text", "text": prompt}}]
    return {"method": "sampling/createMessage", "params": {"messages": messages, "maxTokens": 100}}


class Unanswered(Exception):
    """Ends a round. The handler runs again from its start when the client comes back."""

    def __init__(self, asks, state):
        self.result = {"resultType": "input_required", "inputRequests": asks}
        if state is not None:
            self.result["requestState"] = json.dumps(state)


class Call:
    """One request, and what the client has answered so far."""

    def __init__(self, context):
        self.context, self.session = context, context.session
        self.modern = context.protocol_version == MODERN
        self.arguments = context.params.get("arguments") or {}
        self.state = context.params.get("requestState")
        self.answers = json.loads(self.state or "{}") | (context.params.get("inputResponses") or {})

    def declared(self, ask):
        return getattr(self.session.client_capabilities, KINDS[ask["method"]][0]) is not None

    async def ask(self, *, with_state=False, **asks):
        """The answers, under the keys of `asks`."""
        if missing := {KINDS[a["method"]][0]: {} for a in asks.values() if not self.declared(a)}:
            data = {"requiredCapabilities": missing}
            raise MCPError(CAPABILITY_MISSING, "The client lacks a capability.", data)
        if not self.modern:
            await self._send_together(asks)
        if still_open := {key: ask for key, ask in asks.items() if key not in self.answers}:
            raise Unanswered(still_open, self.answers if with_state else None)
        return {key: self.answers[key] for key in asks}

    async def _send_together(self, asks):
        errors = []
        async with anyio.create_task_group() as tasks:
            for key, ask in asks.items():
                tasks.start_soon(self._send, key, ask, errors)
        if errors:
            raise errors[0]

    async def _send(self, key, ask, errors):
        _, request, result = KINDS[ask["method"]]
        related = ServerMessageMetadata(related_request_id=self.context.request_id)
        try:
            answer = await self.session.send_request(request(**ask), result, metadata=related)
        except MCPError as error:
            errors.append(error)
        else:
            self.answers[key] = answer.model_dump(mode="json", by_alias=True, exclude_none=True)
