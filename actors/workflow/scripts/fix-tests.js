// Fix the code until the tests pass. One agent runs them and another fixes, so neither marks its own work.
// args: {"command": "cargo test"}, and optionally "rounds" (5).

const { command, rounds = 5 } = args;
if (typeof command !== "string" || !command.trim()) {
  throw new Error('say how to run the tests; pass --args \'{"command": "npm test"}\'');
}
if (!Number.isInteger(rounds) || rounds < 1) throw new Error("rounds must be a whole number, 1 or more");

const RESULT = {
  type: "object",
  properties: { exitCode: { type: "integer" }, failures: { type: "string" } },
  required: ["exitCode", "failures"],
};

const fixes = [];
for (;;) {
  phase(`Round ${fixes.length + 1}`);
  const run = await agent(
    `Run this command to its end, and change nothing:\n${command}\n` +
      "Report its exit code and, word for word, the parts of its output that explain any failure.",
    { label: "run the tests", schema: RESULT, retries: 1, details: true },
  );
  if (!run.ok) throw new Error(`could not run the tests: ${run.error.message}`);
  if (run.value.exitCode === 0) return { passed: true, fixes };
  if (fixes.length === rounds) {
    throw new Error(`the tests still fail after ${rounds} rounds of fixes:\n${run.value.failures}`);
  }

  const tried = fixes.map((fix, index) => `\n${index + 1}. ${fix}`).join("");
  const fix = await agent(
    `This command fails:\n${command}\n\n${run.value.failures}\n\nFind the cause and fix it. Do not delete, skip or ` +
      `weaken a test. End with two sentences on what you changed.${tried && `\n\nEarlier rounds:${tried}`}`,
    { label: "fix", details: true },
  );
  fixes.push(fix.ok ? fix.value : `(this round broke off: ${fix.error.message})`);
}
