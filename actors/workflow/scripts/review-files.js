// Review many files at once, and have a second agent check each finding.
// args: {"files": ["src/a.rs", …]} or {"glob": "src/**/*.rs"}, and optionally "focus".

const object = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const list = (items) => ({ type: "array", items });
const SEVERITIES = ["high", "medium", "low"];
const FINDING = object({
  line: { type: "integer" },
  severity: { type: "string", enum: SEVERITIES },
  problem: { type: "string" },
  fix: { type: "string" },
});

let { files, glob, focus = "bugs, unsafe handling of input, and missing error handling" } = args;
if (!files && typeof glob === "string") {
  phase("List");
  const listing = await agent(`List every file that matches ${JSON.stringify(glob)}. Leave out files that git ignores.`, {
    label: "list files",
    schema: object({ files: list({ type: "string" }) }),
    retries: 1,
  });
  if (!listing) throw new Error(`could not list the files that match ${glob}`);
  files = listing.files;
}
if (!Array.isArray(files) || !files.length || !files.every((file) => typeof file === "string")) {
  throw new Error('no files to review; pass --args \'{"files": ["a.py", "b.py"]}\' or \'{"glob": "src/**/*.py"}\'');
}
files = [...new Set(files)];

phase("Review");
const review = (file) =>
  agent(
    `Review the file ${JSON.stringify(file)} for ${focus}. Read whatever else you need, and change nothing. ` +
      "Report only problems that you can point to in this file. No findings is a fine answer.",
    { label: file, schema: object({ findings: list(FINDING) }), retries: 1 },
  );

const verify = async (reviewed, file) => {
  if (!reviewed?.findings.length) return reviewed?.findings ?? null;
  const numbered = reviewed.findings.map((finding, index) => ({ number: index + 1, ...finding }));
  const verdict = await agent(
    `Another reviewer reported these problems in ${JSON.stringify(file)}. Check each against the code, and change ` +
      `nothing. Give the numbers of those that are real.\n${JSON.stringify(numbered, null, 2)}`,
    { label: `check ${file}`, phase: "Check", schema: object({ real: list({ type: "integer" }) }), retries: 1 },
  );
  // If the check fails, the findings are kept and marked, not lost.
  const kept = reviewed.findings.filter((_, index) => !verdict || verdict.real.includes(index + 1));
  return kept.map((finding) => ({ file, ...finding, checked: Boolean(verdict) }));
};

const results = await pipeline(files, review, verify);
const rank = (finding) => SEVERITIES.indexOf(finding.severity);
return {
  reviewed: results.filter(Boolean).length,
  notReviewed: files.filter((_, index) => !results[index]),
  findings: results.flatMap((findings) => findings ?? []).sort((a, b) => rank(a) - rank(b)),
};
