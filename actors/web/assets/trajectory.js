// The raw log, and the exact request behind each step.

import { get, sessionPath } from "./api.js";
import { button, coalesced, h, lazy } from "./dom.js";

/** @typedef {{type: string, seq: number, time: number, data: any, surfaceOp?: unknown}} LogEvent */

const PAGE = 500;

/** @param {unknown} value */
const raw = (value) => h("pre", { class: "output", tabindex: 0 }, typeof value === "string" ? value : JSON.stringify(value, null, 2));

/**
 * @param {string} id
 * @returns {import("./session.js").Tab}
 */
export function trajectoryView(id) {
  let [from, generation] = [0, 0];
  const list = h("div", { class: "events" });
  const filter = h("input", { type: "search", placeholder: "Filter by type", "aria-label": "Filter events by type", oninput: sift });
  const chunks = h("input", { type: "checkbox", onchange: restart });

  const load = coalesced(async () => {
    const began = generation;
    const page = await get(`${sessionPath(id)}/events?from=${from}&limit=${PAGE}&chunks=${chunks.checked}`);
    if (began !== generation) return;
    [from, more.hidden] = [page.nextSeq, !page.more];
    list.append(...page.events.map(line));
    sift();
  });
  const more = button("Show more events", load, { hidden: true });

  function restart() {
    [from, generation] = [0, generation + 1];
    list.replaceChildren();
    return load();
  }

  function sift() {
    const wanted = filter.value.trim().toLowerCase();
    for (const event of list.children) event.toggleAttribute("hidden", !event.getAttribute("data-type")?.includes(wanted));
  }

  /** @param {LogEvent} event */
  function line(event) {
    const { type, seq, time, data } = event;
    const endsRequest = type === "assistant/attempt" || (type === "assistant/message" && event.surfaceOp === "append");
    const summary = [
      h("span", { class: "hint" }, String(seq)),
      h("span", { class: "hint" }, new Date(time).toLocaleTimeString([], { hour12: false })),
      h("code", {}, type),
      h("span", { class: "hint" }, endsRequest && h("span", { class: "count" }, "request"), JSON.stringify(data).slice(0, 200)),
    ];
    const content = async () => h("div", {}, endsRequest && lazy(["The request behind this step"], () => request(seq)), raw(event));
    const element = lazy(summary, content);
    element.dataset.type = type;
    return element;
  }

  /** @param {number} seq */
  async function request(seq) {
    const { config, system, tools, messages } = await get(`${sessionPath(id)}/requests/${seq}`);
    const parts = [["Settings", config], ["System prompt", system], [`${tools?.length ?? 0} tools`, tools], [`${messages.length} messages`, messages]];
    return h("div", { class: "request" }, ...parts.map(([name, value]) => lazy([name], async () => raw(value))));
  }

  const controls = h("div", { class: "bar" }, h("label", { class: "choice" }, chunks, "Stream chunks too"), filter);
  // A queued subagent has no log yet.
  return { element: h("div", { class: "page" }, controls, list, more), show: ({ state }) => state !== "queued" && more.hidden && load() };
}
