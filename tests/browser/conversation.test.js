import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { readFile, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { call, gate, say, think } from "./model.js";
import { scene } from "./stage.js";

const TASK = "Read package.json, add a Quick Start to the README, then run pnpm lint.";
const WIDER = { sandbox_permissions: "danger-full-access", justification: "pnpm keeps its cache outside the workspace." };

scene("from a key, through an approval, to a reload", async (stage) => {
  const { page, model, project } = stage;
  await writeFile(join(project, "package.json"), '{"name": "my-project", "scripts": {"dev": "vite", "lint": "eslint ."}}\n');
  await writeFile(join(project, "README.md"), "# my-project\n\nA small web app.\n");
  await stage.fakePnpm();
  const streaming = gate();
  const quickStart = "A small web app.\n\n## Quick Start\n\n    pnpm install && pnpm dev";
  model.on(
    TASK,
    [think("The scripts say how to start it."), say("I will look at the **scripts** first."), streaming.opened, call("read", { file_path: "package.json" }), call("read", { file_path: "README.md" })],
    [call("edit", { file_path: "README.md", old_string: "A small web app.", new_string: quickStart })],
    [call("bash", { description: "Run the linter", command: "pnpm lint", ...WIDER })],
    [say('The README has a Quick Start, and `pnpm lint` is clean. It uses:\n\n```json\n{"dev": "vite"}\n```')],
  );

  await stage.begin();
  assert.doesNotMatch(page.url(), /token/);
  assert.equal((await stat(join(stage.root, "home/.credentials.yaml"))).mode & 0o777, 0o600);
  await stage.picture("empty");
  await stage.type(TASK);
  await stage.sees("scripts", ".reply[aria-busy] strong");
  assert.equal(await page.getByText("The scripts say how").isVisible(), false);
  streaming.open();

  await stage.sees("pnpm lint", "#asks .command");
  await page.reload();
  await stage.sees("pnpm lint", "#asks .command");
  await page.getByRole("button", { name: "Allow once" }).click({ trial: true });
  await stage.picture("approval");
  assert.equal(existsSync(join(stage.root, "linted")), false);
  await stage.click("Allow once");
  await stage.sees("Turn 1");
  await stage.sees("✔ no problems", ".card");
  await stage.sees("## Quick Start", ".diff ins");
  await stage.sees("vite", ".code .h-string");
  await stage.sees("$0.0058", "[data-meter=cost]");
  assert.equal(existsSync(join(stage.root, "linted")), true);
  assert.match(await readFile(join(project, "README.md"), "utf8"), /## Quick Start/);
  assert.equal(model.requests[0].key, "sk-test");

  const before = await page.locator(".entries").innerHTML();
  await page.reload();
  await stage.sees("Turn 1");
  assert.equal(await page.locator(".entries").innerHTML(), before);
  await stage.picture("conversation");
  await page.emulateMedia({ colorScheme: "dark" });
  await stage.picture("dark");
  await page.emulateMedia({ colorScheme: "light" });
  await page.setViewportSize({ width: 390, height: 760 });
  await stage.picture("narrow");
  assert.equal(await page.evaluate(() => document.body.scrollWidth), 390);
  await page.setViewportSize({ width: 1200, height: 800 });

  await stage.go("Trajectory");
  await page.locator("[data-type='assistant/message'] > summary").first().click();
  await page.getByText("The request behind this step").click();
  await page.getByText("System prompt", { exact: true }).click();
  const system = [model.requests[0].body.system].flat().map((part) => part.text ?? part);
  assert.deepEqual([await page.locator(".request pre").textContent()], system);
  await stage.picture("trajectory");
});

scene("hostile text stays text", async (stage) => {
  const { page, model } = stage;
  const tag = '<img src="/planted" onerror="window.hacked=1"><script>window.hacked=1</script>';
  const markdown = `${tag}\n\n![pixel](http://127.0.0.1:1/p.png) [click](javascript:window.hacked=1)\n\n|a|\n|-:|\n|${tag}|`;
  const options = [{ label: tag, description: tag }];
  model.on(
    "<img",
    [think(tag), say(markdown), call("todo_write", { todos: [{ content: tag, status: "in_progress" }] }), call(tag, { [tag]: tag })],
    [call("bash", { description: tag, command: `echo '${tag}'${"\n".repeat(50)}true`, ...WIDER, justification: tag })],
    [call("ask_user_question", { questions: [{ id: "q", question: markdown, header: tag, options }] })],
  );
  const planted = () => page.locator("#stage img, #stage script, #sessions img, [href^='javascript']").count();
  await stage.begin();
  await stage.type(tag);
  await stage.sees(tag, ".ask.long .command");
  await stage.picture("long");
  assert.equal(await planted(), 0);
  await stage.click("Allow once");
  await page.getByRole("radio").check();
  await stage.picture("question");
  assert.equal(await planted(), 0);
  await stage.click("Answer");
  await stage.sees("Turn 1");
  await page.getByText("click", { exact: true }).first().click();
  await stage.sees(tag, ".card[data-tool=bash] .output");
  assert.equal(await planted(), 0);
  await stage.go("Trajectory");
  await stage.sees("turn/end");
  assert.equal(await planted(), 0);
  assert.equal(await page.evaluate("window.hacked"), undefined);
});

scene("composing, steering, queueing and stopping", async (stage) => {
  const { page, model } = stage;
  const [first, never] = [gate(), gate()];
  model.on("你好", [say("Working on it."), first.opened]);
  model.on("Then rest", [say("Resting."), never.opened]);
  await stage.begin();

  const devtools = await page.context().newCDPSession(page);
  await stage.message.focus();
  await devtools.send("Input.imeSetComposition", { text: "nihao", selectionStart: 5, selectionEnd: 5 });
  await devtools.send("Input.dispatchKeyEvent", { type: "rawKeyDown", key: "Enter", code: "Enter", windowsVirtualKeyCode: 13 });
  await devtools.send("Input.insertText", { text: "你好" });
  await stage.message.press("Enter");
  await stage.sees("Working on it.");
  assert.deepEqual(await page.locator(".prompt").allTextContents(), ["Prompt: 你好"]);

  await page.getByRole("button", { name: "Steer" }).waitFor();
  await stage.type("Be brief");
  await stage.type("Then rest", "Alt+Enter");
  await stage.sees("Next stepBe brief", ".waiting");
  await stage.sees("QueuedThen rest", ".waiting");
  await stage.picture("queue");
  first.open();
  await stage.sees("Resting.");
  assert.match(JSON.stringify(model.requests[1].body.messages), /Be brief/);
  assert.doesNotMatch(JSON.stringify(model.requests[1].body.messages), /Then rest/);
  await stage.click("Stop");
  await stage.sees("Turn 2 · Stopped");
});

scene("a wrong key is mended, a plan is reviewed, and the session is forked, renamed, found and deleted", async (stage) => {
  const { page, model } = stage;
  const todos = [{ content: "Measure", status: "completed" }, { content: "Add the cache", status: "in_progress" }, { content: "Test it", status: "pending" }];
  model.on("Speed it up", [call("exit_plan_mode", { plan: "## Cache the index\n\n1. Measure\n2. Add the cache\n3. Test it" })], [call("todo_write", { todos })], [say("A zebra ate it.")]);
  await stage.begin({ key: "wrong" });
  await stage.message.fill("/");
  await page.getByRole("option", { name: /plan/ }).waitFor();
  await stage.picture("commands");
  await stage.type("/plan Speed it up");
  await stage.sees("This key is not valid");
  await stage.picture("failure");
  await stage.go("Check the key");
  await page.getByLabel("API key for groq").waitFor({ state: "hidden" });
  await page.getByText("Other providers").click();
  await page.getByLabel("API key for groq").waitFor();
  await page.getByLabel("API key for deepseek-official").fill("sk-right");
  await page.keyboard.press("Enter");
  await page.waitForFunction(() => document.querySelector("#announcer")?.textContent === "The key is saved");
  await stage.picture("settings");
  await stage.go("Speed it up");
  await stage.click("Continue");
  await stage.sees("Cache the index", "#asks h2");
  await stage.picture("plan");
  await stage.click("Approve");
  await stage.sees("A zebra ate it.");
  await stage.sees("Add the cache", ".todos [data-status=in_progress]");
  await stage.sees("Turn 2");
  await stage.picture("todos");

  await stage.click("Fork from here");
  await stage.sees("Forked here");
  await stage.sees("(fork)", "h1");
  await stage.click("Rename");
  await page.getByLabel("Title").fill("Second try");
  await stage.picture("dialog");
  await page.keyboard.press("Enter");
  await stage.sees("Second try", "#sessions");
  const [download] = await Promise.all([page.waitForEvent("download"), stage.click("Export")]);
  assert.match(await readFile(await download.path(), "utf8"), /^\{"type":"session".*zebra/s);
  await stage.click("Delete");
  await page.getByRole("dialog").getByRole("button", { name: "Delete" }).click();
  await page.locator("#sessions").getByText("Second try").waitFor({ state: "detached" });
  await page.getByRole("searchbox").fill("giraffe");
  await stage.sees("No session matches.", "#sessions");
  await page.getByRole("searchbox").fill("ZEBRA");
  await stage.sees("Speed it up", "#sessions");
});

scene("work that ran out of budget goes on with a larger one", async (stage) => {
  stage.model.on("Spend", [say("Spent.")]);
  await stage.begin({ limit: "0.00001" });
  await stage.type("Spend");
  await stage.sees("Out of budget", ".failure");
  await stage.picture("budget");
  await stage.click("Continue");
  await stage.page.getByLabel("US dollars").fill("2");
  await stage.page.keyboard.press("Enter");
  await stage.sees("Spent.");
  await stage.sees("of $2.00", "[data-meter=cost]");
});
