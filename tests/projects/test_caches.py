"""Cargo, npm and Go keep what they download, and use what the user has, with mounts and without."""

from __future__ import annotations

import unittest
import zipfile
from pathlib import Path

from projects import NODE, RUST
from test_mending import bash
from user import User

OFFLINE = "- id: sandbox-policy\n  config: {network: false}\n"
GO_PROGRAM = 'package main\n\nimport "example.com/Greet"\n\nfunc main() { println(greet.Word) }\n'


class WithMounts(unittest.TestCase):
    backend = "landlock"

    def setUp(self) -> None:
        self.user = User()
        self.addCleanup(self.user.close)
        # npm's default. Without addresses in its lock file, npm asks the registry even for what it has.
        self.user.env["npm_config_omit_lockfile_registry_resolved"] = "false"

    def succeeds(self, folder: Path, command: str, patch: str = "") -> str:
        """Has an agent run a command, which must leave the user's caches as they are."""
        caches, patch = self.user.caches(), f"{patch}- id: sandbox\n  config: {{backend: {self.backend}}}\n"
        (result,) = self.user.agent(folder, bash(command), patch=patch)
        self.assertNotIn("[exit code", result)
        self.assertEqual(self.user.caches(), caches)
        return result

    def go_project(self) -> Path:
        """A program that needs a module from the proxy that the user's settings name."""
        versions, folder = self.user.home / "proxy/example.com/!greet/@v", self.user.home / "hello"
        versions.mkdir(parents=True)
        (versions / "v1.0.0.info").write_text('{"Version": "v1.0.0"}')
        (versions / "v1.0.0.mod").write_text("module example.com/Greet\n")
        with zipfile.ZipFile(versions / "v1.0.0.zip", "w") as archive:
            archive.writestr("example.com/Greet@v1.0.0/go.mod", "module example.com/Greet\n")
            archive.writestr("example.com/Greet@v1.0.0/greet.go", 'package greet\n\nconst Word = "greetings"\n')
        folder.mkdir()
        (folder / "go.mod").write_text("module hello\n\ngo 1.21\n\nrequire example.com/Greet v1.0.0\n")
        (folder / "main.go").write_text(GO_PROGRAM)
        self.user.run("go env -w GOPROXY=file://$HOME/proxy GOSUMDB=off", folder)
        return folder

    def test_go_downloads_and_installs_and_the_next_run_has_both(self) -> None:
        folder = self.go_project()
        self.succeeds(folder, "go mod tidy && go install")
        self.assertIn("greetings", self.succeeds(folder, "GOPROXY=off go run . && hello", OFFLINE))

    def test_go_uses_what_the_user_has(self) -> None:
        folder = self.go_project()
        self.user.run("go mod tidy", folder)
        self.assertIn("greetings", self.succeeds(folder, "GOPROXY=off go run .", OFFLINE))

    def test_npm_keeps_what_it_downloads(self) -> None:
        folder = NODE.check_out(self.user)
        self.succeeds(folder, "npm install")
        self.succeeds(folder, "npm ci --offline && npm test", OFFLINE)

    def test_npm_uses_what_the_user_has(self) -> None:
        folder = NODE.check_out(self.user)
        self.user.run("npm install", folder)
        self.succeeds(folder, "npm ci --offline && npm test", OFFLINE)

    def test_cargo_keeps_what_it_downloads(self) -> None:
        folder = RUST.check_out(self.user)
        self.succeeds(folder, "cargo fetch")
        self.succeeds(folder, "cargo check --offline", OFFLINE)

    def test_cargo_uses_what_the_user_has_and_applies_their_settings_once(self) -> None:
        folder = RUST.check_out(self.user)
        # Cargo joins the lists of two files, and `check check` is an error.
        config = self.user.home / ".cargo/config.toml"
        settings = config.read_text() if config.exists() else ""
        config.unlink(missing_ok=True)
        config.write_text(f'{settings}\n[alias]\nlook = ["check"]\n')
        self.user.run("cargo look", folder)

        built = self.succeeds(folder, "cargo look --offline", OFFLINE)

        self.assertEqual("Checking vte" in built, self.backend == "landlock-only", built)


class WithoutMounts(WithMounts):
    backend = "landlock-only"
