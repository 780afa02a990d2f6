"""A model on loopback that speaks the Messages wire and gives the replies that a test has queued."""

from __future__ import annotations

import json
import queue
import threading
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]


def say(text: str) -> Json:
    return {"type": "text", "text": text}


def think(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": f"signed {text}"}


def call(name: str, **arguments: Any) -> Json:
    return {"type": "tool_use", "id": f"call_{uuid.uuid4().hex}", "name": name, "input": arguments}


def _events(blocks: tuple[Json, ...]) -> Iterator[Json]:
    usage = {"input_tokens": 10, "output_tokens": 1}
    yield {"type": "message_start", "message": {"id": "m", "role": "assistant", "content": [], "usage": usage}}
    for index, block in enumerate(blocks):
        empty: Json
        if block["type"] == "tool_use":
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            fields = [field for field in block if field != "type"]
            empty = dict.fromkeys(fields, "")
            deltas = [{"type": f"{field}_delta", field: block[field]} for field in fields]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = "tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
    yield {"type": "message_stop"}


class Model(ThreadingHTTPServer):
    """Serves until `shutdown`. A request with no reply queued gets a 400."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Json] = []
        self.replies: queue.SimpleQueue[tuple[Json, ...]] = queue.SimpleQueue()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reply(self, *blocks: Json) -> None:
        self.replies.put(blocks)


class _Handler(BaseHTTPRequestHandler):
    server: Model

    def do_POST(self) -> None:
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        try:
            blocks = self.server.replies.get_nowait()
        except queue.Empty:
            self.send_error(400, "no reply is queued")
            return
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _events(blocks)).encode()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
