"""troupe in dsh's place, under DeepSeek's own Python SDK. Start it with `run`."""

from __future__ import annotations

import faulthandler
import json
import os
import tempfile
import unittest
from pathlib import Path

from deepseek_harness import DeepSeekHarness  # type: ignore[import-not-found, import-untyped, unused-ignore]
from deepseek_harness.errors import JsonRpcError  # type: ignore[import-not-found, import-untyped, unused-ignore]
from model import Json, Model, call, say, think

# dsh sends its log and telemetry by default. troupe gets the same patch, as a script that moves over would give it.
UPLOAD_ROWS = ("session-log-deepseek", "plugin-package-inventory-deepseek", "session-telemetry-otel")


def blocks(request: Json) -> list[tuple[str, Json]]:
    """A request's history, however its blocks are grouped into messages and marked for caching."""
    history = [(message["role"], block) for message in request["messages"] for block in message["content"]]
    return [(role, {key: value for key, value in block.items() if key != "cache_control"}) for role, block in history]


class DropIn(unittest.TestCase):
    maxDiff = None

    def setUp(self) -> None:
        # The SDK waits for a turn without a deadline.
        faulthandler.dump_traceback_later(300, exit=True)
        scratch = tempfile.TemporaryDirectory(dir=Path.home(), prefix="troupe-dsh-")
        self.addCleanup(scratch.cleanup)
        self.root = Path(scratch.name).resolve()
        self.workspace = self.root / "work space é"
        (self.workspace / "sub").mkdir(parents=True)
        self.patch = self.root / "private.yml"
        self.patch.write_text("".join(f"- id: {row}\n  disabled: true\n" for row in UPLOAD_ROWS))
        self.model = Model()
        self.addCleanup(self.model.server_close)
        self.addCleanup(self.model.shutdown)

    def start(self, binary: str | None, profile: str = "sdk", provider: str = "deepseek-official") -> DeepSeekHarness:
        """`None` is the dsh that comes with the SDK."""
        return DeepSeekHarness(
            dsh_bin=binary,
            profile=profile,
            provider=provider,
            cwd=str(self.workspace),
            dsh_home=str(self.root / "home"),
            patches=(str(self.patch),),
            base_url=self.model.url,
            api_key="test-key",
            env={"HOME": str(self.root), "DSH_TELEMETRY_MODE": "DISABLED"},
        )

    def troupe(self, profile: str = "sdk", provider: str = "deepseek-official") -> DeepSeekHarness:
        return self.start(os.environ["TROUPE"], profile, provider)

    def test_turns_run_and_a_new_process_resumes_them(self) -> None:
        self.model.reply(call("bash", description="Multiply", command="echo $((6 * 7))"))
        for text in ("one", "two", "three"):
            self.model.reply(say(text))

        with self.troupe() as harness:
            results = [harness.run(text, session_id="a/b") for text in ("first", "second")]
        with self.troupe() as harness:
            with self.assertRaises(JsonRpcError):
                harness.run("not resumed", session_id="a/b")
            results.append(harness.resume_session("a/b").run("third"))

        outcomes = [(result.final_response, result.finish_reason) for result in results]
        self.assertEqual(outcomes, [("one", "completed"), ("two", "completed"), ("three", "completed")])
        outputs = [block["content"] for _, block in blocks(self.model.requests[-1]) if block["type"] == "tool_result"]
        self.assertEqual(outputs, [[say("42\n")]])

    def test_failures_reach_the_caller(self) -> None:
        with self.assertRaises(JsonRpcError):
            self.troupe(provider="nobody").start()
        with self.troupe() as harness:
            self.assertEqual(harness.run("no reply is queued").finish_reason, "error")
            with self.assertRaises(JsonRpcError):
                harness.resume_session("missing")

    def test_the_minimal_profile_runs_in_the_directory_that_was_set(self) -> None:
        self.model.reply(call("bash", command="touch here"))
        self.model.reply(say("done"))

        with self.troupe("sdk-minimal") as harness:
            session = harness.start_session()
            self.assertEqual(session.get_working_directory(), str(self.workspace))
            self.assertEqual(session.set_working_directory("sub"), str(self.workspace / "sub"))
            self.assertEqual(session.run("go").final_response, "done")

        self.assertTrue((self.workspace / "sub" / "here").exists())

    def test_a_session_of_the_real_dsh_is_taken_over_and_left_unchanged(self) -> None:
        (self.workspace / "notes.txt").write_text("a note\n")
        self.model.reply(think("look first"), call("read", file_path="notes.txt"), call("read", file_path="missing"))
        self.model.reply(say("from dsh"))
        with self.start(None) as dsh:
            self.assertEqual(dsh.run("begin", session_id="old").final_response, "from dsh")
        before = blocks(self.model.requests[-1])
        originals = self.root / "home" / "sessions"
        stored = {path: path.read_bytes() for path in originals.rglob("*") if path.is_file()}
        self.assertTrue(stored)

        self.model.reply(say("from troupe"))
        with self.troupe() as harness:
            self.assertEqual(harness.resume_session("old").run("go on").final_response, "from troupe")

        after = blocks(self.model.requests[-1])
        no_reasoning = ("assistant", {"type": "thinking", "thinking": ""})  # DeepSeek wants some with every reply.
        self.assertEqual(after[: len(before) + 2], [*before, no_reasoning, ("assistant", say("from dsh"))])
        self.assertIn("go on", json.dumps(after[len(before) :]))
        self.assertEqual({path: path.read_bytes() for path in originals.rglob("*") if path.is_file()}, stored)


if __name__ == "__main__":
    # The SDK leaves its pipes for the collector to close, and would warn of each.
    unittest.main(verbosity=2, warnings="ignore")
