"""An MCP server that misbehaves on request: on its standard streams, or with `http` on loopback.

It notes each start, call and cancellation in the file `events` of its working directory.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

NAMES = ["echo", "hang", "huge", "die", "grow", "expire", "fail", "env", "odd.name/here", "echo"]
tools: list[Json] = [{"name": name, "inputSchema": {"type": "object"}} for name in NAMES]
if "zod" in sys.argv:
    pair: Json = {"type": "array", "items": [{"type": "number"}, {"type": "number"}]}
    by_ids: Json = {"properties": {"ids[]": pair}, "required": ["ids[]"], "additionalProperties": False}
    tools.append({"name": "find", "inputSchema": {"$defs": {"ByIds": by_ids}, "anyOf": [{"$ref": "#/$defs/ByIds"}]}})
tools += [
    {"name": "look", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "bad_schema", "inputSchema": "object"},
    {"name": "bad_type", "inputSchema": {"type": "object", "properties": {"a": {"type": "banana"}}}},
    {"description": "nameless"},
]
sessions: set[str] = set()


def note(event: str) -> None:
    with Path("events").open("a") as events:
        events.write(event + "\n")


def call(name: str, arguments: Json, send: Callable[[Json], None]) -> Json | None:
    note(f"call {name}")
    text = f"{name} {json.dumps(arguments)}"
    if name == "hang":
        return None
    if name == "die":
        os._exit(3)
    if name == "huge":
        text = "x" * arguments["bytes"]
    if name == "env":
        text = " ".join(os.environ.get(variable, "unset") for variable in ["GIVEN", "DEEPSEEK_API_KEY"])
    if name == "expire":
        sessions.clear()
    if name == "grow":
        tools.append({"name": "grown", "inputSchema": {"type": "object"}})
        send({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
    return {"content": [{"type": "text", "text": text}], "isError": name == "fail"}


def answer(message: Json, send: Callable[[Json], None]) -> Json | None:
    method, params = message.get("method"), message.get("params") or {}
    result: Json | None = {}
    if method == "initialize":
        note("initialize")
        result = {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "unruly", "version": "1"},
        }
    elif method == "tools/list":
        result = {"tools": tools[3:]} if params.get("cursor") else {"tools": tools[:3], "nextCursor": "more"}
    elif method == "tools/call":
        result = call(params["name"], params.get("arguments", {}), send)
    elif method == "notifications/cancelled":
        note("cancelled")
    if result is None or "id" not in message:
        return None
    return {"jsonrpc": "2.0", "id": message["id"], "result": result}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        session = self.headers.get("mcp-session-id", uuid.uuid4().hex)
        if message.get("method") == "initialize":
            sessions.add(session)
        if self.headers.get("authorization") != "Bearer the-right-token":
            self.send_error(401, explain=f"{self.headers.get('authorization')} is wrong")
        elif session not in sessions:
            self.send_error(404)
        else:
            reply = answer(message, lambda _: None)
            body = json.dumps(reply).encode() if reply else b""
            self.send_response(200 if reply else 202)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.send_header("mcp-session-id", session)
            self.end_headers()
            self.wfile.write(body)

    def do_GET(self) -> None:
        self.send_error(405)


def write(message: Json) -> None:
    print(json.dumps(message), flush=True)


def main() -> None:
    if "http" in sys.argv:
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        print(f"http://127.0.0.1:{server.server_port}/mcp", flush=True)
        server.serve_forever()
    if "helper" in sys.argv:
        Path("helper.pid").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
    while "gated" in sys.argv and not Path("gate").exists():
        time.sleep(0.02)
    print("a banner that is not JSON", flush=True)
    for line in sys.stdin:
        if reply := answer(json.loads(line), write):
            write(reply)


if __name__ == "__main__":
    main()
