// A new session: its workspace, model and preset, and a key if the provider has none yet.

import { get, send } from "./api.js";
import { field, fill, form, h } from "./dom.js";
import { link } from "./format.js";

const CHOICES = "troupe-last-choices";

/** @returns {import("./dom.js").View} */
export function startView() {
  const title = h("h1", {}, "Start a session");
  const element = h("div", { class: "page narrow" }, title, h("p", { class: "lead" }, "Choose where the agent works, and which model it uses."));
  const refresh = async () => {
    if (!element.querySelector("form")) element.append(startForm(await get("/setup")));
  };
  return { element, refresh };
}

/** @param {string[]} values */
const options = (values) => values.map((value) => h("option", { value }, value));

/** @param {import("./api.js").Setup} setup */
function startForm(setup) {
  // The last choices hold only until the server is started with another model.
  const stored = JSON.parse(localStorage.getItem(CHOICES) ?? "{}");
  const basis = JSON.stringify(setup.model);
  const known = setup.providers.some((account) => account.provider === stored.provider);
  const last = stored.basis === basis && known ? stored : setup.model;

  const [folders, models] = [h("datalist", { id: "folders" }), h("datalist", { id: "models" })];
  const plain = { required: true, autocomplete: "off", spellcheck: "false" };
  const cwd = h("input", { ...plain, value: setup.cwd, list: "folders", oninput: suggestFolders, onfocus: suggestFolders });
  const provider = h("select", { onchange: () => choose() }, ...options(setup.providers.map((account) => account.provider)));
  const model = h("input", { ...plain, list: "models" });
  const key = h("input", { type: "password", autocomplete: "off" });
  const keyNote = h("p", { class: "hint" });
  const access = h("div", { class: "stack tight" });
  const preset = h("select", {}, h("option", { value: "" }, "default"), ...options(setup.presets));
  const maxCost = h("input", { type: "number", min: 0, step: "any", placeholder: "No limit" });

  async function suggestFolders() {
    const parent = cwd.value.slice(0, cwd.value.lastIndexOf("/") + 1);
    // A path that is half typed has nothing to suggest.
    const found = await get(`/directories?${new URLSearchParams({ path: parent })}`).catch(() => ({ directories: [] }));
    fill(folders, ...options(found.directories.map((/** @type {string} */ name) => parent + name)));
  }

  /** @param {string} [name] */
  function choose(name) {
    const account = setup.providers[provider.selectedIndex];
    const lacksKey = Boolean(account?.keyName && !account.keySource);
    fill(models, ...options(account?.models ?? []));
    model.value = name ?? account?.models[0] ?? "";
    key.value = "";
    key.required = lacksKey && Boolean(account.problem);
    keyNote.textContent = lacksKey ? "Kept on this machine, in a file that agents cannot read." : (account?.problem ?? "");
    access.hidden = !lacksKey && !account?.problem;
    access.replaceChildren(...(lacksKey ? [field(key.required ? "API key" : "API key (optional)", key)] : []), keyNote);
  }

  async function start() {
    if (key.value.trim()) await send("PUT", `/keys/${encodeURIComponent(provider.value)}`, { key: key.value });
    const { id } = await send("POST", "/sessions", {
      cwd: cwd.value.trim(),
      model: `${provider.value}/${model.value.trim()}`,
      preset: preset.value || undefined,
      budget: maxCost.value ? { maxCost: maxCost.valueAsNumber } : undefined,
    });
    localStorage.setItem(CHOICES, JSON.stringify({ basis, provider: provider.value, model: model.value.trim() }));
    location.hash = link(id);
  }

  provider.value = last.provider;
  choose(last.model);
  return form(
    "panel stack",
    start,
    field("Workspace", cwd),
    h("div", { class: "pair" }, field("Provider", provider), field("Model", model)),
    access,
    h("div", { class: "pair" }, field("Preset", preset), field("Spending limit in US$", maxCost)),
    h("div", { class: "actions" }, h("button", { class: "primary" }, "Start session")),
    folders,
    models,
  );
}
