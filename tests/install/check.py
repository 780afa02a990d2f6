"""Installs troupe in each documented way, and uses the result from outside the checkout."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from job import TASK, expect, new_user, try_binary

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "troupe-harness"
MATURIN = "maturin==1.16.0"
SDK = "deepseek-harness-sdk==0.2.1rc2"
# What crates.io accepts.
MAX_CRATE_BYTES = 10 << 20

SDK_PROGRAM = """
import sys, troupe_harness, troupe_plugin
from deepseek_harness import DeepSeekHarness
with DeepSeekHarness(dsh_bin=troupe_harness.binary(), dsh_home="../dsh") as harness:
    print(harness.run(sys.argv[1]).final_response)
"""


def run(*command: str | Path, cwd: Path = ROOT) -> str:
    print("$", *command, flush=True)
    return subprocess.check_output(command, cwd=cwd, text=True)


def workspace() -> Any:
    return json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1"))


def forget_own_builds(profile: str) -> None:
    """Cargo takes sources from git or from a package to be unchanged, and would pass an older build off as theirs."""
    packages = [f"--package={package['name']}" for package in workspace()["packages"]]
    run("cargo", "clean", f"--profile={profile}", *packages)


def readme_block(language: str) -> str:
    return (ROOT / "README.md").read_text().split(f"```{language}\n")[1].split("```")[0]


@dataclass
class Steps:
    scratch: Path
    profile: str
    cluster: bool
    binary: Path | None

    @property
    def flags(self) -> list[str]:
        return [f"--profile={self.profile}", *(["--features=cluster"] if self.cluster else [])]

    def built(self, name: str) -> Path:
        return Path(os.environ["CARGO_TARGET_DIR"], "debug" if self.profile == "dev" else self.profile, name)

    def contents(self) -> None:
        """Each crate packs, with its licence and every file that the binary was built from."""
        run("cargo", "package", "--workspace", "--frozen", "--no-verify", "--allow-dirty", "--quiet")
        packed = set()
        for package in workspace()["packages"]:
            if package["publish"] == []:
                continue
            crate = Path(os.environ["CARGO_TARGET_DIR"], "package", f"{package['name']}-{package['version']}.crate")
            with tarfile.open(crate) as tar:
                names = {name.split("/", 1)[1] for name in tar.getnames()}
            expect(package["description"] and package["license"], f"{crate.name} lacks a description or a licence")
            expect({"LICENSE", "README.md"} <= names, f"{crate.name} lacks LICENSE or README.md")
            expect(crate.stat().st_size < MAX_CRATE_BYTES, f"{crate.name} is too large to publish")
            folder = Path(package["manifest_path"]).parent
            packed |= {(folder, folder / name) for name in names}

        # Beside a binary, cargo lists what it read. A path there starts with the crate that read it.
        listing = Path(f"{self.binary or self.built('troupe')}.d").read_text().split(": ", 1)[1].strip()
        sources = [Path(path.replace("\\ ", " ")) for path in re.split(r"(?<!\\) ", listing)]
        sources = [path for path in sources if path.is_file() and not path.is_relative_to(self.built("build"))]
        expect(ROOT / "src/main.rs" in sources, "the binary was not built from this checkout")
        folders = {folder for folder, _ in packed}
        for source in sources:
            owner = next((folder for folder in source.parents if folder in folders), None)
            expect((owner, Path(os.path.normpath(source))) in packed, f"{source} is not in the crate that reads it")

    def archive(self) -> None:
        """`scripts/archive` gives an archive that matches its checksum."""
        flags = [*(["--cluster"] if self.cluster else []), *([f"--binary={self.binary}"] if self.binary else [])]
        archive = Path(run(ROOT / "scripts/archive", f"--profile={self.profile}", f"--out={self.scratch}", *flags)[:-1])
        run("sha256sum", "--check", f"{archive.name}.sha256", cwd=self.scratch)
        run("tar", "-xzf", archive, cwd=self.scratch)
        folder = self.scratch / archive.name.removesuffix(".tar.gz")
        for name, text in {
            "LICENSE": "MIT",
            "THIRD-PARTY-LICENSES": "actix",
            "README.md": "troupe headless",
            "docs/install.md": "wheel",
            "completions/troupe.bash": "sessions",
        }.items():
            expect(text in (folder / name).read_text(), f"{name} does not mention {text}")
        try_binary(folder / "troupe")

    def wheel(self) -> None:
        """maturin gives a wheel whose binary DeepSeek's SDK can drive."""
        tools = self.scratch / "venv/bin"
        run(sys.executable, "-m", "venv", tools.parent)
        run(tools / "pip", "install", "--quiet", MATURIN, SDK)
        run(tools / "maturin", "build", f"--out={self.scratch}", *self.flags)
        run(tools / "pip", "install", "--quiet", "--no-index", *self.scratch.glob("*.whl"))
        try_binary(tools / "troupe")
        with new_user() as user:
            user.do_main_job(tools / "python", "-c", SDK_PROGRAM, TASK)

    def git(self) -> None:
        """`cargo install --git` installs the binary, and no other."""
        # This build takes the place of the checkout's in the target folder, and would then pass for it.
        expect(not run("git", "status", "--porcelain", "--untracked-files=no"), "commit your changes first")
        forget_own_builds(self.profile)
        flags = ["--locked", f"--git={ROOT.as_uri()}", f"--root={self.scratch}", *self.flags]
        run("cargo", "install", *flags, PACKAGE, cwd=self.scratch)
        installed = os.listdir(self.scratch / "bin")
        expect(installed == ["troupe"], f"it installed {installed}")
        try_binary(self.scratch / "bin/troupe")

    def embed(self) -> None:
        """A new crate that depends on the last commit by git URL runs the README's example."""
        dependencies = re.sub(r'git = "[^"]*"', f'git = "{ROOT.as_uri()}"', readme_block("toml"))
        # With our versions and profiles, the dependencies that are already compiled will do.
        profiles = re.findall(r"^\[profile\..*\n(?:[^[].*\n|\n)*", (ROOT / "Cargo.toml").read_text(), re.MULTILINE)
        manifest = '[package]\nname = "embedder"\nedition = "2024"\n\n' + dependencies + "".join(profiles)
        (self.scratch / "Cargo.toml").write_text(manifest)
        shutil.copy(ROOT / "Cargo.lock", self.scratch)
        (self.scratch / "src").mkdir()
        (self.scratch / "src/main.rs").write_text(readme_block("rust"))
        run("cargo", "build", f"--profile={self.profile}", cwd=self.scratch)
        with new_user() as user:
            user.do_main_job(self.built("embedder"))

    def crates(self) -> None:
        """`cargo package --workspace` passes, and the binary that it builds from the packed crates works."""
        # Packed crates have no profiles, and dependencies built with debug information could not be reused.
        os.environ.setdefault("CARGO_PROFILE_DEV_DEBUG", "false")
        forget_own_builds("dev")
        # Cargo unpacks each version once for each path of a target folder, so the folder gets a new path.
        target = self.scratch / "target"
        target.symlink_to(os.environ["CARGO_TARGET_DIR"])
        run("cargo", "package", "--workspace", "--locked", f"--target-dir={target}")
        try_binary(target / "debug/troupe")


# `git` always compiles our crates, and the next three reuse that build.
STEPS = [Steps.git, Steps.archive, Steps.contents, Steps.wheel, Steps.embed, Steps.crates]


def main() -> None:
    steps = {step.__name__: step for step in STEPS}
    summary = "steps:\n" + "".join(f"  {name:10}{step.__doc__}\n" for name, step in steps.items())
    parser = argparse.ArgumentParser(
        prog="tests/install/run", description=__doc__, epilog=summary, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("steps", nargs="+", choices=[*steps, "all"], metavar="STEP", help="a step below, or `all`")
    parser.add_argument("--profile", default="release", help="the cargo profile (release); `crates` always uses dev")
    parser.add_argument("--target-dir", type=Path, help="where every step builds (the checkout's target folder)")
    parser.add_argument("--cluster", action="store_true", help="add that feature in `archive`, `wheel` and `git`")
    parser.add_argument("--binary", type=Path, help="a binary of this checkout, for `archive` and `contents`")
    options = parser.parse_args()
    os.environ["CARGO_TARGET_DIR"] = os.path.abspath(options.target_dir or workspace()["target_directory"])
    os.makedirs(os.environ["CARGO_TARGET_DIR"], exist_ok=True)

    for name in steps if "all" in options.steps else options.steps:
        print(f"-- {name}", flush=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="troupe-install-") as scratch:
            binary = options.binary and options.binary.resolve()
            steps[name](Steps(Path(scratch).resolve(), options.profile, options.cluster, binary))
        print(f"-- {name} passed in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"FAILED: {error}")
