"""Asks a real language server through the real binary. Usage: check.py TROUPE SERVER."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from model import Json, Model, call, say

SHAPES = """\
class Shape:
    def größe(self) -> int:
        return 0


class Square(Shape):
    def größe(self) -> int:
        return 4


_ = "😀世界"; ORIGIN = Shape()
"""
# With a byte order mark and CRLF. Before each name, bytes, characters and UTF-16 units all differ.
MAIN = '\ufefffrom shapes import ORIGIN\r\n\r\n_ = "😀😀😀😀😀😀😀é"; n: int = ORIGIN.größe()\r\n'
FILE = "mäin file.py"
# Notes each start, holds a lock for as long as any of its processes lives, and kills its own group when told to.
WRAPPER = 'echo start >>.starts; exec 9>.lock; flock -s 9; (read _ <.die; kill -9 0) & exec "$0" --stdio'


class Harness:
    """An SDK server with a scripted model."""

    def __init__(self, troupe: str, server: str, root: Path) -> None:
        self.model, self.workspace = Model(), root / "wörk space"
        self.workspace.mkdir()
        os.mkfifo(self.workspace / ".die")
        python = {
            "command": "sh",
            "args": ["-c", WRAPPER, server],
            "extensionToLanguage": {".py": "python"},
        }
        patch = [
            {"id": "lsp-stdio", "disabled": False, "config": {"servers": {"python": python}}},
            {"id": "tool-lsp", "disabled": False, "config": {"timeoutMs": 120_000}},
        ]
        (root / "patch.yml").write_text(json.dumps(patch))
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(root),
            "TMPDIR": str(root),
            "TROUPE_HOME": str(root / "home"),
            "DEEPSEEK_API_KEY": "key",
            "DEEPSEEK_BASE_URL": self.model.url,
        }
        command = [troupe, "--profile", "sdk", "--patch", str(root / "patch.yml")]
        self.process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.request("initialize", cwd=str(self.workspace), provider="deepseek-official", model="deepseek-flash")

    def request(self, method: str, **params: Any) -> None:
        assert self.process.stdin and self.process.stdout
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()
        response = next(answer for answer in map(json.loads, self.process.stdout) if "id" in answer)
        assert "result" in response, response

    def ask(self, operation: str, file: str, at: Json | None = None, session: str = "s") -> str:
        self.model.reply(call("lsp", operation=operation, file_path=file, **(at or {})))
        self.model.reply(say("ok"))
        self.request("session/prompt", sessionId=session, contentBlocks=[{"type": "text", "text": "look"}])
        self.request("session/wait", sessionId=session)
        return str(self.model.requests[-1]["messages"][-1]["content"][0]["content"][0]["text"])

    def starts(self) -> int:
        notes = self.workspace / ".starts"
        return len(notes.read_text().split()) if notes.exists() else 0

    def kill_server(self) -> None:
        """Has it kill itself, since its id may mean another process outside the sandbox."""
        (self.workspace / ".die").write_text("\n")
        self.await_no_server()

    def await_no_server(self) -> None:
        with (self.workspace / ".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)


def place(text: str, line: int, word: str) -> Json:
    before = text.splitlines()[line - 1].split(word)[0].lstrip("\ufeff")
    return {"line": line, "character": len(before.encode("utf-16-le")) // 2 + 1}


def expect(what: str, found: object, wanted: object) -> None:
    assert found == wanted, f"{what}: {found!r} is not {wanted!r}"
    print("ok:", what, flush=True)


def check(harness: Harness) -> None:
    ask, shapes = harness.ask, harness.workspace / "shapes.py"
    shapes.write_bytes(SHAPES.encode())
    (harness.workspace / FILE).write_bytes(MAIN.encode())
    (harness.workspace / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    origin, size = place(MAIN, 3, "ORIGIN"), place(MAIN, 3, "größe")

    expect("nothing starts before a question", harness.starts(), 0)
    # This server counts the byte order mark of a file that it reads itself, so 20 comes back as 21.
    uses = f"{FILE}:1:21\n{FILE}:3:33\nshapes.py:11:13"
    expect("references, as the first question", ask("findReferences", "shapes.py", place(SHAPES, 11, "ORIGIN")), uses)
    expect("definition", ask("goToDefinition", FILE, origin), "shapes.py:11:13")
    expect("after a byte order mark", ask("goToDefinition", FILE, {"line": 1, "character": 20}), "shapes.py:11:13")
    found = ask("goToImplementation", "shapes.py", place(SHAPES, 2, "größe"))
    expect("implementation", found.splitlines()[-1], "shapes.py:7:9")
    expect("hover", "def größe() -> int" in ask("hover", FILE, size), True)
    expect("a clean file", ask("diagnostics", FILE), "The server found no problems.")

    shapes.write_bytes(("\n" + SHAPES.replace("-> int", "-> str")).encode())
    expect("an error after another file changed", ask("diagnostics", FILE)[:11], "3:33 error:")
    expect("another session", ask("goToDefinition", FILE, origin, session="t"), "shapes.py:12:13")
    expect("both share one server", harness.starts(), 1)

    harness.kill_server()
    expect("an answer after the server was killed", ask("goToDefinition", FILE, origin), "shapes.py:12:13")
    expect("it was restarted once", harness.starts(), 2)

    harness.process.kill()
    harness.await_no_server()
    print("ok: the server ends with a harness that is killed")


def main() -> None:
    signal.alarm(300)
    with tempfile.TemporaryDirectory() as root:
        harness = Harness(sys.argv[1], sys.argv[2], Path(root).resolve())
        try:
            check(harness)
        finally:
            harness.process.kill()


if __name__ == "__main__":
    main()
