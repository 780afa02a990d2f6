"""Checks troupe over TLS and HTTP/2: `check.py TROUPE`."""

import asyncio
import json
import os
import ssl
import sys
import tempfile
from asyncio import StreamReader, StreamWriter
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path
from typing import Any

import trustme
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import DataReceived, RequestReceived, StreamEnded

STREAMS_PER_CONNECTION = 100  # What the h2 library allows, like many real servers.
PATIENCE = 120
EVENTS = [{"type": "content_block_delta", "delta": {"text": "secure hello"}}, {"type": "message_stop"}]
REPLY = "".join(f"data: {json.dumps(event)}\n\n" for event in EVENTS).encode()


class Model:
    """Speaks HTTP/2, and answers nobody until `quorum` requests are open at once."""

    def __init__(self) -> None:
        self.quorum = 1
        self.waiting: list[tuple[H2Connection, StreamWriter, int]] = []
        self.port = 0
        self.tunnels: list[str] = []

    async def serve(self, reader: StreamReader, writer: StreamWriter) -> None:
        connection = H2Connection(H2Configuration(client_side=False))
        connection.initiate_connection()
        posts = set()
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                for event in connection.receive_data(data):
                    if isinstance(event, DataReceived):
                        connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                    elif isinstance(event, RequestReceived) and (b":method", b"POST") in event.headers:
                        posts.add(event.stream_id)
                    elif isinstance(event, RequestReceived):
                        connection.send_headers(event.stream_id, [(":status", "404")], end_stream=True)
                    elif isinstance(event, StreamEnded) and event.stream_id in posts:
                        self.waiting.append((connection, writer, event.stream_id))
                writer.write(connection.data_to_send())
                if len(self.waiting) >= self.quorum:
                    self.answer_all()
        writer.close()

    def answer_all(self) -> None:
        while self.waiting:
            connection, writer, stream = self.waiting.pop()
            connection.send_headers(stream, [(":status", "200")])
            connection.send_data(stream, REPLY, end_stream=True)
            writer.write(connection.data_to_send())

    async def tunnel(self, reader: StreamReader, writer: StreamWriter) -> None:
        """A proxy that leads every CONNECT to this model."""
        self.tunnels.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        from_model, to_model = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(relay(reader, to_model), relay(from_model, writer))


async def relay(reader: StreamReader, writer: StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.close()


class Troupe:
    def __init__(self, binary: str, root: Path, model: Model) -> None:
        self.workspace = root / "workspace"
        self.workspace.mkdir()
        (root / "patch.yml").write_text("- {id: llm-retry, disabled: true}")
        self.command = [binary, "--patch", str(root / "patch.yml")]
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(root),
            "SSL_CERT_FILE": str(root / "trusted.pem"),
            "DEEPSEEK_API_KEY": "a-secret-key",
            "DEEPSEEK_BASE_URL": f"https://127.0.0.1:{model.port}",
        }

    async def start(self, *arguments: str, **env: str) -> Process:
        pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "limit": 1 << 20}
        return await asyncio.create_subprocess_exec(
            *self.command, *arguments, cwd=self.workspace, env=self.env | env, **pipes
        )

    async def ask(self, **env: str) -> tuple[int, str]:
        process = await self.start("headless", "hi", **env)
        assert process.stdin
        process.stdin.close()
        stdout, stderr = await process.communicate()
        return await process.wait(), (stdout + stderr).decode()

    async def run_sessions(self, count: int) -> list[str]:
        """Prompts `count` sessions at once, and gives how each turn ended."""
        process = await self.start("--profile", "sdk")
        assert process.stdin and process.stdout
        calls: list[tuple[str, Any]] = [
            ("initialize", {"cwd": str(self.workspace), "provider": "deepseek-official", "model": "deepseek-flash"})
        ]
        blocks = [{"type": "text", "text": "hi"}]
        calls += [("session/prompt", {"sessionId": f"s{n}", "contentBlocks": blocks}) for n in range(count)]
        endings: list[str] = []
        try:
            for number, (method, params) in enumerate(calls):
                call = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
                process.stdin.write(json.dumps(call).encode() + b"\n")
                if number == 0:
                    await process.stdout.readline()
            while len(endings) < count:
                event = json.loads(await process.stdout.readline()).get("params", {}).get("event", {})
                if event.get("type") == "turn/end":
                    endings.append(event["data"]["reason"]["kind"])
        finally:
            process.kill()
            await process.communicate()
        return endings


async def main(binary: str, root: Path) -> None:
    authority, model = trustme.CA(), Model()
    authority.cert_pem.write_to_path(root / "trusted.pem")
    trustme.CA().cert_pem.write_to_path(root / "other.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.set_alpn_protocols(["h2"])
    authority.issue_cert("127.0.0.1", "model.invalid").configure_cert(tls)
    server = await asyncio.start_server(model.serve, "127.0.0.1", 0, ssl=tls, backlog=2048)
    model.port = server.sockets[0].getsockname()[1]
    proxy = await asyncio.start_server(model.tunnel, "127.0.0.1", 0)
    troupe = Troupe(binary, root, model)

    assert await troupe.ask() == (0, "secure hello\n")
    print("ok  a turn over HTTP/2")

    code, output = await troupe.ask(SSL_CERT_FILE=str(root / "other.pem"))
    assert code == 1 and "certificate" in output, output
    print("ok  an untrusted certificate is refused")

    address = f"http://user:word@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    assert await troupe.ask(DEEPSEEK_BASE_URL="https://model.invalid", https_proxy=address) == (0, "secure hello\n")
    (request,) = model.tunnels
    assert request.startswith("CONNECT model.invalid:443") and "Basic" in request and "secret" not in request, request
    print("ok  a turn through a proxy")

    model.quorum = 3 * STREAMS_PER_CONNECTION
    assert await troupe.run_sessions(model.quorum) == ["completed"] * model.quorum
    print(f"ok  {model.quorum} streams at once, with {STREAMS_PER_CONNECTION} allowed on a connection")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(asyncio.wait_for(main(sys.argv[1], Path(scratch)), PATIENCE))
