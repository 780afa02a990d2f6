"""What an installed troupe must be able to do, in a home and a project of its own."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from model import Model, call, say

TASK = "read package.json, add a Quick Start section to the README, then run the linter"
ANSWER = "The README has a Quick Start, and the linter passes."


def expect(holds: object, failure: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {failure}")


@dataclass
class User:
    """Someone with a project and a key, and nothing else of this machine's environment."""

    project: Path
    model: Model

    def run(self, *command: str | Path) -> str:
        environment = {
            "PATH": os.defpath,
            "HOME": str(self.project.parent),
            "DEEPSEEK_API_KEY": "test-key",
            "DEEPSEEK_BASE_URL": self.model.url,
        }
        return subprocess.check_output(
            command, cwd=self.project, env=environment, stdin=subprocess.DEVNULL, text=True, timeout=600
        )

    def do_main_job(self, *command: str | Path) -> None:
        """Runs a program that gives an agent a task and prints its answer."""
        (self.project / "package.json").write_text('{"name": "greeter", "scripts": {"lint": "sh lint.sh"}}\n')
        (self.project / "README.md").write_text("# greeter\n")
        (self.project / "lint.sh").write_text("grep -q '^## Quick Start' README.md && echo $((6 * 7)) checks passed\n")
        self.model.reply(call("read", file_path="package.json"), call("read", file_path="README.md"))
        self.model.reply(call("edit", file_path="README.md", old_string="\n", new_string="\n\n## Quick Start\n"))
        self.model.reply(call("bash", description="Run the linter", command="sh lint.sh"))
        self.model.reply(say(ANSWER))

        printed = self.run(*command)

        expect(printed == f"{ANSWER}\n", f"the job printed {printed!r}")
        history = json.dumps(self.model.requests[-1]["messages"])
        expect("sh lint.sh" in json.dumps(self.model.requests[1]["messages"]), "package.json was not read")
        expect("42 checks passed" in history, f"the linter did not pass: {history}")


@contextmanager
def new_user() -> Iterator[User]:
    with tempfile.TemporaryDirectory(prefix="troupe-user-") as home, Model() as model:
        project = Path(home).resolve() / "project"
        project.mkdir()
        try:
            yield User(project, model)
        finally:
            model.shutdown()


def try_binary(binary: Path) -> None:
    with new_user() as user:
        print(user.run(binary, "--version"), end="")
        user.run(binary, "demo")
        user.do_main_job(binary, "headless", TASK)
