"""A user of troupe, with a new home that has this machine's settings for the registries and empty caches."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from pathlib import Path

from model import Json, Model, say

# Where people name their mirrors and certificates.
SETTINGS = [".npmrc", ".pip/pip.conf", ".config/pip/pip.conf", ".cargo/config.toml"]
# Toolchains stay where they are installed.
TOOLCHAINS = {"RUSTUP_HOME": ".rustup", "PYENV_ROOT": ".pyenv"}
# What would lead back to the real home, or change troupe's defaults.
WITHHELD = re.compile(r"(TROUPE|DSH|XDG|GIT_CONFIG)_.*|GO[A-Z]+|CARGO_(HOME|TARGET_DIR)|.*_CACHE(_DIR)?", re.IGNORECASE)
CACHES = [".cache", ".cargo", ".npm", ".local", "go"]


class User:
    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="troupe-user-", dir=Path.home())
        self.home = Path(self._scratch.name).resolve()
        self.model = Model()
        self.env = {name: value for name, value in os.environ.items() if not WITHHELD.fullmatch(name)}
        self.env |= {"HOME": str(self.home), "DEEPSEEK_API_KEY": "test-key", "DEEPSEEK_BASE_URL": self.model.url}
        for name, usual in TOOLCHAINS.items():
            self.env.setdefault(name, str(Path.home() / usual))
        for name in SETTINGS:
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            if (Path.home() / name).exists():
                (self.home / name).symlink_to(Path.home() / name)
        (self.home / ".gitconfig").write_text("[user]\nname = user\nemail = user@localhost\n")

    def close(self) -> None:
        self.model.shutdown()
        self.model.server_close()
        self._scratch.cleanup()

    def attempt(self, command: str, cwd: Path) -> subprocess.CompletedProcess[str]:
        """Runs a shell command outside any sandbox."""
        return self._start(["bash", "-c", command], cwd)

    def run(self, command: str, cwd: Path) -> str:
        """As `attempt`, for one that must succeed. Gives what it printed."""
        return _output(self.attempt(command, cwd))

    def agent(self, cwd: Path, *calls: Json, patch: str = "") -> list[str]:
        """Runs troupe with a model that makes these calls, one a step. Gives their results."""
        for call in calls:
            self.model.reply(call)
        self.model.reply(say("Done."))
        options = []
        if patch:
            (self.home / "patch.yml").write_text(patch)
            options = ["--patch", str(self.home / "patch.yml")]
        _output(self._start([os.environ["TROUPE"], "headless", *options, "Mend the failing tests, and commit."], cwd))
        messages = self.model.requests[-1]["messages"]
        blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
        return [_text(block["content"]) for block in blocks if block["type"] == "tool_result"]

    def caches(self) -> dict[Path, tuple[int, int]]:
        """The size and time of everything in the user's own caches."""
        paths = [path for name in CACHES for path in (self.home / name).rglob("*")]
        return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in paths}

    def _start(self, command: list[str], cwd: Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, check=False, cwd=cwd, env=self.env, input="", capture_output=True, text=True, timeout=600
        )


def _output(done: subprocess.CompletedProcess[str]) -> str:
    assert done.returncode == 0, f"{done.args} ended with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def _text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(block["text"] for block in content)
