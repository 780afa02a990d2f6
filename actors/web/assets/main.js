// Starts the page, picks the view from the address, and stays connected.

import { ApiError, PAGE_KEY, get, listen } from "./api.js";
import { showAsks } from "./asks.js";
import { byId, coalesced, empty, h, messageOf } from "./dom.js";
import { sessionView } from "./session.js";
import { applyTheme, settingsView } from "./settings.js";
import { refreshSidebar, startSidebar } from "./sidebar.js";
import { startView } from "./start.js";
import { systemView } from "./system.js";

const RETRY_MS = 1000;
const HIDDEN_POLL_MS = 5000;

/** @type {import("./dom.js").View & {feed?: import("./conversation.js").Feed}} */
let view;
let connection = new AbortController();

const refresh = coalesced(async () => {
  const shown = view;
  try {
    await Promise.all([refreshSidebar(), shown.refresh?.()]);
  } catch (error) {
    // The connection's own banner tells of a server that is away.
    const away = error instanceof ApiError && [0, 401, 503].includes(error.status);
    if (shown !== view || away) return;
    show({ element: empty("This cannot be shown", `${messageOf(error)}. `, h("a", { href: "#/" }, "Start a new session")) });
  }
});

function route() {
  const [, place, id, tab = ""] = location.hash.split("/");
  if (place === "session" && id) show(sessionView(decodeURIComponent(id), tab, connect));
  else if (place === "settings") show(settingsView());
  else if (place === "system") show(systemView());
  else show(startView());
}

/** @param {typeof view} next */
function show(next) {
  view = next;
  byId("stage").append(byId("asks"));
  byId("main").replaceChildren(view.element);
  view.element.querySelector(".dock")?.prepend(byId("asks"));
  const first = view.element.querySelector("[autofocus]");
  (first instanceof HTMLElement ? first : byId("main")).focus();
  connect();
}

/** @param {string} [problem] */
function banner(problem) {
  byId("connection").hidden = !problem;
  byId("connection").textContent = problem ?? "";
}

/** Holds one stream open, and opens it again from where it broke off. */
async function connect() {
  connection.abort();
  connection = new AbortController();
  const { signal } = connection;
  while (!signal.aborted) {
    try {
      // Browsers allow a host six connections, so a tab that is out of sight holds none.
      if (document.hidden) showAsks((await get("/asks")).asks);
      else await listen(`/watch?${view.feed?.query() ?? ""}`, signal, hear);
    } catch (error) {
      if (signal.aborted) return;
      const status = error instanceof ApiError ? error.status : 0;
      banner(status ? `${messageOf(error)}.` : "Lost touch with troupe. Work is saved, and this page carries on when it is back.");
      if (status === 404) refresh();
    }
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? HIDDEN_POLL_MS : RETRY_MS));
  }
}

/**
 * @param {string} name
 * @param {any} data
 */
function hear(name, data) {
  banner();
  if (name === "conversation") view.feed?.update(data);
  if (name === "asks") showAsks(data.asks);
  if (name !== "conversation") refresh();
}

const pageKey = document.querySelector("meta[name=page-key]")?.getAttribute("content");
applyTheme();
if (pageKey) {
  // This takes the token out of the address bar and the tab's history.
  localStorage.setItem(PAGE_KEY, pageKey);
  location.replace(`/${location.hash}`);
} else {
  startSidebar();
  byId("skip").addEventListener("click", () => byId("main").focus());
  addEventListener("hashchange", route);
  document.addEventListener("visibilitychange", connect);
  route();
}
