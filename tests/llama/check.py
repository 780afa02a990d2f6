"""Checks troupe against a real server: `check.py TROUPE LLAMA_SERVER MODEL`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

PROVIDERS = {"anthropic": "Messages", "openai-compatible": "Chat", "openai": "Responses"}
WINDOW = 1024
PATIENCE = 180
SERVER = ["--ctx-size", str(WINDOW), "--threads", "1", "--predict", "48"]

# Without tools the prompt is short, so one thread answers in a moment.
NO_TOOLS = "- {name: restrict-tools, config: {allow: []}}"
PATCH = """
- id: system-prompt
  config: {includeHarnessIdentity: false, includeRuntimeContext: false, personaPrefix: Answer briefly.}
"""


def is_ready(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def serving(server: str, model: str, log: Path, options: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [server, "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--parallel", "1", "--temp", "0", *options]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"llama-server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


class Troupe:
    def __init__(self, binary: str, root: Path, url: str) -> None:
        self.workspace = root / "workspace"
        self.workspace.mkdir()
        (root / "patch.yml").write_text(PATCH)
        (root / "home/presets").mkdir(parents=True)
        (root / "home/presets/no-tools.yml").write_text(NO_TOOLS)
        self.command = [binary, "--patch", str(root / "patch.yml")]
        self.env = {"PATH": os.environ["PATH"], "HOME": str(root), "TROUPE_HOME": str(root / "home")}
        for vendor in ("ANTHROPIC", "OPENAI"):
            self.env |= {f"{vendor}_BASE_URL": f"{url}/v1", f"{vendor}_API_KEY": "none"}

    def ask(self, provider: str, *arguments: str, with_tools: bool = False) -> tuple[int, list[dict[str, Any]]]:
        """The exit code and the events of one headless run."""
        preset = [] if with_tools else ["--preset", "no-tools"]
        command = [*self.command, "--model", f"{provider}/small", "headless", "--json", *preset, *arguments]
        done = subprocess.run(
            command, cwd=self.workspace, env=self.env, stdout=subprocess.PIPE, timeout=PATIENCE, check=False
        )
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


def phases(events: list[dict[str, Any]], phase: str) -> list[dict[str, Any]]:
    return [event for event in events if event.get("phase") == phase]


def text_turns(troupe: Troupe, provider: str) -> str:
    code, events = troupe.ask(provider, "What is the capital of France?")
    answer: str = events[-1]["text"]
    assert code == 0 and "Paris" in answer, events
    first = phases(events, "step_end")[0]["usage"]
    assert first["totalTokens"] > first["outputTokens"] > 0, first

    code, events = troupe.ask(provider, "--session-id", events[0]["sessionId"], "What is the capital of Italy?")
    assert code == 0 and "Rome" in events[-1]["text"], events
    second = phases(events, "step_end")[0]["usage"]
    assert second["cacheReadTokens"] >= first["totalTokens"] - first["outputTokens"], (first, second)
    return answer


def overflow(troupe: Troupe, provider: str) -> str:
    code, events = troupe.ask(provider, " ".join(f"word {number}" for number in range(WINDOW)))
    error = phases(events, "turn_end")[0]["reason"]["error"]
    assert (code, error["code"]) == (1, "CONTEXT_WINDOW_EXCEEDED"), events
    message: str = error["message"]
    assert str(WINDOW) in message, message
    return message


def dropped_tools(troupe: Troupe, provider: str) -> str:
    """This model's template has no place for tools, which the server would leave out without a word."""
    code, events = troupe.ask(provider, "List the files here.", with_tools=True)
    message: str = phases(events, "turn_end")[0]["reason"]["error"]["message"]
    assert code == 1 and "--chat-template-file" in message, events
    return message


def known_window(troupe: Troupe, provider: str) -> str:
    _, events = troupe.ask(provider, "What is the capital of France?")
    export = [*troupe.command, "sessions", "export", events[0]["sessionId"]]
    log = subprocess.run(export, cwd=troupe.workspace, env=troupe.env, stdout=subprocess.PIPE, check=True).stdout
    context = next(event for event in map(json.loads, log.splitlines()) if event["type"] == "request/context")
    assert context["data"]["contextWindow"] == WINDOW, context
    return f"{WINDOW} tokens"


def main(binary: str, server: str, model: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, serving(server, model, Path(scratch, "server.log"), SERVER) as url:
        troupe = Troupe(binary, Path(scratch), url)
        for provider, wire in PROVIDERS.items():
            for check in (known_window, dropped_tools, text_turns, overflow):
                print(f"ok  {wire} {check.__name__}: {check(troupe, provider)!r}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
