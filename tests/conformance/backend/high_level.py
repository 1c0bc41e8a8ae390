"""The fixture in both versions, with its questions asked as the SDK's high-level API asks them.

`Context.elicit` and `create_message` are requests in mid-call, which only a legacy session has.
"""

import catalog
from mcp.server.elicitation import elicit_with_validation
from mcp_types import SamplingMessage
from pydantic import BaseModel


class User(BaseModel):
    username: str
    email: str


def install():
    for name, handler in HANDLERS.items():
        catalog.TOOLS[name] = catalog.TOOLS[name][0], handler


async def ask_user(call):
    message, id = call.arguments["message"], call.context.request_id
    return [catalog.text(str(await elicit_with_validation(call.session, message, User, id)))]


async def ask_model(call):
    prompt = SamplingMessage(role="user", content=catalog.text(call.arguments["prompt"]))
    id = call.context.request_id
    answer = await call.session.create_message([prompt], max_tokens=100, related_request_id=id)
    return [catalog.text(str(answer))]


def asking(form):
    async def ask(call):
        message, schema = form["params"]["message"], form["params"]["requestedSchema"]
        answer = await call.session.elicit_form(message, schema, call.context.request_id)
        return [catalog.text(str(answer))]

    return ask


HANDLERS = {
    "test_elicitation": ask_user,
    "test_sampling": ask_model,
    "test_elicitation_sep1034_defaults": asking(catalog.DEFAULTS),
    "test_elicitation_sep1330_enums": asking(catalog.CHOICES),
}
