"""With default settings, an agent installs dependencies, sees the tests fail, mends a line and commits."""

from __future__ import annotations

import unittest

from model import Json, call
from projects import NODE, PYTHON, RUST, Project
from user import User


def bash(command: str) -> Json:
    return call("bash", description="Run it", command=command, timeoutMs=300_000)


class Mending(unittest.TestCase):
    def mend(self, project: Project) -> None:
        user = User()
        self.addCleanup(user.close)
        folder = project.check_out(user)
        project.break_line(user, folder)
        caches = user.caches()

        installed, failed, _, _, passed, committed = user.agent(
            folder,
            bash(project.install),
            bash(project.test),
            call("read", file_path=project.file),
            call("edit", file_path=project.file, old_string=project.wrong, new_string=project.right),
            bash(project.test),
            bash("git commit -am Mend"),
        )

        for result in (installed, passed, committed):
            self.assertNotRegex(result, r"\[(exit code|sandbox)")
        self.assertRegex(failed, project.fails)
        self.assertRegex(failed, r"\[exit code: \d+\]$")
        self.assertRegex(passed, project.passes)
        self.assertEqual(user.caches(), caches)
        self.assertEqual(user.run("git log --format=%s && git status --short", folder), "Mend\nBreak\nStart\n")
        self.assertEqual(user.run("git diff HEAD~2", folder), "")
        # The user gets the same outcomes, with what the agent installed.
        self.assertRegex(user.run(project.test, folder), project.passes)
        self.assertRegex(user.attempt(f"git checkout -q HEAD~ && {project.test}", folder).stdout, project.fails)

    def test_python(self) -> None:
        self.mend(PYTHON)

    def test_node(self) -> None:
        self.mend(NODE)

    def test_rust(self) -> None:
        self.mend(RUST)
