// One test's world: a scratch home and project, the model, the real server, and a page in Chromium.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdir, mkdtemp, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { chromium } from "playwright-core";
import { Model } from "./model.js";

const { TROUPE = "", CHROMIUM, SCREENSHOTS, PATH } = process.env;
const QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"];

const browser = await chromium.launch({ executablePath: CHROMIUM, args: QUIET });
after(() => browser.close());

class Stage {
  model = new Model();
  /** @type {import("node:child_process").ChildProcess | undefined} */
  #server;
  #modelUrl = "";
  link = "";

  /**
   * @param {string} root
   * @param {import("playwright-core").Page} page
   */
  constructor(root, page) {
    this.root = root;
    this.project = join(root, "my-project");
    this.page = page;
    this.message = page.getByRole("textbox", { name: "Message" });
  }

  /** Starts the server, on the port that it had before if it has run already. */
  async serve() {
    this.#modelUrl ||= await this.model.start();
    const env = { PATH: `${this.root}:${PATH}`, HOME: this.root, TROUPE_HOME: join(this.root, "home"), DEEPSEEK_BASE_URL: this.#modelUrl };
    const port = this.link ? new URL(this.link).port : "0";
    const server = spawn(TROUPE, ["web", "--no-open", "--port", port], { cwd: this.root, env, stdio: ["ignore", "pipe", "inherit"] });
    this.#server = server;
    for await (const line of createInterface(server.stdout)) return (this.link = line.replace("troupe web: ", ""));
    throw new Error("the server printed no link");
  }

  async kill() {
    if (this.#server?.kill("SIGKILL")) await once(this.#server, "exit");
  }

  /** Puts a `pnpm` on the path that leaves the file `linted` outside the workspace. */
  fakePnpm() {
    return writeFile(join(this.root, "pnpm"), '#!/bin/sh\ntouch "$HOME/linted" && echo "✔ no problems"\n', { mode: 0o755 });
  }

  /** Goes through the first run, to an empty session. */
  async begin({ key = "sk-test", limit = "" } = {}) {
    // From a file, as `troupe web` does it, which is another site as far as cookies go.
    const forward = join(this.root, "open.html");
    await writeFile(forward, `<meta http-equiv="refresh" content="0;url=${this.link}">`);
    await this.page.goto(`file://${forward}`, { waitUntil: "commit" });
    await this.page.getByLabel("API key").fill(key);
    await this.page.getByLabel("Workspace").fill("~/my-project");
    await this.page.getByLabel("Preset").selectOption("standard");
    await this.page.getByLabel("Spending limit").fill(limit);
    await this.picture("start");
    await this.click("Start session");
    await this.sees("What shall we work on?");
  }

  /** @param {string} text */
  async type(text, key = "Enter") {
    await this.message.fill(text);
    await this.message.press(key);
    await this.page.waitForFunction(() => document.querySelector(".composer textarea:placeholder-shown"));
  }

  /** @param {string} name */
  click(name) {
    return this.page.getByRole("button", { name, exact: true }).last().click();
  }

  /** @param {string} name */
  go(name) {
    return this.page.getByRole("link", { name: new RegExp(`^${name}`) }).first().click();
  }

  /** @param {string | RegExp} text */
  sees(text, within = "#stage") {
    return this.page.locator(within).getByText(text).first().waitFor();
  }

  /** @param {string} name */
  async picture(name) {
    if (SCREENSHOTS) await this.page.screenshot({ path: join(SCREENSHOTS, `${name}.png`), animations: "disabled" });
  }
}

/**
 * A test that also fails on any script error, breach of the content policy, or request to another origin.
 * @param {string} name
 * @param {(stage: Stage) => Promise<void>} play
 */
export function scene(name, play) {
  test(name, { timeout: 300_000 }, async (context) => {
    // Not in the system's temporary folder, which sandboxes treat in their own way.
    const root = await mkdtemp(join(process.cwd(), "world-"));
    const page = await browser.newPage({ viewport: { width: 1200, height: 800 } });
    const stage = new Stage(root, page);
    context.after(async () => {
      await Promise.all([page.close(), stage.kill()]);
      stage.model.stop();
      await rm(root, { recursive: true, force: true });
    });
    await mkdir(stage.project);
    await stage.serve();

    /** @type {string[]} */
    const mishaps = [];
    page.setDefaultTimeout(Number(process.env.PATIENCE_MS ?? 90_000));
    page.on("pageerror", (error) => mishaps.push(error.message));
    page.on("console", (line) => line.text().includes("Content Security Policy") && mishaps.push(line.text()));
    const own = [`${new URL(stage.link).origin}/`, "file:", "blob:"];
    page.on("request", (request) => own.some((start) => request.url().startsWith(start)) || mishaps.push(request.url()));
    try {
      await play(stage);
    } catch (error) {
      await stage.picture(`failed ${name}`);
      context.diagnostic(`${mishaps.join("\n")}\n${await page.locator("body").innerText()}`);
      throw error;
    }
    assert.deepEqual(mishaps, []);
  });
}
