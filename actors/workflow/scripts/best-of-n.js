// Try a task several times, each in its own git worktree, and have a judge pick the best branch.
// args: {"task": "…"}, and optionally "n" (3) and "criteria". Nothing is merged.

const { task, n = 3, criteria = "correctness first, then the smallest and clearest change" } = args;
if (typeof task !== "string" || !task.trim()) {
  throw new Error('say what to do; pass --args \'{"task": "make the parser accept tabs"}\'');
}
if (!Number.isInteger(n) || n < 2 || n > 16) throw new Error("n must be a whole number from 2 to 16");

phase("Attempt");
const attempts = await parallel(
  Array.from({ length: n }, (_, index) => () =>
    agent(`${task}\n\nTest your change. End with a few sentences on what you did and how you tested it.`, {
      label: `attempt ${index + 1}`,
      worktree: true,
      details: true,
    }),
  ),
);
const candidates = attempts.filter((attempt) => attempt?.ok && attempt.worktree?.diff);
if (!candidates.length) throw new Error("no attempt finished with a change");

let verdict = { best: 1, reason: "It was the only attempt that finished with a change." };
if (candidates.length > 1) {
  phase("Judge");
  const entries = candidates.map(
    ({ value, worktree }, index) => `# Candidate ${index + 1} (branch ${worktree.branch})\n${value}\n\n${worktree.diff}`,
  );
  verdict = await agent(
    `Several candidates did this task:\n${task}\n\nPick the best by ${criteria}. Trust the diffs over what the ` +
      `candidates say of them, and change nothing.\n\n${entries.join("\n\n")}`,
    {
      label: "judge",
      retries: 1,
      schema: {
        type: "object",
        properties: { best: { type: "integer", enum: candidates.map((_, i) => i + 1) }, reason: { type: "string" } },
        required: ["best", "reason"],
      },
    },
  );
  if (!verdict) throw new Error("the judge failed; the attempts are kept on their branches");
}

const winner = candidates[verdict.best - 1];
return {
  branch: winner.worktree.branch,
  worktree: winner.worktree.path,
  summary: winner.value,
  reason: verdict.reason,
  others: candidates.filter((candidate) => candidate !== winner).map(({ worktree }) => worktree.branch),
};
