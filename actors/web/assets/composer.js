// Where a person types: prompts, steering, queued prompts and slash commands.

import { get, send, sessionPath } from "./api.js";
import { button, dialog, field, fill, form, h } from "./dom.js";
import { isActive } from "./format.js";

/** Safari ends a composition before it sends the Enter that did so, with this code. */
const IME_KEY_CODE = 229;
const STALLED = ["error", "budget", "interrupted", "unfinished"];
const LIMITS = { maxCost: "US dollars", maxTokens: "Tokens", maxSteps: "Steps", maxTimeMs: "Milliseconds" };

/**
 * @param {string} id
 * @param {() => void} onSent
 */
export function composer(id, onSent) {
  const [path, draftName] = [sessionPath(id), `troupe-draft-${id}`];
  /** @type {{name: string, description: string}[]} */
  let commands = [];
  /** @type {import("./api.js").Session | undefined} */
  let session;
  let [chosen, dismissed] = [0, false];
  // Sending the same draft again, after a lost answer, must not deliver it twice.
  let idempotencyKey = freshKey();

  const text = h("textarea", { rows: 1, autofocus: true, "aria-label": "Message", "aria-controls": "commands", oninput, onkeydown });
  text.value = sessionStorage.getItem(draftName) ?? "";
  const menu = h("ul", { id: "commands", role: "listbox", "aria-label": "Commands", hidden: true });
  const [waiting, facts] = [h("ul", { class: "waiting", "aria-label": "Waiting messages" }), h("span", { class: "facts" })];
  const stop = button("Stop", () => send("POST", `${path}/cancel`), { hidden: true });
  const queue = h("button", { hidden: true, title: "After this turn (Alt+Enter)" }, "Queue");
  const submit = h("button", { class: "primary" }, "Send");
  const stalled = h("p", { class: "stalled" });
  const controls = h("div", { class: "controls" }, facts, stop, queue, submit);
  const box = form("composer", (event) => deliver(event.submitter === queue), menu, text, controls);

  async function loadCommands() {
    if (commands.length === 0) ({ commands } = await get(`${path}/commands`));
  }

  function matches() {
    const typed = /^\/(\S*)$/.exec(text.value)?.[1].toLowerCase();
    return typed === undefined || dismissed ? [] : commands.filter(({ name }) => name.startsWith(typed));
  }

  function showMenu() {
    const found = matches();
    menu.replaceChildren(...found.map(({ name, description }, index) => {
      const attributes = { id: `command-${index}`, role: "option", "aria-selected": String(index === chosen) };
      return h("li", { ...attributes, onclick: () => complete(name) }, h("code", {}, `/${name}`), description);
    }));
    menu.hidden = found.length === 0;
    text.setAttribute("aria-activedescendant", menu.hidden ? "" : `command-${chosen}`);
  }

  /** @param {string} name */
  function complete(name) {
    text.value = `/${name} `;
    text.focus();
    return oninput();
  }

  async function oninput() {
    [chosen, dismissed, idempotencyKey] = [0, false, freshKey()];
    sessionStorage.setItem(draftName, text.value);
    if (text.value.startsWith("/")) await loadCommands();
    showMenu();
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    if (event.isComposing || event.keyCode === IME_KEY_CODE) return;
    const [found, enter] = [matches(), event.key === "Enter" && !event.shiftKey];
    const name = found[chosen]?.name;
    if (name && (event.key === "ArrowDown" || event.key === "ArrowUp")) {
      chosen = (chosen + (event.key === "ArrowDown" ? 1 : found.length - 1)) % found.length;
    } else if (name && event.key === "Escape") {
      dismissed = true;
    } else if (name && (event.key === "Tab" || (enter && text.value !== `/${name}`))) {
      complete(name);
    } else if (enter) {
      box.requestSubmit(event.altKey ? queue : submit);
    } else {
      return;
    }
    event.preventDefault();
    showMenu();
  }

  /** @param {boolean} queued */
  async function deliver(queued) {
    const [typed, key] = [text.value, idempotencyKey];
    if (!typed.trim()) return;
    const word = /^\/(\S+)/.exec(typed.trim())?.[1].toLowerCase();
    if (word) await loadCommands();
    // Any other word after a slash goes to the model: it may be a skill, or a path.
    const isCommand = commands.some(({ name }) => name === word);
    const delivery = !queued && isActive(session?.state ?? "") ? "steer" : "queue";
    onSent();
    if (isCommand) await send("POST", `${path}/commands`, { line: typed });
    else await send("POST", `${path}/messages`, { text: typed, delivery, idempotencyKey: key });
    // The person may have typed on meanwhile.
    if (text.value.startsWith(typed)) text.value = text.value.slice(typed.length);
    text.focus();
    await oninput();
  }

  function goOn() {
    const budget = session?.state === "budget" && session.budget;
    if (!budget) return send("POST", `${path}/continue`);
    const limits = Object.entries(budget).map(([name, value]) => h("input", { name, value, type: "number", min: 0, step: "any" }));
    const chosenLimits = () => Object.fromEntries(limits.filter(({ value }) => value).map((limit) => [limit.name, limit.valueAsNumber]));
    const confirm = () => send("POST", `${path}/continue`, { budget: chosenLimits() });
    const fields = limits.map((limit) => field(LIMITS[/** @type {keyof LIMITS} */ (limit.name)], limit));
    dialog("Raise the budget", { label: "Continue", confirm }, h("p", {}, "Limits include what is already spent. Empty means none."), ...fields);
  }

  /** @param {import("./api.js").Session} latest */
  function show(latest) {
    session = latest;
    const active = isActive(latest.state);
    stop.hidden = queue.hidden = !active;
    submit.textContent = active ? "Steer" : "Send";
    text.placeholder = active ? "Steer the agent at its next step, or queue a follow-up" : "Describe a task, or type / for commands";
    const modes = [latest.model?.model, latest.planning ? "plan mode" : latest.permission];
    fill(facts, ...modes.map((mode) => mode && h("span", { "data-mode": mode }, mode)));
    const line = (/** @type {string} */ kind) => (/** @type {string} */ words) => h("li", {}, h("strong", {}, kind), words);
    fill(waiting, ...latest.steering.map(line("Next step")), ...latest.queued.map(line("Queued")));
    // A task can fail although its last turn did not, as when a workflow throws. Nothing is left to continue then.
    const canContinue = STALLED.includes(latest.state) && (latest.state !== "error" || latest.ending?.kind === "error");
    fill(stalled, ...(canContinue ? ["This work stopped before it was finished.", button("Continue", goOn, {})] : []));
  }

  return { element: h("div", { class: "column" }, stalled, waiting, box), show };
}

/** `crypto.randomUUID` is missing where the page is not on localhost or HTTPS. */
const freshKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
