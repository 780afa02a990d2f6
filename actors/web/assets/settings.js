// Keys and the theme.

import { get, send } from "./api.js";
import { announce, button, field, form, h } from "./dom.js";

const THEME = "troupe-theme";
/** The providers after these are folded away until they have a key. */
const ALWAYS_SHOWN = 3;

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "system";
}

/** @returns {import("./dom.js").View} */
export function settingsView() {
  const onchange = () => {
    localStorage.setItem(THEME, theme.value);
    applyTheme();
  };
  const themes = Object.entries({ system: "As the system", light: "Light", dark: "Dark" });
  const theme = h("select", { onchange }, ...themes.map(([value, name]) => h("option", { value }, name)));
  theme.value = document.documentElement.dataset.theme ?? "system";

  const [accounts, version] = [h("div", { class: "panel rows" }), h("p", { class: "hint" })];
  const others = h("div", { class: "panel rows" });
  async function load() {
    /** @type {import("./api.js").Setup} */
    const setup = await get("/setup");
    const keyed = setup.providers.filter(({ keyName }) => keyName);
    const shown = keyed.filter(({ keySource }, index) => keySource || index < ALWAYS_SHOWN);
    accounts.replaceChildren(...shown.map((account) => keyForm(account, load)));
    others.replaceChildren(...keyed.filter((account) => !shown.includes(account)).map((account) => keyForm(account, load)));
    version.textContent = `troupe ${setup.version}`;
  }
  const element = h(
    "div",
    { class: "page narrow" },
    h("h1", {}, "Settings"),
    h("h2", {}, "API keys"),
    h("p", { class: "hint" }, "Keys are kept on this machine, in a file that agents cannot read. They are never shown again."),
    accounts,
    h("details", {}, h("summary", {}, "Other providers"), others),
    h("h2", {}, "Appearance"),
    h("div", { class: "panel" }, field("Theme", theme)),
    version,
  );
  return { element, refresh: async () => (accounts.children.length ? undefined : load()) };
}

/**
 * @param {import("./api.js").Account} account
 * @param {() => Promise<void>} reload
 */
function keyForm({ provider, keyName, keySource, problem }, reload) {
  const key = h("input", { type: "password", required: true, autocomplete: "off", "aria-label": `API key for ${provider}` });
  key.placeholder = keySource ? "Replace the key" : "Paste a key";
  const store = async (/** @type {string} */ value) => {
    await send("PUT", `/keys/${encodeURIComponent(provider)}`, { key: value });
    announce(value ? "The key is saved" : "The key is removed");
    await reload();
  };
  const fromEnvironment = keySource === keyName;
  const status = fromEnvironment ? `from ${keyName}` : keySource ? "key saved" : "no key";
  const state = h("span", { class: "state", "data-state": keySource ? "completed" : "idle", title: problem }, status);
  const controls = [key, h("button", {}, "Save"), keySource && button("Remove", () => store(""))];
  return form(
    "account",
    () => store(key.value),
    h("div", {}, h("strong", {}, provider), state),
    !fromEnvironment && h("div", { class: "inline" }, ...controls),
  );
}
