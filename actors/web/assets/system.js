// The mounted plugins, and the supervision tree that they are the top of.

import { get } from "./api.js";
import { button, fill, h } from "./dom.js";
import { badge } from "./format.js";

/** @typedef {{name: string, state: string, restarts: number, fault?: string, mailbox: number, children: Cell[]}} Cell */

const PAGE = 200;

/** @returns {import("./dom.js").View} */
export function systemView() {
  /** @type {Map<string, number>} How many children each unfolded path shows. */
  const unfolded = new Map();
  /** @type {Cell[]} */
  let plugins = [];
  const [lead, list] = [h("p", { class: "lead" }), h("ul", { class: "panel cells", "aria-label": "Plugins and their actors" })];

  function draw() {
    const all = plugins.flatMap(flatten);
    const restarts = all.reduce((sum, cell) => sum + cell.restarts, 0);
    lead.textContent = `${plugins.length} plugins, ${all.length} actors, ${restarts} restarts. Unfold one to see what it supervises.`;
    fill(list, ...plugins.map((plugin) => branch(plugin, "")));
  }

  /**
   * @param {Cell} cell
   * @param {string} above
   * @returns {HTMLElement}
   */
  function branch({ name, state, restarts, fault, mailbox, children }, above) {
    const path = `${above}/${name}`;
    const shown = unfolded.get(path) ?? 0;
    const showOnly = (/** @type {number} */ number) => () => {
      unfolded.set(path, number);
      draw();
    };
    const attributes = { class: "twist", "aria-expanded": String(shown > 0), "aria-label": `Actors below ${path}` };
    const twist = children.length ? button("", showOnly(shown ? 0 : PAGE), attributes) : h("span", { class: "twist" });
    const facts = [restarts && `${restarts} restarts`, mailbox && `${mailbox} in its mailbox`, fault].filter(Boolean).join(" · ");
    const more = children.length > shown && h("li", {}, button(`Show more of ${children.length}`, showOnly(shown + PAGE)));
    return h(
      "li",
      { "data-key": `${path} ${shown}` },
      h("div", {}, twist, h("code", {}, name), h("span", { class: "hint", title: fault }, facts), badge(state)),
      shown > 0 && h("ul", {}, ...children.slice(0, shown).map((child) => branch(child, path)), more),
    );
  }

  return {
    element: h("div", { class: "page narrow" }, h("h1", {}, "System"), lead, list),
    async refresh() {
      plugins = (await get("/actors")).tree.children;
      draw();
    },
  };
}

/** @type {(cell: Cell) => Cell[]} */
const flatten = (cell) => [cell, ...cell.children.flatMap(flatten)];
