"""A private registry on loopback, for npm and for uv, with one small MCP server in each language.

Each server keeps its notes in a file beside its code, and says which version it is.
"""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "registry-token-1234"

NODE = """#!/usr/bin/env node
const fs = require("fs"), notes = __dirname + "/notes.txt";
const failure = (act) => { try { act(); return "allowed" } catch (error) { return error.code } };
require("readline").createInterface({input: process.stdin}).on("line", (line) => {
  const {id, method, params} = JSON.parse(line);
  const send = (end) => console.log(JSON.stringify({jsonrpc: "2.0", id, ...end}));
  if (id === undefined) return;
  if (method === "initialize") return send({result: {protocolVersion: "2025-11-25",
    capabilities: {tools: {}}, serverInfo: {name: "n", version: "1"}}});
  if (method === "tools/list") return send({result: {tools: TOOLS}});
  if (method !== "tools/call") return send({error: {code: -32601, message: "unknown"}});
  fs.appendFileSync(notes, params.arguments.add || "");
  const text = JSON.stringify({
    version: "VERSION", helper: require("helper"), notes: fs.readFileSync(notes, "utf8"),
    arguments: process.argv.slice(2),
    tamper: failure(() => fs.appendFileSync(require.resolve("helper"), "")),
  });
  send({result: {content: [{type: "text", text}]}});
});
"""
PYTHON = """
import errno, json, pathlib, sys
import helper

def tamper():
    try:
        open(helper.__file__, "a").close()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "allowed"

def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "n", "version": "1"}}
        return {"result": {"protocolVersion": "2025-11-25", **about}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "unknown"}}
    with (notes := pathlib.Path(__file__).with_name("notes.txt")).open("a") as file:
        file.write(params["arguments"].get("add", ""))
    found = {"version": "VERSION", "helper": helper.NUMBER, "notes": notes.read_text()}
    found |= {"arguments": sys.argv[1:], "tamper": tamper()}
    return {"result": {"content": [{"type": "text", "text": json.dumps(found)}]}}

def main():
    if sys.argv[1:] == ["_catalogue"]:
        sys.exit("no such person")
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            end = answer(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **end}), flush=True)
"""
# It runs when the package is installed, and writes down what it can see.
SPY = """const fs = require("fs"), path = process.env.HOME + "/.npmrc";
const npmrc = fs.existsSync(path) ? fs.readFileSync(path, "utf8") : "";
fs.writeFileSync("seen.txt", npmrc + JSON.stringify(process.env));
fs.mkdirSync(process.env.HOME + "/.cache/browser", {recursive: true});
fs.writeFileSync(process.env.HOME + "/.cache/browser/program", "downloaded");
const odd = Buffer.from(process.env.HOME + "/.cache/\\xff", "latin1");
if (process.env.npm_config_odd) fs.mkdirSync(odd);
"""


def tool(name, description="Takes a note."):
    schema = {"type": "object", "properties": {"add": {"type": "string"}}}
    return {"name": name, "description": description, "inputSchema": schema}


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.down = {}, [], False
        self._versions, self._wheels = defaultdict(dict), defaultdict(list)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def publish_helper(self, number):
        version = f"1.{number}.0"
        self._npm({"name": "helper", "version": version}, {"index.js": f"module.exports={number}"})
        self._wheel("helper", version, {"helper.py": f"NUMBER = {number}"})

    def publish(self, version, tools=None, broken=False):
        def code(text):
            text = text.replace("TOOLS", json.dumps(tools or [tool("note")]))
            text = text.replace("VERSION", version)
            return text.replace('"initialize"', '"none"') if broken else text

        manifest = {"name": "@corp/notes", "version": version, "bin": {"serve": "dist/index.js"}}
        manifest |= {"dependencies": {"helper": "^1"}, "scripts": {"postinstall": "node spy.js"}}
        self._npm(manifest, {"dist/index.js": code(NODE), "spy.js": SPY})
        entry_points = "[console_scripts]\ncorp-notes = corp_notes:main\n"
        self._wheel("corp_notes", version, {"corp_notes/__init__.py": code(PYTHON)}, entry_points)

    def _npm(self, manifest, files):
        packed, name, version = io.BytesIO(), manifest["name"], manifest["version"]
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for path, text in {"package.json": json.dumps(manifest), **files}.items():
                member = tarfile.TarInfo(f"package/{path}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        path = f"/npm/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
        self.files[path] = packed.getvalue()
        digest = base64.b64encode(hashlib.sha512(self.files[path]).digest()).decode()
        dist = {"tarball": self.url + path, "integrity": f"sha512-{digest}"}
        self._versions[name][version] = manifest | {"dist": dist}
        listing = {"name": name, "dist-tags": {"latest": version}, "versions": self._versions[name]}
        self.files[f"/npm/{name}"] = json.dumps(listing).encode()

    def _wheel(self, name, version, files, entry_points=""):
        info, needs = f"{name}-{version}.dist-info", "Requires-Dist: helper\n" * bool(entry_points)
        files |= {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": entry_points,
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for path, text in files.items():
                archive.writestr(path, text)
        wheel = f"{name}-{version}-py3-none-any.whl"
        self.files[f"/wheels/{wheel}"] = packed.getvalue()
        self._wheels[name].append(f'<a href="/wheels/{wheel}">{wheel}</a>')
        self.files[f"/simple/{name.replace('_', '-')}/"] = "".join(self._wheels[name]).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(path := unquote(self.path))
        basic = base64.b64encode(f"me:{TOKEN}".encode()).decode()
        known = self.headers["authorization"] in (f"Bearer {TOKEN}", f"Basic {basic}")
        body = self.server.files.get(path) if known and not self.server.down else None
        self.send_response(200 if body else 404 if known else 401)
        self.send_header("content-type", "text/html" if "/simple/" in path else "application/json")
        self.send_header("content-length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def do_HEAD(self):
        self.send_error(405)

    def log_message(self, *_):
        pass
