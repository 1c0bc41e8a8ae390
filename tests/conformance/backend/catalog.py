"""The tools, prompts and resources that the suite asks for by name."""

import base64
import io
import json
import re
import struct
import wave
import zlib

import anyio
from asking import ROOTS, form, sample
from mcp import MCPError
from mcp.server.subscriptions import InMemorySubscriptionBus, PromptsListChanged, ToolsListChanged

TOOLS, PROMPTS = {}, {}  # By name: the definition, and the function that serves it.
CHANGES = InMemorySubscriptionBus()
TEXT = {"type": "string"}


def tool(name, description, schema=None, **properties):
    schema = schema or {"type": "object", "properties": properties, "required": list(properties)}
    definition = {"name": name, "description": description, "inputSchema": schema}
    return lambda serve: TOOLS.setdefault(name, (definition, serve))[1]


def prompt(name, description, *arguments):
    arguments = [{"name": argument, "required": True} for argument in arguments]
    definition = {"name": name, "description": description, "arguments": arguments}
    return lambda serve: PROMPTS.setdefault(name, (definition, serve))[1]


def always(*blocks):
    async def serve(call):
        return list(blocks)

    return serve


def text(value):
    return {"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}


def embedded(uri, content):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": content}}


def one_pixel():
    header = struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"\0\x80"), b"IEND"]
    framed = [(len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks]
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()


def silence():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16))
    return base64.b64encode(file.getvalue()).decode()


IMAGE = {"type": "image", "mimeType": "image/png", "data": one_pixel()}
AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": silence()}
NOTE = embedded("test://embedded-resource", "A note that travels inside a result.")

tool("test_simple_text", "Returns text.")(always(text("Plain text.")))
tool("test_image_content", "Returns an image.")(always(IMAGE))
tool("test_audio_content", "Returns a sound.")(always(AUDIO))
tool("test_embedded_resource", "Returns a resource.")(always(NOTE))
tool("test_multiple_content_types", "Returns three kinds.")(always(text("Three:"), IMAGE, NOTE))
tool("test_routed", "Has a header.", region=TEXT | {"x-mcp-header": "Region"})(always(text("OK")))

CONTACT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object", "required": ["city"]}},
    "properties": {"address": {"$ref": "#/$defs/address"}, "phone": TEXT, "email": TEXT},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
tool("json_schema_2020_12_tool", "Has a rich schema.", CONTACT)(always(text("OK")))


class ToolFailure(Exception):
    pass


@tool("test_error_handling", "Always fails.")
async def fail(call):
    raise ToolFailure("This tool fails on purpose.")


@tool("test_tool_with_progress", "Reports progress three times.")
async def report_progress(call):
    for done in (0, 50, 100):
        await call.session.report_progress(done, 100)
        await anyio.sleep(0.05)
    return [text("Finished.")]


@tool("test_tool_with_logging", "Logs three lines.")
@tool("test_logging_tool", "Logs three lines.")
async def log(call):
    for line in ("Starting", "Working", "Done"):
        await call.session.send_log_message("info", line, None, call.context.request_id)
        await anyio.sleep(0.05)
    return [text("Logged.")]


@tool("test_trigger_tool_change", "Adds a tool.")
async def add_tool(call):
    tool(f"added_tool_{len(TOOLS)}", "Came later.")(always(text("Here.")))
    return await announce(call, ToolsListChanged(), call.session.send_tool_list_changed)


@tool("test_trigger_prompt_change", "Adds a prompt.")
async def add_prompt(call):
    prompt(f"added_prompt_{len(PROMPTS)}", "Came later.")(always(text("Here.")))
    return await announce(call, PromptsListChanged(), call.session.send_prompt_list_changed)


async def announce(call, event, notify):
    await (CHANGES.publish(event) if call.modern else notify())
    return [text("Added.")]


def asking(**asks):
    async def serve(call):
        return [text(await call.ask(**asks))]

    return serve


@tool("test_sampling", "Asks the client's model.", prompt=TEXT)
async def ask_model(call):
    return [text(await call.ask(reply=sample(call.arguments["prompt"])))]


@tool("test_elicitation", "Asks the user.", message=TEXT)
async def ask_user(call):
    return [text(await call.ask(who=form(call.arguments["message"], username=TEXT, email=TEXT)))]


NAME = form("Who are you?", name=TEXT)
CONFIRMATION = form("Go on?", ok={"type": "boolean"})
CAPITAL = sample("Name the capital of France.")
DEFAULTS = form(
    "Check these values.",
    name=TEXT | {"default": "John Doe"},
    age={"type": "integer", "default": 30},
    score={"type": "number", "default": 95.5},
    status=TEXT | {"enum": ["active", "inactive", "pending"], "default": "active"},
    verified={"type": "boolean", "default": True},
)
PLAIN = TEXT | {"enum": ["option1", "option2", "option3"]}
TITLED = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
CHOICES = form(
    "Choose.",
    untitledSingle=PLAIN,
    titledSingle=TEXT | {"oneOf": TITLED},
    legacyEnum=TEXT | {"enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
    untitledMulti={"type": "array", "items": PLAIN},
    titledMulti={"type": "array", "items": {"anyOf": TITLED}},
)
ROUNDS = "test_input_required_result_"

tool("test_elicitation_sep1034_defaults", "A form with defaults.")(asking(values=DEFAULTS))
tool("test_elicitation_sep1330_enums", "A form with every kind of choice.")(asking(picks=CHOICES))
tool("test_missing_capability", "Needs sampling.")(asking(reply=CAPITAL))
tool("test_streaming_elicitation", "Needs a name.")(asking(user_name=NAME))
tool(f"{ROUNDS}elicitation", "Needs a name.")(asking(user_name=NAME))
tool(f"{ROUNDS}sampling", "Needs a model.")(asking(capital_question=CAPITAL))
tool(f"{ROUNDS}list_roots", "Needs roots.")(asking(client_roots=ROOTS))
tool(f"{ROUNDS}multiple_inputs", "Needs three answers at once.")(
    asking(with_state=True, user_name=NAME, greeting=sample("Say hello."), client_roots=ROOTS)
)


@tool(f"{ROUNDS}request_state", "Needs its state back.")
@tool(f"{ROUNDS}tampered_state", "Needs its state back unchanged.")
async def confirm(call):
    await call.ask(with_state=True, confirm=CONFIRMATION)
    if call.modern and call.state is None:
        raise MCPError(-32602, "The requestState did not come back.")
    return [text("state-ok")]


@tool(f"{ROUNDS}multi_round", "Asks twice.")
async def ask_twice(call):
    first = await call.ask(with_state=True, step1=NAME)
    second = await call.ask(with_state=True, step2=form("Which colour?", color=TEXT))
    return [text(first | second)]


@tool(f"{ROUNDS}capabilities", "Asks only what the client can answer.")
async def ask_what_is_declared(call):
    asks = {"reply": CAPITAL, "user_name": NAME}
    return [text(await call.ask(**{key: ask for key, ask in asks.items() if call.declared(ask)}))]


prompt("test_simple_prompt", "Plain text.")(always(text("Say something simple.")))
prompt("test_prompt_with_image", "An image.")(always(IMAGE, text("Describe it.")))
prompt(f"{ROUNDS}prompt", "Needs context.")(asking(user_context=form("About?", context=TEXT)))


@prompt("test_prompt_with_arguments", "Repeats its arguments.", "arg1", "arg2")
async def repeat_arguments(call):
    return [text(call.arguments)]


@prompt("test_prompt_with_embedded_resource", "Embeds a resource.", "resourceUri")
async def embed(call):
    return [embedded(call.arguments["resourceUri"], "Some content."), text("Sum it up.")]


CONTENTS = {
    "test://static-text": {"mimeType": "text/plain", "text": "Text that never changes."},
    "test://static-binary": {"mimeType": "image/png", "blob": IMAGE["data"]},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Text to subscribe to."},
}
RESOURCES = [{"uri": uri, "name": uri[7:], "description": "A sample."} for uri in CONTENTS]
TEMPLATES = [{"uriTemplate": "test://template/{id}/data", "name": "data", "description": "By id."}]


def contents_of(uri):
    if match := re.fullmatch(r"test://template/([^/]+)/data", uri):
        return {"mimeType": "application/json", "text": json.dumps({"id": match[1]})}
    return CONTENTS.get(uri)
