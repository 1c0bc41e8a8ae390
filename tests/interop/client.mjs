// Plays a script with an official TypeScript client: `sdk` (1.x) or `client` (2.x). See clients.py.
import { readFileSync } from "node:fs";
import { json } from "node:stream/consumers";
import { Agent, fetch } from "undici";

const { package: name, route, script, replies } = await json(process.stdin);
const parts = {
  sdk: ["/client/index.js", "/client/stdio.js", "/client/streamableHttp.js", "/types.js"],
  client: ["", "/stdio"],
}[name];
const modules = await Promise.all(parts.map((part) => import(`@modelcontextprotocol/${name}${part}`)));
const sdk = Object.assign({}, ...modules);

function open() {
  if (route.command) {
    const [command, ...args] = route.command;
    return new sdk.StdioClientTransport({ command, args, env: route.env });
  }
  const [ca, cert, key] = ["ca", "cert", "key"].map((file) => readFileSync(`${route.identity}/${file}.pem`));
  const dispatcher = new Agent({ connect: { ca, cert, key } });
  const withCertificate = (url, options) => fetch(url, { ...options, dispatcher });
  return new sdk.StreamableHTTPClientTransport(new URL(route.url), { fetch: withCertificate });
}

const capabilities = { sampling: {}, elicitation: { form: {}, url: {} } };
const client = new sdk.Client(
  { name: "interop", version: "1" },
  { capabilities, versionNegotiation: { mode: "auto" } },
);
const asked = [];
for (const [method, schema, reply] of [
  ["sampling/createMessage", sdk.CreateMessageRequestSchema, replies.sampling],
  ["elicitation/create", sdk.ElicitRequestSchema, replies.elicitation],
]) {
  client.setRequestHandler(name === "sdk" ? schema : method, (request) => {
    asked.push(request.params);
    return reply;
  });
}

const transport = open();
let version;
if (name === "sdk") {
  const tell = transport.setProtocolVersion?.bind(transport);
  transport.setProtocolVersion = (negotiated) => {
    version = negotiated;
    tell?.(negotiated);
  };
}
await client.connect(transport);
version ??= client.getNegotiatedProtocolVersion();

const functions = {
  "tools/list": "listTools",
  "tools/call": "callTool",
  "prompts/list": "listPrompts",
  "prompts/get": "getPrompt",
  "completion/complete": "complete",
  "resources/list": "listResources",
  "resources/templates/list": "listResourceTemplates",
  "resources/read": "readResource",
};
const asError = ({ code, message }) => ({ error: { code, message } });
const answers = [];
for (const [method, params] of script) {
  answers.push(await client[functions[method]](params).catch(asError));
}
await client.close();
console.log(JSON.stringify({ version, answers, asked }));
