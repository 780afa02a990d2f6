"""Gives a small real model five tasks, with default settings: `tasks.py TROUPE LLAMA_SERVER MODEL [PROVIDER…]`.

It fails unless, on each wire, the model answers one of the questions, which it can only do from a tool's result.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from check import PROVIDERS, serving

SERVER = ["--ctx-size", "8192", "--predict", "160", "--jinja"]
SERVER += ["--chat-template-file", str(Path(__file__).with_name("tools.jinja"))]
MOST_STEPS = 6
PATIENCE = 900

FILES = {
    "config.toml": '[server]\nhost = "localhost"\nport = 4817\n',
    "names.txt": "".join(f"name {number}\n" for number in range(37)),
    "greet.py": 'def greet():\n    return "Helo, world"\n',
    "src/wire.py": "def parse_header(line):\n    return line.split()\n",
}


@dataclass
class Task:
    name: str
    prompt: str
    is_done: Callable[[str, Path], bool]
    """Judges the answer and the workspace."""


def holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text().strip() == text.strip()


QUESTIONS = [
    Task("read", "Read the file config.toml and tell me the port.", lambda answer, _: "4817" in answer),
    Task("run", "Run `wc -l names.txt` and tell me the number of lines.", lambda answer, _: "37" in answer),
    Task("search", "Search the files for parse_header. Which file has it?", lambda answer, _: "wire.py" in answer),
]
CHANGES = [
    Task("write", "Create the file note.txt with the text: hello", lambda _, root: holds(root / "note.txt", "hello")),
    Task(
        "edit",
        "In the file greet.py, replace Helo with Hello.",
        lambda _, root: holds(root / "greet.py", FILES["greet.py"].replace("Helo", "Hello")),
    ),
]


def attempt(binary: str, url: str, provider: str, task: Task, root: Path) -> bool:
    """Prints what the model did, and tells whether that was the task."""
    workspace = root / "project"
    shutil.rmtree(workspace, ignore_errors=True)
    for name, text in FILES.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text)
    env = {"PATH": os.environ["PATH"], "HOME": str(root), "TROUPE_HOME": str(root / "home")}
    for vendor in ("ANTHROPIC", "OPENAI"):
        env |= {f"{vendor}_BASE_URL": f"{url}/v1", f"{vendor}_API_KEY": "none"}

    command = [binary, "--model", f"{provider}/small", "headless", "--max-steps", str(MOST_STEPS), task.prompt]
    done = subprocess.run(
        command, cwd=workspace, env=env, input="", capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    # A model that only repeats a result, tags and all, has not answered.
    passed = done.returncode == 0 and "<tool_" not in done.stdout and task.is_done(done.stdout, workspace)
    print(f"{'ok  ' if passed else 'FAIL'} {PROVIDERS[provider]} {task.name}: {json.dumps(done.stdout.strip())}")
    print("".join(f"       {line}\n" for line in done.stderr.splitlines()), end="", flush=True)
    return passed


def main(binary: str, server: str, model: str, *providers: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, serving(server, model, Path(scratch, "server.log"), SERVER) as url:
        results = {
            provider: [attempt(binary, url, provider, task, Path(scratch)) for task in QUESTIONS + CHANGES]
            for provider in providers or PROVIDERS
        }
    for provider, passed in results.items():
        print(f"{PROVIDERS[provider]}: {sum(passed)} of {len(passed)}")
    if not all(any(passed[: len(QUESTIONS)]) for passed in results.values()):
        sys.exit("the model did not answer from a tool's result on every wire")


if __name__ == "__main__":
    main(*sys.argv[1:])
