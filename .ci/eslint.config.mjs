// For the scripts that run in QuickJS. The web app's are linted by tests/browser/run.
import js from "@eslint/js";

const readonly = (names) => Object.fromEntries(names.split(" ").map((name) => [name, "readonly"]));

// A workflow is the body of an async function, which no parser takes as a whole file.
const asFunctionBody = {
  preprocess: (text) => [`export default async () => { ${text}\n};`],
  postprocess: (messages) => messages.flat(),
};

export default [
  js.configs.recommended,
  { languageOptions: { globals: readonly("InternalError console") } },
  {
    files: ["actors/workflow/scripts/*.js"],
    processor: asFunctionBody,
    languageOptions: { globals: readonly("agent args failures log parallel phase pipeline sleep") },
  },
];
