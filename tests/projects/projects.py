"""Three real projects, each with one line that can be broken."""

from __future__ import annotations

import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from user import User


@dataclass(frozen=True)
class Project:
    name: str
    # Leaves one archive in the working directory.
    fetch: str
    install: str
    test: str
    ignored: str
    file: str
    # Text that occurs once in that file, and what breaks it.
    right: str
    wrong: str
    # What the test run prints with each of them.
    passes: str
    fails: str

    def check_out(self, user: User) -> Path:
        """Fetches it into the user's home, as a git repository with one commit."""
        folder = user.home / self.name
        with tempfile.TemporaryDirectory(dir=user.home) as scratch:
            user.run(self.fetch, Path(scratch))
            (archive,) = Path(scratch).iterdir()
            with tarfile.open(archive) as contents:
                contents.extractall(Path(scratch) / "unpacked", filter="data")
            (top,) = (Path(scratch) / "unpacked").iterdir()
            top.rename(folder)
        (folder / ".gitignore").write_text(self.ignored.replace(" ", "\n") + "\n")
        user.run("git init -q -b main && git add --all && git commit -qm Start", folder)
        return folder

    def break_line(self, user: User, folder: Path) -> None:
        """Breaks the line, and commits that."""
        text = (folder / self.file).read_text()
        assert text.count(self.right) == 1, f"{self.file} has changed"
        (folder / self.file).write_text(text.replace(self.right, self.wrong))
        user.run("git commit -qam Break", folder)


PYTHON = Project(
    name="jinja2",
    fetch="python3 -m pip download --no-deps --no-binary jinja2 jinja2==3.1.6",
    install="python3 -m venv .venv && .venv/bin/pip install --editable . pytest==8.3.5 trio==0.27.0",
    test=".venv/bin/pytest -q",
    ignored=".venv __pycache__ .pytest_cache",
    file="src/jinja2/filters.py",
    right="return soft_str(s).capitalize()",
    wrong="return soft_str(s).swapcase()",
    passes=r"(?m)^\d+ passed",
    fails=r"FAILED \S+test_capitalize",
)

NODE = Project(
    name="json-stable-stringify",
    fetch="npm pack json-stable-stringify@1.0.1",
    install="npm install",
    test="npm test",
    ignored="node_modules package-lock.json",
    file="index.js",
    right="objectKeys(node).sort(cmp && cmp(node))",
    wrong="objectKeys(node).reverse()",
    passes=r"(?m)^# ok",
    fails=r"(?m)^not ok \d+",
)

RUST = Project(
    name="strip-ansi-escapes",
    fetch="cargo info strip-ansi-escapes@0.2.1 && cp ~/.cargo/registry/cache/*/strip-ansi-escapes-0.2.1.crate .",
    install="cargo fetch",
    test="cargo test",
    ignored="target",
    file="src/lib.rs",
    right=r"if byte == b'\n' {",
    wrong=r"if byte == b'\r' {",
    passes=r"test result: ok\. [1-9]",
    fails=r"test result: FAILED",
)
