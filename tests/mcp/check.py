"""Drives troupe against @modelcontextprotocol/server-everything. Usage: check.py TROUPE SERVER.js"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

from model import Json, Model, call, say

TROUPE, SERVER = sys.argv[1:3]
# By itself the server listens on every interface.
LOOPBACK = (
    "data:text/javascript,import {Server} from 'node:net'; const listen = Server.prototype.listen;"
    "Server.prototype.listen = function (port, ready) { return listen.call(this, +port, '127.0.0.1', ready) }"
)


def tool(name: str, **arguments: Any) -> Json:
    return call(f"mcp__everything__{name}", **arguments)


class Everything(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.work = self.root / "work"
        self.work.mkdir()
        self.model = self.enterContext(Model())
        self.addCleanup(self.model.shutdown)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.root)}
        self.patches: list[Json] = [{"id": "mcp", "config": {"startupWaitMs": 60_000}}]

    def troupe(self, *arguments: str) -> None:
        env = self.env | {"DEEPSEEK_API_KEY": "sk-for-the-model-only", "DEEPSEEK_BASE_URL": self.model.url}
        subprocess.run([TROUPE, *arguments], cwd=self.work, env=env, check=True, timeout=100)

    def task(self, *calls: Json) -> list[Json]:
        """Makes the calls in one step, and gives their results."""
        self.model.reply(*calls)
        self.model.reply(say("done"))
        (self.root / "patch.yml").write_text(json.dumps(self.patches))
        self.troupe("headless", "--patch", str(self.root / "patch.yml"), "go")
        blocks = self.model.requests[-1]["messages"][-1]["content"]
        return [block for block in blocks if block["type"] == "tool_result"]

    def row(self, **config: Any) -> None:
        config |= {"serverName": "everything", "startupWaitMs": 60_000}
        self.patches.append({"insert": [{"id": "e", "name": "@deepseek-ai/dsh-mcp-client", "config": config}]})

    def serve_http(self) -> str:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = ["node", "--import", LOOPBACK, SERVER, "streamableHttp"]
        env = self.env | {"PORT": str(port)}
        server = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        self.enterContext(server)
        self.addCleanup(server.kill)
        self.assertTrue(any("listening" in line for line in server.stderr or []))
        return f"http://127.0.0.1:{port}/mcp"

    def exercise(self) -> None:
        expected = [
            (tool("echo", message="héllo\n😀"), "Echo: héllo\n😀"),
            (tool("get-sum", a=2, b=40), "is 42"),
            (tool("get-structured-content", location="Chicago"), '"temperature"'),
            (tool("get-resource-links", count=2), "demo://resource/dynamic/"),
            (tool("get-resource-reference"), "[resource demo://resource/dynamic/text/1]\nResource 1"),
            (tool("trigger-long-running-operation", duration=0.2, steps=2), "completed"),
            (tool("get-tiny-image"), "image"),
            (tool("get-env"), "PATH"),
            (call("list_mcp_resources"), "demo://resource/static/document/"),
            (call("list_mcp_resource_templates", server="everything"), "{resourceId}"),
            (call("read_mcp_resource", server="everything", uri="demo://resource/dynamic/text/7"), "Resource 7"),
            (call("read_mcp_resource", server="everything", uri="demo://resource/dynamic/blob/7"), "not shown"),
            (tool("get-sum", a="two"), "Error: "),
            (call("read_mcp_resource", server="everything", uri="demo://nothing"), "Error: "),
        ]
        results = self.task(*(made for made, _ in expected))

        for (made, part), result in zip(expected, results, strict=True):
            text = "".join(block.get("text", "") for block in result["content"])
            with self.subTest(made["name"]):
                self.assertIn(part, text)
                self.assertEqual(result.get("is_error", False), part == "Error: ", text)
                self.assertNotIn("sk-for-the-model-only", text)
                self.assertNotIn("cannot be shown", text)
        self.assertIn("The MCP server `everything` says", json.dumps(self.model.requests[0]["system"]))

    def test_stdio_from_a_row(self) -> None:
        self.row(transport="stdio", command="node", args=[SERVER, "stdio"])
        self.exercise()

    def test_http_from_a_row(self) -> None:
        self.row(transport="streamable-http", url=self.serve_http())
        self.exercise()

    def test_both_from_a_trusted_project(self) -> None:
        servers = {
            "everything": {"command": "node", "args": [SERVER]},
            "remote": {"type": "http", "url": self.serve_http()},
        }
        (self.work / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
        calls = [tool("echo", message="a"), call("mcp__remote__echo", message="b")]
        self.assertEqual([result.get("is_error") for result in self.task(*calls)], [True, True])

        self.troupe("trust")

        self.assertEqual([result["content"][0]["text"] for result in self.task(*calls)], ["Echo: a", "Echo: b"])


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1], verbosity=2)
